"""`GrowingRun`: a page's data, piece by piece, from a run file that may still be written."""

import sqlite3
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from townsim.errors import UsageError
from townsim.runs.history import StateAtTick, advance, point_at, state_at
from townsim.runs.read_graph import (
    OUTSIDERS,
    Entry,
    ReadDependencies,
    ReadDependency,
    entries_of,
    gc_paused,
    guess_talk,
)
from townsim.runs.report import run_data
from townsim.runs.report.build import additions
from townsim.runs.report.run_data import Data
from townsim.runs.report.ticks import MOST_SHOWN, Population, Track, Turns, brief, clip
from townsim.runs.run import Run
from townsim.runtime.results import plain_decoder, short_repr
from townsim.state.changes import NO_CHANGES
from townsim.state.codec.decoding import tag_of
from townsim.state.codec.encoding import objects_in
from townsim.state.records import Encoded
from townsim.state.world import RETIRED, SETTINGS
from townsim.storage import database
from townsim.storage.model_calls import PERSON

_MOST_ITEMS, _MOST_MEMORIES, _MOST_LISTED, _LONGEST_EDITED = 100, 200, 5_000, 5_000
_MOST_ACTIVE = 20
_NO_FIELDS = (RETIRED, *SETTINGS)
_ROUNDS = ("Cast", "BeginTick", "Step")
_FOR_WATCHERS = (
    *("kind", "title", "version", "hasModels", "scripted", "cells"),
    *("metrics", "metricDescriptions", "news"),
)
_NOBODY = ""
LEAST_SKIPPED = 20_000
"""Fewer entries than these are read in less time than a page takes to open."""


class Progress(NamedTuple):
    """How far a run file goes: its last whole tick, and the last entry up to the next tick."""

    tick: int
    entry: int


def _progress(db: sqlite3.Connection) -> Progress:
    [(tick,)] = db.execute("SELECT coalesce(max(tick), 0) FROM ticks")
    select = "SELECT number FROM entries WHERE tick <= ? ORDER BY number DESC LIMIT 1"
    return Progress(tick, (db.execute(select, (tick,)).fetchone() or (0,))[0])


class _People:
    """The population so far. That of a long run may begin at a checkpoint, in the tick `first`."""

    def __init__(self, *, public: bool) -> None:
        self.lock = threading.Lock()
        self.public = public
        self.population = Population([], public=public)
        self.first = self.restarts = self._done = 0

    def catch_up(
        self, db: sqlite3.Connection, progress: Progress, cast: Sequence[str], needed: int
    ) -> None:
        """Read up to `progress`. Ticks before the one that is `needed` may be passed over."""
        is_first, cast = not self.restarts, cast[:MOST_SHOWN]
        if is_first or needed < self.first or not self.population.has_met(cast):
            self._restart(db, cast)
        if is_first and not self.public:  # a checkpoint does not say which fields are private
            self._skip_towards(db, needed)
        for entry in entries_of(db, self._done, progress.entry, observer=_NOBODY):
            if entry.author not in OUTSIDERS and not self.population.admit(entry.author):
                self._restart(db, cast)  # its earlier fields were passed over
                self.catch_up(db, progress, cast, needed)
                break
            self.population.note(entry.tick, entry.effects)
            self._done = entry.number
        self.population.note_ticks(db)
        if is_first and self.public and (names := list(self.population.names)) != sorted(names):
            self._restart(db, cast)
            self.catch_up(db, progress, cast, needed)

    def _restart(self, db: sqlite3.Connection, cast: Sequence[str]) -> None:
        names = dict.fromkeys([*self.population.names, *run_data.names_of(db), *cast])
        # The order in which characters were made, or first acted, can give their roles away.
        ordered = sorted(names) if self.public else list(names)
        self.population = Population(ordered, public=self.public)
        self.restarts, self.first, self._done = self.restarts + 1, 0, 0

    def _skip_towards(self, db: sqlite3.Connection, needed: int) -> None:
        """Begin at the last checkpoint before a tick ends, if no character has left by then."""
        for tick, entry, agents in db.execute(
            "SELECT tick, saved.entry, agents FROM checkpoints AS saved JOIN ticks USING (tick) "
            "WHERE tick <= ? AND saved.entry > ? ORDER BY 2 DESC LIMIT 1",
            (needed, LEAST_SKIPPED),
        ):
            select = "SELECT DISTINCT author FROM entries WHERE number <= ?"
            authors = {name for (name,) in db.execute(select, (entry,))}.difference(OUTSIDERS)
            population = Population(list(self.population.names))
            if population.begin(tick, state_at(db, entry), agents, authors):
                self.population, self.first, self._done = population, tick, entry


