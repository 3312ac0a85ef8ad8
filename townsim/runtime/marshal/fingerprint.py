"""Tells whether two processes have the same class, where no module's name can say so."""

import dataclasses
import dis
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from townsim.kernel.serialization.modules import is_own
from townsim.runtime.marshal.allowlist import defined_in
from townsim.state.codec.generators import generator_name
from townsim.state.schema import Declaration
from townsim.util import own_annotations

SCRIPTS = ("__main__", "__mp_main__")
"""A script's module, and the same in a child that `multiprocessing` has spawned."""
_PLAIN = (str, bytes, int, float, complex, bool, type(None))
_METHODS = (FunctionType, staticmethod, classmethod, property)
_PRIVATE_DATA = (list, tuple, set, frozenset, dict, Declaration)
_DEEPEST = 100


def is_importable(thing: Any) -> bool:
    module = getattr(thing, "__module__", None) or "builtins"
    if module in SCRIPTS:
        return False
    return module == "builtins" or defined_in(sys.modules.get(module), thing.__qualname__) is thing


def fingerprint(cls: type) -> str:
    """A hash of a class's bases, fields, defaults and methods, and the script's code they use.

    It is the same for a copy that cloudpickle has made, as in a Ray task.
    """
    return hashlib.blake2b(_Describer().text(cls).encode(), digest_size=6).hexdigest()


def fingerprints_by_name(roots: Iterable[Any]) -> tuple[dict[str, str], set[str]]:
    """A hash of each class, function and variable of a script or a notebook that `roots` lead to.

    The modules that they lead to are given by name.
    """
    describer, texts = _ShallowDescriber(), defaultdict(set)
    for root in roots:
        describer.text(root)
    for name, thing in describer.found:  # grows as each leads to more
        texts[name].add(describer.own_text(thing))
    digests = {
        name: hashlib.blake2b("\0".join(sorted(each)).encode(), digest_size=6).hexdigest()
        for name, each in texts.items()
    }
    return digests, describer.modules


def local_equivalent(qualname: str, wanted: str) -> type | None:
    """This process's class with that fingerprint. In a Ray task, no module holds it."""
    in_script = defined_in(sys.modules.get("__main__"), qualname)
    alike = [cls for cls in _all_classes() if cls.__qualname__ == qualname]
    for cls in [*(cls for cls in alike if cls is in_script), *reversed(alike)]:
        if not is_importable(cls) and fingerprint(cls) == wanted:
            return cls
    return None


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()
    for parent in pending:
        children: list[type] = type.__subclasses__(parent)
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def _globals_used(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant)


class _Describer:
    """A writer of the text that a fingerprint hashes."""

    def __init__(self) -> None:
        self._within: list[int] = []
        self._code: dict[int, Any] = {}

    def text(self, thing: Any) -> str:
        if type(thing) in _PLAIN:
            return repr(thing)
        if name := generator_name(thing):
            return name
        if isinstance(thing, ModuleType):
            return thing.__name__
        if isinstance(thing, type | FunctionType):
            if is_importable(thing):
                return f"{thing.__module__}:{thing.__qualname__}"
            if id(thing) in self._code:
                return thing.__name__
            self._code[id(thing)] = thing
        if id(thing) in self._within or len(self._within) > _DEEPEST:
            return "..."
        self._within.append(id(thing))
        try:
            texts = [self.text(part) for part in self._parts(thing)]
        finally:
            self._within.pop()
        return f"({', '.join(sorted(texts) if isinstance(thing, set | frozenset) else texts)})"

    def _parts(self, thing: Any) -> list[Any]:
        if isinstance(thing, type):
            return _class_parts(thing)
        if isinstance(thing, FunctionType):
            return _function_parts(thing)
        if isinstance(thing, CodeType):
            return [thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames]
        if isinstance(thing, staticmethod | classmethod):
            return [type(thing), thing.__func__]
        if isinstance(thing, property):
            return [thing.fget, thing.fset]
        if isinstance(thing, dict):
            return list(thing.items())
        if isinstance(thing, list | tuple | set | frozenset):
            return list(thing)
        try:
            recipe = thing.__reduce_ex__(2)
            return [recipe] if isinstance(recipe, str) else list(recipe)
        except Exception:
            return [type(thing)]


