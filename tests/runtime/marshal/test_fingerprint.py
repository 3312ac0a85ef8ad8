"""A script's class has one fingerprint in every process, on each version of Python."""

import subprocess
import sys

SCRIPT = """
import dataclasses, typing
import cloudpickle, pydantic, townsim
from townsim.runtime.marshal.fingerprint import fingerprint, fingerprints_by_name

def made(head, field):
    exec(f"{head} {field}: int", globals())
    return C

for head in [
    "class C:",
    "class C(typing.TypedDict):",
    "class C(typing.NamedTuple):",
    "class C(pydantic.BaseModel):",
    "class C(townsim.Entity):",
    "@dataclasses.dataclass\\nclass C:",
]:
    first, edited = made(head, "n"), made(head, "m")
    before, data = fingerprint(first), cloudpickle.dumps(first)
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # as in another process
    copy = cloudpickle.loads(data)
    assert copy is not first
    assert before == fingerprint(first) == fingerprint(copy) != fingerprint(edited), head
    assert fingerprints_by_name([first])[0] != fingerprints_by_name([edited])[0], head
"""


def test_a_copy_has_the_same_fingerprint_and_a_renamed_field_gives_another():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
