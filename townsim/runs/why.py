"""Traces a field back: who wrote it, and whose writes they had read."""

from __future__ import annotations

import re
import sqlite3
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from townsim.errors import UsageError
from townsim.protocol import ORCHESTRATOR
from townsim.runs.paths import Place
from townsim.runtime.results import Change, Label, describe_change, is_shown, path_of, plain_decoder
from townsim.state.changes import NO_CHANGES, SMALL, ChangeSet, FieldRead
from townsim.state.codec.encoding import added_field
from townsim.state.objects.table import class_name, is_item, pairs_of
from townsim.state.permissions.rights import WORLD
from townsim.storage import database
from townsim.storage.journal import decode_effects

MAX_CAUSES = 4
"""How many earlier writes are followed from each cell, in the order of `Tracer._ranked`."""
RECENT = 300
"""How many of the latest entries with changes show how often each field changes."""

_KEYS = re.compile(r"\[[^\]]*\]")
_SAMPLE, _TRIED = 100, 8
_HOOKS = {"Setup": "setup()", "Step": "step()", "BeginTick": "the clock", "Inject": "inject()"}
_MOST_BEGUN = 8
Wanted = Mapping[tuple[int, str], int]
"""Fields of entities and objects, each with how often fields of its name have changed of late."""


@dataclass(frozen=True, kw_only=True)
class Write:
    """A cell, hook or injection, with those of its changes that matter here."""

    entry: int
    tick: int
    author: str
    code: str
    changes: list[Change]
    created: list[str] = field(default_factory=list)
    """The entities and objects in `changes` that it made. Their fields had no old value."""
    causes: list[Write] = field(default_factory=list)
    """Earlier writes that it, or its author's observation in that tick, had read."""
    more_causes: int = 0
    """How many more there were."""
    round: int = added_field(0, repr=False)
    """For a cell, the round of the tick in which it ran."""
    queries: tuple[tuple[str, str], ...] = added_field((), repr=False)
    """For `step()`, each prompt that the model named `world` answered then, with the reply."""


