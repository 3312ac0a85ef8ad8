"""`Simulation`: a world, an agent for each character, and the ticks that move them."""

import copy
import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

from townsim.agents.agent import check_count
from townsim.agents.mind import Interface, Mind, check_interface, complete
from townsim.agents.model import Reply, Request, Usage
from townsim.errors import ModelError, ModelUnavailable, UsageError, WorldError
from townsim.kernel import protocol as p
from townsim.kernel.compiling import compile_cell
from townsim.kernel.limits import Limits
from townsim.orchestrator.casting import Casting, ModelChoice
from townsim.orchestrator.lockstep import Lockstep, Seat, hook_value, opening_words
from townsim.orchestrator.reports import Summary, TickReport
from townsim.orchestrator.settings import check_world, checked_settings, usual_size
from townsim.orchestrator.tape import Tape
from townsim.runtime.ref import Address
from townsim.runtime.runtime import BackendName, Runtime
from townsim.state.scalars import valid_text
from townsim.state.storage import snake_case
from townsim.state.world import World


class Simulation:
    """Runs a world tick by tick.

    `model` is one model for everyone, a mapping from character name or class, or a function of the
    character. A character with no model is rule-based: it sends the code of its `routine()`.
    """

    def __init__(
        self,
        world: type[World],
        *,
        agents: int | None = None,
        model: ModelChoice = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        interface: Interface = "code",
        max_steps: int = 3,
        backend: BackendName = "ray",
        address: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        check_world(world)
        check_interface(interface)
        check_count("max_steps", max_steps)
        agents = usual_size(world) if agents is None else agents
        check_count("agents", agents)
        fields = checked_settings(world, settings or {})
        self._casting = Casting(model)
        self._seed = seed
        self._interface = interface
        self._max_steps = max_steps
        self._interventions: dict[int, list[str]] = defaultdict(list)
        self._seats: dict[str, Seat] = {}
        self._counts: Counter[str] = Counter()
        self._usage = Usage()
        self._replies: dict[tuple[str, int], Reply | ModelError] = {}
        self.runtime = Runtime(backend, address=address, seed=seed, limits=limits)
        self._link = self.runtime._link
        self._tape = Tape(self._link.engine)
        try:
            self._set_up(world, agents, fields)
        except BaseException:
            self.close()
            raise

    def _set_up(self, world: type[World], agents: int, fields: dict[str, Any]) -> None:
        link = self._link
        name = link.cargo.catalog.name_of(world) or world.__name__
        setup = link.send(fields, lambda parcel: p.Setup(name, agents, parcel))
        hook_value(setup, type(None))
        self._setup_output = setup.outcome.output
        cast, survey = link.engine.submit([p.Cast(ask_turn=False), p.Survey()])
        self._players = hook_value(cast, p.Players).everyone
        self._casting.check(self._players)
        self._measures = hook_value(survey, p.Measures)
        label = snake_case(world.__name__)
        self.world: Any = Address(link, ("name", label, ""), label).get()
        """A live `Ref` to the world."""

    @property
    def tick(self) -> int:
        """How many ticks have been completed."""
        return self._measures.tick

    @property
    def summary(self) -> Summary:
        return Summary(
            ticks=self.tick,
            agents=self._measures.agents,
            cells=self._counts["cells"],
            failed_cells=self._counts["failed_cells"],
            problems=self._counts["problems"],
            usage=self._usage,
            state_hash=self._measures.state_hash,
            metrics=self._measures.metrics,
            done=self._measures.done,
        )

    def at(self, tick: int, code: str) -> None:
        """Have the orchestrator run `code` at the start of a tick. If it fails, the run stops."""
        check_count("an intervention's tick", tick, self.tick + 1)
        try:
            compile_cell(valid_text(code))
        except (SyntaxError, ValueError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"the code for tick {tick} is not valid Python: {cause}.") from None
        self._interventions[tick].append(valid_text(code))

    def run(self, ticks: int, *, on_tick: Callable[[TickReport], object] | None = None) -> Summary:
        """Run this many more ticks, or until the world is done.

        After an error or Ctrl-C, calling it again carries on where the tick was interrupted.
        """
        check_count("ticks", ticks, 0)
        for _ in range(ticks):
            if self._measures.done:
                break
            report = self._play()
            if on_tick is not None:
                on_tick(report)
        return self.summary

    def prompt(self, name: str) -> Request:
        """What a character's model would be asked if the next tick began now. Nothing is called."""
        players = {player.session: player for player in self._players}
        if name not in players:
            near = difflib.get_close_matches(name, players, n=3, cutoff=0.4) or list(players)[:3]
            raise UsageError(f"there is no character named {name!r}. Try: {', '.join(near)}.")
        outcome = self._link.engine.ask(p.Describe(name, self._interface, next_tick=True))
        if not isinstance(outcome.value, p.Briefing):
            raise WorldError(outcome.failure and outcome.failure.message)
        seat = self._seats.get(name)
        mind = copy.copy(seat.mind) if seat else Mind(name, self._interface)
        mind.tell(opening_words(self.tick + 1, outcome.value))
        return mind.request(outcome.value)

    def _play(self) -> TickReport:
        """The seats are replaced only when the tick is whole, so that it can start again."""
        tick = self.tick + 1
        seats: dict[str, Seat] = {}
        calls: Counter[str] = Counter()

        def seat_all(players: p.Players) -> dict[str, Seat]:
            self._players = players.everyone
            acting = set(players.acting)
            for player in players.everyone:
                seat = self._seat(player)
                busy = seat.model is not None and seat.name in acting
                seats[seat.name] = replace(seat, mind=copy.copy(seat.mind)) if busy else seat
            return seats

        async def ask(seat: Seat, request: Request) -> Reply:
            calls[seat.name] += 1
            return await self._reply(seat, calls[seat.name], request)

        self._tape.rewind()
        lockstep = Lockstep(self._tape, ask, tick=tick, seed=self._seed, max_steps=self._max_steps)
        report, self._measures = lockstep.play(self._interventions.get(tick, ()), seat_all)
        usage = sum((r.usage for r in self._replies.values() if isinstance(r, Reply)), Usage())
        self._seats.update(seats)
        self._replies.clear()
        self._tape.clear()
        self._counts["cells"] += len(report.cells)
        self._counts["failed_cells"] += sum(not cell.ok for cell in report.cells)
        self._counts["problems"] += len(report.problems)
        output, self._setup_output = self._setup_output + report.output, ""
        return replace(report, usage=usage, output=output)

    def _seat(self, player: p.Player) -> Seat:
        name = player.session
        if name not in self._seats:
            me = Address(self._link, ("name", "me", name), "me")
            model = self._casting.model_for(player, me.get)
            self._seats[name] = Seat(name, model, Mind(name, self._interface))
        return self._seats[name]

    async def _reply(self, seat: Seat, number: int, request: Request) -> Reply:
        assert seat.model is not None
        key = (seat.name, number)
        if key not in self._replies:
            try:
                reply = self._replies[key] = await complete(seat.model, request)
                self._usage += reply.usage
            except ModelUnavailable:
                raise
            except ModelError as error:
                self._replies[key] = error
        result = self._replies[key]
        if isinstance(result, ModelError):
            raise result
        return result

    def close(self) -> None:
        self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()