class _Reads:
    """The read dependencies so far."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._guessed_at = 0
        self._restart(set())

    def _restart(self, talk: set[str]) -> None:
        self._talk, self._done = talk, 0
        self._finder = ReadDependencies(talk.__contains__, guessed=True)
        self.dependencies: list[ReadDependency] = []

    @gc_paused()
    def catch_up(self, db: sqlite3.Connection) -> None:
        last = _progress(db).entry
        if last > 2 * self._guessed_at:  # a guess reads the whole file
            self._guessed_at = last
            if (talk := guess_talk(db)) != self._talk:
                self._restart(talk)
        for entry in entries_of(db, self._done, last):
            self.dependencies += self._finder.of_entry(entry)
            self._done = entry.number


class GrowingRun:
    """A run file's data for the live page. Any thread may ask, and nothing in the file is run.

    Entries are read once, and only when a page asks. With `public`, the data is for watchers, and
    is made from a list of what they may see.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._people = {public: _People(public=public) for public in (False, True)}
        self._reads = _Reads()
        self._state_lock = threading.Lock()
        self._state: tuple[int, StateAtTick] = sys.maxsize, StateAtTick()

    def progress(self) -> Progress:
        with database.reading(self.path) as db:
            return _progress(db)

    @gc_paused()
    def ticks(
        self, start: int, end: int, cast: Sequence[str], *, public: bool, needed: int | None = None
    ) -> Data:
        """The tracks and the story of a range of ticks. `cast` may name agents yet to act.

        The answer's `range` may begin as late as the tick that is `needed`, if that saves time.
        """
        people = self._people[public]
        with people.lock, database.reading(self.path) as db:
            progress = _progress(db)
            people.catch_up(db, progress, cast, start if needed is None else needed)
            start, end = max(start, people.first), min(end, progress.tick)
            data = run_data.timeline(people.population)
            story = data.pop("story")
            tracks, rest = _apart({name: data.pop(name) for name in ("traits", "map")}, start, end)
            return data | {
                "range": [start, end],
                "story": {tick: story[tick] for tick in range(start, end + 1) if tick in story},
                "tracks": tracks,
                "map": rest.get("map"),
                # Ticks that were sent under another shape do not fit with these.
                "shape": [people.restarts, *(list(tracks.get(x, ())) for x in ("traits", "map"))],
            }

    def totals(self, parent: Path | None, *, public: bool) -> Data:
        """All of a page's data that is not cut by ticks. A fork is compared with `parent`."""
        with database.reading(self.path) as db:
            data = run_data.totals(self.path, db, _progress(db).entry)
        return _for_watchers(data) if public else additions(Run(self.path), parent) | data

    def reach(self) -> dict[int, Data]:
        """Whom the interventions reached, by their entries."""
        with self._reads.lock, database.reading(self.path) as db:
            self._reads.catch_up(db)
            edits = run_data.interventions(db, _progress(db).entry)
            return run_data.spreads(edits, self._reads.dependencies)

    def network(self) -> Data:
        from townsim.runs.report.network import network  # networkx is slow to import

        with self._reads.lock, database.reading(self.path) as db:
            self._reads.catch_up(db)
            dependencies = list(self._reads.dependencies)
            people = self._people[False].population
            idle = [] if people.left_out else list(people.names)
            agents = list(dict.fromkeys([*idle, *run_data.names_of(db)]))
        return network(agents, dependencies)

    @gc_paused()
    def turns(self, tick: int, agent: str | None) -> Data:
        """A tick's entries, or those by one agent and what the others changed in it."""
        with database.reading(self.path) as db:
            select = "SELECT max(entry) FROM ticks WHERE tick < ?"
            after = db.execute(select, (tick,)).fetchone()[0] or 0
            select = "SELECT number FROM entries WHERE kind IN ('Setup', 'Inject') AND number <= "
            setups = db.execute(
                f"{select}coalesce((SELECT entry FROM ticks WHERE tick = 1), ?) AND tick = 0",
                (sys.maxsize,),
            )
            turns = Turns(db, tick, tick, {number for (number,) in setups})
            if database.settings_of(db).get("schedule") == "free" and agent is not None:
                select = "SELECT number FROM observations WHERE author = ? AND number <= ?"
                for (seen,) in db.execute(f"{select} ORDER BY 1 DESC LIMIT 1", (agent, after)):
                    turns.add(next(entries_of(db, seen - 1, seen)))
            authors: dict[int, str] = {}
            active = {}
            for entry in entries_of(db, after, observer=agent):
                if entry.tick > tick:
                    break
                if entry.tick == tick:
                    active[entry.author] = True
                if agent not in (None, entry.author):
                    entry = _with_changes_to(agent, entry)
                if agent in (None, entry.author) or entry.effects.changes or entry.kind in _ROUNDS:
                    turns.add(entry)
                    authors |= {read.entry: read.author for read in entry.effects.reads}
            part = turns.part((tick, tick), agent)
        part |= {"slots": turns.slot_names, "slotKeys": list(map(str, turns.slots))}
        return part | {"authors": authors, "active": list(active)[:_MOST_ACTIVE]}

    def place_of(self, entry: int) -> tuple[int, str] | None:
        """An entry's tick and author."""
        with database.reading(self.path) as db:
            select = "SELECT tick, author FROM entries WHERE number = ?"
            place: tuple[int, str] | None = db.execute(select, (entry,)).fetchone()
        return place

    def played_by_hand(self, after: int) -> list[str]:
        """The characters for which a person typed a cell after this tick."""
        with database.reading(self.path) as db:
            select = "SELECT DISTINCT agent FROM calls WHERE tick > ? AND purpose = ?"
            return [agent for (agent,) in db.execute(select, (after, PERSON))]

    def entity(self, name: str, tick: int | None) -> Data:
        """An entity's fields and memories after a tick or, without one, as the file stands.

        `name` is a label, a shared name or `#number`.
        """
        with self._state_lock, database.reading(self.path) as db:
            progress = _progress(db)
            entry, names = point_at(db, None if tick in (None, progress.tick) else tick)
            entry = min(entry, progress.entry)
            state = self._state_at(db, entry)
            numbers = sorted(state.entities(names), key=lambda x: x != names.get("world"))
            known = {state.labels[x]: x for x in reversed(numbers)} | names
            number = (known | {f"#{x}": x for x in numbers}).get(name)
            if number is None:
                raise UsageError(f"the world has nothing named {name!r} at this tick.")
            memories = db.execute(
                "SELECT tick, text, reflection FROM memories WHERE agent = ? AND entry <= ? "
                "ORDER BY rowid DESC LIMIT ?",
                (name, entry, _MOST_MEMORIES),
            )
            fields = state.fields[number]
            return {
                "number": number,
                "name": state.labels[number],
                "class": state.kinds[number],
                "fields": [_field(state, k, v) for k, v in fields.items() if k not in _NO_FIELDS],
                "memories": memories.fetchall(),
                "others": [(x, state.labels[x], state.kinds[x]) for x in numbers[:_MOST_LISTED]],
            }

    def _state_at(self, db: sqlite3.Connection, entry: int) -> StateAtTick:
        """The page mostly moves on by one tick, which is cheaper than to go from a checkpoint."""
        (known, state), self._state = self._state, (sys.maxsize, StateAtTick())
        [(checkpoint,)] = db.execute(
            "SELECT max(entry) FROM checkpoints WHERE entry <= ?", (entry,)
        )
        if (checkpoint or 0) <= known <= entry:
            advance(state, db, known, entry)
        else:
            state = state_at(db, entry)
        self._state = entry, state
        return state


