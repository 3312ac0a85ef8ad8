"""Other processes attach to a named runtime on this machine."""

import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

from sample_worlds import Village, code

from townsim import Agent, Run, Runtime, ScriptedModel, Simulation


def rows(path, select):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(select).fetchall()


def kill_kernel(rt):
    rt._client.engine.backend._kernel.process.kill()


def test_all_processes_cells_are_in_one_order_and_each_is_recorded_once(owner, client, other, home):
    owner.inject("order", [])
    work = "[rt.execute(f'order.append({who} + {{i}})').number for i in range(40)]"
    client.begin(work.format(who=100))
    other.begin(work.format(who=200))
    numbers = [owner.execute(f"order.append({i})").number for i in range(20)]
    kill_kernel(owner)
    mine = [owner.execute(f"order.append(0 + {i})") for i in range(20, 40)]
    numbers += [cell.number for cell in mine] + client.result() + other.result()
    values = [*range(40), *range(100, 140), *range(200, 240)]

    cells = [c for c in Run.open(home / "town.db").cells() if "order.append" in c["code"]]
    assert [cell["number"] for cell in cells] == sorted(numbers)
    failed = {cell["number"] for cell in cells if cell["error"]}
    assert len(failed) <= 1  # the one that the kill may have hit
    expected = [v for n, v in sorted(zip(numbers, values, strict=True)) if n not in failed]
    assert owner.retrieve("order") == client("rt.retrieve('order')") == expected


def test_a_client_has_refs_and_sessions_with_their_rights(owner, client):
    assert client("""
        village = rt.ref("village")
        village.weather = "rain"
        bo = rt.session("bo", me=village.farmers[1])
        gift = bo.execute("x = 5; me.give(village.farmers[0], 3)")
        spying = bo.execute("village.farmers[0].plan")
        [str(gift.changes[0]), spying.error.kind, "bo" in rt.sessions]
    """) == ["ada.coins: 10 → 13", "Refused", True]
    assert owner.ref("village").weather == "rain"
    assert owner.session("bo").retrieve("x") == 5
    assert client.error("village.farmers[1].coins = -1").startswith("LawBroken")
    assert client("[repr(rt), rt.limits.time, list(rt.layers)]") == [
        "Runtime('process', name='town')",
        owner.limits.time,
        list(owner.layers),
    ]


def test_a_session_that_one_process_closes_is_closed_for_all(owner, client):
    mine = owner.session("cy")
    client("cy = rt.session('cy'); cy.execute('x = 1'); cy.reset()")
    assert mine.execute("x").error.kind == "NameError"
    mine.close()
    again = owner.session("cy")
    assert "has been closed" in client.error("cy.execute('1')")
    client("cy.close()")
    assert again.execute("1").ok
    client("rt.session('cy').close()")
    assert "cy" not in owner.sessions


def test_a_client_retrieves_a_world_whose_file_it_does_not_have(client):
    assert "ModuleNotFoundError" in client.error("import sample_worlds")
    assert client("""
        copy = rt.retrieve("village")
        Farmer = type(copy.farmers[0])
        rt.ref("village").farmers.append(Farmer(name="dee"))
        same = rt.execute("type(village.farmers[-1]) is type(village.farmers[0])").output
        [copy.farmers[0].name, Farmer.__module__, same]
    """) == ["ada", "sample_worlds", "True\n"]


POINT = """
from dataclasses import dataclass
from enum import Enum

class Unit(Enum):
    CM = 1

@dataclass
class Point:
    x: int
    unit: Unit = Unit.CM
    def size(self):
        return self.x * SCALE
"""


def test_scripts_share_a_class_that_is_the_same_and_keep_apart_one_that_is_not(
    owner, client, other
):
    client(POINT + "SCALE = 2\nrt.inject('p', Point(1))")
    other(POINT + "SCALE = 3\nrt.inject('q', Point(1))")
    assert owner.execute("p.size(), q.size()").output == "(2, 3)\n"
    assert [owner.retrieve(name).size() for name in "pq"] == [2, 3]
    assert other("rt.retrieve('p').size()") == 2
    assert other.error("rt.retrieve('p', Point)").startswith("WrongType")

    other(POINT + "SCALE = 2\nrt.inject('r', Point(1))")
    assert owner.execute("p == r").output == "True\n"
    assert other("rt.retrieve('p', Point) == Point(1)")


def test_functions_of_one_name_stay_each_process_s_own(owner, client, other):
    client("def rule(x): return x + 1\nrt.inject('first', rule)")
    other("def rule(x): return x + 2\nrt.inject('second', {'rule': rule})")
    assert owner.execute("first(0), second['rule'](0)").output == "(1, 2)\n"
    assert client("[rt.retrieve('first') is rule, rt.retrieve('second')['rule'](0)]") == [True, 2]
    assert owner.retrieve("first")(0) == 1
    owner.execute("def by_a_cell(): pass")
    assert "trust=True" in client.error("rt.retrieve('by_a_cell')")


def test_a_client_s_module_comes_along_unless_the_runtime_has_another(owner, client, other, home):
    source = "class Tool:\n    def use(self):\n        return {}\n"
    for program, number in [(client, 1), (other, 2)]:
        (home / str(number)).mkdir()
        (home / str(number) / "shed.py").write_text(source.format(number))
        program(f"sys.path.append(os.path.abspath('{number}')); import shed")
    client("rt.inject('tool', shed.Tool())")
    assert owner.retrieve("tool").use() == 1
    for _ in range(2):
        assert "already has a module shed" in other.error("rt.inject('mine', shed.Tool())")
    assert other("rt.inject('plain', 1) == 1")


