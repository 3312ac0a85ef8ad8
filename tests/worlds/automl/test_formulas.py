"""A feature's formula says only what one row's own cells can."""

import numpy as np
import pandas as pd
import pytest

from townsim.worlds.automl.portable.formulas import compute

ROWS = pd.DataFrame(
    {
        "a": [4.0, 9.0, np.nan],
        "code": pd.Series(["x-12", "y-7", np.nan], dtype=object),
        "day": pd.to_datetime(["2024-01-06", "2024-01-09", None]),
    }
)


@pytest.mark.parametrize(
    ("formula", "first_two"),
    [
        ("np.sqrt(df.a) * -df['a'] % 5", [2, 3]),
        ("np.where((df.a > 5) & ~df.a.isna(), df.a, 0)", [0, 9]),
        ("df.code.str.split('-').str[1].astype(int)", [12, 7]),
        ("df.code.str[:1].str.upper()", ["X", "Y"]),
        ("df.code.str.contains('x') | df.code.isin(['z'])", [True, False]),
        ("df.code.str.len() + df.a.fillna(0).clip(upper=5)", [8, 8]),
        ("df.day.dt.dayofweek >= 5", [True, False]),
        ("df.day - df.day", [0, 0]),
        ("(df['day'] - pd.Timestamp('2024-01-05')).dt.total_seconds()", [86_400, 345_600]),
        ("(pd.to_datetime(df.day) - pd.Timestamp('2024-01-05')) / pd.Timedelta(hours=1)", [24, 96]),
        ("df.day.dt.isocalendar().week + df.day.dt.is_month_end", [1, 2]),
        ("df.day.dt.day_name()", ["Saturday", "Tuesday"]),
        ("np.clip(np.power(df.a.replace(0, np.nan), 2), 20, 50)", [20, 50]),
    ],
)
def test_a_row_has_the_same_value_alone_as_among_others(formula, first_two):
    together = compute(formula, ROWS)
    assert list(together[:2]) == first_two
    for at in range(3):
        [alone] = compute(formula, ROWS[at : at + 1])
        assert alone == together[at] or (pd.isna(alone) and pd.isna(together[at]))


@pytest.mark.parametrize(
    "formula",
    [
        "y",
        "df['target']",
        "df.index",
        "df.a.shift(1)",
        "df.a - df.a.mean()",
        "df.a.fillna({2: 1})",
        "df.a.clip([1, 2, 3])",
        "df.a.fillna(0, limit=1)",
        "df.a.map(len)",
        "df.a.replace(4)",
        "df.day - pd.Timestamp('now')",
        "pd.to_datetime(df.code)",
        "np.sqrt(df.a, df.a)",
        "np.load('file')",
        "df.code * 1000",
        "9 ** 9 ** 9",
        "df.a +",
        "df.a" + " + 1" * 100,
    ],
)
def test_a_formula_that_says_more_is_refused(formula):
    with pytest.raises(ValueError):
        compute(formula, ROWS)
