"""Pickles plain objects, leaving entities and known classes as references."""

import dataclasses
import io
import itertools
import os
import pickle
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, ForwardRef, NamedTuple

import cloudpickle

from townsim.errors import UsageError
from townsim.protocol import PYTHON, Payload
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.generators import generator_name
from townsim.state.objects.strategies import Cached
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase

Reduction = tuple[Any, ...]
"""What `__reduce__` returns: how pickle is to rebuild an object."""
_WHOLE_COUNT = re.compile(r"count\((-?\d+(?:, -?\d+)?)\)")
_HEAP_TYPE = 1 << 9
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_FUNCTION_ATTRIBUTES = (
    "__annotations__",
    "__defaults__",
    "__dict__",
    "__doc__",
    "__kwdefaults__",
    "__module__",
    "__name__",
    "__qualname__",
)


def townsim_hook(name: str, /, *args: Any) -> Any:
    """Stands in a pickle for a call that the unpickler answers. It is matched by its name alone,
    so stored pickles do not depend on where our code lives.
    """
    raise UsageError(f"only townsim can read this pickle ({name}).")


def hook(name: str, *args: Any) -> Reduction:
    return townsim_hook, (name, *args)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The base of our picklers. Subclasses say how entities, classes and functions are saved."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.has_code = False
        self._cells: dict[int, tuple[_DeferredHook, CellType]] = {}
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, protocol=5, buffer_callback=self._buffers.append)

    def entity_number(self, entity: EntityBase) -> int:
        return 0

    def special(self, obj: Any) -> Reduction | None:
        return None

    def named(self, thing: Any) -> Reduction | None:
        """A reference by name, for a class or function that plain pickle could not find."""
        name = self.catalog.name_of(thing)
        sent = name is not None and name.partition(":")[0] in self.catalog.modules
        return hook("named", name) if sent or name in self.catalog.listed else None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is townsim_hook:
            return NotImplemented
        if obj is dataclasses.MISSING:  # a copy of it would count as a field's default
            return getattr, (dataclasses, "MISSING")
        if name := generator_name(obj):
            return hook("named", name)
        reduction = self.special(obj)
        if reduction is None:
            if issubclass(kind, EntityBase) and (number := self.entity_number(obj)):
                reduction = hook("entity", number)
            elif kind is FunctionType or (issubclass(kind, type) and not is_built_in_class(obj)):
                reduction = self.named(obj)
            elif kind is CodeType:
                self.has_code = True
            elif kind is Cached and _cannot_be_imported(obj):  # which is how pickle would save it
                reduction = hook("cached", obj.__wrapped__, obj.cache_parameters())
            elif kind is ForwardRef and getattr(obj, "__globals__", None) is not None:
                reduction = ForwardRef, (obj.__forward_arg__,)  # Python 3.14 keeps a module in it
            elif kind is cached_property:  # Python 3.11 keeps a lock in it
                reduction = cached_property, (obj.func,), {"attrname": obj.attrname}
            elif kind is itertools.count and (shown := _WHOLE_COUNT.fullmatch(repr(obj))):
                # Python 3.14 does not pickle it, and a chart with named categories holds one.
                reduction = kind, tuple(map(int, shown[1].split(",")))
            elif is_closed_file(obj):
                text = [getattr(obj, name, None) for name in ("encoding", "errors")]
                reduction = hook("closed_file", obj.name, obj.mode, *text)
        return reduction or _as_defined(obj, super().reducer_override(obj))

    def function_in(
        self, function: FunctionType, namespace: Any, names: dict[str, Any]
    ) -> Reduction:
        """A function that is rebuilt inside `namespace`, to which `names` are then added."""
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        closure = function.__closure__ or ()
        made = hook("function", function.__code__, namespace, tuple(map(self._cell, closure)))
        contents = [(i, *_content(cell)) for i, cell in enumerate(closure)]
        return *made, (attributes, names, contents), None, None, _DeferredHook("fill_function")

    def _cell(self, cell: CellType) -> "_DeferredHook":
        # One stand-in per cell, so that closures which shared a variable still do.
        return self._cells.setdefault(id(cell), (_DeferredHook("cell"), cell))[0]

    def payload(self) -> Payload:
        """What has been dumped. The buffers are still the objects' own memory."""
        buffers: list[Any] = [buffer.raw() for buffer in self._buffers]
        return Payload(self._file.getvalue(), buffers, python=PYTHON if self.has_code else "")


