"""Reads a models file: a TOML table for each model, with its provider, server and settings."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from townsim.agents.models.base import Model
from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.keys import is_own_server, is_variable, known_provider, variable_value
from townsim.agents.models.openai import OpenAIModel
from townsim.agents.models.prices import read_prices
from townsim.agents.models.spec import (
    CONNECTION,
    SAMPLING,
    ModelSpec,
    NamedModel,
    arguments_of,
    served_model,
)
from townsim.errors import UsageError
from townsim.kernel.skills.registry import text_of
from townsim.util import PathLike, did_you_mean

FILE_VARIABLE = "TOWNSIM_MODELS"
_MOST_BYTES = 1_000_000
_KEY_ADVICE = 'A models file holds no key. Name its variable, as in key_variable = "MY_KEY".'


class _Entry(msgspec.Struct, kw_only=True):
    """One table of a models file. The model's class checks the values that it takes."""

    model: str | None = None
    provider: str = "openai"
    base_url: str | None = None
    key_variable: str | None = None
    headers: dict[str, str] = {}
    header_variables: dict[str, str] = {}
    prices: str | dict[str, Any] | None = None
    api: str | None = None
    temperature: int | float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    extra_body: dict[str, Any] | None = None
    timeout: float | None = None
    deadline: float | None = None
    retries: int | None = None
    concurrency: int | None = None
    workers: int | None = None

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class ModelsFile(Mapping[str, Model]):
    """The models of a file, by name. Each is made when it is first used, so only then is its key
    needed.
    """

    def __init__(self, path: PathLike | None) -> None:
        self.path = path
        self._entries = {} if path is None else _read(path)
        self._made: dict[str, Model] = {}

    def __repr__(self) -> str:
        return f"<models of {self.path}: {', '.join(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Model:
        if name not in self:
            raise KeyError(f"{self.path} has no model {name}. It has: {', '.join(self)}.")
        if name not in self._made:
            self._made[name] = self._make(name, self._sampling(name), default_cap=False)
        return self._made[name]

    def named(
        self, name: str, url: str | None, temperature: float | None, reply_tokens: int | None
    ) -> NamedModel:
        """The model that a flag or a plan names: the file's, or else that of the server `url`."""
        changes: dict[str, Any] = {"temperature": temperature, "max_tokens": reply_tokens}
        changes = {key: value for key, value in changes.items() if value is not None}
        if name in self:
            return self._make(name, self._sampling(name) | changes, default_cap=True)
        try:
            return NamedModel.of(OpenAIModel(name, base_url=url, **changes), default_cap=True)
        except UsageError as error:
            if self.path is None or "has no server" not in str(error):
                raise
            raise UsageError(
                f"{self.path} has no model {name}.{did_you_mean(name, self)} It has: "
                f"{', '.join(self)}."
            ) from None

    def has_cap(self, name: str) -> bool:
        return name in self and self._entries[name].max_tokens is not None

    def for_recorded(self, spec: ModelSpec) -> NamedModel | None:
        """A run's model with its recorded settings, and the server, key and prices that the file
        gives it now. None unless the file has the same model under the same name."""
        alias = spec.get("alias")
        if not isinstance(alias, str) or (entry := self._entries.get(alias)) is None:
            return None
        if (entry.model or alias, entry.provider) != (spec["name"], spec.get("provider", "openai")):
            return None
        cap = {"reasons": spec["reasons"]} if "reasons" in spec else {}
        return self._make(alias, arguments_of(spec["settings"]), default_cap=False, **cap)

    def _sampling(self, name: str) -> dict[str, Any]:
        return self._entries[name].given(*SAMPLING, "api", "extra_body")

    def _make(
        self, name: str, sampling: dict[str, Any], *, default_cap: bool, **facts: Any
    ) -> NamedModel:
        entry = self._entries[name]
        # The file alone says where its keys go, so a variable such as OPENAI_BASE_URL does not.
        url = entry.base_url or known_provider(entry.provider).url or None
        try:
            secret = {header: _value(each) for header, each in entry.header_variables.items()}
            served = served_model(
                entry.model or name,
                entry.provider,
                base_url=url,
                api_key=_key(entry, url),
                headers=entry.headers | secret,
                **sampling,
                **entry.given(*CONNECTION),
            )
            if entry.prices is not None:
                read_prices(entry.prices)
        except UsageError as error:
            raise UsageError(f"{self.path}: [{name}]: {error}") from None
        served.key_variable = entry.key_variable or served.key_variable
        if served._key == "" and not entry.key_variable:
            served.key_variable = f"key_variable in {self.path}"
        if connection := entry.given(*CONNECTION):
            facts["connection"] = connection
        facts |= {"alias": name, **entry.given("prices")}
        return NamedModel.of(served, default_cap=default_cap, **facts)


