"""The kernel's side of sessions: private namespaces over the shared names."""

import builtins
import sys
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

from townsim.errors import UsageError
from townsim.kernel.cells.display import SessionDisplay
from townsim.kernel.guard.enforcer import PolicyEnforcer
from townsim.kernel.guard.rules import PREIMPORTED
from townsim.kernel.skills.registry import Activation, SkillRegistry
from townsim.protocol import ORCHESTRATOR, Origin, Skill
from townsim.state.permissions.rights import CELL_MODULE, WORLD, Rights, claim, disclaim
from townsim.state.records import Encoded, EntityBase, is_entity
from townsim.state.world import is_retired, retire

# Libraries such as dataclasses look a class's module up.
sys.modules.setdefault(CELL_MODULE, ModuleType(CELL_MODULE))

_INTERACTIVE = {"help", "exit", "quit", "copyright", "credits", "license", "breakpoint", "_"}
_NOTEBOOK = {"display", "get_ipython", "__IPYTHON__"}


class SessionState:
    """What the kernel holds for one session: its rights, its variables and its active skills.

    The shared names sit among the session's builtins. So looking one up costs what it does in plain
    Python, and assigning to one only hides it from this session.
    """

    def __init__(self, rights: Rights, base: dict[str, Any]) -> None:
        self.name = rights.name
        self.rights = rights
        self.builtins = dict(base)
        self.namespace: dict[str, Any] = {"__name__": CELL_MODULE, "__builtins__": self.builtins}
        self.descriptions: dict[str, str] = {}
        """The names that were given to this session alone."""
        self.plays = False
        """Whether a simulation opened it for a character."""
        self.count = (0, 0)
        """A tick, and how many cells the session has run in it."""
        self.notices: list[str] = []
        self.moves: list[Encoded] = []
        self.cells_run = 0
        self.origins: dict[str, Origin] = {}
        self.versions: dict[str, int] = {}
        """The entry that last set or changed each variable."""
        self.skills: dict[str, Activation] = {}
        """The active skills, by name."""
        self.display = SessionDisplay()
        if rights.trusted:  # an intervention cannot import them
            self.builtins.setdefault("retire", retire)
            self.builtins.setdefault("is_retired", is_retired)
        else:
            claim(self.builtins, rights)

    def active(self, skill: Skill) -> Activation | None:
        """The skill's activation, if this very version of it is active."""
        found = self.skills.get(skill.name)
        return found if found is not None and found.digest == skill.digest else None

    def variables(self) -> dict[str, Any]:
        return {k: v for k, v in self.namespace.items() if k not in ("__name__", "__builtins__")}

    def reset(self) -> None:
        for name in self.variables():
            del self.namespace[name]
        self.descriptions, self.notices, self.moves = {}, [], []
        self.origins, self.versions, self.skills = {}, {}, {}
        self.display = SessionDisplay()
        if self.rights.me is not None:
            self.give("me", self.rights.me, "")

    def share_from(self, other: "SessionState") -> None:
        """Name the very objects that were given to another session."""
        for name, description in other.descriptions.items():
            if name in other.namespace:
                self.give(name, other.namespace[name], description)

    def give(self, name: str, value: Any, description: str) -> None:
        self.descriptions[name] = description
        self.namespace[name] = value
        if name == "me":
            self.builtins[name] = value


