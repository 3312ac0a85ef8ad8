"""The host's side of the helpers in an agent's cells: `llm_query`, `recall` and `history`."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from townsim.agents.conversation import Call, Conversation
from townsim.agents.memory import terms
from townsim.agents.models.base import Message, Request
from townsim.agents.parsing import parse_json, prose_of
from townsim.errors import ModelError, ModelUnavailable
from townsim.runtime.event_loop import all_of

_EXCERPT = 300


class HostHelpers:
    """The handler of the helper calls that one agent's cells make."""

    def __init__(
        self, conversation: Conversation, call: Call, transcript: Callable[[], list[str]], tick: int
    ) -> None:
        self.conversation = conversation
        self.call = call
        self.transcript = transcript
        self.tick = tick

    async def __call__(self, name: str, *args: Any) -> Any:
        if name == "llm_query":
            return await all_of([self._query(prompt, args[1]) for prompt in args[0]])
        if name == "recall":
            query, count, pending = args
            also = [(self.tick, text, importance) for text, importance in pending]
            return [
                item.text
                for item in self.conversation.memories.recall(query, self.tick, count, also=also)
            ]
        if name == "history.search":
            return _search(self.transcript(), *args)
        if name == "history.length":
            return len(self.transcript())
        return self.transcript()[slice(*args)]

    async def _query(self, prompt: str, schema: dict[str, Any] | None) -> tuple[str, Any]:
        """Ask the model. Gives `value` and the answer, or `unusable` or `error` and the reason."""
        messages = (Message("user", prompt),)
        request = Request(
            messages=messages, schema=schema, agent=self.conversation.name, purpose="query"
        )
        try:
            reply = await self.call(request)
        except ModelUnavailable:
            raise
        except ModelError as error:
            return "error", str(error)
        if schema is None:
            text = prose_of(reply)
            return ("value", text) if text else ("unusable", "it was empty")
        data = parse_json(reply).data
        if data is not None and "value" in data:
            return "value", data["value"]
        with suppress(ValueError, RecursionError):  # a bare value, where no schema is enforced
            return "value", json.loads(prose_of(reply))
        return "unusable", 'it was not a JSON object with a "value"'


def _search(transcript: list[str], query: str, count: int) -> list[str]:
    """The messages that hold the text itself, then those with most of its words; latest first."""
    exact, wanted = query.casefold(), terms(query)
    scored = [
        (exact in text.casefold(), len(wanted & terms(text)), index)
        for index, text in enumerate(transcript)
    ]
    best = [found for found in sorted(scored, reverse=True) if found[0] or found[1]][:count]
    excerpts = []
    for _, _, index in best:
        head, _, text = transcript[index].partition(": ")
        places = (text.casefold().find(word) for word in (exact, *sorted(wanted)))
        start = max(0, next((at for at in places if at >= 0), 0) - _EXCERPT // 3)
        excerpts.append(f"[{index}] {head}: {'…' * bool(start)}{text[start : start + _EXCERPT]}")
    return excerpts
