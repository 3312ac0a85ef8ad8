"""`Simulation`: opens a run, anew, resumed or forked, and moves it on tick by tick."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, get_args

import msgspec

from townsim import protocol as p
from townsim.agents.conversation import AgentConfig
from townsim.agents.interfaces import Interface
from townsim.agents.memory import Memory
from townsim.agents.models.base import Model, Request, Usage, total
from townsim.agents.models.budget import Budget
from townsim.agents.models.recording import CallRecorder
from townsim.agents.models.spec import RecordedModel
from townsim.agents.notes import NotesChoice, shown_notes
from townsim.agents.skills.install import Skills, allow_saving, give_skills
from townsim.errors import UsageError
from townsim.kernel.gc_tuning import collecting_seldom
from townsim.kernel.guard.policy import Guard, absolute
from townsim.orchestrator.simulation.config import (
    DEFAULT_ROUNDS,
    MemorySettings,
    ModelAssignment,
    ModelChoice,
    Recording,
    RunSettings,
    Schedule,
    check_world,
    checked_code,
    checked_settings,
    plain_settings,
    usual_size,
)
from townsim.orchestrator.simulation.controls import Controls
from townsim.orchestrator.simulation.detached import DetachedRun
from townsim.orchestrator.simulation.events import (
    EventStream,
    RunEnded,
    RunStarted,
    Summary,
    TickEnded,
    TickReport,
    TickStarted,
    describe_error,
)
from townsim.orchestrator.simulation.forecast import Forecast
from townsim.orchestrator.simulation.fork import pin_parent_refs, plan_fork, repeat_parent_edits
from townsim.orchestrator.simulation.metric_descriptions import metric_descriptions
from townsim.orchestrator.simulation.questions import InterviewAnswer, Question, put_question
from townsim.orchestrator.simulation.records import RunRecorder
from townsim.orchestrator.simulation.replay import Replay, replay
from townsim.orchestrator.simulation.spending import (
    budget_left,
    keep_budget,
    paid_earlier,
    run_tracker,
)
from townsim.orchestrator.simulation.ticks.director import (
    DIRECTOR,
    Directing,
    Direction,
    progress_report,
)
from townsim.orchestrator.simulation.ticks.free_schedule import Free, PendingTurns
from townsim.orchestrator.simulation.ticks.lost_turns import LostTurns
from townsim.orchestrator.simulation.ticks.participants import Participants
from townsim.orchestrator.simulation.ticks.tick import (
    Lockstep,
    Sequential,
    TickReplay,
    hook_value,
    intervention_failed,
)
from townsim.orchestrator.simulation.ticks.turn import TickCalls
from townsim.orchestrator.simulation.world_loader import (
    ReplacementCode,
    StoredCode,
    replacement_code,
)
from townsim.protocol.types import Limits
from townsim.runtime import detached as detaching
from townsim.runtime import tracing
from townsim.runtime.client import client_of
from townsim.runtime.options import BackendName, RuntimeOptions, check_options
from townsim.runtime.ref import Address
from townsim.runtime.runtime import open_runtime, serving
from townsim.state.codec.encoding import valid_text
from townsim.state.objects.table import class_name
from townsim.state.records import snake_case
from townsim.state.world import World
from townsim.storage.file import RunFile
from townsim.storage.journal import FileJournal, read_definitions
from townsim.util import PathLike, check_choice, check_count

CHECKPOINT_EVERY = 25
"""Ticks. A run that computes a lot also makes checkpoints in between, and one in which few act
skips some: each saves all plain objects and sessions, so it waits for an entry a character."""

Ready = Callable[["Simulation"], object]


@dataclass(frozen=True, kw_only=True)
class SimulationOptions:
    """The arguments that are given each time a simulation is opened, anew or from its file."""

    runtime: RuntimeOptions
    assignment: ModelAssignment | None = None
    """None stands for the models that the file names."""
    budget: Budget | None = None
    memory: Memory | None = None
    world: ReplacementCode = None
    skill_folder: PathLike | None = None
    on_ready: Ready | None = None


class _Setup(NamedTuple):
    """What a new run's world is made from."""

    world: type[World]
    settings: RunSettings
    fields: dict[str, Any]
    skills: Skills


