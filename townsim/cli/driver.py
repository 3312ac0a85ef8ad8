"""Drives a simulation to its end in front of a display, and says how it ended."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from townsim.cli import process
from townsim.cli.display.plain import Display, JsonDisplay, Opening, PlainDisplay
from townsim.cli.display.play import PlayDisplay, PlayerAssignment
from townsim.cli.display.prompt import offer_pause
from townsim.cli.display.summary import Highlights, Outcome, next_commands
from townsim.cli.display.text import short_path
from townsim.cli.models import Models, PlayerSummary, summarise_players
from townsim.cli.options import with_flags_named
from townsim.cli.plan import Plan
from townsim.cli.reopening import world_file
from townsim.errors import (
    BudgetSpent,
    ModelError,
    ModelNotGiven,
    ModelUnavailable,
    StorageError,
    TownsimError,
    UsageError,
    WorldError,
)
from townsim.orchestrator.simulation.events import TickReport
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.runs.compare import compare

if TYPE_CHECKING:
    from townsim.cli.server.server import Server

_CORRECTED_AFTER = (3, 12, 48)
"""Ticks after which the forecast is made again, from the calls that they took."""


class _Declined(Exception):
    """The user's answer of no to the forecast of a run's cost."""


def drive(
    prepare: Callable[[], Plan],
    *,
    pace: float,
    as_json: bool,
    display: Display | None = None,
    server: "Server | None" = None,
) -> int:
    """Run what `prepare` plans. Returns the exit status, or raises the user's mistake.

    `prepare` may run the user's code, so it is called once standard output has been settled.
    With a `server`, its page moves the run on, and is where a person plays.
    """
    shown = display or _display(pace, as_json)
    readied: list[Simulation] = []
    outcome = Outcome(highlights=Highlights(), models=Models())
    mistake = None
    assignments: list[PlayerAssignment] = []

    def ready(simulation: Simulation) -> None:
        screen = shown if isinstance(shown, PlayDisplay) else None
        if server is None:
            assignments.append(PlayerAssignment(plan.part, simulation, screen))
        else:
            server.check(plan, simulation)
        _ready(plan, shown, simulation)
        readied.append(simulation)

    def warn(message: str) -> None:
        outcome.highlights.warn(message)
        shown.warn(message)
        if server is not None:
            server.warn(message)

    with ExitStack() as stack:
        stack.enter_context(logging_to(warn))
        try:
            plan = prepare()
            outcome.models, outcome.try_with_model = plan.models, plan.try_with_model
            outcome.budget = plan.cost_control.budget
            plan.models.take_prices(outcome.budget)
            if plan.part.name is not None and not (server or isinstance(shown, PlayDisplay)):
                shown = PlayDisplay(sys.stdout, shown if isinstance(shown, JsonDisplay) else None)
            stack.callback(shown.close)
            shown.open(plan)
            simulation = stack.enter_context(plan.start(ready))
            _play(plan, simulation, shown, outcome, assignments, server)
        except KeyboardInterrupt:
            outcome.reason = "interrupted."
        except StorageError as error:
            outcome.reason = str(error)
        except _Declined:
            outcome.reason = "declined, so no call was made."
        except UsageError as error:
            if not outcome.carry_on:
                raise
            mistake = str(error)
        finally:
            process.ignore_interrupts()
    if readied and controls_of(readied[0]).has_file and outcome.run_file is None:
        outcome.run_file, outcome.carry_on = readied[0].path, _carry_on(plan, readied[0])
    if mistake is not None:
        _complain(mistake, outcome)
        return process.MISTAKE
    if outcome.reason is None and outcome.run_file is not None:
        _look_back(plan, outcome.run_file, outcome, suggest=not as_json)
    shown.end(outcome)
    if outcome.reason is None:
        return 0
    _complain(f"stopped: {outcome.reason}", outcome)
    return process.STOPPED


def _look_back(plan: Plan, file: Path, outcome: Outcome, *, suggest: bool) -> None:
    """Add what the finished file tells. If that file has been moved, it is only a warning."""
    try:
        if suggest:
            outcome.next_commands = next_commands(file, plan.runtime_flags)
        if plan.parent is not None:
            outcome.comparison = compare(plan.parent, file)
    except UsageError as error:
        process.complain(f"warning: {error}")


def _complain(message: str, outcome: Outcome) -> None:
    if outcome.carry_on:
        message = f"{message.removesuffix('.')}. To carry on:"
    process.complain(message, outcome.carry_on)


def _display(pace: float, as_json: bool) -> Display:
    if as_json:
        return JsonDisplay(process.reserve_stdout())
    if sys.stdout.isatty():
        from townsim.cli.display.live import LiveDisplay

        live = LiveDisplay(sys.stdout, pace)
        if live.is_possible:
            return live
    return PlainDisplay(sys.stdout)


def _ready(plan: Plan, display: Display, simulation: Simulation) -> None:
    """Confirm the cost and record the plan, so that a new file can be resumed once it exists."""
    controls = controls_of(simulation)
    if (expected := simulation.estimate(plan.ticks_left(simulation))).calls:
        forecast = plan.cost_control.forecast(expected)
        most = 1 if simulation.tick else controls.max_rounds
        if most > 1:
            forecast += f" That is for one round in each tick, and a tick may have {most:,}."
        if controls.has_cached_replies:
            forecast += " Requests that are the same as in the parent run cost nothing."
        if not plan.cost_control.must_ask(expected):
            display.expect(forecast)
        elif not display.confirm(forecast):
            controls.restore_models()
            raise _Declined
    for tick, code in plan.interventions:
        simulation.at(tick, code)
    if plan.ticks is not None:
        controls.plan(plan.ticks)


def _play(
    plan: Plan,
    simulation: Simulation,
    display: Display,
    outcome: Outcome,
    assignments: list[PlayerAssignment],
    server: "Server | None",
) -> None:
    def on_tick(report: TickReport) -> None:
        plan.check_models()
        outcome.highlights.add(report)
        for assignment in assignments:
            assignment.after_tick()
        display.tick(report)
        if report.tick - first in _CORRECTED_AFTER and plan.models.calls:
            _correct_forecast(plan, simulation, display)
        offer_pause(simulation, display, outcome.highlights)

    first = simulation.tick
    try:
        outcome.run_file = simulation.path
        outcome.carry_on = _carry_on(plan, simulation)
        outcome.player_summary = summarise_players(simulation)
        display.begin(_opening(plan, simulation, outcome.player_summary))
        with display.following(controls_of(simulation).events):
            if server is None:
                summary = simulation.run(plan.ticks, on_tick=on_tick)
            else:
                summary = server.conduct(plan, simulation, on_tick)
        outcome.carry_on = ""
        plan.models.check_answered()
        outcome.player_summary = summarise_players(
            simulation
        )  # not after a stop, when the kernel may be gone
        for tick, _ in plan.interventions:
            if tick > summary.ticks:
                logging.getLogger("townsim").warning("the world was done before --at %d.", tick)
        display.linger()
        offer_pause(simulation, display, outcome.highlights)
    except UsageError:
        raise
    except TownsimError as error:
        outcome.carry_on = _carry_on(plan, simulation, error)
        if isinstance(error, ModelUnavailable):
            plan.check_models()
        elif isinstance(error, ModelError):
            plan.models.check_answered()
        outcome.reason = " ".join(str(error).split())
    finally:
        process.ignore_interrupts()
        outcome.summary = simulation.summary
        plan.settle_models(simulation)


def _correct_forecast(plan: Plan, simulation: Simulation, display: Display) -> None:
    left = 0 if simulation.summary.done else simulation.planned_ticks - simulation.tick
    if left >= _CORRECTED_AFTER[0] and (expected := simulation.estimate(left)).measured:
        forecast = plan.cost_control.forecast(expected, more="more ")
        display.expect(
            f"{forecast} That goes by the ticks so far, if the world does not end early."
        )


def _carry_on(plan: Plan, simulation: Simulation, error: TownsimError | None = None) -> str:
    """The command that resumes the run. It repeats the budget, unless that allowed no call."""
    words = [
        process.program(),
        "resume",
        shlex.quote(short_path(simulation.path)),
        *plan.runtime_flags,
    ]
    words += plan.part.flags()
    if plan.resumes and plan.models.unproven:
        words += plan.models.flags.words()
    elif (file := plan.models.flags.file) is not None:
        words.append(f"--models {shlex.quote(str(file))}")  # it may give headers or a login
    if isinstance(error, ModelNotGiven):
        words.append("--model NAME --base-url URL")
    if plan.models.calls or not isinstance(error, BudgetSpent):
        words += plan.cost_control.flags()
    if isinstance(error, WorldError):
        with suppress(TownsimError):
            if (path := world_file(simulation.path)[0]) is not None:
                words.append(f"--world {shlex.quote(short_path(path))}")
    return " ".join(words)


def _opening(plan: Plan, simulation: Simulation, player_summary: PlayerSummary) -> Opening:
    now = simulation.summary
    report = TickReport(
        tick=now.ticks,
        state_hash=now.state_hash,
        metrics=now.metrics,
        agents=now.agents,
        scene=controls_of(simulation).scene(),  # a map to look at while the models think
    )
    return Opening(
        report=report,
        last_tick=max(simulation.planned_ticks, now.ticks),
        player_summary=player_summary,
    )


@contextmanager
def logging_to(warn: Callable[[str], None]) -> Iterator[None]:
    class Forward(logging.Handler):
        """A handler that passes each record to `warn`."""

        def emit(self, record: logging.LogRecord) -> None:
            warn(with_flags_named(record.getMessage()))

    logger, handler = logging.getLogger("townsim"), Forward(logging.WARNING)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
