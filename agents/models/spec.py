"""Describes a model for a run file, and builds a model again from that description."""

import json
from collections.abc import Mapping
from typing import Any, Self

from townsim.agents.models import REASONING_REPLY_TOKENS, REPLY_TOKENS
from townsim.agents.models.base import Model, ModelWrapper, Reply, Request, name_of
from townsim.agents.models.keys import (
    HOW_TO_NAME,
    Access,
    bills_unproven,
    known_provider,
    proof_of,
    recorded_access,
)
from townsim.agents.models.openai import OpenAIModel
from townsim.agents.models.provider import ProviderModel
from townsim.agents.models.served import ServedModel
from townsim.errors import ModelNotGiven, ModelUnavailable, UsageError

ModelSpec = dict[str, Any]
SAMPLING = ("temperature", "max_tokens", "seed", "stop", "reasoning_effort")
CONNECTION = ("timeout", "deadline", "retries", "concurrency", "workers")
_ACCESS = ("base_url", "key", "headers")


def spec_of(model: Model | None) -> ModelSpec | None:
    """What a run file stores of a model. It never holds a key or a header's value."""
    if model is None:
        return None
    if isinstance(model, ModelWrapper):
        return spec_of(model.inner)
    if isinstance(model, RecordedModel):
        return model.spec
    spec: ModelSpec = {"name": name_of(model), "settings": dict(getattr(model, "settings", {}))}
    if isinstance(model, ProviderModel):
        spec["provider"] = model.provider
    if isinstance(model, ServedModel):
        spec |= _access_of(model)
    if getattr(model, "scripted", False):
        spec["scripted"] = True
    if (prices := getattr(model, "prices", None)) is not None:
        spec["prices"] = prices
    return dict(json.loads(json.dumps(spec, default=str)))


def _access_of(model: ServedModel) -> ModelSpec:
    url, headers = model.base_url, dict(model._headers)
    if model._address.login:
        del headers["Authorization"]
    access: ModelSpec = {"base_url": url, "key": proof_of(model._key, url, [model.key_variable])}
    if headers:
        access["headers"] = {name: proof_of(value, url) for name, value in headers.items()}
    return access


def identity_of(spec: ModelSpec) -> ModelSpec:
    """The part of a spec that shapes replies. A server may move, and a key or a price change."""
    beside = (*_ACCESS, "alias", "connection", "prices")
    return {name: value for name, value in spec.items() if name not in beside} | {"base_url": None}


def served_model(name: str, provider: Any = "openai", **arguments: Any) -> ServedModel:
    known_provider(provider)
    if provider == "openai":
        return OpenAIModel(name, **arguments)
    return ProviderModel(name, provider=provider, **arguments)


def arguments_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that give a served model these `settings`."""
    extra = dict(settings)
    return {name: extra.pop(name) for name in SAMPLING if name in extra} | {"extra_body": extra}


class RecordedModel:
    """The model that a run file names. It is built only when a call really has to be made, so
    recorded replies need no server and no key.

    `url` is a server that the user names now, and may hold a login. `format_1` is for a run that
    began before keys had proofs. A spec with the key `reasons` has the default reply cap, which is
    larger once `reasons` is true. `settings` keep the short cap, since a fork finds its parent's
    replies by them.
    """

    def __init__(self, spec: ModelSpec, url: str | None = None, *, format_1: bool = False) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        self.settings: dict[str, Any] = spec["settings"]
        self.scripted: bool = spec.get("scripted", False)
        self.prices: object = spec.get("prices")
        if self.prices is not None and bills_unproven(spec):
            self.prices = None  # someone else's prices must not defeat a limit on your cost
        if "reasons" in spec:
            self.longest_reply = REPLY_TOKENS + REASONING_REPLY_TOKENS
        self._url, self._format_1 = url, format_1
        self._access: Access | None = None
        self._model: ServedModel | None = None

    def __repr__(self) -> str:
        return f"<model {self.spec.get('alias', self.name)!r} at {self.base_url}>"

    @property
    def base_url(self) -> str | None:
        return self.spec.get("base_url")

    def access(self) -> Access:
        """Where its calls go, and with which secrets. This may warn the user, or ask, once."""
        if self._access is None:
            self._access = recorded_access(self.spec, self._url, format_1=self._format_1)
        return self._access

    def connect(self) -> ServedModel:
        if self._model is None:
            access, connection = self.access(), self.spec.get("connection", {})
            self._model = served_model(
                self.name,
                self.spec.get("provider", "openai"),
                base_url=access.url,
                api_key=access.key,
                headers=access.headers,
                **arguments_of(self.settings),
                **{name: connection[name] for name in CONNECTION if name in connection},
            )
            if access.is_approved:
                if self._model.base_url != self.base_url:  # those were another server's
                    self.prices = None
                    for name in ("headers", "prices", "alias"):
                        self.spec.pop(name, None)
                self.spec |= _access_of(self._model)
        if self.spec.get("reasons"):
            self._model.settings["max_tokens"] = REASONING_REPLY_TOKENS
        return self._model

    async def complete(self, request: Request) -> Reply:
        if "base_url" not in self.spec:
            raise ModelNotGiven(
                f"this run was played by {self.name!r}, a model of the program that made it. "
                "Give a model: that one again, with model= in Python, or another."
            )
        try:
            model = self.connect()
        except UsageError as error:
            raise ModelUnavailable(str(error)) from None
        try:
            return await model.complete(request)
        except ModelUnavailable as error:
            denial, _, _ = str(error).partition(f": set {model.key_variable}")
            if self._access is None or self._access.key != "" or denial == str(error):
                raise
            raise ModelUnavailable(f"{denial}. No key was sent to it. {HOW_TO_NAME}") from None


class NamedModel(RecordedModel):
    """A served model that a flag, a plan or a models file gives by its name."""

    @classmethod
    def of(cls, served: ServedModel, *, default_cap: bool, **facts: Any) -> Self:
        """`facts` are more keys for its spec. A cap of its own replaces the default cap."""
        if default_cap and "max_tokens" not in served.settings:
            served.settings["max_tokens"] = REPLY_TOKENS
            facts["reasons"] = served.settings.get("reasoning_effort", "none") != "none"
        model = cls((spec_of(served) or {}) | facts)
        model._model, model.prices = served, facts.get("prices")
        return model
