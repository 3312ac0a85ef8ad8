"""Copies an object within one process, so that no edit to the copy reaches the original."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.codec.generators import copy_memo


def independent(value: Any, kept: Iterable[Any] = (), memo: dict[int, Any] | None = None) -> Any:
    """A deep copy, in which only the `kept` objects and the global generators stay themselves.

    `memo` is given the copy of each part.
    """
    memo = {} if memo is None else memo
    memo |= copy_memo() | {id(thing): thing for thing in kept}
    done = len(memo)
    result = copy.deepcopy(value, memo)
    # pandas copies a table, but not the lists and other objects in its cells.
    while (pandas := sys.modules.get("pandas")) and (fresh := list(memo.values())[done:]):
        done += len(fresh)
        for table in fresh:
            if isinstance(table, pandas.DataFrame):
                for index in (table.dtypes == "object").to_numpy().nonzero()[0]:
                    table.isetitem(index, _column(table.iloc[:, index], memo))
            elif isinstance(table, pandas.Series) and table.dtype == "object":
                table.iloc[:] = _column(table, memo).to_numpy()
    return result


def _column(column: Any, memo: dict[int, Any]) -> Any:
    cells = column.to_numpy()
    if set(map(type, cells)) <= SCALAR_TYPES:
        return column
    return type(column)(copy.deepcopy(cells, memo), index=column.index, dtype=object)
