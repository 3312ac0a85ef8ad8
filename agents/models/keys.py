"""Decides which keys go to a server that a run file names. The file may be anyone's.

A run stores a proof of each secret: the name of its environment variable, and a digest of the
server's address that is keyed with the secret. Only someone who had the secret can have made it.
"""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.provider import _BEDROCK, PROVIDERS, Provider
from townsim.errors import UsageError
from townsim.util import check_choice

_log = logging.getLogger("townsim.models")
_ROUNDS = 100_000  # so that a short key cannot be guessed quickly from a shared file
_PROVIDERS = {
    "openai": Provider(
        ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1", "openai"
    ),
    **PROVIDERS,
}
HOW_TO_NAME = (
    "If you trust that server, name it: with --base-url URL or --models FILE, or with model= in "
    "Python."
)


@dataclass(frozen=True)
class Access:
    """A server's address, and the secrets that it may be sent."""

    url: str = field(repr=False)
    key: str | None = field(repr=False)
    """None stands for the provider's usual credentials, and an empty string for none."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    is_approved: bool = False
    """Whether the user has just named or approved the server, so the run may record a proof."""


def known_provider(name: Any) -> Provider:
    check_choice("a provider", name, tuple(_PROVIDERS))
    return _PROVIDERS[name]


def is_own_server(provider: str, url: str) -> bool:
    """Whether a server is the provider's own. Anyone can have a host under Azure's domain."""
    if provider == "bedrock":
        return bool(_BEDROCK.fullmatch(url))
    return url == known_provider(provider).url


def variable_value(name: object) -> str:
    return os.environ.get(str(name), "").strip() if is_variable(name) else ""


def is_variable(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII))


@lru_cache(maxsize=256)
def _digest(secret: str, url: str) -> str:
    salt = f"townsim {url}".encode(errors="replace")
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), salt, _ROUNDS, 16).hex()


def proof_of(secret: str, url: str, usual: Sequence[str] = ()) -> dict[str, Any] | None:
    """What shows later that this secret was sent to this server. None if there is no secret."""
    if not secret:
        return None
    names = (name for name in (*usual, *sorted(os.environ)) if variable_value(name) == secret)
    return {"variable": next(names, None), "digest": _digest(secret, url)}


def _proven(proof: object, url: str, usual: Sequence[str] = ()) -> str:
    """The secret that a proof is of, if the environment has it."""
    if not isinstance(proof, Mapping):
        return ""
    secrets = filter(None, map(variable_value, (proof.get("variable"), *usual)))
    return next((each for each in secrets if _digest(each, url) == proof.get("digest")), "")


def bills_unproven(spec: Mapping[str, Any]) -> bool:
    """Whether a spec's calls would use your key at its provider, with no proof of that key."""
    kind, url = spec.get("provider", "openai"), spec.get("base_url")
    if not isinstance(url, str) or not is_own_server(
        kind, Address.parse(url, "the run's server").url
    ):
        return False
    return not _proven(spec.get("key"), url, known_provider(kind).key_variables)


def recorded_access(spec: Mapping[str, Any], named: str | None, *, format_1: bool) -> Access:
    """How to reach the server of a stored spec, or the server that the user has `named` instead."""
    kind = spec.get("provider", "openai")
    provider, url = known_provider(kind), Address.parse(spec["base_url"], "the run's server").url
    if named is not None and Address.parse(named, "the base URL").url != url:
        return Access(named, None, is_approved=True)
    named, proof = named or _named_by(provider.url_variable, url), spec.get("key")
    headers = _headers(spec, url)
    if key := _proven(proof, url, provider.key_variables):
        return Access(named or url, key, headers)
    if named:
        return Access(named, None, headers, is_approved=True)
    had = proof.get("variable") if isinstance(proof, Mapping) else None
    usual = next((name for name in provider.key_variables if variable_value(name)), None)
    if is_own_server(kind, url):
        if usual and proof and had not in provider.key_variables:
            _log.warning(
                "the key that %s had in this run is not set, so %s is used.", spec["name"], usual
            )
        return Access(url, None, headers)
    if format_1 and "key" not in spec and kind == "openai":
        return _unproven_access(url)
    if proof and (usual or variable_value(had)):
        _log.warning(
            "no key is sent to %s, since the run does not show that yours was used there. %s",
            *(url, HOW_TO_NAME),
        )
    return Access(url, "", headers)


def _named_by(variable: str, url: str) -> str | None:
    """The address in an environment variable, with any login and query, if it is this server's."""
    whole = os.environ.get(variable, "")
    with suppress(UsageError):
        if Address.parse(whole, "").url == url:
            return whole
    return None


def _headers(spec: Mapping[str, Any], url: str) -> dict[str, str]:
    proofs = spec["headers"] if isinstance(spec.get("headers"), Mapping) else {}
    found = {name: _proven(proof, url) for name, proof in proofs.items()}
    if missing := [name for name, value in found.items() if not value]:
        _log.warning(
            "%s had headers whose values a run does not store (%s), so they are not sent. To send "
            "them, give --models FILE, or model= in Python.",
            *(spec["name"], ", ".join(map(ascii, missing))),
        )
    return {name: value for name, value in found.items() if value}


def _unproven_access(url: str) -> Access:
    """For a run of format 1, which does not show which key its server had."""
    if not variable_value("OPENAI_API_KEY"):
        return Access(url, "")
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr and sys.stderr.isatty()):
        _log.warning(
            "OPENAI_API_KEY will be sent to %s, the server that this older run names. To send no "
            "key, unset it.",
            url,
        )
        return Access(url, None)
    question = f"This older run names the server {url}\nSend OPENAI_API_KEY there? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return Access(url, None, is_approved=True)
    return Access(url, "")