def _with_changes_to(agent: str | None, entry: Entry) -> Entry:
    """Another's entry, with only its changes to this agent and to the objects that it holds."""
    effects = entry.effects
    own = {x for x, label in effects.labels.items() if agent in (label, label.partition(".")[0])}
    changes = [change for change in effects.changes if change.entity in own]
    return entry._replace(effects=replace(effects, changes=changes) if changes else NO_CHANGES)


def _apart(parts: dict[Any, Any], start: int, end: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Nested dicts as two: their tracks, cut to a range of ticks, and all else."""
    tracks: dict[Any, Any] = {}
    rest: dict[Any, Any] = {}
    for name, part in parts.items():
        if type(part) is Track:
            tracks[name] = part.between(start, end)
        elif type(part) is dict:
            tracks[name], rest[name] = _apart(part, start, end)
        else:
            rest[name] = part
    return tracks, rest


def _field(state: StateAtTick, name: str, value: Encoded) -> Data:
    """A field in short, its items if it has any, and its text for a form if it is plain data."""
    labels, kind = state.labels, type(value)
    field: Data = {"name": name, "text": clip(value) if kind is str else brief(value, labels)}
    if kind in (list, dict) and objects_in(value):
        field["text"] = short_repr(state.decoder()(value))
    elif kind is list:
        field["items"] = [brief(item, labels) for item in value[-_MOST_ITEMS:]]
    elif kind is dict and tag_of(value) is None:
        pairs = list(value.items())[-_MOST_ITEMS:]
        field["items"] = [f"{key}: {brief(item, labels)}" for key, item in pairs]
    if "items" in field:
        field["length"] = len(value)
    if _is_literal(value):
        typed = value if kind is str else repr(plain_decoder(labels)(value))
        if len(typed) <= _LONGEST_EDITED:
            field |= {"kind": kind.__name__, "typed": typed}
    return field


def _is_literal(value: Encoded) -> bool:
    """Whether it holds nothing that a literal would lose, such as an entity or a record."""
    if type(value) is dict:
        return tag_of(value) in (None, "$tuple", "$dict") and all(map(_is_literal, value.values()))
    return type(value) is not list or all(map(_is_literal, value))


def _for_watchers(data: Data) -> Data:
    """The totals without the seed, settings, code and errors, or who called a model and when."""
    usage, ending = data["usage"], data["ending"]
    edits = [each for each in data["interventions"] if not each["failed"]]
    return {name: data[name] for name in _FOR_WATCHERS} | {
        "file": "run",
        "settings": {"seed": "not shown", "planned_ticks": data["settings"]["planned_ticks"]},
        "fields": {},
        "ending": ending and {name: ending[name] for name in ("tick", "done", "agents")},
        "interventions": [{"tick": x["tick"], "ranIn": x["ranIn"], "code": ""} for x in edits],
        "failures": {"cells": data["failures"]["cells"], "kinds": []},
        "usage": {"models": usage["models"], "played": []},
        "steppedDown": [],
        "fork": None,
        "stages": [],
        "isPublic": True,
    }
