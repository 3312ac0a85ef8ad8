import json
import subprocess
import sys

import analysis_cells
import pytest

from townsim import Guard, Runtime


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with Runtime("process", workspace=folder, guard=Guard.for_analysis()) as rt:
        yield rt


def test_everyday_cells_print_what_they_print_in_plain_python(desk, tmp_path):
    script = [sys.executable, analysis_cells.__file__]
    env = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MPLCONFIGDIR": str(tmp_path)}
    plain = json.loads(subprocess.run(script, env=env, stdout=subprocess.PIPE, check=True).stdout)
    session, differing = desk.session("analyst"), {}
    for title, cell in analysis_cells.CELLS.items():
        result = session.execute(cell)
        lines = result.output.splitlines(keepends=True)
        printed = "".join(x for x in lines if not x.startswith(("[Figure ", "Note: plots go")))
        if not result.ok or printed != plain[title]:
            differing[title] = result.error or (printed, plain[title])
    assert len(plain) >= 60 and len(differing) <= 0.05 * len(plain), differing
    assert list(differing) == ["a formula in text"], differing


def test_other_files_and_processes_stay_closed(desk, tmp_path):
    (tmp_path / "other.csv").write_text("a\n1\n")
    read = f"import pyarrow.csv; pyarrow.csv.read_csv({str(tmp_path / 'other.csv')!r})"
    assert desk.execute(f"open({str(tmp_path / 'other.csv')!r})").error.kind == "Refused"
    assert desk.execute("import os; os.system('true')").error.kind == "Refused"
    for module in ("subprocess", "socket", "ctypes", "townsim", "ray"):
        assert desk.execute(f"import {module}").error.kind == "RuleBroken"
    if "landlock" in desk.layers:
        assert desk.execute(read).error.kind == "PermissionError"


def test_the_users_own_modules_stay_closed():
    with Runtime("inline", guard=Guard.for_analysis()) as rt:
        error = rt.execute("import sample_worlds").error
        assert error.kind == "RuleBroken" and "put that code in a cell" in error


def test_a_session_cannot_unpickle_by_name_what_another_defined(desk):
    dumping = "import pickle\nclass Mine: pass\n_ = open('m.pkl', 'wb').write(pickle.dumps(Mine()))"
    assert desk.session("one").execute(dumping).ok
    loading = "import pickle; pickle.load(open('m.pkl', 'rb'))"
    assert desk.session("one").execute(loading).ok
    assert desk.session("two").execute(loading).error.kind == "AttributeError"


def test_missing_confinement_is_said_at_once(caplog):
    with Runtime("process", guard=Guard.for_analysis()) as rt:
        assert ("confinement" in caplog.text) == (len(rt.layers) < 4)
    caplog.clear()
    with Runtime("inline", guard=Guard.for_analysis()):
        assert 'backend="inline" has none' in caplog.text


def test_a_run_file_keeps_the_guard_and_the_cells_classes():
    with Runtime("process", path="run.db", workspace="desk", guard=Guard.for_analysis()) as rt:
        assert rt.execute("import pickle\nclass Row: n = 7\nrow = Row()").ok
        rt._client.checkpoint()
    with Runtime("process", path="run.db", workspace="desk") as rt:
        assert rt.execute("import os; pickle.loads(pickle.dumps(row)).n").output == "7\n"


def test_the_default_guard_says_what_is_missing():
    with Runtime("process", packages=["pandas"]) as rt:
        for cell in ("import os", "import scipy", "object().__dict__"):
            assert "Guard.for_analysis()" in rt.execute(cell).error
        assert "for_analysis" not in rt.execute("import subprocess").error
        for save in ("to_parquet", "to_csv", "to_feather"):
            error = rt.execute(f"import pandas; pandas.DataFrame({{'a': [1]}}).{save}('o')").error
            if "landlock" in rt.layers or save == "to_csv":
                assert 'workspace="folder"' in error and "network" not in error
