"""`Spending`: one command's budget, shared by its run, its forks and its interviews."""

from dataclasses import replace
from typing import Any

from townsim.agents.models.base import Usage, total
from townsim.agents.models.budget import Budget, has_limit, reduced


class Spending:
    """What each user of a budget has spent. They run in threads, and each has a tracker of its own.

    Before a call, a user takes what the others have left as its budget. Tokens and cost can thus be
    passed by the calls that another has in flight.
    """

    def __init__(self, limit: Budget) -> None:
        self.limit = limit
        self._spent: dict[object, Usage] = {}
        self._in_flight: dict[object, int] = {}

    def note(self, user: object, spent: Usage, in_flight: int = 0) -> None:
        self._spent[user], self._in_flight[user] = spent, in_flight

    def is_shared(self, user: object) -> bool:
        return any(usage.calls for who, usage in self._spent.copy().items() if who is not user)

    def left_for(self, user: object) -> Budget:
        limit = self.limit
        spent = total([usage for who, usage in self._spent.copy().items() if who is not user])
        flying = sum(calls for who, calls in self._in_flight.copy().items() if who is not user)
        cost = limit.cost_of(spent) or 0
        left = reduced(limit, calls=spent.calls + flying, tokens=spent.tokens, cost=cost)
        return replace(left, whole_run=False)

    def status(self, kept: Budget, whole_run: Usage) -> dict[str, Any]:
        """Each measure with its limit: the command's, or else the one that a run's file keeps."""
        limit, spent = self.limit, total(list(self._spent.copy().values()))
        if has_limit(kept) and (limit.whole_run or not has_limit(limit)):
            limit, spent = kept, whole_run
        return {
            "calls": [spent.calls, limit.calls],
            "tokens": [spent.tokens, limit.tokens],
            "cost": [limit.cost_of(spent) if spent.tokens else 0.0, limit.cost],
        }
