"""Digests the variables that no state hash covers, so that a recovery can name one that differs.

They are the sessions' variables, and the *statics* of the user's code: its module variables, class
attributes, default arguments, closures and caches. No checkpoint holds a static.
"""

import dis
import gc
import hashlib
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from townsim.kernel.serialization.modules import CHANGED_IN_HOST
from townsim.kernel.sessions import SessionTable
from townsim.protocol import Define
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.encoding import PRIMITIVE_TYPES, SCALAR_TYPES
from townsim.state.codec.generators import generator_name
from townsim.state.objects import strategies
from townsim.state.objects.strategies import Cached, SaveStrategy, address_of, layout_of
from townsim.state.records import EntityBase, record_of

AT_A_TICK = 2_000
"""The most items of one variable that are digested at the end of each tick."""
UNKNOWABLE = "?"
"""The digest of an iterator that cannot be looked into, and so may always have moved on."""

_WRAPPERS = (staticmethod, classmethod, property, cached_property, partial, MethodType)
_MACHINERY = ("townsim.state.", "townsim.kernel.")
_MAX_DEPTH = 50
_UNSEEN: Any = (object(), "", [])
_IMMUTABLE = SCALAR_TYPES | {tuple, frozenset}


class _NoDigest(Exception):
    """The error for a value that is too large or too deep to digest."""


class _Unknowable(Exception):
    """The error for a value that holds an iterator whose position cannot be read."""


