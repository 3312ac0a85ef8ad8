"""A setup that is recorded in parts gives the same run as one that is recorded whole."""

import contextlib
import random
import sqlite3
import uuid

import pytest

from townsim import Character, Run, Simulation, World, WorldError, action, law, private
from townsim.errors import RuntimeLost
from townsim.kernel.simulation import large_setup
from townsim.runtime.engine import Engine

LEAST_COINS = 1


class Purse:
    def __init__(self):
        self.notes = [5]


class Member(Character):
    coins: int = 1
    secret: str = private(default="")
    friends: tuple = ()
    gifts: list[int] = []
    purse: object = None

    def __post_init__(self):
        if self.name == "nobody":
            raise ValueError

    @law
    def solvent(self):
        return self.coins >= 0

    @action
    def give(self):
        self.friends[0].gifts.append(self.coins)
        if self.purse:
            self.purse.notes.append(1)

    def routine(self):
        return self.give


class Club(World):
    members: list[Member] = []
    unseeded: bool = False
    last_coins: int = 1

    @law
    def has_coins(self):
        return sum(member.coins for member in self.members) >= LEAST_COINS

    def setup(self, agents):
        for index in range(agents):
            with contextlib.suppress(ValueError):
                Member(name="nobody")
            secret = str(uuid.uuid4() if self.unseeded else random.random())
            purse = None if index % 5 else Purse()
            self.members.append(Member(name=f"m{index}", secret=secret, purse=purse))
        for member in self.members:
            member.friends = (random.choice(self.members),)
            member.gifts.append(0)
        self.members[-1].coins = self.last_coins


@pytest.fixture
def in_parts(monkeypatch):
    def begin():
        monkeypatch.setattr(large_setup, "FIRST_IN_PARTS", 5)
        monkeypatch.setattr(large_setup, "_PART", 4)

    return begin


def play(path, **settings):
    with Simulation(Club, agents=12, settings=settings, out=path, backend="inline") as sim:
        return sim.run(2).state_hash


def sql(statement):
    with contextlib.closing(sqlite3.connect("parts.db")) as db, db:
        return db.execute(statement).fetchall()


def test_the_record_and_the_hashes_are_the_same(in_parts):
    expected = play("whole.db")
    in_parts()
    assert play("parts.db") == expected
    assert sql("SELECT count(*) FROM entries WHERE kind = 'Setup'") == [(4,)]
    whole, parts = Run("whole.db"), Run("parts.db")
    changes = [
        sorted((x["tick"], x["author"], x["path"], repr(x["new"])) for x in run.changes())
        for run in (whole, parts)
    ]
    assert changes[0] == changes[1]
    assert whole.state(0) == parts.state(0) and whole.state(2) == parts.state(2)
    assert "setup()" in str(parts.why("m11.coins"))
    written = "SELECT entry FROM changes WHERE path = 'm11.coins'"
    assert sql("SELECT DISTINCT written_in FROM reads WHERE path = 'm11.coins'") == sql(written)
    assert Simulation.replay("parts.db", backend="inline").ok


@pytest.mark.parametrize("unseeded", [False, True])
def test_the_journal_alone_restores_it_even_if_it_comes_out_otherwise(unseeded, in_parts, caplog):
    in_parts()
    play("parts.db", unseeded=unseeded)
    secret = Run("parts.db").state(0)[-1]["secret"]
    sql("DELETE FROM checkpoints")
    with Simulation.resume("parts.db", backend="inline") as sim:
        assert sim.world.members[11].secret == secret
        assert sim.run(1).failed_cells == 0
    assert "state hash" not in caplog.text
    assert ("gave another result" in caplog.text) == unseeded


def test_the_laws_of_the_last_entity_are_checked(in_parts):
    in_parts()
    with pytest.raises(WorldError, match="solvent"):
        play("parts.db", last_coins=-1)


def test_a_whole_setup_that_cannot_be_restored_names_the_law(monkeypatch):
    play("parts.db", unseeded=True)
    sql("DELETE FROM checkpoints")
    monkeypatch.setitem(globals(), "LEAST_COINS", 100)
    with pytest.raises(RuntimeLost, match="has_coins"):
        Simulation.resume("parts.db", backend="inline")


@pytest.mark.parametrize("unseeded", [False, True])
def test_a_kernel_that_is_lost_before_the_parts_leaves_no_entity_blank(
    unseeded, in_parts, monkeypatch
):
    def submit(self, entries, listener=None, real=Engine.submit):
        if getattr(entries[0], "part", None):
            self._in_step = False
        return real(self, entries, listener)

    expected = play("whole.db")
    in_parts()
    monkeypatch.setattr(Engine, "submit", submit)
    if unseeded:
        with pytest.raises(WorldError, match="Start the simulation again"):
            play("parts.db", unseeded=True)
    else:
        assert play("parts.db") == expected
