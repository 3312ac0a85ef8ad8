"""The proxies through which a cell uses sub-agents: each agent, `run_all` and `spawn`.

Objects are not sent to the host with these calls. The cell parks them, or the type that it expects,
and the host moves them between sessions with a handoff.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.kernel.cells.proxies import BridgeCall, Bridged, Tool, current_cell, unwrap
from townsim.kernel.describe.names import value_classes
from townsim.kernel.describe.tools import json_schema
from townsim.kernel.executor import active
from townsim.protocol.names import agent_variable
from townsim.state.arguments import TypeCheck, type_text
from townsim.state.contracts import refuse_quoted
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import record_of
from townsim.util import is_type

_MANUAL = (
    ("class Agent:", "Works for you, with its own variables and conversation."),
    ("    def run(task: str, returns: type = None) -> Answer", "Answer has .ok, .value, .text"),
    ("    def inject(name: str, value)", "Give it a copy of any object, as a variable."),
    ("    def retrieve(name: str, kind: type = None)", "Get a copy of one of its variables."),
    (
        "def run_all(tasks: list[tuple[Agent, str]], returns: type = None) -> list[Answer]",
        "Run several at once.",
    ),
)


class Answer(NamedTuple):
    """What an agent's task came to."""

    ok: bool
    value: Any
    text: str
    stop_reason: str


def _expecting(kind: Any) -> p.VariableRef:
    if kind is not None and not is_type(kind):
        raise TypeError(f"expected a type, such as int or list[str], not {kind!r:.40}")
    refuse_quoted(kind)
    return current_cell().park(kind)


def _task_arguments(task: str, returns: Any = None) -> tuple[Any, ...]:
    ref, classes = _expecting(returns), value_classes(returns)
    details = {
        "type_text": "" if returns is None else type_text(returns),
        "schema": json_schema(TypeCheck(str if returns is None else returns)),
        "classes": {cls.__name__: current_cell().park(cls).slot for cls in classes},
        "local": any(cls.__module__ == CELL_MODULE for cls in classes),
    }
    return task, ref.cell, ref.slot, details


class _SubagentMethod(Tool):
    """The proxy of a sub-agent's `run`, `inject` or `retrieve`."""

    __slots__ = ()

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BridgeCall:
        given = self.__signature__.bind(*args, **kwargs).arguments
        if self._method.name == "run":
            return super()._request(_task_arguments(**given), {})
        giving = self._method.name == "inject"
        ref = current_cell().park(given.pop("value")) if giving else _expecting(given.get("kind"))
        given.pop("kind", None)
        return super()._request((given.pop("name"), ref.cell, ref.slot), given)

    def _result(self, request: BridgeCall, result: Any) -> Any:
        answer, parked, slot = unwrap(result), current_cell().parked, request.args[2]
        value, parked[slot] = parked[slot], None
        if self._method.name != "run":
            return value if self._method.name == "retrieve" else None
        ok, reason, text, words = answer
        return Answer(ok, value if reason == "finished" else words, text, reason)


class SubagentProxy(Bridged):
    """The proxy of a sub-agent."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return _SubagentMethod(self._bridge, super().__getattr__(name)._method)

    def __repr__(self) -> str:
        return f"<Agent {self._bridge.name}>"

    def prompt_lines(self, name: str) -> list[tuple[str, str]]:
        return [(f"{name}: Agent", self._bridge.description)]


class _RunAll(Tool):
    """The proxy of `run_all`, which sends several sub-agents their tasks in one call out."""

    __slots__ = ()

    def __call__(
        self, tasks: Iterable[tuple[Any, str]] | Mapping[Any, str], returns: Any = None
    ) -> list[Answer]:
        calls = []
        for pair in tasks.items() if isinstance(tasks, Mapping) else tasks:
            if (
                type(pair) not in (tuple, list)
                or len(pair) != 2
                or type(pair[0]) is not SubagentProxy
            ):
                raise TypeError("run_all takes a list of (agent, task) pairs")
            calls.append((pair[0].run, pair[0].run._request((pair[1], returns), {})))
        results = current_cell().call_out([request for _, request in calls]) if calls else []
        return [run._result(request, x) for (run, request), x in zip(calls, results, strict=True)]

    def deferred(self) -> Any:
        return self

    def prompt_lines(self, name: str) -> list[tuple[str, str]]:
        return list(_MANUAL)


def _in_use(name: str) -> bool:
    try:
        return type(current_cell().variable(name)) is not SubagentProxy
    except KeyError:
        return name in current_cell().variable("__builtins__")


class _Spawn(Tool):
    """The proxy of `spawn`, which has the host create a sub-agent."""

    __slots__ = ()

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BridgeCall:
        name, suffix = self.__signature__.bind(*args, **kwargs).arguments["name"], ""
        while isinstance(name, str) and _in_use(agent_variable(name) + suffix):
            suffix += "_agent"
        me = active().rights.me  # not the variable, which a cell can rebind
        character = None if me is None else record_of(me).number
        return super()._request(args, kwargs | {"suffix": suffix, "character": character})

    def _result(self, request: BridgeCall, result: Any) -> Any:
        """The new agent's proxy. The host has bound it to a variable, and returns that name."""
        return current_cell().variable(unwrap(result))


def proxy_for(bridge: p.Bridge, method: str | None = None) -> Tool | Bridged:
    if not bridge.kind:
        return {"run_all": _RunAll, "spawn": _Spawn}.get(bridge.role, Tool)(
            bridge, bridge.methods[0]
        )
    whole = (SubagentProxy if bridge.role == "agent" else Bridged)(bridge)
    return getattr(whole, method) if method else whole
