"""The messages between a host and its kernel. All are plain data.

An `Entry` is an input that the journal numbers and keeps, so its fields are part of the run file's
format: add to them, with defaults, but never rename one. A `Query` changes nothing.
"""

import sys
from typing import Any, NamedTuple

import msgspec

from townsim.kernel.guard.policy import Policy
from townsim.kernel.limits import Limits
from townsim.state.changes import NO_CHANGES, ChangeSet
from townsim.state.scene import Scene
from townsim.state.storage import Encoded

ORCHESTRATOR = "orchestrator"
ANSWER = "__answer__"
"""The session variable that holds what `finish` was given."""
HABIT, UNTIL = "__habit__", "__until__"
"""Those that hold what `rest` was given."""
HABIT_CELL = "habit()"
OVERRULED = "Overruled"
"""The failure of an entry that succeeded both times that it ran, but with other changes."""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Data(msgspec.Struct, omit_defaults=True):
    pass


class Tagged(Data, tag=True):
    pass


class Parcel(Tagged, dict=True):
    """Named values on their way in or out."""

    data: bytes
    buffers: list[bytearray] = []
    entities: list[tuple[str, dict[str, Encoded]]] = []
    """The class and fields of each entity that travels by value. The first is number -1."""
    python: str = ""
    """The Python that wrote `data`, if there is bytecode in it."""
    unsaved: list[str] = []
    """The values that only an inline kernel could be given."""
    code: list[str] = []
    """The functions and classes in `data` that the kernel has from no host. It is only a label."""


class Source(Data):
    name: str
    text: str
    path: str
    is_package: bool = False
    edited: bool = False
    """Whether the file has changed since the run began, and so perhaps since it was imported."""


class Skill(Data):
    digest: str
    name: str
    description: str
    instructions: str
    files: dict[str, bytes] = {}
    untrusted: bool = False
    """Whether an agent may have written its code, which is then checked and run like a cell."""


class SkillOffer(Data):
    digests: dict[str, str] = {}
    """By the skill's name."""
    folder: str = ""
    """Where the host keeps the skills that are saved."""


class Config(Data):
    seed: int
    limits: Limits
    paths: list[str] = []
    policy: Policy = Policy()
    folder: str = ""
    """The host's working folder."""


class Entry(Tagged):
    pass


class Define(Entry, dict=True):
    """The user's code: modules as source, and classes that have no module by value."""

    modules: list[Source] = []
    classes: Parcel | None = None
    names: list[str] = []
    """What `classes` holds."""
    replaces: bool = False
    """Whether this is newer code for a run that had begun, to be loaded ahead of the older."""
    skills: list[Skill] = []


class OfferSkills(Entry):
    """Add to the skills of a session, or of all the characters of a simulation."""

    session: str | None
    digests: list[str] = []
    folder: str = ""


class SkillSaved(Entry):
    """Offer a new skill to all who have the same folder as this session."""

    session: str | None
    digest: str


class Inject(Entry):
    name: str
    values: Parcel
    session: str | None = None
    description: str = ""
    read_only: bool = False


class Method(Data):
    name: str
    parameters: list[tuple[str, int, str, str]]
    """The name, kind, annotation and default of each."""
    returns: str
    doc: str


class Bridge(Entry):
    """Give a name to an object or function that stays in the host."""

    name: str
    kind: str
    """The object's class. Empty for a function."""
    methods: list[Method]
    session: str | None = None
    description: str = ""
    is_database: bool = False


class Table(NamedTuple):
    rows: list[Any]
    description: list[tuple[Any, ...]] | None
    rowcount: int
    lastrowid: Any


class Call(Data):
    bridge: str
    session: str | None
    method: str
    arguments: Parcel
    text: str


class CallOut(Tagged):
    """A cell has committed its segment, and waits for these calls."""

    cell: int
    calls: list[Call]


class Result(Data):
    value: Parcel | None = None
    error: str = ""
    message: str = ""


class Answer(Entry):
    """Lets a waiting cell run its next segment. With no results, it ends the cell."""

    session: str
    cell: int
    results: list[Result] = []
    scheduled: bool = False


class OpenSession(Entry):
    session: str
    values: Parcel
    admin: bool = False


class CloseSession(Entry):
    session: str
    reset: bool = False
    """Only drop its variables."""


class Cell(Entry):
    session: str
    source: str
    targets: dict[str, int] = {}
    """Entities that the source knows by these names, for this cell only."""
    scheduled: bool = False
    """Whether a simulation's tick ran it, as a turn or an intervention."""
    sealed: bool = False
    """Keep the cell's actions for `Reveal`, and leave the world as it is."""
    of_agent: bool = False
    """Whether an agent with a model waits for it, and will serve its helpers."""
    fresh: bool = False
    """Start without the variables of earlier cells."""
    habit: bool = False
    """Let it know the function that was given to `rest` as `habit`."""


class Reveal(Entry):
    """Make the moves that a session's sealed cells chose."""

    session: str
    source: str


class RefCell(Entry):
    """An assignment or a call through a Ref."""

    source: str
    values: Parcel
    released: list[int] = []


class Setup(Entry):
    world: str
    agents: int
    settings: Parcel


class BeginTick(Entry):
    pass


class Cast(Entry):
    """Give every character a session, and ask the world who acts."""

    ask_turn: bool = True


