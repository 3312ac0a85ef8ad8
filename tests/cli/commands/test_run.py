"""`townsim run` and `townsim new` without a model."""

import json
import shlex
import subprocess
import sys

import pytest

from townsim import Run

TOWN = ["town", "--agents", 25, "--ticks", 12]
STORM = ["--at", 3, 'town.weather = "storm_warning"']


def test_a_storm_sends_people_to_shelter_alike_on_every_backend(cli):
    storm = cli.json(*TOWN, "--seed", 1, *STORM)
    assert storm["metrics"]["sheltered"] > cli.json(*TOWN, "--seed", 1)["metrics"]["sheltered"]
    assert cli.json(*TOWN, "--seed", 2, *STORM)["state_hash"] != storm["state_hash"]
    for backend in ("process", "ray"):
        again = cli.json(*TOWN, "--seed", 1, *STORM, "--backend", backend)
        assert again | {"run_file": ""} == storm | {"run_file": ""}
        cli.warm = None


def test_the_example_world_runs_from_another_folder(cli):
    cli.village(name="far/away/village.py")
    result = cli.json("far/away/village.py", "--agents", 4, "--ticks", 2, "--backend", "process")
    assert len(result.pop("state_hash")) >= 16
    assert list(result.pop("metrics")) == ["richest"]
    assert [result.pop("run_file")] == list(map(str, (cli.folder / "runs").iterdir()))
    assert result == {
        "status": "finished",
        "ticks": 2,
        "agents": 4,
        "cells": 8,
        "failed_cells": 0,
        "problems": 0,
        "rule_based": 4,
        "model_calls": 0,
        "tokens": 0,
        "cost": 0,
        "total_calls": 0,
        "total_tokens": 0,
        "total_cost": 0,
        "stepped_down": [],
        "reused_replies": 0,
    }


@pytest.mark.parametrize("name", ["my world-2.py", "random.py", "townsim.py", "村.py"])
def test_a_world_file_may_have_any_name_a_bom_crlf_and_siblings(cli, name):
    more = """
        import random
        from rates import RATE

        class Taxed(Village):
            def metrics(self):
                return {"rate": random.randint(RATE, RATE)}
    """
    path = cli.village(more, name=f"some: where/{name}")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (path.parent / "rates.py").write_text("RATE = 7")
    assert cli.json(path, "--ticks", 1, "--backend", "process")["metrics"] == {"rate": 7}


def test_one_of_several_worlds_is_chosen_by_name(cli):
    cli.village("class Desert(World):\n    pass")
    assert "village.py:Village or village.py:Desert" in cli.mistake("run", "village.py")
    assert cli.json("village.py:Desert", "--ticks", 1)["agents"] == 0


def test_settings_are_read_by_their_annotations(cli):
    cli.village("""
        class Set(Village):
            catch: int = 0
            rate: float = 0
            flag: bool = False
            off: bool = True
            code: str = ""
            maybe: int | None = 1
            prices: dict[str, int] = {}
            pair: tuple[int, str] = (0, "")

            def step(self):
                print([self.weather, self.catch, self.rate, self.flag, self.off, self.code,
                       self.maybe, self.prices, self.pair])
    """)
    values = "weather=a=b catch=10 rate=2 flag=true off=no code=007 maybe=None"
    values += """ prices={"egg":2} pair=(1,'x')"""
    flags = [word for value in values.split() for word in ("--set", value)]
    printed = "['a=b', 10, 2.0, True, False, '007', None, {'egg': 2}, (1, 'x')]"
    assert printed in cli("run", "village.py", "--ticks", 1, *flags).stdout


def test_interventions_run_in_order_at_their_ticks(cli):
    cli.village()
    flags = ["--at", 2, "world.weather += '!'", "--at=1", "world.weather = 'hail'"]
    flags += ["--at", 2, "world.farmers[0].coins = 1000 * (world.weather == 'hail!')"]
    assert cli.json("village.py", "--ticks", 2, *flags)["metrics"]["richest"] > 900


def test_personas_are_read_in_the_encoding_that_is_named(cli, tmp_path):
    (tmp_path / "people.csv").write_bytes("name\nŁukasz\nAda\n".encode("cp1250"))
    cli(
        "run",
        "town",
        "--personas",
        tmp_path / "people.csv",
        "--encoding",
        "cp1250",
        "--ticks",
        1,
        "--out",
        tmp_path / "r.db",
    )
    assert "Łukasz" in str(Run.open(tmp_path / "r.db").state())