class SessionTable:
    """A kernel's sessions by name, with the names that all of them share."""

    character: Callable[[int], EntityBase]
    """Finds the character of a reserved session by its number."""

    def __init__(self, helpers: dict[str, Any], enforcer: PolicyEnforcer) -> None:
        self.enforcer = enforcer
        self.helpers = helpers | enforcer.checks.stand_ins
        hidden = _INTERACTIVE | _NOTEBOOK
        self.base = {name: value for name, value in vars(builtins).items() if name not in hidden}
        self.base.update(
            self.helpers, **{name: enforcer.checks.module(name) for name in PREIMPORTED}
        )
        self.shared: dict[str, Any] = {}
        self.descriptions: dict[str, str] = {}
        self.versions: dict[str, int] = {}
        self.read_only: set[tuple[str, str]] = set()
        """The session (empty if shared) and name of each read-only object."""
        self.fixed: dict[EntityBase, str] | None = None
        """The entities that those lead to, each with the name, once they have been looked for."""
        self.can_call_out = False
        self.skill_registry = SkillRegistry()
        self.all: dict[str, SessionState] = {}
        """The sessions that are open."""
        self.reserved: dict[str, int] = {}
        """The number of the character of each session that a simulation has named, open or not."""
        self.names: dict[int, str] = {}
        """The inverse of `reserved`."""
        self.in_use: dict[str, None] = {}
        """The sessions that may have changed since the last tick ended."""
        self.departed: dict[str, None] = {}
        """The names of the sessions that were freed with their characters. None is used again."""
        self._retired: list[SessionState] = []
        self.open(Rights(ORCHESTRATOR, trusted=True))

    def __getitem__(self, name: str) -> SessionState:
        if name not in self.all:
            self.require(name)
        self.in_use[name] = None
        return self.all[name]

    def get(self, name: str) -> SessionState | None:
        return self[name] if name in self.all or name in self.reserved else None

    def used(self) -> list[SessionState]:
        return [self.all[name] for name in self.in_use if name in self.all]

    def is_taken(self, name: str) -> bool:
        return any(name in x for x in (self.all, self.reserved, self.departed, [WORLD.name]))

    def reserve(self, name: str, number: int) -> None:
        self.reserved[name], self.names[number] = number, name

    def forget_freed(self, entities: Container[int]) -> list[str]:
        """Let the sessions of the characters that are not among these depart, and name them."""
        gone = [name for name, number in self.reserved.items() if number not in entities]
        for name in gone:
            del self.names[self.reserved.pop(name)]
        self.departed.update(dict.fromkeys(gone))
        return gone

    def rights_of(self, name: str) -> Rights:
        """A session's rights, for which it need not be open."""
        if name in self.reserved and name not in self.all:
            return Rights(name, self.character(self.reserved[name]))
        return self[name].rights

    def require(self, name: str | None) -> None:
        if name in self.departed:
            raise UsageError(f"{name} has left the world, and its session was freed with it.")
        if name in self.reserved and name not in self.all:
            session = self.open(self.rights_of(name))
            session.give("me", session.rights.me, "")
            session.plays = True
        if name is not None and name not in self.all:
            raise UsageError(f"there is no session named {name!r}; it may have been closed.")

    def open(self, rights: Rights) -> SessionState:
        if rights.name in self.departed:
            self.require(rights.name)
        session = self.all[rights.name] = SessionState(rights, self.base)
        self.in_use[rights.name] = None
        return session

    def close(self, name: str) -> None:
        session = self.all.pop(name, None)
        self.departed.pop(name, None)
        if session is not None:
            # A function that it wrote may live on in a shared object. It keeps no one's rights.
            session.rights.me = None
            session.namespace.clear()
            session.builtins.clear()
            session.skills, session.display = {}, SessionDisplay()
            self.skill_registry.offers.pop(name, None)
            self._retired.append(session)

    def share(self, name: str, value: Any, description: str = "") -> None:
        self.shared[name] = self.base[name] = value
        self.descriptions[name] = description
        for session in self.all.values():
            if name != "me" or name not in session.descriptions:
                session.builtins[name] = value
        self.all[ORCHESTRATOR].namespace.pop(name, None)

    def note_changed(self, session: SessionState, names: set[str], entry: int) -> None:
        for name in names:
            (session.versions if name in session.namespace else self.versions)[name] = entry
        if session.rights.trusted:
            self.fixed = None

    def shared_entities(self) -> list[EntityBase]:
        return [value for value in self.shared.values() if is_entity(value)]

    def visible(self, session: SessionState) -> list[str]:
        return list({**session.variables(), **self.shared})

    def release(self) -> None:
        self.skill_registry.close()
        for session in (*self.all.values(), *self._retired):
            disclaim(session.builtins)
