"""How the state of a plain object is saved, compared and put back in place.

An object's state has at most two parts: its attributes, and the items or other content that its
built-in base class holds. Each part is shallow.
"""

from __future__ import annotations

import array
import dataclasses
import gc
import io
import logging
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property, lru_cache, partial
from operator import is_
from pathlib import PurePath
from typing import Any, NamedTuple

from townsim.state.codec.encoding import SCALAR_TYPES, record_fields
from townsim.state.codec.generators import generator_name
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase, Tracked

WORD = 8
ABSENT: Any = object()
"""Stands for an attribute, key or member that is not there."""

address_of = object.__hash__
"""Tells live objects apart as `id` does. `id` is an audited event, and so is slow in a kernel."""

Step = tuple[str, Any, Any, Any]
"""One difference, as its kind, key, old value and new value.

An `attribute` or `item` is set, added or removed. A `splice` replaces the old items, which start
at the index `key`, by the new. A `state` is replaced whole.
"""

_BOOKKEEPING: dict[str, dict[str, type]] = {
    "pydantic": {"__pydantic_fields_set__": set},
    "networkx": {"__networkx_cache__": dict},
    "sortedcontainers": {"_index": list, "_offset": int},
}
"""The attributes of a package's objects that are no part of their value, with their types."""
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Unchanging:
    """The base of the kernel's own objects in a namespace, which have no state to roll back."""

    __slots__ = ()

    def prompt_lines(self, name: str) -> list[tuple[str, str]]:
        """How a prompt shows it: lines of code, each with its comment."""
        return [(name, "")]

    def __deepcopy__(self, memo: object) -> Unchanging:
        return self


def _differ(left: Any, right: Any) -> bool:
    return len(left) != len(right) or not all(map(is_, left, right))


class SaveStrategy:
    """A way to save one part of an object. The base saves nothing, and only leads to others."""

    def size(self, obj: Any) -> int:
        """About how many bytes saving it takes."""
        return WORD

    def take(self, obj: Any) -> Any:
        return None

    def differs(self, obj: Any, state: Any) -> bool:
        return False

    def put(self, obj: Any, state: Any) -> None: ...

    def steps(self, old: Any, new: Any) -> list[Step]:
        return [("state", "", old, new)]

    def edges(self, state: Any) -> Iterable[tuple[Any, Any]]:
        """The values that are part of a saved state, each with its key. A key's key is ABSENT."""
        return ()

    def referents(self, obj: Any) -> Iterable[Any]:
        """What the object leads to without its being in the saved state."""
        found = [part for part in gc.get_referents(obj) if not isinstance(part, type)]
        if type(obj).__module__ == "numpy":  # its iterators are hidden from the collector
            found += [getattr(obj, "base", None), getattr(obj, "operands", None)]
        return found


