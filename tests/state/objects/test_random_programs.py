"""Random programs do the same to plain objects in a runtime as outside one, and are recorded."""

import copy
import random

import plain_worlds
import pytest
from plain_worlds import Yard, perform, pick, picture

from townsim import Guard, Runtime, World, action
from townsim.runtime.client import client_of
from townsim.state.codec.encoding import objects_in, to_json
from townsim.state.objects import heap, tracker
from townsim.state.objects.recording import ObjectEncoder
from townsim.state.objects.table import apply_changes


class Farm(World):
    yard: Yard | None = None

    @action
    def perform(self, seeds: list) -> None:
        perform(self.yard, seeds, self.yard.held)


PLAY = """
def play(steps, fails):
    for seeds in steps:
        try:
            {act}
        except ZeroDivisionError:
            pass
    assert not fails
"""


def cells(rng, count):
    for _ in range(count):
        steps = [
            [rng.randrange(10**6) for _ in range(rng.randint(1, 5))] + [None] * (rng.random() < 0.3)
            for _ in range(rng.randint(1, 4))
        ]
        yield steps, rng.random() < 0.3


def expect(yard, steps, fails, *, atomic):
    """What plain Python does, with a copy to go back to."""
    at_start = copy.deepcopy(yard)
    for seeds in steps:
        before = copy.deepcopy(yard) if atomic else yard
        try:
            perform(yard, seeds, yard.held)
        except ZeroDivisionError:
            yard = before
    return at_start if fails else yard


def open_runtime(backend, place, **options):
    rt, yard = Runtime(backend, guard=Guard(rules=()), **options), Yard()
    yard.held = [pick(yard, random.Random(seed)) for seed in range(4)]
    model = copy.deepcopy(yard)
    rt.inject("picture", picture)
    rt.inject("perform", perform)
    if place == "field":
        rt.inject("farm", Farm(yard=yard))
        act = "farm.perform(seeds)"
    else:
        rt.inject("yard", yard, actions=place == "actions")
        act = "perform(yard, seeds, held)" if place == "open" else "yard.act(seeds)"
    ada = rt.session("ada")
    prelude = "yard = farm.yard; " * (place == "field") + "held = list(yard.held)"
    assert ada.execute(prelude + PLAY.format(act=act)).error is None
    return rt, ada, model


def store_of(rt):
    return client_of(rt).engine.backend._kernel.store


def live_table(store):
    encoder = ObjectEncoder(store)
    return {n: encoder.fields(node) for n, node in store.objects.heap.numbered.items()}


def canonical(fields):
    content = fields.get("")
    if isinstance(content, dict) and "$set" in content:
        fields = fields | {"": sorted(content["$set"])}
    return to_json(sorted(fields.items()))


@pytest.mark.parametrize("large", [heap.LARGE, 5])
@pytest.mark.parametrize("place", ["open", "actions", "field"])
@pytest.mark.parametrize("seed", range(3))
def test_the_objects_and_their_record_match_plain_python(seed, place, large, monkeypatch, caplog):
    monkeypatch.setattr(heap, "LARGE", large)
    monkeypatch.setattr(tracker, "_FEW", -(10**6) if large == 5 else tracker._FEW)
    rt, ada, model = open_runtime("inline", place)
    with rt:
        store = store_of(rt)
        table, tops = (
            live_table(store),
            [x.number for x in store.objects.heap.numbered.values()][:1],
        )
        for steps, fails in cells(random.Random(seed), 20):
            result = ada.execute(f"play({steps}, {fails})")
            assert result.ok != fails, result.error
            model = expect(model, steps, fails, atomic=place != "open")
            assert ada.execute("seen = picture(yard)").changes == []
            assert ada.retrieve("seen") == picture(model), steps

            effects = copy.deepcopy(result._effects)
            for change in effects.changes:
                apply_changes(table[change.entity], [change])
            for number, (_, fields) in effects.objects.defined.items() if effects.objects else ():
                table[number] = fields
            reached = list(tops)
            for number in reached:
                reached.extend(set(objects_in(table[number])) - set(reached))
            now = live_table(store)
            assert {n: canonical(table[n]) for n in reached} == {n: canonical(now[n]) for n in now}

            cached = store.digest(tops[0])
            for node in store.objects.heap.numbered.values():
                node.digest = None
            assert store.digest(tops[0]) == cached
    assert not caplog.records
    assert "__getattribute__" not in vars(plain_worlds.Item)


@pytest.mark.parametrize("place", ["actions", "field"])
@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_reopened_runtime_goes_on_with_the_same_objects(place, checkpoints, monkeypatch, caplog):
    monkeypatch.setattr(heap, "LARGE", 5)
    unbroken, reference, _ = open_runtime("inline", place)
    rt, ada, _ = open_runtime("inline", place, path="a.db")
    for count, (steps, fails) in enumerate(cells(random.Random(7), 16)):
        results = [each.execute(f"play({steps}, {fails})") for each in (reference, ada)]
        assert len({to_json(result._effects.changes) for result in results}) == 1
        if count % 4 == 3:
            if not checkpoints:
                monkeypatch.setattr(client_of(rt).engine, "checkpoint", lambda: None)
            rt.close()
            rt = Runtime("inline", path="a.db")
            ada = rt.session("ada")
            assert store_of(rt).digest(-1) == store_of(unbroken).digest(-1)
    rt.close()
    unbroken.close()
    assert not caplog.records


@pytest.mark.parametrize("place", ["actions", "field"])
def test_the_recorded_changes_win_when_a_cell_cannot_be_repeated(place, monkeypatch):
    rt, ada, _ = open_runtime("inline", place, path="a.db")
    with rt:
        monkeypatch.setattr(client_of(rt).engine, "checkpoint", lambda: None)
        for steps, fails in cells(random.Random(3), 12):
            ada.execute(f"play({steps}, {fails})")
        ada.execute("seen = picture(yard)")
        seen, digest = ada.retrieve("seen"), store_of(rt).digest(-1)
    monkeypatch.setattr(plain_worlds, "change", lambda *_: None)
    with Runtime("inline", path="a.db") as rt:
        assert store_of(rt).digest(-1) == digest
        rt.session("ada").execute("seen = picture(yard)")
        assert rt.session("ada").retrieve("seen") == seen
