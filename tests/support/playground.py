"""A world that runs any steps it is given, and a plain model of it that copies and restores."""

import contextlib
import copy
import heapq
from collections.abc import MutableSet
from types import SimpleNamespace
from typing import Any

from townsim import Character, Entity, World, action, law

COPYING = "# copying\n"
FIELDS = ("n", "a", "b")


class Thing(Entity):
    n: int = 0
    a: Any = None
    b: Any = []

    @law
    def not_negative(self):
        return self.n >= 0


class Player(Character):
    pass


class Playground(Thing, World):
    @action
    def perform(self, steps: str, held) -> None:
        run(steps, self, held)


def survey(world, held):
    """Every entity and container within reach, in a fixed order."""
    found, pending = {}, [*held, world]
    while pending:
        value = pending.pop()
        if id(value) not in found and kind_of(value):
            found[id(value)] = value
            pending.extend(reversed(parts_of(value)))
    return list(found.values())


def kind_of(value):
    kinds = {"thing": (Thing, PlainThing), "list": list, "dict": dict, "set": MutableSet}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


def parts_of(value):
    if kind_of(value) == "thing":
        return [getattr(value, name) for name in FIELDS]
    return (
        [part for pair in value.items() for part in pair] if kind_of(value) == "dict" else [*value]
    )


def picture(world, held):
    """All content, with its order and with what is the same object as what."""
    found = survey(world, held)
    places = {id(value): f"@{index}" for index, value in enumerate(found)}
    rows = [
        [kind_of(value), *(places.get(id(part)) or repr(part) for part in parts_of(value))]
        for value in found
    ]
    return repr([rows, [places[id(value)] for value in held]])


def pick(world, held, kind, index):
    choices = [value for value in survey(world, held) if kind_of(value) == kind]
    spare = {"list": [], "dict": {}, "set": set()}
    return choices[index % len(choices)] if choices else spare[kind]


def scope(**names):
    return {"heapq": heapq, "suppress": contextlib.suppress, **names}


def copied(value):
    if kind_of(value) == "list":
        return [copied(item) for item in value]
    if kind_of(value) == "dict":
        return {key: copied(item) for key, item in value.items()}
    return value.copy() if kind_of(value) == "set" else value


def run(steps, world, held):
    """Run steps on the real world, where assignment does its own copying unless they are marked."""
    mark = COPYING * steps.startswith(COPYING)

    def attempt(inner):
        with contextlib.suppress(Exception):
            world.perform(mark + inner, held)

    names = scope(
        at=lambda *where: pick(world, held(), *where), own=copied if mark else lambda value: value
    )
    exec(steps, {**names, "Thing": Thing, "attempt": attempt, "held": held})


class PlainThing:
    def __init__(self):
        self.n, self.a, self.b = 0, None, []


class PlainSet(MutableSet):
    """Insertion order, with a plain set's members going in sorted."""

    def __init__(self, members=()):
        self.members = dict.fromkeys(members)

    def __contains__(self, member):
        return member in self.members

    def __iter__(self):
        return iter(self.members)

    def __len__(self):
        return len(self.members)

    def add(self, member):
        self.members[member] = None

    def discard(self, member):
        self.members.pop(member, None)

    def update(self, other):
        self.members.update(dict.fromkeys(sorted(other) if type(other) is set else other))

    def difference_update(self, other):
        self.members = {member: None for member in self if member not in other}

    def intersection_update(self, other):
        self.members = {member: None for member in self if member in other}

    def symmetric_difference_update(self, other):
        shared = [member for member in other if member in self]
        self.update(other)
        self.difference_update(shared)

    def __ior__(self, other):
        self.update(other)
        return self

    def __ixor__(self, other):
        self.symmetric_difference_update(other)
        return self


def own(value):
    """Copy on assignment, spelled out."""
    if kind_of(value) == "list":
        return [own(item) for item in value]
    if kind_of(value) == "dict":
        return {key: own(item) for key, item in value.items()}
    if kind_of(value) == "set":
        return PlainSet(sorted(value) if type(value) is set else value)
    return value


class Model:
    def __init__(self, a, b):
        world = PlainThing()
        world.a, world.b = own(a), own(b)
        self.state = SimpleNamespace(world=world, held=[], things=[world])

    def picture(self):
        return picture(self.state.world, self.state.held)

    def attempt(self, steps, laws=False):
        saved = copy.deepcopy(self.state)
        names = scope(at=self._at, own=own, held=lambda: self.state.held)
        try:
            exec(steps, {**names, "Thing": self._create, "attempt": self.attempt})
            if laws and any(thing.n < 0 for thing in self.state.things):
                raise ValueError("a law is broken")
        except Exception:
            self.state = saved
            return False
        return True

    def _at(self, *where):
        return pick(self.state.world, self.state.held, *where)

    def _create(self, a):
        thing = PlainThing()
        thing.a = own(a)
        self.state.things.append(thing)
        return thing
