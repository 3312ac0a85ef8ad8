"""Read and write barriers, which tell the tracker of each object just before code uses it.

An instance's barrier is in its class's `__getattribute__` and `__setattr__`, so its type stays
what it is. A small container has none: it is saved along with whatever holds it. A large one is
given a subclass of its type, in place, whose common operations log just the keys that they use.
Any other operation gives it its own type back, and has it saved whole.
"""

from __future__ import annotations

import copy
import ctypes
import operator
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from townsim.state.objects.strategies import ABSENT, WORD, address_of

if TYPE_CHECKING:
    from townsim.state.objects.heap import ObjectNode
    from townsim.state.objects.tracker import Tracker

LARGE_KINDS = (dict, list, set, deque, defaultdict, OrderedDict, Counter)
_BASE_NAMES = "|".join(kind.__name__ for kind in LARGE_KINDS)
BASE_CALL = re.compile(rf"\b(?:{_BASE_NAMES})\.(?!fromkeys|union|intersection\b)\w")
"""Matches code such as `list.append(x, 1)`, which goes past a large container's barrier."""
HOOKS = ("__getattribute__", "__setattr__", "__delattr__")

_NO_NODES: dict[int, ObjectNode] = {}
_find: Callable[[int], ObjectNode | None] = _NO_NODES.get
_tracker: Tracker


def report_to(tracker: Tracker | None) -> None:
    """Have every barrier report to this tracker, or to none."""
    global _find, _tracker
    if tracker is None:
        _find = _NO_NODES.get
    else:
        _tracker, _find = tracker, tracker.heap.nodes.get


def is_reporting() -> bool:
    return _find != _NO_NODES.get


class ClassBarrier:
    """The hooks of one class, and what it had in their place."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self._own = {name: vars(cls).get(name, ABSENT) for name in HOOKS}
        get, assign, delete = (without_barrier(getattr(cls, name)) for name in HOOKS)

        def __getattribute__(self: Any, name: str) -> Any:  # noqa: N807
            node = _find(address_of(self))
            if node is not None and name not in node.seen and _tracker.reading(node, name):
                return _tracker.as_action(self, name, get(self, name))
            return get(self, name)

        def __setattr__(self: Any, name: str, value: Any) -> None:  # noqa: N807
            if (node := _find(address_of(self))) is not None:
                _tracker.writing(node, name)
                if name == "__class__":
                    _tracker.changing_class(node, value)
            assign(self, name, value)

        def __delattr__(self: Any, name: str) -> None:  # noqa: N807
            if (node := _find(address_of(self))) is not None:
                _tracker.writing(node, name)
            delete(self, name)

        self._hooks = dict(zip(HOOKS, (__getattribute__, __setattr__, __delattr__), strict=True))
        for hook, original in zip(self._hooks.values(), (get, assign, delete), strict=True):
            vars(hook)["without_barrier"] = original

    def install(self) -> None:
        for name, hook in self._hooks.items():
            type.__setattr__(self.cls, name, hook)

    def remove(self) -> None:
        for name, own in self._own.items():
            if own is not ABSENT:
                type.__setattr__(self.cls, name, own)
            elif name in vars(self.cls):
                type.__delattr__(self.cls, name)


def without_barrier(method: Any) -> Any:
    """What a class had in the place of one of its hooks."""
    return getattr(method, "without_barrier", method)


# Python lets no object of a built-in type change its class, so the pointer to it is overwritten.
# The subclass adds no field, and so has the same layout. A copy would lose the object's aliases.
_TYPE_OFFSET = object.__basicsize__ - WORD
_POINTER = ctypes.c_void_p
_write = ctypes.cast(
    ctypes.memmove, ctypes.PYFUNCTYPE(_POINTER, _POINTER, ctypes.c_char_p, ctypes.c_size_t)
)
_keep_alive = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def _retype(obj: Any, cls: type) -> None:
    _keep_alive(cls)  # an instance owns a reference to its class, and these classes never go
    _write(id(obj) + _TYPE_OFFSET, bytes(_POINTER(id(cls))), WORD)


def add_barrier(container: Any) -> None:
    if type(type(container)) is not _Alike:
        base: Any = type(container)
        _retype(container, _with_barrier(base))


def remove_barrier(container: Any) -> None:
    if type(type(container)) is _Alike:
        _retype(container, type(container).__bases__[0])


def has_barrier(container: Any) -> bool:
    return type(type(container)) is _Alike


class _Alike(type):
    """The type of a subclass that equals its base, so that tables keyed by type still find it."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


