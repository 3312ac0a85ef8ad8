import pandas as pd
from backends import without_ray  # noqa: F401

from townsim import Limits, Runtime


def stale(session):
    session.execute("found = {v.name: v.stale for v in variables() if v.stale}")
    return session.retrieve("found")


def test_variables_are_listed_with_size_and_age_and_can_be_dropped(rt):
    rt.execute("text = 'x' * 50_000")
    rt.execute("import math; numbers = list(range(10))")
    listed = rt.execute("variables()").output
    assert listed == "text: str, 50 kB, 2 cells old\nnumbers: list, 88 B, 1 cell old\n"
    assert "no variable 'nothing'" in rt.execute("drop('text', 'nothing')").error
    assert rt.execute("drop(*variables()); variables()").output == "You have no variables.\n"


def test_a_variable_is_stale_once_what_it_was_computed_from_has_changed(shared, village, ada, bo):
    shared.inject("sales", pd.DataFrame({"n": [1, 2]}))
    ada.execute(
        "rate = 2; total = sales.n.sum(); half = total / 2; tax = rate * 3; mine = me.coins"
    )
    bo.execute("sales.n.sum()")
    bo.execute("sales['n'] = 0; 1 / 0")
    assert stale(ada) == {}
    bo.execute("sales.loc[0, 'n'] = 5")
    assert stale(ada) == {"total": "sales", "half": "sales"}
    ada.execute("total = sales.n.sum(); rate = 3")
    bo.execute("me.give(village.farmers[0], 1)")
    assert stale(ada) == {"half": "total", "tax": "rate", "mine": "ada.coins"}


def test_oversized_output_is_kept_in_a_variable(backend):
    with Runtime(backend, limits=Limits(output=100)) as rt:
        shown = rt.execute("for i in range(1000): print(i)").output
        assert "slice last_output" in shown
        assert len(shown) < 200
        assert rt.execute("last_output.split()[500]").output == "'500'\n"
        rt.execute("for i in range(200_000): print(i)")
        assert len(rt.retrieve("last_output")) < 1_000_100


def test_help_and_display_work_as_a_model_expects(shared):
    assert "square root" in shared.execute("help(math.sqrt)").output
    assert shared.execute("display('a')").output == "'a'\n"
