"""Estimates the calls, tokens and cost of a simulation's coming ticks, with a range."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Self

from townsim.agents.compaction import PROMPT_SHARE, tokens_in
from townsim.agents.models import REPLY_TOKENS
from townsim.agents.models.base import Request, Usage, total
from townsim.agents.models.prices import Pricing
from townsim.storage.model_calls import ASIDES, CallSize

RECENT_TICKS = 24
"""How many of the latest ticks correct an estimate."""
_FEEDBACK_TOKENS = 30
_SUMMARY_TOKENS = 200
_LEFT_BY_A_SUMMARY = 0.3
_COUNTS = (
    "calls",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


@dataclass(frozen=True, kw_only=True)
class Forecast(Usage):
    """The usage to expect, and a range from `low` to `high` in which it is likely to fall."""

    low: Usage = Usage()
    high: Usage = Usage()
    measured: bool = False
    """Whether it rests on calls that were made, and not only on the first prompt."""

    @classmethod
    def of(cls, low: Usage, likely: Usage, high: Usage, *, measured: bool = False) -> Self:
        counts = {name: getattr(likely, name) for name in (*_COUNTS, "cost", "estimated")}
        return cls(**counts, low=low, high=high, measured=measured)

    @classmethod
    def around(cls, likely: Usage, factor: float) -> Self:
        """A measured forecast that may be off by this factor, either way."""
        return cls.of(scaled(likely, 1 / factor), likely, scaled(likely, factor), measured=True)

    @classmethod
    def sum(cls, parts: Sequence["Forecast"]) -> Self:
        low, high = total([each.low for each in parts]), total([each.high for each in parts])
        measured = bool(parts) and all(each.measured for each in parts)
        return cls.of(low, total(parts), high, measured=measured)

    def times(self, factor: float) -> "Forecast":
        low, likely, high = (scaled(each, factor) for each in (self.low, self, self.high))
        return Forecast.of(low, likely, high, measured=self.measured)


def scaled(usage: Usage, factor: float) -> Usage:
    counts = {name: round(getattr(usage, name) * factor) for name in _COUNTS}
    return Usage(**counts, cost=usage.cost and usage.cost * factor, estimated=True)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What one agent's calls are like. Sizes are in tokens."""

    fixed: float
    """The part of a prompt that is not history."""
    history: float = 0
    observation: float
    """What each call adds to the history, besides its reply. It is 0 if the agent forgets."""
    reply: float = 60
    kept: float = 60
    """The part of a reply that stays in the history."""
    reasoning: float = 0
    cached: float = 0
    """The share of a prompt that is read from the provider's cache."""
    cache_write: float = 0
    calls_per_tick: float = 1
    span: int = 0
    """The ticks after which the history starts afresh, or 0 if it never does."""

    @classmethod
    def of(cls, request: Request, *, forgets: bool, span: int = 0) -> Self:
        system, *history, latest = request.messages
        fixed = tokens_in([system, latest])
        if forgets:
            return cls(fixed=fixed, observation=0, kept=0)
        observation = tokens_in([latest]) + _FEEDBACK_TOKENS
        return cls(fixed=fixed, history=tokens_in(history), observation=observation, span=span)

    def usage(self, agents: int, ticks: int, context: int, pricing: Pricing | None) -> Usage:
        """Prompts grow until they fill the window. A summary then makes room, at one more call."""
        steps, growth = self.calls_per_tick * ticks, self.observation + self.kept
        room = max(growth, context * PROMPT_SHARE - self.fixed)
        history, summaries = steps * self.history, 0.0
        if self.span and (longest := growth * (self.calls_per_tick * self.span - 1)) <= room:
            history = steps * max(0, min(longest, growth * (steps - 1))) / 2
        elif growth:
            rising = min(steps, max(0, (room - self.history) / growth))
            history = rising * (self.history + growth * max(0, rising - 1) / 2)
            history += (steps - rising) * room * (1 + _LEFT_BY_A_SUMMARY) / 2
            summaries = math.ceil((steps - rising) * growth / (room * (1 - _LEFT_BY_A_SUMMARY)))
        prompt = self.fixed + history / steps if steps else 0
        step = Usage(
            calls=1,
            prompt_tokens=round(prompt),
            completion_tokens=round(self.reply),
            cached_tokens=round(prompt * self.cached),
            cache_write_tokens=round(prompt * self.cache_write),
            reasoning_tokens=round(self.reasoning),
        )
        summary = Usage(
            calls=1,
            prompt_tokens=round(room * (1 - _LEFT_BY_A_SUMMARY)),
            completion_tokens=round(_SUMMARY_TOKENS + self.reasoning),
        )
        calls = ((step, steps), (summary, summaries))
        return total([scaled(_priced(call, pricing), agents * times) for call, times in calls])


