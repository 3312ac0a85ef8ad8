"""Reads the many ways in which compatible servers report a failure."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto

_MAX_MESSAGE = 4_000
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|model) length"
    r"|prompt is too long|request too large|exceeds? .{0,40}context (size|length|window)"
    r"|context (size|length|window) .{0,20}exceeded|longer than .{0,30}context"
    r"|input token count .{0,20}exceeds",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(r"insufficient_quota|credit balance|billing_hard_limit", re.IGNORECASE)
_BAD_KEY = re.compile(r"invalid.api.key|api key not valid|incorrect api key", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model"
    r"|\bmodel\b:? (\S{1,200} )?(is |was )?(not found|does not exist)",
    re.IGNORECASE,
)


class Kind(Enum):
    UNREACHABLE = auto()
    PASSING = auto()
    OVERFLOW = auto()
    KEY = auto()
    QUOTA = auto()
    NOT_FOUND = auto()
    REQUEST = auto()


@dataclass
class Fault(Exception):
    """One failed attempt. The message is the server's, so it may hold anything."""

    kind: Kind
    message: str
    status: int = 0
    param: str = ""
    retry_after: float | None = None

    @classmethod
    def of(cls, status: int, body: object, headers: Mapping[str, str]) -> "Fault":
        """The fault that an error body describes. With status 200, it carries its own status."""
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict) and body.get("error"):
            body = body["error"]
        error = body if isinstance(body, dict) else {"message": body}
        if status == 200:
            code = error.get("code")
            refused = error.get("type") == "invalid_request_error"
            status = code if isinstance(code, int) and code >= 400 else 400 if refused else 500
        message = _describe(error.get("message") or error.get("detail") or body)[:_MAX_MESSAGE]
        kind = _kind(status, f"{error.get('code')} {error.get('type')} {message}")
        return cls(kind, message, status, str(error.get("param") or ""), _retry_after(headers))


def _kind(status: int, text: str) -> Kind:
    if status == 402 or _NO_QUOTA.search(text):
        return Kind.QUOTA
    if status in (401, 403, 407) or _BAD_KEY.search(text):
        return Kind.KEY
    if status == 413 or _OVERFLOW.search(text):
        return Kind.OVERFLOW
    if status in (404, 405, 501) or _NO_MODEL.search(text):
        return Kind.NOT_FOUND
    return Kind.PASSING if status in (408, 409, 429) or status >= 500 else Kind.REQUEST


def _describe(detail: object) -> str:
    if isinstance(detail, dict) and isinstance(detail.get("detail"), list):
        detail = detail["detail"]
    if isinstance(detail, list):
        # Validation errors also echo the input, whose words must not be taken for the server's.
        return "; ".join(
            f"{item.get('loc')}: {item.get('msg')}" if isinstance(item, dict) else str(item)
            for item in detail
        )
    return str(detail or "no reason given")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(0.0, seconds) if math.isfinite(seconds) else None
