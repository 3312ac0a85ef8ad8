"""Sorts a server's errors into the kinds that decide what is done next.

Words are only a hint, since each server has its own. `ServedModel` also judges by what it measures.
"""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

_MAX_MESSAGE = 4_000
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|model|prompt) length"
    r"|(prompt|input) is too long|request too large|exceeds? .{0,40}context (size|length|window)"
    r"|context (size|length|window) .{0,20}exceeded|longer than .{0,30}context"
    r"|input token count .{0,20}exceeds",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(
    r"insufficient_quota|credit balance|billing_hard_limit|key limit exceeded", re.IGNORECASE
)
_BAD_KEY = re.compile(r"invalid.api.key|api key not valid|incorrect api key", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model|model identifier is invalid"
    r"|\bmodel\b:? (\S{1,200} )?(is |was )?(not found|does not exist)",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"flagged|moderation|content.(filter|policy|management)|guardrail|data.inspection", re.I
)
_CAP_REACHED = re.compile(r"output limit was reached|max_tokens.{0,40}than.{0,20}budget", re.I)


class FailureKind(Enum):
    """The kind of a failed attempt, which decides whether it is tried again."""

    UNREACHABLE = auto()
    TRANSIENT = auto()
    OVERFLOW = auto()
    CAP_REACHED = auto()
    """The reply cap leaves no room for the model's reasoning."""
    KEY = auto()
    FORBIDDEN = auto()
    """A 403, which may be about the key or about this one request."""
    QUOTA = auto()
    NOT_FOUND = auto()
    REQUEST = auto()
    """The server refused the request, for a reason that is not known here."""
    FILTERED = auto()
    UNREADABLE = auto()


@dataclass
class AttemptError(Exception):
    """The error of one failed attempt. The message is the server's, so it may hold anything."""

    kind: FailureKind
    message: str
    status: int = 0
    param: str = ""
    retry_after: float | None = None

    @classmethod
    def of(cls, status: int, body: object, headers: Mapping[str, str]) -> "AttemptError":
        """The error that a body describes. A body sent with status 200 has its own status."""
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or body.get("Error") or body
        error = body if isinstance(body, dict) else {"message": body}
        if status == 200:
            code = error.get("code")
            refused = error.get("type") == "invalid_request_error"
            status = code if isinstance(code, int) and code >= 400 else 400 if refused else 500
        said = error.get("message") or error.get("Message") or error.get("detail") or body
        message = (_describe(said) + _passed_on(error.get("metadata")))[:_MAX_MESSAGE]
        kind = _kind(status, f"{error.get('code')} {error.get('type')} {message}")
        param = str(error.get("param") or "")
        return cls(kind, message, status, param, _retry_after(headers, error))

    def names(self, parameter: str) -> bool:
        """Whether the error is about this parameter."""
        pattern = rf"\b{parameter.replace('_', '[_. ]?')}(_?sequences)?\b"
        return bool(re.search(pattern, f"{self.param} {self.message}", re.IGNORECASE))


def _kind(status: int, text: str) -> FailureKind:
    if status == 402 or _NO_QUOTA.search(text):
        return FailureKind.QUOTA
    if status in (401, 407) or _BAD_KEY.search(text):
        return FailureKind.KEY
    if status in (400, 403, 451) and _FILTERED.search(text):
        return FailureKind.FILTERED
    if status == 403:
        return FailureKind.FORBIDDEN
    if status == 413 or _OVERFLOW.search(text):
        return FailureKind.OVERFLOW
    if _CAP_REACHED.search(text):
        return FailureKind.CAP_REACHED
    if status in (404, 405, 501) or _NO_MODEL.search(text):
        return FailureKind.NOT_FOUND
    return (
        FailureKind.TRANSIENT if status in (408, 409, 429) or status >= 500 else FailureKind.REQUEST
    )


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


def _passed_on(metadata: object) -> str:
    """The reason that a gateway, such as OpenRouter, passes on from the provider behind it."""
    reason = isinstance(metadata, dict) and (metadata.get("raw") or metadata.get("reasons"))
    return f": {_describe(reason)}" if reason else ""


def _retry_after(headers: Mapping[str, str], error: dict[str, Any]) -> float | None:
    details = error.get("details")
    delays = [
        (headers.get("retry-after-ms"), 0.001),
        (headers.get("retry-after"), 1),
        *(
            (str(detail.get("retryDelay")).removesuffix("s"), 1)  # Google's RetryInfo
            for detail in (details if isinstance(details, list) else ())
            if isinstance(detail, dict)
        ),
    ]
    waits = (_seconds(text or "", unit) for text, unit in delays)
    return next((max(0.0, wait) for wait in waits if math.isfinite(wait)), None)


def _seconds(text: str, unit: float) -> float:
    try:
        return float(text) * unit
    except ValueError:
        try:
            return parsedate_to_datetime(text).timestamp() - time.time()
        except (ValueError, OverflowError):
            return math.nan


def transport_failure(error: BaseException) -> AttemptError | None:
    """The failure below an SDK's error, if the HTTP exchange itself went wrong."""
    import aiohttp
    import httpx2

    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    # The transport reports most failures as timeouts; aiohttp's own error tells them apart.
    for kinds in ((AttemptError, aiohttp.ClientError), httpx2.TransportError):
        match next((cause for cause in causes if isinstance(cause, kinds)), None):
            case None:
                continue
            case AttemptError() as failure:
                return failure
            case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
                return AttemptError(FailureKind.UNREACHABLE, "connection refused")
            case aiohttp.ClientConnectorError(os_error=reason):
                return AttemptError(FailureKind.UNREACHABLE, str(reason))
            case aiohttp.ConnectionTimeoutError() | httpx2.ConnectTimeout():
                return AttemptError(FailureKind.UNREACHABLE, "the connection timed out")
            case aiohttp.SocketTimeoutError() | httpx2.ReadTimeout():
                return AttemptError(FailureKind.TRANSIENT, "no answer within the timeout")
            case aiohttp.ClientHttpProxyError(status=status):
                return AttemptError(FailureKind.UNREACHABLE, f"the proxy answered {status}")
            case aiohttp.ClientResponseError():
                return AttemptError(FailureKind.UNREACHABLE, "it does not speak HTTP")
            case httpx2.ConnectError() | httpx2.ProxyError() as refusal:
                return AttemptError(FailureKind.UNREACHABLE, str(refusal))
            case _:
                return AttemptError(FailureKind.TRANSIENT, "the connection was dropped")
    return None
