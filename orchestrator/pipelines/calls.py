"""The record of a stage's model calls and outside calls, none of which a new start repeats."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from townsim import protocol as p
from townsim.agents.models.base import Request
from townsim.orchestrator.pipelines.cache import StageStore, dumps, fingerprint, loads
from townsim.protocol.images import Image
from townsim.runtime.bridges import lost_outcome
from townsim.storage.database import to_json
from townsim.storage.images import store_stage_figures
from townsim.storage.model_calls import ASIDES, PastCall, StoredReply
from townsim.storage.stage_calls import StageCallRow, StageCallTable

log = logging.getLogger("townsim.pipeline")

_VERDICT = ("", "approval")
"""The agent and the function of a row that holds a person's verdict."""
_DIFFERS = (
    "{call} was not made. Before the pipeline was stopped, this code called {earlier}, and the "
    "new call might repeat that one's effect"
)


def _identity(call: p.Call, arguments: Any) -> tuple[str, str]:
    return f"{call.bridge}.{call.method}", fingerprint(arguments) or call.text


class StageCalls:
    """The calls that a stage's agents make to bridges and tools, kept until the stage ends.

    When the stage starts over, its cached replies send the same cells. Each call that an earlier
    run made is then answered once from this record. A model that is asked for a new reply is first
    told of the calls that no cell has come back for.
    """

    def __init__(self, table: StageCallTable) -> None:
        self._table = table
        self._earlier = table.rows()
        self._told: set[str] = set()

    def has_unreported(self, agent: str) -> bool:
        return agent not in self._told and any(row.agent == agent for row in self._earlier)

    def report(self, agent: str) -> list[PastCall]:
        """The calls to tell the agent of. It then decides whether to repeat an unfinished one."""
        rows = [row for row in self._earlier if row.agent == agent]
        self._earlier = [row for row in self._earlier if row.has_ended or row.agent != agent]
        self._told.add(agent)
        return [PastCall(x.call, x.has_ended, x.error and ": ".join(x.error)) for x in rows]

    def recall(
        self, session: str, call: p.Call, arguments: Any
    ) -> p.Result | dict[str, Any] | None:
        if not self._earlier:
            return None
        function, digest = _identity(call, arguments)
        alike = [row for row in self._earlier if (row.agent, row.function) == (session, function)]
        row = next((row for row in alike if row.arguments == digest), None)
        if row is not None:
            self._earlier.remove(row)
            return self._answer(row)
        if alike and session not in self._told:  # the code depends on a clock, or the like
            message = _DIFFERS.format(call=call.text, earlier=alike[0].call)
            log.warning("%s.", message)
            return p.Result(error="BridgeError", message=message)
        return None

    def _answer(self, row: StageCallRow) -> p.Result | dict[str, Any]:
        if not row.has_ended:
            return lost_outcome(row.call)
        if row.error is not None:
            kind, message = row.error
            return p.Result(error=kind, message=message)
        python, data = self._table.result_of(row.number)
        try:
            if python not in ("", p.PYTHON):
                raise ValueError(f"it holds bytecode of Python {python}")
            return dict(loads(data, {}))
        except Exception as error:
            return p.Result(error="BridgeError", message=_result_lost(error))

    def carry_on(self) -> None:
        self._earlier = []

    def recall_verdict(self, question: object) -> Any:
        wanted = (*_VERDICT, fingerprint(question), True)
        for row in self._earlier:
            if (row.agent, row.function, row.arguments, row.has_ended) == wanted:
                self._earlier.remove(row)
                answer = self._answer(row)
                return None if isinstance(answer, p.Result) else answer["verdict"]
        return None

    def keep_verdict(self, question: object, verdict: Any) -> None:
        """A verdict that cannot be stored is asked for again in the next run."""
        try:
            python, data = dumps({"verdict": verdict}, {})
        except Exception:
            return
        if digest := fingerprint(question):
            self._table.finish(self._table.begin(*_VERDICT, digest, ""), python, data)

    def begin(self, session: str, call: p.Call, arguments: Any) -> int:
        return self._table.begin(session, *_identity(call, arguments), call.text)

    def end(self, number: int, result: p.Result, values: Callable[[], dict[str, Any]]) -> None:
        if result.value is None:
            self._table.fail(number, result.error, result.message)
            return
        try:
            python, data = dumps(values(), {})
        except Exception as error:
            self._table.fail(number, "BridgeError", _result_lost(error))
        else:
            self._table.finish(number, python, data)


class StageReplyCache:
    """The record of a stage's model calls, whose replies are reused if it is cut short."""

    def __init__(self, store: StageStore, key: str) -> None:
        self.store = store
        self.key = key
        self._table = StageCallTable(store.file, key)
        self.calls = StageCalls(self._table)
        self._counts: dict[str, int] = {}

    def lookup(self, digest: str) -> StoredReply | None:
        return self.store.conversations.cached_reply(self._place(digest), digest)

    def _place(self, digest: str) -> tuple[int, str, int]:
        """The same request may be made several times, and have another reply each time."""
        return 0, self.key, self._counts.get(digest, 0)

    def record(
        self, model: str, digest: str, request: Request, reply: StoredReply, reused: bool
    ) -> None:
        store = self.store
        if reply.error is None:
            store.file.put("spare_replies", (*self._place(digest), digest, to_json(reply)))
        self._counts[digest] = self._counts.get(digest, 0) + 1
        key = (store.number, request.agent, store.number_call())
        store.conversations.record_call(key, model, digest, request, reply, reused=reused)
        store.file.commit()

    def record_figures(self, agent: str, figures: Sequence[Image]) -> None:
        store_stage_figures(self.store.file, agent, figures, ASIDES)

    def end(self) -> None:
        self._table.forget_with_replies()


def _result_lost(cause: Exception) -> str:
    return f"an earlier run made this call, so it was not repeated, but its result is lost: {cause}"
