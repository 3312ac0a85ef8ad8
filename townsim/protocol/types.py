"""The values that messages are made of: limits, policies, payloads and snapshots."""

import dataclasses
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import msgspec

from townsim.errors import UsageError
from townsim.state.records import Encoded

HOOK_TIME_FACTOR = 20
"""A World hook may take this many times as long as a cell."""
_LEAST_MEMORY = 128 * 2**20

ORCHESTRATOR = "orchestrator"
ANSWER = "__answer__"
"""The session variable that holds what `finish` was given."""
HABIT, UNTIL = "__habit__", "__until__"
"""The session variables that hold what `rest` was given."""
LAWS = "__laws__"
"""The name under which an injection's payload holds its laws."""
HABIT_CELL = "habit()"
OVERRULED = "Overruled"
"""The failure of an entry that succeeded both times that it ran, but with other changes."""
HAD_RETIRED = "Retired"
"""The failure of a tick's cell whose character had retired before the cell could run."""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one cell may use."""

    time: float = 30.0
    """Seconds of running. Waiting in the queue does not count."""
    output: int = 4_000
    """Characters of output. Of more, the start and the end are kept."""
    calls: int = 1_000
    """Calls out, to bridges and tools."""
    snapshot: int = 256 * 2**20
    """Bytes of plain objects that are saved for a rollback. What does not fit is named."""
    memory: int = 8 * 2**30
    """Bytes that the kernel may hold while a cell or hook runs, with all objects and variables."""
    code: int = 100_000
    """Characters of source."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = (int, float) if field.type is float else (int,)
            if type(value) not in kinds or not 0 < value < 2**62:
                raise UsageError(f"Limits.{field.name} must be a positive number, not {value!r}.")
        if self.memory < _LEAST_MEMORY:
            raise UsageError(
                f"Limits.memory is in bytes, and must be at least {_LEAST_MEMORY:,}, "
                f"not {self.memory:,}."
            )


class Grants(msgspec.Struct, omit_defaults=True, frozen=True):
    """The access to the machine that a kernel has. A run file records it, but cannot give it."""

    workspace: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    network: bool = False
    processes: bool = False
    audit: bool = True
    confine: bool = True


class StoredRule(msgspec.Struct, omit_defaults=True, frozen=True):
    """A guard rule as data: a built-in one by its name and fields, the user's as a pickle."""

    kind: str
    fields: dict[str, str | list[str]] = {}
    pickle: bytes = b""
    python: str = ""


class Policy(msgspec.Struct, omit_defaults=True, frozen=True):
    """A `Guard` as plain data, in the form that a kernel is sent and a run file keeps."""

    rules: tuple[StoredRule, ...] | None = None
    """None stands for the built-in rules."""
    packages: tuple[str, ...] = ()
    grants: Grants = Grants()


class Data(msgspec.Struct, omit_defaults=True):
    """The base of messages and their parts. Fields that have their default are not written."""


class Tagged(Data, tag=True):
    """A message that says which kind it is.

    A message that run files hold states its tag, so that renaming its class leaves the format
    alone.
    """


def tag_of(message: Tagged) -> str:
    """The message's kind, as run files spell it."""
    return _tag_of_class(type(message))


@cache
def _tag_of_class(cls: Any) -> str:
    return str(cls.__struct_config__.tag)


class Payload(Tagged, tag="Parcel", dict=True):
    """Pickled values on their way into or out of a kernel."""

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
    names: list[str] = []
    """In a payload for another kernel, the classes and functions that it names."""


class VariableRef(Data):
    """Where a session holds an object: a variable, or a slot of a cell that is waiting."""

    session: str
    name: str = ""
    cell: int = 0
    slot: int = 0
    own: bool = False
    """Whether a shared name will not do."""


class Source(Data):
    """The source text of one of the user's modules."""

    name: str
    text: str
    path: str
    is_package: bool = False
    edited: bool = False
    """Whether the file has changed since the run began, and so perhaps since it was imported."""


class Skill(Data):
    """A skill's instructions and files, identified by their digest."""

    digest: str
    name: str
    description: str
    instructions: str
    files: dict[str, bytes] = {}
    untrusted: bool = False
    """Whether an agent may have written its code, which is then checked and run like a cell."""


