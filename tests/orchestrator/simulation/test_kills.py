import os
import subprocess
import sys
from pathlib import Path

import faults
from barter import Fair, scripted

from townsim import Run, Simulation

FILLS_UP = """
import os, resource, signal, sys
from barter import Fair, reply_to
from townsim import ScriptedModel, Simulation, StorageError

out, room = sys.argv[1:]

def limit(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

def reply(request):
    if room == "reply" and len(model.requests) == 10:
        limit(os.path.getsize(f"{out}-wal"))
    return reply_to([message.content for message in request.messages])

model = ScriptedModel(reply)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
with Simulation(Fair, model=model, backend="inline", out=out) as sim:
    if room != "reply":
        limit(int(room))
    try:
        sim.run(10)
    except StorageError as error:
        print(len(model.requests), error)
"""


def test_killing_the_kernel_the_actor_and_the_driver_changes_nothing(tmp_path):
    assert set(faults.campaign(4, 0, tmp_path)) == set(faults.VICTIMS)


def test_a_full_disk_loses_no_reply():
    model = scripted()
    with Simulation(Fair, model=model, backend="inline") as sim:
        unbroken = sim.run(10)
    rescued = 0
    for room in (150_000, 200_000, 250_000, "reply"):
        out = f"{room}.db"
        said = subprocess.run(
            [sys.executable, "-c", FILLS_UP, out, str(room)],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join([str(Path(faults.__file__).parent), *sys.path]),
            },
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        assert "could not be written" in said
        rescued += sum(call["id"] is None for call in Run.open(out).calls())
        with Simulation.resume(out, model=scripted(), backend="inline") as sim:
            summary = sim.run()
        assert summary.state_hash == unbroken.state_hash
        assert int(said.split()[0]) + summary.usage.calls == len(model.requests)
        assert len(Run.open(out).calls()) == len(model.requests)
    assert rescued, "no run filled the disk just as a reply arrived"