class Simulation:
    """Runs a world tick by tick, and records all of it in one file.

    `model` is one model for everyone, a mapping from character name or class, or a function of the
    character. A character with no model is rule-based: it sends the code of its `routine()`.
    In a mapping, the model named `world` answers the `llm_query` of `World.step()`.
    The file is `out`, or a new one under `runs/`. It appears once the world is set up and
    `on_ready` has returned. With `record="light"` it keeps no reads, so `why` gives no causes.

    `name`, `packages`, `workspace` and `guard` are as for a `Runtime`. A run keeps its rules and
    packages; other grants are given anew when it is reopened.
    """

    _stored_code: StoredCode | None = None
    _rules: int | None = None

    def __init__(
        self,
        world: type[World],
        *,
        agents: int | None = None,
        model: ModelChoice = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        schedule: Schedule = "lockstep",
        skills: Skills = (),
        skill_folder: PathLike | None = None,
        interface: Interface = "auto",
        context: int = 8_000,
        memory: Memory | None = None,
        notes: NotesChoice = None,
        max_steps: int = 3,
        max_rounds: int = DEFAULT_ROUNDS,
        record: Recording = "full",
        budget: Budget | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        backend: BackendName = "ray",
        address: str | None = None,
        name: str | None = None,
        limits: Limits | None = None,
        on_ready: Ready | None = None,
        packages: Iterable[str] = (),
        workspace: PathLike | None = None,
        guard: Guard | None = None,
    ) -> None:
        check_world(world)
        check_choice("a schedule", schedule, get_args(Schedule))
        check_choice("a level of recording", record, get_args(Recording))
        config = AgentConfig(interface=interface, context=context, memory=memory or Memory())
        advice = shown_notes(notes)
        check_count("max_steps", max_steps)
        check_count("max_rounds", max_rounds)
        agents = usual_size(world) if agents is None else agents
        check_count("agents", agents)
        limits = limits or Limits()
        check_options(backend, address, seed, limits)  # before a workspace is made
        fields = checked_settings(world, settings or {})
        options = SimulationOptions(
            assignment=ModelAssignment(model),
            runtime=RuntimeOptions(
                backend=backend,
                address=address,
                name=name,
                packages=packages,
                workspace=workspace,
                guard=guard,
            ),
            budget=budget,
            memory=memory,
            skill_folder=skill_folder,
            on_ready=on_ready,
        )
        stored = RunSettings(
            kind="simulation",
            seed=seed,
            limits=limits,
            backend=backend,
            agents=agents,
            fields=plain_settings(fields),
            interface=interface,
            context=context,
            memory=MemorySettings.of(config.memory),
            max_steps=max_steps,
            max_rounds=max_rounds,
            record=record,
            planned_ticks=0,
            schedule=schedule,
            notes=advice,
        )

        def create() -> RunFile:
            file = RunFile.create(out, snake_case(world.__name__), overwrite=overwrite)
            if self._rules is not None:
                file.set(rules=self._rules)
            file.set(metric_descriptions=metric_descriptions(world))
            return file

        self._open(create, options, setup=_Setup(world, stored, fields, skills))

    @classmethod
    def resume(
        cls,
        path: PathLike,
        *,
        model: ModelChoice = None,
        budget: Budget | None = None,
        memory: Memory | None = None,
        world: ReplacementCode = None,
        backend: BackendName = "ray",
        address: str | None = None,
        name: str | None = None,
        on_ready: Ready | None = None,
        packages: Iterable[str] = (),
        workspace: PathLike | None = None,
        guard: Guard | None = None,
        skill_folder: PathLike | None = None,
    ) -> Self:
        """Reopen a run where it stopped. This runs the code in the file.

        `model` replaces the recorded models. `world`, a class or a file, replaces the stored code.
        """
        options = SimulationOptions(
            assignment=None if model is None else ModelAssignment(model),
            runtime=RuntimeOptions(
                backend=backend,
                address=address,
                name=name,
                packages=packages,
                workspace=workspace,
                guard=guard,
            ),
            budget=budget,
            memory=memory,
            world=world,
            skill_folder=skill_folder,
            on_ready=on_ready,
        )
        return cls.__new__(cls)._open(partial(RunFile.reopen, path, "simulation"), options)

    @classmethod
    def fork(
        cls,
        path: PathLike,
        tick: int | None = None,
        *,
        do: str | Sequence[str] = (),
        without_cell: int | Sequence[int] = (),
        without_agent: str | Sequence[str] = (),
        out: PathLike | None = None,
        overwrite: bool = False,
        model: ModelChoice = None,
        budget: Budget | None = None,
        memory: Memory | None = None,
        world: ReplacementCode = None,
        backend: BackendName = "ray",
        address: str | None = None,
        name: str | None = None,
        on_ready: Ready | None = None,
        packages: Iterable[str] = (),
        workspace: PathLike | None = None,
        guard: Guard | None = None,
        skill_folder: PathLike | None = None,
    ) -> Self:
        """Branch a run from the end of a tick, and run the code in `do` there as the orchestrator.

        The parent's later interventions happen in the branch too, and its replies are used again
        for requests that are the same. This runs the code in the file.

        `without_cell` leaves out a cell of the parent, by its number, and `without_agent` all of
        a character's later turns. `tick` then defaults to the last before that cell, or to 0.
        """
        cells = [checked_code(code, "to do") for code in ([do] if isinstance(do, str) else do)]
        options = SimulationOptions(
            assignment=None if model is None else ModelAssignment(model),
            runtime=RuntimeOptions(
                backend=backend,
                address=address,
                name=name,
                packages=packages,
                workspace=workspace,
                guard=guard,
            ),
            budget=budget,
            memory=memory,
            world=world,
            skill_folder=skill_folder,
            on_ready=on_ready,
        )
        point = plan_fork(path, tick, without_cell, without_agent)
        create = partial(point.create_file, out, overwrite=overwrite)
        return cls.__new__(cls)._open(create, options, fork_cells=cells)

    @staticmethod
    def replay(
        path: PathLike,
        *,
        world: ReplacementCode = None,
        stored: bool = False,
        backend: BackendName = "ray",
        address: str | None = None,
        on_match: Callable[[int], object] | None = None,
        packages: Iterable[str] = (),
        workspace: PathLike | None = None,
        guard: Guard | None = None,
    ) -> Replay:
        """Run a recorded run again with no model, and check every cell and every tick's hash.

        Files of the world that have been edited since are used as they are now, unless `stored`.
        This runs the code in the file, and does not change the file.
        """
        options = RuntimeOptions(
            backend=backend, address=address, packages=packages, workspace=workspace, guard=guard
        )
        return replay(path, options, world=world, stored=stored, on_match=on_match)

    @property
    def tick(self) -> int:
        """How many ticks have been completed."""
        return self._records.tick

    @property
    def planned_ticks(self) -> int:
        """The tick at which the latest call of `run` was to end."""
        return self._records.settings.planned_ticks

    @property
    def budget(self) -> Budget:
        """The limit on this object's calls, or the whole run's. Assign another once it is spent."""
        return self._calls.tracker.budget

    @budget.setter
    def budget(self, budget: Budget) -> None:
        tracker = self._calls.tracker
        before = tracker.run_budget, tracker.budget
        try:
            tracker.budget = budget
            tracker.check_prices(self._participants.assignment.models.values())
        except UsageError:
            tracker.run_budget, tracker.budget = before
            raise
        if tracker.run_budget != before[0]:
            keep_budget(self._records.file, budget)

    @property
    def summary(self) -> Summary:
        status = self._records.status
        return Summary(
            ticks=self.tick,
            agents=status.metrics.agents,
            cells=status.cells,
            failed_cells=status.failed_cells,
            problems=status.problems,
            usage=self._calls.tracker.spent,
            total_usage=self._calls.tracker.total,
            reused_replies=self._calls.reused,
            state_hash=status.metrics.state_hash,
            metrics=status.metrics.metrics,
            done=status.metrics.done,
            stepped_down=status.stepped_down,
        )

    def at(self, tick: int, code: str) -> None:
        """Have the orchestrator run `code` at the start of a tick. If it fails, the run stops."""
        self._client.check_open()
        check_count("an intervention's tick", tick, self._journal.tick + 1)
        self._records.add_intervention(tick, checked_code(code, f"for tick {tick}"))

    def direct(self, goal: str | None, *, model: Model | None = None, every: int = 1) -> None:
        """From the next tick on, have a director steer the world towards a goal in plain words.

        It looks at the start of every so many ticks, with the orchestrator's rights. Its model is
        this one, else the one named `director` in `model=`, else everyone's. None dismisses it.
        """
        self._client.check_open()
        check_count("every", every)
        if goal is not None:
            if not isinstance(goal, str) or not goal.strip():
                raise UsageError(f"a director's goal is some text, not {goal!r:.60}.")
            if any(player.session == DIRECTOR for player in self._participants.players()):
                raise UsageError(f"this world has a character named {DIRECTOR}. Rename it.")
            self._participants.director(model)
            self.runtime.session(DIRECTOR, admin=True)
        since = self._journal.tick + 1
        self._records.direct(Direction(since, goal and valid_text(goal), every))

    def run(
        self,
        ticks: int | None = None,
        *,
        on_tick: Callable[[TickReport], object] | None = None,
        detached: bool = False,
    ) -> Summary:
        """Run this many more ticks, or to the planned end, or until the world is done.

        After an error, a spent budget or Ctrl-C, `run` or `resume` carries on in mid-tick.
        It raises if no model call succeeds, or if no agent can act.

        With `detached`, an actor on the Ray cluster takes the run over under its `name`. This
        object is then closed, and the summary is that of the ticks so far.
        """
        self._back_to_whole_tick()
        launch = self._prepare_detached(on_tick) if detached else None
        if ticks is not None:
            self._records.plan(ticks)
        elif not self.planned_ticks:
            raise UsageError("this run has no planned end. Say how many ticks to run.")
        if launch is not None:
            summary = self.summary
            self.close()
            launch.start()
            return summary
        world = class_name(self._records.file.settings()["world"]) if tracing.is_tracing() else ""
        with tracing.workflow(world, self.path), ExitStack() as stack:
            if on_tick is not None:
                stack.enter_context(
                    self._events.subscribed(TickEnded, lambda ended: on_tick(ended.report))
                )
            stack.enter_context(self._publishing_run())
            for _ in stack.enter_context(closing(self._ticks())):
                self._events.raise_held()
        return self.summary

    def prompt(self, name: str) -> Request:
        """What a character's model would be asked if the next tick began now. Nothing is called."""
        self._back_to_whole_tick()
        return self._participants.prompt(name, self.tick + 1)

    def interview(
        self,
        question: str,
        *,
        agent: str | Sequence[str] | None = None,
        returns: Any = str,
        model: ModelChoice = None,
        budget: Budget | None = None,
    ) -> dict[str, InterviewAnswer]:
        """Ask one character, several or all. The run keeps no trace of it, nor does its budget."""
        self._back_to_whole_tick()
        asked = Question(question, returns)
        return put_question(self._participants, self.tick, asked, agent, model, budget)

    def estimate(self, ticks: int) -> Forecast:
        """The calls, tokens and cost to expect of this many more ticks, from `low` to `high`.

        Before the first tick it assumes one call for each turn. Later it goes by the calls so far.
        """
        self._client.check_open()
        settings, first = self._records.settings, self.tick + 1
        coming = range(first, first + ticks) if settings.directions else ()
        looks = sum(settings.direction_at(tick) is not None for tick in coming)
        return self._participants.estimate(first, ticks, looks, self._calls.tracker.pricing)

    def close(self) -> None:
        self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Simulation at tick {self.tick}, in {self.path}>"

    def _repr_html_(self) -> str:
        from townsim.runs.report.notebook import notebook_html

        return notebook_html(self.path)

    def _open(
        self,
        open_file: Callable[[], RunFile],
        options: SimulationOptions,
        *,
        setup: _Setup | None = None,
        fork_cells: Sequence[str] | None = None,
    ) -> Self:
        """Open a new run if `setup` is given, a fork if `fork_cells` is, or else the file as it is.

        If anything fails, all is closed again, and a file that was being made does not appear.
        """
        with serving(options.runtime, lambda: self.runtime), ExitStack() as on_failure:
            file = open_file()
            on_failure.callback(file.close)
            self._options = options
            self.path = file.path
            """The run file."""
            if setup is not None:
                file.set(**msgspec.to_builtins(setup.settings))
                file.commit()
            self._start(file, options, on_failure)
            if setup is not None:
                give_skills(self._client, None, setup.skills, options.skill_folder)
                self._set_up(setup)
            self._rewind()
            pin_parent_refs(self._client, self._records)
            named = self._records.settings.models or {}
            self._participants.check_models(named)
            root = self._records.status.metrics.roots["world"]
            self.world: Any = Address(self._client, ("entity", root), "world").get()
            """A live `Ref` to the world."""
            if setup is None:
                allow_saving(self._client, None, options.skill_folder)
            if fork_cells is not None:
                self._change_fork(fork_cells)
            if options.on_ready is not None:
                options.on_ready(self)
            if not file.is_published:
                file.publish()
            on_failure.pop_all()
        return self

    def _start(self, file: RunFile, options: SimulationOptions, on_failure: ExitStack) -> None:
        """Start the runtime over the file, and make the parts that play and record ticks."""
        rows = file.settings()
        settings = RunSettings.read(rows, file.path)
        code = replacement_code(options.world, settings.world, read_definitions(file.query))
        self._journal = FileJournal(file, simulation=True)
        self.runtime = open_runtime(self._journal, options.runtime, code)
        self._client = client_of(self.runtime)
        on_failure.callback(self._client.close)
        conversations = self._client.conversations
        assert conversations is not None
        self._records = RunRecorder(file, conversations, settings)
        assignment = options.assignment or ModelAssignment.recorded(rows)
        self._calls = CallRecorder(run_tracker(file, assignment.models.values()), conversations)
        config = settings.agent_config(options.memory)
        self._participants = Participants(self._client, assignment, conversations, config)
        self._participants.human = None if options.assignment else settings.person
        self._replay = TickReplay(self._client)
        self._events = EventStream()
        self._lost_turns = LostTurns()
        self._setup_output = ""
        self.budget = options.budget or self.budget

    def _set_up(self, setup: _Setup) -> None:
        client, records = self._client, self._records
        if self._stored_code is None:
            name = client.name_of(setup.world) or setup.world.__name__
        else:
            name, sources = self._stored_code
            if definitions := client.definitions_of(sources):
                hook_value(client.submit([definitions])[0], type(None))
        records.file.set(world=name, **self._participants.assignment.record())
        done = client.set_up(name, setup.settings.agents, setup.fields)
        hook_value(done, type(None))
        self._setup_output = done.outcome.output
        actors, end = client.submit([p.SelectActors(ask_turn=False), p.EndTick()])
        hook_value(actors, p.Players)
        records.end_setup(end.number, hook_value(end, p.TickMetrics))

    def _prepare_detached(self, on_tick: object) -> detaching.Launch:
        if on_tick is not None or self._participants.human is not None:
            who = (
                "call on_tick"
                if on_tick
                else f"ask the person who plays {self._participants.human}"
            )
            raise UsageError(f"a detached run cannot {who}: it outlives this process.")
        assignment = self._participants.assignment
        for model in assignment.models.values():
            if isinstance(model, RecordedModel) and model.base_url:
                model.access()  # its key is found here, where the user can be asked
        here, path = self._options.runtime, str(self.path.absolute())
        folder = self._options.skill_folder
        there = replace(
            self._options,
            runtime=here.in_an_actor(),
            assignment=assignment,
            budget=self.budget,
            world=None,
            skill_folder=folder and absolute("skill_folder", folder),
            on_ready=None,
        )
        reopen = partial(_reopen, path, there, paid_earlier(self._calls.tracker))
        return detaching.prepare(here, path, DetachedRun(reopen))

    def _change_fork(self, cells: Sequence[str]) -> None:
        repeat_parent_edits(self._client, self._records)
        for code in cells:
            if (error := self.runtime.execute(code).error) is not None:
                raise intervention_failed("the fork's change", error)

    def _back_to_whole_tick(self) -> None:
        self._client.check_open()
        if self._interrupted:
            self._rewind()

    def _rewind(self) -> None:
        """Go back to the last whole tick. The file says what has happened since."""
        self._records.file.commit()
        self._records.load_status()
        entry = self._records.status.entry
        self._participants.rewind(entry)
        self._replay.reset(self._journal.open_tick(entry))
        self._interrupted = False

    @contextmanager
    def _publishing_run(self) -> Iterator[None]:
        events = self._events
        try:
            events.publish(RunStarted(self.tick, self.planned_ticks))
            yield
        except BaseException as error:
            events.publish(RunEnded(self.tick, describe_error(error)))
            events.add_held_to(error)
            raise
        events.publish(RunEnded(self.tick, None))
        events.raise_held()

    def _ticks(self) -> Generator[None, None, None]:
        """Play one tick for each step of the iterator, publishing its events as they happen."""
        repeat_parent_edits(self._client, self._records)
        usages: list[Usage] = []
        with closing(PendingTurns()) as pending:
            while self.tick < self.planned_ticks and not self._records.status.metrics.done:
                with collecting_seldom(), tracing.span("tick", {"townsim.tick": self.tick + 1}):
                    report = self._play_tick(pending, usages)
                self._participants.record_raised_caps()
                repeat_parent_edits(self._client, self._records)
                if self.tick % CHECKPOINT_EVERY == 0:
                    self._client.checkpoint(after=self._records.status.metrics.agents)
                self._events.publish(TickEnded(report.tick, report))
                del report  # or a large tick's results would be held all through the next
                is_over = self.tick >= self.planned_ticks or self._records.status.metrics.done
                if failure := self._lost_turns.failure(at_end=is_over):
                    raise failure
                yield

    def _stop_if_all_is_lost(self, tick: int) -> None:
        """Fail with the tick left open, so that its lost turns are played when it is resumed."""
        if failure := self._lost_turns.failure(at_end=tick >= self.planned_ticks):
            self._journal.retry_observations()
            self._records.conversations.withdraw_errors(tick)
            raise failure

    def _play_tick(self, pending: PendingTurns, usages: list[Usage]) -> TickReport:
        records, settings, tick = self._records, self._records.settings, self.tick + 1
        self._interrupted = True
        self._events.publish(TickStarted(tick, resumed=not self._replay.is_empty))
        calls = TickCalls(self._calls, tick, usages, self._events, self._lost_turns)
        schedule: Lockstep
        if settings.schedule == "free":
            schedule = Free(self._replay, calls, records, pending)
        else:
            kind = Sequential if settings.schedule == "sequential" else Lockstep
            schedule = kind(self._replay, calls, settings)
        directing = None
        if (direction := settings.direction_at(tick)) is not None:
            told = progress_report(records.file.query, tick, direction)
            directing = Directing(self._participants.director(), told)
        interventions = records.interventions(tick)
        check = partial(self._stop_if_all_is_lost, tick)
        report, end = schedule.play(interventions, directing, self._participants, check)
        metrics = hook_value(end, p.TickMetrics)
        records.complete_scene(metrics, self._client)
        if metrics.done:
            for name in sorted(pending.of):
                schedule.report_problem(name, "The world was done before its reply came.")
        records.end_tick(end.number, metrics, report, schedule.conversations)
        self._replay.reset()
        self._interrupted = False
        output, self._setup_output = self._setup_output + report.output, ""
        usage, usages[:] = total(usages), []
        return replace(report, usage=usage, output=output, scene=metrics.scene)


