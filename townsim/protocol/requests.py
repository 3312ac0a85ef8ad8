"""What a host sends to its kernel: entries, which the journal keeps, and queries, which it does
not.
"""

from townsim.protocol.outcomes import Outcome
from townsim.protocol.types import (
    ORCHESTRATOR,
    Data,
    Digests,
    Payload,
    Skill,
    Snapshot,
    Source,
    Tagged,
    VariableRef,
)
from townsim.state.permissions.rights import WORLD


class Entry(Tagged):
    """A request that may change the kernel. The journal numbers and keeps it."""


class Define(Entry, tag="Define", dict=True):
    """The user's code: modules as source, and classes that have no module by value."""

    modules: list[Source] = []
    classes: Payload | None = None
    names: list[str] = []
    """What `classes` holds."""
    replaces: bool = False
    """Whether this is newer code for a run that had begun, to be loaded ahead of the older."""
    skills: list[Skill] = []


class OfferSkills(Entry, tag="OfferSkills"):
    """A request to add skills to a session, or to all the characters of a simulation."""

    session: str | None
    digests: list[str] = []
    folder: str = ""


class SkillSaved(Entry, tag="SkillSaved"):
    """A request to offer a new skill to all who have the same folder as this session."""

    session: str | None
    digest: str


class Inject(Entry, tag="Inject"):
    """A request to give a name to a value from the host, in one session or in all."""

    name: str
    values: Payload
    session: str | None = None
    description: str = ""
    read_only: bool = False
    actions: bool | list[str] = False
    """Whether sessions may change it only through its public methods, or through these."""


class Handoff(Entry, tag="Hand", dict=True):
    """A request to give a session another's object, here or elsewhere, if it meets the contract."""

    source: str
    to: VariableRef
    terms: Payload
    """The contract. Run files know the field by this name."""
    origin: VariableRef | None = None
    """Where the object is, if it is in this runtime."""
    values: Payload | None = None
    ticket: int = 0
    """Stands for `values` while they are in Ray's object store."""
    aliases: dict[str, str] = {}
    """This runtime's names for what the other knows by these."""
    share: bool = False
    description: str = ""
    from_json: bool = False


class Method(Data):
    """The signature and docstring of a bridged function or method."""

    name: str
    parameters: list[tuple[str, int, str, str]]
    """The name, kind, annotation and default of each."""
    returns: str
    doc: str


class Bridge(Entry, tag="Bridge"):
    """A request to give a name to an object or function that stays in the host."""

    name: str
    kind: str
    """The object's class. Empty for a function."""
    methods: list[Method]
    session: str | None = None
    description: str = ""
    is_database: bool = False
    role: str = ""
    """`agent`, `run_all` or `spawn`, for what an agent leads others with."""


class Result(Data):
    """The host's answer to one call out: a value or an error."""

    value: Payload | None = None
    error: str = ""
    message: str = ""


class ResumeCell(Entry, tag="Answer"):
    """A request to run a waiting cell's next segment. With no results, it ends the cell."""

    session: str
    cell: int
    results: list[Result] = []
    scheduled: bool = False


class OpenSession(Entry, tag="OpenSession"):
    """A request to open a session."""

    session: str
    values: Payload
    admin: bool = False
    like: str = ""
    """A session whose rights it takes, with the objects that were given to that one."""


class CloseSession(Entry, tag="CloseSession"):
    """A request to close a session, or to drop its variables."""

    session: str
    reset: bool = False
    """Only drop its variables."""


class Cell(Entry, tag="Cell"):
    """A request to run a cell in a session."""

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
    round: int = 0
    """For a sealed cell, the round of the tick, from which its moves take their random numbers."""
    is_function: bool = False
    """Run the function that `routine()` gave in this round. `source` only names it."""


class Reveal(Entry, tag="Reveal"):
    """A request to make the moves that a session's sealed cells chose."""

    session: str
    source: str
    round: int = 0


class RefCell(Entry, tag="RefCell"):
    """An assignment or a call through a Ref."""

    source: str
    values: Payload
    released: list[int] = []


class Setup(Entry, tag="Setup"):
    """A request to create a simulation's world and call its `setup`."""

    world: str
    agents: int
    settings: Payload
    part: tuple[int, int] | None = None
    """If given, the world is set up already, and this range of its entities is to be recorded."""


class BeginTick(Entry, tag="BeginTick"):
    """A request to move the world's clock on by one tick."""


