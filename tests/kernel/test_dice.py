"""Actions draw from streams that an agent cannot steer, and final ones cannot be taken back."""

import os
import random
import signal
from dataclasses import dataclass, field

import numpy as np
import pytest

from townsim import (
    Character,
    Limits,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    World,
    action,
    caller,
    law,
    private,
)


class Gambler(Character):
    coins: int = 10
    draws: list[float] = []

    @law
    def solvent(self):
        return self.coins >= 0

    @action
    def spend(self, coins: int):
        self.coins -= coins

    def routine(self):
        return self.world.script


class Casino(World):
    script: str = ""
    gamblers: list[Gambler] = []
    seats: int = 1
    tip: str = private(default="red")

    def setup(self, agents=2):
        self.gamblers = [Gambler(name=f"g{i}") for i in range(agents)]

    @action
    def roll(self):
        return random.random(), float(np.random.randn()), random.Random().random()

    @action(final=True)
    def bet(self):
        caller().coins -= 1
        caller().draws.append(draw := random.random())
        return draw

    @action
    def bet_twice(self, fail: bool = False):
        self.bet(), self.bet()
        assert not fail

    @action
    def peek(self, price: int = 1):
        if price:
            caller().coins -= price
        return self.tip

    @action
    def whisper(self):
        caller().coins -= 1
        print(self.tip)

    @action
    def sit(self):
        assert self.seats
        self.seats -= 1

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


def opened(backend="inline", **options):
    rt = Runtime(backend, packages=["numpy"], **{"seed": 5} | options)
    casino = rt.inject("casino", Casino(gamblers=[Gambler(name="ada")]))
    return rt, rt.session("ada", me=casino.gamblers[0])


def last_output(*cells, **options):
    rt, ada = opened(**options)
    with rt:
        return [ada.execute(cell) for cell in cells][-1].output


ROLL = "casino.roll()"


@pytest.mark.parametrize(
    "cells",
    [
        [f"import numpy; random.seed(1); numpy.random.seed(1); {ROLL}"],
        [f"import numpy; random.random(); numpy.random.randn(); random.Random(); {ROLL}"],
        [f"import numpy as np; np.random.set_bit_generator(np.random.PCG64(1)); {ROLL}"],
        ["random.random()", "me.spend(1)", "1 / 0", ROLL],
    ],
)
def test_nothing_that_an_agent_does_with_its_generators_moves_an_actions_draws(cells):
    assert last_output(*cells) == last_output(ROLL) != last_output(ROLL, seed=6)


def test_an_agents_own_numbers_foretell_nothing_and_go_on_across_actions():
    own = "random.random(), float(np.random.randn()), random.gauss(0, 1)"
    seeded = f"import numpy as np\nrandom.seed(1); np.random.seed(1); a = {own}"
    expected = last_output(f"{seeded}; a, ({own})")
    assert last_output(f"{seeded}; {ROLL}; casino.bet(); a, ({own})") == expected
    assert str(random.Random(1).random()) in expected
    foretell = "copy = random.Random(); copy.setstate(random.getstate())"
    assert last_output(f"{foretell}; copy.random() == {ROLL}[0]") == "False\n"


@pytest.mark.parametrize("ending", ["1 / 0", "while True: pass"])
def test_a_retry_after_a_failed_cell_gets_new_draws(ending):
    rt, ada = opened(limits=Limits(time=0.2))
    with rt:
        seen = [ada.execute(f"print(*{ROLL})\n{ending}").output for _ in range(2)]
        seen.append(ada.execute(f"print(*{ROLL})").output)
    assert len(set(" ".join(seen).split())) == 9


def test_draws_go_on_the_same_after_a_timeout_a_reopening_and_on_each_backend():
    cells = [ROLL, f"{ROLL}\nwhile True: pass", f"{ROLL}; random.random(); 1 / 0"]
    last, limits = f"{ROLL}, random.random()", Limits(time=0.3)
    expected = last_output(*cells, last, limits=limits)
    rt, ada = opened("process", path="run.db", limits=limits)
    with rt:
        for cell in cells:
            ada.execute(cell)
    with Runtime("process", path="run.db") as rt:
        assert rt.session("ada").execute(last).output == expected


def test_generators_without_a_seed_get_one_from_the_run_and_the_host_keeps_its_own():
    cell = """import numpy as np
made = [random.Random(), random.Random(), np.random.default_rng(), np.random.RandomState()]
random.seed()
print(*(generator.random() for generator in made), random.random())"""
    first = last_output(cell)
    assert first == last_output(cell, backend="process")
    assert len({*first.split(), *last_output(cell, seed=6).split()}) == 10
    assert random.Random().random() != random.Random().random()
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_a_generator_that_cannot_be_seeded_is_named(caplog):
    last_output("random.SystemRandom().random()")
    assert "SystemRandom" in caplog.text


def test_a_final_action_outlasts_the_failure_of_its_cell(backend, caplog):
    rt, ada = opened(backend)
    with rt:
        result = ada.execute("me.spend(2); casino.bet(); me.spend(3); 1 / 0")
        assert ada.execute("me.coins, len(me.draws)").output == "(7, 1)\n"
    assert "bet() is final" in str(result.error) and "unchanged" not in str(result.error)
    assert {change.field for change in result.changes} == {"coins", "draws"}
    assert "final=True" not in caplog.text


