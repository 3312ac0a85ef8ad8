"""Knows a world's characters, names their sessions, and lists them for the host."""

from collections.abc import Iterable

from townsim.kernel.sessions import SessionTable
from townsim.protocol import Player
from townsim.state.census import Census
from townsim.state.codec.encoding import valid_text
from townsim.state.entity import RULE_BASED
from townsim.state.schema import true_name
from townsim.state.store import Store
from townsim.state.world import RETIRED, Character


class Roster:
    """The characters that are in a world, by number. It is kept up from what changes."""

    def __init__(self, store: Store, sessions: SessionTable) -> None:
        self.store, self.sessions = store, sessions
        self.census = Census(store)
        """All that the world and the shared names lead to."""
        self.living: set[int] = set()
        self.retired: set[int] = set()
        self._unnamed: set[int] = set()
        self._left: set[int] = set()
        self._changed = self.census.watch()
        self._kinds: dict[type, list[str]] = {}
        sessions.character = store.entity

    def update(self) -> None:
        assert self.store.world is not None
        self.census.update([self.store.world, *self.sessions.shared_entities()])
        members, records, names = self.census.members, self.store.records, self.sessions.names
        for number in self._changed:
            if number not in members:
                if number in self.living:
                    self._left.add(number)
                self.living.discard(number)
                self.retired.discard(number)
                self._unnamed.discard(number)
            elif RETIRED in (record := records[number]).values:
                self.retired.add(number)
                self._left.add(number)
                self.living.discard(number)
                if number not in names:
                    self._unnamed.add(number)
            elif number not in self.living and isinstance(record.entity, Character):
                self.living.add(number)
                if number not in names:
                    self._unnamed.add(number)
        self._changed.clear()

    def name_newcomers(self) -> None:
        """Give each new character the name of its session, which is opened once it is needed."""
        sessions = self.sessions
        for record in self.census.records(self._unnamed):
            if record.number not in sessions.names:
                name = valid_text(record.label)
                self.store.note_unsaved(record.number)
                sessions.reserve(
                    f"{name}#{record.number}" if sessions.is_taken(name) else name, record.number
                )
        self._unnamed.clear()

    def take_leavers(self) -> list[str]:
        """The sessions of those who have retired or left the world since this was last asked."""
        left, self._left = self._left - self.living, set()
        return [name for number in sorted(left) if (name := self.sessions.names.get(number))]

    def players(self, numbers: Iterable[int], batched: set[str]) -> list[Player]:
        """These characters, oldest first. `batched` has the classes of `Player.is_batched`."""
        found, names = [], self.sessions.names
        for record in self.census.records(numbers):
            if (kinds := self._kinds.get(cls := type(record.entity))) is None:
                kinds = self._kinds[cls] = _kinds(cls)
            session, name = names[record.number], record.values["name"]
            name = session if name == session else valid_text(str(name))
            found.append(Player(session, name, kinds, record.number, kinds[0] in batched))
        return found


def _kinds(cls: type) -> list[str]:
    """The names of the classes by which a character can be given a model, its own first."""
    bases = [base for base in cls.__mro__ if issubclass(base, Character)]
    last = next((at for at, base in enumerate(bases) if RULE_BASED in vars(base)), len(bases))
    return [true_name(base) for base in bases[: last + 1]]
