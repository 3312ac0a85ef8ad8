"""The proxies that a cell holds in place of the host's bridged objects and functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Protocol

from townsim import protocol as p
from townsim.errors import Refused
from townsim.kernel.describe.names import callable_text
from townsim.state.objects.strategies import Unchanging

MAX_DESCRIBED = 8
"""Of more methods than this, a prompt shows only the names."""
_KIND: Any = type(inspect.Parameter.POSITIONAL_ONLY)


class BridgeCall(NamedTuple):
    """One call of a bridged function or method, before it is sent to the host."""

    bridge: p.Bridge
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class RunningCell(Protocol):
    """What a proxy needs of the cell that calls it. `CellRun` implements this."""

    parked: list[Any]

    def park(self, value: Any) -> p.VariableRef:
        """Leave an object where a handoff can find or replace it while the cell waits."""

    def variable(self, name: str) -> Any: ...

    def call_out(self, requests: list[BridgeCall]) -> list[Any]:
        """Each call's value, or the exception to raise for it."""

    async def call_with_others(self, request: BridgeCall) -> Any: ...


running_cell: ContextVar[RunningCell | None] = ContextVar("townsim_running_cell", default=None)


class Raised(NamedTuple):
    """The result of a call out that failed."""

    error: Exception


def unwrap(result: Any) -> Any:
    if type(result) is Raised:
        raise result.error
    return result


def current_cell() -> RunningCell:
    found = running_cell.get()
    if found is None:
        raise Refused("only a cell's own code can call out: not a hook, a thread or a Ref.")
    return found


class _Verbatim(str):
    """Text whose `repr` has no quotes, for a default value in a signature."""

    def __repr__(self) -> str:
        return str(self)


class _Proxy(Unchanging):
    """The base of all proxies. Several sessions hold the same one, so it cannot be altered."""

    __slots__ = ("_bridge",)
    _bridge: p.Bridge

    def __init__(self, bridge: p.Bridge) -> None:
        object.__setattr__(self, "_bridge", bridge)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Refused(f"{self._bridge.name} lives in the host. It can only be called.")


class Tool(_Proxy):
    """The proxy of a bridged function, or of one method of a bridged object."""

    __slots__ = ("_method",)
    _method: p.Method

    def __init__(self, bridge: p.Bridge, method: p.Method) -> None:
        super().__init__(bridge)
        object.__setattr__(self, "_method", method)

    def __getattribute__(self, name: str) -> Any:
        if name == "__doc__":
            return self._method.doc
        if name == "__name__":
            return self._method.name or self._bridge.name
        return super().__getattribute__(name)

    @property
    def __signature__(self) -> inspect.Signature:
        empty = inspect.Parameter.empty
        parameters = [
            inspect.Parameter(
                name, _KIND(kind), annotation=hint or empty, default=_Verbatim(default) or empty
            )
            for name, kind, hint, default in self._method.parameters
        ]
        return inspect.Signature(parameters, return_annotation=self._method.returns or empty)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BridgeCall:
        return BridgeCall(self._bridge, self._method.name, args, kwargs)

    def _result(self, request: BridgeCall, result: Any) -> Any:
        return unwrap(result)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = self._request(args, kwargs)
        return self._result(request, current_cell().call_out([request])[0])

    def map(self, *iterables: Iterable[Any]) -> list[Any]:
        """Call it for each item, all at once, and give the results in order."""
        requests = [self._request(args, {}) for args in zip(*iterables, strict=True)]
        results = current_cell().call_out(requests) if requests else []
        return list(map(self._result, requests, results))

    def deferred(self) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            request = self._request(args, kwargs)
            return self._result(request, await current_cell().call_with_others(request))

        return call

    def __repr__(self) -> str:
        return f"<function {callable_text(self.__name__, self)}>"

    def prompt_lines(self, name: str) -> list[tuple[str, str]]:
        return [
            (f"def {callable_text(name, self)}", self._bridge.description or _gist(self._method))
        ]


class Bridged(_Proxy):
    """The proxy of a bridged object. Each of its methods is a `Tool`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        bridge = self._bridge
        for method in bridge.methods:
            if method.name == name:
                return Tool(bridge, method)
        if name == "cursor" and bridge.is_database:
            return lambda: Rows(database=self)
        raise AttributeError(f"{bridge.name} has no method {name}. It has: {', '.join(dir(self))}")

    def __enter__(self) -> "Bridged":
        if not self._bridge.is_database:
            raise TypeError(f"{self._bridge.name} can only be called. Leave out `with`")
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        # `finish` and the time limit also leave a block, and no call can follow either.
        if failure is None or (isinstance(failure, type) and issubclass(failure, Exception)):
            (self.rollback if failure else self.commit)()

    def __dir__(self) -> list[str]:
        return [method.name for method in self._bridge.methods]

    def __repr__(self) -> str:
        return f"<{self._bridge.kind} {self._bridge.name}: {', '.join(dir(self))}>"

    def prompt_lines(self, name: str) -> list[tuple[str, str]]:
        bridge = self._bridge
        lines = [(f"{name}: {bridge.kind}", bridge.description)]
        if len(bridge.methods) > MAX_DESCRIBED:
            return [*lines, (f"    # {', '.join(dir(self))}. See one with {name}.NAME?", "")]
        for method in bridge.methods:
            text = callable_text(f"{name}.{method.name}", Tool(bridge, method))
            lines.append((f"    {text}", _gist(method)))
        return lines


def _gist(method: p.Method) -> str:
    return " ".join(method.doc.partition("\n\n")[0].split())[:200]


class Rows:
    """A database cursor whose rows have all been fetched in the host."""

    def __init__(self, table: p.Table | None = None, database: Any = None) -> None:
        self._database = database
        self._load(table or p.Table([], None, -1, None))

    def _load(self, table: p.Table) -> None:
        self._rows, self._at = table.rows, 0
        self.description, self.rowcount, self.lastrowid = table[1:]

    def table(self) -> p.Table:
        return p.Table(self._rows[self._at :], self.description, self.rowcount, self.lastrowid)

    def _run(self, method: str, args: tuple[Any, ...]) -> "Rows":
        vars(self).update(vars(getattr(self._database, method)(*args)))
        return self

    def execute(self, *args: Any) -> "Rows":
        return self._run("execute", args)

    def executemany(self, *args: Any) -> "Rows":
        return self._run("executemany", args)

    def fetchmany(self, size: int = 1) -> list[Any]:
        rows = self._rows[self._at : self._at + size]
        self._at += len(rows)
        return rows

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany()), None)

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def close(self) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def __repr__(self) -> str:
        if self.description is None:
            return f"<{max(self.rowcount, 0)} rows changed>"
        return f"<{len(self._rows) - self._at} rows of {', '.join(c[0] for c in self.description)}>"
