"""Writes and reads the scenes of a run's ticks. A network is stored as what changed in it."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from townsim.state.world import Scene
from townsim.storage.database import to_json

_AS_CHANGES = ("network", "positions")


def stored_scene(scene: Scene, before: Scene | None, moved: dict[str, Any] | None = None) -> str:
    """The scene as JSON. `before` is the scene of the tick before, and `moved` the positions that
    differ from it, if they are known.
    """
    parts = {name: part for name, part in vars(scene).items() if part is not None}
    parts.pop("values", None)  # the run's changes hold them
    for name in _AS_CHANGES:
        then, now = getattr(before, name, None), parts.get(name)
        if then is not None and name == "positions" and moved is not None:
            parts["positions_changes"] = moved
            del parts[name]
        elif then is not None and now is not None:
            changed = {key: row for key, row in now.items() if then.get(key) != row}
            parts[f"{name}_changes"] = changed | {key: None for key in then if key not in now}
            del parts[name]
    return to_json(parts)


def with_changes(rows: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A part of a scene after its changes, in which None stands for a row that has gone."""
    merged = rows | changes if changes else rows
    for key in (key for key, row in changes.items() if row is None):
        del merged[key]
    return merged


def read_scenes(rows: Iterable[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each tick's whole scene, from stored ones in order. Parts that did not change are shared."""
    before: dict[str, Any] = {}
    for tick, text in rows:
        scene = msgspec.json.decode(text)
        for name in _AS_CHANGES:
            if (changes := scene.pop(f"{name}_changes", None)) is not None:
                scene[name] = with_changes(before.get(name, {}), changes)
        before = scene
        yield tick, scene
