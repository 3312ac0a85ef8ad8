"""The budget flags, and what a run is expected to cost."""

import sys
from dataclasses import dataclass
from typing import Self

from townsim.agents.budget import Budget
from townsim.agents.model import Usage
from townsim.cli import process
from townsim.cli.text import count, money
from townsim.errors import UsageError

MANY_CALLS, MANY_TOKENS = 500, 1_000_000
_FLAGS = {
    "calls": "--max-calls",
    "tokens": "--max-tokens",
    "cost": "--max-cost",
    "input_price": "--input-price",
    "output_price": "--output-price",
}


@dataclass(frozen=True)
class Spending:
    budget: Budget
    agreed: bool

    @classmethod
    def of(
        cls,
        calls: int | None,
        tokens: int | None,
        cost: float | None,
        input_price: float | None,
        output_price: float | None,
        *,
        agreed: bool,
    ) -> Self:
        prices = (input_price, output_price)
        if None in prices and (cost is not None or prices != (None, None)):
            raise UsageError(
                "a cost needs both --input-price and --output-price, each for a million tokens."
            )
        budget = Budget(
            calls=calls,
            tokens=tokens,
            cost=cost,
            input_price=input_price,
            output_price=output_price,
        )
        return cls(budget, agreed)

    def flags(self) -> list[str]:
        values = {flag: getattr(self.budget, name) for name, flag in _FLAGS.items()}
        return [f"{flag} {v}".removesuffix(".0") for flag, v in values.items() if v is not None]

    def forecast(self, expected: Usage) -> str:
        cost = self.budget.cost_of(expected)
        tokens = round(expected.tokens, 2 - len(str(expected.tokens)))
        price = "" if cost is None else f", costing {money(cost)}"
        return f"Expect about {count(expected.calls, 'model call')} and {tokens:,} tokens{price}."

    def must_ask(self, expected: Usage) -> bool:
        budget = self.budget
        unlimited = (budget.calls, budget.tokens, budget.cost) == (None, None, None)
        large = expected.calls > MANY_CALLS or expected.tokens > MANY_TOKENS
        return large and unlimited and not self.agreed and process.can_ask()


def agrees(forecast: str) -> bool:
    question = f"{forecast}\nThere is no budget, such as --max-calls N. Go on? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
