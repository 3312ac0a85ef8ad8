"""What a cell did, as its session may see it."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from townsim import protocol as p
from townsim.kernel.executor import with_notes
from townsim.state.changes import ChangeSet, Edit, FieldChange, FieldRead, ObjectChanges
from townsim.state.codec.encoding import PRIMITIVE_TYPES
from townsim.state.objects.table import ObjectDecoder, class_name, is_item
from townsim.state.world import RETIRED
from townsim.storage.journal import JournalRecord

_NO_PLANS = p.Plans()
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def short_repr(value: Any) -> str:
    return repr(value) if type(value) is int and abs(value) < 10**18 else _short.repr(value)


class Label(str):
    """An entity's name, which stands for the entity in plain data."""

    def __repr__(self) -> str:
        return f"<{self}>"


def plain_decoder(
    labels: Mapping[int, str], objects: ObjectChanges | None = None
) -> Callable[[Any], Any]:
    """Decodes the values of one change set. An object that it does not define is given by name."""
    defined = objects.defined if objects else {}

    def named(number: int) -> Label:
        kind = class_name(defined[number][0]) if number in defined else ""
        return Label(labels.get(number, f"{kind}#{abs(number)}"))

    return ObjectDecoder(named, lambda x: defined[x][1] if x in defined else None, named).value


def path_of(entity: str, field: str) -> str:
    """A field of an entity or an object, or an item of a container, as code would name it."""
    return f"{entity}.{field}" if field and not is_item(field) else entity + field


@dataclass(frozen=True, kw_only=True)
class Change:
    """One field that a cell changed. Values are plain data, with entities by name."""

    author: str
    entity: str
    field: str
    old: Any = None
    new: Any = None
    edits: tuple[str, ...] = ()
    """For a large container or a long text, what was done to it. `old` and `new` are then None or,
    for a field that is itself the text, excerpts around the edit."""

    @property
    def path(self) -> str:
        return path_of(self.entity, self.field)

    def __str__(self) -> str:
        if self.field == RETIRED:
            return f"{self.entity} retired"
        name = self.path
        if self.edits:
            more = f" and {len(self.edits) - 2} more" if len(self.edits) > 2 else ""
            return "; ".join(name + edit for edit in self.edits[:2]) + more
        old, new = self.old, self.new
        if type(old) is type(new) is list and len(new) > len(old) and new[: len(old)] == old:
            return f"{name} += {short_repr(new[len(old) :])}"
        if type(old) is type(new) is dict and list(old) == list(new):
            old = {key: value for key, value in old.items() if value != new[key]}
            new = {key: new[key] for key in old}
        return f"{name}: {short_repr(old)} → {short_repr(new)}"


def _as_it_is(value: Any) -> Any:
    return value


def is_shown(change: FieldChange) -> bool:
    """False for one that another says all about, as with the second dict of a graph's edge."""
    return not (change.edits and change.edits[-1].op == "summary" and not change.edits[-1].value)


def subject_of(change: FieldChange) -> tuple[int, str]:
    """What a change is said to be of: a graph's `edges`, say, and not the dict that keeps them."""
    if change.edits and change.edits[-1].op == "summary" and change.edits[-1].path:
        number, field = change.edits[-1].path
        return number, field
    return change.entity, change.field


def describe_change(
    change: FieldChange,
    author: str,
    labels: Mapping[int, str],
    objects: ObjectChanges | None = None,
) -> Change:
    is_plain = type(change.old) in PRIMITIVE_TYPES and type(change.new) in PRIMITIVE_TYPES
    decode = _as_it_is if is_plain and not change.edits else plain_decoder(labels, objects)
    (number, field), edits = subject_of(change), change.edits
    old, new = decode(change.old), decode(change.new)
    if edits and edits[-1].op == "summary" and edits[-1].value:
        texts, old, new = [edits[-1].value], None, None
    elif is_item(field) and edits[-1].op == "text":
        texts = [_edit_text(edits[-1], decode)]
    elif is_item(field) or (edits and edits[0].op == "delete"):
        op, key = edits[0].op, field[1:-1]
        if op == "add" and change.new is None:
            field, texts = "", [f" gained {key}"]
        elif op == "drop":
            field, texts = "", [f" lost {key}"]
        else:
            texts = {"add": [f" = {short_repr(new)}"], "delete": [" was deleted"]}.get(op, [])
    else:
        texts = [_edit_text(edit, decode) for edit in edits if edit.op not in ("summary", "items")]
    entity = labels.get(number, f"#{number}")
    return Change(author=author, entity=entity, field=field, old=old, new=new, edits=tuple(texts))


