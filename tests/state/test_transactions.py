"""Laws, authors and readers, and what is left after a cell is undone."""

import pytest
from state_worlds import Farmer, Village

from townsim import Entity, LawBroken, Simulation, WorldError, law


def test_a_broken_law_undoes_the_cell_and_is_named(stage):
    error = stage.fail("me.post('hello'); me.give(bob, 11)", stage.ada)
    assert "ada would break the law Farmer.no_debt. No one owes coins." in error
    assert stage.do("ada.coins, bob.coins, village.notices") == "(10, 10, [])"


def test_a_law_may_be_broken_in_the_middle_of_a_cell(stage):
    stage.do("ada.coins -= 50; ada.coins += 51")
    assert stage.village.farmers[0].coins == 11


def test_laws_bind_new_entities_injected_ones_and_the_orchestrator(stage):
    assert "Notice.has_text" in stage.fail("me.post('')", stage.ada)
    assert stage.fail("ada.coins = -1").kind == "LawBroken"
    with pytest.raises(LawBroken):
        stage.rt.inject("cy", Farmer(name="cy", coins=-1))


class Pen(Entity):
    hens: dict = {"red": []}
    mode: str = "count"

    @law
    def room(self):
        if self.mode == "write":
            self.hens.clear()
        return None if self.mode == "forget" else len(self.hens["red"]) < 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("pen.hens['red'] += [1, 2]", "Pen.room"),
        ("pen.mode = 'write'", "a law may only read"),
        ("pen.mode = 'forget'", "returned None"),
    ],
)
def test_a_law_sees_nested_changes_and_must_only_answer(stage, code, message):
    stage.rt.inject("pen", Pen())
    assert message in stage.fail(code)


class Mint(Village):
    def setup(self, agents):
        self.farmers = [Farmer(name="ada")]

    def step(self):
        self.farmers[0].coins += self.tick == 2

    @law(every="tick")
    def conserved(self):
        return sum(farmer.coins for farmer in self.farmers) == 10


def test_a_law_of_the_whole_world_stops_the_run():
    with Simulation(Mint, agents=1, backend="inline") as sim:
        sim.run(1)
        with pytest.raises(WorldError, match=r"tick 2.*Mint.conserved"):
            sim.run(1)


def reads(result):
    return {(read.entity, read.field): (read.writer, read.written_in) for read in result.reads}


def test_a_change_has_an_author_and_a_read_names_the_write(stage):
    gift = stage.ada.execute("me.give(bob, 2)")
    assert [(c.author, c.entity, c.old, c.new) for c in gift.changes] == [
        ("ada", "bob", 10, 12),
        ("ada", "ada", 10, 8),
    ]
    assert reads(stage.bob.execute("me.coins")) == {("bob", "coins"): ("ada", gift.number)}
    assert reads(stage.bob.execute("me.coins / 0")) == {("bob", "coins"): ("ada", gift.number)}


def test_reading_through_a_held_container_is_recorded(stage):
    stage.do("notices = village.notices")
    post = stage.ada.execute("me.post('hi')")
    for code in ("len(notices)", "notices.append(None); len(notices)"):
        assert reads(stage.rt.execute(code)) == {("village", "notices"): ("ada", post.number)}


def test_reads_by_laws_and_of_ones_own_writes_are_not_recorded(stage):
    assert reads(stage.rt.execute("ada.coins = 3; ada.coins; ada.plan = 'rest'")) == {}


@pytest.mark.parametrize("size", [3, 100])
def test_writing_what_is_there_already_is_no_change(stage, size):
    stage.do(f"village.thing = [[f'w{{i}}' for i in range({size})], {{'a': 1e3}}, {{(1,)}}]")
    code = """
words, prices, keys = village.thing
words[1] = "".join("w1"); words[:] = list(words); words.sort(key=len)
prices["a"] = float("1e3"); keys.add(tuple([1])); ada.coins += 0
"""
    result = stage.rt.execute(code)
    assert result.ok
    assert result.changes == []


def test_a_change_to_a_large_container_records_only_the_edit(stage):
    stage.do("import heapq; village.thing = [list(range(1000)), dict.fromkeys(range(1000))]")
    [change] = stage.rt.execute("heapq.heappush(village.thing[0], 5000)").changes
    assert change.edits == ("[0][1000:1000] = [5000]",)
    [change] = stage.rt.execute("village.thing[1].clear()").changes
    assert change.edits == ("[1] = {}",)


@pytest.mark.parametrize(
    "use", ["note.text", "tags[:]", "village.thing = [note]", "note.text = ''"]
)
def test_an_entity_from_a_failed_cell_explains_itself(stage, use):
    stage.fail("note = ada.post('hi'); tags = note.tags; 1 / 0")
    stage.do("ada.post('takes the same number')")
    assert "the code that created it was undone" in stage.fail(use)
    assert stage.do("note") == "<Notice whose creation was undone>"


def test_an_entity_removed_in_a_failed_cell_is_back_in_its_place(stage):
    stage.fail("village.farmers.remove(ada); 1 / 0")
    assert stage.do("village.farmers[0] is me", stage.ada) == "True"


def test_a_constructor_that_fails_leaves_nothing_behind(stage):
    code = "from state_worlds import Notice\ntry: Notice()\nexcept TypeError: ada.coins = 1"
    assert [str(change) for change in stage.rt.execute(code).changes] == ["ada.coins: 10 → 1"]


def test_a_loop_over_a_dict_keeps_its_place_when_an_action_is_undone(stage):
    stage.do("village.thing = dict.fromkeys('abcdef'); del village.thing['a'], village.thing['b']")
    code = (
        "for k in village.thing:\n  try: village.fumble(k)\n  except ValueError: print(k, end='')"
    )
    assert stage.do(code, stage.ada) == "cdef"


def test_a_class_is_no_place_for_state(stage):
    assert "Keep what changes in a field" in stage.fail("village.remember()", stage.ada)
    assert "Set it on an entity" in stage.fail("type(ada).coins = 5")
    stage.fail("type(ada).no_debt = None; 1 / 0")
    assert stage.fail("ada.coins = -1").kind == "LawBroken"