class _Container(SaveStrategy):
    """A built-in container. Its base class's methods are used, never a subclass's own."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def size(self, obj: Any) -> int:
        return WORD * int(self.base.__len__(obj))

    def referents(self, obj: Any) -> Iterable[Any]:
        return ()


class Sequence(_Container):
    """The items of a list, a deque or a tuple."""

    def take(self, obj: Any) -> Any:
        return list(self.base.__iter__(obj))

    def differs(self, obj: Any, state: Any) -> bool:
        base = self.base
        return base.__len__(obj) != len(state) or not all(map(is_, base.__iter__(obj), state))

    def put(self, obj: Any, state: Any) -> None:
        self.base.clear(obj)
        self.base.extend(obj, state)

    def steps(self, old: Any, new: Any) -> list[Step]:
        if len(old) == len(new):
            places = [at for at, same in enumerate(map(is_, old, new)) if not same]
            if len(places) * 4 <= len(old):
                return [("splice", at, [old[at]], [new[at]]) for at in places]
        start = _common(old, new)
        tail = _common(old[start:][::-1], new[start:][::-1])
        return [("splice", start, old[start : len(old) - tail], new[start : len(new) - tail])]

    def edges(self, state: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(state)


def _common(left: list[Any], right: list[Any]) -> int:
    return [*map(is_, left, right), False].index(False)


class Members(Sequence):
    """The members of a set or a frozenset."""

    def put(self, obj: Any, state: Any) -> None:
        self.base.clear(obj)
        self.base.update(obj, state)

    def steps(self, old: Any, new: Any) -> list[Step]:
        had, has = set(map(address_of, old)), set(map(address_of, new))
        return [
            *(("item", x, None, ABSENT) for x in old if address_of(x) not in has),
            *(("item", x, ABSENT, None) for x in new if address_of(x) not in had),
        ]

    def edges(self, state: Any) -> Iterable[tuple[Any, Any]]:
        return ((ABSENT, member) for member in state)


class Pairs(_Container):
    """The keys and values of a dict, in order."""

    def size(self, obj: Any) -> int:
        return 2 * WORD * dict.__len__(obj)

    def take(self, obj: Any) -> Any:
        return obj.copy() if type(obj) is dict else dict(self.base.items(obj))

    def differs(self, obj: Any, state: Any) -> bool:
        return (
            dict.__len__(obj) != len(state)
            or not all(map(is_, self.base.values(obj), state.values()))
            or not all(map(is_, self.base.__iter__(obj), state))
        )

    def put(self, obj: Any, state: Any) -> None:
        """Keys that are in place stay, so that a loop over the dict can go on."""
        keys = list(self.base.__iter__(obj))
        for key in keys[_common(keys, list(state)) :]:
            self.base.__delitem__(obj, key)
        for key, value in state.items():
            self.base.__setitem__(obj, key, value)

    def steps(self, old: Any, new: Any) -> list[Step]:
        """A key that has lost its place in the order is removed, and added again at the end."""
        places = {key: (at, key) for at, key in enumerate(old)}
        stay: dict[Any, None] = {}
        last = -1
        for key in new:
            at, own = places.get(key, (-1, None))
            if at <= last or (own is not key and not _same_scalar(own, key)):
                break
            stay[key], last = None, at
        return [
            *(("item", key, value, ABSENT) for key, value in old.items() if key not in stay),
            *(
                ("item", key, old[key] if key in stay else ABSENT, value)
                for key, value in new.items()
                if key not in stay or old[key] is not value
            ),
        ]

    def edges(self, state: Any) -> Iterator[tuple[Any, Any]]:
        for key, value in state.items():
            if type(key) not in SCALAR_TYPES:
                yield ABSENT, key
            yield key, value


def _same_scalar(left: Any, right: Any) -> bool:
    return type(left) is type(right) and type(left) in SCALAR_TYPES


def is_method(member: Any) -> bool:
    """Whether a member of a class is code or a descriptor, as opposed to data."""
    return callable(member) or hasattr(type(member), "__get__")


class Attributes(SaveStrategy):
    """An instance's `__dict__` and slots."""

    def __init__(self, kind: type, slots: list[Any]) -> None:
        self.slots = {slot.__name__: slot for slot in slots}
        self.has_dict = any("__dict__" in vars(base) for base in kind.__mro__)
        self.caches = {
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, cached_property)
        }
        for base in kind.__mro__:
            # attrs keeps a cached property in a slot that is no field.
            if (fields := vars(base).get("__attrs_attrs__")) and "__getattr__" in vars(base):
                self.caches |= {*vars(base).get("__slots__", ())} - {x.name for x in fields}
        self.class_data = {
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if name[0] != "_" and not (type(member) in SCALAR_TYPES or is_method(member))
        }
        """The public class attributes that may be changeable objects."""
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        self.bookkeeping = {
            k: v for x in sorted(packages) for k, v in _BOOKKEEPING.get(x, {}).items()
        }
        self.unrecorded = self.caches | set(self.bookkeeping)
        """What is rolled back, but is no part of the object's value: filling it is reading."""

    def size(self, obj: Any) -> int:
        return 2 * WORD * (len(self.take(obj)) + 4)

    def take(self, obj: Any) -> dict[str, Any]:
        state: dict[str, Any] = _get(obj, "__dict__").copy() if self.has_dict else {}
        for name, slot in self.slots.items():
            try:  # noqa: SIM105, as this runs for every object that is touched
                state[name] = slot.__get__(obj)
            except (AttributeError, ValueError):
                pass
        return state

    def differs(self, obj: Any, state: Any) -> bool:
        now = self.take(obj) if self.slots else _get(obj, "__dict__")
        return (
            len(now) != len(state)
            or not all(map(is_, now.values(), state.values()))
            or not all(map(is_, now, state))
        )

    def put(self, obj: Any, state: Any) -> None:
        now = self.take(obj)
        for name, slot in self.slots.items():
            if (value := state.get(name, ABSENT)) is not now.get(name, ABSENT):
                slot.__delete__(obj) if value is ABSENT else slot.__set__(obj, value)
        if self.has_dict:
            own = {name: value for name, value in state.items() if name not in self.slots}
            _PAIRS.put(_get(obj, "__dict__"), own)

    def steps(self, old: Any, new: Any) -> list[Step]:
        pairs = ((name, old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new)
        return [
            ("attribute", name, before, after)
            for name, before, after in pairs
            if before is not after and name not in self.unrecorded
        ]

    def edges(self, state: Any) -> Iterable[tuple[Any, Any]]:
        return [pair for pair in state.items() if pair[0] not in self.unrecorded]

    def referents(self, obj: Any) -> Iterable[Any]:
        return ()


_get = object.__getattribute__
_PAIRS = Pairs(dict)


class Bytes(SaveStrategy):
    """The content of a `bytearray` or an `array.array`."""

    def size(self, obj: Any) -> int:
        return memoryview(obj).nbytes

    def take(self, obj: Any) -> Any:
        return obj[:]

    def differs(self, obj: Any, state: Any) -> bool:
        return bytes(obj) != bytes(state)

    def put(self, obj: Any, state: Any) -> None:
        obj[:] = state

    def referents(self, obj: Any) -> Iterable[Any]:
        return ()


class Array(SaveStrategy):
    """The shape and memory of a numpy array."""

    _CHUNK = 1 << 16

    @staticmethod
    def plain(obj: Any) -> Any:
        numpy = sys.modules["numpy"]
        return numpy.ndarray.view(obj, numpy.ndarray)

    def size(self, obj: Any) -> int:
        return int(obj.nbytes)

    def take(self, obj: Any) -> Any:
        return self.plain(obj).copy("K")

    def differs(self, obj: Any, state: Any) -> bool:
        now = self.plain(obj)
        if (now.shape, now.dtype) != (state.shape, state.dtype):
            return True
        if now.dtype.hasobject:
            return _differ(now.ravel().tolist(), state.ravel().tolist())
        if now.itemsize not in (1, 2, 4, 8):
            return bool(now.tobytes() != state.tobytes())
        # As bits, since NaN does not equal itself; in parts, so that no large array is made.
        order = "F" if now.flags.fnc else "C"
        left, right = (x.view(f"u{now.itemsize}").ravel(order) for x in (now, state))
        parts = (slice(at, at + self._CHUNK) for at in range(0, left.size, self._CHUNK))
        return any((left[part] != right[part]).any() for part in parts)

    def put(self, obj: Any, state: Any) -> None:
        if obj.dtype != state.dtype:
            obj.dtype = state.dtype
        if obj.shape != state.shape:
            obj.resize(state.shape, refcheck=False)
        writeable, obj.flags.writeable = obj.flags.writeable, True
        self.plain(obj)[...] = state
        obj.flags.writeable = writeable

    def referents(self, obj: Any) -> Iterable[Any]:
        return self.plain(obj).ravel().tolist() if obj.dtype.kind == "O" else ()


def memory_of(obj: Any) -> Any:
    """The array whose memory an array writes to, which is itself unless it is a view."""
    while isinstance(obj.base, sys.modules["numpy"].ndarray):
        obj = obj.base
    return obj


class Frame(SaveStrategy):
    """A DataFrame or Series. From pandas 3 a shallow copy is enough: the first write copies."""

    def __init__(self) -> None:
        self.deep = int(sys.modules["pandas"].__version__.partition(".")[0]) < 3

    def size(self, obj: Any) -> int:
        return WORD * int(obj.size if self.deep else len(obj._mgr.blocks))

    def take(self, obj: Any) -> Any:
        return obj.copy(deep=self.deep)

    def differs(self, obj: Any, state: Any) -> bool:
        def labels(frame: Any) -> Any:
            name = frame.name if frame.ndim == 1 else None
            return repr((name, [axis.names for axis in frame.axes], frame.attrs))

        if labels(obj) != labels(state):
            return True
        same_axes = all(a.is_(b) or a.equals(b) for a, b in zip(obj.axes, state.axes, strict=True))
        ours, theirs = obj._mgr.blocks, state._mgr.blocks
        # Blocks that still share their references have not been written to.
        if same_axes and not _differ([b.refs for b in ours], [b.refs for b in theirs]):
            return False
        return not (same_axes and obj.equals(state))

    def put(self, obj: Any, state: Any) -> None:
        obj._update_inplace(self.take(state))
        obj.attrs = state.attrs
        if obj.ndim == 1:
            obj.name = state.name

    def referents(self, obj: Any) -> Iterable[Any]:
        columns = (block.values for block in obj._mgr.blocks if block.dtype == object)
        return [item for values in columns for item in values.ravel().tolist()]


class Pickled(SaveStrategy):
    """An object of C code that can give and take its state: a random generator, a fitted tree."""

    def size(self, obj: Any) -> int:
        return 0  # known only once it is taken

    def take(self, obj: Any) -> Any:
        return pickle.dumps(obj.__reduce_ex__(5)[2], 5)

    def differs(self, obj: Any, state: Any) -> bool:
        return bool(self.take(obj) != state)

    def put(self, obj: Any, state: Any) -> None:
        obj.__setstate__(pickle.loads(state))

    def referents(self, obj: Any) -> Iterable[Any]:
        return ()


class Generator(Pickled):
    """A numpy `Generator`, whose state is that of its bit generator."""

    def take(self, obj: Any) -> Any:
        return pickle.dumps(obj.bit_generator.state, 5)

    def put(self, obj: Any, state: Any) -> None:
        obj.bit_generator.state = pickle.loads(state)


OPAQUE = SaveStrategy()
"""For state in C code that cannot be saved."""
LEADS_ON = SaveStrategy()
"""For an object that has no state of its own, such as a bound method."""


class Layout(NamedTuple):
    """How the objects of one class are saved."""

    attributes: Attributes | None = None
    content: SaveStrategy | None = None
    tracked: bool = False
    """Whether their changes can be recorded. The others are only rolled back."""
    has_barrier: bool = False
    """Whether their class can report each access, so that they are saved only when used."""


VALUE = Layout()
"""The layout of what cannot change, or keeps its own log."""
CODE = Layout(content=SaveStrategy())
"""The layout of functions and classes, whose state is in the variables that they use."""

_VALUES: tuple[type, ...] = (
    *(EntityBase, Tracked, Unchanging, Enum, PurePath, logging.Logger, threading.Thread),
    *(types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, weakref.ref),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.UnionType),
    *(type(threading.Lock()), type(threading.RLock())),
)
_LIBRARY_VALUES = (
    *("numpy.generic", "numpy.dtype", "numpy.ufunc", "pandas.Index", "pandas.Timestamp"),
    *("pandas.Timedelta", "asyncio.Future", "asyncio.AbstractEventLoop", "typing._Final"),
    "shapely.Geometry",
    # Parts of fitted models that never change, but for the trees' counts of their queries.
    *("sklearn.neighbors.KDTree", "sklearn.neighbors.BallTree"),
    "sklearn._loss._loss.CyLossFunction",
)
Cached: Any = type(lru_cache(abs))
"""The class of a function under `functools.cache`."""
DICT_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_STATELESS: tuple[type, ...] = (
    *(slice, partial, property, staticmethod, classmethod, cached_property, BaseException),
    *(types.MethodType, types.BuiltinFunctionType, types.MappingProxyType, memoryview),
    *(types.MethodWrapperType, *DICT_VIEWS),
)
_LIBRARY_STATELESS = ("pandas._libs.indexing.NDFrameIndexerBase", "numpy.flatiter")
_CONTENTS: dict[type, SaveStrategy] = {
    **{kind: Sequence(kind) for kind in (list, deque, tuple)},
    **{kind: Members(kind) for kind in (set, frozenset)},
    OrderedDict: Pairs(OrderedDict),
    dict: _PAIRS,
    bytearray: Bytes(),
    array.array: Bytes(),
}
_MACHINERY = ("townsim.kernel.", "townsim.state.")
_UNTRACKED_PACKAGES = ("matplotlib", "pandas", "townsim")
"""Their objects fill caches as they are read, which would show as changes."""