def _text_of(change: FieldChange, effects: ChangeSet) -> str:
    """The text of the `Change`, which the usual change of a number or a text does without."""
    old, new, field = change.old, change.new, change.field
    is_plain = type(old) in PRIMITIVE_TYPES and type(new) in PRIMITIVE_TYPES and not change.edits
    if is_plain and field and field != RETIRED and (label := effects.labels.get(change.entity)):
        return f"{label}.{field}: {short_repr(old)} → {short_repr(new)}"
    return str(describe_change(change, "", effects.labels, effects.objects))


def _edit_text(edit: Edit, decode: Callable[[Any], Any]) -> str:
    path = "".join(f"[{short_repr(decode(key))}]" for key in edit.path)
    value = short_repr(decode(edit.value))
    if edit.op == "set":
        return f"{path} = {value}"
    if edit.op in ("splice", "text"):
        return f"{path}[{edit.key[0]}:{edit.key[1]}] = {value}"
    key = short_repr(decode(edit.key))
    if edit.op == "drop":
        return f"{path} lost {key}"
    return f"{path} gained {key}" if edit.value is None else f"{path}[{key}] = {value}"


@dataclass(frozen=True, kw_only=True)
class Read:
    """One field that a cell read, and who had written it."""

    entity: str
    field: str
    writer: str
    written_in: int
    """The number of the cell, hook or injection that wrote it."""

    @property
    def path(self) -> str:
        return path_of(self.entity, self.field)


class CellError(str):
    """Why a cell failed, worded for a model. It is the message, with its parts beside it."""

    kind: str
    """`Refused`, `LawBroken`, `Timeout`, `Cancelled`, `KernelDied`, or an exception's name."""
    line: int | None
    method: str
    """Whose call raised it, such as `Farmer.give`. Empty for a mistake in the cell's own code."""

    @classmethod
    def of(cls, failure: p.Failure) -> CellError:
        error = cls(failure.message)
        error.kind, error.line, error.method = failure.kind, failure.line, failure.method
        return error