class SkillOffer(Data):
    """The skills that a session may activate."""

    digests: dict[str, str] = {}
    """Each skill's digest, by its name."""
    folder: str = ""
    """Where the host keeps the skills that are saved."""


class Config(Data):
    """The settings that a kernel starts with."""

    seed: int
    limits: Limits
    format: int
    """The run file format whose rules the kernel follows."""
    paths: list[str] = []
    policy: Policy = Policy()
    folder: str = ""
    """The host's working folder."""


class Table(NamedTuple):
    """The result of a query on a bridged database."""

    rows: list[Any]
    description: list[tuple[Any, ...]] | None
    rowcount: int
    lastrowid: Any


class SavedEntity(Data):
    """One entity in a checkpoint, or with a negative number one tracked object.

    One without a `kind` holds a large field of the entity before it, where that field is null.
    """

    number: int
    kind: str
    label: str
    fields: dict[str, Encoded]
    writers: dict[str, tuple[int, str]]
    home: int = 0
    """The object that holds this one, if no name or field does."""
    at: str | int | None = None
    """Its attribute or position there."""
    born: tuple[int, str] | None = None
    """The writer of the fields that are not among `writers`."""
    large: bool = False
    session: str = ""
    """The session that a simulation has named for this character, whether it is open or not."""
    apart: list[str] = []
    """The large fields, which have rows of their own."""


class EntityRow(NamedTuple):
    """A `SavedEntity` as JSON: of an entity, or of the large field that is named."""

    number: int
    field: str
    data: bytes
    """Empty if it is as in the checkpoint before."""


class Page(Tagged, tag="Page"):
    """Some of the entities that differ from the checkpoint before."""

    numbers: list[int]
    """One that has no row has gone."""
    rows: list[EntityRow]
    is_last: bool = False


class Origin(Data):
    """The cell that set a variable."""

    entry: int
    cell: int
    source: str
    reads: list[tuple[int, str]]


class SavedSession(Data):
    """One session in a snapshot, without its variables' values."""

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


class StreamCounts(NamedTuple):
    """How many streams of random numbers one author has used in a tick."""

    tick: int
    stops: int = 0
    """How many of its cells were stopped. The other counts start again after each."""
    own: int = 0
    actions: int = 0


class Digests(Data):
    """The digests of variables that no state hash covers, each under the variable's label."""

    variables: dict[str, str] = {}
    statics: dict[str, str] = {}
    """Those of the user's code, such as module variables."""
    hash_of_text: int = 0
    """Differs between processes in which sets of text have different orders. 0 if not given."""


class Snapshot(Tagged, tag="Snapshot"):
    """A checkpoint of all that a kernel holds, except its code and the `Page`s of its entities."""

    entities: bytes
    """A JSON list of `SavedEntity`: the tracked objects, and in format 1 the entities."""
    next_number: int
    world: int
    world_name: str
    descriptions: dict[str, str]
    sessions: list[SavedSession]
    objects: Payload
    versions: dict[str, int] = {}
    next_object: int = -1
    read_only: list[tuple[str, str]] = []
    can_call_out: bool = False
    exact: bool = True
    """False if running the entries again would come closer to the kernel than restoring this."""
    doubts: dict[str, str] = {}
    """The variables that are not known to come back exactly, each with the reason."""
    digests: Digests | None = None
    effect: str = ""
    """Something that an entry did outside the kernel since the last exact checkpoint."""
    skills: dict[str, SkillOffer] = {}
    lost: list[tuple[str, str]] = []
    """The session (empty if shared) and name of each variable that could not be saved."""
    packages: list[str] = []
    """The packages that injected objects have granted."""
    departed: list[str] = []
    """The sessions that were freed with their characters."""
    streams: dict[str, StreamCounts] = {}
    count: int | None = None
    """How many entities its rows hold. None in format 1."""
    batched: list[str] = []
    """The classes of character whose routines are called together."""
    batched_draw: bool = False
    """Whether any of those routines has drawn a random number."""
