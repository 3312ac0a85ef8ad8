"""The built-in helpers of an agent's cells: `rest`, memory, `llm_query` and `history`."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from townsim import protocol as p
from townsim.errors import ModelError, Refused
from townsim.kernel.cells.cell import CellRun, own_cell
from townsim.kernel.cells.proxies import BridgeCall, unwrap
from townsim.kernel.describe.tools import json_schema
from townsim.kernel.sessions import SessionState
from townsim.state.arguments import TypeCheck, type_text
from townsim.state.codec.encoding import valid_text
from townsim.state.contracts import refuse_quoted
from townsim.state.objects.strategies import Unchanging
from townsim.state.records import record_of
from townsim.state.store import Store
from townsim.state.world import HELPERS, Character

MAX_MEMORY = 1_000
"""Characters in one memory."""
MAX_MEMORIES_PER_CELL = 50
SECOND_TRY = "\nAn earlier answer could not be used: "
"""What is added to a prompt that is asked once more, before the reason."""
_HOST = p.Bridge("", "", [])


def helpers_of(store: Store, session: SessionState) -> list[str]:
    """The helpers that the world has left on, and that make sense for this session."""
    world = store.world
    chosen = HELPERS if world is None else record_of(world).values.get("agent_helpers", HELPERS)
    suits = {"rest": session.plays, "memory": isinstance(session.rights.me, Character)}
    return [name for name in HELPERS if name in chosen and suits.get(name, True)]


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"{what} must be some text, not {value!r:.40}")
    return valid_text(str(value))


def _count(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 < value <= 10**9:
        raise ValueError(f"{what} must be a whole number from 1 up, not {value!r:.40}")
    return operator.index(value)


def checked_memory(text: str, importance: float) -> tuple[str, float]:
    """A memory's text on one line, and its importance."""
    if type(importance) not in (int, float) or not 0 <= importance <= 10:
        raise ValueError(f"importance must be a number up to 10, not {importance!r:.40}")
    if len(text := _text("a memory", text)) > MAX_MEMORY:
        raise ValueError(f"a memory may have {MAX_MEMORY:,} characters")
    return " ".join(text.split()), float(importance)


class AgentHelpers:
    """The builtins that only an agent's cells may call. Models read their docstrings."""

    def builtins(self) -> dict[str, Any]:
        functions = (self.rest, self.remember, self.recall, self.llm_query, self.llm_query_batched)
        return {function.__name__: function for function in functions} | {"history": History(self)}

    def _cell(self, name: str, helper: str | None = None) -> CellRun:
        run = own_cell(name)
        if not run.cell.of_agent:
            raise Refused(f"{name} is for the cells of an agent that has a model.")
        if helper is not None and helper not in helpers_of(run.executor.store, run.session):
            raise Refused(f"{name} is not available here.")
        return run

    def ask_host(self, run: CellRun, name: str, *args: Any, weight: int = 1) -> Any:
        return unwrap(run.call_out([BridgeCall(_HOST, name, args, {})], weight)[0])

    def rest(
        self,
        ticks: int,
        until: Callable[[], object] | None = None,
        doing: Callable[[], object] | None = None,
    ) -> None:
        """Skip thinking for the next ticks. `doing()` runs as your turn in each of them.

        You wake early if `until()` is true, if someone speaks to you, or if `doing` fails.
        """
        run = self._cell("rest", "rest")
        ticks = _count("ticks", ticks)
        for name, value in (("until", until), ("doing", doing)):
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a function, such as {name}=lambda: ...")
        run.plans.rest, run.plans.has_habit = ticks, doing is not None
        run.resting = {p.UNTIL: until, p.HABIT: doing}

    def remember(self, text: str, importance: float = 5) -> None:
        """Keep a fact for later. Importance goes from 1 (trivial) to 10 (vital)."""
        memories = self._cell("remember", "memory").plans.memories
        if len(memories) >= MAX_MEMORIES_PER_CELL:
            raise ValueError(f"a cell may keep {MAX_MEMORIES_PER_CELL} memories")
        memories.append(checked_memory(text, importance))

    def recall(self, query: str, count: int = 5) -> list[str]:
        """Your memories that are most relevant, important and recent."""
        run = self._cell("recall", "memory")
        asked = _text("the query", query), _count("count", count), list(run.plans.memories)
        return list(self.ask_host(run, "recall", *asked))

    def llm_query(self, prompt: str, returns: Any = str) -> Any:
        """Ask a language model, which sees only this prompt, for a value of this type."""
        return self.llm_query_batched([prompt], returns)[0]

    def llm_query_batched(self, prompts: Iterable[str], returns: Any = str) -> list[Any]:
        """`llm_query` for many prompts at once. The answers are in the same order."""
        run = self._cell("llm_query", "llm_query")

        def ask(texts: list[str], schema: dict[str, Any] | None) -> Any:
            return self.ask_host(run, "llm_query", texts, schema, weight=len(texts))

        return typed_answers(prompts, returns, ask)


