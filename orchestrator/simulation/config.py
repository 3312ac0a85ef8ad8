"""A simulation's configuration: its stored settings, who has which model, and their checks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self

import msgspec

from townsim.agents.conversation import AgentConfig
from townsim.agents.interfaces import Interface
from townsim.agents.memory import Memory
from townsim.agents.models.base import Model, check_model
from townsim.agents.models.reply_cap import ReplyCapModel
from townsim.agents.models.spec import ModelSpec, RecordedModel, spec_of
from townsim.errors import UsageError
from townsim.kernel.cells.compile import compile_cell
from townsim.orchestrator.simulation.ticks.director import DIRECTOR, Direction
from townsim.protocol import Player
from townsim.protocol.types import Limits
from townsim.state.arguments import TypeCheck
from townsim.state.codec.encoding import valid_text
from townsim.state.entity import no_such_field
from townsim.state.fields import Field
from townsim.state.permissions.rights import WORLD
from townsim.state.schema import known_classes, schema_of
from townsim.state.world import Character, World
from townsim.util import did_you_mean, signature_of

DEFAULT_AGENTS = 10
DEFAULT_ROUNDS = 20

ModelChoice = Model | Mapping[Any, Model | None] | Callable[[Any], Model | None] | None
Schedule = Literal["lockstep", "sequential", "free"]
Recording = Literal["full", "light"]


class Exclusion(msgspec.Struct, omit_defaults=True):
    """What a fork leaves out of its parent: one cell, or all of an agent's later turns.

    A cell is known by its place in its author's tick, as a fork numbers its entries anew.
    """

    agent: str
    tick: int
    """The cell's tick. For an agent, the first tick in which it has no turn."""
    cell: int | None = None
    """The cell's number in the parent. None for an agent."""
    kind: str = ""
    """The cell's kind of entry. Empty for an edit that no tick ran."""
    index: int = 0


class MemorySettings(msgspec.Struct):
    """What a run file keeps of a `Memory`. Of an embedder, it keeps only that there was one."""

    recalled: int
    reflect_after: int | float | None
    embedder: bool

    @classmethod
    def of(cls, memory: Memory) -> Self:
        return cls(memory.recalled, memory.reflect_after, memory.embedder is not None)

    def restore(self) -> Memory:
        embedder = _lost_embedder if self.embedder else None
        return Memory(recalled=self.recalled, reflect_after=self.reflect_after, embedder=embedder)


def _lost_embedder(texts: list[str]) -> None:
    raise UsageError("this run had an embedder, so give memory=Memory(embedder=...) again")


