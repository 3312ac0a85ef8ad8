"""A change to a large value costs what changed, in the file and in the state hash."""

import random
import sqlite3
from contextlib import closing

import pytest
from growing_worlds import Chronicle, Diary, Egg, Ledger

from townsim import Entity, Run, Runtime, Simulation, World
from townsim.state.census import Census
from townsim.state.codec import digests
from townsim.state.records import node_of, record_of


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_appending_to_a_text_stores_the_append():
    with Simulation(Chronicle, out="a.db", backend="inline") as sim:
        sim.run(60)
        story = sim.world.story
    sizes = dict(sql("a.db", "SELECT tick, sum(length(effects)) FROM entries GROUP BY tick"))
    assert sizes[60] < 1.05 * sizes[10] < len(story) / 5
    [(old, new)] = sql("a.db", "SELECT old, new FROM changes WHERE field = 'story' AND tick = 60")
    assert old == "…" + story[: story.index("In tick 60")][-20:]
    assert new.startswith(old + "In tick 60") and new.endswith("…")
    sql("a.db", "DELETE FROM checkpoints")
    [state] = Run("a.db").state(60)
    assert state["story"] == state["logs"]["north"] == story
    with Simulation.fork("a.db", 60, backend="inline") as fork:
        assert fork.world.story == fork.world.diary.text == story
    assert state["diary"] == {"text": story, "pages": {"first": story}}


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("t += '!'", "[2000:2000] = '!'"),
        ("t = '!' + t", "[0:0] = '!'"),
        ("t = t[:700] + '!' + t[703:]", "[700:703] = '!'"),
        ("t = t[:-4]", "[1996:2000] = ''"),
        ("t = '!' * 2000", None),
        ("t += '\\ud800'", None),
    ],
)
def test_an_edit_anywhere_in_a_long_text_is_told_and_can_be_applied(code, edit):
    text = "ab" * 1000
    scope = {"t": text}
    exec(code, scope)
    with Runtime("inline", path="a.db") as rt:
        rt.inject("egg", Egg(yolk=text))
        [change] = rt.execute(f"t = egg.yolk\n{code}\negg.yolk = t").changes
    assert change.edits == ((edit,) if edit else ())
    assert edit or (change.old, change.new) == (text, scope["t"])
    sql("a.db", "DELETE FROM checkpoints")
    assert [x["yolk"] for x in Run("a.db").state()] == [scope["t"]]


def test_a_tick_hashes_only_the_parts_that_changed(monkeypatch):
    hashed, update = [], digests.Chunks.update

    def counting(self, index, text, *rest):
        hashed.append(len(text))
        update(self, index, text, *rest)

    monkeypatch.setattr(digests.Chunks, "update", counting)
    with Simulation(Ledger, backend="inline") as sim:
        sim.runtime.inject("table", {key: [key] for key in range(5_000)})
        sim.run(1)
        whole = sum(hashed)
        hashed.clear()
        sim.runtime.execute("table[9].append(1); table['new'] = []")
        sim.run(1)
    assert 0 < sum(hashed) < whole / 50


class Shelf(Entity):
    rows: list[object] = []
    index: dict[object, object] = {}
    nested: dict[str, list[object]] = {}


class Store(World):
    shelf: Shelf | None = None

    def setup(self, agents):
        self.shelf = Shelf()


FILL = """
def item(n): return [n, str(n), [n], Diary(), Egg()][n % 5]
s = store.shelf
s.rows, s.nested = [item(n) for n in range(40)], {"a": list(range(40))}
s.index = {n: item(n) for n in range(40)}
plain.text = ""
plain.rows, plain.index = [item(n) for n in range(600)], {n: item(n) for n in range(600)}
plain.few = {n: item(n) for n in range(20)}
"""
LISTS, DICTS = ["s.rows", "s.nested['a']", "plain.rows"], ["s.index", "plain.index", "plain.few"]
EDITS = [
    *("{list}.append(item({n}))", "{list}.pop({n} % 9)", "{list}.pop()", "{list}.reverse()"),
    *("{list}[{n}] = item({m})", "{list}.insert({n}, {m})", "{list}[{n}] = True"),
    *("{dict}[{n}] = item({m})", "{dict}[100 * {n}] = {m}", "{dict}.pop({n}, 0)"),
    *("{dict}[{n}] = {dict}.pop({n}, 0)", "plain.text += 'x' * {n}", "plain.text = plain.text[1:]"),
    "for x in {list}[{n}:{n} + 5]: touch(x)",
    "for x in [*{dict}.values()][{n}:{n} + 5]: touch(x)",
    "plain.index[{n}] = plain.rows[{m}]",
    "plain.rows[{n}] = plain.few.get({m})",
]
TOUCH = """
def touch(x):
    if isinstance(x, list): x.append(0)
    elif isinstance(x, Diary): x.pages[len(x.pages)] = Egg()
"""


@pytest.mark.parametrize("seed", range(3))
def test_a_hash_made_in_parts_depends_on_the_value_alone(seed, monkeypatch):
    monkeypatch.setattr(digests, "_CHUNK", 4)
    for module in ("store", "objects.recording"):
        monkeypatch.setattr(f"townsim.state.{module}.LARGE", 10)
        monkeypatch.setattr(f"townsim.state.{module}.LONG", 20)
    rng = random.Random(seed)
    with Simulation(Store, backend="inline") as sim:
        rt = sim.runtime
        for name, value in {"Diary": Diary, "Egg": Egg, "plain": Diary()}.items():
            rt.inject(name, value)
        assert rt.execute(TOUCH + FILL).ok
        store = rt._client.engine.backend._kernel.store

        kept = Census(store)

        def state(census=kept):
            census.update([store.world])
            return store.state_hash(census), sorted(census.members)

        seen = {state()[0]}
        for step in range(1, 121):
            names = {"list": rng.choice(LISTS), "dict": rng.choice(DICTS)}
            lines = [
                rng.choice(EDITS).format(n=rng.randrange(16), m=rng.randrange(16), **names)
                for _ in range(2)
            ]
            fails = rng.random() < 0.2
            result = rt.execute("\n".join(lines + ["1 / 0"] * fails))
            assert result.ok != fails, result.error
            cached = state()
            seen.add(cached[0])
            if step % 6 == 0:
                for record in store.records.values():
                    record.summary = record.texts = None
                for node in store.objects.heap.nodes.values():
                    node.digest = node.chunks = node.texts = None
                shelf = record_of(record_of(store.world).values["shelf"]).values
                for value in (*shelf.values(), node_of(shelf["nested"]).data["a"]):
                    node_of(value).chunks = None
                assert state(Census(store)) == cached
        assert len(seen) > 60
