"""Prices a model call, by the model's own prices or by the table that genai-prices ships.

Only the installed table is read. Its updater, which goes online, is never started.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated

import msgspec

from townsim.agents.models.base import Model, ModelWrapper, Usage, name_of
from townsim.errors import UsageError

Pricing = Callable[[Usage], float]
"""The cost of one call. Some providers charge more for each token of a long prompt."""

_Price = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_TABLE_IDS = {"bedrock": "aws", "gemini": "google"}


class Prices(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a million tokens of each kind cost. A kind with no price counts as input or output."""

    input: _Price
    output: _Price
    cached_input: _Price | None = None
    cache_write: _Price | None = None
    reasoning: _Price | None = None

    def __call__(self, usage: Usage) -> float:
        usage = _consistent(usage)
        paid = usage.prompt_tokens * self.input + usage.completion_tokens * self.output
        for tokens, price, usual in (
            (usage.cached_tokens, self.cached_input, self.input),
            (usage.cache_write_tokens, self.cache_write, self.input),
            (usage.reasoning_tokens, self.reasoning, self.output),
        ):
            paid += 0 if price is None else tokens * (price - usual)
        return paid / 1e6


def pricing_of(model: Model) -> Pricing | None:
    """How a model's calls are priced, or None if that is unknown.

    The table is searched by the server's address, since a name alone does not say who is paid.
    """
    while isinstance(model, ModelWrapper):
        model = model.inner
    if (given := getattr(model, "prices", None)) is not None:
        return read_prices(given)
    url = getattr(model, "base_url", None)
    is_hosted = isinstance(url, str) and url.startswith("https://")  # the table is slow to load
    return _listed(name_of(model), None, url) if is_hosted else None


def read_prices(given: object) -> Pricing:
    """From a table of prices, or from the `provider/model` whose listed prices apply."""
    if isinstance(given, str):
        provider, _, name = given.partition("/")
        if not name or (listed := _listed(name, _TABLE_IDS.get(provider, provider), None)) is None:
            raise UsageError(
                f"the price table has no {given!r:.60}. Write PROVIDER/MODEL, with the names "
                "that genai-prices lists, or a table with `input` and `output`."
            )
        return listed
    try:
        return msgspec.convert(dict(given) if isinstance(given, Mapping) else given, Prices)
    except msgspec.ValidationError as error:
        kinds = ", ".join(Prices.__struct_fields__)
        raise UsageError(f"prices are numbers for {kinds}, per million tokens: {error}.") from None


@lru_cache(maxsize=256)
def _listed(name: str, provider: str | None, url: str | None) -> Pricing | None:
    import genai_prices

    def calculate(usage: Usage) -> genai_prices.types.PriceCalculation:
        usage = _consistent(usage)
        counts = genai_prices.Usage(
            input_tokens=usage.prompt_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.completion_tokens,
            output_reasoning_tokens=usage.reasoning_tokens,
        )
        if url is None:
            return genai_prices.calc_price(counts, name, provider_id=provider)
        return genai_prices.calc_price(counts, name, provider_api_url=url)

    try:
        trial = calculate(Usage(prompt_tokens=1_000, completion_tokens=1_000))
    except LookupError:
        return None
    # The table gives 0 for a model that it lists with no price for tokens.
    if not trial.total_price and not name.endswith(":free"):
        return None
    return lambda usage: float(calculate(usage).total_price)


def _consistent(usage: Usage) -> Usage:
    """The counts, with no part larger than its whole, as a faulty server may report them."""
    prompt, completion = max(0, usage.prompt_tokens), max(0, usage.completion_tokens)
    cached = max(0, min(usage.cached_tokens, prompt))
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_tokens=cached,
        cache_write_tokens=max(0, min(usage.cache_write_tokens, prompt - cached)),
        reasoning_tokens=max(0, min(usage.reasoning_tokens, completion)),
    )
