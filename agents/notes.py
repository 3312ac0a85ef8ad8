"""`Notes`: advice on methods, with every version and its sources, in a YAML file."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from townsim.errors import StorageError, UsageError
from townsim.state.codec.encoding import valid_text
from townsim.util import PathLike, did_you_mean, write_atomically

FORMAT = 1
MAX_NOTE = 400
"""Characters in a note. It is sent with every request."""
MAX_BYTES = 5_000_000
_HEADER = "# Advice that townsim shows to agents. They see the versions whose status is `shown`.\n"

Status = Literal["proposed", "shown", "replaced", "rejected", "rolled back"]


class Source(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """A cell in which a method raised an error."""

    where: str
    cell: str
    error: str


class Note(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """One version of the advice on a method."""

    method: str
    version: int
    text: str
    status: Status
    reason: str = ""
    """Why it has that status."""
    author: str = ""
    sources: list[Source] = []


class _File(msgspec.Struct, forbid_unknown_fields=True):
    """The top level of a notes file."""

    format: int
    notes: list[Note]


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses aliases."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it has an alias. Write the value out")
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes text of several lines as a block."""

    def represent_scalar(self, tag: str, value: Any, style: Any = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def tidied(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in valid_text(text)).split())


def is_method(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w+(\.\w+)?", name))


def _problem(method: object, text: object) -> str:
    if not is_method(method):
        return f"{method!r:.60} is not a method's name, such as Shop.refund"
    if not isinstance(text, str) or not 0 < len(tidied(text)) <= MAX_NOTE:
        return f"a note on {method} must be text of 1 to {MAX_NOTE} characters"
    return ""


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        import chardet

        return data.decode(chardet.detect(data)["encoding"] or "utf-8")


def _parsed(data: bytes) -> list[Note]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 10**6} MB")
    raw = yaml.load(_text(data), _Loader)
    if raw is None:
        return []
    if isinstance(raw, dict) and str(raw.get("format", FORMAT)) != str(FORMAT):
        raise ValueError(f"it has format {raw['format']!r:.20}, and this townsim reads {FORMAT}")
    notes = msgspec.convert(raw, _File, strict=False).notes
    seen: set[tuple[str, object]] = set()
    for note in notes:
        if problem := _problem(note.method, note.text):
            raise ValueError(problem)
        for mark in (note.version, "shown") if note.status == "shown" else (note.version,):
            if (note.method, mark) in seen:
                which = "shown versions" if mark == "shown" else f"versions numbered {mark}"
                raise ValueError(f"{note.method} has two {which}")
            seen.add((note.method, mark))
    return notes