class Tracer:
    """A search of a run's entries for a field's last write, and for the writes that it had read."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._changed: dict[int, Counter[str]] = {}

    def last_write(self, place: Place, until: int, depth: int) -> Write:
        # The changes come first in an entry's effects, and each begins with a number.
        mark = "[[[" if place.inside else f'[{place.number},"'
        if not (place.inside or is_item(place.field or "")):
            mark += f'{place.field}",'
        rows = self.db.execute(
            "SELECT number, effects FROM entries WHERE number <= ? AND kind != 'Observe' "
            "AND instr(effects, ?) ORDER BY number DESC",
            (until, mark),
        )
        for number, text in rows:
            changes = filter(place.is_written_by, decode_effects(text).changes)
            if wanted := {(change.entity, change.field): 0 for change in changes}:
                return self._write(number, wanted, {}, depth)
        if birth := self._birth(place.number):
            wanted = {(place.number, place.field or ""): 0}
            return self._write(birth, wanted, {place.number: place.label}, depth)
        raise UsageError(f"no write to {place.field or place.label} is on record.")

    def _birth(self, number: int) -> int | None:
        """The entry that brought an object into the world."""
        select = "SELECT number, effects FROM entries WHERE instr(effects, ?) ORDER BY number"
        for entry, text in self.db.execute(select, (f'"{number}":["',)):
            objects = decode_effects(text).objects
            if objects and number in objects.defined:
                return int(entry)
        return None

    def _write(self, number: int, wanted: Wanted, paths: dict[int, str], depth: int) -> Write:
        """`paths` names the wanted objects, as an entry does not name those that it makes."""
        tick, kind, author, code, text = self.db.execute(
            "SELECT z.tick, a.kind, a.author, a.text, z.effects FROM entries AS z "
            "JOIN entries AS a ON a.number = coalesce(z.cell, z.number) WHERE z.number = ?",
            (number,),
        ).fetchone()
        effects = decode_effects(text) if text else NO_CHANGES
        reads, labels = list(effects.reads), dict(effects.labels)
        if kind in ("Cell", "Reveal"):
            for (seen,) in self.db.execute(
                "SELECT effects FROM entries WHERE number < :number AND author = :author "
                "AND effects IS NOT NULL AND tick = :tick "
                "AND number > (SELECT entry FROM ticks WHERE tick = :tick - 1)",
                {"number": number, "author": author, "tick": tick},
            ):
                observed = decode_effects(seen)
                reads.extend(observed.reads)
                labels = observed.labels | labels
        read_from = self._ranked(number, author, wanted, reads, labels) if depth else {}
        followed = list(read_from)[:MAX_CAUSES]
        made = {entity for entity, _ in wanted} & effects.created.keys()
        written = [x for x in effects.changes if (x.entity, x.field) in wanted]
        written.sort(key=lambda x: wanted[x.entity, x.field])
        unwritten = wanted.keys() - {(x.entity, x.field) for x in written}
        begun = _begun(effects, unwritten, paths, author)
        return Write(
            entry=number,
            tick=tick,
            author=author,
            code=_HOOKS.get(kind, code),
            changes=[
                describe_change(change, author, effects.labels, effects.objects)
                for change in list(filter(is_shown, written)) or written
            ]
            + begun,
            created=[*(effects.labels[x] for x in sorted(made)), *{x.entity: 0 for x in begun}],
            causes=[self._write(x, read_from[x], labels, depth - 1) for x in followed],
            more_causes=len({read.entry for read in reads}) - len(followed),
            round=self._round(number, tick) if kind in ("Cell", "Reveal") else 0,
            queries=tuple(self._queries(tick)) if kind == "Step" else (),
        )

    def _ranked(
        self,
        number: int,
        author: str,
        wanted: Wanted,
        reads: list[FieldRead],
        labels: dict[int, str],
    ) -> dict[int, Wanted]:
        """The entries that were read from, with the fields read. `why.js` has the same order.

        First come writes to a wanted field and the orchestrator's, and last the author's own and
        the setup's. Within each group, a write ranks by how recent it is and how seldom its field
        changes, so that a turn of the weather comes before one more step of a passer-by.
        """
        changes, span = self._recent_changes(number) if reads else (Counter[str](), 0)
        [(setup,)] = self.db.execute("SELECT total(entry) FROM ticks WHERE tick = 0")
        fields: dict[int, dict[tuple[int, str], int]] = {}
        writers = {read.entry: read.author for read in reads}
        for read in reads:
            often = changes[_attribute(labels, read.entity, read.field)]
            fields.setdefault(read.entry, {})[read.entity, read.field] = often

        def rank(entry: int) -> tuple[bool, bool, bool, int, int]:
            writer = writers[entry]
            telling = writer == ORCHESTRATOR or not wanted.keys().isdisjoint(fields[entry])
            dullness = (1 + min(fields[entry].values())) * (span + number - entry)
            return not telling, entry <= setup, writer == author, dullness, -entry

        return {entry: fields[entry] for entry in sorted(fields, key=rank)}

    def _recent_changes(self, number: int) -> tuple[Counter[str], int]:
        """How often each attribute changed just before an entry, and within how many entries."""
        rows = self.db.execute(
            "SELECT number FROM entries WHERE number < ? AND effects NOT LIKE '[[],%' "
            "AND kind != 'BeginTick' ORDER BY number DESC LIMIT ?",
            (number, RECENT),
        ).fetchall()
        changes = Counter[str]()
        for (entry,) in rows:
            if entry not in self._changed:
                [(text,)] = self.db.execute("SELECT effects FROM entries WHERE number = ?", [entry])
                effects = decode_effects(text)
                self._changed[entry] = Counter(
                    _attribute(effects.labels, change.entity, change.field)
                    for change in filter(is_shown, effects.changes)
                )
            changes.update(self._changed[entry])
        return changes, number - rows[-1][0] if rows else 0

    def _round(self, number: int, tick: int) -> int:
        """Each round begins with a `Cast` entry, and the turns end with a `Step`."""
        rounds, steps = self.db.execute(
            "SELECT total(kind = 'Cast'), total(kind = 'Step') FROM entries WHERE error IS NULL "
            "AND number < ? AND number > (SELECT entry FROM ticks WHERE tick = ? - 1)",
            (number, tick),
        ).fetchone()
        return 0 if steps else max(int(rounds) - 1, 0)

    def _queries(self, tick: int) -> list[tuple[str, str]]:
        return self.db.execute(
            "SELECT messages.text, json_extract(reply, '$.text') FROM calls "
            "JOIN messages ON messages.id = prompt WHERE tick = ? AND agent = ? "
            "AND json_extract(reply, '$.error') IS NULL ORDER BY number",
            (tick, WORLD.name),
        ).fetchall()


def _attribute(labels: dict[int, str], entity: int, name: str) -> str:
    """The last name in a field's path, such as `orders` in `shop.orders['#W1']`."""
    return _KEYS.sub("", path_of(labels.get(entity, ""), name)).rpartition(".")[2]


