"""Whose code is running, and so what it may do."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from townsim.state.records import EntityBase

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction

T = TypeVar("T")

CELL_MODULE = "__cell__"
"""The `__module__` of whatever a cell defines."""

current: ContextVar[Transaction | None] = ContextVar("townsim_transaction", default=None)


@dataclass(eq=False, slots=True)
class Rights:
    """The identity and permissions of running code. Trusted code reads and writes any field."""

    name: str
    me: EntityBase | None = None
    trusted: bool = False


WORLD = Rights("world", trusted=True)
"""The rights of actions, laws and World hooks."""
HOST = Rights("host", trusted=True)
"""The rights of the user's own program, outside any cell."""

# Every frame of code that a session wrote, whoever calls it, has that session's own builtins.
# The dict is kept beside the rights so that its address cannot be reused while it is listed.
_authors: dict[int, tuple[Rights, dict[str, Any]]] = {}
_address = object.__hash__  # `id` is an audited event, and so is slow


def claim(its_builtins: dict[str, Any], rights: Rights) -> None:
    """From now on, code that runs with these builtins runs with these rights."""
    _authors[_address(its_builtins)] = (rights, its_builtins)


def unheld(its_builtins: dict[str, Any]) -> Callable[[], object]:
    """Let these builtins be collected, while their finalizers run with no one's rights.

    The result ends the claim, and must be called before any other session's code runs.
    """
    key = _address(its_builtins)
    _authors[key] = (Rights("nobody"), {})
    return lambda: _authors.pop(key, None)


def disclaim(its_builtins: dict[str, Any]) -> None:
    _authors.pop(_address(its_builtins), None)


def run_as(
    txn: Transaction, rights: Rights, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Call a function with other rights. `authority` stops looking at its frame, which it knows by
    this module's globals: no other function here may call code that it is given.
    """
    outer = txn.rights
    try:
        txn.rights = rights
        return function(*args, **kwargs)
    finally:
        txn.rights = outer


_HERE, _PLAIN = globals(), vars(builtins)


def authority(txn: Transaction | None, depth: int = 1) -> Rights:
    """The rights of the innermost agent-written frame or `run_as`, whichever is nearer.

    The search begins `depth` calls up. All the frames below that must be townsim's own.
    """
    # Reading a frame's code is an audited event too.
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None and frame.f_globals is not _HERE:
        if frame.f_builtins is not _PLAIN and (author := _authors.get(_address(frame.f_builtins))):
            return author[0]
        frame = frame.f_back
    return HOST if txn is None else txn.rights


def is_agents_frame(frame: FrameType) -> bool:
    """Whether an untrusted session wrote this frame's own code."""
    author = frame.f_builtins is not _PLAIN and _authors.get(_address(frame.f_builtins))
    return bool(author and not author[0].trusted)


def has_author(value: object) -> bool:
    """Whether this is a function that always runs with the rights of a session that wrote it."""
    return type(value) is FunctionType and _address(getattr(value, "__builtins__", 0)) in _authors
