"""A model on any server that speaks OpenAI's chat completions or its Responses API."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from townsim.agents.models.base import Reply
from townsim.agents.models.http import openai_chat, openai_responses, workarounds
from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.agents.models.http.window import Window, ask_server
from townsim.agents.models.served import (
    CONNECT_SECONDS,
    Attempt,
    ServedModel,
    checked_key,
    checked_settings,
)
from townsim.errors import UsageError
from townsim.util import check_choice

if TYPE_CHECKING:
    from townsim.agents.models.http.transport import Transport

_OPENAI = "https://api.openai.com/v1"
_WANTS_RESPONSES = re.compile(r"/responses|responses.(api|endpoint)|not a chat model", re.I)


class OpenAIModel(ServedModel):
    """A model served by OpenAI, Ollama, llama.cpp, vLLM or any compatible server.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY. Without an `api`, chat
    completions are used until the server asks for the Responses API. `timeout` is how many seconds
    the server may stay silent, and `deadline` how many it may take over one call. `concurrency`
    limits the calls in flight to the server, those of other models included. With `workers`, that
    many Ray actors send the requests and read the replies. `extra_body` adds fields to every
    request.
    """

    key_variable = "OPENAI_API_KEY"
    _advice_if_not_found = "check the model's name, and the base URL, which usually ends in /v1"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api: Literal["chat", "responses"] | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        reasoning_effort: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 300.0,
        deadline: float | None = None,
        retries: int = 6,
        concurrency: int = 64,
        workers: int = 0,
        extra_body: Mapping[str, Any] | None = None,
    ):
        settings = checked_settings(
            extra_body,
            temperature=temperature,
            max_tokens=max_tokens,
            seed=seed,
            stop=stop,
            reasoning_effort=reasoning_effort,
        )
        if (chosen := settings.get("api") if api is None else api) is not None:
            check_choice("an api", chosen, ("chat", "responses"))
            settings["api"] = chosen
        key = checked_key(os.environ.get(self.key_variable, "") if api_key is None else api_key)
        self._withholds = api_key == ""
        super().__init__(
            name,
            _address(name, base_url, key),
            key,
            settings,
            headers=headers,
            timeout=timeout,
            deadline=deadline,
            retries=retries,
            concurrency=concurrency,
            workers=workers,
        )

    def __repr__(self) -> str:
        return f"OpenAIModel({self.name!r}, base_url={self.base_url!r})"

    def _connect(self) -> "Transport":
        import openai

        from townsim.agents.models.http.connections import client_for, without_openai_headers
        from townsim.agents.models.http.transport import Transport

        omitted = without_openai_headers("") if self._withholds else {}
        sdk = openai.AsyncOpenAI(
            base_url=self.base_url,
            api_key=self._key or "none",  # the package insists on one
            default_headers=omitted | self._headers,
            default_query=self._address.query,
            max_retries=0,
            timeout=openai.Timeout(self._timeout, connect=CONNECT_SECONDS, pool=None),
            http_client=client_for(self.base_url),
        )
        return Transport(sdk, self.base_url, self._address.query)

    def _uses_responses(self, attempt: Attempt) -> bool:
        switched = "chat" in attempt.rejected and "responses" not in attempt.rejected
        return switched or self.settings.get("api") == "responses"

    async def _send(self, client: "Transport", attempt: Attempt) -> Reply:
        request, base = attempt.request, {"model": self.name, **attempt.settings}
        base.pop("api", None)
        reader: openai_chat.Reader
        if self._uses_responses(attempt):
            path = openai_responses.PATH
            body = openai_responses.build(request, base, attempt.rejected)
            reader = openai_responses.ResponseReader(body, attempt.on_text)
        else:
            path, body = openai_chat.PATH, openai_chat.build(request, base, attempt.rejected)
            reader = openai_chat.ChatReader(self.name, request, attempt.on_text)
        return await openai_chat.send(client, path, body, reader)

    def _rejected_part(self, failure: AttemptError, attempt: Attempt) -> str | None:
        rejected, may_switch = attempt.rejected, "api" not in self.settings
        refused = failure.kind is FailureKind.REQUEST
        not_found = failure.kind is FailureKind.NOT_FOUND
        if self._uses_responses(attempt):
            if not_found and may_switch:
                return "responses"
            has_data = any(message.provider_data for message in attempt.request.messages)
            if refused and failure.names("include") and not has_data:
                return "encrypted_content"
        else:
            wanted = (refused or not_found) and _WANTS_RESPONSES.search(failure.message)
            if wanted and may_switch and "chat" not in rejected:
                return "chat"
            clash = failure.names("reasoning_effort") and "tool" in failure.message.lower()
            if refused and clash and attempt.request.tools:
                return "reasoning_with_tools"
        return workarounds.rejected_part(failure, attempt.request, attempt.settings, rejected)

    async def _ask_window(self, client: "Transport") -> Window:
        import openai

        async def get(url: str) -> Any:
            try:
                return await client.sdk.get(url, cast_to=object)
            except (openai.OpenAIError, AttemptError, ValueError, RecursionError):
                return None

        if self.base_url == _OPENAI:  # which reports no windows
            return Window()
        return await ask_server(get, self.base_url, self.name)


def _address(name: str, base_url: str | None, key: str) -> Address:
    if base_url is not None:
        return Address.parse(base_url, "the base URL")
    if url := os.environ.get("OPENAI_BASE_URL", "").strip():
        return Address.parse(url, "OPENAI_BASE_URL")
    if not key:
        raise UsageError(
            f"the model {name} has no server: set OPENAI_API_KEY for OpenAI, or give a base URL "
            "(--base-url, base_url= or OPENAI_BASE_URL) for another server"
        )
    return Address.parse(_OPENAI, "the base URL")
