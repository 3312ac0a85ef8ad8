"""Decides whether pickling would bring values back with their identity, aliasing and order.

Only what is known to come back counts. Whatever this module does not recognise is a doubt, and a
recovery then runs the journal again instead.
"""

import copyreg
import ctypes
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

from townsim.kernel.cells.hashing import stable_hash
from townsim.kernel.recovery.variable_digests import StaticsWatch, globals_used
from townsim.kernel.serialization.pickling import is_cell_function, is_closed_file
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.objects import strategies
from townsim.state.objects.strategies import WORD, Cached, address_of, is_value, layout_of, parts_of
from townsim.state.ordered_set import OrderedSet
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase, Tracked, record_of

_KNOWN_PACKAGES = (
    *("_random", "array", "builtins", "collections", "dataclasses", "datetime", "decimal", "enum"),
    *("fractions", "functools", "operator", "pathlib", "random", "re", "types", "typing", "uuid"),
    *("zoneinfo", "networkx", "numpy", "pandas", "pydantic", "pydantic_core", "scipy", "shapely"),
    *("sklearn", "townsim"),
)
"""Packages whose own ways of pickling keep all of an object's state."""
_STATE_IN_C = ("operator", "pydantic_core", "scipy", "sklearn")
"""Those whose objects of C code are known too."""
_PICKLING_METHODS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__new__", "__getattr__"),
    *("__getnewargs__", "__getnewargs_ex__"),
)
_FILLING_METHODS = ("__iter__", "__setitem__", "items", "append", "extend")
"""Pickle calls these on a subclass of a built-in container."""
_BY_NAME = (
    *(ModuleType, GenericAlias, UnionType, GetSetDescriptorType, MemberDescriptorType),
    *(MethodDescriptorType, WrapperDescriptorType, type(...), type(NotImplemented)),
    type(vars(namedtuple("Pair", "first"))["first"]),
)
_WRAPPERS = (slice, partial, property, staticmethod, classmethod, MethodType)
_DECLARATIONS: tuple[str, ...] = (
    "__dataclass_",
    "__annotat",
    "__pydantic_",
    "__orig_bases__",
    "__parameters__",
)
_DECLARATIONS += ("_abc_", "__abstractmethods__", "__type_params__")
_PLAIN = (list, tuple, dict)

HASH_OF_TEXT = hash("townsim")
"""It differs between processes unless they were started with one PYTHONHASHSEED, as kernels are."""


