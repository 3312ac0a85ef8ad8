"""A person plays a character, on a pseudo-terminal and through a pipe."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from fake_server import FakeServer

from townsim import ModelUnavailable, Run, Simulation

PLAY = ["run", "village.py", "--agents", 3, "--play", "farmer0", "--out", "run.db"]
PROMPT = "farmer0> "
GIVE = "me.give(village.farmers[1], {})\n"
STILL = """
    class Idler(Farmer):
        __doc__ = Farmer.__doc__

        def routine(self):
            return ""

    class Village(Village):
        def setup(self, agents):
            self.farmers = [Idler(name=f"farmer{i}") for i in range(agents)]
"""


def pipe(cli, text, *args, status=0):
    process = cli.start(*args, "--json", stdin=subprocess.PIPE)
    out, dialogue = process.communicate(text, timeout=120)
    assert process.returncode == status, dialogue
    return json.loads(out), dialogue


def coins(cli, file="run.db"):
    return [entity["coins"] for entity in Run.open(cli.folder / file).state() if "coins" in entity]


def test_a_person_looks_errs_edits_and_acts_and_the_run_replays(cli):
    cli.village(STILL)
    screen = cli.terminal(*PLAY, "--ticks", 3, "--max-steps", 1, "--backend", "process")
    first = screen.type("", then=PROMPT)
    for words in ("You keep hens", "me.give(to: Farmer, coins: int)", "Tick 1", "coins"):
        assert words in first

    def enter(keys):
        return screen.type(keys, then=f"\n{PROMPT}")

    assert "Refused" in enter("me.coins = 99\n")
    assert "Refused" in enter("village.farmers[1].plan\n")
    assert "Hand coins to another farmer" in enter("me.give?\n")
    assert "You keep hens" in enter("?\n")
    assert "class Village" in enter("??\n")
    screen.type("for farmer in village.farmers:\n", then="... ")
    screen.type("\tprint(farmer.name.upper())\n", then="... ")
    assert "FARMER2" in enter("\n")
    assert "Tick 2" not in screen.text()
    second = enter(GIVE.format(2))
    assert "farmer0.coins: 10 → 8" in second
    assert "Tick 2" in second
    assert "You keep hens" not in second
    assert "8 → 5" in enter("\x1b[A\x7f\x7f3)\n")  # the last line again, with another number
    screen.type("\n", then="Finished after 3 ticks")
    assert "A person plays farmer0" in screen.finish().text()
    assert coins(cli) == [5, 15, 10]
    assert "every hash matches" in cli("replay", "run.db").stdout


@pytest.mark.parametrize("ending", ["\x04", "exit\n", signal.SIGINT, signal.SIGTERM])
def test_a_stopped_turn_is_resumed_where_it_was(cli, ending):
    cli.village(STILL)
    screen = cli.terminal(*PLAY, "--ticks", 2)
    screen.type("", then=PROMPT)
    screen.type("gift = 4\n", then=f"\n{PROMPT}")
    if isinstance(ending, str):
        screen.type(ending, then="Stopped")
    else:
        screen.process.send_signal(ending)
    screen.read()
    assert screen.modes == screen.first_modes
    assert "townsim resume run.db" in screen.finish(status=1).text()
    summary, dialogue = pipe(cli, GIVE.format("gift") + "\n", "resume", "run.db")
    assert "gift = 4  (on record)" in dialogue
    assert coins(cli) == [6, 14, 10]
    assert cli.json_of("replay", "run.db")["state_hash"] == summary["state_hash"]


def test_the_screen_holds_nothing_that_the_character_could_not_know(cli):
    cli.village("""
        from townsim import Scene

        class Plotter(Farmer):
            @action
            def plot(self, words: str) -> None:
                self.plan = words

            def routine(self):
                return "SECRET" if self.plan else "me.plot('SECRET plan'); print('SECRET')"

        class Hushed(Village):
            def setup(self, agents):
                self.farmers = [Farmer(name="farmer0"), Plotter(name="plotter")]

            def step(self):
                print("SECRET hook")

            def metrics(self):
                return {"SECRET": 1}

            def scene(self):
                return Scene(headline="SECRET", news=["SECRET"], speech=[("plotter", "SECRET")])
    """)
    screen = cli.terminal(*PLAY, "--ticks", 2, "--at", 1, "x = 'SECRET'")
    screen.type("", then=PROMPT)
    screen.type("village.farmers\n", then=f"\n{PROMPT}")
    screen.type("\n", then=f"\n{PROMPT}")
    screen.type("\n", then="Finished")
    shown = screen.finish().data
    assert b"SECRET" not in shown
    assert b"rule-based" not in shown.lower()
    assert Run.open(cli.folder / "run.db").state()[2]["plan"] == "SECRET plan"


def test_typing_is_labelled_and_is_no_model_call_however_long_or_wrong(cli):
    cli.village()
    long_and_wrong = "print('x' * 3000)\nnonsense\n1 +* 2\n" * 4
    flags = ["--ticks", 2, "--context", 1000, "--max-calls", 0]
    with FakeServer(lambda body: "never asked") as server:
        flags += ["--model", "farmer0=m", "--base-url", server.url]
        summary, dialogue = pipe(cli, long_and_wrong + "\n" + GIVE.format(1), *PLAY, *flags)
    assert (summary["model_calls"], summary["tokens"], summary["problems"]) == (0, 0, 0)
    assert summary["rule_based"] == 2
    assert "Expect about" not in dialogue
    assert Run.open(cli.folder / "run.db").calls() == []
    with closing(sqlite3.connect(cli.folder / "run.db")) as db:
        rows = db.execute("SELECT purpose, model, text FROM replies").fetchall()
    assert len(rows) == 14
    assert {row[:2] for row in rows} == {("person", "person")}
    assert rows[-1][2] == GIVE.format(1).strip()


def test_a_script_from_windows_rests_with_a_habit(cli):
    cli.village(STILL)
    script = f"\ufeffdef habit():\n    {GIVE.format(1)}\nrest(\n  2, doing=habit)\nme.coins\n\n"
    _, dialogue = pipe(cli, script.replace("\n", "\r\n"), *PLAY, "--ticks", 4)
    assert dialogue.count("your turn ──") == 2
    assert "Tick 3: you rest" in dialogue
    assert "your time is up" in dialogue
    assert coins(cli) == [8, 12, 10]


def test_acting_and_printing_gives_no_more_steps_than_a_model_has(cli):
    cli.village(STILL)
    pipe(cli, ("print(1); " + GIVE.format(1)) * 5, *PLAY, "--ticks", 1, "--max-steps", 2)
    assert coins(cli) == [8, 12, 10]


def test_a_sealed_move_ends_the_turn_and_looking_does_not(cli):
    cli.village("""
        class Village(Village):
            simultaneous = True

        Farmer.routine = lambda self: "me.give(village.farmers[0], 1)"
    """)
    script = "n = 3\nprint('I have', me.coins)\n" + GIVE.format("n")
    _, dialogue = pipe(cli, script, *PLAY, "--ticks", 1)
    assert "I have 10" in dialogue
    assert dialogue.count("when everyone has chosen") == 1
    assert coins(cli) == [9, 12, 9]
    cli("replay", "run.db")


def test_a_fork_repeats_what_was_typed_until_it_differs_or_is_played_afresh(cli):
    cli.village(STILL)
    parent, _ = pipe(cli, GIVE.format(1) * 3, *PLAY, "--ticks", 3)
    fork = ["fork", "run.db", "--tick", 1, "--out", "fork.db", "--overwrite"]
    assert pipe(cli, "", *fork)[0]["state_hash"] == parent["state_hash"]
    changed, _ = pipe(cli, "", *fork, "--do", "village.weather = 'rain'", status=1)
    assert (changed["ticks"], changed["reason"]) == (1, "the input ended.")
    pipe(cli, GIVE.format(4) + "\n", *fork, "--play", "farmer0")
    assert coins(cli, "fork.db") == [5, 15, 10]
    cli("replay", "fork.db")


def test_a_character_passes_between_a_model_and_a_person(cli):
    cli.village(STILL)
    asked = []

    def model(body):
        asked.append(json.dumps(body["messages"]))
        return "```python\nrest(100)\n```" if len(asked) != 2 else "a poem"

    with FakeServer(model) as server:
        flags = ["--model", "farmer0=m", "--base-url", server.url, "--out", "run.db"]
        cli("run", "village.py", "--agents", 3, "--ticks", 1, *flags)
        script = "llm_query('Write a poem').upper()\n" + GIVE.format(7)
        resume = ["resume", "run.db", "--ticks", 3]
        played, dialogue = pipe(cli, script, *resume, "--play", "farmer0", status=1)
        assert "A POEM" in dialogue
        assert (played["ticks"], played["model_calls"]) == (2, 1)
        reopened = Simulation.resume(cli.folder / "run.db", backend="process")
        with reopened, pytest.raises(ModelUnavailable, match="a person plays"):
            reopened.run()
        assert cli.json_of(*resume, "--no-play")["model_calls"] == 1
    assert GIVE.format(7).strip() in asked[-1]
    cli("replay", "run.db")


def test_taking_over_in_mid_tick_waits_for_the_next(cli):
    cli.village(STILL)
    pipe(cli, "me.coins\n", *PLAY, "--ticks", 2, status=1)
    script = "me.give(village.farmers[2], 5)\n"
    _, dialogue = pipe(cli, script, "resume", "run.db", "--play", "farmer1")
    assert "you take over in the next" in dialogue
    assert "farmer0>" not in dialogue
    assert coins(cli) == [10, 5, 15]
    cli("replay", "run.db")


def test_a_person_is_told_when_their_character_is_gone(cli):
    cli.village(STILL)
    _, dialogue = pipe(cli, "\n", *PLAY, "--ticks", 3, "--at", 2, "del village.farmers[0]")
    assert dialogue.count("farmer0 has left the world") == 1


def test_an_unknown_name_suggests_the_near_one_and_leaves_no_file(cli):
    assert "Did you mean Ada?" in cli.mistake("run", "town", "--play", "adda", "--out", "run.db")
    assert not (cli.folder / "run.db").exists()
    assert "one person" in cli.mistake("run", "town", "--play", "Ada", "--play", "Chen")
