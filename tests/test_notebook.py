"""Notebooks run in a real Jupyter kernel, which talks over Unix sockets."""

from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "demos" / "notebook.ipynb"


def outputs_of(cells, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in cells])
    # With no folders to search, the kernel is this interpreter's own.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(transport="ipc", ip="kernel", kernel_spec_manager=specs)
    NotebookClient(notebook, km=manager, timeout=300).execute(cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.outputs]


def test_a_simulation_and_its_run_display_themselves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = (
        "from townsim import Run, Simulation\n"
        "from townsim.worlds.town import Town\n"
        "sim = Simulation(Town, agents=3, backend='inline')\n"
    )
    cells = [f"{start}sim", "sim.run(2)\nsim", "sim.close()\nsim", "Run(sim.path)"]
    new, *played = outputs_of(cells, tmp_path, monkeypatch)
    assert new.data["text/plain"].startswith("<Simulation at tick 0, in ")
    assert "Nothing has run yet" in new.data["text/html"]
    assert len(played) == 3
    for output in played:
        assert "<b>Town</b> · tick 2 · 3 agents" in output.data["text/html"]
        assert "<iframe" in output.data["text/html"]


def test_the_notebook_runs_twice_in_one_kernel(tmp_path, monkeypatch):
    once = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    outputs = outputs_of(once * 2, tmp_path, monkeypatch)
    assert [output.text for output in outputs if output.output_type == "stream"] == []
    shown = [output.data["text/plain"] for output in outputs]
    assert shown[:4] == ["Lab(scores=[])", "(True, True)", "[0, 1, 2]", "Lab(scores=[1.0])"]
    assert shown[4].startswith("Index(['sepal length (cm)', ")
    assert shown[5:] == shown[:5]
