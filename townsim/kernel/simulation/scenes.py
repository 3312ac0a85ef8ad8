"""Checks what `World.scene()` returns, and completes it as plain data for those who draw it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec

from townsim.errors import WorldError
from townsim.protocol import TickMetrics
from townsim.state.census import Census
from townsim.state.codec.encoding import is_numpy_number, valid_text
from townsim.state.entity import brief
from townsim.state.records import is_entity, record_of
from townsim.state.world import Character, Scene, has_retired

Values = dict[str, Any]
_GONE = object()
LARGE = 1000
"""With more positions or colours than this, the end of a tick gives only those that changed."""


class _Layer:
    """The drawn value of one field in each entity that has it, kept up from what changes."""

    def __init__(self, census: Census, kind: type, plain: Callable[[Values], Values]) -> None:
        self.census, self.kind, self.plain = census, kind, plain
        self.values: Values = {}
        """By a name of each entity's own."""
        self.changes: Values | None = None
        """Those that changed since the last tick ended, with None for one that has gone."""
        self._field: str | None = None
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        self._has_namesakes = False

    @cached_property
    def _changed(self) -> set[int]:
        return self.census.watch()

    def draw(self, field: str) -> Values:
        is_known, self._field = field == self._field, None  # until all has gone well
        found = self._find(field, sorted(self._changed)) if is_known else None
        if found is None:
            self._names, self._taken, self._has_namesakes = {}, set(), False
            self.values, self.changes = {}, None
            found = self._find(field, sorted(self.census.members), afresh=True) or {}
        self._changed.clear()
        for name, value in self.plain(found).items():
            if self.changes is not None and value != self.values.get(name):
                self.changes[name] = value
            if value is None:
                self.values.pop(name, None)
            else:
                self.values[name] = value
        self._field = field
        return self.values

    def _find(self, field: str, numbers: list[int], *, afresh: bool = False) -> Values | None:
        """These entities' values. None if namesakes may have to be told apart anew."""
        found: Values = {}
        for number in numbers:
            record = self.census.store.records[number] if number in self.census.members else None
            name = self._names.get(number)
            if (
                record is None
                or field not in record.values
                or has_retired(record.entity)
                or not isinstance(record.entity, self.kind)
            ):
                if name is not None:
                    if self._has_namesakes:
                        return None
                    self._taken.remove(self._names.pop(number))
                    found[name] = _GONE
                continue
            label = valid_text(record.label)
            if name is None:
                if label in self._taken and not afresh:
                    return None
                self._has_namesakes |= label in self._taken
                name = self._names[number] = f"{label}#{number}" if label in self._taken else label
                self._taken.add(name)
            elif name not in (label, f"{label}#{number}"):
                return None
            found[name] = getattr(record.entity, field)
        return found


