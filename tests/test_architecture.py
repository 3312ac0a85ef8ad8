"""The rules between layers that import-linter cannot see, because they are not about imports."""

import re
from pathlib import Path

import townsim

PACKAGE = Path(townsim.__file__).parent
SQL = r"\b(SELECT|INSERT|UPDATE|DELETE|CREATE|PRAGMA) "
MAY_HOLD_SQL = (
    "storage/",
    "runs/",
    "orchestrator/simulation/records.py",
    "orchestrator/experiments/folder.py",
    "orchestrator/pipelines/cache.py",
)
RUNTIME_INSIDES = r"\.(engine|marshaller|dispatcher|pinned|sessions\.leases|_lease|_use)\b"


def modules_with(pattern):
    # Some layers are links to folders beside the package, which rglob follows only from inside.
    layers = [folder for folder in PACKAGE.iterdir() if folder.is_dir()]
    paths = [*PACKAGE.glob("*.py"), *(path for layer in layers for path in layer.rglob("*.py"))]
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in paths
        if re.search(pattern, path.read_text(encoding="utf-8"))
    }


def test_sql_is_only_in_the_storage_and_query_modules():
    found = modules_with(SQL)
    assert {"storage/journal.py", "orchestrator/simulation/records.py"} <= found
    assert {name for name in found if not name.startswith(MAY_HOLD_SQL)} == set()


def test_the_layers_above_do_not_reach_through_the_kernel_client():
    found = modules_with(RUNTIME_INSIDES)
    assert "runtime/client.py" in found
    assert {name for name in found if name.startswith(("agents", "orchestrator", "cli"))} == set()


def test_no_sql_has_numbered_placeholders_which_python_3_12_1_warns_of():
    assert modules_with(r"[ (]\?\d") == set()
