"""After a kill, no finished call is made again, and the model is told before it acts."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from townsim import Agent, Runtime, ScriptedModel

PRELUDE = '''
import json, os, signal, sys, time
from dataclasses import dataclass
from townsim import *

FIRST = sys.argv[1] == "first"

def note(file, line):
    with open(file, "a") as stream:
        print(json.dumps(line), file=stream)

def die():
    if FIRST:
        os.kill(os.getpid(), signal.SIGKILL)

@dataclass
class Receipt:
    to: str

def send(to, text=""):
    note("effects", to)
    return Receipt(to)

def pay(coins):
    note("effects", coins)
    die()

def scripted(*cells):
    """Replies with the cell for each step of a conversation. `die` is a kill during the call."""
    def reply(request):
        if not FIRST:
            note("prompts", request.messages[-1].content)
        cell = cells[min(sum(x.role == "assistant" for x in request.messages), len(cells) - 1)]
        cell = cell if isinstance(cell, str) else die() or "finish('done')"
        return f"```python\\n{cell}\\n```"
    return ScriptedModel(reply)

def clerk(rt, *cells, tools=(send, pay), name="clerk", **options):
    return Agent(name, model=scripted(*cells), runtime=rt, tools=tools, **options)

def stage(worker, inputs={}, **options):
    stages = [Stage(worker, "Do it", inputs=list(inputs), outputs={"said": str}, **options)]
    note("outputs", Pipeline(stages, out="p.db").run(**inputs))
'''


def killed_and_run_again(body):
    """The outside effects of both runs, and what the model was last told in each later call."""
    Path("main.py").write_text(PRELUDE + body)
    for run, status in (("first", -signal.SIGKILL), ("again", 0)):
        done = subprocess.run([sys.executable, "main.py", run], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
    return lines("effects"), lines("prompts")


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_a_reopened_runtime_tells_the_model_in_its_first_prompt_and_only_then():
    effects, prompts = killed_and_run_again("""
cell = "tools.send('ada'); tools.pay(5)" if FIRST else "finish()"
for _ in range(2):
    with Runtime("inline", path="a.db") as rt:
        clerk(rt, cell).run("Pay")
""")
    assert effects == ["ada", 5]
    assert "tools.send('ada') finished" in prompts[0]
    assert "tools.pay(5) was under way" in prompts[0]
    assert "under way" not in prompts[1]


def test_a_simulation_tells_the_model_even_if_its_code_caught_the_error():
    effects, prompts = killed_and_run_again("""
class Shop(World):
    people: list[Character] = []
    def setup(self, agents):
        self.people = [Character(name="ada")]

model = scripted("send('bo')\\ntry: pay(5)\\nexcept Exception: pass", "pass")
options = {"model": model, "backend": "inline"}
sim = Simulation(Shop, out="a.db", **options) if FIRST else Simulation.resume("a.db", **options)
sim.runtime.bridge("send", send)
sim.runtime.bridge("pay", pay)
sim.run(1)
""")
    assert effects == ["bo", 5]
    assert "died during pay(5), so it may or may not" in prompts[0]


def test_a_pipeline_answers_finished_calls_from_its_file_also_for_sub_agents():
    effects, prompts = killed_and_run_again("""
rt = Runtime("process")
aide = clerk(rt, "tools.send('cy'); finish('sent')", name="aide")
cell = "x = tools.send.map(['ada', 'ada']); aide.run('Write'); print(x[0].to, tools.send('bo').to)"
stage(clerk(rt, cell, die, agents=[aide]))
""")
    assert effects == ["ada", "ada", "cy", "bo"]
    [prompt] = prompts
    assert "ada bo" in prompt and "began this task before" not in prompt
    assert lines("outputs") == [{"said": "done"}]


def test_a_pipeline_tells_of_a_call_under_way_even_with_an_input_that_cannot_be_saved():
    effects, prompts = killed_and_run_again("""
import threading
worker = clerk(Runtime("inline"), "tools.send('ada'); tools.pay(5)", "finish('done')")
stage(worker, {"lock": threading.Lock()})
""")
    assert effects == ["ada", 5]
    assert "died during tools.pay(5), so it may or may not" in prompts[0]


def test_a_pipeline_that_takes_another_course_repeats_nothing():
    effects, prompts = killed_and_run_again("""
rt = Runtime("inline")
rt.inject("now", [time.time()])
cells = ["tools.send('ada', now[0]); print(1)", "tools.send('bo'); print(2)", die]
stage(clerk(rt, *cells))
""")
    assert effects == ["ada", "bo"]
    assert "was not made" in prompts[0] and "tools.send('bo') finished" in prompts[0]


def test_a_worker_is_not_run_anew_when_its_fallback_was_killed():
    effects, _ = killed_and_run_again("""
def fallback():
    die()
    note("prompts", "")
    return "good"

worker = clerk(Runtime("inline"), "tools.send('ada'); finish('bad')")
stage(worker, check=lambda said: said == "good", attempts=1, fallback=fallback)
""")
    assert (effects, lines("outputs")) == (["ada"], [{"said": "good"}])


def test_a_pipeline_repeats_no_call_of_an_mcp_server():
    Path("server.py").write_text("""
from mcp.server.mcpserver import MCPServer

server = MCPServer("post")

@server.tool()
def send(to: str) -> str:
    with open("effects", "a") as stream:
        print(f'"{to}"', file=stream)
    return f"sent to {to}"

server.run()
""")
    effects, prompts = killed_and_run_again("""
with MCPServer(command=[sys.executable, "server.py"]) as post:
    stage(clerk(Runtime("inline"), "print(tools.send('ada'))", die, tools=[post]))
""")
    assert effects == ["ada"]
    assert "sent to ada" in prompts[0]


def test_ctrl_c_during_a_call_is_told_with_the_next_task():
    def pay(coins):
        raise KeyboardInterrupt

    model = ScriptedModel(["```python\ntools.shout('a'); tools.pay(5)\n```", "I will check."])
    with Runtime("inline") as rt:
        agent = Agent("clerk", model=model, runtime=rt, tools={"pay": pay, "shout": str.upper})
        with pytest.raises(KeyboardInterrupt):
            agent.run("Pay")
        agent.run("Go on")
    told = model.requests[1].messages[-1].content
    assert "tools.shout('a') finished" in told and "tools.pay(5) was under way" in told