def load_models(path: PathLike) -> Mapping[str, Model]:
    """The models that a TOML file names, each ready for an `Agent` or a `Simulation`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load_models takes the path of a TOML file, not {path!r:.60}.")
    return ModelsFile(path)


def chosen_file(path: PathLike | None) -> ModelsFile:
    """The file that the user gives, or else that of TOWNSIM_MODELS. No folder is searched,
    since it may come from someone else, and a models file says where keys go."""
    return ModelsFile(path or os.environ.get(FILE_VARIABLE, "").strip() or None)


def _value(variable: str) -> str:
    if not (value := variable_value(variable)):
        # Anything but an ordinary name may be a key that was pasted by mistake.
        shown = variable if variable.isupper() and "_" in variable else "that it names"
        raise UsageError(f"the environment variable {shown} is not set.")
    return value


def _key(entry: _Entry, url: str | None) -> str | None:
    """With no `key_variable`, only the provider's own server gets the provider's usual key."""
    if entry.key_variable:
        return _value(entry.key_variable)
    if entry.key_variable == "":
        return ""
    if url is not None and not is_own_server(entry.provider, Address.parse(url, "base_url").url):
        return ""
    return _value("OPENAI_API_KEY") if entry.provider == "openai" else None


def _read(path: PathLike) -> dict[str, _Entry]:
    try:
        with Path(path).expanduser().open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the models file {path}: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} is larger than 1 MB, so it is no models file.")
    if (text := text_of(data)) is None:
        raise UsageError(f"{path} is not text. Save it as TOML in UTF-8.")
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    if not tables:
        raise UsageError(f"{path} names no model. Each has a table, such as [fast].")
    entries = {}
    for name, table in tables.items():
        try:
            entries[name] = _checked(name, table)
        except UsageError as error:
            raise UsageError(f"{path}: [{name}]: {error}") from None
    return entries


def _checked(name: str, table: object) -> _Entry:
    if not isinstance(table, dict):
        raise UsageError("this is no table. Put each model's keys under a line such as [fast].")
    if not name.strip() or name != name.strip() or "=" in name or not name.isprintable():
        raise UsageError("a model's name has no = in it, and no space at either end.")
    for key, value in table.items():
        if key in _Entry.__struct_fields__:
            continue
        if key.lower().replace("-", "_") in ("key", "api_key", "token"):
            raise UsageError(_KEY_ADVICE)
        hint = did_you_mean(key, _Entry.__struct_fields__)
        if not hint and isinstance(value, dict):
            whole = key if name == "models" else f"{name}.{key}"
            hint = f' If it is part of a name, write ["{whole}"].'
        known = f" Choose from: {', '.join(_Entry.__struct_fields__)}."
        raise UsageError(f"{key} is not a key.{hint or known}")
    try:
        entry = msgspec.convert(table, _Entry)
    except msgspec.ValidationError as error:
        raise UsageError(f"{str(error).replace('`$.', '`')}.") from None
    known_provider(entry.provider)
    if entry.api is not None and entry.provider != "openai":
        raise UsageError("api is only for the provider openai.")
    if entry.base_url is not None:
        Address.parse(entry.base_url, "base_url")
    if entry.key_variable and not is_variable(entry.key_variable):
        raise UsageError(f"key_variable is the name of an environment variable. {_KEY_ADVICE}")
    if not all(map(is_variable, entry.header_variables.values())):
        raise UsageError("header_variables holds names of environment variables, not their values.")
    if isinstance(entry.prices, dict):
        read_prices(entry.prices)
    return entry
