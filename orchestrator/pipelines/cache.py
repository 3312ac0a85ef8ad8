"""A pipeline's cache: fingerprints of data and code, and the run file that holds saved outputs.

A fingerprint is the same in every process. The file also records each attempt and model call.
"""

import dataclasses
import dis
import hashlib
import importlib.util
import io
import logging
import pickle
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, get_args

import cloudpickle
import msgspec

from townsim.agents.models.base import Usage
from townsim.kernel.serialization.modules import is_own, own_sources
from townsim.orchestrator.pipelines.stage import Stage
from townsim.protocol import PYTHON
from townsim.released_names import released_name
from townsim.runtime.client import KernelClient
from townsim.state.arguments import type_text
from townsim.state.codec import encoding
from townsim.state.codec.encoding import SCALAR_TYPES, valid_text
from townsim.state.objects.statics import global_names
from townsim.state.records import EntityBase
from townsim.storage.database import to_json
from townsim.storage.file import RunFile
from townsim.storage.journal import MAX_ROW
from townsim.storage.model_calls import Conversations
from townsim.util import PathLike, own_annotations

UNKNOWN = "?"
"""The start of the digest of a value that has no fingerprint."""
_CACHED = type(cache(len))
_CODE = (FunctionType, MethodType, ModuleType, partial, type, _CACHED)
_MADE = "__create_fn__"  # in the name of a method that a dataclass generates
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)

log = logging.getLogger("townsim.pipeline")

Status = Literal["passed", "rejected", "failed", "reused", "fell back", "skipped", "running"]


