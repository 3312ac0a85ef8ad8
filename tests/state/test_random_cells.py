"""Random cells, some of which fail midway, against a plain copy-and-restore model."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from playground import COPYING, Model, Player, Playground, picture, run

from townsim import Runtime
from townsim.runtime.client import client_of
from townsim.state.codec.encoding import to_json
from townsim.state.records import record_of
from townsim.state.transaction import SMALL

KEYS = ["0", "1", "1.0", "True", "2", "7", "'a'", "'b'", "'k3'", "'$set'", "(1, 2)", "None"]
LARGE = SMALL + 6
VALUES = [
    *KEYS,
    *["-0.0", "2**70", "'é'", "[]", "{}", "set()", "[3, 1, 2]", "{'a': [1], 'b': {2: {5, 4}}}"],
    *["[[2], [1], [0]]", "[{'a': 1}, {'b', 'a'}]", "Thing(a=[{}])", "[Thing(a={1})]"],
    *[f"list(range({LARGE}))", f"set(range({LARGE}))", f"dict.fromkeys(range({LARGE}), 0)"],
    *["at('thing', {j})", "[at('list', {j})]", "[at('dict', {j})]", "[at('set', {j})]"],
]
STARTS = [
    "[[1, 2], {'a': [3], 'b': {4}}]",
    "{'a': [2, 1], 1: {'b': 2, 'a': 1}, 'b': {2, 1, 7}}",
    f"[[i] if i % 9 else {{'a': i, 1: {{0, 1}}}} for i in range({LARGE})]",
    f"{{f'k{{i}}': i if i % 7 else [i, {{1: i, 'a': {{1, 2}}}}] for i in range({LARGE})}}",
    f"[set(range({LARGE})), list(range({LARGE})), dict.fromkeys(range(9))]",
]
STEPS = {
    "thing": """
        c.n += 1 ; c.a = {v} ; c.b = {v} ; c.a, c.b = own([c.b, c.a])
    """,
    "list": """
        c.append({v}) ; c.extend([{v}, {v}]) ; c.insert({i}, {v}) ; c += [{v}] ; c[{i}] = {v} ;
        c[{i}:{j}] = [{v}] ; c[::2] = [{v} for _ in c[::2]] ; c[{j}:{i}] = [] ; del c[{i}] ;
        del c[{i}:{j}] ; del c[::-3] ; c.pop() ; c.pop({i}) ; c.remove({k}) ; c.clear() ;
        c.reverse() ; c.sort(key=lambda x: x if type(x) is int else -1, reverse={i} > 0) ; c *= 0 ;
        c *= 2 if all(type(x) is int for x in c) else 1 ; c[0], c[1] = own([c[1], c[0]]) ;
        all(type(x) is int for x in c) and heapq.heappush(c, {i}) ;
        all(type(x) is int for x in c) and heapq.heappop(c)
    """,
    "dict": """
        c[{k}] = {v} ; del c[{k}] ; c.pop({k}, None) ; c.popitem() ; c.setdefault({k}, {v}) ;
        c.update([({k}, {v})], z={v}) ; c |= dict([({k}, {v})]) ; c.clear() ;
        del c[list(c)[{i}]] ; k = list(c)[{i}]\\nc[k] = own(c.pop(k))
    """,
    "set": """
        c.add({k}) ; c.add(at('thing', {j})) ; c.discard({k}) ; c.remove({k}) ; c.pop() ;
        c.clear() ; c.update([{k}, 9, 8]) ; c |= set([{j}, 40, 33]) ; c -= set([{k}, 2]) ;
        c &= set([{k}, 2, 4]) ; c ^= set([{j}, 1, 2]) ; c.difference_update([{k}]) ;
        c.intersection_update(range(1, 9)) ; c.symmetric_difference_update([7, {k}])
    """,
}
TEMPLATES = [
    (kind, step.strip().replace("\\n", "\n"))
    for kind, steps in STEPS.items()
    for step in steps.split(";")
]


def write_step(random):
    kind, template = random.choice(TEMPLATES)
    i, j = random.randint(-2, 2), random.randint(0, 9)
    value = random.choice(VALUES).replace("{j}", str(j))
    step = template.format(v=f"own({value})", k=random.choice(KEYS), i=i, j=j)
    lines = [f"c = at({kind!r}, {random.randint(0, 40)})", *step.split("\n")]
    return "with suppress(LookupError, ValueError):\n    " + "\n    ".join(lines)


def write_steps(random, depth=0):
    steps = []
    for _ in range(random.randint(1, 6)):
        nested = depth < 2 and random.random() < 0.2
        steps.append(
            f"attempt({write_steps(random, depth + 1)!r})" if nested else write_step(random)
        )
    if random.random() < 0.4:
        failure = random.choice(["1 / 0", "1 / 0", f"at('thing', {random.randint(0, 3)}).n = -5"])
        steps.insert(random.randint(1, len(steps)), failure)
    return "\n".join(steps)


def write_cells(random, count):
    """Each cell's steps, and whether an agent has an action take them."""
    for _ in range(count):
        if random.random() < 0.25:
            kind = random.choice(["list", "dict", "set"])
            steps = f"c = at({kind!r}, {random.randint(0, 40)})\nif len(c): held().append(c)"
            yield steps, False
        else:
            yield write_steps(random), random.random() < 0.5


