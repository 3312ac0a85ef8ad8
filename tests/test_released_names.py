"""Every name that released data can hold still finds its class or function.

fixtures/released_names.txt lists the names. If one fails here, it was moved or renamed: say where
it went in townsim/released_names.py.
"""

import pickle
import subprocess
import sys
from pathlib import Path

from townsim import Runtime, Scene, Usage
from townsim.released_names import current_name, released_name
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.encoding import Encoder

NAMES = (Path(__file__).parent / "fixtures" / "released_names.txt").read_text().split()


def test_each_name_unpickles_and_keeps_its_spelling_in_hashes():
    broken = {}
    for stored in NAMES:
        module, name = stored.split(":")
        try:
            thing = pickle.loads(f"c{module}\n{name}\n.".encode())
        except (ImportError, AttributeError) as error:
            broken[stored] = str(error)
            continue
        today = thing.__module__, thing.__qualname__
        if (current_name(module, name), released_name(*today)) != (today, (module, name)):
            broken[stored] = f"is now {':'.join(today)}"
    assert broken == {}


def test_field_values_are_encoded_under_their_released_names():
    encode = Encoder(Catalog(grows=False), id).encode
    assert encode(Usage())["$record"][0] == "townsim.agents.model:Usage"
    assert encode(Scene) == {"$named": "townsim.state.scene:Scene"}


def test_a_plain_pickle_loads_in_a_new_process_without_the_upper_layers():
    program = (
        "import pickle, sys; print(pickle.loads(b'ctownsim.state.scene\\nScene\\n.').__name__);"
        "print('townsim.agents' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"Scene", b"False"]


def test_a_cell_cannot_import_a_released_module():
    with Runtime("inline") as runtime:
        result = runtime.session("ada").execute("from townsim.state.storage import record_of")
    assert "townsim" in str(result.error) and result.error.kind == "RuleBroken"