@pytest.mark.parametrize("ending", ["while True: pass", "casino.crash()"])
def test_a_final_action_outlasts_a_timeout_a_killed_kernel_and_a_reopening(ending):
    rt, ada = opened("process", path="run.db", limits=Limits(time=0.5))
    with rt:
        error = ada.execute(f"casino.bet(); me.spend(3)\n{ending}").error
        assert error.kind in ("Timeout", "KernelDied") and "bet() is final" in str(error)
        assert ada.execute("me.coins").output == "9\n"
    with Runtime("process", path="run.db") as rt:
        assert rt.session("ada").execute("me.coins, len(me.draws)").output == "(9, 1)\n"


def test_laws_are_checked_when_a_final_action_returns_and_a_breach_undoes_it():
    cell = """me.spend(10)
try: casino.bet()
except Exception as error: print(type(error).__name__, me.coins, me.draws)"""
    assert last_output(cell) == "LawBroken 0 []\n"


def test_an_action_that_calls_a_final_one_commits_whole_when_it_returns():
    state = "me.coins, len(me.draws)"
    assert last_output("casino.bet_twice(); 1 / 0", state) == "(8, 2)\n"
    assert last_output("casino.bet_twice(fail=True)", state) == "(10, 0)\n"


def test_a_final_action_beyond_the_limit_on_calls_is_refused_and_undone():
    cells = "for _ in range(3): casino.bet()", "me.coins"
    assert last_output(*cells, limits=Limits(calls=2)) == "8\n"


def test_the_author_is_warned_once_of_each_action_that_an_agent_could_profit_from_undoing(caplog):
    rt, ada = opened()
    with rt:
        rt.execute(f"{ROLL}; 1 / 0")
        ada.execute("me.spend(1); casino.peek(price=0); 1 / 0")
        ada.execute(f"{ROLL}; casino.bet(); 1 / 0")
        assert not caplog.records
        results = [ada.execute(f"{ROLL}; casino.peek(); 1 / 0") for _ in range(2)]
    rolled, peeked = (record.message for record in caplog.records)
    assert "Casino.roll(), which drew" in rolled and "Casino.peek(), which read private" in peeked
    assert "final" not in repr(results)


def played(script, ticks=1, **options):
    settings = {"script": script, "simultaneous": options.pop("sealed", False)}
    with Simulation(Casino, settings=settings, backend="inline", out="a.db", **options) as sim:
        sim.run(ticks)
        gamblers = sim.runtime.retrieve("casino").gamblers
        return sorted((g.coins, list(g.draws)) for g in gamblers)


def test_a_run_with_final_actions_and_timeouts_replays():
    script = "casino.bet(); casino.roll()\nwhile casino.tick == 1: pass"
    model = ScriptedModel(lambda request: f"```python\n{script}\n```")
    [(coins, draws)] = played("", 2, agents=1, model=model, max_steps=2, limits=Limits(time=0.2))
    assert len(set(draws)) == 10 - coins >= 3
    assert Simulation.replay("a.db", backend="inline").difference is None


def test_a_fork_repeats_without_a_warning_an_edit_that_failed_after_a_final_action(caplog):
    with Simulation(Casino, settings={"script": "pass"}, backend="inline", out="a.db") as sim:
        sim.run(1)
        assert not sim.runtime.session("g0").execute("casino.bet(); 1 / 0").ok
        expected = sim.run(1).state_hash
    with Simulation.fork("a.db", 0, backend="inline") as fork:
        assert fork.run().state_hash == expected
    assert not caplog.records


def test_a_secret_that_an_action_prints_counts_as_one_that_it_returns(caplog):
    rt, ada = opened()
    with rt:
        assert ada.execute("casino.whisper(); 1 / 0").output == "red\n"
    assert "Casino.whisper(), which read private fields and printed" in caplog.text


def test_a_sealed_trial_says_nothing_of_the_real_draw_and_a_final_move_binds():
    script = "tried = casino.bet(); me.spend(1); 1 / 0"
    with Simulation(
        Casino, settings={"script": script, "simultaneous": True}, agents=1, backend="inline"
    ) as sim:
        sim.run(1)
        trial = sim.runtime.session("g0").retrieve("tried")
        [gambler] = sim.runtime.retrieve("casino").gamblers
    assert gambler.coins == 9 and len(gambler.draws) == 1 and gambler.draws != [trial]


@pytest.mark.parametrize(
    ("script", "coins"),
    [
        ("casino.bet(); me.spend(2); casino.sit()", [7, 9]),
        ("me.spend(2); casino.sit(); casino.bet(); me.spend(3)", [4, 9]),
        ("me.spend(2); casino.sit()", [8, 10]),
    ],
)
def test_a_final_move_is_made_even_if_another_move_fails_at_the_reveal(script, coins):
    assert [each for each, _ in played(script, sealed=True)] == coins
    assert Simulation.replay("a.db", backend="inline").difference is None


@dataclass
class Ledger:
    bets: dict = field(default_factory=dict)


class Bookmaker(Casino):
    ledger: Ledger = Ledger()

    @action(final=True)
    def note(self):
        self.ledger.bets.setdefault(caller().name, []).append(self.tick)


@pytest.mark.parametrize("simultaneous", [False, True])
def test_a_plain_object_that_a_final_action_made_is_tracked_from_then_on(simultaneous, caplog):
    settings = {"script": "world.note(); me.spend(6 * world.tick)", "simultaneous": simultaneous}
    with Simulation(Bookmaker, agents=1, settings=settings, backend="inline") as sim:
        sim.run(2)
    with Simulation.resume(sim.path, backend="inline") as sim:
        sim.run(1)
    assert Run.open(sim.path).state()[0]["ledger"]["bets"] == {"g0": [1, 2, 3]}
    assert not caplog.text
