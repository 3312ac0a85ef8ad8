"""Lets a call out work with or without `await`.

A call gives its value, unless the cell's text shows that it is going to be awaited. Then it gives a
coroutine, and those that are awaited together go out together.
"""

import ast
import inspect
from collections.abc import Coroutine, Iterator
from typing import Any

DEFER = "__defer__"
AWAITABLE = "__awaitable__"
_COMBINERS = {"gather", "wait", "wait_for", "as_completed", "create_task", "ensure_future", "run"}


def defer(function: Any) -> Any:
    return getattr(type(function), "deferred", lambda same: same)(function)


def awaitable(value: Any, many: bool = False) -> Any:
    if many:
        return [awaitable(item) for item in value]

    async def ready() -> Any:
        return value

    return value if inspect.isawaitable(value) else ready()


def _wrapped(name: str, node: ast.expr, *more: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(name, ast.Load()), [node, *more], [])
    return ast.fix_missing_locations(ast.copy_location(call, node))


def _combiner(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
    owner = getattr(getattr(node.func, "value", None), "id", "asyncio")
    return name if name in _COMBINERS and (owner == "asyncio" or name == "create_task") else ""


def _sources(tree: ast.AST, name: str) -> Iterator[ast.expr]:
    """What is assigned or appended to a name."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=target)], value=value) if target == name:
                yield value
            case ast.Call(ast.Attribute(ast.Name(id=target), "append"), [value]) if target == name:
                yield value


def mark_awaited_calls(tree: ast.Module) -> None:
    awaited: list[ast.expr] = []
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Await):
            awaited.append(node.value)
            node.value = _wrapped(AWAITABLE, node.value)
        elif isinstance(node, ast.Call) and (name := _combiner(node)):
            awaited.extend(node.args)
            for i, argument in enumerate(node.args if name == "gather" else ()):
                if isinstance(argument, ast.Starred):
                    argument.value = _wrapped(AWAITABLE, argument.value, ast.Constant(True))
                    awaited.append(argument.value.args[0])  # type: ignore[attr-defined]
                else:
                    node.args[i] = _wrapped(AWAITABLE, argument)
    seen: set[object] = set()
    while awaited:
        match awaited.pop():
            case ast.Call(ast.Name(id=name)) if name == AWAITABLE:
                pass
            case ast.Call() as call if call not in seen and not _combiner(call):
                seen.add(call)
                call.func = _wrapped(DEFER, call.func)
            case ast.ListComp(item) | ast.GeneratorExp(item) | ast.SetComp(item):
                awaited.append(item)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                awaited.extend(items)
            case ast.Name(id=name) if name not in seen:
                seen.add(name)
                awaited.extend(_sources(tree, name))


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Run a coroutine on its own loop, even if an inline kernel's host is inside another."""
    import asyncio

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    try:
        loop.run_until_complete(coroutine)
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.call_soon(loop.stop)
        try:
            loop.run_forever()
        finally:
            loop.close()
