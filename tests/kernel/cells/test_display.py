import io

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
import PIL.Image
import pytest

from townsim import Guard, Limits, Runtime

IMPORTS = "import matplotlib.pyplot as plt, numpy as np, pandas as pd, PIL.Image\n"
SET = IMPORTS + (
    "plt.rcParams['lines.linewidth'] = 7; plt.rcParams['font.serif'].insert(0, 'Mine')\n"
    "pd.options.display.float_format = lambda x: f'{x:.0f}'\n"
    "np.set_printoptions(precision=1)\n"
    "fig = plt.figure(5, (1, 1)); plt.plot([1, 2]); _ = plt.title('Salaries')\n"
)
LOOK = IMPORTS + (
    "print(plt.rcParams['lines.linewidth'], 'Mine' in plt.rcParams['font.serif'],"
    " pd.Series([2.15]).to_string(index=False), np.array([0.125]), plt.get_fignums())"
)
AS_SET, UNTOUCHED = "7.0 True 2 [0.1] [5]\n", "1.5 False 2.15 [0.125] []\n"


@pytest.fixture(scope="module", params=["inline", "process"])
def desk(request):
    with Runtime(request.param, guard=Guard.for_analysis()) as rt:
        yield rt


@pytest.fixture
def ada(desk):
    session = desk.session("ada")
    yield session
    session.close()


def size_of(image):
    return PIL.Image.open(io.BytesIO(image.data)).size


def test_each_session_has_its_own_figures_and_options(desk, ada):
    assert ada.execute(SET).ok  # on `process`, this cell is the one that imports the libraries
    assert desk.session("bo").execute(LOOK).output == UNTOUCHED
    assert ada.execute(LOOK).output == AS_SET
    assert plt.get_fignums() == [] and matplotlib.rcParams["lines.linewidth"] == 1.5
    assert pd.options.display.float_format is None
    ada.reset()
    assert ada.execute(LOOK).output == UNTOUCHED


def test_options_can_be_changed_and_reset_later(desk, ada):
    ada.execute(SET)
    ada.execute("np.set_printoptions(formatter={'int': hex}); pd.options.display.width = 9")
    ada.execute("np.set_printoptions(formatter={'bool': str}); plt.close()")
    assert ada.execute("print(np.array([1]), pd.options.display.width)").output == "[1] 9\n"
    ada.execute("np.set_printoptions(precision=8); pd.reset_option('display.float_format')")
    assert ada.execute(LOOK).output == "7.0 True 2.15 [0.125] []\n"
    assert desk.session("cy").execute(f"{IMPORTS}plt.rcdefaults()\n{LOOK}").output == UNTOUCHED


def test_a_cell_that_calls_out_takes_its_options_with_it(desk, ada):
    desk.bridge("look", lambda: desk.session("bo").execute(LOOK).output)
    result = ada.execute(f"{SET}print(look(), end='')\n{LOOK}")
    assert result.output.startswith(UNTOUCHED + AS_SET) and len(result.figures) == 1


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ("plt.title('A'); plt.show(); plt.title('B'); plt.show()", ["A", "B"]),
        (
            "import matplotlib; matplotlib.use('Agg'); plt.title('A'); plt.show(); plt.close()",
            ["A"],
        ),
        (
            "fig, ax = plt.subplots(); ax.set(title='A', xlabel='x', ylabel='y'); fig",
            ["A, y against x"],
        ),
        ("plt.title('A'); display(plt.gcf(), 1); plt.gcf().show(); plt.show()", ["A"]),
        ("pd.Series([1, 2]).plot(title='A')", ["A"]),
        ("ax = plt.Figure().subplots(); ax.set_title('A'); ax", ["A"]),
        ("plt.title('A'); finish(1)", ["A"]),
        ("plt.title('A'); plt.show(); plt.title('B'); 1 / 0", ["A"]),
        ("plt.title('A'); plt.close()", []),
        (
            "PIL.Image.new('L', (3, 2)).show(); PIL.Image.new('I;16', (2, 2))",
            ["3x2 image", "2x2 image"],
        ),
        ("from IPython.display import display; display(PIL.Image.new('P', (3, 2)))", ["3x2 image"]),
    ],
)
def test_what_a_cell_shows_is_captured_once(ada, cell, shown):
    result = ada.execute(f"{IMPORTS}plt.rcParams['figure.figsize'] = 1, 1\n{cell}")
    assert result.ok or result.error.kind == "ZeroDivisionError", result.error
    assert [figure.description for figure in result.figures] == shown
    assert all(f"[Figure {n}: {words}]" in result.output for n, words in enumerate(shown, 1))
    assert ada.execute("1").figures == []


def test_showing_a_shared_figure_is_no_change_to_it(desk, ada):
    figure = plt.Figure((1, 1))
    figure.subplots().set_title("Shared")
    desk.inject("chart", figure)
    result = ada.execute("chart")
    assert (result.error, result.changes, len(result.figures)) == (None, [], 1)


def test_figures_are_limited_in_number_and_size(ada):
    many = ada.execute(IMPORTS + "for n in range(1, 14): display(PIL.Image.new('L', (n, 1)))")
    assert len(many.figures) == 12 and "left out: a cell can show 12" in many.output
    [wide] = ada.execute("plt.figure(figsize=(100, 5)).add_subplot()").figures
    assert 1_000 < size_of(wide)[0] <= 1_568
    [noise] = ada.execute(
        "PIL.Image.frombytes('RGB', (1200, 1200), random.randbytes(4320000))"
    ).figures
    assert size_of(noise) == (900, 900)


def test_a_figure_that_cannot_be_drawn_is_named(ada):
    result = ada.execute(IMPORTS + r"plt.title(r'$\nope$')")
    assert result.ok and "could not be drawn" in result.output
    assert ada.execute("plt.show()").error.kind == "ValueError"
    assert ada.execute("plt.show()").ok
    plotly = ada.execute("import plotly.graph_objects as go; go.Figure().show()")
    assert "plotly figure cannot be shown" in plotly.output


def test_a_stopped_cell_leaves_no_options_or_figures():
    with Runtime("inline", guard=Guard.for_analysis(), limits=Limits(time=1)) as rt:
        assert rt.execute(SET + "import time; time.sleep(5)").error.kind == "Timeout"
        assert rt.execute(LOOK).output == UNTOUCHED


def test_figures_and_options_come_back_from_a_checkpoint():
    with Runtime("process", path="run.db", guard=Guard.for_analysis()) as rt:
        assert rt.session("ada").execute(SET).ok
        rt._client.checkpoint()
    with Runtime("process", path="run.db") as rt:
        assert rt.session("bo").execute(LOOK).output == UNTOUCHED
        assert rt.session("ada").execute(LOOK).output == AS_SET
        result = rt.session("ada").execute("print(plt.gcf() is fig); plt.show(); plt.close('all')")
        assert (result.error, result.output) == (None, "True\n[Figure 1: Salaries]\n")
