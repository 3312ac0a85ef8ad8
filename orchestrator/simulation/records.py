"""All of a simulation's SQL: what it reads from a run file, and the rows that it adds."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from townsim import protocol as p
from townsim.agents.conversation import Conversation
from townsim.agents.models.recording import save_conversation
from townsim.errors import UsageError
from townsim.orchestrator.simulation.config import RunSettings
from townsim.orchestrator.simulation.events import TickReport
from townsim.orchestrator.simulation.ticks.director import Direction
from townsim.runtime.client import KernelClient, value_of
from townsim.state.codec.encoding import valid_text
from townsim.state.world import Scene
from townsim.storage import activity, database
from townsim.storage.database import to_json
from townsim.storage.file import RunFile
from townsim.storage.journal import IS_FUNCTION
from townsim.storage.model_calls import Conversations
from townsim.storage.scenes import read_scenes, stored_scene, with_changes
from townsim.util import PathLike, check_count

log = logging.getLogger("townsim.agents")


class RunStatus(NamedTuple):
    """The state and the totals of a run at the end of its last whole tick."""

    entry: int
    """The number of that tick's last entry."""
    metrics: p.TickMetrics
    cells: int
    failed_cells: int
    problems: int
    stepped_down: tuple[str, ...] = ()


class EntryRow(NamedTuple):
    """A journal entry as the run file holds it."""

    number: int
    tick: int
    kind: str
    author: str
    message: bytes


class ParentEdit(NamedTuple):
    """An edit that the orchestrator of a fork's parent made by hand, and the fork is to repeat."""

    position: int
    failed: bool
    """Whether the edit failed in the parent too."""
    labels: dict[int, str]
    """The entities that the edit refers to, by number."""
    entry: p.AnyEntry


