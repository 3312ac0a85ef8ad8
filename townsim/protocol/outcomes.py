"""What a kernel answers to a request."""

from typing import Any

from townsim.protocol.images import Image
from townsim.protocol.types import Data, Digests, Page, Payload, Snapshot, Tagged
from townsim.state.changes import NO_CHANGES, ChangeSet
from townsim.state.records import Encoded
from townsim.state.world import Scene


class Call(Data):
    """One call from a cell to a bridged object or function in the host."""

    bridge: str
    session: str | None
    method: str
    arguments: Payload
    text: str


class CallOut(Tagged, tag="CallOut"):
    """The calls that a cell waits for, now that it has committed its segment."""

    cell: int
    calls: list[Call]
    final: str = ""
    """The final action that ended the segment. There are then no calls to make."""


class Prompts(Tagged, tag="Prompts"):
    """The prompts that `World.step()` has for the model named `world`. It has committed nothing."""

    prompts: list[str]
    schema: str
    """As JSON, the schema of an answer, or null for text."""


class Protection(Tagged, tag="Protection"):
    """The layers of the guard that are active in a kernel."""

    layers: list[str]
    gaps: list[str]
    """What was asked for, and cannot be enforced where the kernel runs."""


class RefValue(Tagged, tag="Found"):
    """What a Ref led to: a scalar, an entity, a kept result, or something else."""

    kind: str
    value: Encoded = None
    """The scalar, or the name of the entity's class."""
    number: int = 0
    label: str = ""
    items: "list[RefValue]" = []


class Injected(Tagged, tag="Injected"):
    """What an injection created in the kernel."""

    numbers: list[int]
    """The number of each entity in the payload."""
    found: RefValue | None = None


class Player(Data):
    """A character and its session."""

    session: str
    name: str
    kinds: list[str]
    """The character's class, then its bases."""
    number: int = 0
    """The character's number as an entity."""
    is_batched: bool = False
    """Whether, if it is rule-based, its routine is for a `CallRoutines`."""


class Players(Tagged, tag="Players"):
    """The characters of a world, and which of them act in this tick."""

    everyone: list[Player]
    """For a `SelectActors`, only those who act or were asked for."""
    acting: list[str]
    """The sessions that `World.turn` named. Only those among `everyone` take a turn."""
    simultaneous: bool
    retired: list[Player] = []
    """The retired characters that the world still holds. They are not among `everyone`."""
    has_rounds: bool = False
    """Whether `World.turn` is to be asked again after each round."""
    left: list[str] = []
    """The sessions of those who have retired or left the world since the previous tick began."""
    named: int = 0
    """How many characters have had a session so far."""


class Routines(Tagged, tag="Routines"):
    """What the routines of a `CallRoutines` gave."""

    labels: list[str]
    """The names of the functions. An empty one stands for nothing to do."""
    chosen: list[int]
    """An index into `labels` for each of the first sessions. The others need an `Observe`."""


class Parameter(Data):
    """One parameter of an `ActionSpec`, with its JSON schema."""

    name: str
    schema: dict[str, Any]
    required: bool
    targets: dict[str, int] = {}
    """The entity that each of the schema's labels stands for."""
    positional: bool = False
    lasting_schema: dict[str, Any] | None = None
    """If `schema` lists the values that are allowed just now, one that holds at any time."""


class ActionSpec(Data):
    """An action that a menu offers."""

    name: str
    doc: str
    parameters: list[Parameter]
    owner: str = "me"
    number: int = 0
    kind: str = ""
    """The owner's class, unless it is a bridge."""
    possible: bool = True
    """False for one that only the `tools` interface lists, so that its tools stay the same."""


class PromptContext(Tagged, tag="Briefing"):
    """What a kernel supplies for a session's prompt."""

    reference: str = ""
    """Names, types and signatures."""
    access: str = ""
    """What can be imported, and whether there is a workspace."""
    instructions: str = ""
    observation: str = ""
    openings: list[str] = []
    """The conditional actions that are possible now."""
    offers: list[ActionSpec] = []
    routine: str = ""
    is_function: bool = False
    """Whether `routine` is only the name of a function, which the kernel holds."""
    helpers: list[str] = []
    watchable: list[str] = []
    """The world's fields that the simple form of `rest` can wait on."""
    resting: bool = False
    wakes_because: str = ""
    forgets: bool = False
    """Whether the conversation starts afresh with each observation."""
    span: int = 0
    """The ticks after which it starts afresh, if that is more than one."""
    memories: list[tuple[int, str, float]] = []
    """The tick, text and importance of each memory that the observation forms."""
    prompt: dict[str, str] = {}
    """The fields of the world's or the character's `Prompt`, if there is one."""


class Plans(Data):
    """What a cell asked its agent to do."""

    memories: list[tuple[str, float]] = []
    rest: int = 0
    has_habit: bool = False


class TickMetrics(Tagged, tag="Measures"):
    """The state hash, metrics and scene of a world at the end of a tick."""

    tick: int
    state_hash: str
    metrics: dict[str, int | float]
    done: bool
    agents: int
    roots: dict[str, int]
    """The entities that have shared names."""
    scene: Scene | None = None
    positions_changes: dict[str, tuple[float, float] | None] | None = None
    """In place of a large scene's `positions`, how they differ from those of the tick before."""
    values_changes: dict[str, float | str | None] | None = None
    """The same for its `values`."""


class Failure(Data):
    """The error that ended a request."""

    kind: str
    message: str
    line: int | None = None
    stopped: bool = False
    """It ran out of time or memory, or its kernel died. Such an entry is never run again."""
    method: str = ""
    """The action, bridged method or function whose call raised it."""


Value = (
    CallOut
    | RefValue
    | Injected
    | Payload
    | Players
    | Prompts
    | Routines
    | PromptContext
    | TickMetrics
    | Snapshot
    | Page
    | Protection
)


class Outcome(Data):
    """The answer to any request: its output, its effects, and a value or a failure."""

    failure: Failure | None = None
    output: str = ""
    effects: ChangeSet = NO_CHANGES
    finished: bool = False
    viewer: int | None = None
    """Whose private fields the author may see: 0 for nobody's, None for everybody's."""
    unprotected: list[str] = []
    plans: Plans | None = None
    value: "Value | None" = None
    moves: int = 0
    """For a sealed cell, how many moves its session has now chosen."""
    digests: Digests | None = None
    """What changed in a tick. For a `Verify` or a `Redo`, those of its digests that now differ."""
    warnings: list[str] = []
    """What the world's author should know. No agent sees it, and no replay compares it."""
    figures: list[Image] = []
    other_changes: list[tuple[int, str]] = []
    """The exceptions to `viewer`: others' fields that were in sight, and its own hidden ones."""
    other_reads: list[tuple[int, str]] = []
    answers: list[str] = []
    """What the author's actions answered in their own words."""
    is_answered: bool = False
    """Whether the answers stand for all the changes."""
