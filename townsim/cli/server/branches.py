"""`Branches`: the runs that one server offers, and what the page can do to them."""

import ast
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from townsim.cli import process
from townsim.cli.display.text import short_path
from townsim.cli.models import ModelFlags, Models
from townsim.cli.options import Continuing
from townsim.cli.plan import Part, Plan
from townsim.cli.reopening import continuing_plan, resuming_plan, settings_of
from townsim.cli.server.branch import Branch, Closing
from townsim.cli.server.player import told
from townsim.cli.server.spending import Spending
from townsim.errors import TownsimError, UsageError
from townsim.orchestrator.simulation.interview import interview
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.orchestrator.simulation.ticks.participants import check_name
from townsim.runs.report.ticks import clip
from townsim.runtime.client import client_of
from townsim.runtime.ref import Address, address_of
from townsim.runtime.results import short_repr
from townsim.state.codec.encoding import valid_text

ABSENCE = 15.0
"""Seconds without a page, after which a character that was taken over is handed back."""
_PARTING = 5.0


class Branches:
    """The run that a command serves, and the forks made from its page, each in its own thread.

    `flags` are for a run that the page opens. `stand_in` speaks for rule-based characters.
    """

    def __init__(self, flags: Continuing, stand_in: ModelFlags | None) -> None:
        self.all: list[Branch] = []
        self._flags, self._stand_in = flags, stand_in
        self._spending = Spending(flags.budget.cost_control(agreed=True).budget)
        self._threads: list[threading.Thread] = []
        self._opening = threading.Lock()
        self._pages = 0
        self._left_at = math.inf

    def add(self, path: Path, parent: Branch | None = None) -> Branch:
        pace = self._flags.pace if parent is None else parent.pace
        branch = Branch(path, parent, pace, self._spending, self._is_deserted)
        self.all.append(branch)
        return branch

    def count_pages(self, more: int) -> None:
        """Note that a page with control has come or gone."""
        if more:
            self._pages += more
            self._left_at = math.inf if self._pages else time.monotonic()

    def _is_deserted(self) -> bool:
        return time.monotonic() > self._left_at + ABSENCE

    def stop(self) -> None:
        for branch in self.all:
            branch.close()

    def close(self) -> None:
        """A branch that is still waiting for a model is left as a kill would leave it."""
        self.stop()
        deadline = time.monotonic() + _PARTING
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def resume(self, branch: Branch) -> None:
        with self._opening:
            if branch.simulation is None:
                plan = resuming_plan(branch.path, self._flags_for(branch, self._flags.ticks))
                self._open(plan, lambda simulation: branch)

    def fork(self, parent: Branch, **change: Any) -> Branch:
        """Fork as `Simulation.fork` does, and run the fork until it is level with its parent."""
        flags = self._flags_for(parent, None)
        plan = continuing_plan(parent.path, flags, partial(Simulation.fork, **change))
        plan = replace(plan, part=Part(), ticks=None)
        fork = self._open(plan, lambda simulation: self.add(simulation.path, parent))
        parent.play(False)
        process.complain(f"the page made a fork, {short_path(fork.path)}.")
        if names := parent.data.played_by_hand(fork.tick):
            fork.tell(f"A person played {', '.join(names)} later in the parent, but does not here.")
        until = max(parent.last_begun, fork.tick + 1)
        expected = fork.between_ticks(lambda sim: sim.estimate(until - sim.tick)).result()
        if plan.cost_control.is_large(expected):
            fork.tell(f"{plan.cost_control.forecast(expected)} There is no budget, so it waits.")
        else:
            fork.run_until(until)
        return fork

    def _flags_for(self, branch: Branch, ticks: int | None) -> Continuing:
        """A child process starts sooner than Ray, and a file cannot choose where its code runs."""
        runtime = self._flags.runtime
        if runtime.backend is None and runtime.address is None:
            runtime = replace(runtime, backend="process")
        return replace(self._flags, runtime=runtime, ticks=ticks or 0)

    def _open(self, plan: Plan, branch_of: Callable[[Simulation], Branch]) -> Branch:
        opened: Future[Branch] = Future()
        thread = threading.Thread(target=_carry_on, args=(plan, branch_of, opened), daemon=True)
        self._threads.append(thread)
        thread.start()
        return opened.result()

    def interview(self, branch: Branch, agent: str, tick: int, question: str) -> None:
        """Only a run that rests at that tick is asked itself. For another, a copy is."""
        branch.opened()
        budget = self._spending.left_for(None)
        settings = settings_of(branch.path)
        model = Models(self._flags.models.flags(), settings).assignment
        if self._stand_in is not None:
            speaker = Models(self._stand_in).assignment.models
            model.models = {who: each for who, each in model.models.items() if each}
            model.models = speaker | model.models
        asked: dict[str, Any] = {"agent": agent, "model": model, "budget": budget}

        def ask(simulation: Simulation) -> Any:
            return simulation.interview(question, **asked) if simulation.tick == tick else None

        try:
            is_there = branch.is_at_rest and branch.failure is None
            answers = branch.between_ticks(ask).result() if is_there else None
            options = self._flags_for(branch, None).runtime.options(settings)
            answers = answers or interview(branch.path, question, tick=tick, **asked, **options)
        except UsageError as error:
            advice = "Start townsim with --stand-in MODEL to have one speak for it."
            raise UsageError(
                str(error).replace("Give a model to speak for them.", advice)
            ) from None
        answer = answers[agent]
        self._spending.note(object(), answer.usage)
        branch.interviews.append(
            {"agent": agent, "tick": tick, "question": clip(question), "text": clip(answer.text)}
            | {"error": answer.error, "standIn": answer.stand_in, "tokens": answer.usage.tokens}
        )
        branch.changed()


