"""Stores model calls and conversations. A message is stored once, and points to the one before."""

import sqlite3
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from townsim import protocol as p
from townsim.protocol.images import Image
from townsim.storage.database import Query, to_json
from townsim.storage.file import RunFile, abandoned_lines
from townsim.storage.images import load_images, store_images

_REMEMBERED_TEXT = 100_000_000
"""Characters of system messages and schemas that are recognised when they come again."""
_SIZES = attrgetter(
    "prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"
)


ASIDES = ("summary", "reflection", "query")
"""The purposes of calls that are no step of a conversation."""
PERSON = "person"
"""The purpose, and the model's name, under which what a person typed is stored."""


class MessageRow(Protocol):
    """The parts of a chat message that are stored."""

    @property
    def role(self) -> str: ...
    @property
    def content(self) -> str: ...
    @property
    def tool_calls(self) -> Sequence[Any]: ...
    @property
    def provider_data(self) -> str: ...
    @property
    def images(self) -> Sequence[Image]: ...


class RequestRow(Protocol):
    """The parts of a model request that are stored."""

    @property
    def messages(self) -> Sequence[MessageRow]: ...
    @property
    def schema(self) -> object: ...
    @property
    def tools(self) -> Sequence[object]: ...
    @property
    def purpose(self) -> str: ...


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
    suspected: bool = False
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    provider_data: str = ""
    window: int = 0
    cost: float | None = None


class CallRow(NamedTuple):
    """One step of an agent's conversation: what it was told, and its reply."""

    tick: int
    number: int
    told: str
    reply: StoredReply


class PastCall(NamedTuple):
    """A call to a bridge or a tool, made before the program was stopped."""

    text: str
    has_ended: bool
    error: str | None


class PastCell(NamedTuple):
    """An agent's cell whose result never reached its conversation."""

    code: str
    calls: list[PastCall]
    has_ended: bool
    """Whether it ran to its end with no error."""


class CallSize(NamedTuple):
    """The tokens of one call that had a reply."""

    tick: int
    agent: str
    model: str
    purpose: str
    prompt: int
    reply: int
    cached: int
    cache_write: int
    reasoning: int


decode_reply = msgspec.json.Decoder(StoredReply).decode


class UncommittedCall(msgspec.Struct, array_like=True):
    """A line of the lock file: a call whose reply had arrived, but had not been committed."""

    tick: int
    agent: str
    number: int
    digest: str
    reply: str
    # Lock files of townsim 0.1 end a line after the reply.
    purpose: str = "unknown"
    model: str = "unknown"
    reused: bool = False


def uncommitted_calls(path: Path, db: sqlite3.Connection) -> list[UncommittedCall]:
    """The model calls that a kill or a full disk kept out of the `calls` table."""
    select = "SELECT 1 FROM calls WHERE (tick, agent, number, digest) = (?, ?, ?, ?)"
    rescued = (line.encode() for (line,) in db.execute("SELECT line FROM rescued_calls"))
    lines = dict.fromkeys([*rescued, *abandoned_lines(path)])
    calls = (msgspec.json.decode(line, type=UncommittedCall) for line in lines)
    # A writer clears the lock file after a commit, so it may have died with a call in both.
    return [
        call
        for call in calls
        if call.purpose != PERSON
        and not db.execute(select, (call.tick, call.agent, call.number, call.digest)).fetchone()
    ]


Chain = list[tuple[int, str, str, str | None, str | None, str | None]]


def paid_replies(
    path: Path, db: sqlite3.Connection, after: int = -1
) -> Iterator[tuple[str, StoredReply]]:
    """The model's name and the reply of each call that a run has paid for, after a tick."""
    select = "SELECT model, reply FROM calls WHERE tick > ? AND NOT reused AND purpose != ?"
    for model, reply in db.execute(select, (after, PERSON)):
        yield model, decode_reply(reply)
    for call in uncommitted_calls(path, db):
        if call.tick > after and not call.reused:
            yield call.model, decode_reply(call.reply)


def chain(query: Query, last: int | None) -> Chain:
    """The id, role, text, tool calls, provider data and images of each message up to this one."""
    return query(
        "WITH RECURSIVE chain AS (SELECT * FROM messages WHERE id = ? UNION "
        "SELECT m.* FROM messages AS m JOIN chain ON m.id = chain.parent) "
        "SELECT id, role, text, tool_calls, provider_data, images FROM chain ORDER BY id",
        last,
    )


