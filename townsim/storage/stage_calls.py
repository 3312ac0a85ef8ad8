"""The rows of the outside calls that a pipeline's unfinished stage has made."""

from typing import NamedTuple

import msgspec

from townsim.storage.database import to_json
from townsim.storage.file import RunFile


class StageCallRow(NamedTuple):
    """One call, without its result."""

    number: int
    agent: str
    function: str
    arguments: str
    call: str
    has_ended: bool
    error: tuple[str, str] | None
    """Its kind and its message."""


class StageCallTable:
    """The reader and writer of one stage's rows in `stage_calls`."""

    def __init__(self, file: RunFile, key: str) -> None:
        self._file = file
        self._key = key

    def rows(self) -> list[StageCallRow]:
        select = (
            "SELECT id, agent, function, arguments, call, coalesce(error, result) NOT NULL, "
            "coalesce(error, 'null') FROM stage_calls WHERE key = ? ORDER BY id"
        )
        decode = msgspec.json.Decoder(tuple[str, str] | None).decode
        rows = self._file.query(select, self._key)
        return [StageCallRow._make([*row, decode(error)]) for *row, error in rows]

    def result_of(self, number: int) -> tuple[str, bytes]:
        """The version of Python that a result needs, if any, and its pickle."""
        select = "SELECT python, result FROM stage_calls WHERE id = ?"
        [(python, data)] = self._file.query(select, number)
        return python, data

    def begin(self, agent: str, function: str, arguments: str, call: str) -> int:
        """Commit that a call is about to be made. Returns its number."""
        row = (None, self._key, agent, function, arguments, call, None, "", None)
        with self._file.lock:
            with self._file.now_or_never():
                self._file.put("stage_calls", row)
            return int(self._file.query("SELECT max(id) FROM stage_calls")[0][0])

    def finish(self, number: int, python: str, data: bytes) -> None:
        update = "UPDATE stage_calls SET python = ?, result = ? WHERE id = ?"
        self._file.run(update, python, data, number)
        self._file.commit()

    def fail(self, number: int, kind: str, message: str) -> None:
        update = "UPDATE stage_calls SET error = ? WHERE id = ?"
        self._file.run(update, to_json([kind, message]), number)
        self._file.commit()

    def forget_with_replies(self) -> None:
        """Queue the removal of the stage's calls, and of the cached replies that led to them."""
        self._file.run("DELETE FROM stage_calls WHERE key = ?", self._key)
        self._file.run("DELETE FROM spare_replies WHERE tick = 0 AND agent = ?", self._key)