def is_users(thing: Any) -> bool:
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return module in (None, "__main__", "__cell__") or is_own(module)


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether it holds nothing but numbers, text and the like."""
    if not depth or not isinstance(value, _CONTAINERS):
        return type(value) in SCALAR_TYPES
    parts = value.values() if isinstance(value, dict) else value
    return all(is_plain(part, depth - 1) for part in list(parts))


def _sources(module: str) -> list[tuple[str, str]]:
    return sorted((source.name, source.text) for source in own_sources(module, set()))


def _imported(code: CodeType, package: str | None) -> Iterator[str]:
    """What a function imports in its body, and so has under no global name."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, names = steps[place - 2].argval, steps[place - 1].argval
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * level + step.argval, package)
                yield from (module, *(f"{module}.{name}" for name in names or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imported(constant, package)


class _Hasher(pickle.Pickler):
    """A pickler that feeds a hash, which ignores line numbers, comments and the order of sets."""

    def __init__(self, variables: dict[str, Any] | None) -> None:
        self.digest = hashlib.blake2b(digest_size=16)
        self.variables = variables
        self._met: set[int] = set()
        super().__init__(SimpleNamespace(write=self.digest.update), protocol=5)

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in (set, frozenset):
            return sorted(fingerprint(item) or "" for item in obj)
        if kind is CodeType:
            return [obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames]
        if kind is ModuleType:
            return [obj.__name__, _sources(obj.__name__)]
        if kind is _CACHED:
            return [obj.__wrapped__]
        if kind is KernelClient:  # an inline one leads to all that its runtime holds
            raise pickle.PicklingError("a runtime has no fingerprint")
        if kind is not FunctionType and not isinstance(obj, type):
            return None
        described: list[Any] = [*released_name(obj.__module__, obj.__qualname__)]
        if id(obj) not in self._met and is_users(obj):
            self._met.add(id(obj))
            described += self._function(obj) if kind is FunctionType else _members(obj)
        return described

    def reducer_override(self, obj: Any) -> Any:
        """Leave out fields that townsim's own classes have gained, so that older keys hold."""
        kind = type(obj)
        if not (kind.__module__.startswith("townsim.") and dataclasses.is_dataclass(kind)):
            return NotImplemented
        added = (x for x in dataclasses.fields(kind) if encoding.added_field in x.metadata)
        unset = {field.name for field in added if getattr(obj, field.name) == field.default}
        make, arguments, state, *rest = obj.__reduce_ex__(5)
        if not (unset and isinstance(state, dict)):
            return NotImplemented
        return make, arguments, {k: v for k, v in state.items() if k not in unset}, *rest

    def _function(self, function: FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        used = {name: scope[name] for name in global_names(code) if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                used[name] = cell.cell_contents
        for name, module in list(used.items()):  # such as config.DEPTH, which a script may set
            if type(module) is ModuleType and is_users(module):
                read = {x: vars(module)[x] for x in global_names(code) if x in vars(module)}
                used |= {f"{name}.{x}": v for x, v in read.items() if not isinstance(v, _CODE)}
        used["<defaults>"] = (function.__defaults__, function.__kwdefaults__)
        for name, value in list(used.items()):
            if self.variables is not None and not isinstance(value, _CODE):
                # Numbered, since lambdas share a name, as do the closures of one factory.
                key = f"{len(self.variables)} {function.__qualname__}.{name}"
                self.variables[key] = used.pop(name)
        return [code, used, [_sources(x) for x in _imported(code, scope.get("__package__"))]]


def _is_setting(name: str, member: Any) -> bool:
    """Libraries keep their own machinery in a class too, under private names."""
    if name.startswith("_"):
        return not name.endswith("_") and is_plain(member)
    return not hasattr(type(member), "__get__")


def _members(cls: type) -> list[Any]:
    found: list[Any] = [cls.__bases__, repr(own_annotations(cls) or None)]
    for name, member in vars(cls).items():
        if name.startswith("__annotate"):  # the function that computes the annotations
            continue
        if isinstance(member, cached_property):
            member = member.func
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        written = type(member) is FunctionType and _MADE not in member.__code__.co_qualname
        if name in ("__dataclass_fields__", "__pydantic_fields__"):
            found += [(x, field.default, field.default_factory) for x, field in member.items()]
        elif written or type(member) is _CACHED or _is_setting(name, member):
            found.append((name, member))
    return found


def fingerprint(value: Any, variables: dict[str, Any] | None = None) -> str | None:
    """A digest of the value, or None if the value cannot be pickled.

    If `variables` is given, the data that the value's functions use goes there, not in the digest.
    """
    for without_memo in (True, False):  # equal objects give one digest, unless there is a cycle
        hasher = _Hasher(variables)
        hasher.fast = without_memo
        with suppress(Exception):
            hasher.dump(value)
            return hasher.digest.hexdigest()
    return None


def digest_of(value: Any) -> str:
    """The value's fingerprint. A value that has none counts as changed each time."""
    return fingerprint(value) or UNKNOWN + secrets.token_hex(16)


@dataclass(frozen=True, kw_only=True)
class StageAttempt:
    """One attempt at a stage. The status `fell back` marks a fallback's accepted attempt.

    Only `Pipeline.stream` gives the status `running`, as an attempt begins.
    """

    stage: str
    worker: str
    number: int
    status: Status
    problem: str = ""
    started: float
    seconds: float
    usage: Usage = Usage()
    item: int | None = encoding.added_field(None, repr=False)
    """The place in the list of the item that it was for, in a stage that has `each`."""


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    for part in get_args(hint):
        yield from _classes_in(part)


def _stored_name(thing: type | FunctionType) -> str:
    return ":".join(released_name(thing.__module__, thing.__qualname__))


def _of_this_program(name: str, declared: Mapping[str, type]) -> Any:
    module, _, path = name.partition(":")
    return declared.get(name) or (
        vars(sys.modules[module]).get(path) if module == "__main__" else None
    )


class _Saver(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler of outputs. It stores a script's classes by name, for the next run to find."""

    declared: Mapping[str, type]
    python = ""
    """The version of Python, if the pickle holds bytecode."""

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) is CodeType:
            self.python = PYTHON
        if isinstance(obj, EntityBase):
            raise TypeError("it holds entities, which live in their runtime")
        if isinstance(obj, type | FunctionType):
            name = _stored_name(obj)
            return name if _of_this_program(name, self.declared) is obj else None
        return None


class _Loader(pickle.Unpickler):
    """An unpickler of outputs, which finds a script's classes in the running program."""

    declared: Mapping[str, type]

    def persistent_load(self, name: Any) -> Any:
        if (found := _of_this_program(name, self.declared)) is None:
            raise pickle.UnpicklingError(f"this program has no {name.partition(':')[2]}")
        return found


def dumps(value: Any, declared: Mapping[str, type]) -> tuple[str, bytes]:
    """The value's pickle, after the version of Python that it needs, if it needs one."""
    saver = _Saver(data := io.BytesIO(), protocol=5)
    saver.declared = declared
    saver.dump(value)
    if data.tell() > MAX_ROW:
        raise ValueError(f"it is larger than {MAX_ROW // 10**6} MB")
    return saver.python, data.getvalue()


def loads(data: bytes, declared: Mapping[str, type]) -> Any:
    loader = _Loader(io.BytesIO(data))
    loader.declared = declared
    return loader.load()


def _declared(stage: Stage) -> dict[str, type]:
    classes = (cls for kind in stage.outputs.values() for cls in _classes_in(kind))
    return {_stored_name(cls): cls for cls in classes}


class StageStore:
    """A pipeline's run file, opened for one run of the pipeline."""

    def __init__(self, out: PathLike | None, number: int | None = None) -> None:
        """`number` is that of an earlier pass, to add to it."""
        path = None if out is None else Path(out).expanduser()
        if path is not None and path.exists() and (path.is_dir() or path.stat().st_size):
            self.file = RunFile.reopen(path, "pipeline")
        else:
            self.file = RunFile.create(
                out, "pipeline", overwrite=path is not None and path.exists()
            )
            self.file.set(kind="pipeline")
            self.file.publish()
        self.conversations = Conversations(self.file)
        [(following,)] = self.file.query(
            "SELECT 1 + max((SELECT coalesce(max(pass), 0) FROM stages), "
            "(SELECT coalesce(max(tick), 0) FROM calls))"
        )
        self.number: int = number or following
        [(self._calls,)] = self.file.query(
            "SELECT coalesce(max(number), 0) FROM calls WHERE tick = ?", self.number
        )

    def record_attempt(self, stage: Stage, attempt: StageAttempt, **details: Any) -> None:
        sides = ({k: type_text(v) for k, v in x.items()} for x in (stage.inputs, stage.outputs))
        head = (self.number, attempt.stage, attempt.worker, valid_text(stage.task))
        verdict = (attempt.number, attempt.status, valid_text(attempt.problem) or None)
        cost = (attempt.started, attempt.seconds, attempt.usage.calls, attempt.usage.tokens)
        details = {"item": attempt.item, "each": stage.each, "when": stage._deciders, **details}
        self.file.put(
            "stages", (None, *head, *map(to_json, sides), *verdict, *cost, to_json(details))
        )
        self.file.commit()

    def save_outputs(
        self,
        key: str,
        stage: Stage,
        depends: dict[str, list[str | None]],
        values: Mapping[str, Any],
        digests: Mapping[str, str],
    ) -> None:
        """Queue a stage's outputs, which the next `record_attempt` commits."""
        rows = []
        for name, value in values.items():
            try:
                python, data = dumps(value, _declared(stage))
            except Exception as error:
                log.warning("%s cannot be saved, so its stage will run again: %s.", name, error)
                return
            rows.append((key, name, to_json(depends), digests[name], python, data))
        self.file.put("stage_outputs", *rows)

    def load_outputs(
        self, key: str, stage: Stage, depends: Mapping[str, str | None]
    ) -> tuple[dict[str, Any], dict[str, str]] | None:
        """The outputs and their digests, if nothing that made them has changed."""
        select = "SELECT name, depends, digest, python, value FROM stage_outputs WHERE key = ?"
        values, digests = {}, {}
        for name, then, digest, python, data in self.file.query(select, key):
            allowed = msgspec.json.decode(then)
            if python not in ("", PYTHON) or any(
                depends.get(x, "?") not in allowed[x] for x in allowed
            ):
                return None
            try:
                values[name], digests[name] = loads(data, _declared(stage)), digest
            except Exception as error:
                log.warning("%s cannot be loaded, so its stage runs again: %s.", name, error)
                return None
        return (values, digests) if values.keys() == stage.outputs.keys() else None

    def item_digests(self, digest: str, items: Sequence[Any]) -> list[str]:
        """The digests of a list's items, as they were when the list was first met.

        An object that was saved and loaded need not pickle as it did before.
        """
        select = "SELECT value FROM stage_outputs WHERE key = ? AND name = ''"
        for (data,) in self.file.query(select, digest):
            return msgspec.json.decode(data, type=list[str])
        digests = [digest_of(item) for item in items]
        if not digest.startswith(UNKNOWN):
            self.file.put("stage_outputs", (digest, "", "{}", "", "", msgspec.json.encode(digests)))
        return digests

    def number_call(self) -> int:
        self._calls += 1
        return int(self._calls)