_layouts: dict[type, Layout] = dict.fromkeys(SCALAR_TYPES, VALUE)
_MAX_LAYOUTS = 10_000


def layout_of(kind: type) -> Layout:
    layout = _layouts.get(kind)
    if layout is None:
        if len(_layouts) > _MAX_LAYOUTS:  # cells can define classes without end
            _layouts.clear()
        layout = _layouts[kind] = _find_layout(kind)
    return layout


def _loaded(*paths: str) -> tuple[type, ...]:
    parts = (path.rpartition(".") for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in parts)
    return tuple(cls for cls in found if cls is not None)


def _find_layout(kind: type) -> Layout:
    if kind in SCALAR_TYPES or issubclass(kind, _VALUES + _loaded(*_LIBRARY_VALUES)):
        return VALUE
    if kind is types.FunctionType or issubclass(kind, type):
        return CODE
    if kind is types.CellType:
        return Layout(Attributes(kind, [vars(kind)["cell_contents"]]))
    if issubclass(kind, _loaded("pandas.DataFrame", "pandas.Series")):
        return Layout(None, Frame(), tracked=True)
    slots = [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base) or base is defaultdict
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
    attributes, content = Attributes(kind, slots), _content_strategy(kind, len(slots))
    if content is None and not (attributes.has_dict or slots):
        return VALUE
    module = kind.__module__ or ""
    if content is None and module.startswith(_MACHINERY) and not dataclasses.is_dataclass(kind):
        return VALUE  # a helper that a variable holds leads to the whole kernel
    tracked = content not in (OPAQUE, LEADS_ON) and (
        module.partition(".")[0] not in _UNTRACKED_PACKAGES or module.startswith("townsim.worlds")
    )
    can_be_patched = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    # A cell's own classes are pickled by value, and would take the barrier along.
    has_barrier = tracked and content is None and can_be_patched and module != CELL_MODULE
    return Layout(
        attributes if attributes.has_dict or slots else None, content, tracked, has_barrier
    )


