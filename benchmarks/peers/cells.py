"""The cost of one cell, and of moving one large object."""

import contextlib
import itertools
import pickle

import numpy as np
import pandas as pd
from cave import cave
from market import Bookkeeper, Market, Trader
from measuring import PLAIN_MARKET, Row, in_turn, per_cell, seconds, shown, small_cell
from pydantic_monty import Monty
from smolagents.local_python_executor import LocalPythonExecutor

from townsim import Runtime
from townsim.runtime.backends.ray_start import connect


@contextlib.contextmanager
def trader(backend, size=1000, kind=Trader):
    with Runtime(backend) as runtime:
        traders = [kind(name="trader0"), *(Trader(name=f"trader{i}") for i in range(1, size))]
        market = runtime.inject("market", Market(traders=traders))
        yield runtime.session("trader0", me=market.traders[0])


def passing(session, count):
    return per_cell(lambda cell: session.execute(cell).ok, count)


class Empty:
    def call(self):
        return True


def small_cells():
    smolagents, plain = LocalPythonExecutor([]), {}
    smolagents.send_tools({})
    smolagents(PLAIN_MARKET)
    exec(PLAIN_MARKET, plain)
    ray = connect()
    actor = ray.remote(num_cpus=0, enable_task_events=False)(Empty).remote()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        monty = enter(enter(Monty()).checkout())
        monty.feed_run(PLAIN_MARKET)
        contenders = {
            **{name: passing(enter(trader(name)), 300) for name in ("inline", "process", "ray")},
            "cave": enter(cave(kernel=False)).per_cell(300),
            "kernel": enter(cave(kernel=True)).per_cell(30),
            "monty": per_cell(lambda cell: monty.feed_run(cell) is None, 300),
            "smolagents": per_cell(smolagents, 300),
            "actor": per_cell(lambda cell: ray.get(actor.call.remote()), 300),
            "exec": per_cell(lambda cell: exec(cell, plain) is None, 300),
        }
        took = in_turn(contenders, rounds=21)
    for ours, theirs, name, target in [
        ("inline", "cave", "cave-agent in process", 0.6),
        ("inline", "smolagents", "smolagents", None),
        ("inline", "exec", "bare `exec`", None),
        ("process", "kernel", "cave-agent's kernel", 0.05),
        ("process", "monty", "pydantic-monty", 1),
        ("ray", "actor", "an empty Ray actor call", 1.5),
    ]:
        figures = f"{shown(took[ours])}; {name} {shown(took[theirs])}"
        yield Row(f"Small cell, `{ours}`", figures, took[ours] / took[theirs], at_most=target)
    yield appending_cell()


def appending_cell():
    with trader("inline", kind=Bookkeeper) as session, cave(kernel=False) as peer:
        if peer.wait(peer.runtime.execute('me = Bookkeeper("trader0")')).error:
            raise RuntimeError("cave-agent has no bookkeeper")
        took = in_turn({"ours": passing(session, 300), "cave": peer.per_cell(300)}, rounds=21)
    work = "Small cell, `inline`, whose action also appends to a list field"
    figures = f"{shown(took['ours'])}; cave-agent in process {shown(took['cave'])}"
    return Row(work, figures, took["ours"] / took["cave"], at_most=0.9)


def world_size():
    def undone(session):
        def fails(cell):
            return session.execute(cell).error.kind == "ZeroDivisionError"

        return per_cell(fails, 1000, lambda: f"{small_cell()}; 1 / 0")

    with trader("process", 1000) as small, trader("process", 100_000) as large:
        for outcome, measure in [("passing", lambda x: passing(x, 1000)), ("rolled back", undone)]:
            took = in_turn({"large": measure(large), "small": measure(small)}, rounds=15)
            figures = f"{shown(took['large'])}; with 1,000 {shown(took['small'])}"
            ratio = took["large"] / took["small"]
            yield Row(f"A cell with 100,000 entities, {outcome}", figures, ratio, at_most=1.3)


def computation():
    numbers = itertools.count()

    def cell():
        return f"total = {next(numbers)}\nfor i in range(300_000):\n    total += abs(i * i % 7)"

    with trader("process") as session:
        ours = per_cell(lambda source: session.execute(source).ok, 1, cell)
        bare = per_cell(lambda source: exec(source, {}) is None, 1, cell)
        took = in_turn({"ours": ours, "exec": bare}, rounds=61)
    figures = f"{shown(took['ours'])}; bare `exec` {shown(took['exec'])}"
    yield Row("Pure computation in a cell", figures, took["ours"] / took["exec"], at_most=1.1)


def transfer():
    frame = pd.DataFrame(np.random.default_rng(0).random((1_250_000, 10)))
    with Runtime("ray") as runtime:

        def there_and_back():
            runtime.inject("frame", frame)
            runtime.retrieve("frame", pd.DataFrame)

        contenders = {
            "ours": lambda: seconds(there_and_back),
            "pickle": lambda: seconds(lambda: pickle.loads(pickle.dumps(frame, 5))),
        }
        took = in_turn(contenders, rounds=7)
    figures = f"{shown(took['ours'])}; one pickle dump and load {shown(took['pickle'])}"
    ratio = took["ours"] / took["pickle"]
    yield Row("100 MB DataFrame in and out of `ray`", figures, ratio, at_most=5)
