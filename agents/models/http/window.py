"""Learns a model's context window: from its server, or from how its prompts are counted."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from townsim.agents.models.base import Message, Request, guessed_tokens

Get = Callable[[str], Awaitable[Any]]
"""Gives the JSON at a URL, or None."""

_SMALLEST_WINDOW = 1_500
"""Tokens. A guessed window below this is taken for a miscount."""
_SECONDS_TO_ASK = 10
_MOST_CHARACTERS_PER_TOKEN = 7  # real text has 2 to 5
_USUAL_CHARACTERS_PER_TOKEN = 4.5
_SMALLEST_CUT_PROMPT = 2_000
_SMALLEST_GROWTH = 200
_LISTED_AS = ("max_model_len", "context_length", "context_window", "max_context_length")


@dataclass(frozen=True)
class Window:
    """A context window. Its size is 0 tokens if it is not known."""

    tokens: int = 0
    source: str = ""
    cuts: bool = False
    """Whether the server cuts a longer prompt short, where others refuse it."""


async def ask_server(get: Get, base_url: str, name: str) -> Window:
    """The window that vLLM, llama.cpp, Ollama or a gateway reports for a model that has run."""
    try:
        async with asyncio.timeout(_SECONDS_TO_ASK):
            return await _reported(get, base_url, name)
    except TimeoutError:
        return Window()


async def _reported(get: Get, base_url: str, name: str) -> Window:
    root = base_url.removesuffix("/v1")
    listed = _items(await get(f"{base_url}/models"), "data")
    entry = next((each for each in listed if each.get("id") == name), {})
    if tokens := next(filter(None, (_count(entry, key) for key in _LISTED_AS)), 0):
        return Window(tokens, "the server's list of models")
    # The other two list only the length that the model was trained on, not the one in use.
    if any(each.get("owned_by") == "llamacpp" for each in listed):
        properties = await get(f"{root}/props?model={quote(name)}")
        return Window(_count(properties, "default_generation_settings", "n_ctx"), "llama.cpp")
    for loaded in _items(await get(f"{root}/api/ps"), "models") if listed else ():
        if str(loaded.get("name")).lower() in (name.lower(), f"{name.lower()}:latest"):
            return Window(_count(loaded, "context_length"), "Ollama", cuts=True)
    return Window()


def _items(answer: Any, key: str) -> list[dict[str, Any]]:
    items = answer.get(key) if isinstance(answer, dict) else None
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def _count(answer: Any, *path: str) -> int:
    for key in path:
        answer = answer.get(key) if isinstance(answer, dict) else None
    return answer if type(answer) is int and answer > 0 else 0


def _characters(messages: tuple[Message, ...]) -> int:
    """Without runs of spaces, which take few tokens."""
    return sum(len(word) + 1 for message in messages for word in message.content.split())


def _longer_than(request: Request, characters: float) -> bool:
    quick = 4 * guessed_tokens(request)  # which is at least the bytes, with one for each message
    return quick > characters and _characters(request.messages) > characters


def overfills(request: Request, counted: int, window: Window) -> bool:
    """Whether a server that cuts prompts to a known window has cut this one."""
    full = counted >= window.tokens - 1
    return full or _longer_than(request, window.tokens * _USUAL_CHARACTERS_PER_TOKEN)


def undercounted(request: Request, counted: int) -> bool:
    """Whether the server counted fewer tokens than any text of this length has."""
    return _longer_than(request, max(_SMALLEST_CUT_PROMPT, counted * _MOST_CHARACTERS_PER_TOKEN))


class _Counted(NamedTuple):
    """An agent's latest request, and the tokens that the server counted in it."""

    messages: tuple[Message, ...]
    tokens: int


class PromptCounts:
    """Notices that a conversation has grown while the server's count of it has not."""

    def __init__(self) -> None:
        self._latest: dict[str, _Counted] = {}

    def stalled_at(self, request: Request, counted: int) -> int:
        """The most tokens that the server seems to take, or 0 if it took this whole request."""
        if counted < _SMALLEST_WINDOW or not request.agent:
            return 0
        messages, before = request.messages, self._latest.get(request.agent)
        self._latest[request.agent] = _Counted(messages, counted)
        if before is None or counted > before.tokens or counted > guessed_tokens(request):
            return 0
        known = len(before.messages)
        extends = messages[:known] == before.messages
        # Providers stop counting the reasoning of earlier turns, so a count may rightly fall.
        # So it may when old images are left out.
        if not extends or any(message.provider_data or message.images for message in messages):
            return 0
        return before.tokens if _characters(messages[known:]) >= _SMALLEST_GROWTH else 0
