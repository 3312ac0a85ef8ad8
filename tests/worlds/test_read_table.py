from dataclasses import dataclass

import pytest

from townsim import UsageError
from townsim.worlds.tables import read_table


@dataclass
class Person:
    name: str
    net_worth: int
    trust: float = 0.5
    votes: bool | None = None


def read(tmp_path, text, *row, name="a.csv"):
    (tmp_path / name).write_text(text)
    return read_table(tmp_path / name, *row)


def test_columns_keep_their_headings_and_their_text(tmp_path):
    text = "Panel of 2024\n\nID;Beruf;Bio;\n007; Ärztin ;;\n012;Koch;a, b;\n"
    assert read(tmp_path, text) == [
        {"ID": "007", "Beruf": "Ärztin", "Bio": ""},
        {"ID": "012", "Beruf": "Koch", "Bio": "a, b"},
    ]
    assert read(tmp_path, "[Ada]\nAge = 3", name="a.toml") == [{"name": "Ada", "Age": 3}]


@pytest.mark.parametrize(
    "rows",
    [
        "Ada;1200;1.125;yes\nBo;7;0.25;",
        "Ada;1,200;1,125;TRUE\nBo;7;0,25;",
        "Ada;1 200;1.125;1\nBo;7.0;.25;",
    ],
)
def test_typed_rows_take_numbers_as_people_write_them(tmp_path, rows):
    people = read(tmp_path, f"Name;Net worth;TRUST;votes\n{rows}", Person)
    assert people == [Person("Ada", 1200, 1.125, True), Person("Bo", 7, 0.25)]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("Ada;1;1,125", "line 2: trust '1,125' can be read in two ways"),
        ("Ada;1.200;1", "line 2: net_worth '1.200' can be read in two ways"),
        ("Ada;1;1\nBo;lots;1", "line 3: net_worth cannot be 'lots'"),
        ("Ada;;1", "line 2: net_worth is missing"),
        ("Ada;NaN;1", "line 2: net_worth is missing"),
        ("", "it has no rows"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_line(tmp_path, rows, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, f"name;net_worth;trust\n{rows}", Person)