def play(backend, random, count, rules=2, moves=False):
    """Compare the world with the model after each cell, and yield the cell's result.

    In the model every assignment copies, as it does in format 1. Later rules move a value that has
    left its place, so the cells then spell the copy out. With `moves` they do not, and the world
    is compared only with itself before a cell that fails.
    """
    a, b = (eval(random.choice(STARTS)) for _ in "ab")
    model, world = Model(a, b), Playground(a=a, b=b)
    with Runtime(backend) as rt:
        if rules == 1:
            client_of(rt).engine.backend._kernel.store.format = 1
        for name, value in {"world": world, "held": [], "run": run, "picture": picture}.items():
            rt.inject(name, value)
        agent = rt.session("agent", me=Player(name="agent"))
        yield world, None
        for steps, by_agent in write_cells(random, count):
            sent = steps if rules == 1 or moves else COPYING + steps
            agent.execute("before = picture(world, held)")
            if by_agent:
                result = agent.execute(f"world.perform({sent!r}, lambda: held)")
            else:
                result = rt.execute(f"run({sent!r}, world, lambda: held)")
            if moves:
                assert result.ok or agent.execute("assert before == picture(world, held)").ok, steps
                yield world, result
                continue
            assert result.ok == model.attempt(steps, laws=True), f"{steps}\n{result.error}"
            seen = agent.execute("seen = picture(world, held)")
            assert seen.ok, seen.error
            assert agent.retrieve("seen") == model.picture(), steps
            yield world, result


def encoded_state(world):
    store = record_of(world).store
    return json.loads(to_json({n: store.fields_of(record) for n, record in store.records.items()}))


seeds = st.randoms(use_true_random=True)
quick = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("options", [{"rules": 1}, {}, {"moves": True}], ids=str)
@settings(quick, max_examples=25, phases=[Phase.generate])
@given(seeds)
def test_the_world_matches_the_model_and_its_recorded_changes(options, random):
    for world, result in play("inline", random, 12, **options):
        if result is None:
            state = encoded_state(world)
            continue
        for change in (change for change in result._effects.changes if change.entity > 0):
            fields = state.setdefault(str(change.entity), {})
            fields[change.field] = change.applied_to(fields.get(change.field))
        assert json.dumps(state) == json.dumps(encoded_state(world)), result.code


@settings(quick, max_examples=2)
@given(seeds)
def test_a_world_in_another_process_matches_the_model(random):
    outcomes = {result.ok for _, result in play("process", random, 25) if result}
    assert outcomes == {True, False}