class SceneBuilder:
    """The maker of a world's plain scenes, which remembers its entities' positions and colours."""

    def __init__(self, census: Census) -> None:
        self.census = census
        self._layers = {
            "positions": _Layer(census, object, _positions),
            "values": _Layer(census, Character, _shades),
        }
        self._drawn: list[str] = []
        """The parts of the latest scene that are layers."""

    def build(self, scene: Any) -> Scene | None:
        """The scene as plain data. It shares its layers' dicts, so `hand_over` must follow."""
        self._drawn = []
        if scene is None:
            return None
        if not isinstance(scene, Scene):
            raise WorldError(f"it must return a Scene, not {type(scene).__name__}")
        parts = vars(scene) | {"network": None, "positions": None}
        plain = msgspec.convert({name: _sendable(part) for name, part in parts.items()}, Scene)
        if scene.positions is not None:
            named = {valid_text(_name(thing)): at for thing, at in scene.positions.items()}
            plain = replace(plain, positions=_checked(named))
        elif scene.grid is not None:
            plain = replace(plain, positions=self._draw("positions", "pos"))
        if scene.network is not None:
            plain = replace(plain, network=_ties(scene.network))
        if plain.colour and (sample := self._sample(scene, plain)):
            field = plain.colour
            coloured = (x for x in sample if field in record_of(x).values and not has_retired(x))
            values = {valid_text(_name(x)): _shade(getattr(x, field)) for x in coloured}
            plain = replace(plain, values=values)
            if not values:
                self._check_colour(scene.colour)
        elif plain.colour:
            plain = replace(plain, values=self._draw("values", plain.colour))
            if not plain.values:
                self._check_colour(scene.colour)
        return plain

    def _sample(self, scene: Scene, plain: Scene) -> list[Character]:
        """The characters that a scene lists, if it shows no others, and those are very many."""
        shown = {*(plain.network or ()), *(plain.positions or ())}
        others = sum(
            len(x) for cls, x in self.census.by_class.items() if issubclass(cls, Character)
        )
        if scene.grid is not None or scene.people or others <= len(shown) + LARGE:
            return []
        listed = chain(scene.positions or (), () if scene.network is None else scene.network)
        found = {_name(x): x for x in listed if isinstance(x, Character)}
        return list(found.values()) if found.keys() >= shown else []

    def _draw(self, part: str, field: str) -> Values:
        self._drawn.append(part)
        return self._layers[part].draw(field)

    def _check_colour(self, colour: str | None) -> None:
        characters = [x for x in self.census.records() if isinstance(x.entity, Character)]
        if characters and not any(colour in record.values for record in characters):
            raise WorldError(f"colour must name a field of the characters, not {colour!r}")

    def hand_over(self, metrics: TickMetrics, *, ends_tick: bool) -> None:
        """Give the measures their own copy of each layer, or at a tick's end only its changes."""
        parts: dict[str, Any] = {}
        for part, layer in self._layers.items():
            is_drawn, changes = part in self._drawn, layer.changes
            if is_drawn and ends_tick and changes is not None and len(layer.values) > LARGE:
                setattr(metrics, f"{part}_changes", changes)
                parts[part] = None
            elif is_drawn:
                parts[part] = dict(layer.values)
            if ends_tick:
                layer.changes = {} if is_drawn else None
        if parts and metrics.scene is not None:
            metrics.scene = replace(metrics.scene, **parts)


def _checked(positions: Values) -> Values:
    plain = msgspec.convert({"positions": _sendable(positions)}, Scene).positions or {}
    for name, at in plain.items():
        if not all(map(math.isfinite, at)):
            raise WorldError(f"{name} cannot be drawn at {at}")
    return plain


def _positions(found: Values) -> Values:
    placed = {name: at for name, at in found.items() if at is not None and at is not _GONE}
    return dict.fromkeys(found) | _checked(placed)


def _shades(found: Values) -> Values:
    return {name: None if value is _GONE else _shade(value) for name, value in found.items()}


def _name(node: Any) -> str:
    return record_of(node).label if is_entity(node) else str(node)


def _ties(network: Any) -> dict[str, list[str]]:
    if hasattr(network, "adjacency"):
        rows = list(network.adjacency())
    elif isinstance(network, Mapping):
        rows = list(network.items())
    else:
        raise WorldError(
            "network must be a networkx graph, or a dict from each node to those that it is tied "
            f"to, not {type(network).__name__}"
        )
    tied = {node: list(others) for node, others in rows}
    names = {
        node: valid_text(_name(node))
        for node in dict.fromkeys(chain(tied, *tied.values()))
        if not (is_entity(node) and has_retired(node))
    }
    return {
        name: [names[other] for other in tied.get(node, ()) if other in names]
        for node, name in names.items()
    }


def _shade(value: Any) -> float | str:
    value = value.item() if is_numpy_number(value) else value
    if type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    text = value.name if isinstance(value, Enum) else value if type(value) is str else brief(value)
    return valid_text(str(text)[:60])


def _sendable(value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, dict):
        return {_sendable(key): _sendable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_sendable(item) for item in value]
    return value.item() if is_numpy_number(value) else value
