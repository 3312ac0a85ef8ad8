"""`Branch`: one served run, and the loop that plays it as the page asks."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from townsim import protocol as p
from townsim.agents.human import NoHumanInput
from townsim.agents.models.budget import Budget, has_limit
from townsim.cli import process
from townsim.cli.plan import Part
from townsim.cli.reopening import settings_of
from townsim.cli.server.player import PageInput
from townsim.cli.server.spending import Spending
from townsim.errors import BudgetSpent, StorageError, TownsimError, UsageError
from townsim.orchestrator.simulation import events as e
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.orchestrator.simulation.spending import kept_budget
from townsim.runs.report.growing import GrowingRun
from townsim.runs.report.ticks import speech_of

T = TypeVar("T")
_KEPT = 20


class Closing(BaseException):
    """What ends a branch's loop when the server closes. Like Ctrl-C, it is no failure of a cell."""


class _NewPlayer(Exception):
    """What ends a call of `run` on the free schedule, whose late turns know the earlier player."""


class Branch:
    """A run file that is being served and, while `conduct` runs, its simulation.

    Only the thread in `conduct` moves the simulation on or changes it. Other threads set what is
    wanted, or leave a job for the next time between two ticks. They read `status` when `version`
    has changed, so that the run never waits for a page.
    """

    def __init__(
        self,
        path: Path,
        parent: "Branch | None",
        pace: float,
        spending: Spending,
        is_deserted: Callable[[], bool],
    ) -> None:
        self.path, self.parent, self.pace = path, parent, pace
        self._spending, self._kept = spending, Budget()
        self.data = GrowingRun(path)
        self.simulation: Simulation | None = None
        self.cast: list[str] = []
        self.version = 0
        self.console: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self.interviews: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self.notices: deque[str] = deque(maxlen=3)
        self.player: PageInput | None = None
        self.failure: TownsimError | None = None
        """Why the run last stopped, until it is told to go on."""
        self.tick, self._revision = self.data.progress()
        self._is_deserted = is_deserted
        self._wanted = threading.Condition()
        self._jobs: deque[tuple[Callable[[Simulation], Any], Future[Any]]] = deque()
        self._playing = self._is_closing = self._is_in_tick = self._is_free = False
        self._has_open_tick = False
        """Whether a tick has begun and not ended, even if the run has stopped."""
        self._until = 0
        self._person: str | None = None
        """The character that the person is to play from the next tick on."""
        self._began = self._next_look = self._watched_until = 0.0
        self._calls: dict[tuple[int, str, int], str] = {}
        self._speech: list[list[str]] = []
        self._has_waited = False
        self._totalling = threading.Lock()
        self._totals: dict[bool, tuple[object, dict[str, Any]]] = {}

    # What pages ask for, from any thread.

    def play(self, playing: bool) -> None:
        with self._wanted:
            self._playing, self._until = playing, 0
            self._wake(clear=playing)
        if not playing and self.parent is not None:
            self.parent.play(False)
            self._bring_parent_to(self.last_begun)

    def _bring_parent_to(self, tick: int) -> None:
        """A parent that is open keeps up with its fork, so that the two can be compared."""
        if (parent := self.parent) and parent.simulation and parent.failure is None:
            parent.run_until(tick)

    def run_until(self, tick: int) -> None:
        """Run up to this tick, even beyond the planned end."""
        with self._wanted:
            self._until = max(self._until, tick)
            self._wake(clear=True)

    def step(self, ticks: int) -> None:
        with self._wanted:
            self._playing = False
            self.run_until(max(self._until, self.tick) + ticks)

    def set_pace(self, seconds: float) -> None:
        with self._wanted:
            self.pace = seconds
            self._wake()

    def hand_over(self, name: str | None) -> None:
        """Have the person play this character from the next tick on, or none."""
        with self._wanted:
            self._person = name
            self._wake()

    def between_ticks(self, job: Callable[[Simulation], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._wanted:
            self.opened()
            self._jobs.append((job, future))
            self._wake()
        return future

    def opened(self) -> Simulation:
        if self.simulation is None:
            raise UsageError(f"{self.path.name} is open for reading only. Resume or fork it first.")
        return self.simulation

    def close(self) -> None:
        with self._wanted:
            self._is_closing = True
            self._wake()

    def changed(self) -> None:
        self.version += 1

    def edited(self) -> None:
        self._revision += 1
        self.changed()

    def tell(self, notice: str) -> None:
        self.notices.append(notice)
        self.changed()

    def note_watcher(self) -> None:
        self._watched_until = time.monotonic() + 5

    def totals(self, *, public: bool) -> dict[str, Any]:
        """The page's totals. They read the whole file, so all pages share them."""
        with self._totalling:
            state = self._revision, self.parent and self.parent._revision
            if self._totals.get(public, (None,))[0] != state:
                parent = None if self.parent is None else self.parent.path
                self._totals[public] = state, self.data.totals(parent, public=public)
            return self._totals[public][1]

    def look_at_file(self) -> None:
        """Follow a run that another program is writing."""
        if self.simulation is None and (now := self.data.progress()) != (self.tick, self._revision):
            self.tick, self._revision = now
            self.changed()

    @property
    def last_begun(self) -> int:
        return self.tick + self._has_open_tick

    @property
    def is_at_rest(self) -> bool:
        return not (self._is_in_tick or self._is_going)

    def status(self, *, has_control: bool) -> dict[str, Any]:
        """Who is thinking can give a role away, so watchers are told only how many."""
        simulation, thinking = self.simulation, list(dict.fromkeys(self._calls.copy().values()))
        status: dict[str, Any] = {"tick": self.tick, "revision": self._revision, "pace": self.pace}
        status |= {"state": self._state(), "thinkers": len(thinking), "thinking": []}
        status |= {"inTick": self._is_in_tick, "speech": self._speech}
        if simulation is not None:
            status["planned"] = simulation.planned_ticks
            status["spending"] = self._spending.status(self._kept, simulation.summary.total_usage)
        if has_control:
            status |= {"file": self.path.name, "thinking": thinking, "person": self._person}
            status |= {"player": self.player and self.player.status(), "jobs": len(self._jobs)}
            status |= {"console": list(self.console), "interviews": list(self.interviews)}
            status |= {"notices": list(self.notices), "failure": self.failure and str(self.failure)}
            status["roots"] = simulation and controls_of(simulation).shared_names
        return status

    def _state(self) -> str:
        simulation = self.simulation
        if simulation is None:
            return "recorded"
        if self.failure is not None:
            return "stopped"
        if simulation.summary.done:
            return "done"
        if self._is_going:
            return "playing"
        if self._is_in_tick:
            return "pausing"
        return "ended" if self.tick >= simulation.planned_ticks else "paused"

    @property
    def _is_going(self) -> bool:
        simulation = self.simulation
        if simulation is None or simulation.summary.done:
            return False
        return self.tick < max(self._until, simulation.planned_ticks * self._playing)

    def _wake(self, *, clear: bool = False) -> None:
        if clear:
            self.failure = None
        self.changed()
        self._wanted.notify_all()

    # The run's own thread.

    def open(self, simulation: Simulation, part: Part) -> None:
        """Take a simulation over. A tick that has begun is ended by those who began it."""
        controls = controls_of(simulation)
        self.cast = [player.session for player in controls.players()]
        self._person = part.name
        settings = settings_of(self.path)
        self._kept = kept_budget(settings, self.path)
        self._is_free = settings.get("schedule") == "free"
        self._has_open_tick = not controls.is_between_ticks
        if self._has_open_tick and part.so_far is not None:
            self._assign(simulation, part.so_far)
        self.simulation, self.tick = simulation, simulation.tick
        self.edited()

    def conduct(self, after_tick: Callable[[e.TickReport], None]) -> None:
        """Play the simulation as the pages ask, until Ctrl-C or `close`."""
        simulation = self.opened()

        def on_tick(report: e.TickReport) -> None:
            after_tick(report)
            if self.player is not None and controls_of(simulation).has_lost_person:
                self.tell(f"{self.player.name} has left the world.")
                self._person = None if self._person == self.player.name else self._person
            last = 0 if simulation.summary.done else max(simulation.planned_ticks, self._until)
            if self.tick < last:
                self._wait(simulation, has_late_turns=self._is_free)
            else:
                self._playing = False  # or a later step would set it off again

        try:
            with controls_of(simulation).events.subscribed(e.Event, self._note):
                while True:
                    self._wait(simulation)
                    try:
                        simulation.run(on_tick=on_tick)
                    except _NewPlayer:
                        pass
                    except StorageError:
                        raise
                    except TownsimError as error:
                        if isinstance(error, BudgetSpent) and self._spending.is_shared(self):
                            error.args = (f"{error} Other branches or interviews had the rest.",)
                        process.complain(f"{self.path.name} stopped: {error}")
                        with self._wanted:
                            self._playing, self._until, self.failure = False, 0, error
                            self._wake()
        finally:
            with self._wanted:
                self.simulation = None
                self._wake()
            for _, future in self._jobs:
                future.set_exception(UsageError("the run was closed first."))

    def _wait(self, simulation: Simulation, *, has_late_turns: bool = False) -> None:
        """Do the jobs that are left here, until the next tick is due."""
        controls = controls_of(simulation)
        while True:
            with self._wanted:
                if self._is_closing:
                    raise Closing
                if self._person != (self.player and self.player.name) and not self._has_open_tick:
                    if has_late_turns:
                        raise _NewPlayer
                    if self._person is not None:  # or a fork would repeat its parent's typed cells
                        controls.forget_cached_replies(self._person)
                    self._assign(simulation, self._person)
                if not self._jobs:
                    delay = self._began + self.pace - time.monotonic()
                    if self._is_going and (delay <= 0 or self._until == self.tick + 1):
                        self._is_in_tick = True
                        break
                    self._wanted.wait(min(delay, 1) if self._is_going else 1)
                    continue
                job, future = self._jobs.popleft()
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(job(simulation))
            except Exception as error:
                future.set_exception(error)
            self.changed()
        if self._until > simulation.planned_ticks:
            controls.plan(self._until - self.tick)

    def _assign(self, simulation: Simulation, name: str | None) -> None:
        def has_left() -> bool:
            if self._is_closing:
                raise Closing
            if self._person == name and self._is_deserted():
                self._person = None
                self.tell(f"No page was open, so {name} was handed back.")
            self._has_waited = True
            return self._person != name

        self.player = None if name is None else PageInput(name, has_left, self.changed)
        controls_of(simulation).assign_person(name, self.player or NoHumanInput())
        self.changed()

    def _note(self, event: e.Event) -> None:
        match event:
            case e.TickStarted():
                self._began, self._has_open_tick = time.monotonic(), True
                self._bring_parent_to(event.tick)
            case e.CallStarted():
                if self._is_closing:
                    raise Closing
                self._calls[event.tick, event.agent, event.number] = event.agent
                self._share_budget()
            case e.CallEnded():
                self._calls.pop((event.tick, event.agent, event.number), None)
                self._has_waited = True
                self._share_budget()
            case e.CellRan() if self._has_waited and not event.sealed:
                self._listen()
            case e.TickEnded() | e.RunEnded():
                self.tick, self._speech, self._is_in_tick = event.tick, [], False
                self._has_open_tick &= isinstance(event, e.RunEnded)
                self._has_waited = False
                self._revision += 1
            case _:
                return
        self.changed()

    def _share_budget(self) -> None:
        simulation, spending = self.opened(), self._spending
        spending.note(self, simulation.summary.usage, len(self._calls))
        if has_limit(spending.limit) and (left := spending.left_for(self)) != simulation.budget:
            simulation.budget = left

    def _listen(self) -> None:
        """Find what has been said so far in this tick. It takes at most a tenth of the time."""
        if self._next_look <= (began := time.monotonic()) < self._watched_until:
            found = controls_of(self.opened()).peek_metrics().value
            if isinstance(found, p.TickMetrics) and found.scene is not None:
                self._speech = speech_of(found.scene.speech)["speech"]
            self._has_waited = False
            self._next_look = began + 10 * (time.monotonic() - began)
