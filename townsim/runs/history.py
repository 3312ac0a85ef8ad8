"""Rebuilds the entities at any point of a run, as encoded data, from a checkpoint and changes."""

import re
import sqlite3
from dataclasses import dataclass, field

import msgspec

from townsim.kernel.protocol import SavedEntity
from townsim.runs.entries import decode_effects
from townsim.state.encoding import entities_in
from townsim.state.storage import Encoded


@dataclass
class Picture:
    kinds: dict[int, str] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)
    fields: dict[int, dict[str, Encoded]] = field(default_factory=dict)

    def reachable(self, roots: list[int]) -> list[int]:
        found, pending = set(roots), list(roots)
        while pending:
            fresh = set(entities_in(list(self.fields[pending.pop()].values()))) - found
            found |= fresh
            pending.extend(fresh)
        return sorted(found)


def class_name(stored: str) -> str:
    return re.split(r"[:.]", stored.partition("#")[0])[-1]


def picture_at(db: sqlite3.Connection, entry: int) -> Picture:
    picture = Picture()
    start, saved = db.execute(
        "SELECT entry, entities FROM checkpoints WHERE entry <= ? ORDER BY entry DESC LIMIT 1",
        (entry,),
    ).fetchone() or (0, "[]")
    for entity in msgspec.json.decode(saved, type=list[SavedEntity]):
        picture.kinds[entity.number] = class_name(entity.kind)
        picture.labels[entity.number] = entity.label
        picture.fields[entity.number] = entity.fields
    for (text,) in db.execute(
        "SELECT effects FROM entries WHERE number > ? AND number <= ? AND kind != 'Observe' "
        "AND effects IS NOT NULL ORDER BY number",
        (start, entry),
    ):
        effects = decode_effects(text)
        for number, kind in effects.created.items():
            picture.kinds[number], picture.fields[number] = class_name(kind), {}
        picture.labels.update(effects.labels)
        for change in effects.changes:
            fields = picture.fields[change.entity]
            fields[change.field] = change.applied_to(fields.get(change.field))
    return picture