def _cannot_be_imported(function: Any) -> bool:
    path = getattr(function, "__qualname__", "<")
    return function.__module__ in ("__main__", CELL_MODULE) or "<" in path


def _as_defined(obj: Any, reduction: Any) -> Any:
    """Keep the order of a class's members, which cloudpickle sorts, and its `__slots__`."""
    is_class = issubclass(type(obj), type) and type(reduction) is tuple
    if not is_class or getattr(reduction[0], "__name__", "") != "_make_skeleton_class":
        return reduction
    _, _, bases, namespace, *_ = reduction[1]
    # A named tuple sets `__slots__` itself, and refuses to be given them.
    if type(obj) is type and "__slots__" in vars(obj) and NamedTuple not in bases:
        namespace["__slots__"] = vars(obj)["__slots__"]
    members = reduction[2][0]
    for name in vars(obj):
        if name in members:
            members[name] = members.pop(name)
    return reduction


class _DeferredHook:
    """An object that unpickles as the result of a hook."""

    def __init__(self, name: str, *args: Any) -> None:
        self.reduction = hook(name, *args)

    def __reduce__(self) -> Reduction:
        return self.reduction

    def __call__(self, *args: Any) -> None:
        """Pickle wants a state setter to be callable."""


def deferred_hook(name: str, *args: Any) -> Any:
    return _DeferredHook(name, *args)


def is_built_in_class(obj: Any) -> bool:
    """Whether this is a C class of `builtins`. Some, such as the class of functions, cannot be
    imported, yet must never be listed in a catalog.
    """
    return isinstance(obj, type) and obj.__module__ == "builtins" and not obj.__flags__ & _HEAP_TYPE


def is_cell_function(obj: Any) -> bool:
    return (
        type(obj) is FunctionType
        and obj.__globals__.get("__name__") == CELL_MODULE
        and "__spec__" not in obj.__globals__
    )


def is_closed_file(obj: Any) -> bool:
    """Whether this is what `with open(...) as file:` leaves in its variable."""
    return type(obj) in _FILES and hasattr(obj, "name") and hasattr(obj, "mode") and obj.closed


def _closed_file(name: Any, mode: str, encoding: str | None, errors: str | None) -> Any:
    """A closed file of this name, made without touching the file itself."""
    with open(os.open(os.devnull, os.O_RDWR), mode, encoding=encoding, errors=errors) as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def _content(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _make_function(code: CodeType, namespace: dict[str, Any], cells: tuple[CellType, ...]) -> Any:
    return FunctionType(code, namespace, closure=cells)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, names, contents = state
    for name in _FUNCTION_ATTRIBUTES:
        setattr(function, name, attributes[name])
    function.__globals__.update(names)
    for index, *content in contents:
        if content and function.__closure__:
            function.__closure__[index].cell_contents = content[0]


class Unpickler(pickle.Unpickler):
    """The reader of a payload's pickle. `hooks` answer the pickle's calls of `townsim_hook`."""

    def __init__(self, payload: Payload, catalog: Catalog, **hooks: Callable[..., Any]) -> None:
        if payload.python not in ("", PYTHON):
            raise UsageError(
                f"it holds functions that were saved by Python {payload.python}, "
                f"which Python {PYTHON} cannot run"
            )
        super().__init__(io.BytesIO(payload.data), buffers=payload.buffers)
        self.catalog = catalog
        self.hooks: dict[str, Callable[..., Any]] = {
            "named": self.resolve,
            "cell": CellType,
            "closed_file": _closed_file,
            "cached": lambda function, options: lru_cache(**options)(function),
            "function": _make_function,
            "fill_function": lambda: _fill_function,
            **hooks,
        }

    def resolve(self, name: str) -> Any:
        return self.catalog.resolve(name)

    def find_class(self, module: str, name: str) -> Any:
        if name == "townsim_hook":
            return lambda what, /, *args: self.hooks[what](*args)
        if module in self.catalog.modules:
            return self.catalog.resolve(f"{module}:{name}")
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name.startswith("_make_skeleton_"):
            # Without its tracking id, or cloudpickle would overwrite a class that is in use here.
            return lambda *args: found(*args[:-2], None, args[-1])
        return found
