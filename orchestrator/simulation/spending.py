"""What a run had spent before it was opened, and the budget that its file keeps for all resumes."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import msgspec

from townsim.agents.models.base import Model, Usage, name_of, total
from townsim.agents.models.budget import Budget, BudgetTracker, reduced
from townsim.agents.models.recording import usage_of
from townsim.errors import UsageError
from townsim.storage import database
from townsim.storage.file import RunFile
from townsim.storage.model_calls import paid_replies


def run_tracker(file: RunFile, models: Iterable[Model | None]) -> BudgetTracker:
    """A tracker that starts from what the file's run has paid for, under the budget that it keeps.

    A reply that was stored with no cost is priced as the model of that name is now.
    """
    settings = file.settings()
    if not file.is_published:  # a new run or a fork, which has paid for nothing yet
        if settings.get("budget"):  # it was the parent's
            file.set(budget=None)
        return BudgetTracker(Budget(), earlier=Usage())
    tracker = BudgetTracker(kept_budget(settings, file.path), earlier=Usage())
    by_name = {name_of(model): model for model in models if model is not None}
    usages = []
    with database.reading(file.path) as db:
        for name, reply in paid_replies(file.path, db, settings.get("parent_tick", -1)):
            usage = usage_of(reply)
            if usage.cost is None and name in by_name:
                pricing = tracker.pricing(by_name[name])
                usage = usage if pricing is None else replace(usage, cost=pricing(usage))
            usages.append(usage)
    tracker.earlier = total(usages)
    tracker.earlier_known_cost = sum(usage.cost or 0 for usage in usages)
    return tracker


def paid_earlier(tracker: BudgetTracker) -> Usage:
    """What a run had spent when it was opened. A call of unknown price counts as free."""
    return replace(tracker.earlier or Usage(), cost=tracker.earlier_known_cost)


def budget_left(budget: Budget, before: Usage, now: Usage) -> Budget:
    """What remains of a budget that began when the run had spent `before`."""
    if budget.whole_run:
        return budget
    cost = (budget.cost_of(now) or 0) - (budget.cost_of(before) or 0)
    return reduced(
        budget, calls=now.calls - before.calls, tokens=now.tokens - before.tokens, cost=cost
    )


def kept_budget(settings: Mapping[str, Any], path: object) -> Budget:
    try:
        return replace(msgspec.convert(settings.get("budget") or {}, Budget), whole_run=True)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} holds a budget that cannot be read: {error}.") from None


def keep_budget(file: RunFile, budget: Budget) -> None:
    file.set(budget=asdict(budget))
    file.commit()