class _ShallowDescriber(_Describer):
    """A describer that lists the code and globals that it meets, and only names them."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[str, Any]] = []
        self.modules: set[str] = set()
        self._listed: set[tuple[str, int]] = set()

    def _list(self, name: str, thing: Any) -> str:
        if (name, id(thing)) not in self._listed:
            self._listed.add((name, id(thing)))
            self.found.append((name, thing))
        return name

    def text(self, thing: Any) -> str:
        if isinstance(thing, ModuleType):
            self.modules.add(thing.__name__)
        elif isinstance(thing, type | FunctionType):
            module = thing.__module__ or ""
            self.modules.add(module)
            if not is_importable(thing) and (module in SCRIPTS or is_own(module)):
                return self._list(thing.__qualname__.rpartition("<locals>.")[2], thing)
            if isinstance(thing, FunctionType) and not is_importable(thing):
                # A library's wrapper counts for what it holds, so an upgrade changes nothing.
                return f"{thing.__name__}{super().text(_Closure(thing))}"
            return thing.__qualname__
        elif hasattr(type(thing), "cache_info"):  # `functools.cache`, which is pickled by name
            return self.text(thing.__wrapped__)
        return super().text(thing)

    def own_text(self, thing: Any) -> str:
        if not isinstance(thing, type | FunctionType):
            return self.text(thing)
        if isinstance(thing, type):
            private = {k: v for k, v in vars(thing).items() if k[0] == "_" and k[-1] != "_"}
            data = {k: v for k, v in private.items() if isinstance(v, _PRIVATE_DATA)}
            return self.text([*_class_parts(thing), data])
        *parts, _ = _function_parts(thing)
        names = sorted(set(_globals_used(thing.__code__)) & thing.__globals__.keys())
        for name, value in ((name, thing.__globals__[name]) for name in names):
            is_code = isinstance(value, type | FunctionType | ModuleType)
            parts.append(value if is_code else self._list(name, value))
        return self.text(parts)

    def _parts(self, thing: Any) -> list[Any]:
        if isinstance(thing, MappingProxyType):
            return list(thing.items())
        if isinstance(thing, _Closure):
            if id(thing.function) in self._code:
                return []
            self._code[id(thing.function)] = thing.function
            return _function_parts(thing.function)[1:4]
        return super()._parts(thing)


@dataclasses.dataclass
class _Closure:
    """A function that stands only for its defaults and the variables that it encloses."""

    function: FunctionType


def _class_parts(cls: type) -> list[Any]:
    own = vars(cls)
    # Other private names are caches and bookkeeping, which differ from process to process.
    members = {
        name: value
        for name, value in sorted(own.items())
        if not name.startswith("_")
        or (isinstance(value, _METHODS) and not name.startswith("__annotate"))
        or (type(value) in _PLAIN and not name.endswith("_"))
    }
    return [
        cls.__qualname__,
        cls.__bases__,
        "" if dataclasses.is_dataclass(cls) else own.get("__doc__"),
        list(own_annotations(cls)),
        {name: repr(field) for name, field in own.get("__pydantic_fields__", {}).items()},
        {name: x.value for name, x in cls.__members__.items()} if issubclass(cls, Enum) else {},
        {k: v for k, v in members.items() if isinstance(v, _METHODS) or not issubclass(cls, Enum)},
    ]


def _function_parts(function: FunctionType) -> list[Any]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:
            cells.append(None)
    used = {
        name: value
        for name in sorted(set(_globals_used(function.__code__)))
        if type(value := function.__globals__.get(name)) in _PLAIN
        or isinstance(value, type | FunctionType)
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]
