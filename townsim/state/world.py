"""`World` and `Character`, the entities that a simulation knows, and a tick's `Scene`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args

from townsim.errors import Refused
from townsim.state.codec.encoding import added_field, is_scalar
from townsim.state.entity import Entity, brief
from townsim.state.fields import Field, Options
from townsim.state.grid import Grid
from townsim.state.permissions.access import check_read, require_trust
from townsim.state.permissions.disguise import is_stranger
from townsim.state.records import EntityBase, record_of
from townsim.state.schema import schema_of, shown_class

MAX_OBSERVATION = 2_000
"""Characters in the default observation."""
Helper = Literal["rest", "memory", "llm_query"]
HELPERS: tuple[Helper, ...] = get_args(Helper)
SETTINGS = ("simultaneous", "agent_helpers")
"""The fields of every World that are no business of its agents."""
RETIRED = "_retired_"
"""The name under which a character's retirement is stored."""
_KINDS = (
    *("houses", "shop", "inn", "market", "school", "hall", "office", "factory", "hospital"),
    *("square", "park", "forest", "farm", "docks", "wall", "plot"),
)
_WEATHERS = ("clear", "cloud", "rain", "storm", "snow")


@dataclass(frozen=True, kw_only=True)
class Scene:
    """One tick as `World.scene()` draws it. Agents never see it."""

    headline: str = ""
    """The time, the weather, the phase: one line."""
    places: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each place's name and position. x grows to the right and y downwards."""
    streets: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of places that are joined."""
    people: dict[str, str] = field(default_factory=dict)
    """Each character's name and the place where it is."""
    speech: list[tuple[str, str]] = field(default_factory=list)
    """Who spoke in this tick, and the words."""
    news: list[str] = field(default_factory=list)
    """What happened in this tick that belongs in the story of the run."""
    grid: Grid | None = added_field(None)
    """A grid to draw, with every entity that has a field `pos` on it."""
    positions: dict[Any, tuple[float, float]] | None = added_field(None)
    """Where each entity or name is, in place of the fields `pos`. It needs no grid."""
    network: Any = added_field(None)
    """A networkx graph of entities or names, or a dict from each to those that it is tied to."""
    colour: str | None = added_field(None)
    """The field of the characters by which they are coloured."""
    values: dict[str, float | str] | None = added_field(None)
    """Each character's value in that field. The simulation fills it in."""
    kinds: dict[str, str] | None = added_field(None)
    """What each place is drawn as, such as "houses", "shop" or "park"."""
    river: list[tuple[float, float]] | None = added_field(None)
    """The points through which a river runs, on the scale of `places`."""
    flooded: list[str] | None = added_field(None)
    """The places that are under water."""
    hour: float | None = added_field(None)
    """The time of day, from 0 to 24."""
    weather: str | None = added_field(None)
    """One of "clear", "cloud", "rain", "storm" and "snow"."""

    def __post_init__(self) -> None:
        for kind in (self.kinds or {}).values():
            if kind not in _KINDS:
                raise ValueError(f"a place's kind is one of {', '.join(_KINDS)}; not {kind!r}")
        for place in (*(self.kinds or ()), *(self.flooded or ())):
            if place not in self.places:
                raise ValueError(f"kinds and flooded must name the scene's places, not {place!r}")
        if self.weather not in (None, *_WEATHERS):
            raise ValueError(f"weather is one of {', '.join(_WEATHERS)}; not {self.weather!r}")
        if self.hour is not None and not 0 <= self.hour <= 24:
            raise ValueError(f"hour is a number from 0 to 24, not {self.hour!r}")


class _Clock(Field):
    """The field `World.tick`. Only the kernel moves it, and reads of it are not recorded."""

    reserved = True

    def __get__(self, entity: EntityBase | None, owner: type | None = None) -> Any:
        return self if entity is None else record_of(entity).values.get(self.name, 0)

    def __set__(self, entity: EntityBase, value: Any) -> None:
        record = record_of(entity)
        if record.store is not None and self.name in record.values:
            raise Refused(f"{record.kind}.tick is moved by the simulation alone.")
        super().__set__(entity, value)


class _Retirement(Field):
    """The mark of a retired character. Others lack it, so that it is in no other's state hash."""

    role = "marks"
    reserved = True

    def __get__(self, entity: EntityBase | None, owner: type | None = None) -> Any:
        if entity is None:
            return self
        record = record_of(entity)
        if record.store is not None:
            check_read(record, self.name, False)
        return self.name in record.values


