"""Makes model calls within a budget, and records replies and conversations in a run file.

Each reply is recorded as it arrives, so that no call is paid for twice.
"""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from operator import attrgetter
from typing import Protocol

import msgspec

from townsim.agents.conversation import Conversation, State
from townsim.agents.memory import Remembered
from townsim.agents.models.base import (
    Message,
    Model,
    Reply,
    Request,
    ToolCall,
    Usage,
    name_of,
)
from townsim.agents.models.budget import BudgetTracker
from townsim.agents.spans import traced_call
from townsim.errors import ContextOverflow, ModelError, ModelUnavailable, StorageError
from townsim.protocol.images import Image
from townsim.state.codec.encoding import valid_text
from townsim.storage.images import load_images, store_images
from townsim.storage.model_calls import ASIDES, CallRow, Conversations, StoredReply

_DIGEST, _HAS_LIMIT = attrgetter("_digest"), attrgetter("has_limit")
_TEXTS = attrgetter("text", "reasoning", "finish_reason", "provider_data")
_COMMIT_AFTER = 0.05
"""Seconds for which replies gather while more are on their way. The lock file holds them."""

CallKey = tuple[int, str, int]
"""The tick, the agent, and the call's number among that agent's in the tick."""


def request_digest(model: Model, request: Request) -> str:
    """Equal for two calls only if the model, its settings and the whole request are."""
    settings = getattr(model, "settings", None)
    shape = [request.schema, request.tools] if request.schema or request.tools else None
    parts = [
        name_of(model),
        json.dumps(settings, sort_keys=True, default=str) if settings else "",
        json.dumps(shape) if shape else "",
    ]
    head = "\0".join(parts).encode(errors="replace")
    return hashlib.sha256(b"".join([head, *map(_DIGEST, request.messages)])).hexdigest()[:32]


def to_stored(result: Reply | ModelError) -> StoredReply:
    if isinstance(result, ContextOverflow):
        error = valid_text(str(result))
        return StoredReply(
            error=error, overflow=True, suspected=result.suspected, window=result.window
        )
    if isinstance(result, ModelError):
        return StoredReply(error=valid_text(str(result)))
    usage = result.usage
    return StoredReply(
        text=valid_text(result.text),
        reasoning=valid_text(result.reasoning),
        finish_reason=valid_text(result.finish_reason),
        tool_calls=[(valid_text(c.name), valid_text(c.arguments)) for c in result.tool_calls],
        notes=[valid_text(note) for note in result.notes],
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        estimated=usage.estimated,
        cost=usage.cost,
        provider_data=valid_text(result.provider_data),
        window=result.window,
    )


def _is_kept_whole(reply: Reply, stored: StoredReply) -> bool:
    is_plain = (reply.tool_calls, reply.notes) == ((), ()) and reply.usage.calls == 1
    return is_plain and _TEXTS(reply) == _TEXTS(stored)


def from_stored(stored: StoredReply) -> Reply:
    """The reply. If an error came in its place, that is raised."""
    if stored.overflow:
        overflow = ContextOverflow(stored.error)
        overflow.window, overflow.suspected = stored.window, stored.suspected
        raise overflow
    if stored.error is not None:
        raise ModelError(stored.error)
    return Reply(
        text=stored.text,
        reasoning=stored.reasoning,
        finish_reason=stored.finish_reason,
        tool_calls=tuple(ToolCall(*call) for call in stored.tool_calls),
        notes=tuple(stored.notes),
        provider_data=stored.provider_data,
        window=stored.window,
        usage=usage_of(stored),
    )


def usage_of(stored: StoredReply) -> Usage:
    return Usage(
        calls=1,
        prompt_tokens=stored.prompt_tokens,
        completion_tokens=stored.completion_tokens,
        cached_tokens=stored.cached_tokens,
        cache_write_tokens=stored.cache_write_tokens,
        reasoning_tokens=stored.reasoning_tokens,
        estimated=stored.estimated,
        cost=stored.cost,
    )


def save_conversation(conversations: Conversations, conversation: Conversation, entry: int) -> None:
    state = conversation.state
    state.pending, state.task = tuple(map(valid_text, state.pending)), valid_text(state.task)
    if conversation.system and state.system is None:
        state.system = conversations.number_of_text(conversation.system)
    images = conversation.pending_images
    state.images = store_images(conversations.file, images) if images else []
    conversations.save_conversation(
        conversation.name, entry, conversation.history, state, conversation.memories.unsaved
    )
    conversation.memories.unsaved = []


def load_conversation(conversations: Conversations, conversation: Conversation, as_of: int) -> None:
    history, state, memories = conversations.load_conversation(conversation.name, as_of)
    conversation.history = tuple(
        Message(role, text, tuple(ToolCall(*call) for call in calls), provider_data, images)
        for role, text, calls, provider_data, images in history
    )
    conversation.state = msgspec.json.decode(state, type=State)
    conversation.pending_images = load_images(conversations.file.query, conversation.state.images)
    if conversation.state.system is not None:
        conversation.system = conversations.text(conversation.state.system)
    for tick, text, importance, reflection in memories:
        conversation.memories.add(Remembered(tick, text, importance, bool(reflection)))
    conversation.memories.unsaved = []


class ReplyCache(Protocol):
    """A store of replies, besides the run file, in which a request is looked up by its digest."""

    def lookup(self, digest: str) -> StoredReply | None:
        """A reply to this request that has been paid for already."""

    def record(
        self, model: str, digest: str, request: Request, reply: StoredReply, reused: bool
    ) -> None: ...

    def record_figures(self, agent: str, figures: Sequence[Image]) -> None:
        """Keep what the cell of the agent's latest reply showed."""


