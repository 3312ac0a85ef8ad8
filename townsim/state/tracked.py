"""What a field's lists, dicts and sets have in common.

They do not inherit from `list`, `dict` and `set`, because C code writes straight past a subclass.
They do claim those as their `__class__`, so that `isinstance` gives the expected answer.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex

from townsim.state.edits import reading
from townsim.state.keeping import FACES
from townsim.state.storage import Tracked


def as_plain(operation: Callable[[Any, Any], Any], *, swap: bool = False) -> Any:
    """An operator that gives what it would give for an ordinary container."""

    def method(self: Container, other: Any) -> Any:
        if isinstance(other, Container):
            other = other.copy()
        return operation(other, self.copy()) if swap else operation(self.copy(), other)

    return method


class Container(Tracked):
    __slots__ = ()
    _plain: ClassVar[type]
    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        FACES.setdefault(cls._plain, cls)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(x)(...)`, as libraries write it, makes an ordinary container."""
        return cls._plain(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._plain

    def copy(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(reading(self).data)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.copy(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._plain, (self.copy(),)

    __eq__ = as_plain(operator.eq)
    __ne__ = as_plain(operator.ne)
    __lt__ = as_plain(operator.lt)
    __le__ = as_plain(operator.le)
    __gt__ = as_plain(operator.gt)
    __ge__ = as_plain(operator.ge)