_NOT_OVERRIDDEN = frozenset(
    {*dir(object), "__class_getitem__", "__dict__", "__module__", "__missing__", "fromkeys"}
    - {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__repr__", "__init__"}
    - {"__reduce__", "__reduce_ex__"}
)


@cache
def _with_barrier(base: Any) -> type:
    members: dict[str, Any] = {
        name: _opening(base, name)
        for name in dir(base)
        if name not in _NOT_OVERRIDDEN and callable(getattr(base, name))
    }
    if issubclass(base, dict):
        members |= _dict_methods(base, members)
    else:
        members |= _set_methods() if base is set else _list_methods(base, members)
    keys_only = ("__iter__", "__reversed__", "keys") if issubclass(base, dict | set) else ()
    for name in ("__len__", "__contains__", "index", "count", *keys_only):
        if name in members:
            members[name] = _looking(base, name)
    # `copy.copy` would call `list.copy`, which hands the items out past the barrier.
    getattr(copy, "_copy_dispatch", {})[list] = operator.methodcaller("copy")
    members |= {"__slots__": (), "__module__": base.__module__, "__hash__": None}
    members |= {"__class__": property(lambda _: base)}
    members |= {"__new__": lambda _, /, *args, **kwargs: base(*args, **kwargs)}
    return _Alike(base.__name__, (base,), members)


def open_container(container: Any) -> None:
    """Have a large container saved whole, before code that would go past its barrier."""
    if (node := _logging(container)) is not None:
        _tracker.open(node)


def _opening(base: Any, name: str) -> Any:
    method = getattr(base, name)

    def opening(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        for each in (self, *args):
            open_container(each)
        return method(self, *args, **kwargs)

    return opening


def _looking(base: Any, name: str) -> Any:
    method = getattr(base, name)
    by_key = name == "__contains__" and issubclass(base, dict | set)

    def looking(self: Any, /, *args: Any) -> Any:
        result = method(self, *args)
        if (node := _find(address_of(self))) is not None:
            _tracker.reading_item(node, args[0] if by_key and result else ABSENT, None)
        return result

    return looking


def _logging(container: Any) -> ObjectNode | None:
    """Its node, unless it has been opened since the method was looked up."""
    return _find(address_of(container)) if has_barrier(container) else None


def _dict_methods(base: Any, slow: dict[str, Any]) -> dict[str, Any]:
    def __getitem__(self: Any, key: Any) -> Any:  # noqa: N807
        if base is defaultdict and self.default_factory and not dict.__contains__(self, key):
            self[key] = self.default_factory()  # which Python 3.14 would do past the barrier
        value = base.__getitem__(self, key)
        if (node := _logging(self)) is not None:
            _tracker.reading_item(node, key, value)
        return value

    def get(self: Any, key: Any, default: Any = None, /) -> Any:
        return __getitem__(self, key) if key in self else default

    def __setitem__(self: Any, key: Any, value: Any) -> None:  # noqa: N807
        if (node := _logging(self)) is not None:
            _tracker.log(node, ("item", key, dict.get(self, key, ABSENT), value))
        base.__setitem__(self, key, value)

    def __delitem__(self: Any, key: Any) -> None:  # noqa: N807
        if (node := _logging(self)) is not None and dict.__contains__(self, key):
            _tracker.log(node, ("item", key, dict.__getitem__(self, key), ABSENT))
        base.__delitem__(self, key)

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self: Any, key: Any, default: Any = ABSENT) -> Any:
        if key not in self:
            if default is ABSENT:
                raise KeyError(key)
            return default
        value = self[key]
        del self[key]
        return value

    def update(self: Any, /, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    methods = [__getitem__, get, __setitem__, __delitem__, setdefault, pop]
    return {x.__name__: x for x in methods} | ({} if base is Counter else {"update": update})


def _set_methods() -> dict[str, Any]:
    def add(self: Any, member: Any, /) -> None:
        if (node := _logging(self)) is not None and not set.__contains__(self, member):
            _tracker.log(node, ("item", member, ABSENT, None))
        set.add(self, member)

    def discard(self: Any, member: Any, /) -> None:
        if (node := _logging(self)) is not None and set.__contains__(self, member):
            _tracker.log(node, ("item", member, None, ABSENT))
        set.discard(self, member)

    def remove(self: Any, member: Any, /) -> None:
        discard(self, member) if set.__contains__(self, member) else set.remove(self, member)

    return {"add": add, "discard": discard, "remove": remove}


def _list_methods(base: Any, slow: dict[str, Any]) -> dict[str, Any]:
    def __getitem__(self: Any, index: Any) -> Any:  # noqa: N807
        found = base.__getitem__(self, index)
        if (node := _logging(self)) is not None:
            for value in found if type(index) is slice else [found]:
                _tracker.reading_item(node, ABSENT, value)
        return found

    def __setitem__(self: Any, index: Any, value: Any) -> None:  # noqa: N807
        size = base.__len__(self)
        if (node := _logging(self)) is None or type(index) is not int or not -size <= index < size:
            return slow["__setitem__"](self, index, value)  # type: ignore[no-any-return]
        _tracker.log(node, ("splice", index % size, [base.__getitem__(self, index)], [value]))
        base.__setitem__(self, index, value)

    def append(self: Any, value: Any, /) -> None:
        if (node := _logging(self)) is not None:
            if base.__len__(self) == getattr(self, "maxlen", None):
                take(self, 0)
            _tracker.log(node, ("splice", base.__len__(self), [], [value]))
        base.append(self, value)

    def extend(self: Any, values: Any, /) -> None:
        for value in list(values):
            append(self, value)

    def take(self: Any, index: int) -> Any:
        value = self[index]
        if (node := _logging(self)) is not None:
            _tracker.log(node, ("splice", index % base.__len__(self), [value], []))
        base.__delitem__(self, index)
        return value

    def pop(self: Any, /, *args: Any) -> Any:
        size, index = base.__len__(self), args[0] if args else -1
        if type(index) is int and -size <= index < size and len(args) <= (base is list):
            return take(self, index)
        return slow["pop"](self, *args)

    def popleft(self: Any) -> Any:
        return take(self, 0) if base.__len__(self) else base.popleft(self)

    def __radd__(self: Any, other: Any) -> Any:  # noqa: N807
        slow["__iter__"](self)  # `other + self` reads the items in C
        return NotImplemented

    methods = [__getitem__, __setitem__, append, extend, pop, __radd__]
    return {x.__name__: x for x in methods} | ({"popleft": popleft} if base is deque else {})
