"""One attempt through pydantic-ai's direct model requests: its client, messages and errors."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import httpx2
from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from townsim.agents.models.base import Message, Reasoning, Reply, ToolCall, Usage
from townsim.agents.models.http import workarounds
from townsim.agents.models.http.connections import (
    client_for,
    headers_in,
    proxy_for,
    without_openai_headers,
)
from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.http.failures import AttemptError, FailureKind, transport_failure
from townsim.agents.models.served import CONNECT_SECONDS, Attempt
from townsim.errors import ModelUnavailable

_PARTS: TypeAdapter[list[ai.ModelResponsePart]] = TypeAdapter(list[ai.ModelResponsePart])
_PREFIXES = ("anthropic_", "google_", "bedrock_", "openai_")
_KINDS = {
    exceptions.ModelContextWindowExceededError: FailureKind.OVERFLOW,
    exceptions.ModelQuotaExceededError: FailureKind.QUOTA,
    exceptions.ModelNotFoundError: FailureKind.NOT_FOUND,
    exceptions.ModelAuthenticationError: FailureKind.KEY,
    exceptions.ModelRateLimitError: FailureKind.TRANSIENT,
}


class Connection:
    """A provider's SDK, set up for one model.

    Each SDK is given its key and its address, so none looks for credentials by itself.
    """

    def __init__(
        self,
        provider: str,
        name: str,
        address: Address,
        key: str,
        headers: Mapping[str, str],
        *,
        timeout: float,
        concurrency: int,
        region: str | None,
        withholds: bool,
    ) -> None:
        self._provider, self._name, self._address, self._key = provider, name, address, key
        self._headers, self._timeout = dict(headers), timeout
        self._withholds = withholds
        self._chat: Model | None = None
        match provider:
            case "anthropic":
                self._model = self._anthropic()
            case "gemini":
                self._model = self._gemini()
            case "bedrock":
                self._model = self._bedrock(region, concurrency)
            case _:
                self._model, self._chat = self._azure()

    @property
    def window(self) -> int:
        return self._model.context_window or 0

    def _sdk_options(self) -> dict[str, Any]:
        """The options that Anthropic's and OpenAI's clients share."""
        return {
            "api_key": self._key or "none",
            "default_query": self._address.query,
            "max_retries": 0,
            "timeout": httpx2.Timeout(self._timeout, connect=CONNECT_SECONDS, pool=None),
            "http_client": client_for(self._address.url),
        }

    def _anthropic(self) -> Model:
        from anthropic import AsyncAnthropic, omit
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        url = self._address.url.removesuffix("/messages").removesuffix("/v1")
        unsent = headers_in("ANTHROPIC_CUSTOM_HEADERS") if self._withholds else []
        omitted: dict[str, Any] = dict.fromkeys(unsent, omit)
        client = AsyncAnthropic(base_url=url, default_headers=omitted, **self._sdk_options())
        return AnthropicModel(self._name, provider=AnthropicProvider(anthropic_client=client))

    def _gemini(self) -> Model:
        from google.genai import Client
        from google.genai.types import HttpOptions
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        options = HttpOptions(
            base_url=self._address.url.removesuffix("/v1beta"),
            api_version="v1beta",
            timeout=max(1, int(self._timeout * 1000)),
            httpx_async_client=client_for(self._address.url),
        )
        client = Client(vertexai=False, api_key=self._key or "none", http_options=options)
        return GoogleModel(self._name, provider=GoogleProvider(client=client))

    def _azure(self) -> tuple[Model, Model]:
        """The model through the Responses API, and through chat, which is all that some have."""
        from openai import AsyncOpenAI
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.azure import AzureProvider

        # The portal shows addresses of several forms. Each leads to the unversioned v1 API.
        scheme, _, rest = self._address.url.partition("://")
        host, slash, path = rest.partition("/")
        root = f"{scheme}://{host}{(slash + path).partition('/openai')[0].removesuffix('/v1')}"
        query = {k: v for k, v in self._address.query.items() if k != "api-version"}
        options: dict[str, Any] = self._sdk_options() | {"default_query": query}
        options["default_headers"] = without_openai_headers(self._key)
        client = AsyncOpenAI(base_url=f"{root}/openai/v1", **options)
        provider = AzureProvider(openai_client=cast(Any, client))
        return (
            OpenAIResponsesModel(self._name, provider=provider, settings={"openai_store": False}),  # type: ignore[arg-type]
            OpenAIChatModel(self._name, provider=provider),
        )

    def _bedrock(self, region: str | None, concurrency: int) -> Model:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        url, signs = self._address.url, not (self._key or self._withholds)
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        proxy = proxy_for(url)
        config = Config(
            signature_version="v4" if signs else UNSIGNED,
            connect_timeout=CONNECT_SECONDS,
            read_timeout=self._timeout,
            retries={"total_max_attempts": 1},
            max_pool_connections=concurrency,
            proxies={"http": proxy, "https": proxy} if proxy else {},
            defaults_mode="standard",  # "auto" asks the instance metadata service for its region
        )
        try:
            session = Session()
            region = region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            # The last place in which botocore looks for credentials is the instance metadata
            # service. Only a user who runs on EC2 and says so wants that address asked.
            if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
                session.get_component("credential_provider").remove("iam-role")
            if signs and session.get_credentials() is None:
                raise ModelUnavailable(
                    f"there are no AWS credentials for {self._name}: set AWS_BEARER_TOKEN_BEDROCK, "
                    "AWS_PROFILE or AWS_ACCESS_KEY_ID. For the role of an EC2 instance, set "
                    "AWS_EC2_METADATA_DISABLED=false"
                )
            client = session.create_client(
                "bedrock-runtime", region or "us-east-1", endpoint_url=url, config=config
            )
        except BotoCoreError as error:
            raise ModelUnavailable(f"cannot use the AWS settings: {error}") from None
        return BedrockConverseModel(self._name, provider=BedrockProvider(bedrock_client=client))

    async def send(self, attempt: Attempt) -> Reply:
        """The reply, with zero for each count that was not reported, or raise `AttemptError`."""
        request, rejected = attempt.request, attempt.rejected
        model = self._chat if self._chat and "responses" in rejected else self._model
        if not model.profile.get("supports_json_schema_output"):
            rejected = {*rejected, "json_schema"}
        mode = workarounds.schema_mode(request, {*rejected, "json_object"})
        parameters = ModelRequestParameters(
            function_tools=[
                ToolDefinition(
                    name=tool["name"],
                    description=tool.get("description"),
                    parameters_json_schema=tool["parameters"],
                    strict=False,
                )
                for tool in request.tools
            ]
        )
        if mode and request.schema is not None:
            output = OutputObjectDefinition(request.schema, "reply", strict=mode == "strict")
            parameters = replace(parameters, output_mode="native", output_object=output)
        messages = self._messages(workarounds.messages_of(request, rejected), model)
        options: dict[str, Any] = {
            "model_settings": self._settings(attempt),
            "model_request_parameters": parameters,
            "instrument": False,
        }
        try:
            if request.on_text is None or "stream" in rejected:
                return self._reply(await model_request(model, messages, **options))
            async with model_request_stream(model, messages, **options) as stream:
                async for event in stream:
                    if text := _new_text(event):
                        attempt.on_text(text)
            if (response := stream.get()).finish_reason is None:
                raise AttemptError(FailureKind.TRANSIENT, "the stream ended before the reply did")
            return self._reply(response)
        except Exception as error:
            raise _failure(error) from None

    def _settings(self, attempt: Attempt) -> ModelSettings:
        given = {k: v for k, v in attempt.settings.items() if k not in attempt.rejected}
        # Only a conversation is asked again, so only its prompt is worth the price of caching.
        is_conversation = attempt.request.messages[0].role == "system"
        settings: dict[str, Any] = {"cache": is_conversation}
        if self._headers:
            settings["extra_headers"] = self._headers
        if stop := given.pop("stop", None):
            settings["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if effort := given.pop("reasoning_effort", None):
            settings["thinking"] = effort != "none" and effort
        body: dict[str, Any] = {}
        for name, value in given.items():
            is_setting = name in ModelSettings.__annotations__ or name.startswith(_PREFIXES)
            (settings if is_setting else body)[name] = value
        if body:
            bedrock = self._provider == "bedrock"
            settings["bedrock_additional_model_requests_fields" if bedrock else "extra_body"] = body
        return cast(ModelSettings, settings)

    def _messages(self, messages: list[Message], model: Model) -> list[ai.ModelMessage]:
        sent: list[ai.ModelMessage] = []
        asked: list[ai.ModelRequestPart] = []
        calls: list[ai.ToolCallPart] = []
        for index, message in enumerate(messages):
            if message.role == "system":
                asked.append(ai.SystemPromptPart(message.content))
            elif message.role == "user":
                text = message.content or "(nothing)"
                images = [ai.BinaryContent(x.data, media_type=x.media_type) for x in message.images]
                asked.append(ai.UserPromptPart([text, *images] if images else text))
            elif message.role == "tool":
                ids = [call.tool_call_id for call in calls]
                results = workarounds.tool_results(ids, message.content)
                for call, (its_id, text) in zip(calls, results, strict=True):
                    asked.append(ai.ToolReturnPart(call.tool_name, text, its_id))
            else:
                said = self._response(index, message, model)
                sent += [ai.ModelRequest(asked), said] if asked else [said]
                asked, calls = [], said.tool_calls
        return [*sent, ai.ModelRequest(asked)] if asked else sent

    def _response(self, index: int, message: Message, model: Model) -> ai.ModelResponse:
        """An earlier reply: its own parts if it has them, with the text that was kept of it."""
        data = workarounds.from_provider_data(message, self._provider, self._name)
        if data is None:
            parts: list[ai.ModelResponsePart] = [
                ai.ToolCallPart(call.name, call.arguments or "{}", workarounds.call_id(index, n))
                for n, call in enumerate(message.tool_calls)
            ]
            text = [ai.TextPart(message.content)] if message.content else []
            return ai.ModelResponse([*text, *parts])
        parts, unsent = [], message.content
        for part in _PARTS.validate_json(json.dumps(data)):
            if isinstance(part, ai.TextPart):
                part, unsent = replace(part, content=unsent), ""
                if not (part.content or part.provider_details):
                    continue
            parts.append(part)
        parts += [ai.TextPart(unsent)] if unsent else []
        return ai.ModelResponse(parts, model_name=self._name, provider_name=model.system)

    def _reply(self, response: ai.ModelResponse) -> Reply:
        used, reason = response.usage, response.finish_reason or "stop"
        if not response.parts and reason == "content_filter":
            details = response.provider_details or ""
            raise AttemptError(FailureKind.FILTERED, f"a content filter stopped it {details}")
        if not response.parts and reason == "error":
            raise AttemptError(FailureKind.TRANSIENT, f"it failed: {response.provider_details}")
        signed = any(
            isinstance(part, ai.ThinkingPart) or part.provider_details for part in response.parts
        )
        # The conversation keeps the text itself.
        parts = [
            replace(p, content="") if isinstance(p, ai.TextPart) else p for p in response.parts
        ]
        data = _PARTS.dump_python(parts, mode="json", exclude_none=True) if signed else None
        return Reply(
            response.text or "",
            reasoning=response.thinking or "",
            finish_reason="tool_calls" if reason == "tool_call" else reason,
            tool_calls=tuple(
                ToolCall(call.tool_name, call.args_as_json_str()) for call in response.tool_calls
            ),
            usage=Usage(
                calls=1,
                prompt_tokens=used.input_tokens,
                completion_tokens=used.output_tokens,
                cached_tokens=used.cache_read_tokens,
                cache_write_tokens=used.cache_write_tokens,
                reasoning_tokens=used.output_reasoning_tokens,
            ),
            provider_data=(
                workarounds.to_provider_data(self._provider, self._name, data) if data else ""
            ),
        )


def _new_text(event: object) -> str:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return text
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return text
        case ai.PartStartEvent(part=ai.ThinkingPart(content=thought)):
            return Reasoning(thought)
        case ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=more)):
            return Reasoning(more or "")
    return ""


def _failure(error: Exception) -> AttemptError:
    if isinstance(error, exceptions.ModelHTTPError):
        failure = AttemptError.of(error.status_code, error.body, error.headers or {})
        failure.retry_after = failure.retry_after or error.retry_after
    elif below := transport_failure(error):
        return below
    elif isinstance(error, exceptions.ModelTimeoutError):
        return AttemptError(FailureKind.TRANSIENT, "no answer within the timeout")
    elif isinstance(error, exceptions.ModelConnectionError):
        dropped = "connect to" not in error.message
        kind = FailureKind.TRANSIENT if dropped else FailureKind.UNREACHABLE
        return AttemptError(kind, error.message)
    elif isinstance(error, exceptions.ModelRequestRejectedError | exceptions.UserError):
        failure = AttemptError(FailureKind.REQUEST, str(error))
    elif isinstance(error, exceptions.ModelAPIError) and not isinstance(
        error, exceptions.ModelInvalidResponseError
    ):
        failure = AttemptError(FailureKind.TRANSIENT, error.message)
    else:
        return AttemptError(FailureKind.UNREADABLE, f"{type(error).__name__}: {error}")
    if failure.kind in (FailureKind.REQUEST, FailureKind.TRANSIENT):
        kinds = (kind for category, kind in _KINDS.items() if isinstance(error, category))
        failure.kind = next(kinds, failure.kind)
    return failure
