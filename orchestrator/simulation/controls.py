"""`Controls`: what a front end needs of a simulation, beyond what a user's program does."""

from townsim import protocol as p
from townsim.agents.human import HumanInput
from townsim.agents.models.base import Model
from townsim.orchestrator.simulation.events import EventStream
from townsim.orchestrator.simulation.records import RunRecorder
from townsim.orchestrator.simulation.ticks.participants import Participants
from townsim.orchestrator.simulation.ticks.tick import TickReplay
from townsim.state.permissions.rights import WORLD
from townsim.state.world import Scene


class Controls:
    """A front end's interface to an open simulation, from `controls_of`. It is not public."""

    def __init__(
        self,
        events: EventStream,
        records: RunRecorder,
        participants: Participants,
        replay: TickReplay,
    ) -> None:
        self.events = events
        self._records = records
        self._participants = participants
        self._replay = replay

    @property
    def has_file(self) -> bool:
        """Whether the run file exists. A new run's file does not, while the run is being set up."""
        return self._records.file.is_published

    @property
    def has_cached_replies(self) -> bool:
        return self._records.has_cached_replies()

    def forget_cached_replies(self, session: str) -> None:
        self._records.forget_cached_replies(session)

    @property
    def is_between_ticks(self) -> bool:
        """False if the run was reopened in the middle of a tick."""
        return self._replay.is_empty

    @property
    def shared_names(self) -> list[str]:
        """The shared names that stand for entities."""
        return list(self._records.status.metrics.roots)

    def plan(self, ticks: int) -> None:
        """Record that this many more ticks are to run, without running any."""
        self._records.plan(ticks)

    def scene(self) -> Scene | None:
        """The scene of the last whole tick."""
        return self._records.last_scene()

    def peek_metrics(self) -> p.Outcome:
        """What the end of a tick would find now."""
        return self._replay.client.ask(p.PeekMetrics())

    @property
    def participants(self) -> Participants:
        return self._participants

    def players(self) -> list[p.Player]:
        return self._participants.players()

    def model_of(self, player: p.Player) -> Model | None:
        character = self._participants.character(player.session)
        return self._participants.assignment.model_for(player, character)

    @property
    def director(self) -> Model | None:
        """The director's model, if the run has a director."""
        directions = self._records.settings.directions
        return self._participants.director().model if directions and directions[-1].goal else None

    @property
    def world_model(self) -> Model | None:
        """The model that answers `World.step()`, if the run has one."""
        return self._participants.assignment.models.get(WORLD.name)

    @property
    def max_rounds(self) -> int:
        """The most rounds that a tick can have. 1 unless `World.turn` takes `round`."""
        return self._records.settings.max_rounds if self._participants.has_rounds() else 1

    def record_models(self) -> None:
        """Have the file name the models as they are now."""
        self._records.file.set(**self._participants.assignment.record())

    def restore_models(self) -> None:
        """Have the file name the models that it named when it was opened."""
        self._records.file.set(**self._records.settings.recorded_models())

    @property
    def person(self) -> str | None:
        """The session of the character that a person plays."""
        return self._participants.human

    @property
    def has_lost_person(self) -> bool:
        """Whether that person's character had left the world when the latest tick began."""
        return self._participants.has_lost_human

    def assign_person(self, session: str | None, human_input: HumanInput) -> None:
        """Let a person play this character, or none."""
        self._participants.hand_over(session, human_input, self._records.status.entry)