UNSEEN = Profile(fixed=1_500, observation=200)
"""The profile of an agent whose prompt cannot be had in advance."""


def _priced(call: Usage, pricing: Pricing | None) -> Usage:
    return call if pricing is None else replace(call, cost=pricing(call))


def forecast(
    profile: Profile,
    agents: Collection[str],
    ticks: int,
    context: int,
    pricing: Pricing | None,
    recent: Sequence[CallSize] = (),
    ticks_seen: int = 0,
) -> Forecast:
    """The usage of some agents that have one model. `recent` are their calls of the last ticks."""

    def usage(assumed: Profile) -> Usage:
        return assumed.usage(len(agents), ticks, context, pricing)

    steps = [call for call in recent if call.purpose not in ASIDES]
    if not recent or not ticks:
        rate = profile.calls_per_tick
        low = replace(_resized(profile, 0.9), calls_per_tick=0.4 * rate, reply=15, cached=0.7)
        high = replace(_resized(profile, 1.3), calls_per_tick=2 * rate, reply=REPLY_TOKENS)
        return Forecast.of(usage(low), usage(profile), usage(high))
    others = [
        _priced(Usage(calls=1, prompt_tokens=call.prompt, completion_tokens=call.reply), pricing)
        for call in recent
        if call.purpose in ASIDES and call.purpose != "summary"
    ]
    likely = scaled(total(others), ticks / ticks_seen)
    if steps:
        likely += usage(_measured(profile, steps, len(agents) * ticks_seen))
    # The further ahead it looks from a few ticks, the more the agents' habits can change.
    return Forecast.around(likely, 1.2 + 0.8 * ticks / (ticks + 4 * ticks_seen))


def _resized(profile: Profile, scale: float) -> Profile:
    """The profile under a tokenizer that counts `scale` times our guess."""
    sizes = {name: getattr(profile, name) * scale for name in ("fixed", "history", "observation")}
    return replace(profile, **sizes)


def _measured(profile: Profile, steps: Sequence[CallSize], turns: int) -> Profile:
    prompts: dict[str, list[int]] = {}
    for call in steps:
        prompts.setdefault(call.agent, []).append(call.prompt)
    rises = [b - a for sizes in prompts.values() for a, b in pairwise(sizes)]
    growth = profile.observation + profile.kept
    if growth and any(rise > 0 for rise in rises):
        growth = fmean(rise for rise in rises if rise > 0)
    now = fmean(sizes[-1] for sizes in prompts.values()) + growth
    if not growth:
        now = fmean(call.prompt for call in steps)
    fixed = now * profile.fixed / (profile.fixed + profile.history)
    if profile.span:
        fixed = fmean(min(sizes) for sizes in prompts.values())
    sent = max(1, sum(call.prompt for call in steps))
    return Profile(
        fixed=fixed,
        history=now - fixed,
        observation=growth,
        kept=0,
        reply=fmean(call.reply for call in steps),
        reasoning=fmean(call.reasoning for call in steps),
        cached=sum(call.cached for call in steps) / sent,
        cache_write=sum(call.cache_write for call in steps) / sent,
        calls_per_tick=len(steps) / turns,
        span=profile.span,
    )