def test_personas_set_the_number_of_residents(cli):
    (cli.folder / "people.csv").write_text("name,job\n田中,baker\nZoë,fisher\nBo,\n", "utf-8")
    out = cli("run", "town", "--personas", "people.csv", "--ticks", 2).stdout
    assert "3 agents" in out
    assert "田中" in out


def test_json_is_alone_on_standard_output_whatever_the_world_prints(cli):
    cli.village("""
        import atexit, os
        print("at import")
        os.write(1, b"past Python")
        atexit.register(print, "at exit")

        class Noisy(Village):
            def step(self):
                print("in a hook")

            def metrics(self):
                return {"unknown": float("nan"), "endless": float("inf")}
    """)
    result = cli("run", "village.py", "--ticks", 1, "--json")
    assert json.loads(result.stdout)["metrics"] == {"unknown": None, "endless": None}
    for words in ("at import", "past Python", "in a hook", "at exit"):
        assert words in result.stderr


def test_plain_lines_say_rule_based_and_keep_text_as_text(cli):
    cli.village("""
        from townsim import Scene

        class Loud(Village):
            def scene(self):
                return Scene(headline="[red]hi", speech=[("a", "\\x1b[2Jboo")], news=["Hens!"])
    """)
    out = cli("run", "village.py", "--ticks", 2, "--pace", 1000).stdout
    assert "\x1b" not in out
    for words in ("tick 2/2 · [red]hi", r"\x1b[2Jboo", "tick 1: Hens!", "rule-based", "--model"):
        assert words in out


def test_a_failing_routine_is_shown_and_the_run_goes_on(cli):
    cli.village("Farmer.routine = lambda self: 'pass' if self.name.endswith('0') else 1 / 0")
    assert "ZeroDivisionError" in cli("run", "village.py", "--ticks", 1).stdout
    result = cli("run", "village.py", "--ticks", 2, "--json")
    assert json.loads(result.stdout)["problems"] == 18
    assert "village.py, line 32" in result.stderr


def test_the_time_limit_stops_a_cell(cli):
    cli.village("Farmer.routine = lambda self: 'while True: pass'")
    result = cli.json("village.py", "--agents", 1, "--ticks", 1, "--time-limit", 0.2, timeout=25)
    assert result["failed_cells"] == 1


def test_new_writes_a_world_that_runs_as_it_says_and_never_overwrites(cli):
    out = cli("new", "a farm.py").stdout
    command = next(line for line in out.splitlines() if "townsim run" in line)
    result = cli.json(*shlex.split(command)[2:])
    assert (result["ticks"], result["agents"]) == (48, 10)
    (cli.folder / "a farm.py").write_text("mine")
    assert "already exists" in cli.mistake("new", "a farm.py")
    assert (cli.folder / "a farm.py").read_text() == "mine"


def test_suggested_commands_work_when_townsim_is_not_on_the_path(cli):
    script = cli.folder / "env" / "townsim"
    script.parent.mkdir()
    script.write_text(f"#!{sys.executable}\nfrom townsim.cli.main import main\nmain()")
    script.chmod(0o755)
    place = {"cwd": cli.folder, "env": cli.env | {"PATH": ""}, "shell": True, "text": True}
    out = subprocess.check_output("env/townsim run commons --ticks 1 --backend inline", **place)
    suggested = [line for line in out.splitlines() if "townsim " in line]
    assert [line.split()[:2] for line in suggested] == [
        ["env/townsim", command] for command in ("run", "report", "why", "fork")
    ]
    assert "wrote" in subprocess.check_output(suggested[2], **place)


def test_version_and_help(cli):
    assert cli("--version").stdout.startswith("townsim 0.")
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]
    assert "--at TICK CODE" in cli("run", "--help").stdout


def test_help_imports_nothing_heavy():
    code = """if True:
        import atexit, sys
        atexit.register(lambda: print(*sys.modules))
        from townsim.cli.main import main
        main()"""
    out = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    heavy = {"ray", "openai", "networkx", "rich", "townsim.runtime", "townsim.agents.models.base"}
    assert not heavy & set(out.split())