class Notes:
    """A file of notes, which need not exist yet. Each call reads it as it is then."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"notes are given as Notes(path) or a path, not {path!r:.60}.")
        self.path = Path(path).expanduser().absolute()
        if not self.path.parent.is_dir():
            raise UsageError(f"there is no folder {self.path.parent} for the notes.")
        self.versions()

    def versions(self, method: str | None = None) -> list[Note]:
        """Every version of every note, or of one method's, oldest first."""
        try:
            with self.path.open("rb") as file:
                notes = _parsed(file.read(MAX_BYTES + 1))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}.") from None
        except (ValueError, RecursionError, yaml.YAMLError, msgspec.ValidationError) as error:
            why = str(error)
            if isinstance(error, yaml.reader.ReaderError | UnicodeError):
                why = "it is not plain text. Save it as UTF-8"
            elif isinstance(error, RecursionError):
                why = "it is nested too deeply"
            elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
                why = f"line {error.problem_mark.line + 1}: {error.problem}"
            raise UsageError(f"{self.path} is not a file of notes: {why:.200}.") from None
        notes.sort(key=lambda note: (note.method, note.version))
        return [note for note in notes if method in (None, note.method)]

    @property
    def shown(self) -> dict[str, str]:
        """What agents see with each method."""
        return {n.method: tidied(n.text) for n in self.versions() if n.status == "shown"}

    def propose(
        self, method: str, text: str, *, author: str = "a person", sources: Iterable[Source] = ()
    ) -> Note:
        """Add a version, which no agent sees until it is approved."""
        if problem := _problem(method, text):
            raise UsageError(f"{problem}.")
        with self._editing() as notes:
            note = Note(
                method=method,
                version=1 + max((n.version for n in notes if n.method == method), default=0),
                text=tidied(text),
                status="proposed",
                reason="waiting for approval",
                author=author,
                sources=list(sources),
            )
            notes.append(note)
        return note

    def approve(
        self, method: str, version: int | None = None, *, reason: str = "approved by a person"
    ) -> Note:
        """Show this version in place of any other. The default is the latest."""
        with self._editing() as notes:
            chosen = _find(notes, method, version)
            _show(notes, chosen, "replaced", reason)
        return chosen

    def reject(
        self, method: str, version: int | None = None, *, reason: str = "rejected by a person"
    ) -> Note:
        """Turn a version down, by default the latest. It stays in the file."""
        with self._editing() as notes:
            chosen = _find(notes, method, version)
            if chosen.status == "shown":
                raise UsageError(f"version {chosen.version} of {method} is shown. Roll it back.")
            chosen.status, chosen.reason = "rejected", reason
        return chosen

    def roll_back(self, method: str, version: int | None = None) -> Note | None:
        """Go back to a version, by default the last that was replaced, and return it.

        Version 0 is no note at all, which is also where the first version goes back to.
        """
        with self._editing() as notes:
            _find(notes, method, version or None)
            own = [note for note in notes if note.method == method]
            shown = next((note for note in own if note.status == "shown"), None)
            if shown is None and not version:
                raise UsageError(f"no note on {method} is shown, so none can be rolled back.")
            if version is None:
                version = max((n.version for n in own if n.status == "replaced"), default=0)
            if version:
                chosen = _find(notes, method, version)
                _show(notes, chosen, "rolled back", "restored by a rollback")
                return chosen
            assert shown is not None
            shown.status, shown.reason = "rolled back", "no note is shown in its place"
            return None

    @contextmanager
    def _editing(self) -> Iterator[list[Note]]:
        """The folder is locked, not the file, because the file is replaced whole."""
        path = self.path.resolve()
        draft = path.with_name(f".{path.name}.new")
        try:
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                notes = self.versions()
                yield notes
                plain = msgspec.to_builtins(_File(FORMAT, notes))
                text = yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
                data = (_HEADER + text).encode()
                if len(data) > MAX_BYTES:
                    raise UsageError(f"{self.path} is full. Delete old versions from it.")
                write_atomically(path, data, draft)
            finally:
                os.close(folder)
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error.strerror}.") from None

    def __repr__(self) -> str:
        return f"Notes({str(self.path)!r})"


def _find(notes: list[Note], method: str, version: int | None) -> Note:
    own = {note.version: note for note in notes if note.method == method}
    if not own:
        hint = did_you_mean(str(method), [note.method for note in notes])
        raise UsageError(f"there is no note on {method}.{hint}")
    if version is not None and version not in own:
        raise UsageError(f"{method} has no version {version}. It has: {', '.join(map(str, own))}.")
    return own[max(own) if version is None else version]


def _show(notes: list[Note], chosen: Note, displaced: Status, reason: str) -> None:
    for note in notes:
        if note.method == chosen.method and note.status == "shown":
            note.status, note.reason = displaced, f"version {chosen.version} is shown instead"
    chosen.status, chosen.reason = "shown", reason


NotesChoice = Notes | PathLike | Mapping[str, str] | None


def shown_notes(notes: NotesChoice) -> dict[str, str]:
    """The advice as it is now. A path must exist, or a misspelt one would pass unnoticed."""
    if notes is None:
        return {}
    if isinstance(notes, Mapping):
        for problem in filter(None, map(_problem, notes, notes.values())):
            raise UsageError(f"{problem}.")
        return {method: tidied(text) for method, text in notes.items()}
    if not isinstance(notes, Notes):
        notes = Notes(notes)
        if not notes.path.exists():
            raise UsageError(f"there is no file of notes {notes.path}.")
    return notes.shown
