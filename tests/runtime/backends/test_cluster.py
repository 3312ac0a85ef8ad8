"""A named runtime on a real Ray cluster of two nodes, on loopback. The tests run in order.

Each program has a folder of names of its own, as if it were on another machine.
"""

import contextlib
import ipaddress
import os
import tempfile

import psutil
import pytest
from other_process import Program, eventually

from townsim import Run, Runtime, UsageError
from townsim.runtime.backends.ray_start import connect

HOST = """
import atexit, contextlib
from townsim.runtime.backends.ray_start import local_cluster

stack = contextlib.ExitStack()
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
cluster, add_node = stack.enter_context(local_cluster(**quick))
atexit.register(stack.close)
head, second = add_node(cpus=0), add_node(cpus=2)
[cluster.address, os.environ["RAY_AUTH_TOKEN"], head.node_id, second.node_id]
"""

ORCHARD = """
from townsim import Character, World, action

class Picker(Character):
    apples: int = 0

    @action
    def pick(self, apples: int) -> None:
        self.apples += apples
        self.world.log.append(self.name)

    def routine(self) -> str:
        return "me.pick(random.randint(1, 9))"

class Orchard(World):
    pickers: list[Picker] = []
    log: list[str] = []

    def setup(self, agents: int) -> None:
        self.pickers = [Picker(name=f"p{i}") for i in range(agents)]
"""

OWNER = """
import ray
from townsim import Simulation
sys.path.append(os.path.abspath("mine"))
from orchard import Orchard, Picker

rt = Runtime(name="orchard", address=ADDRESS, path="orchard.db")
rt.inject("orchard", Orchard(pickers=[Picker(name=f"p{i}") for i in range(4)]))
sim = Simulation(Orchard, agents=3, seed=5, address=ADDRESS, out="sim.db")
with Simulation(Orchard, agents=3, seed=5, backend="inline", out="unbroken.db") as unbroken:
    unbroken_hash = unbroken.run(6).state_hash
os.remove("mine/orchard.py")  # so no node can read it

def node_of(runtime):
    ask = runtime._client.engine.backend._actor.__ray_call__
    return ray.get(ask.remote(lambda _: ray.get_runtime_context().get_node_id()))

def task(function):
    return ray.remote(max_retries=0)(function).remote
"""


class Cluster:
    def __init__(self, host, folder, stack):
        self.host, self.folder, self._stack = host, folder, stack
        self.address, self.token, self.head, self.second = host(HOST)

    def program(self):
        names = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token, "TOWNSIM_NAMES": names}
        program = self._stack.enter_context(Program(self.folder, **variables))
        program(f"ADDRESS = {self.address!r}")
        return program

    def client(self):
        program = self.program()
        program("rt = Runtime.attach('orchard', address=ADDRESS)")
        return program


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        names = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        host = stack.enter_context(Program(folder, TOWNSIM_NAMES=names))
        yield Cluster(host, folder, stack)


@pytest.fixture(scope="module")
def owner(cluster):
    (cluster.folder / "mine").mkdir()
    (cluster.folder / "mine" / "orchard.py").write_text(ORCHARD)
    program = cluster.program()
    program(OWNER)
    return program


@pytest.fixture(scope="module")
def client(cluster, owner):
    return cluster.client()


def picks(cluster):
    """The number and author of each cell that picked, from the run file."""
    cells = Run.open(cluster.folder / "orchard.db").cells()
    return [(c["number"], c["author"]) for c in cells if "pick(" in c["code"] and not c["error"]]


def test_tasks_and_programs_share_one_order_in_a_world_from_the_user_s_file(cluster, owner, client):
    pick = """
        def pick(i, rt=None):
            import ray
            with Runtime.attach("orchard") if rt is None else contextlib.nullcontext(rt) as rt:
                session = rt.session(f"p{i}", me=rt.ref("orchard").pickers[i])
                cells = [session.execute("me.pick(1)") for _ in range(20)]
                kind = type(rt.retrieve("orchard")).__name__
            node = ray.get_runtime_context().get_node_id()
            return [[[c.number, c.author] for c in cells], kind, node]
    """
    for program in (owner, client):
        program("import contextlib")
        program(pick)
    owner("tasks = [task(pick)(i) for i in (0, 1)]")
    assert eventually(lambda: owner("len(rt.ref('orchard').log)"))
    client.begin("pick(2, rt)")
    results = [*owner("mine = pick(3, rt); [*ray.get(tasks), mine]"), client.result()]

    assert [node for _, _, node in results] == [cluster.second] * 2 + [cluster.head] * 2
    assert owner("node_of(rt)") == cluster.second
    assert {kind for _, kind, _ in results} == {"Orchard"}
    cells = sorted(tuple(cell) for found, _, _ in results for cell in found)
    assert picks(cluster) == cells
    assert client("rt.retrieve('orchard').log") == [author for _, author in cells]


