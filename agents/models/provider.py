"""`ProviderModel`: a model of Anthropic, Gemini, Bedrock or Azure, through the provider's own API.

pydantic-ai speaks the APIs. It is slow to import, so `provider_api` is imported at the first call.
"""

import os
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from townsim.agents.models.base import Reply
from townsim.agents.models.http import workarounds
from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.agents.models.http.window import Window
from townsim.agents.models.served import Attempt, ServedModel, checked_key, checked_settings
from townsim.errors import UsageError
from townsim.util import check_choice

if TYPE_CHECKING:
    from townsim.agents.models.http.provider_api import Connection


class Provider(NamedTuple):
    """Where a provider's key and server are found when none is given."""

    key_variables: tuple[str, ...]
    url_variable: str
    url: str
    """Its own server, or an empty string if that depends on the account."""
    sdk: str


PROVIDERS = {
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com", "anthropic"
    ),
    "gemini": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
        "google.genai",
    ),
    "bedrock": Provider(
        ("AWS_BEARER_TOKEN_BEDROCK",), "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "", "boto3"
    ),
    "azure": Provider(("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT", "", "openai"),
}
_BEDROCK = re.compile(
    r"https://bedrock-runtime(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.amazonaws\.com"
)


class ProviderModel(ServedModel):
    """A model of Anthropic, Gemini, Bedrock or Azure, with its prompt caching and its reasoning.

    It needs the `providers` extra. `base_url` and `api_key` default to the provider's
    usual environment variables. Bedrock without a key uses the AWS credentials that are set up.
    `extra_body` takes pydantic-ai's model settings, such as `top_p` or `cache`, and passes any
    other field to the provider. The other options are as in `OpenAIModel`.
    """

    def __init__(
        self,
        name: str,
        *,
        provider: Literal["anthropic", "gemini", "bedrock", "azure"],
        base_url: str | None = None,
        api_key: str | None = None,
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
        check_choice("a provider", provider, tuple(PROVIDERS))
        known = PROVIDERS[provider]
        if not (_is_installed("pydantic_ai") and _is_installed(known.sdk)):
            raise UsageError(f"{provider} needs the extra: pip install 'townsim[providers]'")
        settings = checked_settings(
            extra_body,
            temperature=temperature,
            max_tokens=max_tokens,
            seed=seed,
            stop=stop,
            reasoning_effort=reasoning_effort,
        )
        self.provider, self.key_variable = provider, known.key_variables[0]
        found = next(filter(None, map(os.environ.get, known.key_variables)), "")
        key = checked_key(found if api_key is None else api_key)
        address = _address(name, provider, base_url)
        if not key and address.url == known.url:
            raise UsageError(f"the model {name} has no key: set {self.key_variable}")
        # `api_key=""` withholds every credential from a server that is not the provider's own.
        self._withholds = api_key == "" and not _BEDROCK.fullmatch(address.url)
        super().__init__(
            name,
            address,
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
        return (
            f"ProviderModel({self.name!r}, provider={self.provider!r}, base_url={self.base_url!r})"
        )

    def _connect(self) -> "Connection":
        from townsim.agents.models.http.provider_api import Connection

        own = _BEDROCK.fullmatch(self.base_url)
        return Connection(
            self.provider,
            self.name,
            self._address,
            self._key,
            self._headers,
            timeout=self._timeout,
            concurrency=self._concurrency,
            region=own[1] if own else None,
            withholds=self._withholds,
        )

    async def _send(self, client: "Connection", attempt: Attempt) -> Reply:
        return await client.send(attempt)

    def _rejected_part(self, failure: AttemptError, attempt: Attempt) -> str | None:
        unsupported = failure.kind is FailureKind.NOT_FOUND or (
            failure.kind is FailureKind.REQUEST
            and re.search(r"operation is unsupported|responses api", failure.message, re.I)
        )
        if self.provider == "azure" and unsupported and "responses" not in attempt.rejected:
            return "responses"
        sent = attempt.settings.keys() - {"max_tokens"}  # the library knows its name
        return workarounds.rejected_part(failure, attempt.request, sent, attempt.rejected)

    async def _ask_window(self, client: "Connection") -> Window:
        return Window(client.window, "pydantic-ai's table of models")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package
        return False


def _address(name: str, provider: str, base_url: str | None) -> Address:
    known = PROVIDERS[provider]
    if base_url is not None:
        return Address.parse(base_url, "the base URL")
    if url := os.environ.get(known.url_variable, "").strip() or known.url:
        return Address.parse(url, known.url_variable)
    if provider == "bedrock" and (region := _aws_region()):
        return Address.parse(f"https://bedrock-runtime.{region}.amazonaws.com", "AWS_REGION")
    variable = "AWS_REGION" if provider == "bedrock" else known.url_variable
    raise UsageError(f"the model {name} has no server: set {variable}, or give a base URL")


def _aws_region() -> str | None:
    """The region that the environment or the AWS profile names."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return os.environ.get("AWS_REGION") or Session().get_config_variable("region") or None
    except BotoCoreError as error:
        raise UsageError(f"cannot read the AWS settings: {error}") from None
