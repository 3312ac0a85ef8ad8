"""Drives a simulation to its end in front of a display, and says how it ended."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from townsim.cli import process
from townsim.cli.display import Display, JsonDisplay, Opening, PlainDisplay
from townsim.cli.models import Models
from townsim.cli.outcome import Outcome
from townsim.cli.plan import Plan
from townsim.cli.roster import Roster, roster_of
from townsim.cli.story import Story
from townsim.errors import ModelUnavailable, TownsimError, UsageError
from townsim.orchestrator.reports import TickReport
from townsim.orchestrator.simulation import Simulation
from townsim.state.scene import Scene

_PATIENCE = 10
"""Calls that a model may refuse, without one reply, before the run is given up."""


def drive(prepare: Callable[[], Plan], *, pace: float, as_json: bool) -> int:
    """Returns the exit status, or raises the user's mistake.

    `prepare` may run the user's code, so it is called once standard output has been settled.
    """
    display = _display(pace, as_json)
    outcome = Outcome(story=Story(), models=Models())

    def warn(message: str) -> None:
        outcome.story.warn(message)
        display.warn(message)

    with ExitStack() as stack:
        stack.enter_context(_logging_to(warn))
        try:
            plan = prepare()
            outcome.models, outcome.try_with_model = plan.models, plan.try_with_model
            stack.callback(display.close)
            display.open(plan)
            _play(plan, stack.enter_context(plan.start()), display, outcome)
        except KeyboardInterrupt:
            outcome.reason = "interrupted."
        finally:
            process.ignore_interrupts()
    display.end(outcome)
    if outcome.reason is None:
        return 0
    process.complain(f"stopped: {outcome.reason}")
    return process.STOPPED


def _display(pace: float, as_json: bool) -> Display:
    if as_json:
        return JsonDisplay(process.reserve_stdout())
    if sys.stdout.isatty():
        from townsim.cli.live import LiveDisplay

        live = LiveDisplay(sys.stdout, pace)
        if live.is_possible:
            return live
    return PlainDisplay(sys.stdout)


def _play(plan: Plan, simulation: Simulation, display: Display, outcome: Outcome) -> None:
    def on_tick(report: TickReport) -> None:
        plan.models.check_answered(_PATIENCE)
        outcome.story.add(report)
        display.tick(report)

    try:
        for tick, code in plan.interventions:
            simulation.at(tick, code)
        outcome.roster = roster_of(simulation)
        display.begin(_opening(plan, simulation, outcome.roster))
        summary = simulation.run(plan.ticks, on_tick=on_tick)
        plan.models.check_answered()
        outcome.roster = roster_of(simulation)  # not after a stop, when the kernel may be gone
        for tick, _ in plan.interventions:
            if tick > summary.ticks:
                logging.getLogger("townsim").warning("the world was done before --at %d.", tick)
        display.linger()
    except UsageError:
        raise
    except TownsimError as error:
        if isinstance(error, ModelUnavailable):
            plan.models.check_answered(_PATIENCE)
        outcome.reason = " ".join(str(error).split())
    finally:
        process.ignore_interrupts()
        outcome.summary = simulation.summary


def _opening(plan: Plan, simulation: Simulation, roster: Roster) -> Opening:
    now = simulation.summary
    report = TickReport(
        tick=now.ticks,
        state_hash=now.state_hash,
        metrics=now.metrics,
        agents=now.agents,
        scene=_scene(simulation),
    )
    return Opening(report=report, last_tick=now.ticks + plan.ticks, roster=roster)


def _scene(simulation: Simulation) -> Scene | None:
    """So that there is a map to look at while the models think about their first tick."""
    [(stored,)] = simulation._file.query("SELECT scene FROM ticks ORDER BY tick DESC LIMIT 1")
    try:
        return msgspec.json.decode(stored, type=Scene) if stored else None
    except msgspec.DecodeError:  # a position that is not a finite number
        return None


@contextmanager
def _logging_to(warn: Callable[[str], None]) -> Iterator[None]:
    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warn(record.getMessage())

    logger, handler = logging.getLogger("townsim"), Forward(logging.WARNING)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
