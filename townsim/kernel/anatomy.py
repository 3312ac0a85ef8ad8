"""Which aspects the objects of each class have."""

import array
import io
import logging
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from enum import Enum
from functools import partial
from pathlib import PurePath

from townsim.kernel import aspects
from townsim.kernel.aspects import WORD, Aspect, Unchanging
from townsim.kernel.guard.views import StandIn
from townsim.state.rights import CELL_MODULE
from townsim.state.scalars import SCALAR_TYPES
from townsim.state.storage import EntityBase, Tracked

OPAQUE = Aspect()
"""State in C code that cannot be saved."""
_LEADS_ON = Aspect()

_LEAVES = (
    EntityBase,
    Tracked,
    Unchanging,
    Enum,
    PurePath,
    types.ModuleType,
    StandIn,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    logging.Logger,
    threading.Thread,
    type(threading.Lock()),
    type(threading.RLock()),
    weakref.ref,
)
_STATELESS: tuple[type, ...] = (
    tuple,
    frozenset,
    slice,
    partial,
    property,
    staticmethod,
    classmethod,
    BaseException,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_CONTAINERS: dict[type, Aspect] = {
    list: aspects.Items(list, "extend"),
    deque: aspects.Items(deque, "extend"),
    set: aspects.Items(set, "update"),
    OrderedDict: aspects.Pairs(OrderedDict),
    dict: aspects.Pairs(dict),
    bytearray: aspects.Bytes(),
    array.array: aspects.Bytes(),
    types.CellType: aspects.Slots([vars(types.CellType)["cell_contents"]]),
}
_known: weakref.WeakKeyDictionary[type, tuple[Aspect, ...]] = weakref.WeakKeyDictionary()


def aspects_of(kind: type) -> tuple[Aspect, ...]:
    """None at all for what cannot change, or keeps its own log."""
    if kind not in _known:
        _known[kind] = _find(kind)
    return _known[kind]


def _loaded(*paths: str) -> tuple[type, ...]:
    found = (
        getattr(sys.modules.get(p.rpartition(".")[0]), p.rpartition(".")[2], None) for p in paths
    )
    return tuple(cls for cls in found if cls is not None)


def _find(kind: type) -> tuple[Aspect, ...]:
    leaves = _loaded("numpy.generic", "numpy.dtype", "numpy.ufunc", "pandas.Index")
    leaves += _loaded("asyncio.Future", "asyncio.AbstractEventLoop")
    # Parts of fitted models that never change, but for the trees' counts of their queries.
    leaves += _loaded("sklearn.neighbors.KDTree", "sklearn.neighbors.BallTree")
    leaves += _loaded("sklearn._loss._loss.CyLossFunction")
    if kind in SCALAR_TYPES or issubclass(kind, _LEAVES + leaves):
        return ()
    if issubclass(kind, type):
        return (aspects.Class(),)
    if kind is types.FunctionType:
        return (aspects.Function(),)
    if issubclass(kind, _loaded("pandas.DataFrame", "pandas.Series")):
        return (aspects.Frame(),)
    slots = [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
    found: list[Aspect] = [aspects.Instance()] if kind.__module__ == CELL_MODULE else []
    if kind.__dictoffset__ and any("__dict__" in vars(base) for base in kind.__mro__):
        found.append(aspects.Attributes(kind))
    if slots:
        found.append(aspects.Slots(slots))
    native = _native_aspect(kind, len(slots))
    return tuple(found if native is None else [native, *found])


def _native_aspect(kind: type, slots: int) -> Aspect | None:
    """The aspect for whatever the object keeps in C."""
    for base, aspect in _CONTAINERS.items():
        if issubclass(kind, base):
            return aspect
    if issubclass(kind, _loaded("numpy.ndarray")):
        return aspects.Array()
    if issubclass(kind, _STATELESS + _loaded("numpy.random.Generator")):
        return _LEADS_ON
    pointers = slots + (kind.__weakrefoffset__ > 0) + (kind.__dictoffset__ > 0)
    if kind.__basicsize__ <= object.__basicsize__ + WORD * pointers:
        return None
    if kind.__hash__ not in (None, object.__hash__):
        return None  # what hashes by its value does not change
    # An iterator's state is only a position, which does not bring back one that has run out.
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)
    return aspects.Pickled() if hasattr(kind, "__setstate__") and not is_iterator else OPAQUE
