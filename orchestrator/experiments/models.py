"""Wraps the models of an experiment's trials, which run in many threads under one budget."""

import asyncio
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

from townsim.agents.models.base import Model, Reply, Request, check_model
from townsim.agents.models.budget import BudgetTracker, SharedBudgetModel, SharedBudgetSpent
from townsim.agents.models.reply_cap import ReplyCapModel
from townsim.agents.models.spec import NamedModel
from townsim.errors import ContextOverflow, ModelError, ModelUnavailable
from townsim.runtime.event_loop import BackgroundLoop

INTERRUPTED = "the experiment was interrupted."
_SPENT = "the experiment's budget allows no further model call. Raise it to go on."
_PATIENCE = 10
"""Calls that a model may refuse, without one reply, before it is given up."""


class TrialModels:
    """What the model calls of all trials share: a budget, an event loop and the reasons to stop.

    Whatever stops a trial is raised as `ModelUnavailable`, which a simulation never records as a
    model's answer.
    """

    def __init__(self, tracker: BudgetTracker) -> None:
        self.tracker = tracker
        self.stopping = threading.Event()
        self.is_spent = False
        self.unavailable: dict[int, str] = {}
        self.has_replied: set[int] = set()
        self.refusals: Counter[int] = Counter()
        self.calls: set[asyncio.Task[Any]] = set()
        # A user's model may block, so it must not run on the loop that serves the connections.
        self.loop = BackgroundLoop("townsim-trial-models")

    def wrap(self, choice: Any) -> Any:
        """The same choice of models, in any form that `Simulation` takes, each under the budget."""
        if choice is None:
            return None
        if isinstance(choice, Mapping):
            return {who: self.wrap(model) for who, model in choice.items()}
        if callable(choice) and not hasattr(choice, "complete"):
            return lambda character: self.wrap(choice(character))
        check_model(choice)
        model = _TrialModel(choice, self)
        return ReplyCapModel(model, choice.spec) if isinstance(choice, NamedModel) else model

    def obstacle(self, models: list[Model]) -> str:
        """Why a trial that needs these models would get nowhere, or an empty string."""
        reasons = [self.unavailable.get(id(model), "") for model in models]
        return _SPENT if self.is_spent else next(filter(None, reasons), "")

    def stop(self) -> None:
        """Cancel the calls in flight, and allow no more."""
        self.stopping.set()
        self.loop.call_soon(lambda: [task.cancel() for task in self.calls])

    def close(self) -> None:
        self.loop.close()


class _TrialModel(SharedBudgetModel):
    """One trial's wrapper of a model. It is called on the loop that all trials share."""

    def __init__(self, inner: Model, shared: TrialModels) -> None:
        super().__init__(inner, shared.tracker)
        self._shared = shared

    async def complete(self, request: Request) -> Reply:
        return await self._shared.loop.run(self._cancellable(request))

    async def _cancellable(self, request: Request) -> Reply:
        shared, task = self._shared, asyncio.current_task()
        assert task is not None
        shared.calls.add(task)
        try:
            return await super().complete(request)
        except SharedBudgetSpent:
            shared.is_spent = True
            raise ModelUnavailable(_SPENT) from None
        except asyncio.CancelledError:
            if shared.stopping.is_set():
                raise ModelUnavailable(INTERRUPTED) from None
            raise
        finally:
            shared.calls.discard(task)

    async def _admitted(self, request: Request) -> Reply:
        shared, key = self._shared, id(self.inner)
        if shared.stopping.is_set():
            raise ModelUnavailable(INTERRUPTED)
        if key in shared.unavailable:
            raise ModelUnavailable(shared.unavailable[key])
        try:
            reply = await super()._admitted(request)
        except ModelUnavailable as error:
            shared.unavailable[key] = str(error)
            raise
        except ModelError as error:
            shared.refusals[key] += not isinstance(error, ContextOverflow)
            if shared.refusals[key] > _PATIENCE and key not in shared.has_replied:
                shared.unavailable[key] = f"no call has succeeded: {error}"
            raise
        shared.has_replied.add(key)
        return reply