def test_what_a_client_holds_outlasts_a_checkpoint_and_a_lost_kernel(owner, client):
    client("""
        class Hen(Entity):
            eggs: int = 2
        coop = rt.inject("coop", [Hen()])
        hen = coop.pop()
    """)
    owner._client.engine.checkpoint()
    kill_kernel(owner)
    assert client("[hen.eggs, type(rt.retrieve(hen)) is Hen]") == [2, True]


def test_a_bridge_runs_in_the_process_that_made_it_whoever_calls(owner, client, other, home):
    owner.bridge("at_owner", lambda: os.getpid())
    client("""
        import sqlite3
        rt.bridge("at_client", lambda: os.getpid())
        rt.bridge("db", sqlite3.connect(":memory:"))
    """)
    cell = "at_owner(), at_client()"
    expected = f"({os.getpid()}, {client.process.pid})\n"
    assert owner.execute(cell).output == expected
    assert [p(f"rt.execute({cell!r}).output") for p in (client, other)] == [expected] * 2
    assert client("""rt.execute("db.execute('select 7').fetchone()").output""") == "(7,)\n"
    assert rows(home / "town.db", "SELECT count(*) FROM calls_out WHERE call LIKE 'at_%'") == [(6,)]

    assert "check_same_thread=False" in owner.execute("db.execute('select 7')").error
    owner.bridge("db", sqlite3.connect(":memory:", check_same_thread=False))
    assert other("""rt.execute("db.execute('select 8').fetchone()").output""") == "(8,)\n"

    owner.bridge("at_client", lambda: "taken over")
    assert client("rt.execute('at_client()').output") == "'taken over'\n"


def test_a_client_s_agent_works_and_its_calls_are_in_the_run_file(owner, client, home):
    replies = [code("n = tools.double(len(llm_query('Name a hen')))"), "Pia", code("finish(n)")]
    assert (
        client(f"""
        model = ScriptedModel({replies!r})
        Agent("clerk", model=model, runtime=rt, tools={{"double": lambda x: 2 * x}}).run(
            "Count the letters", returns=int
        ).value
    """)
        == 6
    )
    assert [c["agent"] for c in Run.open(home / "town.db").calls()] == ["clerk"] * 3

    model = ScriptedModel(["Done."])
    Agent("clerk", model=model, runtime=owner).run("Again")
    assert any("Count the letters" in message.content for message in model.requests[0].messages)


def test_a_client_hands_objects_over_within_the_runtime_and_to_and_from_its_own(owner, client):
    client(POINT + "SCALE = 7")
    assert client("""
        left, right = rt.session("left"), rt.session("right")
        left.inject("point", Point(1))
        handoff(left, right, "point", Point, check=lambda point: point.x > 0)
        with Runtime("process") as own:
            away = own.session("away")
            handoff(right, away, "point", Point)
            handoff(right, away, "village")
            away.execute("point.x = 2")
            handoff(away, right, "point", Point, to="back")
            names = [farmer.name for farmer in away.retrieve("village").farmers[:2]]
        [right.retrieve("back", Point).x, names]
    """) == [2, ["ada", "bo"]]
    assert owner.session("right").execute("point.size(), back.size()").output == "(7, 14)\n"
    assert client.error("handoff(left, right, 'point', int)").startswith("WrongType")


def test_a_client_s_agent_leads_another(client):
    replies = {
        "boss": [code("finish(hand.run('Add', returns=int).value + 1)")],
        "hand": [code("finish(2)")],
    }
    assert (
        client(f"""
        model = ScriptedModel({replies!r})
        hand = Agent("hand", model=model, runtime=rt)
        Agent("boss", model=model, runtime=rt, agents=[hand]).run("Delegate", returns=int).value
    """)
        == 3
    )


def test_a_client_s_work_is_there_when_the_file_is_reopened(client):
    with Runtime("process", name="brief", path="brief.db"):
        client(
            POINT + "SCALE = 5\nbrief = Runtime.attach('brief'); p = brief.inject('p', Point(1))"
        )
        client("p.x = 4; session = brief.session('s')")
    assert client.error("p.x") == "RuntimeLost: the runtime 'brief' was closed by its owner."
    client("session.close(); brief.close()")
    with Runtime("process", name="brief", path="brief.db") as rt:
        assert rt.retrieve("p").size() == 20
        assert client("Runtime.attach('brief').retrieve('p', Point).x") == 4


def test_children_of_multiprocessing_use_their_script_s_classes(tmp_path):
    script = """
        import multiprocessing
        from townsim import Entity, Runtime

        class Hen(Entity):
            eggs: int = 1

        def work():
            with Runtime.attach("farm") as rt:
                rt.ref("hens").append(Hen(eggs=len(rt.retrieve("hens", list[Hen])) + 1))

        if __name__ == "__main__":
            with Runtime("process", name="farm") as rt:
                rt.inject("hens", [Hen()])
                for method in ("spawn", "fork"):
                    child = multiprocessing.get_context(method).Process(target=work)
                    child.start()
                    child.join()
                print([hen.eggs for hen in rt.retrieve("hens", list[Hen])])
    """
    (tmp_path / "farm.py").write_text(textwrap.dedent(script))
    run = subprocess.run([sys.executable, "farm.py"], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("[1, 2, 3]\n", "")


def test_a_named_simulation_takes_cells_from_outside_and_still_replays():
    with Simulation(Village, backend="process", name="village", out="a.db") as sim:
        sim.run(1)
        with Runtime.attach("village") as client:
            assert client.execute("village.weather = 'rain'").ok
        sim.run(1)
        assert sim.world.weather == "rain"
    assert Simulation.replay("a.db", backend="process").ok