class Observe(Entry):
    session: str
    interface: str
    """`routine`, `code` or `choice`: what the character is going to need."""
    again: bool = False
    """For a further step in the same tick, which needs the actions but no new observation."""
    resting_since: int | None = None
    """For a character that rests, the entry of its previous observation."""


class Step(Entry):
    pass


class Survey(Entry):
    """Check the world's laws and measure it."""


class Query(Tagged):
    pass


class Look(Query):
    question: str
    values: Parcel


class Retrieve(Query):
    values: Parcel


class Describe(Query):
    session: str
    interface: str
    tick: int | None = None
    """Observe too, as if this tick had begun."""


class Glance(Query):
    """What a `Survey` would find now."""


class Who(Query):
    """The characters that are in the world."""


class Protections(Query):
    """Which layers of the guard are active."""


class Protection(Tagged):
    layers: list[str]
    gaps: list[str]
    """What was asked for, and cannot be enforced where the kernel runs."""


class Found(Tagged):
    """What a Ref led to: a scalar, an entity, a kept result, or something else."""

    kind: str
    value: Encoded = None
    """The scalar, or the name of the entity's class."""
    number: int = 0
    label: str = ""
    items: "list[Found]" = []


class Injected(Tagged):
    numbers: list[int]
    """The number of each entity in the parcel."""
    found: Found | None = None


class Player(Data):
    session: str
    name: str
    kinds: list[str]
    """The character's class, then its bases."""


class Players(Tagged):
    everyone: list[Player]
    acting: list[str]
    simultaneous: bool


class Parameter(Data):
    name: str
    schema: dict[str, Any]
    required: bool
    targets: dict[str, int] = {}
    """The entity that each of the schema's labels stands for."""
    positional: bool = False


class Offer(Data):
    """An action that can be chosen now."""

    name: str
    doc: str
    parameters: list[Parameter]
    owner: str = "me"
    number: int = 0


class Briefing(Tagged):
    reference: str = ""
    """Names, types and signatures."""
    access: str = ""
    """What can be imported, and whether there is a workspace."""
    instructions: str = ""
    observation: str = ""
    openings: list[str] = []
    """The conditional actions that are possible now."""
    offers: list[Offer] = []
    routine: str = ""
    helpers: list[str] = []
    watchable: list[str] = []
    """The world's fields that the simple form of `rest` can wait on."""
    resting: bool = False
    wakes_because: str = ""


class Plans(Data):
    """What a cell asked its agent to do."""

    memories: list[tuple[str, float]] = []
    rest: int = 0
    has_habit: bool = False


class Measures(Tagged):
    tick: int
    state_hash: str
    metrics: dict[str, int | float]
    done: bool
    agents: int
    roots: dict[str, int]
    """The entities that have shared names."""
    scene: Scene | None = None


class Failure(Data):
    kind: str
    message: str
    line: int | None = None
    stopped: bool = False
    """It ran out of time or memory, or its kernel died. Such an entry is never run again."""


class Outcome(Data):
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


class SavedEntity(msgspec.Struct):
    number: int
    kind: str
    label: str
    fields: dict[str, Encoded]
    writers: dict[str, tuple[int, str]]


class Origin(Data):
    """The cell that set a variable."""

    entry: int
    cell: int
    source: str
    reads: list[tuple[int, str]]


class SavedSession(Data):
    name: str
    admin: bool
    me: int
    plays: bool
    count: tuple[int, int]
    descriptions: dict[str, str]
    notices: list[str]
    moves: list[Encoded]
    cells_run: int = 0
    origins: dict[str, Origin] = {}
    versions: dict[str, int] = {}


class Snapshot(Tagged):
    """All that a kernel holds, except the code that was defined in it."""

    entities: bytes
    """A JSON list of `SavedEntity`."""
    next_number: int
    world: int
    world_name: str
    descriptions: dict[str, str]
    sessions: list[SavedSession]
    objects: Parcel
    versions: dict[str, int] = {}
    read_only: list[tuple[str, str]] = []
    can_call_out: bool = False
    exact: bool = True
    """False if running the entries again would come closer to the kernel than restoring this."""
    skills: dict[str, SkillOffer] = {}
    lost: list[tuple[str, str]] = []
    """The session (empty if shared) and name of each variable that could not be saved."""
    packages: list[str] = []
    """Those that injected objects have granted."""


class Save(Query):
    pinned: list[int] = []
    """Entities that the host can still name, though the world may have dropped them."""


class Restore(Query):
    snapshot: Snapshot


Value = CallOut | Found | Injected | Parcel | Players | Briefing | Measures | Snapshot | Protection
AnyEntry = (
    Define
    | Inject
    | Bridge
    | OfferSkills
    | SkillSaved
    | Answer
    | OpenSession
    | CloseSession
    | Cell
    | Reveal
    | RefCell
    | Setup
    | BeginTick
    | Cast
    | Observe
    | Step
    | Survey
)


class Redo(Query):
    """Run an entry again. Where the result differs, the recorded one wins."""

    entry: AnyEntry
    recorded: Outcome
    run: bool = True
    """If false, only the recorded changes are applied."""


Message = AnyEntry | Look | Retrieve | Describe | Glance | Who | Protections | Save | Restore | Redo

encode = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(AnyEntry).decode
decode_outcome = msgspec.msgpack.Decoder(Outcome).decode
decode_batch = msgspec.msgpack.Decoder(list[tuple[int, Message]]).decode