class Audit:
    """One pass over a kernel's variables. Each finding is given under the variable's label."""

    def __init__(
        self,
        statics: StaticsWatch,
        special: Callable[[Any], Iterable[Any] | None],
        scopes: Iterable[Any],
    ) -> None:
        """For what the pickler saves by name or in a way of its own, `special` gives the parts that
        are saved with it. `scopes` are the sessions' namespaces.
        """
        self.doubts: dict[str, str] = {}
        """Why a variable may not come back exactly."""
        self.by_address: dict[str, None] = {}
        """The variables with a set whose order depends on addresses in memory."""
        self.by_text: dict[str, None] = {}
        """The variables with a set whose order depends on `HASH_OF_TEXT`."""
        self._statics, self._special = statics, special
        self._met: dict[int, Any] = {}
        self._copied: dict[int, Any] = {address_of(scope): scope for scope in scopes}
        """What is pickled only as a part of its holder, so that nothing else may lead to it."""
        self._in_frames: dict[int, Any] = {}
        self._label = ""

    def check(self, label: str, value: Any) -> None:
        self._label, pending = label, [value]
        while pending:
            obj = pending.pop()
            if type(obj) not in SCALAR_TYPES and (at := address_of(obj)) not in self._met:
                self._met[at] = obj
                if at in self._copied:
                    self._doubt("it is a part of another object")
                if at in self._statics.mutable:
                    self._doubt(f"it shares an object with {self._statics.mutable[at][0]}")
                try:
                    pending.extend(self._parts(obj))
                except Exception as error:  # an object's own code may run
                    self._doubt(f"it could not be examined ({type(error).__name__})")

    def _doubt(self, why: str) -> tuple[()]:
        self.doubts.setdefault(self._label, why)
        return ()

    def _parts(self, obj: Any) -> Iterable[Any]:
        kind = type(obj)
        if kind in _PLAIN:
            if kind is dict:
                self._check_keys(obj)
            return [*obj, *obj.values()] if kind is dict else obj
        if kind is set or kind is frozenset or kind is OrderedSet:
            self._check_set(obj)
            return list(obj)
        if (parts := self._special(obj)) is not None or issubclass(kind, _BY_NAME):
            return parts or ()
        if kind is FunctionType:
            return self._function_parts(obj)
        if issubclass(kind, type):
            if obj.__module__ != CELL_MODULE:
                return self._doubt(f"it holds {obj.__name__}, a class that has no lasting name")
            members = vars(obj).items()
            own = (member for name, member in members if not name.startswith(_DECLARATIONS))
            return [kind, *obj.__bases__, *own]
        if issubclass(kind, EntityBase | Tracked):
            return self._doubt("it holds a part of an entity that the world no longer has")
        if issubclass(kind, Enum):
            if kind.__module__ == CELL_MODULE and any(x[0] != "_" for x in vars(obj)):
                self._doubt(f"it holds a member of {kind.__name__} that has attributes")
            return [kind, obj.value]
        if is_closed_file(obj):
            return ()
        if kind is cached_property:
            return [obj.func]
        if kind is BuiltinFunctionType:
            return [obj.__self__]
        return self._instance_parts(obj)

    def _instance_parts(self, obj: Any) -> Iterable[Any]:
        kind: Any = type(obj)
        attributes, content = layout_of(kind)[:2]
        if why := _doubt_about(kind):
            return self._doubt(why)
        if isinstance(content, strategies.Array):
            if not (obj.flags.c_contiguous or obj.flags.f_contiguous):
                self._doubt("it is a view of an array")
            self._check_memory(obj, in_frame=False)
        elif isinstance(content, strategies.Frame):
            for block in obj._mgr.blocks:
                values = getattr(block.values, "_ndarray", block.values)
                if hasattr(values, "base"):
                    self._check_memory(values, in_frame=not content.deep)
        elif isinstance(content, strategies.Generator):
            return [obj.bit_generator]
        elif isinstance(content, strategies.Pairs):
            self._check_keys(dict.keys(obj))
        if attributes is None:
            return [kind, *parts_of(obj)]
        if attributes.has_dict and content is not strategies.LEADS_ON:
            self._claim(object.__getattribute__(obj, "__dict__"))
        # Nothing depends on the order of this set.
        names = attributes.take(obj).get("__pydantic_fields_set__")
        return [kind, *(part for part in parts_of(obj) if part is not names)]

    def _claim(self, part: Any) -> None:
        at = address_of(part)
        if at in self._met or at in self._copied or at in self._in_frames:
            self._doubt("it shares its memory with another object")
        self._copied[at] = part

    def _check_memory(self, array: Any, *, in_frame: bool) -> None:
        """Frames may share memory with each other, as the first write to one copies it."""
        owner = strategies.memory_of(array)
        if owner.base is not None and type(owner.base) is not bytes:
            owner = getattr(owner.base, "obj", owner.base)
        at = address_of(owner)
        if at in self._statics.mutable:
            self._doubt(f"it shares an array with {self._statics.mutable[at][0]}")
        elif in_frame and at not in self._met and at not in self._copied:
            self._in_frames[at] = owner
        elif owner is not array or in_frame:
            self._claim(owner)
        elif at in self._in_frames:
            self._doubt("it shares its memory with a table")

    def _function_parts(self, function: FunctionType) -> Iterable[Any]:
        cells, scope = function.__closure__ or (), function.__globals__
        parts = [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
        if _is_generated(function):
            return parts
        parts.extend(part for cell in cells for part in parts_of(cell))
        if not (is_cell_function(function) or module_of(scope)):
            # It is saved with a copy of the globals that it uses.
            used = [name for name in globals_used(function.__code__) if name in scope]
            if self._statics.has(function) or self._statics.shares_globals(function, used):
                self._doubt(f"it holds {function.__qualname__}, a function of a script")
            parts.extend(scope[name] for name in used)
        return parts

    def _check_keys(self, keys: Iterable[Any]) -> None:
        """An object in a cycle may be hashed before it has its attributes again."""
        if not SCALAR_TYPES.issuperset(map(type, keys)):
            for key in keys:
                kind: Any = type(key)
                if _has_own_hash(kind) and not all(map(is_value, parts_of(key))):
                    self._doubt(f"it holds a {type(key).__name__} with a __hash__ of its own")

    def _check_set(self, members: Any) -> None:
        self._check_keys(members)
        sources = {source for member in members for source in _hash_sources(member)}
        if type(members) is OrderedSet:
            if list(members._order) != list(members):
                self._doubt("it holds a set whose order follows from its history")
            return
        if "address" in sources and len(members) > 1:
            self.by_address[self._label] = None  # running the journal would come no closer
            return
        if "text" in sources and len(members) > 1:
            self.by_text[self._label] = None
        if "host" in sources or _table_of(type(members)(list(members))) != _table_of(members):
            self._doubt("it holds a set whose order follows from its history")


def module_of(scope: Mapping[str, Any]) -> str:
    """The name of the imported module whose globals these are, or else an empty string."""
    name = str(scope.get("__name__"))
    return name if name != "__main__" and scope.get("__spec__") else ""


@lru_cache(maxsize=4096)
def _doubt_about(kind: type) -> str:
    """Why the instances of a class are not known to come back. Empty if they are."""
    layout, name = layout_of(kind), kind.__name__
    content = layout.content
    is_known = _package_of(kind) in _KNOWN_PACKAGES
    if content is strategies.LEADS_ON and not issubclass(kind, _WRAPPERS):
        return f"it holds a {name}, which refers to another object"
    if kind is Cached:
        return "it holds a cache, whose content cannot be saved"
    if content is strategies.OPAQUE and _package_of(kind) not in _STATE_IN_C:
        return f"it holds a {name}, whose state cannot be saved"
    if isinstance(content, strategies.Members):
        return f"it holds a {name}, a subclass of set"
    is_container = isinstance(content, strategies.Sequence | strategies.Pairs)
    if not is_known and (layout is strategies.VALUE or not (content is None or is_container)):
        has_no_state = kind.__basicsize__ <= object.__basicsize__ + 2 * WORD
        if not (has_no_state and "__slots__" in vars(kind)):
            return f"it holds a {name}, which is not known to be saved whole"
    if not is_known and kind in copyreg.dispatch_table:
        return f"it holds a {name}, which is pickled in a way of its own"
    methods = [*_PICKLING_METHODS]
    if is_container and not issubclass(kind, tuple):
        methods += _FILLING_METHODS
    if issubclass(kind, Counter | OrderedDict | defaultdict | deque):
        methods.append("__init__")
    if layout.attributes and layout.attributes.slots and not hasattr(kind, "__setstate__"):
        methods.append("__setattr__")
    for method in methods:
        home = next((base for base in kind.__mro__ if method in vars(base)), object)
        if not _is_known_method(home, vars(home).get(method)):
            return f"it holds a {name}, which has a {method} of its own"
    return ""


def _package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _is_known_method(home: type, method: Any) -> bool:
    function = getattr(method, "__func__", method)
    if type(function) is not FunctionType:
        return _package_of(home) in _KNOWN_PACKAGES
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in _KNOWN_PACKAGES or _is_generated(function)


def _is_generated(function: FunctionType) -> bool:
    """Whether a dataclass or a named tuple wrote this method."""
    is_wrapper = function.__globals__.get("__name__") in ("dataclasses", "reprlib")
    is_written = is_wrapper or function.__code__.co_filename == "<string>"
    return is_written and function.__name__.startswith("__")


@lru_cache(maxsize=4096)
def _has_own_hash(kind: Any) -> bool:
    is_ours = kind.__hash__ is stable_hash or issubclass(kind, EntityBase | Enum)
    return type(kind.__hash__) is FunctionType and not is_ours


def _hash_sources(member: Any, depth: int = 0) -> Iterable[str]:
    """What a member's hash depends on, besides its value."""
    kind: Any = type(member)
    if issubclass(kind, EntityBase):
        record = record_of(member)
        return () if record.hash == record.number else ("host",)
    if member is None:
        return ("address",) if sys.version_info < (3, 12) else ()
    if kind.__hash__ is object.__hash__ or (kind is float and member != member):
        return ("address",)
    if kind in (int, bool, float) or kind.__hash__ is stable_hash:
        return ()
    parts = parts_of(member) if depth < 10 and kind not in SCALAR_TYPES else []
    return [x for part in parts for x in _hash_sources(part, depth + 1)] if parts else ("text",)


class _SetHead(ctypes.Structure):
    """The fields of CPython's `PySetObject` that follow its header."""

    _fields_ = [
        (name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")
    ]


def _table_of(members: Any) -> tuple[int, bytes]:
    """Where a set's members and its removed members sit, and where `pop` goes on.

    Those decide its order now and after any later change, and a pickle does not hold them.
    """
    head = _SetHead.from_address(id(members) + object.__basicsize__)
    size = 2 * WORD * (head.mask + 1)
    return head.finger, bytes((ctypes.c_char * size).from_address(head.table))
