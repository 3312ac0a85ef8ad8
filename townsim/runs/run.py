"""`Run`: a run file as plain records. Nothing in the file is unpickled or run."""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from townsim.errors import UsageError
from townsim.runs import database
from townsim.runs.conversations import PERSON, chain, decode_reply
from townsim.runs.database import PathLike
from townsim.runs.entries import decode_effects
from townsim.runs.history import picture_at
from townsim.runs.why import Tracer, Write, locate
from townsim.runtime.results import describe_change, plain_decoder
from townsim.state.changes import ChangeSet

if TYPE_CHECKING:
    from townsim.runs.influence import Influence

Record = dict[str, Any]
MAX_DEPTH = 6


def _records(cursor: sqlite3.Cursor, *flags: str) -> list[Record]:
    names = [column[0] for column in cursor.description]
    return [
        {name: bool(v) if name in flags else v for name, v in zip(names, row, strict=True)}
        for row in cursor
    ]


def _of_tick(db: sqlite3.Connection, select: str, tick: int | None) -> sqlite3.Cursor:
    query = f"SELECT * FROM ({select}) WHERE :tick IS NULL OR tick = :tick ORDER BY 1"
    return db.execute(query, {"tick": tick})


class Run:
    """Each method reads the file as it is then, so a run that is still going can be followed.

    The lists of dicts go straight into `pandas.DataFrame`. Values are plain data, with entities
    by name. Private fields are all there: a run file is the orchestrator's view.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        with database.reading(Path(path).expanduser()):
            pass

    @classmethod
    def open(cls, path: PathLike) -> Self:
        return cls(path)

    @property
    def settings(self) -> Record:
        """How the run was set up: its world, seed, models, versions and so on."""
        with database.reading(self.path) as db:
            return database.settings_of(db)

    def sources(self) -> dict[str, str]:
        """The source of each of the user's modules."""
        with database.reading(self.path) as db:
            return dict(db.execute("SELECT module, text FROM sources ORDER BY entry"))

    def ticks(self) -> list[Record]:
        select = "SELECT tick, state_hash, agents, cells, failed_cells, done FROM ticks"
        with database.reading(self.path) as db:
            return _records(_of_tick(db, select, None), "done")

    def metrics(self) -> list[Record]:
        """One record for each tick, from 0."""
        with database.reading(self.path) as db:
            rows = {tick: {"tick": tick} for (tick,) in db.execute("SELECT tick FROM ticks")}
            for tick, name, value in db.execute("SELECT * FROM metrics ORDER BY rowid"):
                rows[tick].setdefault(name, math.nan if value is None else value)
        return list(rows.values())

    def cells(self, tick: int | None = None) -> list[Record]:
        with database.reading(self.path) as db:
            return _records(_of_tick(db, "SELECT * FROM cells", tick), "ok")

    def observations(self, tick: int | None = None) -> list[Record]:
        with database.reading(self.path) as db:
            return _records(_of_tick(db, "SELECT * FROM observations", tick))

    def problems(self, tick: int | None = None) -> list[Record]:
        """The steps that gave no cell: unusable replies, model errors, and hooks that raised."""
        with database.reading(self.path) as db:
            return _records(_of_tick(db, "SELECT tick, agent, message FROM problems", tick))

    def _effects(self, tick: int | None) -> Iterator[tuple[Record, ChangeSet]]:
        select = "SELECT number, tick, author, effects FROM entries WHERE effects IS NOT NULL"
        with database.reading(self.path) as db:
            for number, at, author, text in _of_tick(db, select, tick):
                yield {"entry": number, "tick": at, "author": author}, decode_effects(text)

    def changes(self, tick: int | None = None) -> list[Record]:
        """Every change to a field. `entry` is the number of the cell or hook that made it."""
        return [
            head
            | {"entity_id": c.entity}
            | vars(describe_change(c, head["author"], effects.labels))
            for head, effects in self._effects(tick)
            for c in effects.changes
        ]

    def reads(self, tick: int | None = None) -> list[Record]:
        """Whose write each cell, observation and hook read."""
        return [
            head
            | {"entity_id": read.entity, "entity": effects.labels.get(read.entity)}
            | {"field": read.field, "writer": read.author, "written_in": read.entry}
            for head, effects in self._effects(tick)
            for read in effects.reads
        ]

    def calls(self, tick: int | None = None) -> list[Record]:
        """Every model call, with its reply and usage. `prompt(id)` gives what was asked."""
        select = "SELECT id, tick, agent, number, purpose, model, reused, reply FROM calls"
        select += f" WHERE purpose != '{PERSON}'"
        with database.reading(self.path) as db:
            calls = _records(_of_tick(db, select, tick), "reused")
            for call in calls:
                call.update(msgspec.structs.asdict(decode_reply(call.pop("reply"))))
        return calls

    def prompt(self, call: int) -> list[Record]:
        """The messages that were sent in a call."""
        with database.reading(self.path) as db:
            row = db.execute(
                "SELECT prompt, text FROM calls LEFT JOIN texts ON system = texts.id "
                "WHERE calls.id = ?",
                (call,),
            ).fetchone()
            if row is None:
                raise UsageError(f"this run has no call with the id {call!r}.")
            said = chain(lambda sql, *values: db.execute(sql, values).fetchall(), row[0])
        system = [] if row[1] is None else [{"role": "system", "content": row[1]}]
        return system + [
            {"role": role, "content": text}
            | ({"tool_calls": msgspec.json.decode(calls)} if calls else {})
            for _, role, text, calls in said
        ]

    def stages(self) -> list[Record]:
        """Each attempt at a stage of a pipeline, in the order in which they ended."""
        with database.reading(self.path) as db:
            stages = _records(db.execute("SELECT * FROM stages ORDER BY id"))
        for stage in stages:
            stage.update({side: msgspec.json.decode(stage[side]) for side in ("inputs", "outputs")})
        return stages

    def state(self, tick: int | None = None) -> list[Record]:
        """The entities at the end of a tick, or as the file stands. The world is first.

        Each has `entity` (its name), `entity_id` and `class`, and then its fields.
        """
        with database.reading(self.path) as db:
            entry, names = point_at(db, tick)
            picture = picture_at(db, entry)
        decode = plain_decoder(picture.labels)
        numbers = (
            picture.reachable(list(names.values())) if "world" in names else sorted(picture.fields)
        )
        records = []
        for number in sorted(numbers, key=lambda number: number != names.get("world")):
            record = {"entity": picture.labels[number], "entity_id": number}
            record["class"] = picture.kinds[number]
            for name, value in picture.fields[number].items():
                record[f"{name}_" if name in record else name] = decode(value)
            records.append(record)
        return records

    def why(self, path: str, tick: int | None = None, *, depth: int = 2) -> Write:
        """The last write to a field such as `town.weather`, and the writes that it had read.

        A read shows what the author was exposed to, not what moved it. For that, fork the run.
        """
        if type(depth) is not int or not 0 <= depth <= MAX_DEPTH:
            raise UsageError(f"the depth must be from 0 to {MAX_DEPTH}, not {depth!r}.")
        with database.reading(self.path) as db:
            entry, names = point_at(db, tick)
            target = locate(picture_at(db, entry), names, path.strip())
            return Tracer(db).last_write(target, entry, depth)

    def influence(
        self,
        start: int | None = None,
        end: int | None = None,
        *,
        fields: str | Iterable[str] | None = None,
        talk: str | Iterable[str] | None = None,
        outside: bool = False,
    ) -> "Influence":
        """A networkx graph of who acted on whose writes, from tick `start` to tick `end`.

        `fields` keeps only those, each named as `field` or `Class.field`. `talk` names the fields
        that hold speech, in place of a guess. `outside` adds the world and the orchestrator.
        """
        from townsim.runs.influence import influence_of

        return influence_of(self.path, start, end, fields, talk, outside=outside)

    def report(
        self,
        out: PathLike | None = None,
        *,
        parent: PathLike | None = None,
        start: int | None = None,
        end: int | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Writes the run as one HTML page, by default beside its file, and gives the page's path.

        The options are those of `townsim report`.
        """
        from townsim.runs.report import write_report

        return write_report(
            self.path, out, parent=parent, start=start, end=end, overwrite=overwrite
        )

    def __fspath__(self) -> str:
        """So a `Run` goes wherever its file's path does."""
        return str(self.path)

    __str__ = __fspath__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        """Nothing is held open between calls."""

    def __repr__(self) -> str:
        return f"Run.open({str(self.path)!r})"


def point_at(db: sqlite3.Connection, tick: int | None) -> tuple[int, dict[str, int]]:
    """An entry's number, and the entities that shared names then stood for."""
    last = db.execute("SELECT coalesce(max(number), 0) FROM entries").fetchone()[0]
    entry = last if tick is None else database.end_of(db, tick)
    after, roots = db.execute(
        "SELECT entry, roots FROM ticks WHERE entry <= ? ORDER BY tick DESC LIMIT 1", (entry,)
    ).fetchone() or (0, "{}")
    names: dict[str, int] = msgspec.json.decode(roots)
    for (text,) in db.execute(
        "SELECT text FROM entries WHERE number > ? AND number <= ? "
        "AND kind = 'Inject' AND text LIKE '% = #%'",
        (after, entry),
    ):
        name, _, number = text.partition(" = #")
        names[name] = int(number)
    return entry, names
