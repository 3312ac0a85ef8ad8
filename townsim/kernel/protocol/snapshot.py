"""All that a kernel holds, as a checkpoint keeps it."""

import msgspec

from townsim.kernel.protocol.basics import Data, Parcel, SkillOffer, Tagged
from townsim.state.storage import Encoded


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