def _begun(
    effects: ChangeSet, wanted: set[tuple[int, str]], paths: dict[int, str], author: str
) -> list[Change]:
    """The first values of those fields, in the objects that an entry made."""
    defined = effects.objects.defined if effects.objects else {}
    paths = effects.labels | paths
    # What a large injection holds is only named. The last fields of a path say the most.
    decode = plain_decoder(paths, effects.objects if len(defined) <= SMALL**2 else None)
    changes = []
    for number, name in sorted(x for x in wanted if x[0] in defined)[:_MOST_BEGUN]:
        kind, fields = defined[number]
        if is_item(name):
            values = [x for key, x in pairs_of(fields[""]) if f"[{decode(key)!r}]" == name]
        else:
            values = [fields[name]] if name in fields else [] if name else [{"$ref": number}]
        for new in map(decode, values):
            is_unnamed = type(new) is Label and new == paths.get(number)
            new = Label(class_name(kind)) if is_unnamed else new
            changes.append(Change(author=author, entity=paths[number], field=name, new=new))
    return changes


def telling_writes(path: Path) -> list[tuple[str, int, int, str]]:
    """A few writes that are worth asking about, best first: the path, tick, entry and author.

    The orchestrator's come first, then those that others read most in the middle of the run.
    """
    select = "SELECT number, tick, author, effects FROM entries WHERE effects IS NOT NULL AND "
    cells = f"{select} kind IN ('Cell', 'Reveal', 'RefCell') AND error IS NULL AND number > ?"
    changing = f"{cells} AND effects NOT LIKE '[[],%'"
    with database.reading(path) as db:
        ends = [entry for (entry,) in db.execute("SELECT entry FROM ticks ORDER BY tick")]
        rows = db.execute(f"{changing} AND author = ? LIMIT 5", (ends[0], ORCHESTRATOR)).fetchall()
        for start in (ends[(len(ends) - 1) // 2], ends[0]):
            rows += db.execute(f"{changing} LIMIT {_SAMPLE}", (start,))
        later = db.execute(f"{select} number > ? LIMIT {_SAMPLE * 10}", (ends[len(ends) // 2 - 1],))
        readers = Counter(
            (read.entry, read.entity, read.field)
            for _, _, author, text in later
            for read in decode_effects(text).reads
            if author not in (read.author, WORLD.name)
        )
    ranked = []
    for number, _, author, text in rows:
        tick = bisect_left(ends, number)  # an edit between two ticks first shows in the later
        effects = decode_effects(text)
        for change in filter(is_shown, effects.changes):
            if not (change.private or change.entity in effects.created or number > ends[-1]):
                rank = (author != ORCHESTRATOR, -readers[number, change.entity, change.field])
                name = describe_change(change, author, effects.labels).path
                ranked.append((rank, (name, tick, number, author)))
    ranked.sort(key=lambda found: found[0])
    return [write for _, write in ranked[:_TRIED]]