class RunRecorder:
    """The reader and writer of an open simulation's own rows.

    A write is only queued, and reaches the file with the next commit, unless its method commits.
    """

    status: RunStatus
    """Set by `load_status` and by `end_tick`."""

    def __init__(self, file: RunFile, conversations: Conversations, settings: RunSettings) -> None:
        self.file = file
        self.conversations = conversations
        self.settings = settings
        self._stored_scene: tuple[int | None, Scene | None] = None, None

    @property
    def tick(self) -> int:
        """The last whole tick."""
        return self.status.metrics.tick

    def plan(self, ticks: int) -> None:
        """Commit that this many more ticks are to run."""
        check_count("ticks", ticks, 0)
        if self.tick + ticks >= 2**63:
            raise UsageError(f"{ticks} ticks are more than a run file can count.")
        self.settings.planned_ticks = self.tick + ticks
        self.file.set(planned_ticks=self.settings.planned_ticks)
        self.file.commit()

    def direct(self, direction: Direction) -> None:
        """Commit a direction, in place of any that was to begin as late or later."""
        earlier = [each for each in self.settings.directions if each.since < direction.since]
        self.settings.directions = [*earlier, direction]
        self.file.set(directions=self.settings.directions)
        self.file.commit()

    def load_status(self) -> None:
        query = self.file.query
        [(entry, outcome)] = query(
            "SELECT entry, outcome FROM ticks JOIN entries ON entry = number "
            "ORDER BY ticks.tick DESC LIMIT 1"
        )
        metrics = p.decode_outcome(outcome).value
        assert isinstance(metrics, p.TickMetrics)
        [(cells, failed)] = query("SELECT sum(cells), sum(failed_cells) FROM ticks")
        [(problems,)] = query("SELECT count(*) FROM problems")
        stepped_down = activity.steps_after_step_down(query, metrics.tick)
        self.status = RunStatus(entry, metrics, cells, failed, problems, tuple(stepped_down))

    def end_setup(self, entry: int, metrics: p.TickMetrics) -> None:
        """Queue tick 0, which is the world as it was set up."""
        self.status = RunStatus(entry, metrics, 0, 0, 0)
        self._put_tick(entry, metrics, 0, 0)

    def end_tick(
        self,
        entry: int,
        metrics: p.TickMetrics,
        report: TickReport,
        conversations: Iterable[Conversation],
    ) -> None:
        """Commit all that makes a tick whole. `entry` is the number of its `EndTick`."""
        cells, failed = len(report.cells), sum(not cell.ok for cell in report.cells)
        problems = [
            (metrics.tick, position, agent, valid_text(message))
            for position, (agent, message) in enumerate(report.problems)
        ]
        stepped_down = self.status.stepped_down
        if fresh := sorted(set(report.stepped_down).difference(stepped_down)):
            stepped_down = tuple(sorted([*stepped_down, *fresh]))
            more = f" and {len(fresh) - 3:,} more" if len(fresh) > 3 else ""
            log.warning(
                "%s%s kept failing at code, and stepped down to choice in tick %d.",
                ", ".join(fresh[:3]),
                more,
                metrics.tick,
            )
        with self.file.lock:  # or an attached process could commit half of the tick's rows
            for conversation in conversations:
                save_conversation(self.conversations, conversation, entry)
            self.file.put("problems", *problems)
            self._put_tick(entry, metrics, cells, failed)
            before = self.status
            self.status = RunStatus(
                entry,
                metrics,
                before.cells + cells,
                before.failed_cells + failed,
                before.problems + len(problems),
                stepped_down,
            )
        self.file.commit()

    def complete_scene(self, metrics: p.TickMetrics, client: KernelClient) -> None:
        """Fill in the parts of a tick's scene that came as changes to the tick before."""
        (tick, before), scene = self._stored_scene, metrics.scene
        given = {"positions": metrics.positions_changes, "values": metrics.values_changes}
        for part, changes in given.items():
            if scene is not None and changes is not None:
                if tick != metrics.tick - 1:  # as after a resume
                    scene = value_of(client.ask(p.PeekMetrics()), p.TickMetrics).scene
                    break
                rows: Any = with_changes(getattr(before, part), changes)
                scene = replace(scene, **{part: rows})
        metrics.scene = scene

    def _put_tick(self, entry: int, metrics: p.TickMetrics, cells: int, failed: int) -> None:
        tick, file = metrics.tick, self.file
        stored_tick, before = self._stored_scene
        scene = metrics.scene and stored_scene(
            metrics.scene, before if stored_tick == tick - 1 else None, metrics.positions_changes
        )
        self._stored_scene = tick, metrics.scene
        file.put("metrics", *((tick, *metric) for metric in metrics.metrics.items()))
        row = (metrics.state_hash, metrics.agents, metrics.done, cells, failed)
        file.put("ticks", (tick, entry, *row, to_json(metrics.roots), scene))
        file.run("DELETE FROM open_tick")

    def last_scene(self) -> Scene | None:
        rows = self.file.query("SELECT tick, scene FROM ticks WHERE scene NOT NULL ORDER BY tick")
        [(tick, scene)] = deque(read_scenes(rows), maxlen=1) or [(-1, {})]
        try:
            return msgspec.convert(scene, Scene) if tick == self.tick else None
        except msgspec.ValidationError:  # a position that is not a finite number
            return None

    def interventions(self, tick: int) -> list[str]:
        select = "SELECT code FROM interventions WHERE tick = ? ORDER BY position"
        return [code for (code,) in self.file.query(select, tick)]

    def add_intervention(self, tick: int, code: str) -> None:
        """Commit code that is to run at the start of a tick."""
        self.file.put("interventions", (tick, len(self.interventions(tick)), code))
        self.file.commit()

    def arrivals(self, tick: int, *, late: bool) -> list[list[str]]:
        """The groups of agents that went on together in a tick of the free schedule, in order.

        With `late`, the one group that was still waiting when the tick ended.
        """
        select = "SELECT agents FROM arrivals WHERE tick = ? AND late = ? ORDER BY position"
        rows = self.file.query(select, tick, late)
        return [msgspec.json.decode(agents, type=list[str]) for (agents,) in rows]

    def add_arrivals(self, tick: int, position: int, agents: list[str], *, late: bool) -> None:
        self.file.put("arrivals", (tick, position, to_json(agents), late))

    def late_turn(self, agent: str, before: int) -> tuple[int, str]:
        """The tick in which an agent's latest late turn began, and that turn as JSON."""
        select = "SELECT max(tick), turn FROM late_turns WHERE agent = ? AND tick < ?"
        [(tick, turn)] = self.file.query(select, agent, before)
        return tick, turn

    def add_late_turn(self, tick: int, agent: str, turn: msgspec.Struct) -> None:
        self.file.put("late_turns", (tick, agent, to_json(turn)))

    def has_cached_replies(self) -> bool:
        """Whether a fork holds replies of its parent for the ticks to come."""
        select = "SELECT 1 FROM spare_replies WHERE tick > ? LIMIT 1"
        return bool(self.file.query(select, self.tick))

    def forget_cached_replies(self, agent: str) -> None:
        self.file.run("DELETE FROM spare_replies WHERE agent = ?", agent)

    def parent_edits(self, *, later_too: bool = False) -> Iterator[ParentEdit]:
        """The edits of a fork's parent that are due by the last whole tick, in order."""
        rows = self.file.query(
            "SELECT position, failed, entities, message FROM inherited WHERE tick <= ? ORDER BY 1",
            math.inf if later_too else self.tick,
        )
        for position, failed, entities, message in rows:
            labels = msgspec.json.decode(entities, type=dict[int, str])
            yield ParentEdit(position, bool(failed), labels, p.decode_entry(message))

    def remove_parent_edit(self, position: int) -> None:
        self.file.run("DELETE FROM inherited WHERE position = ?", position)