class SelectActors(Entry, tag="Cast"):
    """A request to name each new character's session, and to ask the world who acts."""

    ask_turn: bool = True
    round: int = 0
    also: list[str] = []
    """The sessions to list even if they do not act."""


class Observe(Entry, tag="Observe"):
    """A request for what a character is told at the start of its turn."""

    session: str
    interface: str
    """`routine`, `code` or `choice`: what the character is going to need."""
    again: bool = False
    """For a further step in the same tick, which needs the actions but no new observation."""
    resting_since: int | None = None
    """For a character that rests, the entry of its previous observation."""
    round: int = 0


class CallRoutines(Entry, tag="CallRoutines"):
    """A request to call the routines of characters that have nothing to observe."""

    sessions: list[str]
    round: int = 0


class Step(Entry, tag="Step"):
    """A request to call the world's `step` or, with `answers`, to let a waiting one go on."""

    has_model: bool = False
    """Whether the run has a model named `world`."""
    answers: str | None = None
    """As JSON, a status and a value for each of the `Prompts` that it waits on."""


class EndTick(Entry, tag="Survey"):
    """A request to check the world's laws and measure it."""


AnyEntry = (
    Define
    | Inject
    | Handoff
    | Bridge
    | OfferSkills
    | SkillSaved
    | ResumeCell
    | OpenSession
    | CloseSession
    | Cell
    | Reveal
    | RefCell
    | Setup
    | BeginTick
    | SelectActors
    | Observe
    | CallRoutines
    | Step
    | EndTick
)


class Query(Tagged):
    """A request that the journal does not keep."""


class RefQuery(Query):
    """A question about the object that a Ref leads to."""

    question: str
    values: Payload


class Retrieve(Query):
    """A request for a copy of an object, for the host."""

    values: Payload


class Pack(Query):
    """A request for a session's object as a payload for another runtime."""

    origin: VariableRef
    with_entities: bool = False
    for_host: bool = False
    held: bool = False
    """Leave the payload in Ray's object store."""


class Describe(Query):
    """A request for a session's `PromptContext`."""

    session: str
    interface: str
    tick: int | None = None
    """Observe too, as if this tick had begun."""


class PeekMetrics(Query):
    """A request for what an `EndTick` would find now."""


class ListCharacters(Query):
    """A request for the characters that are in the world: all, or only these."""

    only: list[str | int] | None = None
    """Sessions, or numbers of entities."""
    name_newcomers: bool = False
    """Whether new characters get their sessions' names first, as they do when all are listed."""


class Protections(Query):
    """A request for the layers of the guard that are active."""


class Save(Query):
    """A request for a `Snapshot`."""

    pinned: list[int] = []
    """Entities that the host can still name, though the world may have dropped them."""
    entry: int | None = None
    """The last entry, if the host is going to keep this checkpoint."""
    since: int | None = None
    """The entry of the host's newest checkpoint, whose rows need not be sent again."""


class NextPage(Query):
    """A request for the next `Page` of the checkpoint that the latest `Save` began."""


class Collect(Query):
    """A request to free the entities that nothing leads to."""

    pinned: list[int] = []


class LoadRows(Query):
    """Some of the entities for the next `Restore`, as a JSON list of `SavedEntity`."""

    rows: bytes


class Restore(Query):
    """A request to load a `Snapshot`."""

    snapshot: Snapshot
    entry: int | None = None
    """The checkpoint's entry, if the next may build on its rows."""


class Verify(Query):
    """A request to compare the kernel's variables with their recorded digests."""

    digests: Digests
    last: bool = False
    """Whether the recovery is complete. The sets whose order could not be kept are then named."""


class Redo(Query):
    """A request to run an entry again. Where the result differs, the recorded one wins."""

    entry: AnyEntry
    recorded: Outcome
    run: bool = True
    """If false, only the recorded changes are applied."""


_BY_SESSION = frozenset({Cell, ResumeCell, Reveal, Observe})
_BY_WORLD = frozenset({Setup, BeginTick, SelectActors, CallRoutines, Step, EndTick})


def author_of(entry: Entry) -> str:
    """The name under which an entry's changes are recorded."""
    if type(entry) in _BY_SESSION:
        return entry.session  # type: ignore[attr-defined,no-any-return]
    return WORLD.name if type(entry) in _BY_WORLD else ORCHESTRATOR