def _carry_on(
    plan: Plan, branch_of: Callable[[Simulation], Branch], opened: Future[Branch]
) -> None:
    """Open a run and play it, in the calling thread."""
    try:
        plan.models.take_prices(plan.cost_control.budget)
        with suppress(Closing), plan.start(lambda simulation: None) as simulation:
            controls, branch = controls_of(simulation), branch_of(simulation)
            if plan.ticks:
                controls.plan(plan.ticks)
            if plan.resumes:
                expected = simulation.estimate(max(0, simulation.planned_ticks - simulation.tick))
                if expected.calls:
                    branch.tell(plan.cost_control.forecast(expected, more="more "))
            branch.open(simulation, plan.part)
            opened.set_result(branch)
            try:
                branch.conduct(lambda report: plan.check_models())
            finally:
                plan.settle_models(simulation)
    except Exception as error:
        if not opened.done():
            opened.set_exception(error)
        elif isinstance(error, TownsimError):
            opened.result().tell(f"The run was closed: {error}")
            process.complain(f"{opened.result().path.name} was closed: {error}")
        else:
            raise


def execute(branch: Branch, code: str) -> Future[None]:
    """Run a cell as the orchestrator, between two ticks."""

    def job(simulation: Simulation) -> None:
        _note_edit(branch, simulation, told(simulation.runtime.execute(valid_text(code))))

    return branch.between_ticks(job)


def assign(branch: Branch, entity: int, field: str, text: str, is_text: bool) -> Future[None]:
    """Set a field as the orchestrator, to a text or to the Python literal in it."""
    value = valid_text(text) if is_text else _literal(text)

    def job(simulation: Simulation) -> None:
        client = client_of(simulation.runtime)
        try:
            target = Address(client, ("entity", entity), "").get()
            old = getattr(target, field)
        except (KeyError, AttributeError) as error:
            raise UsageError(f"there is no such field now: {error}") from None
        if type(old) in (int, float) and type(value) not in (int, float, type(None)):
            raise UsageError(f"{field} holds a number, and {text!r:.60} is none.")
        setattr(target, field, value)
        path, shown = f"{address_of(target).label}.{field}", short_repr(value)
        line = {"entry": client.last_number, "code": f"{path} = {shown}"}
        _note_edit(branch, simulation, line | {"changes": [f"{path} is now {shown}"]})

    return branch.between_ticks(job)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"{text!r:.60} is not a value such as 3, True or ['a']. To compute one, run a cell."
        ) from None


def _note_edit(branch: Branch, simulation: Simulation, line: dict[str, Any]) -> None:
    if line["changes"] and (failure := controls_of(simulation).peek_metrics().failure):
        line["warning"] = f"As things stand, the next tick will stop the run. {failure.message}"
    branch.console.append(line | {"tick": simulation.tick})
    branch.edited()


def take_over(branch: Branch, name: str | None) -> None:
    controls = controls_of(branch.opened())
    if name is not None:
        check_name(name, [player.session for player in controls.players()])
    branch.hand_over(name)


def persona(branch: Branch, name: str) -> str:
    """What a character is told that it is, as the world stands."""
    simulation = branch.opened()
    participants = controls_of(simulation).participants
    check_name(name, [player.session for player in participants.players(retired_too=True)])
    return participants.prompt_context(name, "code", simulation.tick).instructions
