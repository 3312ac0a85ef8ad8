"""What a committed transaction changed and read, as plain data."""

from base64 import b64decode, b64encode
from typing import Any

import msgspec

from townsim.state.codec.decoding import tag_of
from townsim.state.records import Encoded

SMALL = 24
"""A container with more parts than this has its changes recorded as edits, not whole."""
_LONG_TEXT = 1_000
"""A change to a text with more characters is recorded as an edit, if that keeps most of it."""
_EXCERPT = 60


# These structs hold only plain data, so the garbage collector need not follow them.
class Edit(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One step inside a large value. `path` leads to it through indexes and encoded keys.

    `splice` replaces the list items `key[0]:key[1]` with `value`, and `text` does that to a text's
    characters; `put` and `drop` add and remove a dict's key or a set's member; `set` replaces
    whatever is at the path. A key is given as the container has it, whichever equal value the code
    used.
    """

    op: str
    path: list[Encoded]
    key: Encoded = None
    value: Encoded = None


class FieldChange(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A field's encoded value before and after or, for a large value, the edits between.

    Where a long text was edited, `old` and `new` are excerpts, which are for display alone.
    """

    entity: int
    field: str
    private: bool
    old: Encoded = None
    new: Encoded = None
    edits: list[Edit] = []

    def applied_to(self, value: Encoded) -> Encoded:
        """The value after this change. `value` itself may be altered."""
        if not self.edits:
            return _copy(self.new)
        for edit in self.edits:
            value = apply_edit(value, edit)
        return value


class FieldRead(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A field that was read, and the entry that had last written it."""

    entity: int
    field: str
    private: bool
    entry: int
    author: str


class ObjectChanges(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a change set tells of tracked objects, besides their changes and reads."""

    defined: dict[int, tuple[str, dict[str, Encoded]]]
    """The class and fields, after the changes, of each new object and a few that were replaced."""
    names: dict[str, int]
    """The object that each shared name was given. 0 stands for anything that is not tracked."""
    owners: dict[int, int]
    """For each object in a private field, the entity."""


class ChangeSet(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The changes, new entities and reads of one transaction."""

    changes: list[FieldChange] = []
    created: dict[int, str] = {}
    """The class name of each new entity. All its fields are among the changes."""
    reads: list[FieldRead] = []
    labels: dict[int, str] = {}
    """A name for each entity that is mentioned, and a path for each object."""
    objects: ObjectChanges | None = None

    def owner_of(self, number: int) -> int:
        """The entity whose private field holds this object. An entity is its own."""
        return self.objects.owners.get(number, number) if self.objects else number


NO_CHANGES = ChangeSet()


def _copy(value: Encoded) -> Encoded:
    if type(value) in (list, dict):
        return msgspec.json.decode(msgspec.json.encode(value))
    return value


def text_edit(old: Encoded, new: Encoded, path: list[Encoded]) -> Edit | None:
    """The edit that leads from one long text to another, if they are mostly the same."""
    if type(old) is not str or type(new) is not str or len(old) <= _LONG_TEXT:
        return None
    start = len(old) if new.startswith(old) else _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    if 2 * (start + end) < len(old):
        return None
    return Edit("text", path, [start, len(old) - end], new[start : len(new) - end])


def _shared_start(left: str, right: str) -> int:
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def excerpts(old: str, new: str, edit: Edit) -> tuple[str, str]:
    """The two texts around the start of an edit, with … for what is left out."""
    start, stop = max(edit.key[0] - _EXCERPT // 3, 0), edit.key[0] + _EXCERPT
    before, after = ("…" * (start > 0) + x[start:stop] + "…" * (len(x) > stop) for x in (old, new))
    return before, after


def apply_edit(value: Any, edit: Edit, depth: int = 0) -> Encoded:
    if depth < len(edit.path):
        key = edit.path[depth]
        holder = value
        if type(value) is dict and "$dict" in value:
            holder, key = next(pair for pair in value["$dict"] if pair[0] == key), 1
        holder[key] = apply_edit(holder[key], edit, depth + 1)
    elif edit.op == "set":
        return _copy(edit.value)
    elif edit.op == "splice":
        value[edit.key[0] : edit.key[1]] = _copy(edit.value)
    elif edit.op == "text":
        return value[: edit.key[0]] + edit.value + value[edit.key[1] :]
    elif edit.op == "items":
        dtype, shape, data = value["$array"]
        memory, new = bytearray(b64decode(data)), b64decode(edit.value["$array"][2])
        size = len(new) // max(len(edit.key), 1)
        for at, index in enumerate(edit.key):
            memory[index * size : (index + 1) * size] = new[at * size : (at + 1) * size]
        return {"$array": [dtype, shape, b64encode(memory).decode()]}
    elif "$set" in value:
        (value["$set"].append if edit.op == "put" else value["$set"].remove)(edit.key)
    elif tag_of(value) is None and _is_name(edit.key):
        if edit.op == "put":
            value[edit.key] = _copy(edit.value)
        else:
            del value[edit.key]
    else:
        pairs = value["$dict"] if "$dict" in value else [list(pair) for pair in value.items()]
        index = next((i for i, pair in enumerate(pairs) if pair[0] == edit.key), len(pairs))
        pairs[index : index + 1] = [[edit.key, _copy(edit.value)]] if edit.op == "put" else []
        return dict(pairs) if all(_is_name(key) for key, _ in pairs) else {"$dict": pairs}
    return value


def _is_name(key: Encoded) -> bool:
    """Whether the key can be that of a JSON object. A dict with any other is kept as pairs."""
    return type(key) is str and key[:1] != "$"