class CallRecorder:
    """Answers a request from the record if it can, and otherwise calls the model and records that.

    Without a run file it serves one agent, and keeps that agent's transcript itself.
    """

    def __init__(self, tracker: BudgetTracker, conversations: Conversations | None) -> None:
        self.tracker = tracker
        self.conversations = conversations
        self.reused = 0
        self._received: dict[CallKey, StoredReply] = {}
        self._broken: StorageError | None = None
        self._has_cached = True
        self._in_flight = 0
        self._due: asyncio.Handle | None = None
        """The commit that is to come."""
        self._calls: list[CallRow] = []

    def begin(self, tick: int | None) -> None:
        """Start a task or a tick. A tick that was begun before reuses the replies it got then."""
        if self.conversations is not None:
            self.conversations.file.commit()
            self._received = {} if tick is None else self.conversations.replies_of(tick)
            self._has_cached = self.conversations.has_cached_replies()
        self._broken = self._due = None

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Commit replies in batches within the block, even those that come one by one."""
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            if self._due is not None:
                self._due.cancel()
                self._commit()

    async def ask(
        self,
        key: CallKey,
        model: Model,
        request: Request,
        above: Sequence[BudgetTracker] = (),
        cache: ReplyCache | None = None,
    ) -> Reply:
        """The reply to a request. The call must also fit the budgets `above`."""
        if key in self._received:
            return from_stored(self._received[key])
        file = self.conversations
        digest = request_digest(model, request) if file or cache else ""
        cached = file.cached_reply(key, digest) if file and self._has_cached else None
        cached = cached or (cache and cache.lookup(digest)) or None
        self._in_flight += 1
        try:
            stored, reply = (cached, None) if cached else await self._call(model, request, above)
        finally:
            self._in_flight -= 1
            if not self._in_flight and isinstance(self._due, asyncio.TimerHandle):
                self._due.cancel()  # the loop may be about to stop
                self._due = asyncio.get_running_loop().call_soon(self._commit)
        # A reply that arrived just before a kill was paid for by this run, and has no row yet.
        reused = cached is not None and not (file and file.was_rescued(key, digest))
        self.reused += reused
        try:
            if cache is not None:
                cache.record(name_of(model), digest, request, stored, cached is not None)
            if file is not None:
                file.record_call(key, name_of(model), digest, request, stored, reused=reused)
                if self._due is None:
                    loop = asyncio.get_running_loop()
                    self._due = (
                        loop.call_later(_COMMIT_AFTER, self._commit)
                        if self._in_flight
                        else loop.call_soon(self._commit)
                    )
        except StorageError as error:
            self._broken = error
            raise
        if file is None and request.purpose not in ASIDES:
            self._calls.append(CallRow(key[0], key[2], request.messages[-1].content, stored))
        return reply or from_stored(stored)

    def typed(
        self, key: CallKey, person: Model, request: Request, read: Callable[[], str | Reply]
    ) -> tuple[Reply, bool]:
        """What a person types, and whether it was on record. It is kept like a reply."""
        if key in self._received:
            return from_stored(self._received[key]), True
        assert self.conversations is not None
        digest = request_digest(person, request)
        cached = self.conversations.cached_reply(key, digest)
        given = "" if cached else read()
        stored = cached or to_stored(Reply(given) if isinstance(given, str) else given)
        self.conversations.record_call(
            key, name_of(person), digest, request, stored, reused=cached is not None
        )
        self.conversations.file.commit()
        return from_stored(stored), cached is not None

    async def _call(
        self, model: Model, request: Request, above: Sequence[BudgetTracker]
    ) -> tuple[StoredReply, Reply | None]:
        """What to store, and the reply itself if a resumed run would read the same from that."""
        trackers = (self.tracker, *above)
        if not any(map(_HAS_LIMIT, trackers)):
            return await self._pay(model, request, trackers)
        async with AsyncExitStack() as admitted:
            for tracker in filter(_HAS_LIMIT, trackers):
                await admitted.enter_async_context(tracker.admit(model, request))
            return await self._pay(model, request, trackers)

    async def _pay(
        self, model: Model, request: Request, trackers: Sequence[BudgetTracker]
    ) -> tuple[StoredReply, Reply | None]:
        if self._broken is not None:
            raise self._broken
        result: Reply | ModelError
        try:
            result = await traced_call(model, request)
            for tracker in trackers:
                result = tracker.priced(model, result)
        except ModelUnavailable:
            raise
        except ModelError as error:
            result = error
        for tracker in trackers:
            tracker.charge(request, result.usage if isinstance(result, Reply) else Usage())
        stored = to_stored(result)
        return stored, result if type(result) is Reply and _is_kept_whole(result, stored) else None

    def _commit(self) -> None:
        assert self.conversations is not None
        self._due = None
        try:
            self.conversations.file.commit()
        except StorageError as error:
            self._broken = error

    def transcript(self, last: CallKey, after: int = 0) -> list[str]:
        """All that an agent was told and said up to a call, without the first `after` calls."""
        tick, agent, number = last
        steps = self.conversations.steps_of(agent) if self.conversations else self._calls
        lines = []
        for each in steps:
            if (0, after) < (each.tick, each.number) <= (tick, number) and each.reply.error is None:
                when = f"tick {each.tick}, " if each.tick else ""
                calls = (f"{name}({arguments})" for name, arguments in each.reply.tool_calls)
                said = "\n".join(filter(None, [each.reply.text, *calls]))
                lines += [f"{when}told: {each.told}", f"{when}you: {said}"]
        # Without the reply that is running, in which a search would find its own words.
        return lines[:-1]