class World(Entity):
    """The root entity. Cells know it as `world`, and by its class's name in snake case."""

    tick: int = 0
    simultaneous: bool = False
    """While true, no one sees this tick's moves before all have chosen."""
    agent_helpers: tuple[Helper, ...] = HELPERS
    """The built-in helpers that agents have. Leave out one that would confound an experiment."""

    def __new__(cls, /, *args: Any, **fields: Any) -> Self:
        world = super().__new__(cls)
        store = record_of(world).store
        if store is not None and store.world is None:
            store.world = world
        return world

    def setup(self, agents: int) -> None:
        """Create the characters and all else. A default for `agents` is the world's usual size."""

    if TYPE_CHECKING:  # an override may take `round` or not

        def turn(self, *args: Any, **kwargs: Any) -> Iterable[Character] | Character | None: ...
    else:

        def turn(self):
            """Who acts in this tick. None means everyone; the others cost no model call.

            If it takes a parameter named `round`, it is asked for round 0, 1 and so on, until it
            names no one. After round 0, None means no one.
            """
            return None

    def step(self) -> None:
        """Move the world on, at the end of each tick. It may call `townsim.llm_query`."""

    def done(self) -> bool:
        """Whether the run is over."""
        return False

    def metrics(self) -> Mapping[str, float]:
        """Numbers to record after each tick.

        In an override's docstring, a line `name: text` describes that metric in reports.
        """
        return {}

    def scene(self) -> Scene | None:
        """What to show to people who watch the run."""
        return None


World.tick = _Clock(World, "tick", int, Options(0))  # type: ignore[assignment]


class Character(Entity):
    """An entity that an agent plays. Its actions are for that agent alone."""

    _is_character: ClassVar[bool] = True
    forgets: ClassVar[bool | int] = False
    """If true, its agent keeps no conversation between ticks: `observe()` is all that it knows.

    With a number, the conversation starts afresh after each span of that many ticks.
    """
    name: str

    def instructions(self) -> str:
        """The persona that the agent is given."""
        known = shown_class(type(self)) if is_stranger(self) else type(self)
        for cls in known.__mro__:
            if (doc := vars(cls).get("__doc__")) and cls not in Character.__mro__:
                return f"You are {self.name}. {_cleaned(doc)}".strip()
        return f"You are {self.name}."

    def observe(self) -> str:
        """What the agent is told in this tick. It may call `townsim.remember`.

        It has the character's own rights, or the world's if an override is marked `@view`.
        """
        lines = []
        if own := [f"{name}={_told(getattr(self, name))}" for name in _own_fields(type(self))]:
            lines.append(f"You: {', '.join(own)}")
        store = record_of(self).store
        if store is not None and store.world is not None:
            world = record_of(store.world)
            kind: type = type(world.entity)
            facts = [
                f"{name}={_told(getattr(world.entity, name))}"
                for name in _public_fields(kind)
                if is_scalar(world.values[name])
            ]
            lines.append(f"{world.label}: {', '.join(facts)}")
        room = MAX_OBSERVATION // 2 - 1
        return "\n".join([line if len(line) <= room else line[: room - 1] + "…" for line in lines])

    def spoken_to(self) -> bool | None:
        """Whether to wake it from a rest. None leaves it to the rule: whether another character has
        changed one of its text or container fields.
        """
        return None

    def routine(self) -> str | Callable[[], object] | None:
        """What the character does when it has no model: a cell's code, or a function to call.

        The function takes no arguments, and runs as a cell does, with the character's rights.
        """
        return ""


setattr(Character, RETIRED, _Retirement(Character, RETIRED, bool, Options(False)))


def retire(character: Character) -> None:
    """End a character's turns for good. It stays an entity, which fields and logs may still name.

    Like any change, this is undone if the action or hook that makes it fails.
    """
    require_trust("retire a character")
    if not is_retired(character):
        setattr(character, RETIRED, True)


def is_retired(character: Character) -> bool:
    """Whether `retire` has ended this character's turns."""
    if not isinstance(character, Character):
        raise TypeError(f"only a Character can retire, not {brief(character)}")
    return bool(getattr(character, RETIRED))


def has_retired(entity: EntityBase | None) -> bool:
    """`is_retired` for the kernel's own checks, which are not to be recorded as reads."""
    return entity is not None and RETIRED in record_of(entity).values


_cleaned = lru_cache(inspect.cleandoc)


@lru_cache(maxsize=256)
def _own_fields(cls: type) -> list[str]:
    schema = schema_of(cls)
    return [name for name in schema.fields if name != "name" and name not in schema.hidden]


@lru_cache(maxsize=256)
def _public_fields(cls: type) -> list[str]:
    fields = schema_of(cls).fields
    return [name for name in fields if not fields[name].private and name not in SETTINGS]


def _told(value: Any) -> str:
    if type(value) is str:
        return repr(value if len(value) <= 300 else value[:299] + "…")
    return repr(value) if type(value) is int and abs(value) < 10**18 else brief(value)