class Conversations:
    """The log of model calls and agents' conversations in a run file."""

    def __init__(self, file: RunFile) -> None:
        self.file = file
        self._last: dict[str, int] = {
            table: file.query(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0]
            for table in ("texts", "messages", "calls")
        }
        self._texts: dict[str, int] = {}
        self._held = 0
        self._latest: dict[str | None, Sequence[MessageRow]] = {}
        self._chains: dict[str, Chain] = {}

    def _add(self, table: str, *values: Any) -> int:
        number = self._last[table] = self._last[table] + 1
        self.file.put(table, (number, *values))
        return number

    def forget(self, agent: str) -> None:
        """Free what is remembered of an agent's conversation. The file still has all of it."""
        with self.file.lock:
            self._latest.pop(agent, None)
            self._chains.pop(agent, None)

    def text(self, number: int) -> str:
        """A stored text, or nothing if a fork has left it out."""
        rows = self.file.query("SELECT text FROM texts WHERE id = ?", number)
        return rows[0][0] if rows else ""

    def number_of_text(self, text: str) -> int:
        """The number under which a text is stored. A new one is added."""
        with self.file.lock:
            if text not in self._texts:
                self._held += len(text)
                if self._held > _REMEMBERED_TEXT:
                    self._texts, self._held = {}, len(text)
                self._texts[text] = self._add("texts", text)
            return self._texts[text]

    def _messages(self, agent: str | None, messages: Sequence[MessageRow]) -> int | None:
        """Store what is new in the agent's conversation. With no agent, they stand alone."""
        known = [] if agent is None else self._chains.setdefault(agent, [])
        before = self._latest.get(agent, ())
        same = len(before)
        if messages[:same] != before:  # mostly by identity, so quick
            same = same - 1 if same and messages[: same - 1] == before[:-1] else 0
        for index, message in enumerate(messages[same:], same):
            row = self._row_of(message)
            if index >= len(known) or known[index][1:] != row:
                parent = known[index - 1][0] if index else None
                known[index:] = [(self._add("messages", parent, *row), *row)]
        if agent is not None:
            self._latest[agent] = messages
        return known[len(messages) - 1][0] if messages else None

    def _row_of(self, message: MessageRow) -> tuple[str, str, str | None, str | None, str | None]:
        calls, images = message.tool_calls, message.images
        return (
            message.role,
            message.content,
            to_json([(call.name, call.arguments) for call in calls]) if calls else None,
            message.provider_data or None,
            to_json(store_images(self.file, images)) if images else None,
        )

    def record_call(
        self,
        key: tuple[int, str, int],
        model: str,
        digest: str,
        request: RequestRow,
        reply: StoredReply,
        *,
        reused: bool = False,
    ) -> None:
        """`key` is the tick, the agent, and the call's number among that agent's in the tick.

        The reply is safe from now on, and its row reaches the file with the next commit.
        """
        text, messages, purpose = to_json(reply), request.messages, request.purpose
        schema = list(request.tools) or request.schema
        with self.file.lock:
            has_system = messages[0].role == "system"
            system = self.number_of_text(messages[0].content) if has_system else None
            prompt = self._messages(key[1] if has_system else None, messages[has_system:])
            schema_id = None if schema is None else self.number_of_text(to_json(schema))
            self._add(
                "calls", *key, purpose, model, digest, system, prompt, schema_id, text, reused
            )
            self.file.safeguard(msgspec.json.encode([*key, digest, text, purpose, model, reused]))

    def count_calls(self, agent: str) -> int:
        select = "SELECT coalesce(max(number), 0) FROM calls WHERE tick = 0 AND agent = ?"
        return int(self.file.query(select, agent)[0][0])

    def replies_of(self, tick: int) -> dict[tuple[int, str, int], StoredReply]:
        select = "SELECT agent, number, reply FROM calls WHERE tick = ? AND digest != ''"
        rows = self.file.query(select, tick)
        return {(tick, agent, number): decode_reply(reply) for agent, number, reply in rows}

    def digests_of(self, tick: int, agent: str) -> list[tuple[int, str]]:
        """The number and digest of each reply to an agent in a tick, cached ones too, in order."""
        self.file.commit()
        select = "SELECT number, digest FROM {} WHERE tick = ? AND agent = ?"
        both = f"{select.format('calls')} UNION {select.format('spare_replies')} ORDER BY 1"
        return self.file.query(both, tick, agent, tick, agent)

    def withdraw(self, tick: int, agent: str, numbers: Sequence[int]) -> None:
        """Keep these replies on record, but let no request find them by its digest."""
        self.file.commit()
        where = "WHERE (tick, agent, number) = (?, ?, ?)"
        for number in numbers:
            self.file.run(f"UPDATE calls SET digest = '' {where}", tick, agent, number)
            self.file.run(f"DELETE FROM spare_replies {where}", tick, agent, number)
        self.file.commit()

    def withdraw_errors(self, tick: int) -> None:
        """Keep a tick's failed calls on record, but have them made again if it is resumed."""
        where = "WHERE tick = ? AND json_extract(reply, '$.error') IS NOT NULL"
        self.file.run(f"UPDATE calls SET digest = '' {where}", tick)
        self.file.run(f"DELETE FROM spare_replies {where}", tick)
        self.file.commit()

    def has_cached_replies(self) -> bool:
        return bool(self.file.query("SELECT 1 FROM spare_replies LIMIT 1"))

    def cached_reply(self, key: tuple[int, str, int], digest: str) -> StoredReply | None:
        """A reply to this very request, received by a parent run or just before a crash."""
        rows = self.file.query(
            "SELECT reply FROM spare_replies WHERE (tick, agent, number, digest) = (?, ?, ?, ?)",
            *key,
            digest,
        )
        return decode_reply(rows[0][0]) if rows else None

    def was_rescued(self, key: tuple[int, str, int], digest: str) -> bool:
        """Whether this run paid for a reply to this request, and was killed before its commit."""
        select = "SELECT line FROM rescued_calls WHERE (tick, agent, number, digest) = (?, ?, ?, ?)"
        lines = self.file.query(select, *key, digest)
        return any(not msgspec.json.decode(line, type=UncommittedCall).reused for (line,) in lines)

    def call_sizes(self, first: int, last: int) -> list[CallSize]:
        """The calls of these ticks that had a reply, in the order in which they were made."""
        self.file.commit()
        rows = self.file.query(
            "SELECT tick, agent, model, purpose, reply FROM calls "
            "WHERE tick BETWEEN ? AND ? AND purpose != ? ORDER BY tick, number",
            *(first, last, PERSON),
        )
        return [
            CallSize(*row[:4], *_SIZES(reply))
            for row in rows
            if (reply := decode_reply(row[4])).error is None
        ]

    def steps_of(self, agent: str) -> list[CallRow]:
        """The calls that are steps of an agent's conversation, oldest first."""
        self.file.commit()
        rows = self.file.query(
            "SELECT tick, number, text, reply FROM calls JOIN messages ON prompt = messages.id "
            "WHERE agent = ? AND purpose NOT IN (?, ?, ?) ORDER BY calls.id",
            agent,
            *ASIDES,
        )
        return [CallRow(tick, number, told, decode_reply(r)) for tick, number, told, r in rows]

    def save_conversation(
        self,
        agent: str,
        entry: int,
        history: Sequence[MessageRow],
        state: object,
        new_memories: Sequence[tuple[int, str, float, bool]],
    ) -> None:
        with self.file.lock:
            if new_memories:
                self.file.put("memories", *((agent, entry, *memory) for memory in new_memories))
            self.file.put("minds", (agent, entry, self._messages(agent, history), to_json(state)))

    def unreported_cells(self, agent: str) -> list[PastCell]:
        """The cells that an agent's tasks have run since its conversation was last saved."""
        rows = self.file.query(
            "SELECT number, message, ok FROM entries JOIN cells USING (number, author) "
            "WHERE number > (SELECT max(entry) FROM minds WHERE agent = ?) "
            "AND author = ? AND kind = 'Cell' ORDER BY number",
            agent,
            agent,
        )
        select = (
            "SELECT call, result NOT NULL, error FROM calls_out WHERE entry = ? OR entry IN "
            "(SELECT number FROM entries WHERE cell = ?) ORDER BY entry, position"
        )
        return [
            PastCell(
                cell.source, [PastCall(*x) for x in self.file.query(select, number, number)], ok
            )
            for number, message, ok in rows
            if isinstance(cell := p.decode_entry(message), p.Cell)
            and cell.of_agent
            and not cell.scheduled
        ]

    def load_conversation(self, agent: str, as_of: int) -> tuple[list[Any], str, list[Any]]:
        """An agent's messages, its state as JSON, and its memories, as of an entry."""
        query, decode = self.file.query, msgspec.json.decode
        mine = "WHERE agent = ? AND entry <= ?"
        rows = query(
            f"SELECT message, state FROM minds {mine} ORDER BY entry DESC LIMIT 1", agent, as_of
        )
        last, state = rows[0] if rows else (None, "{}")
        self._latest.pop(agent, None)
        known = self._chains[agent] = chain(query, last)
        history = [
            (
                role,
                text,
                decode(calls or "[]"),
                data or "",
                load_images(query, decode(keys or "[]")),
            )
            for _, role, text, calls, data, keys in known
        ]
        columns = "tick, text, importance, reflection"
        return (
            history,
            state,
            query(f"SELECT {columns} FROM memories {mine} ORDER BY rowid", agent, as_of),
        )
