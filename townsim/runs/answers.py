"""The answers of a survey: their record, and the file that keeps them beside a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import msgspec

from townsim.errors import UsageError
from townsim.storage.file import cannot_write
from townsim.util import csv_table

SUFFIX = ".survey.jsonl"


@dataclass(frozen=True, kw_only=True)
class SurveyAnswer:
    """One character's answer to one item of a questionnaire, in one wave."""

    condition: str | None
    """None outside an experiment."""
    seed: int
    tick: int
    agent: str
    item: str
    value: Any
    """The answer as plain data. None if there is an `error`."""
    error: str | None
    text: str
    """The model's last reply, without its reasoning."""


def answers_as_csv(answers: Sequence[SurveyAnswer]) -> bytes:
    header = [field.name for field in fields(SurveyAnswer)]
    return csv_table(header, (map(as_cell, astuple(answer)) for answer in answers))


def as_cell(value: Any) -> Any:
    """A value for a CSV file, in which a container is JSON."""
    if not isinstance(value, list | tuple | dict | set | frozenset):
        return value
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (TypeError, UnicodeError):  # keys that JSON lacks
        return repr(value)


class Wave(msgspec.Struct, tag="wave"):
    """Who could be asked at one tick of a run."""

    key: str
    respondents: dict[str, list[str]]
    """The session of each character that a model plays, with its name and its kinds."""
    known: list[str]
    """The names and kinds of all the characters, with those who are passed over."""


class Response(msgspec.Struct, tag="response"):
    """What came of asking one character one item, and what that took."""

    key: str
    value: Any
    error: str | None
    text: str
    is_final: bool
    """False if a call failed, so that the item is to be asked again."""
    calls: int
    prompt_tokens: int
    completion_tokens: int
    cost: float | None


class AnswerFile:
    """All that a run's surveys have learnt, one line each, so that nothing is paid for twice."""

    def __init__(self, run: Path) -> None:
        self.path = run.with_suffix(SUFFIX)
        self.waves: dict[str, Wave] = {}
        self.responses: dict[str, Response] = {}
        self.paid: list[Response] = []
        """Every response, with those that a later one has replaced."""
        try:
            lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}.") from None
        decoder = msgspec.json.Decoder(Wave | Response)
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeError):  # a kill cut it short
                self._note(decoder.decode(line))

    def _note(self, record: Wave | Response) -> None:
        if isinstance(record, Wave):
            self.waves[record.key] = record
        else:
            self.responses[record.key] = record
            self.paid.append(record)

    def add(self, record: Wave | Response) -> None:
        try:
            with self.path.open("ab") as stream:
                # The line break comes first, to end any line that a kill cut short.
                stream.write(b"\n" + msgspec.json.encode(record))
        except OSError as error:
            raise cannot_write(self.path, error) from None
        self._note(record)