def open_simulation(file: RunFile, options: SimulationOptions) -> Simulation:
    """A simulation over a run file that is already open. Closing it closes the file."""
    return Simulation.__new__(Simulation)._open(lambda: file, options)


def _reopen(path: str, options: SimulationOptions, paid_before: Usage) -> Simulation:
    """Open a detached run, under what is left of the budget that began at `paid_before`."""

    def limit(sim: Simulation) -> None:
        sim.budget = budget_left(sim.budget, paid_before, paid_earlier(sim._calls.tracker))

    return Simulation.__new__(Simulation)._open(
        partial(RunFile.reopen, path, "simulation"), replace(options, on_ready=limit)
    )


def new_simulation(
    world: type[World], code: StoredCode | None, rules: int | None, **arguments: Any
) -> Simulation:
    """A new simulation that runs `code`, if it is given, in place of the world's present code.

    `rules` is the format whose rules it follows, if not the present one.
    """
    simulation = Simulation.__new__(Simulation)
    simulation._stored_code, simulation._rules = code, rules
    Simulation.__init__(simulation, world, **arguments)
    return simulation


def controls_of(simulation: Simulation) -> Controls:
    """The controls and the events of a simulation, for front ends. Users have no need of them."""
    return Controls(
        simulation._events, simulation._records, simulation._participants, simulation._replay
    )
