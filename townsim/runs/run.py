"""`Run`: a run file as plain records. Nothing in the file is unpickled or run."""

import logging
import math
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from townsim.errors import UsageError
from townsim.protocol.images import Image
from townsim.runs.history import point_at, state_at
from townsim.runs.panel import check_found, checked_fields, checked_ticks, read_panel
from townsim.runs.paths import locate
from townsim.runs.why import Tracer, Write
from townsim.runtime.results import describe_change, is_shown, path_of, subject_of
from townsim.state.changes import ChangeSet
from townsim.state.objects.table import is_container
from townsim.storage import database
from townsim.storage.activity import steps_after_step_down
from townsim.storage.journal import decode_effects
from townsim.storage.model_calls import PERSON, chain, decode_reply, uncommitted_calls
from townsim.util import PathLike

if TYPE_CHECKING:
    from townsim.runs.influence import Influence

Record = dict[str, Any]
MAX_DEPTH = 6

log = logging.getLogger("townsim.runs")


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
    """A recorded run, opened for reading.

    Each method reads the file as it is then, so a run that is still going can be followed.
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

    def figures(self, tick: int | None = None) -> list[Record]:
        """What cells showed: the `cell`'s number, its `tick` and `author`, and the `image`.

        A pipeline's file has no cells. There, `cell` is the id of the call that wrote the cell.
        """
        select = (
            "SELECT coalesce(cell, number) AS cell, tick, author, description, data FROM figures "
            "JOIN entries ON number = entry JOIN images ON digest = image UNION ALL "
            "SELECT call, tick, agent, description, data FROM stage_figures "
            "JOIN calls ON id = call JOIN images ON images.digest = image"
        )
        with database.reading(self.path) as db:
            found = _records(_of_tick(db, select, tick))
        for row in found:
            row["image"] = Image(row.pop("data"), row.pop("description"))
        return found

    def observations(self, tick: int | None = None) -> list[Record]:
        with database.reading(self.path) as db:
            return _records(_of_tick(db, "SELECT * FROM observations", tick))

    def problems(self, tick: int | None = None) -> list[Record]:
        """The steps that gave no cell: unusable replies, model errors, and hooks that raised."""
        with database.reading(self.path) as db:
            return _records(_of_tick(db, "SELECT tick, agent, message FROM problems", tick))

    def stepped_down(self) -> dict[str, int]:
        """The agents that `auto` moved from code to a menu, with each one's steps on the menu."""
        with database.reading(self.path) as db:
            return steps_after_step_down(database.query_of(db))

    def _effects(self, tick: int | None) -> Iterator[tuple[Record, ChangeSet]]:
        select = "SELECT number, tick, author, effects FROM entries"
        with database.reading(self.path) as db:
            for number, at, author, text in _of_tick(db, select, tick):
                if text:  # a test in SQL would join the pieces of every tick
                    yield {"entry": number, "tick": at, "author": author}, decode_effects(text)

    def changes(self, tick: int | None = None) -> list[Record]:
        """Every change to a field or an item. `entry` is the cell or hook that made it.

        For a plain object, `entity` is its path and `entity_id` is negative.
        """
        return [
            head | {"entity_id": subject_of(c)[0]} | vars(told) | {"path": told.path}
            for head, effects in self._effects(tick)
            for c in filter(is_shown, effects.changes)
            for told in [describe_change(c, head["author"], effects.labels, effects.objects)]
        ]

    def reads(self, tick: int | None = None) -> list[Record]:
        """Whose write each cell, observation and hook read."""
        with database.reading(self.path) as db:
            database.require_reads(db)
        return [
            head
            | {"entity_id": read.entity, "entity": effects.labels.get(read.entity)}
            | {"field": read.field, "writer": read.author, "written_in": read.entry}
            | {"path": path_of(effects.labels.get(read.entity, ""), read.field)}
            for head, effects in self._effects(tick)
            for read in effects.reads
        ]

    def calls(self, tick: int | None = None) -> list[Record]:
        """Every model call, with its reply and usage. `prompt(id)` gives what was asked.

        If a reply arrived just before a kill, its call has the id None until the run is resumed.
        """
        columns = ("tick", "agent", "number", "purpose", "model", "reused", "reply")
        select = f"SELECT id, {', '.join(columns)} FROM calls WHERE purpose != '{PERSON}'"
        with database.reading(self.path) as db:
            calls = _records(_of_tick(db, select, tick), "reused")
            calls += [
                {"id": None} | {name: getattr(call, name) for name in columns}
                for call in uncommitted_calls(self.path, db)
                if tick in (None, call.tick)
            ]
            for call in calls:
                call.update(msgspec.structs.asdict(decode_reply(call.pop("reply"))))
        return calls

    def prompt(self, call: int | None) -> list[Record]:
        """The messages that were sent in a call."""
        if call is None:
            raise UsageError(
                "a call with the id None was answered just before the run was killed, and only its "
                "reply was saved. Resume the run to store its prompt."
            )
        with database.reading(self.path) as db:
            row = db.execute(
                "SELECT prompt, text FROM calls LEFT JOIN texts ON system = texts.id "
                "WHERE calls.id = ?",
                (call,),
            ).fetchone()
            if row is None:
                raise UsageError(f"this run has no call with the id {call!r}.")
            said = chain(database.query_of(db), row[0])
        system = [] if row[1] is None else [{"role": "system", "content": row[1]}]
        return system + [
            {"role": role, "content": text}
            | ({"tool_calls": msgspec.json.decode(calls)} if calls else {})
            | ({"images": [digest for digest, _ in msgspec.json.decode(keys)]} if keys else {})
            for _, role, text, calls, _, keys in said
        ]

    def stages(self) -> list[Record]:
        """Each attempt at a stage of a pipeline, in the order in which they ended."""
        with database.reading(self.path) as db:
            stages = _records(db.execute("SELECT * FROM stages ORDER BY id"))
        for stage in stages:
            stage.update({side: msgspec.json.decode(stage[side]) for side in ("inputs", "outputs")})
            stage.update(msgspec.json.decode(stage.pop("details") or "{}"))
        return stages

    def state(self, tick: int | None = None) -> list[Record]:
        """The entities at the end of a tick, or as the file stands. The world is first.

        Each has `entity` (its name), `entity_id` and `class`, and then its fields. Injected plain
        objects follow: a graph with `nodes` and `edges`, and a container with `items`.
        """
        with database.reading(self.path) as db:
            entry, names = point_at(db, tick)
            state = state_at(db, entry)
        decode = state.decoder()
        numbers = sorted(state.entities(names), key=lambda number: number != names.get("world"))
        records = []
        for label, number in [*((state.labels[x], x) for x in numbers), *state.names.items()]:
            record = {"entity": label, "entity_id": number, "class": state.kinds[number]}
            if number > 0:
                fields = {name: decode(value) for name, value in state.fields[number].items()}
            else:
                fields = decode({"$ref": number})
                fields = {"items": fields} if is_container(state.fields[number]) else fields
            for name, value in fields.items():
                record[f"{name}_" if name in record else name] = value
            records.append(record)
        return records

    def panel(
        self, fields: str | Iterable[str], *, ticks: Iterable[int] | None = None
    ) -> list[Record]:
        """A record of `tick`, `agent`, `class` and the fields, for each character after each tick.

        A character's last record is of the tick in which it retired.
        """
        names, known = checked_fields(fields), set[str]()
        rows = read_panel(self.path, names, checked_ticks(ticks), known)
        check_found(names, known)
        return rows

    def why(self, path: str, tick: int | None = None, *, depth: int = 2) -> Write:
        """The last write to a field such as `town.weather`, and the writes that it had read.

        The path may lead into plain objects: `shop.db.orders['#W1'].status`. For a whole object,
        the answer is the last write anywhere in it.

        A read shows what the author was exposed to, not what moved it. For that, fork the run.
        """
        if type(depth) is not int or not 0 <= depth <= MAX_DEPTH:
            raise UsageError(f"the depth must be from 0 to {MAX_DEPTH}, not {depth!r}.")
        with database.reading(self.path) as db:
            entry, names = point_at(db, tick)
            target = locate(state_at(db, entry), names, path.strip())
            if database.is_light(db) and depth:
                log.warning("%s So it tells who wrote a field, but not the causes.", database.LIGHT)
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

        with database.reading(self.path) as db:
            database.require_reads(db)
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
        """The path, so that a `Run` is accepted wherever a path is."""
        return str(self.path)

    __str__ = __fspath__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        """Nothing is held open between calls."""

    def _repr_html_(self) -> str:
        from townsim.runs.report.notebook import notebook_html

        return notebook_html(self.path)

    def __repr__(self) -> str:
        return f"Run.open({str(self.path)!r})"
