"""A Ref reads and changes an object where it lives, on every backend."""

import copy

import pytest
from sample_worlds import Farmer, Village

from townsim import CellFailed, LawBroken, Ref, Runtime, RuntimeLost, UsageError


def test_scalars_come_as_values_and_the_rest_as_refs(shared, village):
    assert type(village.weather) is str
    assert type(village.farmers) is type(village.farmers[0]) is Ref
    values = [None, True, 2**70, 1.5, "é", b"x"]
    back = list(shared.inject("values", values))
    assert [(type(v), v) for v in back] == [(type(v), v) for v in values]


def test_a_ref_has_no_public_attributes_to_hide_the_objects(village):
    assert [name for name in dir(Ref) if not name.startswith("_")] == []
    assert {"weather", "farmers"} <= set(dir(village))


def test_a_ref_to_an_entity_is_an_instance_of_its_class(village):
    assert isinstance(village.farmers[0], Farmer)
    assert isinstance(village, Ref)
    assert not isinstance(village, Farmer)
    assert not isinstance(village.farmers, Village)


def test_a_ref_is_live(shared, village):
    board = village.board
    shared.execute("village.board = ['new']")
    assert list(board) == ["new"]


def test_a_ref_to_an_entity_follows_it_when_it_moves(village):
    first = village.farmers[0]
    village.farmers.reverse()
    assert first.name == "ada"
    assert first == village.farmers[1] != village.farmers[0]
    assert {first: "found"}[village.farmers[1]] == "found"


def test_attributes_and_items_can_be_set_and_deleted(shared, village):
    village.weather = "rain"
    village.prices["hen"] = 9
    del village.prices["egg"]
    village.board = ["a", "b", "c"]
    village.board[1:] = ["z"]
    assert shared.execute("village.weather, village.prices, village.board").output == (
        "('rain', {'hen': 9}, ['a', 'z'])\n"
    )


def test_plain_objects_are_reached_in_the_same_way(shared):
    class Box:
        pass

    box = shared.inject("box", Box())
    box.content = {"deep": [1]}
    box.content["deep"].append(2)
    assert shared.retrieve(box.content) == {"deep": [1, 2]}
    del box.content
    assert not hasattr(box, "content")


def test_containers_iterate_measure_and_compare(village):
    assert [farmer.name for farmer in village.farmers] == ["ada", "bo"]
    assert [farmer.name for farmer in reversed(village.farmers)] == ["bo", "ada"]
    assert [farmer.name for farmer in village.farmers[1:]] == ["bo"]
    assert dict(village.prices) == dict(village.prices.items()) == {"egg": 1}
    assert village.prices == {"egg": 1}
    assert (len(village.farmers), bool(village.board), bool(village)) == (2, False, True)
    assert "egg" in village.prices
    assert village.farmers[0] in village.farmers
    assert repr(village.prices) == "{'egg': 1}"


def test_calls_take_refs_and_give_values_or_refs(village):
    first, second = village.farmers
    assert first.give(second, coins=4) is None
    assert village.metrics()["richest"] == 14
    assert village.farmers.pop() == second
    assert len(village.farmers) == 1


def test_a_keyword_argument_may_have_any_name(shared):
    options = {"from": 1, "two words": 2}
    assert shared.inject("make", dict)(**options) == options


def test_what_a_call_prints_is_shown(shared, capsys):
    shared.inject("greet", lambda name: print("hello", name))("you")
    assert capsys.readouterr().out == "hello you\n"


def test_augmented_assignment_applies_once(village):
    village.farmers[0].coins += 5
    village.board += ["a"]
    village.board *= 2
    village.prices |= {"hen": 3}
    village.prices["egg"] -= 1
    assert village.farmers[0].coins == 15
    assert (village.board, village.prices) == (["a", "a"], {"egg": 0, "hen": 3})


def test_augmented_assignment_replaces_an_immutable_value(shared):
    holder = shared.inject("holder", {"pair": (1,)})
    holder["pair"] += (2,)
    assert shared.retrieve("holder") == {"pair": (1, 2)}


def test_the_result_of_augmented_assignment_can_be_assigned_elsewhere(shared):
    left = shared.inject("left", {"a": [1], "b": []})
    right = shared.inject("right", {"a": []})
    grown = left["a"]
    grown += [2]
    left["b"] = grown
    right["a"] = grown
    assert (shared.retrieve("left")["b"], shared.retrieve("right")["a"]) == ([1, 2], [1, 2])


def test_augmented_assignment_to_an_immutable_object_itself_is_not_lost(shared):
    pair = shared.inject("pair", (1,))
    pair += (2,)
    assert pair == (1, 2)


def test_refs_inside_injected_values_stand_for_the_live_objects(shared, village):
    shared.inject("pick", {"who": [village.farmers[1]], "all": village.farmers})
    check = "pick['who'][0] is village.farmers[1], pick['all'] is village.farmers"
    assert shared.execute(check).output == "(True, True)\n"


def test_a_new_entity_can_be_assigned_and_may_hold_refs(shared, village):
    village.farmers.append(Farmer(name="cy"))
    village.farmers = [village.farmers[2], Farmer(name="di")]
    again = shared.inject("village", Village(farmers=[village.farmers[0]]))
    assert again.farmers[0] == village.farmers[0]
    assert [farmer.name for farmer in village.farmers] == ["cy", "di"]


def test_missing_things_raise_as_in_python(village):
    with pytest.raises(AttributeError, match="no attribute 'wether'"):
        _ = village.wether
    with pytest.raises(KeyError):
        village.prices["cow"]
    with pytest.raises(IndexError):
        village.farmers[9]
    with pytest.raises(TypeError):
        len(village)


def test_a_failed_call_or_assignment_raises_and_changes_nothing(village):
    first, second = village.farmers
    with pytest.raises(LawBroken, match="no_debt"):
        first.give(second, 99)
    with pytest.raises(CellFailed, match="at least one coin"):
        first.give(second, 0)
    with pytest.raises(CellFailed, match="Did you mean weather"):
        village.wether = "rain"
    assert (first.coins, second.coins) == (10, 10)


def test_iterating_does_not_use_up_an_iterator(shared):
    numbers = shared.inject("numbers", iter([1, 2]))
    with pytest.raises(TypeError, match="used up"):
        list(numbers)
    assert shared.execute("list(numbers)").output == "[1, 2]\n"


def test_copying_a_ref_points_to_retrieve(village):
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(UsageError, match="retrieve"):
            duplicate(village)


def test_a_ref_works_only_in_its_own_runtime(village):
    with Runtime("inline") as other:
        with pytest.raises(UsageError, match="own runtime"):
            other.inject("village", village)
        other.inject("village", Village(weather="other"))
        with pytest.raises(UsageError, match="own runtime"):
            other.retrieve(village)


def test_after_close_every_use_says_so(rt):
    village, session = rt.inject("village", Village()), rt.session("ada")
    rt.close()
    rt.close()
    session.close()
    assert repr(village) == "<Ref to village, in a closed runtime>"
    for use in (
        lambda: village.weather,
        lambda: setattr(village, "weather", "rain"),
        lambda: session.execute("1"),
        lambda: rt.inject("x", 1),
        lambda: rt.retrieve("village"),
    ):
        with pytest.raises(RuntimeLost, match="closed"):
            use()
