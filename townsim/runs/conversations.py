"""Stores model calls and conversations. A message is stored once, and points to the one before."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from townsim.errors import StorageError
from townsim.runs.database import to_json
from townsim.runs.entries import Query
from townsim.runs.file import RunFile

_REMEMBERED_TEXTS = 50_000


class Said(Protocol):
    @property
    def role(self) -> str: ...
    @property
    def content(self) -> str: ...


class StoredReply(msgspec.Struct):
    """A reply, or the error that came in its place."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str = ""
    tool_calls: list[tuple[str, str]] = []
    notes: list[str] = []
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    error: str | None = None
    overflow: bool = False


decode_reply = msgspec.json.Decoder(StoredReply).decode


def chain(query: Query, last: int | None) -> list[tuple[int, str, str]]:
    """The id, role and text of each message up to this one."""
    return query(
        "WITH RECURSIVE chain AS (SELECT * FROM messages WHERE id = ? UNION "
        "SELECT m.* FROM messages AS m JOIN chain ON m.id = chain.parent) "
        "SELECT id, role, text FROM chain ORDER BY id",
        last,
    )


class Conversations:
    def __init__(self, file: RunFile) -> None:
        self.file = file
        self._last = {
            table: file.query(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0]
            for table in ("texts", "messages", "calls")
        }
        self._texts: dict[bytes, int] = {}
        self._chains: dict[str, list[tuple[int, str, str]]] = {}

    def _add(self, table: str, *values: Any) -> int:
        self._last[table] += 1
        self.file.put(table, (self._last[table], *values))
        return int(self._last[table])

    def _text(self, text: str) -> int:
        key = hashlib.blake2b(text.encode(), digest_size=16).digest()
        if key not in self._texts:
            if len(self._texts) > _REMEMBERED_TEXTS:
                self._texts.clear()
            self._texts[key] = self._add("texts", text)
        return self._texts[key]

    def _messages(self, agent: str, messages: Sequence[Said]) -> int | None:
        known = self._chains.setdefault(agent, [])
        for index, message in enumerate(messages):
            if index >= len(known) or known[index][1:] != (message.role, message.content):
                parent = known[index - 1][0] if index else None
                added = self._add("messages", parent, message.role, message.content)
                known[index:] = [(added, message.role, message.content)]
        return known[len(messages) - 1][0] if messages else None

    def record_call(
        self,
        key: tuple[int, str, int],
        model: str,
        digest: str,
        messages: Sequence[Said],
        schema: object,
        reply: StoredReply,
        *,
        reused: bool = False,
    ) -> None:
        """`key` is the tick, the agent, and the call's number among that agent's in the tick."""
        text = to_json(reply)
        with self.file.lock:
            has_system = messages[0].role == "system"
            system = self._text(messages[0].content) if has_system else None
            prompt = self._messages(key[1], messages[has_system:])
            schema_id = None if schema is None else self._text(to_json(schema))
            self._add("calls", *key, model, digest, system, prompt, schema_id, text, reused)
            try:
                self.file.commit()
            except StorageError:
                self.file.claim.rescue(msgspec.json.encode([*key, digest, text]))
                raise

    def count_calls(self, agent: str) -> int:
        return int(self.file.query("SELECT count(*) FROM calls WHERE agent = ?", agent)[0][0])

    def replies_of(self, tick: int) -> dict[tuple[int, str, int], StoredReply]:
        rows = self.file.query("SELECT agent, number, reply FROM calls WHERE tick = ?", tick)
        return {(tick, agent, number): decode_reply(reply) for agent, number, reply in rows}

    def spare_reply(self, key: tuple[int, str, int], digest: str) -> StoredReply | None:
        """One that was received for this very request: by a parent, or as the disk filled up."""
        rows = self.file.query(
            "SELECT reply FROM spare_replies WHERE (tick, agent, number, digest) = (?, ?, ?, ?)",
            *key,
            digest,
        )
        return decode_reply(rows[0][0]) if rows else None

    def save_mind(self, agent: str, entry: int, history: Sequence[Said], state: object) -> None:
        with self.file.lock:
            self.file.put("minds", (agent, entry, self._messages(agent, history), to_json(state)))

    def load_mind(self, agent: str, as_of: int) -> tuple[list[tuple[str, str]], dict[str, Any]]:
        rows = self.file.query(
            "SELECT message, state FROM minds WHERE agent = ? AND entry <= ? "
            "ORDER BY entry DESC LIMIT 1",
            agent,
            as_of,
        )
        last, state = rows[0] if rows else (None, "{}")
        known = self._chains[agent] = chain(self.file.query, last)
        return [(role, text) for _, role, text in known], msgspec.json.decode(state)
