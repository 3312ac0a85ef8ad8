"""Teaches `json` and `heapq`, whose C code wants real lists and dicts, about tracked ones.

Calls with ordinary containers behave as ever.
"""

import copy
import functools
import heapq
import json
from collections.abc import Callable
from typing import Any

from townsim.state.containers import TrackedDict, TrackedList


def _heap_function(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(heap: Any, /, *args: Any) -> Any:
        if type(heap) is not TrackedList:
            return original(heap, *args)
        items = heap.copy()
        result = original(items, *args)
        heap[:] = items
        return result

    return adapted


@functools.cache
def install() -> None:
    for name in ("heapify", "heappush", "heappop", "heappushpop", "heapreplace"):
        setattr(heapq, name, _heap_function(getattr(heapq, name)))
    iterencode = json.JSONEncoder.iterencode

    def adapted(self: json.JSONEncoder, o: Any, _one_shot: bool = False) -> Any:
        def default(value: Any) -> Any:
            return (
                value.copy() if type(value) in (TrackedList, TrackedDict) else self.default(value)
            )

        encoder = copy.copy(self)
        encoder.default = default  # type: ignore[assignment]
        return iterencode(encoder, o, _one_shot)

    json.JSONEncoder.iterencode = adapted  # type: ignore[method-assign]