class RunSettings(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A simulation's rows in its file's `settings` table. The field names are the stored keys."""

    kind: Literal["simulation"]
    seed: int
    limits: Limits
    backend: str
    """The backend on which the run began."""
    agents: int
    fields: dict[str, Any]
    """The world's settings, as `plain_settings` gives them."""
    interface: Interface
    context: int
    memory: MemorySettings
    max_steps: int
    planned_ticks: int
    schedule: Schedule
    notes: dict[str, Any]
    max_rounds: int = DEFAULT_ROUNDS
    record: Recording = "full"
    world: str = ""
    """The world's class, as `module:Name`. Empty until the world is set up."""
    models: dict[str, ModelSpec | None] | None = None
    """The models that the file named when it was opened. None in a new run."""
    models_by_function: bool = False
    person: str | None = None
    """The session of the character that a person played when the file was opened."""
    directions: list[Direction] = []
    left_out: list[Exclusion] = []

    @classmethod
    def read(cls, stored: Mapping[str, Any], path: object) -> Self:
        try:
            # Not defaults of the fields, or a new run would not store them.
            return msgspec.convert({"schedule": "lockstep", "notes": {}, **stored}, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path} holds settings that cannot be read: {error}.") from None

    def agent_config(self, memory: Memory | None) -> AgentConfig:
        """The configuration of every character's agent. `memory` replaces the stored one."""
        return AgentConfig(
            interface=self.interface,
            context=self.context,
            memory=self.memory.restore() if memory is None else memory,
            notes=self.notes,
        )

    def recorded_models(self) -> dict[str, Any]:
        """The models that the file named when it was opened, as `ModelAssignment.record` gives."""
        if self.models is None:
            return {}
        return {"models": self.models, "models_by_function": self.models_by_function}

    def direction_at(self, tick: int) -> Direction | None:
        """The director's instructions, or None unless the director looks in this tick."""
        given = [direction for direction in self.directions if direction.since <= tick]
        due = given and given[-1].goal and (tick - given[-1].since) % given[-1].every == 0
        return given[-1] if due else None


def _recorded_model(spec: ModelSpec, *, format_1: bool) -> Model:
    """A run's model. If it has the default reply cap, that is raised when it is seen to reason."""
    model = RecordedModel(spec, format_1=format_1)
    return ReplyCapModel(model, spec) if "reasons" in spec else model


class ModelAssignment:
    """Which model plays which character.

    A mapping's keys are names, classes or names of classes. The most specific key wins.
    """

    def __init__(self, choice: "ModelChoice | ModelAssignment") -> None:
        self._function: Callable[[Any], Model | None] | None = None
        self.models: dict[str, Model | None] = {}
        if isinstance(choice, ModelAssignment):
            self._function, self.models = choice._function, choice.models
        elif isinstance(choice, Mapping):
            self.models = {_key(key): model for key, model in choice.items()}
        elif callable(choice) and not hasattr(choice, "complete"):
            self._function = choice
        else:
            self.models = {Character.__name__: choice}  # type: ignore[dict-item]
        for model in self.models.values():
            if model is not None:
                check_model(model)

    @classmethod
    def recorded(
        cls, settings: Mapping[str, Any], build: Callable[[ModelSpec], Model] | None = None
    ) -> Self:
        build = build or partial(_recorded_model, format_1=settings.get("rules") == 1)
        specs = {repr(spec): spec for spec in settings["models"].values() if spec}
        built = {text: build(spec) for text, spec in specs.items()}
        assignment = cls({key: built.get(repr(spec)) for key, spec in settings["models"].items()})
        assignment._function = _lost_function if settings["models_by_function"] else None
        return assignment

    @property
    def is_by_function(self) -> bool:
        return self._function is not None

    def record(self) -> dict[str, Any]:
        models = {key: spec_of(model) for key, model in self.models.items()}
        return {"models": models, "models_by_function": self._function is not None}

    def check(self, players: list[Player], also: Mapping[str, object]) -> None:
        """Refuse a misspelt key, which would quietly leave a character rule-based."""
        known = {name for player in players for name in (player.name, *player.kinds)}
        known.update(
            also,
            [DIRECTOR, WORLD.name],
            (cls.__name__ for cls in known_classes() if issubclass(cls, Character)),
        )
        for key in self.models.keys() - known:
            hint = did_you_mean(key, sorted(known))
            raise UsageError(f"a model is given for {key}, which is no character or kind.{hint}")

    def model_for(self, player: Player, character: Callable[[], Any]) -> Model | None:
        if self._function is None:
            keys = (key for key in (player.name, *player.kinds) if key in self.models)
            return self.models.get(next(keys, ""))
        if player.session not in self.models:
            model = self._function(character())
            if model is not None:
                check_model(model)
            self.models[player.session] = model
        return self.models[player.session]


def _lost_function(character: Any) -> None:
    raise UsageError(
        f"a function chose this run's models, and {character.name} is new. Give the model again."
    )


def _key(key: object) -> str:
    if isinstance(key, type) and issubclass(key, Character):
        return key.__name__
    if not isinstance(key, str):
        raise UsageError(f"{key!r} is neither a character's name nor a Character class.")
    return key


def check_world(world: object) -> None:
    if not (isinstance(world, type) and issubclass(world, World)):
        instead = "Pass the class itself" if isinstance(world, World) else "Subclass townsim.World"
        raise UsageError(f"a simulation needs a World class, not {world!r:.60}. {instead}.")


def usual_size(world: type[World]) -> int:
    """The number of agents when none is given: the default of the world's own `setup`."""
    parameters = list(signature_of(world.setup).parameters.values())
    default = parameters[1].default if len(parameters) > 1 else None
    return default if type(default) is int else DEFAULT_AGENTS


def settable_field(world: type[World], name: str) -> Field:
    field = schema_of(world).fields.get(name)
    if field is None:
        raise UsageError(no_such_field(world, name))
    if name == "tick":
        raise UsageError("tick cannot be set: a run starts at 0.")
    return field


def checked_settings(world: type[World], settings: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        hint = settable_field(world, name).hint
        try:
            checked[name] = value if isinstance(hint, str) else TypeCheck(hint)(value)
        except TypeError as error:
            raise UsageError(f"{world.__name__}.{name} {error}.") from None
    for name, field in schema_of(world).fields.items():
        if field.required and name not in checked:
            raise UsageError(f"{world.__name__}.{name} has no default, so it needs a setting.")
    return checked


def checked_code(code: str, purpose: str) -> str:
    if not isinstance(code, str):
        raise UsageError(f"the code {purpose} must be text, not {type(code).__name__}.")
    try:
        compile_cell(valid_text(code))
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise UsageError(f"the code {purpose} is not valid Python: {cause}.") from None
    return valid_text(code)


def plain_settings(settings: dict[str, Any]) -> Any:
    """A world's settings as JSON, for readers of the file. The values travel in the Setup entry."""

    def plain(value: Any) -> Any:
        try:
            return msgspec.json.decode(msgspec.json.encode(value, enc_hook=repr))
        except (TypeError, ValueError, RecursionError):
            return f"<{type(value).__name__}>"

    return {name: plain(value) for name, value in settings.items()}