class RunReader:
    """A read-only view of a run file, for planning a fork and for replay."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self.is_light = database.is_light(db)

    def query(self, statement: str, *values: Any) -> list[Any]:
        """The `Query` that the storage layer's readers take."""
        return self._db.execute(statement, values).fetchall()

    def settings(self) -> dict[str, Any]:
        return database.settings_of(self._db)

    def ticks(self) -> list[tuple[int, int, str]]:
        """Each tick, with the number of its last entry and its state hash."""
        return self.query("SELECT tick, entry, state_hash FROM ticks ORDER BY tick")

    def end_of(self, tick: int) -> int:
        """The number of a tick's last entry."""
        return database.end_of(self._db, tick)

    def tick_before(self, entry: int) -> tuple[int, int] | None:
        """The last tick that ended before an entry, and the number of that tick's last entry."""
        [(tick, end)] = self.query("SELECT max(tick), entry FROM ticks WHERE entry < ?", entry)
        return None if tick is None else (tick, end)

    def cell_counts(self, tick: int) -> tuple[int, int]:
        """How many cells had run by the end of a tick, and how many of them had failed."""
        select = "SELECT total(cells), total(failed_cells) FROM ticks WHERE tick <= ?"
        [(cells, failed)] = self.query(select, tick)
        return int(cells), int(failed)

    def agents_and_hash(self, tick: int) -> tuple[int, str]:
        rows = self.query("SELECT agents, state_hash FROM ticks WHERE tick = ?", tick)
        return rows[0] if rows else (0, "")

    def tick_and_text(self, entry: int) -> tuple[int, str]:
        """An entry's tick, and its code or its observation."""
        [(tick, text)] = self.query("SELECT tick, text FROM entries WHERE number = ?", entry)
        return tick, text

    def first_segment(self, entry: int) -> EntryRow | None:
        """The entry with this number or, if it resumes a cell, the entry that began the cell."""
        rows = self.query(
            "SELECT number, tick, kind, author, message FROM entries "
            "WHERE number = (SELECT coalesce(cell, number) FROM entries WHERE number = ?)",
            entry if abs(entry) < 2**63 else 0,
        )
        return EntryRow(*rows[0]) if rows else None

    def earlier_alike(self, row: EntryRow, after: int) -> list[p.AnyEntry]:
        """The entries between number `after` and `row` that have `row`'s kind and author."""
        select = (
            "SELECT message FROM entries "
            "WHERE number > ? AND number < ? AND kind = ? AND author = ?"
        )
        rows = self.query(select, after, row.number, row.kind, row.author)
        return [p.decode_entry(message) for (message,) in rows]

    def characters(self) -> list[str]:
        """The sessions that have taken a turn."""
        select = (
            "SELECT author FROM entries WHERE kind = 'Observe' "
            f"OR kind = 'Cell' AND instr(message, {IS_FUNCTION}) GROUP BY author"
        )
        return [author for (author,) in self.query(select)]

    def count_turns(self) -> int:
        """How many turns a rule-based run has had, including those with nothing to do."""
        [(observed,)] = self.query("SELECT count(*) FROM entries WHERE kind = 'Observe'")
        batches = self.query("SELECT outcome FROM entries WHERE kind = 'CallRoutines'")
        values = (p.decode_outcome(outcome).value for (outcome,) in batches)
        return int(observed) + sum(len(x.chosen) for x in values if isinstance(x, p.Routines))

    def has_entries_by(self, author: str, after: int) -> bool:
        select = "SELECT 1 FROM entries WHERE number > ? AND author = ? LIMIT 1"
        return bool(self.query(select, after, author))


@contextmanager
def reading(path: PathLike, *, thorough: bool = False) -> Iterator[RunReader]:
    with database.reading(Path(path).expanduser(), thorough=thorough) as db:
        yield RunReader(db)
