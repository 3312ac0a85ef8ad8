"""Teaches `json`, `heapq` and `pprint`, which want real lists and dicts, about tracked ones.

Calls with ordinary containers behave as ever.
"""

import copy
import functools
import heapq
import json
import pprint
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from townsim.state.containers.types import TrackedDict, TrackedList, TrackedSet
from townsim.state.objects.barriers import open_container


def _heap_function(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def adapted(heap: Any, /, *args: Any) -> Any:
        if type(heap) is not TrackedList:
            open_container(heap)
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
        original = getattr(heapq, name)
        function = _heap_function(original)
        for module in list(sys.modules.values()):  # any of which may have imported it by name
            if isinstance(module, ModuleType) and vars(module).get(name) is original:
                setattr(module, name, function)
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
