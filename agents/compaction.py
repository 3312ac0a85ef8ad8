"""Shrinks a conversation's history to fit the context window.

A history shrinks rarely and by a lot, since any change to old messages costs the server's prompt
cache.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from townsim.agents.models.base import Message, Request, guessed_tokens
from townsim.protocol.images import Image

History = tuple[Message, ...]

PROMPT_SHARE = 0.75
"""The share of the window that a request may fill. The rest is for the reply."""
_AFTER_OUTPUTS = 0.6
_AFTER_SUMMARY = 0.25
_SUMMARY_SHARE = 0.2
_RECENT_MESSAGES = 2
_OUTPUT = re.compile(r"^Output:\n(`{3,})\n(.*?)\n\1$", re.DOTALL | re.MULTILINE)
_SHORT_OUTPUT = 120


def tokens_in(messages: Sequence[Message]) -> int:
    return guessed_tokens(Request(messages=tuple(messages))) if messages else 0


def as_text(messages: History) -> History:
    """The messages without native tool calls, for a request that has no tools."""

    def plain(message: Message) -> Message:
        calls = (f"{call.name}({call.arguments})" for call in message.tool_calls)
        content = "\n".join(filter(None, [message.content, *calls]))
        return Message("user" if message.role == "tool" else message.role, content)

    return tuple(map(plain, messages))


def without_old_outputs(
    history: History, room: float, kept_images: Sequence[Image] = ()
) -> tuple[History, bool]:
    """The history without its long outputs and its images, and whether that makes enough room."""

    def shorten(found: re.Match[str]) -> str:
        return found[0] if len(found[2]) <= _SHORT_OUTPUT else "Output: (left out; see history)"

    def shortened(message: Message) -> Message:
        images = tuple(image for image in message.images if image in kept_images)
        note = "\n(Images left out.)" if len(images) < len(message.images) else ""
        return replace(message, content=_OUTPUT.sub(shorten, message.content) + note, images=images)

    old = (m if m.role == "assistant" else shortened(m) for m in history[:-_RECENT_MESSAGES])
    shorter = (*old, *history[-_RECENT_MESSAGES:])
    return shorter, tokens_in(shorter) <= room * _AFTER_OUTPUTS


def split_for_summary(history: History, room: float) -> tuple[History, History]:
    """The turns to summarise, and the latest ones, which stay."""
    cut, kept = len(history), 0
    for index in range(len(history) - 1, 0, -1):
        kept += tokens_in(history[index : index + 1])
        if kept > room * _AFTER_SUMMARY:
            break
        if history[index - 1].role == "assistant":
            cut = index
    return history[:cut], history[cut:]


def summary_length(room: float) -> int:
    """The most characters that a summary may have."""
    return max(200, min(4_000, int(room * _SUMMARY_SHARE * 4)))
