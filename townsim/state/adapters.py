"""Teaches `json`, `heapq` and `pprint`, which want real lists and dicts, about tracked ones.

Calls with ordinary containers behave as ever.
"""

import copy
import functools
import heapq
import json
import pprint
from collections.abc import Callable
from typing import Any

from townsim.state.containers import TrackedDict, TrackedList, TrackedSet


def _heap_function(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(heap: Any, /, *args: Any) -> Any:
        if type(heap) is not TrackedList:
            return original(heap, *args)
        before = heap.copy()
        items = list(before)
        result = original(items, *args)
        # Only what moved is written, or each push would be recorded as the whole heap.
        for index, (old, new) in enumerate(zip(before, items, strict=False)):
            if old is not new:
                heap[index] = new
        heap[min(len(before), len(items)) :] = items[len(before) :]
        return result

    return adapted


def _printer_method(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(printer: pprint.PrettyPrinter, value: Any, /, *args: Any) -> Any:
        tracked = type(value) in (TrackedList, TrackedDict, TrackedSet)
        return original(printer, value.copy() if tracked else value, *args)

    return adapted


@functools.cache
def install() -> None:
    for name in ("heapify", "heappush", "heappop", "heappushpop", "heapreplace"):
        setattr(heapq, name, _heap_function(getattr(heapq, name)))
    for name in ("format", "_format"):
        setattr(pprint.PrettyPrinter, name, _printer_method(getattr(pprint.PrettyPrinter, name)))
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