class CellResult:
    """The result of one cell. Fields that its author may not see appear nowhere in it."""

    def __init__(
        self, number: int, author: str, code: str, outcome: p.Outcome, segments: int = 1
    ) -> None:
        self.segments = segments
        """One, and one more for each time that it called out."""
        self.number = number
        self.author = author
        self.code = code
        self.ok = outcome.failure is None
        self.output = outcome.output
        """What it printed, then the value of its last expression."""
        self.figures = outcome.figures
        """The figures and images that it showed, in order."""
        self.error = None if outcome.failure is None else CellError.of(outcome.failure)
        self.finished = outcome.finished
        """Whether it called `finish`."""
        self.unprotected = outcome.unprotected
        """The injected objects that it reached, and that could not be saved for a rollback."""
        self._plans = outcome.plans or _NO_PLANS
        self._moves = outcome.moves
        self._effects = outcome.effects
        self._viewer = outcome.viewer
        self._parts = [outcome]

    @cached_property
    def _parts(self) -> list[p.Outcome]:
        """The outcome of each segment. Only a result that townsim 0.1 pickled gets this default."""
        return [p.Outcome(effects=self._effects)]

    def _sees(self, item: FieldChange | FieldRead, exceptions: Container[tuple[int, str]]) -> bool:
        if not item.private or self._viewer is None:
            return True
        is_own = self._viewer == self._effects.owner_of(item.entity)
        return is_own != ((item.entity, item.field) in exceptions)

    @property
    def answers(self) -> list[str]:
        """What its actions answered in their own words, unless they were undone."""
        return [answer for part in self._parts for answer in part.answers]

    @cached_property
    def changes(self) -> list[Change]:
        return self._changes_in(self._parts)

    @property
    def _unanswered(self) -> list[Change]:
        """The changes for which no answer stands."""
        parts = [part for part in self._parts if not part.is_answered]
        return self.changes if len(parts) == len(self._parts) else self._changes_in(parts)

    def _unanswered_texts(self, most: int) -> tuple[list[str], int]:
        """The texts of the first of those changes, and the number of all."""
        shown = self._shown_in([part for part in self._parts if not part.is_answered])
        return [_text_of(change, self._effects) for change in shown[:most]], len(shown)

    def _changes_in(self, parts: list[p.Outcome]) -> list[Change]:
        labels, objects = self._effects.labels, self._effects.objects
        return [describe_change(x, self.author, labels, objects) for x in self._shown_in(parts)]

    def _shown_in(self, parts: list[p.Outcome]) -> list[FieldChange]:
        return [
            change
            for part in parts
            for exceptions in [set(part.other_changes)]
            for change in part.effects.changes
            if not (change.private or change.edits)
            or (self._sees(change, exceptions) and is_shown(change))
        ]

    @cached_property
    def reads(self) -> list[Read]:
        labels = self._effects.labels
        return [
            Read(
                entity=labels.get(read.entity, f"#{read.entity}"),
                field=read.field,
                writer=read.author,
                written_in=read.entry,
            )
            for part in self._parts
            for exceptions in [set(part.other_reads)]
            for read in part.effects.reads
            if self._sees(read, exceptions)
        ]

    def __repr__(self) -> str:
        if self.error is not None:
            return f"CellResult(ok=False, output={self.output!r}, error={self.error!r})"
        changes = [str(change) for change in self.changes]
        return f"CellResult(ok=True, output={self.output!r}, changes={changes!r})"


def waits(record: JournalRecord) -> bool:
    """Whether a cell ended this segment with a call out, and waits for the answer."""
    return isinstance(record.outcome.value, p.CallOut)


def asks_helper(record: JournalRecord) -> bool:
    """Whether a cell waits for a built-in helper, which has no side effect to be repeated."""
    call_out = record.outcome.value
    return isinstance(call_out, p.CallOut) and [call.bridge for call in call_out.calls] == [""]


def result_of(segments: Sequence[JournalRecord]) -> CellResult:
    """One result for a cell, from the entries of its segments."""
    number, entry, _, outcome = segments[0]
    assert isinstance(entry, (p.Cell, p.Reveal))
    if len(segments) == 1:
        return CellResult(number, entry.session, entry.source, outcome)
    viewer, outcome = outcome.viewer, segments[-1].outcome
    parts = [segment.outcome.effects for segment in segments]
    effects = ChangeSet(
        changes=[change for part in parts for change in part.changes],
        reads=[read for part in parts for read in part.reads],
        labels={number: label for part in parts for number, label in part.labels.items()},
        objects=_merged([part.objects for part in parts if part.objects]),
    )
    outcome = msgspec.structs.replace(outcome, effects=effects, viewer=viewer)
    # Code that catches every error would hide this one from the model that wrote it.
    shown = outcome.failure.message if outcome.failure else ""
    answers = (x for segment in segments for x in getattr(segment.entry, "results", ()))
    lost = [x.message for x in answers if x.error == "OutcomeLost" and x.message not in shown]
    outcome.output = with_notes(outcome.output, [f"{message}." for message in lost])
    result = CellResult(number, entry.session, entry.source, outcome, len(segments))
    result._parts = [segment.outcome for segment in segments]
    return result


def _merged(parts: list[ObjectChanges]) -> ObjectChanges:
    """An object is shown as it was when it was first defined."""
    defined = {number: x for part in reversed(parts) for number, x in part.defined.items()}
    return ObjectChanges(defined, {}, {k: v for part in parts for k, v in part.owners.items()})