class _Digester:
    """A digest of one value that is the same in every process. Code counts by its name alone."""

    def __init__(self, room: float, *, into_iterators: bool = False) -> None:
        self.room = room
        self.into_iterators = into_iterators
        self.code: list[Any] = []
        self.mutable: dict[int, Any] = {}
        self.states: list[tuple[SaveStrategy, Any, Any]] | None = []
        """The shallow state of each part. While none differs, the digest stays the same. None if
        some part has no such state."""
        self._done: dict[int, tuple[str, Any]] = {}

    def digest(self, value: Any) -> str:
        """Empty if the value has none."""
        try:
            return _short(self._text(value, 0).encode("utf-8", "replace"))
        except _Unknowable:
            return UNKNOWABLE
        except Exception:
            return ""

    def _spend(self, items: float) -> None:
        self.room -= items
        if self.room < 0:
            raise _NoDigest

    def _text(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind in SCALAR_TYPES:
            self._spend(len(value) / 100 if kind in (str, bytes) else 0)
            return hex(value) if kind is int else repr(value)
        address = address_of(value)
        if address not in self._done:
            if depth > _MAX_DEPTH:
                raise _NoDigest
            self._spend(1)
            self._done[address] = "cycle", value
            parts = "\0".join(self._parts(value, depth + 1))
            self._done[address] = _short(parts.encode("utf-8", "replace")), value
        return self._done[address][0]

    def _parts(self, value: Any, depth: int) -> Iterator[str]:
        kind = type(value)
        layout = layout_of(kind)
        content = layout.content
        if issubclass(kind, EntityBase):
            yield str(record_of(value).number)
        elif issubclass(kind, Enum):
            yield str(value.name)
        elif kind.__module__ == "numpy" and layout is strategies.VALUE:
            yield str(value)
        elif layout is strategies.CODE or kind is Cached or issubclass(kind, _WRAPPERS):
            self.code.append(value)
        elif kind.__module__.startswith(_MACHINERY):
            self.code.extend(filter(_is_code, _attributes(value)))
        elif layout is not strategies.VALUE or kind is object:
            if generator_name(value):
                return
            if kind not in _IMMUTABLE and not strategies.is_value(value):
                self.mutable[address_of(value)] = value
            # First, as this gives some objects a `__dict__`, which their content then shows.
            state = layout.attributes and layout.attributes.take(value)
            yield from self._content(value, content, depth)
            if layout.attributes and (layout.tracked or kind is random.Random):
                self._keep(layout.attributes, value, state)
                pairs = layout.attributes.edges(state)
                yield from sorted(f"{name}={self._text(x, depth)}" for name, x in pairs)

    def _keep(self, strategy: SaveStrategy, value: Any, state: Any) -> None:
        if self.states is not None and type(value) not in _IMMUTABLE:
            self.states.append((strategy, value, state))

    def _content(self, value: Any, content: Any, depth: int) -> Iterator[str]:
        if not (content is None or isinstance(content, strategies.Sequence | strategies.Pairs)):
            self.states = None
        if isinstance(content, strategies.Sequence | strategies.Pairs):
            self._spend(content.size(value) / strategies.WORD)
            self._keep(content, value, state := content.take(value))
            items = [*state, *state.values()] if type(state) is dict else state
            if isinstance(content, strategies.Members):
                yield from sorted(self._text(item, depth) for item in items)
            elif PRIMITIVE_TYPES.issuperset(map(type, items)):
                yield repr(items)
            else:
                yield from (self._text(item, depth) for item in items)
        elif isinstance(content, strategies.Array) and value.dtype.hasobject:
            yield self._text(value.tolist(), depth)
        elif isinstance(content, strategies.Array | strategies.Bytes):
            self._spend(content.size(value) / 100)
            yield _short(bytes(value) if type(value) is bytearray else value.tobytes())
        elif isinstance(content, strategies.Frame):
            self._spend(value.size / 10)
            columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
            for part in (*value.axes, *columns):
                yield self._text(part.to_numpy(), depth)
        elif isinstance(content, strategies.Generator):
            yield self._text(value.bit_generator.state, depth)
        elif isinstance(content, strategies.Pickled):
            yield self._text(value.__reduce_ex__(5)[2], depth)
        elif self.into_iterators and _is_iterator(value):
            try:
                with warnings.catch_warnings(action="ignore"):
                    position = value.__reduce__()[1:]
            except Exception:
                raise _Unknowable from None
            yield self._text(position, depth)


def _attributes(declaration: Any) -> Iterator[Any]:
    """What an action, a law or a field holds, although it hides its `__dict__`."""
    for part in gc.get_referents(declaration):
        yield from part.values() if type(part) is dict else [part]


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not hasattr(type(value), "fileno")


def _short(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def session_variables(sessions: SessionTable, since: int = 0) -> dict[str, Any]:
    """The shared and the private variables that entries after `since` set or changed, by label."""
    found = {
        label_of("", name): value
        for name, value in sessions.shared.items()
        if not since or sessions.versions.get(name, 0) > since
    }
    for session in sessions.used() if since else sessions.all.values():
        names = (name for name, entry in session.versions.items() if entry > since)
        for name in names if since else session.variables():
            if name in session.namespace:
                found[label_of(session.name, name)] = session.namespace[name]
    return found


def label_of(session: str, name: object) -> str:
    return f"{name} of session {session}" if session else str(name)


def digests_of(values: Mapping[str, Any], room: float) -> dict[str, str]:
    return data_only({label: _Digester(room).digest(value) for label, value in values.items()})


def globals_used(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from globals_used(constant)


class _Scope(NamedTuple):
    """A module, a class or a function, whose variables are statics."""

    label: str
    holder: Any
    names: frozenset[str] = frozenset()
    """The globals that a script's function uses. The rest of a script is not the run's."""

    def variables(self) -> Iterator[tuple[str, Any]]:
        holder = self.holder
        if type(holder) is Cached:
            yield f"the cache of {self.label}", self._filled()
            return
        for name, value in list(vars(holder).items()):
            if not (name.startswith(("__", "_abc_")) or name[:1] == name[-1:] == "_"):
                yield f"{self.label}.{name}", value
        if type(holder) is FunctionType:
            if holder.__defaults__ or holder.__kwdefaults__:
                yield f"a default of {self.label}", (holder.__defaults__, holder.__kwdefaults__)
            for name, cell in zip(
                holder.__code__.co_freevars, holder.__closure__ or (), strict=True
            ):
                if name != "__classdict__":  # how Python 3.14's annotations see their class
                    yield from ((f"{name} in {self.label}", x) for x in strategies.parts_of(cell))
            scope = holder.__globals__
            for name in sorted(self.names & scope.keys()):
                yield f"{holder.__module__}.{name}", scope[name]

    def _filled(self) -> int:
        info = self.holder.cache_info()
        return int(info.misses if info.currsize == info.maxsize else info.currsize)


class StaticsWatch:
    """The statics of the code that a kernel was given, and how they were when it was loaded."""

    def __init__(self, catalog: Catalog, *, in_host: bool) -> None:
        self._catalog, self._in_host = catalog, in_host
        self.mutable: dict[int, tuple[str, Any]] = {}
        """The objects in statics whose identity matters, by address, each with its label."""
        self._modules: set[str] = set()
        self._awaited: set[str] = set()
        self._scopes: dict[int, _Scope] = {}
        self._first: dict[str, str] = {}
        self._last: dict[str, tuple[Any, str, list[tuple[SaveStrategy, Any, Any]]]] = {}
        """The value, the digest and the shallow states that each static last had."""
        self._namesakes: Counter[str] = Counter()
        self._large: set[str] = set()
        self._reported: dict[str, str] = {}

    def watch(self, entry: Define, load: Callable[[], None]) -> list[str]:
        """Load code, and take note of it. Returns what its author should be warned of."""
        names = {source.name for source in entry.modules} - self._modules
        self._modules |= names
        self._awaited |= names
        known = len(self._scopes)
        load()
        self._add(filter(None, map(self._catalog.listed.get, entry.names)), listed=True)
        self.note_imports()
        stale = {
            label
            for scope in list(self._scopes.values())[known:]
            for label, digest in CHANGED_IN_HOST.get(scope.holder, {}).items()
            if digest != self._first.get(label) or digest == UNKNOWABLE
        }
        return [
            f"An earlier inline run in this process changed {label}, so the same seed may give "
            "another result. Keep it in a field, or use the process backend."
            for label in sorted(stale)
        ]

    def note_imports(self) -> None:
        for name in sorted(self._awaited):
            if module := self._catalog.modules.get(name) or sys.modules.get(name):
                self.note_import(module)

    def note_import(self, module: ModuleType) -> None:
        if module.__name__ in self._awaited:
            self._awaited.discard(module.__name__)
            self._add([module])

    def has(self, code: Any) -> bool:
        return address_of(code) in self._scopes

    def shares_globals(self, function: FunctionType, names: Iterable[str]) -> bool:
        """Whether a copy of these globals of a script would miss what its code assigns to them."""
        scope = function.__globals__
        is_data = any(not callable(scope[x]) and type(scope[x]) is not ModuleType for x in names)
        holders = (other.holder for other in self._scopes.values())
        return is_data and any(getattr(x, "__globals__", None) is scope for x in holders)

    def _add(self, things: Iterable[Any], *, listed: bool = False) -> None:
        """With `listed`, the things came by value, and so did the code in their module."""
        pending = list(things)
        own = self._modules | {x.__module__ for x in pending if listed}
        for thing in pending:
            if issubclass(type(thing), _WRAPPERS):
                names = ("__func__", "fget", "fset", "func")
                pending.extend(getattr(thing, name, None) for name in names)
                continue
            if _is_code(thing) and not issubclass(type(thing), type):
                pending.append(vars(thing).get("__wrapped__"))
            scope = None if self.has(thing) else self._scope_of(thing, own)
            if scope is None:
                continue
            self._scopes[address_of(thing)] = scope
            if issubclass(type(thing), type):
                pending.extend([*thing.__bases__, *filter(_is_code, vars(thing).values())])
            for label, value in scope.variables():
                digester = _Digester(sys.maxsize, into_iterators=True)
                self._first.setdefault(label, digester.digest(value))
                if sys.maxsize - digester.room > AT_A_TICK:
                    self._large.add(label)
                for address, part in digester.mutable.items():
                    self.mutable.setdefault(address, (label, part))
                pending.extend(digester.code)

    def _scope_of(self, thing: Any, own: set[str]) -> _Scope | None:
        if type(thing) is ModuleType:
            return _Scope(thing.__name__, thing)
        if not _is_code(thing) or getattr(thing, "__module__", None) not in own:
            return None
        label = f"{thing.__module__}.{getattr(thing, '__qualname__', '')}"
        if type(thing) is Cached and label.startswith("townsim.worlds."):
            return None  # the built-in worlds cache only what follows from the arguments
        if type(thing) is not FunctionType:
            return _Scope(label, thing)
        if "<" in thing.__code__.co_qualname:  # one piece of code can make many such functions
            self._namesakes[label] += 1
            label = f"{label} #{self._namesakes[label]}".removesuffix(" #1")
        home = thing.__globals__.get("__name__")
        if home in self._modules:
            return _Scope(label, thing)
        if home not in own:
            return None
        return _Scope(label, thing, frozenset(globals_used(thing.__code__)))

    def digests(self, *, large: bool) -> dict[str, str]:
        """The digest of each static that is data. The `large` ones are too slow for every tick."""
        self.note_imports()
        found: dict[str, str] = {}
        for scope in self._scopes.values():
            for label, value in scope.variables():
                if label in found or (label in self._large and not large):
                    continue
                was, digest, states = self._last.get(label, _UNSEEN)
                if was is value and not any(x.differs(part, state) for x, part, state in states):
                    found[label] = digest
                    continue
                digester = _Digester(sys.maxsize, into_iterators=True)
                found[label] = digest = digester.digest(value)
                self._last.pop(label, None)
                if digest and digester.states is not None and label not in self._large:
                    self._last[label] = value, digest, digester.states
                if digest != self._first.get(label) or digest == UNKNOWABLE:
                    self._note_in_host(scope, label)
                    self.mutable.update((at, (label, x)) for at, x in digester.mutable.items())
                    if sys.maxsize - digester.room > AT_A_TICK:
                        self._large.add(label)
        return found

    def _note_in_host(self, scope: _Scope, label: str) -> None:
        if self._in_host and not self._catalog.modules:
            holder = scope.holder
            module = sys.modules.get(getattr(holder, "__module__", ""), holder)
            for each in (holder, module):
                CHANGED_IN_HOST.setdefault(each, {}).setdefault(label, self._first.get(label, ""))

    def changed(self, digests: Mapping[str, str]) -> list[str]:
        """The statics that are not known to be as loading the code again would make them."""
        return [
            label
            for label, digest in digests.items()
            if digest != self._first.get(label) or digest in ("", UNKNOWABLE)
        ] + sorted(self._first.keys() - digests.keys())

    def report(self) -> dict[str, str]:
        """The digests that are new since the last report."""
        now = self.digests(large=False)
        before, self._reported = self._reported, now
        return {k: x for k, x in data_only(now).items() if x != before.get(k) or x == UNKNOWABLE}


def _is_code(thing: Any) -> bool:
    kind = type(thing)
    return kind is FunctionType or kind is Cached or issubclass(kind, (type, *_WRAPPERS))


def data_only(digests: Mapping[str, str]) -> dict[str, str]:
    """Without the digests of code, modules and whatever else has no state to compare."""
    return {label: digest for label, digest in digests.items() if digest not in _NO_DATA}


_NO_DATA = ("", _Digester(1).digest(sys))