def _content_strategy(kind: type, slots: int) -> SaveStrategy | None:
    """The strategy for whatever the object keeps in C."""
    for base, strategy in _CONTENTS.items():
        if issubclass(kind, base):
            return strategy
    if issubclass(kind, _loaded("numpy.ndarray")):
        return Array()
    if issubclass(kind, _loaded("numpy.random.Generator")):
        return Generator()
    if issubclass(kind, _STATELESS + _loaded(*_LIBRARY_STATELESS)):
        return LEADS_ON
    pointers = slots + (kind.__weakrefoffset__ > 0) + (kind.__dictoffset__ > 0)
    if kind.__basicsize__ <= object.__basicsize__ + WORD * pointers:
        return None
    if kind.__hash__ not in (None, object.__hash__):
        return None  # what hashes by its value does not change
    # An iterator's state is only a position, which does not bring back one that has run out.
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)
    return Pickled() if hasattr(kind, "__setstate__") and not is_iterator else OPAQUE


def is_value(value: Any, depth: int = 0) -> bool:
    """Whether nothing in it can change, so that it needs neither saving nor a number."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return True
    layout = layout_of(kind)
    if layout is VALUE or (type(layout.content) is Pickled and generator_name(value)):
        return True
    if kind is not tuple and kind is not frozenset:
        is_record = layout.attributes is not None or issubclass(kind, tuple)
        if not is_record or kind.__module__ == CELL_MODULE or not (fields := record_fields(value)):
            return False
        value = fields.values()
    return depth < 20 and all(is_value(item, depth + 1) for item in value)


def parts_of(obj: Any) -> list[Any]:
    """All that an object holds directly, apart from the variables of code."""
    layout = layout_of(type(obj))
    parts = list(layout.attributes.take(obj).values()) if layout.attributes else []
    if isinstance(layout.content, _Container):
        parts.extend(value for _, value in layout.content.edges(layout.content.take(obj)))
    elif layout.content is not None and layout is not CODE:
        parts.extend(layout.content.referents(obj))
    return parts


def walk(roots: Iterable[Any]) -> dict[int, Any]:
    """Every object that the roots lead to, but for scalars, by its address."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        obj = pending.pop()
        if type(obj) not in SCALAR_TYPES and address_of(obj) not in found:
            found[address_of(obj)] = obj
            # A field's container is no list or dict, but its copy is.
            pending.extend([obj.copy()] if issubclass(type(obj), Tracked) else parts_of(obj))
    return found