def typed_answers(
    prompts: Iterable[str], returns: Any, ask: Callable[[list[str], dict[str, Any] | None], Any]
) -> list[Any]:
    """A value of the type for each prompt. An answer that does not fit is asked for once more.

    `ask` takes prompts and a JSON schema, and gives a status and a value for each prompt.
    """
    if isinstance(prompts, str):
        raise TypeError("give a list of prompts, or use llm_query for one")
    refuse_quoted(returns)
    check, schema, ending = TypeCheck(returns), None, ""
    if returns is not str:
        schema, ending = _answer_format(check)
    asking = dict(enumerate(_text("a prompt", prompt) + ending for prompt in prompts))
    values: dict[int, Any] = {}
    for last_try in (False, True):
        texts = list(asking.values())
        replies = ask(texts, schema) if texts else []
        for index, (status, value) in zip(list(asking), replies, strict=True):
            try:
                if status != "value":
                    raise TypeError(value)
                values[index] = check(value)
                del asking[index]
            except TypeError as error:
                if last_try or status == "error":
                    raise ModelError(f"prompt {index} got no usable answer: {error}") from None
                asking[index] += f"{SECOND_TRY}{error}."
    return [values[index] for index in sorted(values)]


def _answer_format(check: TypeCheck) -> tuple[dict[str, Any], str]:
    value = json_schema(check)
    if value is None:
        raise TypeError(f"a model cannot answer with a {type_text(check.hint)}. Ask for plain data")
    schema = {
        "type": "object",
        "properties": {"value": value},
        "required": ["value"],
        "additionalProperties": False,
    }
    shape = json.dumps(value, ensure_ascii=False)
    return schema, f'\n\nAnswer with one JSON object, {{"value": ...}}, whose value fits: {shape}'


class History(Unchanging):
    """All that you were told and said, as a list of text. `history.search(text)` finds in it."""

    __slots__ = ("_helpers",)

    def __init__(self, helpers: AgentHelpers) -> None:
        self._helpers = helpers

    def _ask(self, name: str, *args: Any) -> Any:
        return self._helpers.ask_host(self._helpers._cell("history"), f"history.{name}", *args)

    def search(self, text: str, count: int = 5) -> list[str]:
        """Excerpts of the best matches, each with its index."""
        return list(self._ask("search", _text("the query", text), _count("count", count)))

    def __len__(self) -> int:
        return int(self._ask("length"))

    def __getitem__(self, index: Any) -> Any:
        # An error in the host would end the run, so it is asked only for valid slices.
        if not isinstance(index, slice):
            at = operator.index(index)
            if found := self[at : at + 1 or None]:
                return found[0]
            raise IndexError(f"history has no message {at}. A slice, as history[-5:], never fails")
        index.indices(0)
        parts = (index.start, index.stop, index.step)
        return self._ask(
            "part", *(part if part is None else operator.index(part) for part in parts)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(list(self[:]))

    def __repr__(self) -> str:
        return '<history: use history.search("text") or history[-5:]>'
