"""The report's data for each tick: the characters' fields and positions, and their turns."""

import math
import sqlite3
import sys
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec

from townsim.runs.history import StateAtTick, state_at
from townsim.runs.read_graph import Entry, kept_of
from townsim.runs.report.page import pack
from townsim.runtime.results import describe_change, is_shown, path_of, plain_decoder, short_repr
from townsim.state.changes import ChangeSet, Edit, FieldChange
from townsim.state.codec.decoding import tag_of
from townsim.state.codec.encoding import objects_in
from townsim.state.objects.table import class_name
from townsim.state.records import Encoded
from townsim.state.world import RETIRED
from townsim.storage.database import query_of
from townsim.storage.images import figure_keys, load_images, stage_figures
from townsim.storage.model_calls import decode_reply
from townsim.storage.scenes import read_scenes

MAX_TEXT = 20_000
"""The most characters shown of an observation, a cell, its output or a reply."""
MAX_VALUE = 400
_ITEMS, _DEPTH = 8, 4
Labels = Mapping[int, str]


def clip(text: str, most: int = MAX_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def brief(value: Encoded, labels: Labels, depth: int = 0) -> str:
    """A short text for an encoded value."""
    kind = type(value)
    if kind is str:
        return f'"{clip(value, MAX_VALUE)}"'
    if kind is float:
        return f"{value:.6g}"
    if kind is not list and kind is not dict:
        return str(value)
    tag = tag_of(value) if kind is dict else None
    if tag == "$entity":
        return labels.get(value[tag], f"#{value[tag]}")
    if depth == _DEPTH:
        return "…"
    content = value[tag] if tag else value

    def inner(part: Encoded) -> str:
        return brief(part, labels, depth + 1)

    if kind is list or tag in ("$tuple", "$set", "$frozenset"):
        ends = "[]" if kind is list else "()" if tag == "$tuple" else "{}"
        parts = map(inner, content)
    elif tag == "$record":
        ends, content = "()", content[1]
        parts = (f"{name}={inner(part)}" for name, part in content.items())  # type: ignore[assignment]
    elif tag in (None, "$dict"):
        ends, pairs = "{}", content if tag else content.items()
        parts = (f"{inner(key)}: {inner(part)}" for key, part in pairs)  # type: ignore[assignment]
    elif tag == "$int":
        return clip(content, MAX_VALUE)
    else:
        return clip(str(plain_decoder(labels)(value)), MAX_VALUE).encode(errors="replace").decode()
    more = f", and {len(content) - _ITEMS:,} more" if len(content) > _ITEMS else ""
    return ends[0] + ", ".join(islice(parts, _ITEMS)) + more + ends[1]


def worded(change: FieldChange, labels: Labels, *, created: bool) -> tuple[str | None, str]:
    """The value before and after, or None and what was done."""
    old, new = change.old, change.new
    if change.edits:
        more = f"; and {len(change.edits) - 3:,} more" if len(change.edits) > 3 else ""
        edits = "; ".join(_edit(edit, labels) for edit in change.edits[:3])
        return None, clip(edits, 2 * MAX_VALUE) + more
    if created:
        return None, f"= {clip(brief(new, labels), 2 * MAX_VALUE)}"
    if type(old) is type(new) is list and ((kept := kept_of(old, new)) or not old):
        if kept < len(new):
            return None, f"gained {clip(brief(new[kept:], labels)[1:-1], 2 * MAX_VALUE)}"
        return None, f"lost {clip(brief(old[:-kept], labels)[1:-1], 2 * MAX_VALUE)}"
    if type(old) is type(new) is dict and tag_of(old) is tag_of(new) is None:
        same = {key for key in old if key in new and old[key] == new[key]}
        old, new = ({k: v for k, v in side.items() if k not in same} for side in (old, new))
    return clip(brief(old, labels), 2 * MAX_VALUE), clip(brief(new, labels), 2 * MAX_VALUE)


def _holds_objects(value: Encoded) -> bool:
    return type(value) in (list, dict) and bool(objects_in(value))


def _edit(edit: Edit, labels: Labels) -> str:
    path = "".join(f"[{brief(key, labels)}]" for key in edit.path)
    value = brief(edit.value, labels)
    if edit.op == "set":
        done = f"= {value}"
    elif edit.op in ("splice", "text"):
        lost = edit.key[1] - edit.key[0]
        unit, gained = (" characters", value) if edit.op == "text" else ("", value[1:-1])
        steps = [f"lost {lost:,}{unit}"] * bool(lost) + [f"gained {gained}"] * bool(edit.value)
        done = " and ".join(steps)
    elif edit.op == "drop" or edit.value is None:
        done = f"{'lost' if edit.op == 'drop' else 'gained'} {brief(edit.key, labels)}"
    else:
        return f"{path}[{brief(edit.key, labels)}] = {value}"
    return f"{path} {done}".strip()


PLACE_FIELDS = ("place", "location", "position", "pos", "room", "where", "at", "cell", "site")
_AXES = (("x", "y"), ("col", "row"), ("column", "row"))
_SPATIAL = {*PLACE_FIELDS, *(name for pair in _AXES for name in pair)}
_SHORT, _PATIENCE, _MOST_PLACES, _MOST_SPEECH = 60, 20, 400, 40
_MOST_SEARCHES = 200
MOST_SHOWN = 10_000
"""Characters who have had no turn are shown only while there are fewer than these in all."""
_OF_A_LAYOUT = ("places", "streets", "kinds", "river")
_OF_THE_MAP = {*_OF_A_LAYOUT, "people", "colour", "grid", "positions", "network"}


class Track(list[Any]):
    """A value's history: a tick, the value from then on, a later tick, and so on."""

    def between(self, start: int, end: int) -> list[Any]:
        """The value at `start`, and its changes up to `end`."""
        ticks = range(0, len(self), 2)
        first, last = (bisect_right(ticks, tick, key=self.__getitem__) for tick in (start, end))
        return ([start, self[2 * first - 1]] if first else []) + self[2 * first : 2 * last]


def _note(track: Track, tick: int, value: Any) -> None:
    if track and track[-2] == tick:
        del track[-2:]
    if not track or track[-1] != value:
        track += tick, value


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _point(value: Encoded) -> list[float] | None:
    """A position from a pair of numbers: a list, a tuple, a record or a dict with x and y."""
    if type(value) is dict:
        value = value.get("$tuple") or value.get("$record", [None, value])[1]
    if type(value) is dict:
        value = next(([value[x], value[y]] for x, y in _AXES if x in value and y in value), None)
    pair = type(value) is list and len(value) == 2 and all(map(_is_number, value))
    return value if pair else None


class _Space:
    """The history of the scenes' grid, positions and network."""

    def __init__(self) -> None:
        self._grids = Track()
        self._tracks: dict[str, dict[str, Track]] = {"positions": {}, "network": {}}
        self._before: dict[str, Any] = {}
        self._tick = self._laid_out = 0
        self._spots: dict[str, Any] = {}

    def note(self, tick: int, scene: dict[str, Any]) -> None:
        grid = scene.get("grid")
        _note(self._grids, tick, grid and [grid["width"], grid["height"]])
        for part, tracks in self._tracks.items():
            if (rows := scene.get(part)) is not self._before.get(part):
                for name, row in (
                    dict.fromkeys(self._before.get(part) or ()) | (rows or {})
                ).items():
                    _note(tracks.setdefault(name, Track()), tick, row)
        self._before, self._tick = scene, tick

    def map(self) -> dict[str, Any] | None:
        positions, ties = self._tracks["positions"], self._tracks["network"]
        is_placed = positions or any(self._grids[1::2])
        if not is_placed and not ties:
            return None
        # One layout for the whole run, by each node's last ties, so that only the ties move. A run
        # that grows gets another when it has doubled, or has new nodes.
        is_stale = self._tick > 2 * self._laid_out or not ties.keys() <= self._spots.keys()
        if is_stale and not is_placed:
            from townsim.runs.network_layout import network_layout  # networkx is slow to import

            last: dict[str, list[str]] = {
                name: next(filter(None, track[::-2]), []) for name, track in ties.items()
            }
            self._spots, self._laid_out = network_layout(last), self._tick
        return {"grids": self._grids, "positions": positions, "ties": ties, "spots": self._spots}


class Population:
    """The characters of a run, with the history of their small fields and their positions.

    It is given the entries in order, and `note_ticks` may be called between any two ticks.
    """

    def __init__(self, agents: list[str], *, public: bool = False) -> None:
        """With `public`, it learns nothing of private fields."""
        self._public = public
        self.names = {name: index for index, name in enumerate(agents)}
        self.followed = set(agents)
        """Those whose fields are known, unlike those that only a scene has named."""
        self.left_out: set[str] = set()
        """The characters of a crowd whose fields and positions are not kept."""
        self._traits: dict[str, dict[int, Track]] = {}
        self._index: dict[int, int] = {}
        self._born: dict[int, int] = {}
        self._retired: dict[int, int] = {}
        self._classes: set[str] = set()
        self._length: Counter[str] = Counter()
        """How many more long values than short a field has had. A mostly long one is dropped."""
        self._spatial: dict[int, dict[str, Encoded]] = {}
        self._labels: dict[int, str] = {}
        self._points: dict[int, Track] = {}
        self.colour: str | None = None
        """The field by which the scenes colour the characters."""
        self.story: dict[int, dict[str, Any]] = {}
        """What the scenes say of each tick, besides the map."""
        self._last_tick = -1
        self._gone: dict[int, int] = {}
        self._searches = 0
        self._layouts, self._space = Track(), _Space()
        self._where: dict[int, Track] = {}
        self._stored: deque[tuple[int, str]] = deque()
        self._scenes = read_scenes(iter(self._stored.popleft, None))

    def begin(self, tick: int, state: StateAtTick, agents: int, authors: set[str]) -> bool:
        """Take a state in place of the entries up to it, by `authors`, in a tick with `agents`.

        False if a character has left, since a state does not tell when. It is then of no use.
        """
        kinds = {number: kind for number, kind in state.kinds.items() if number > 0}
        self._note_births(tick, kinds, state.labels)
        changes = [
            FieldChange(number, field, False, None, value)
            for number, fields in state.fields.items()
            for field, value in fields.items()
            if number in self._index or field in _SPATIAL or field == RETIRED
        ]
        self.note(tick, ChangeSet(changes, labels=state.labels))
        present = {state.labels[number] for number in self._born}
        return len(self._born) == agents and authors <= present and not self._retired

    def has_met(self, names: Iterable[str]) -> bool:
        return all(name in self.followed or name in self.left_out for name in names)

    def admit(self, author: str) -> bool:
        """List the author of an entry. False if the entries must be given again, with its name.

        In a crowd nearly every tick has new authors, so that waits until there are many.
        """
        if author in self.left_out:
            self.names.setdefault(author, len(self.names))
            waiting = len(self.names) - len(self.followed)
            return 10 * waiting < min(len(self.followed), len(self.left_out))
        return author in self.followed

    def _note_births(self, tick: int, kinds: dict[int, str], labels: Labels) -> None:
        kinds = {number: class_name(kind) for number, kind in kinds.items()}
        self._classes |= {kind for n, kind in kinds.items() if labels.get(n) in self.names}
        for number, kind in kinds.items():
            if kind in self._classes:  # also those whose turn never came
                name = labels.get(number, f"{kind}#{number}")
                self._born[number] = tick
                if name in self.names or len(self.names) < MOST_SHOWN:
                    self.followed.add(name)
                    self._index[number] = self.names.setdefault(name, len(self.names))
                else:
                    self.left_out.add(name)

    def note(self, tick: int, effects: ChangeSet) -> None:
        labels = effects.labels
        if effects.created:
            self._note_births(tick, effects.created, labels)
        for change in effects.changes:
            index, field, value = self._index.get(change.entity), change.field, change.new
            if field == RETIRED and change.entity in self._born:
                self._retired[change.entity] = tick
                continue
            if change.private and self._public:
                continue
            if field in _SPATIAL and not change.edits:
                spatial = self._spatial.setdefault(change.entity, {})
                spatial[field], self._labels[change.entity] = value, labels.get(change.entity, "")
                if index is not None and (point := _position(spatial)):
                    _note(self._points.setdefault(index, Track()), tick, point)
            if index is None or self._length[field] > _PATIENCE or field == "name":
                continue
            # An object changes without its field changing, so its first value would mislead.
            is_large = bool(change.edits) or _holds_objects(value)
            if type(value) in (list, dict):
                value = brief(value, labels)
            if is_large or (type(value) is str and len(value) > _SHORT):
                value = "(large)" if is_large else f"{value[: _SHORT - 1]}…"
                self._length[field] += 1
            elif change.new:
                self._length[field] -= 1
            _note(self._traits.setdefault(field, {}).setdefault(index, Track()), tick, value)
            if self._length[field] > _PATIENCE:
                del self._traits[field]

    def traits(self) -> dict[str, dict[int, Track]]:
        return {name: each for name, each in self._traits.items() if self._length[name] <= 0}

    def note_ticks(self, db: sqlite3.Connection) -> None:
        """Take in the scenes and the departures of the ticks that are new."""
        select = "SELECT tick, entry, agents, roots, scene FROM ticks WHERE tick > ? ORDER BY tick"
        [(last,)] = db.execute("SELECT max(tick) FROM ticks")
        births = sorted(self._born.values())
        retiring = defaultdict(list)
        for number, tick in self._retired.items():
            retiring[max(tick, self._last_tick + 1)].append((number, tick))
        for tick, entry, agents, roots, scene in db.execute(select, (self._last_tick,)):
            self._last_tick, self._gone = tick, dict(retiring[tick]) | self._gone
            fewer = agents < bisect_right(births, tick) - len(self._gone)
            if fewer and self._searches <= _MOST_SEARCHES * (tick + 1) / (last + 1):
                self._searches += 1
                kept = set(state_at(db, entry).entities(msgspec.json.decode(roots)))
                for number, born in self._born.items():
                    if born <= tick and number not in kept:
                        self._gone.setdefault(number, tick)
            if scene is not None:
                self._stored.append((tick, scene))
                self._note_scene(*next(self._scenes))
        if last is not None and self._searches > _MOST_SEARCHES:
            self._searches = _MOST_SEARCHES  # a run that grows may search once for each call

    def departures(self) -> dict[int, int]:
        """The tick in which each character that retired or left the world did so."""
        gone = self._retired | self._gone
        return {self._index[number]: tick for number, tick in gone.items() if number in self._index}

    def _note_scene(self, tick: int, scene: dict[str, Any]) -> None:
        if self.left_out:
            scene = _without(self.left_out, scene)
        self._space.note(tick, scene)
        self.colour = scene.get("colour") or self.colour
        _note(self._layouts, tick, {part: scene.get(part) for part in _OF_A_LAYOUT})
        present = {self.names.setdefault(name, len(self.names)) for name in scene["people"]}
        for index in self._where.keys() - present:
            _note(self._where[index], tick, None)
        for name, place in scene["people"].items():
            _note(self._where.setdefault(self.names[name], Track()), tick, place)
        told = {part: value for part, value in scene.items() if part not in _OF_THE_MAP}
        self.story[tick] = told | speech_of(scene["speech"])

    def map(self) -> dict[str, Any] | None:
        """The places and who is where, or None."""
        if self._where and any(layout["places"] for layout in self._layouts[1::2]):
            return {"layouts": self._layouts, "where": self._where}
        return self._space.map() or self._guessed_map()

    def _guessed_map(self) -> dict[str, Any] | None:
        if self._points:
            return {"points": self._points}
        for field in PLACE_FIELDS:
            where = self._traits.get(field, {})
            values = {value for track in where.values() for value in track[1::2]} - {None, ""}
            if 0 < len(values) <= _MOST_PLACES and all(type(value) is str for value in values):
                layout = {"places": self._positions(sorted(values)), "streets": []}
                return {"layouts": Track([0, layout]), "where": where, "field": field}
        return None

    def _positions(self, places: list[str]) -> dict[str, Any]:
        """Where the places' own entities say that they are, or else on a grid."""
        given = {self._labels[n]: _position(spatial) for n, spatial in self._spatial.items()}
        if all(given.get(place) for place in places):
            return {place: given[place] for place in places}
        across = math.ceil(math.sqrt(1.5 * len(places)))
        return {place: [i % across, i // across] for i, place in enumerate(places)}


def _without(names: set[str], scene: dict[str, Any]) -> dict[str, Any]:
    kept = {
        part: {name: row for name, row in scene[part].items() if name not in names}
        for part in ("people", "positions", "network")
        if scene.get(part)
    }
    for name, others in kept.get("network", {}).items():
        kept["network"][name] = [other for other in others if other not in names]
    return scene | kept


def speech_of(speech: Sequence[Sequence[str]]) -> dict[str, Any]:
    """A scene's first remarks, and how many it has."""
    first = [[by, clip(words, 300)] for by, words in speech[:_MOST_SPEECH]]
    return {"speech": first, "speakers": len(speech)}


def _position(spatial: dict[str, Encoded]) -> list[float] | None:
    candidates = (spatial, *(spatial.get(field) for field in PLACE_FIELDS))
    return next(filter(None, map(_point, candidates)), None)


MAX_BYTES = 100_000_000
"""The limit on packed turns. Later ticks keep only their map and metrics, as the page says."""
MOST_SET_UP = 50_000
"""The most changes shown of a setup. The page says how many more there were."""
_PART_WEIGHT = 5_000
_QUIET = ("Define", "Cast", "Survey", "BeginTick", "OpenSession", "CloseSession", "CallRoutines")


class Turns:
    """What everyone saw, wrote, changed and read, packed in parts that the page opens on demand.

    `note` must be given the run's entries in order.
    """

    def __init__(self, db: sqlite3.Connection, start: int, end: int, setups: set[int]) -> None:
        self.db, self.start, self.end, self.setups = db, start, end, setups
        self.parts: dict[str, str] = {}
        self.index: list[tuple[int, int]] = []
        """The first tick and the first entry of each part."""
        self.slots: dict[tuple[int | str, str], int] = {}
        self.slot_names: list[tuple[str, str]] = []
        """Each slot's path, as the name that it begins with and the rest."""
        self.names: dict[str, int] = {}
        self.authors: list[int] = []
        """The author of each entry, by entry number, as a position in `names`."""
        self._observed: dict[str, tuple[int, int]] = {}
        self._entries: list[dict[str, Any]] = []
        self._weight = self._bytes = 0
        self._round, self._setup_room = -1, MOST_SET_UP
        self._query = query_of(db)
        self._figures = figure_keys(self._query, 0, sys.maxsize)

    def note(self, row: Entry) -> None:
        writer = self.names.setdefault(row.author, len(self.names))
        self.authors += [writer] * (row.number + 1 - len(self.authors))
        if self._weight > _PART_WEIGHT and row.tick != self._entries[-1]["tick"]:
            self.close_part()
        self.add(row)

    def add(self, row: Entry) -> None:
        """Put an entry in the open part, if it is of the right ticks and has something to show."""
        number, tick, kind, author, cell, text, output, error, effects = row
        if kind == "Observe" and (text or author not in self._observed):
            self._observed[author] = tick, number
        if kind in ("Cast", "BeginTick", "Step") and not error:
            self._round = self._round + 1 if kind == "Cast" else -1
        if not self.start <= tick <= self.end:
            return
        if kind in _QUIET and not (error or (effects.reads and effects.changes)):
            return
        labels = effects.labels
        texts = {"text": text, "output": output, "error": error}
        entry: dict[str, Any] = {"number": number, "tick": tick, "kind": kind, "author": author}
        entry |= {name: clip(said) for name, said in texts.items() if said}
        if number in self._figures:
            images = load_images(self._query, self._figures[number])
            entry["figures"] = [(image.url, image.description) for image in images]
            self._weight += _PART_WEIGHT // 20 * len(images)
        if self._round > 0:
            entry["round"] = self._round
        if cell:
            entry["cell"] = cell
        if kind == "Cell" and self._observed.get(author, (tick,))[0] < tick:
            entry["saw"] = self._observed[author][1]  # its reply came in a later tick
        changes = list(filter(is_shown, effects.changes))
        if kind == "Setup":
            changes, rest = changes[: self._setup_room], changes[self._setup_room :]
            entry["omitted"], self._setup_room = len(rest), self._setup_room - len(changes)
        entry["changes"] = [self._change(change, effects) for change in changes]
        # Each read is a slot and how far back its write was, which packs well.
        reads = [read for read in effects.reads if read.entry not in self.setups or not tick]
        entry["read"] = [self._slot(read.entity, read.field, labels) for read in reads]
        entry["back"] = [number - read.entry for read in reads]
        self._entries.append(entry)
        self._weight += 1 + len(effects.changes) + len(reads)

    def _change(self, change: FieldChange, effects: ChangeSet) -> tuple[int, str | None, str]:
        """Its slot, and the value before and after, or None and what was done."""
        number, labels = change.entity, effects.labels
        if number > 0 and not (_holds_objects(change.old) or _holds_objects(change.new)):
            slot = self._slot(number, change.field, labels)
            return slot, *worded(change, labels, created=number in effects.created)
        told = describe_change(change, "", labels, effects.objects)
        slot = self._slot(number, told.field, {number: told.entity})
        if number in effects.created:
            return slot, None, f"= {short_repr(told.new)}"
        text = str(told).removeprefix(told.path).removeprefix(":").strip()
        if text == f"{short_repr(told.old)} → {short_repr(told.new)}":
            return slot, short_repr(told.old), short_repr(told.new)
        return slot, None, clip(text, 2 * MAX_VALUE)

    def _slot(self, entity: int, field: str, labels: dict[int, str]) -> int:
        if (slot := self.slots.get((entity, field))) is not None:
            return slot
        label = labels.get(entity, f"#{entity}")
        key = (entity if entity > 0 else label, field)  # an object's path changes as it is moved
        slot = self.slots.get(key)
        if slot is None:
            slot = self.slots[key] = len(self.slots)
            head = label if entity > 0 else label.partition(".")[0]
            self.slot_names.append((head, path_of(label, field)[len(head) :]))
        return slot

    def part(self, span: tuple[int, int], agent: str | None = None) -> dict[str, Any]:
        """The entries of the open part, with the calls and the problems of these ticks."""
        problems = self.db.execute(
            "SELECT tick, agent, message FROM problems WHERE tick BETWEEN ? AND ?", span
        )
        return {
            "entries": self._entries,
            "calls": self._calls(span, agent),
            "problems": [(tick, who, clip(message)) for tick, who, message in problems],
        }

    def close_part(self, *, last: bool = False) -> None:
        if not self._entries and self.index:
            return
        first = self._entries[0] if self._entries else {"tick": self.start, "number": 0}
        until = self.end if last else self._entries[-1]["tick"]
        packed = pack(self.part((first["tick"], until)))
        self.parts[f"turns{len(self.index)}"] = packed
        self.index.append((first["tick"], first["number"]))
        self._entries, self._weight, self._bytes = [], 0, self._bytes + len(packed)
        if self._bytes > MAX_BYTES:
            self.end = until

    def _calls(self, span: tuple[int, int], only: str | None) -> list[dict[str, Any]]:
        # Outside a simulation, all is shown as tick 0, whatever a call is filed under.
        [(has_ticks,)] = self.db.execute("SELECT EXISTS (SELECT 1 FROM ticks)")
        calls = []
        for call, tick, agent, purpose, model, reused, told, stored in self.db.execute(
            "SELECT calls.id, tick * ?, agent, purpose, model, reused, messages.text, reply "
            "FROM calls LEFT JOIN messages ON messages.id = prompt "
            "WHERE tick * ? BETWEEN ? AND ? AND agent = coalesce(?, agent) ORDER BY calls.id",
            (has_ticks, has_ticks, *span, only),
        ):
            reply = decode_reply(stored)
            said = "\n".join([reply.text, *(f"{name}({args})" for name, args in reply.tool_calls)])
            calls.append(
                {"tick": tick, "agent": agent, "purpose": purpose, "model": model, "reused": reused}
                | {"told": clip(told or ""), "text": clip(said.strip()), "error": reply.error}
                | {"id": call, "reasoning": clip(reply.reasoning)}
                | {"tokens": reply.prompt_tokens + reply.completion_tokens}
            )
            if not has_ticks and (images := stage_figures(self._query, call)):
                calls[-1]["figures"] = [(image.url, image.description) for image in images]
        return calls
