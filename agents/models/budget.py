"""`Budget`, the tracker that checks it before each call, and the wrapper that shares it."""

import asyncio
import dataclasses
import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from townsim.agents.models.base import (
    Model,
    ModelWrapper,
    Reply,
    Request,
    Usage,
    complete,
    guessed_tokens,
    name_of,
)
from townsim.agents.models.prices import Prices, Pricing, pricing_of
from townsim.errors import BudgetSpent, ModelError, ModelUnavailable, UsageError
from townsim.state.codec.encoding import added_field

_UNBOUNDED_REPLY = 4_096
"""Tokens set aside for a reply of a model that has no `max_tokens`."""
_BOTH_PRICES = "both prices with the budget (--input-price and --output-price)"


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most to spend. `cost` is in the currency of the models' prices: US dollars if listed.

    `calls` is exact. `tokens` and `cost` can be passed only by the last call, if it is longer than
    the earlier ones gave reason to expect. The two prices are per million tokens, and replace those
    of every model. A `whole_run` budget stays in a simulation's file, and covers all its resumes.
    """

    calls: int | None = None
    tokens: int | None = None
    cost: float | None = None
    input_price: float | None = None
    output_price: float | None = None
    whole_run: bool = added_field(False, repr=False)

    def __post_init__(self) -> None:
        numbers = dataclasses.asdict(self)
        if not isinstance(numbers.pop("whole_run"), bool):
            raise UsageError(f"Budget.whole_run must be True or False, not {self.whole_run!r}.")
        for name, value in numbers.items():
            kinds = (int,) if name in ("calls", "tokens") else (int, float)
            if value is not None and (type(value) not in kinds or not 0 <= value < math.inf):
                raise UsageError(f"Budget.{name} must be a number from 0 up, not {value!r}.")
        if (self.input_price is None) != (self.output_price is None):
            raise UsageError("a cost needs both prices: of a million input and output tokens.")

    def cost_of(self, usage: Usage) -> float | None:
        """What `usage` costs: by this budget's prices, else by its models'. None if unknown."""
        own = self._pricing
        return usage.cost if own is None else own(usage)

    @property
    def _pricing(self) -> Pricing | None:
        if self.input_price is None or self.output_price is None:
            return None
        return Prices(self.input_price, self.output_price)

    def _passed_by(self, usage: Usage) -> str:
        if self.calls is not None and usage.calls > self.calls:
            return f"{self.calls:,} calls"
        if self.tokens is not None and usage.tokens > self.tokens:
            return f"{self.tokens:,} tokens"
        if self.cost is not None and (self.cost_of(usage) or 0) > self.cost:
            return f"{self.cost:g} in cost"
        return ""


def has_limit(budget: Budget) -> bool:
    return (budget.calls, budget.tokens, budget.cost) != (None, None, None)


def reduced(budget: Budget, *, calls: int, tokens: int, cost: float) -> Budget:
    """The budget with these amounts taken off the limits that it has."""
    return dataclasses.replace(
        budget,
        calls=None if budget.calls is None else max(0, budget.calls - calls),
        tokens=None if budget.tokens is None else max(0, budget.tokens - tokens),
        cost=None if budget.cost is None else max(0, budget.cost - cost),
    )


def checked_budget(budget: object) -> Budget:
    if not isinstance(budget, Budget):
        raise UsageError(f"budget must be a Budget, such as Budget(calls=100), not {budget!r}.")
    return budget


class BudgetTracker:
    """The running total of what is spent under one budget.

    Calls run together only while their longest replies would all fit. A run that can be resumed
    gives `earlier`, which is what it had spent before. A `whole_run` budget counts that too, and
    holds beside any later budget until another `whole_run` one replaces it.
    """

    def __init__(self, budget: Budget, earlier: Usage | None = None) -> None:
        self.earlier = earlier
        self.earlier_known_cost = 0.0
        """What those earlier calls cost whose prices are known."""
        self.run_budget = Budget(whole_run=True)
        self.budget = budget
        self.spent = Usage()
        self._in_flight: dict[asyncio.Event, Usage] = {}
        self._reserved = Usage()
        self._guessed_prompts = 0

    @property
    def budget(self) -> Budget:
        return self._budget

    @budget.setter
    def budget(self, budget: Budget) -> None:
        if checked_budget(budget).whole_run:
            if self.earlier is None:
                raise UsageError("a whole_run budget is for a Simulation, whose file keeps it.")
            self.run_budget = budget
        self._budget = budget
        self.has_limit = has_limit(budget) or has_limit(self.run_budget)
        self._own_pricing = budget._pricing or self.run_budget._pricing

    @property
    def total(self) -> Usage:
        """What is spent, with what was spent earlier."""
        return self.spent if self.earlier is None else self.earlier + self.spent

    def pricing(self, model: Model) -> Pricing | None:
        return self._own_pricing or pricing_of(model)

    def priced(self, model: Model, reply: Reply) -> Reply:
        """The reply with its cost. A cost that its model reported yields only to budget prices."""
        if reply.usage.cost is not None and self._own_pricing is None:
            return reply
        if (pricing := self.pricing(model)) is None:
            return reply
        usage = dataclasses.replace(reply.usage, cost=pricing(reply.usage))
        return dataclasses.replace(reply, usage=usage)

    def check_prices(self, models: Iterable[Model | None]) -> None:
        """Refuse a limit on cost that could not be held, since some price is unknown."""
        known = [model for model in models if model is not None]
        for budget, spent in ((self._budget, self.spent), (self.run_budget, self.total)):
            if budget.cost is None or budget._pricing is not None:
                continue
            unknown = [name_of(each) for each in known if self.pricing(each) is None]
            if unknown:
                raise UsageError(
                    f"the price of {unknown[0]} is unknown, so its cost cannot be limited. Give it "
                    f"prices in a models file, or give {_BOTH_PRICES}."
                )
            if spent.tokens and spent.cost is None:
                raise UsageError(
                    "the cost of the earlier calls is unknown, so their total cannot be limited. "
                    f"Give {_BOTH_PRICES}."
                )

    def charge(self, request: Request, usage: Usage) -> None:
        self.spent += usage if usage.calls == 1 else dataclasses.replace(usage, calls=1)
        self._guessed_prompts += guessed_tokens(request) if usage.prompt_tokens else 0

    def _refusal(self, more: Usage) -> str:
        if limit := self.run_budget._passed_by(self.total + more):
            return (
                f"the whole run's budget of {limit} allows no further model call. To raise it, "
                "give a new limit with --whole-run (in Python, whole_run=True)."
            )
        limit = self._budget._passed_by(self.spent + more)
        return limit and f"the budget of {limit} allows no further model call."

    @asynccontextmanager
    async def admit(self, model: Model, request: Request) -> AsyncIterator[None]:
        """Wait for room for a call, or raise BudgetSpent if there will be none."""
        try:
            self.check_prices([model])
        except UsageError as error:
            raise BudgetSpent(str(error)) from None
        longest = getattr(model, "settings", {}).get("max_tokens") or _UNBOUNDED_REPLY
        longest = getattr(model, "longest_reply", None) or longest
        pricing = self.pricing(model)

        def call(prompt: int, completion: int) -> Usage:
            usage = Usage(calls=1, prompt_tokens=prompt, completion_tokens=completion)
            return usage if pricing is None else dataclasses.replace(usage, cost=pricing(usage))

        while True:
            spent, so_far = self.spent, self.total
            scale = spent.prompt_tokens / self._guessed_prompts if self._guessed_prompts else 1
            prompt = math.ceil(guessed_tokens(request) * scale)
            worst = call(prompt * 3 // 2, longest)
            if not self._in_flight:
                usual = math.ceil(so_far.completion_tokens / max(1, so_far.calls))
                if refusal := self._refusal(call(prompt, usual)):
                    raise BudgetSpent(refusal)
                self._reserved = Usage()
                break
            if not self._refusal(self._reserved + worst):
                break
            await next(iter(self._in_flight)).wait()
        ended = asyncio.Event()
        self._in_flight[ended] = worst
        self._reserved += worst
        try:
            yield
        finally:
            del self._in_flight[ended]
            self._reserved += Usage(
                calls=-1,
                prompt_tokens=-worst.prompt_tokens,
                completion_tokens=-longest,
                cost=worst.cost and -worst.cost,
            )
            ended.set()


class SharedBudgetSpent(BudgetSpent, ModelUnavailable):
    """The error of a spent shared budget.

    As a `ModelUnavailable`, it stops a run and is not recorded as the model's answer.
    """


class SharedBudgetModel(ModelWrapper):
    """A wrapper that charges a model's calls to a tracker which other models and runs share.

    It also counts its own calls. All models on one tracker must be called from one event loop.
    """

    def __init__(self, inner: Model, tracker: BudgetTracker) -> None:
        super().__init__(inner)
        self._tracker = tracker
        self.usage = Usage()
        self.waiting = 0
        self.refusals = 0
        self.last_error: ModelError | None = None

    async def complete(self, request: Request) -> Reply:
        if not self._tracker.has_limit:
            return await self._admitted(request)
        try:
            async with self._tracker.admit(self.inner, request):
                return await self._admitted(request)
        except BudgetSpent as error:
            raise SharedBudgetSpent(str(error)) from None

    async def _admitted(self, request: Request) -> Reply:
        self.waiting += 1
        try:
            reply = self._tracker.priced(self.inner, await complete(self.inner, request))
        except ModelError as error:
            self.last_error = error
            if not isinstance(error, ModelUnavailable):
                self.refusals += 1
                self._tracker.charge(request, Usage())
            raise
        finally:
            self.waiting -= 1
        self.usage += reply.usage
        self._tracker.charge(request, reply.usage)
        return reply