def test_a_task_uses_its_driver_s_classes_and_bridges(owner):
    assert owner("""
        from dataclasses import dataclass

        class Crate(Entity):
            labels: list[str] = ["new"]

        @dataclass
        class Score:
            value: float

        def work():
            with Runtime.attach("orchard") as rt:
                rt.ref("crates").append(Crate(labels=rt.retrieve("crates", list[Crate])[0].labels))
                rt.inject("score", Score(0.5))
                return rt.execute("pid(), type(crates[0]) is type(crates[1])").output

        rt.inject("crates", [Crate(labels=["old"])])
        rt.bridge("pid", lambda: os.getpid())
        [ray.get(task(work)()), rt.retrieve("score", Score) == Score(0.5)]
    """) == [f"({owner.process.pid}, True)\n", True]


def test_the_cluster_keeps_to_loopback_and_its_token_out_of_the_run_file(cluster, owner, client):
    roots = [psutil.Process(program.process.pid) for program in (cluster.host, owner, client)]
    ends, commands = set(), []
    for process in [*roots, *(child for root in roots for child in root.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found = process.net_connections()
            ends.update(end.ip for each in found for end in (each.laddr, each.raddr) if end)
            commands.append(" ".join(process.cmdline()))
    addresses = [ipaddress.ip_address(ip) for ip in ends]
    assert {(getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses} == {True}
    assert len([c for c in commands if c.split(" ")[0].endswith("raylet")]) == 2
    assert [c for c in commands if "dashboard.py" in c or "agent.py" in c] == []
    stored = b"".join(path.read_bytes() for path in cluster.folder.glob("orchard.db*"))
    assert b"me.pick(1)" in stored
    assert cluster.token.encode() not in stored


def test_an_unknown_or_taken_name_on_the_cluster_is_refused(client):
    assert client.error("Runtime.attach('orchid', address=ADDRESS)").endswith("These are: orchard.")
    assert "already open on this cluster" in client.error("Runtime(name='orchard')")


PLAY_DETACHED = """
import ray
from townsim import Budget, Character, Simulation, World, action

class Fisher(Character):
    tons: int = 0

    @action
    def harvest(self, tons: int) -> None:
        self.tons += tons

class Lake(World):
    fishers: list[Fisher] = []

    def setup(self, agents: int) -> None:
        self.fishers = [Fisher(name=f"f{i}") for i in range(agents)]

def hold_until(request):
    while os.path.exists(GATE) and "Tick 3" in request.messages[-1].content:
        open(f"{GATE}.reached", "w").close()
        time.sleep(0.05)
    return "```python\\nme.harvest(random.randint(1, 9))\\n```"

def lake(**options):
    return Simulation(Lake, agents=2, model=ScriptedModel(hold_until), **options)
"""


def statuses(program):
    found = program("""
        from townsim.runtime import detached
        [vars(status) for status in detached.statuses(ADDRESS)]
    """)
    return {status["name"]: status for status in found}


def kill_actor(program, name):
    """As a crash would, so that Ray restarts it."""
    program(f"import ray; ray.kill(ray.get_actor({name!r}, namespace='townsim'), no_restart=False)")


def test_a_detached_runtime_outlives_its_starter_and_its_actor(cluster, client):
    with cluster.program() as starter:
        starter("""
            class Tally(Entity):
                count: int = 0

            kept = Runtime(name="tally", address=ADDRESS, path="tally.db", detached=True)
            kept.inject("tally", Tally())
            kept.session("ada", admin=True).execute("step = lambda: 2; tally.count += step()")
        """)
        starter.kill()
    add = "Runtime.attach('tally').session('ada', admin=True).execute('tally.count += step()').ok"
    assert client(add)
    client("before = Runtime.attach('tally')")
    kill_actor(client, "tally")
    assert eventually(lambda: statuses(client)["tally"]["restarted"])
    assert "is lost" in client.error("before.execute('tally.count = 0')")
    assert client(add)
    assert client("Runtime.attach('tally').ref('tally').count") == 6
    assert "already open on this cluster" in client.error(
        "Runtime(name='tally', path='other.db', detached=True)"
    )
    assert "is not detached" in client.error("Runtime.stop('orchard')")
    client("Runtime.stop('tally')")
    assert "tally" not in statuses(client)
    with Runtime("process", path=cluster.folder / "tally.db") as reopened:
        assert reopened.ref("tally").count == 6


def test_a_detached_simulation_goes_on_after_a_crash_under_what_is_left_of_its_budget(
    cluster, client
):
    (gate := cluster.folder / "gate").touch()
    client(f"GATE = {str(gate)!r}\n{PLAY_DETACHED}")
    client("""
        with lake(name="lake", address=ADDRESS, out="lake.db", budget=Budget(calls=8)) as sim:
            sim.run(1)
            sim.run(9, detached=True)
    """)
    assert eventually((cluster.folder / "gate.reached").exists)
    assert statuses(client)["lake"]["state"] == "running, tick 2 of 10"
    kill_actor(client, "lake")
    assert eventually(lambda: statuses(client)["lake"]["restarted"])
    gate.unlink()
    assert eventually(lambda: "budget" in statuses(client)["lake"]["state"])
    run = Run.open(cluster.folder / "lake.db")
    assert (len(run.calls()), run.ticks()[-1]["tick"]) == (8, 4)
    unbroken = client("with lake(backend='inline') as sim: ended = sim.run(4)\nended.state_hash")
    assert run.ticks()[-1]["state_hash"] == unbroken
    client("Runtime.stop('lake')")


def test_the_command_starts_lists_attaches_to_and_stops_a_run(cluster, client):
    def townsim(*words, status=0):
        said = client(f"""
            import contextlib, io
            from townsim.cli import main
            sys.argv[1:], out = {list(words)!r}, io.StringIO()
            os.environ["RAY_ADDRESS"] = ADDRESS
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
                status = main._dispatch()
            [status, out.getvalue()]
        """)
        assert said[0] == status, said[1]
        return said[1]

    townsim("run", "commons", "--ticks", "0", "--backend", "inline", "--out", "fish.db")
    assert "cluster stop fish" in townsim("cluster", "start", "fish", "fish.db", "--ticks", "2")
    assert eventually(lambda: "fish: finished, tick 2 of 2. In " in townsim("cluster", "list"))
    assert "orchard: open. Owned on" in townsim("cluster", "list")
    assert townsim("cluster", "attach", "fish", "--do", "lake.tick") == "2\n"
    assert "NameError" in townsim("cluster", "attach", "fish", "--do", "pond", status=1)
    townsim("cluster", "stop", "fish")
    assert "These are: orchard." in townsim("cluster", "stop", "fish", status=2)
    (cluster.folder / "junk.db").write_text("no run")
    assert "junk.db" in client.error("Runtime(name='junk', path='junk.db', detached=True)")
    assert list(statuses(client)) == ["orchard"]


def test_a_runtime_outlives_its_node_and_a_task_that_dies_with_it(cluster, owner, client):
    owner("""
        def hang():
            with Runtime.attach("orchard") as rt:
                rt.bridge("hang", lambda: time.sleep(600))
                rt.session("p0").execute("me.pick(1); hang(); me.pick(100)")

        def start_here():
            with Runtime(name="moved", path=path, detached=True) as moved:
                moved.inject("seen", ["before"])

        path = os.path.abspath("moved.db")
        ray.get(task(start_here)())
        rt.session("p3").execute("basket = [1, 2]")
        doomed = task(hang)()
        sim.run(3)
    """)
    assert eventually(lambda: owner("len(rt._client.engine.waiting)"))
    assert owner("[node_of(rt), node_of(sim.runtime)]") == [cluster.second] * 2
    owner("""
        def node_of_name(name):
            ask = ray.get_actor(name, namespace="townsim").__ray_call__
            return ray.get(ask.remote(lambda _: ray.get_runtime_context().get_node_id()))
    """)
    assert owner("node_of_name('moved')") == cluster.second
    client("""
        session, stop, cells = rt.session("p2"), threading.Event(), []
        def keep_picking():
            while not stop.wait(0.01):
                cells.append(session.execute("me.pick(1)"))
        (thread := threading.Thread(target=keep_picking)).start()
    """)
    assert eventually(lambda: client("len(cells)") > 3)
    cluster.host("cluster.remove_node(second, allow_graceful=False)")
    # The actor outlives its node's raylet for a moment, and goes on serving.
    owner("""
        def node_now():
            try:
                return node_of(rt)
            except (ray.exceptions.RayError, AttributeError):  # dead, or not yet replaced
                return None
    """)
    assert eventually(lambda: owner("node_now()") == cluster.head)
    before = client("len(cells)")
    assert eventually(lambda: client("len(cells)") > before + 3)
    errors = client("stop.set(); thread.join(); [c.error and c.error.kind for c in cells]")

    assert [error for error in errors if error] in ([], ["KernelDied"])
    assert eventually(lambda: not owner("len(rt._client.engine.waiting)"))
    apples = [21, 20, 20 + errors.count(None), 20]
    assert owner("[p.apples for p in rt.retrieve('orchard', Orchard).pickers]") == apples
    assert [author for _, author in picks(cluster)].count("p2") == apples[2]
    assert client("rt.session('p3').retrieve('basket')") == [1, 2]
    assert owner("sim.run(3).state_hash == unbroken_hash")


def test_a_detached_runtime_moves_to_another_node_and_waits_for_a_missing_file(cluster, owner):
    assert owner("Runtime.attach('moved').retrieve('seen')") == ["before"]
    assert owner("node_of_name('moved')") == cluster.head
    (away := cluster.folder / "away").mkdir()
    for file in cluster.folder.glob("moved.db*"):
        file.rename(away / file.name)
    kill_actor(owner, "moved")
    assert eventually(lambda: "which has no" in statuses(owner)["moved"]["state"])
    assert not (cluster.folder / "moved.db").exists()
    for file in sorted(away.iterdir(), reverse=True):
        file.rename(cluster.folder / file.name)
    assert eventually(lambda: statuses(owner)["moved"]["state"] == "open")
    assert owner("Runtime.attach('moved').retrieve('seen')") == ["before"]
    owner("Runtime.stop('moved')")


def test_clients_can_attach_again_after_the_actor_that_carries_their_calls_is_lost(owner, client):
    owner("ray.kill(ray.get_actor('orchard', namespace='townsim'))")
    assert "the connection to the runtime 'orchard' is lost" in client.error("rt.execute('1')")
    assert client("""
        import contextlib
        for _ in range(600):
            with contextlib.suppress(ValueError):
                rt = Runtime.attach("orchard")
                break
            time.sleep(0.1)
        rt.execute("1").ok
    """)


def test_a_client_that_leaves_ray_is_told_so_and_can_come_back(client):
    client("import ray; ray.shutdown()")
    assert "is lost" in client.error("rt.execute('1')")
    assert client("rt = Runtime.attach('orchard', address=ADDRESS); rt.execute('1').ok")


def test_a_dead_owner_is_reported_and_another_can_carry_on_from_its_file(owner, client):
    apples = client("rt.ref('orchard').pickers[2].apples")
    owner.kill()
    assert "Its owner may have died" in client.error("rt.execute('1')")
    client("heir = Runtime(name='orchard', path='orchard.db'); rt = Runtime.attach('orchard')")
    assert client("rt.ref('orchard').pickers[2].apples") == apples
    client("heir.close()")
    assert "was closed by its owner" in client.error("rt.execute('1')")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "x"}, "needs a path"),
        ({"path": "x.db"}, "needs a name"),
        ({"name": "x", "path": "x.db", "backend": "process"}, "needs the ray backend"),
        ({"name": "x", "path": "x.db"}, "Give that cluster's address"),
    ],
)
def test_what_a_detached_runtime_lacks_is_named_and_nothing_is_made(options, cause):
    with pytest.raises(UsageError, match=cause):
        Runtime(detached=True, **options)
    assert not os.listdir()


def test_on_a_private_ray_programs_and_tasks_attach_with_no_address_or_token(tmp_path):
    name = f"test-{os.getpid()}"

    def work():
        with Runtime.attach(name) as rt:
            rt.execute("seen.append('task')")

    with Runtime(name=name) as rt, Program(tmp_path) as program:
        rt.inject("seen", [])
        program(f"Runtime.attach({name!r}).execute('seen.append(\"program\")')")
        assert not program("'ray' in sys.modules")
        ray = connect()
        ray.get(ray.remote(max_retries=0)(work).remote())
        assert rt.retrieve("seen") == ["program", "task"]
