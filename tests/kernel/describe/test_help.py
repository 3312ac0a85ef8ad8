"""`x?` and `x??` show what an object offers, and the prompt shows a line for each name."""

import dataclasses
import functools
import inspect
import re

import numpy as np
import pandas as pd
import pydantic
import pytest
from backends import without_ray  # noqa: F401

from townsim import Agent, ScriptedModel


@dataclasses.dataclass
class Hen:
    """A laying hen.

    She is fed at dawn.
    """

    name: str
    eggs: list[int]
    _diary: str = "secret"

    def lay(self, count: int = 1) -> int:
        """Lay some eggs.

        Never at night.
        """
        return count

    @property
    def weight(self) -> float:
        """In kilograms."""
        raise AssertionError("a property ran")

    @functools.cached_property
    def age(self) -> int:
        raise AssertionError("a property ran")


class Order(pydantic.BaseModel):
    item: str = pydantic.Field(description="What to bring")

    def cancel(self) -> None: ...


class Scale:
    """Weighs things."""

    __slots__ = ("tare", "unset")

    def __init__(self):
        self.tare = 0.5

    @classmethod
    def of(cls, kind: str): ...

    @staticmethod
    async def zero(slowly: bool): ...


class Remote:
    __doc__ = "Runs elsewhere."
    __signature__ = inspect.signature(lambda city, days=3: None)

    def __call__(self, *args): ...


class Counter:
    def __dir__(self):
        return ["forecast"]

    def __getattr__(self, name):
        if name != "forecast":
            raise AttributeError(name)
        return Remote()

    def hidden(self): ...


def shown(session, code):
    result = session.execute(code)
    assert result.ok, result.error
    return result.output


def test_a_dataclass_is_shown_briefly_and_fully_without_values_or_running_anything(ada):
    ada.inject("hen", Hen("Dot", [3]))
    assert shown(ada, "hen?") == (
        "hen: Hen\n"
        "    A laying hen.\n"
        "    name: str\n"
        "    eggs: list[int]\n"
        "    age: int\n"
        "    def lay(count: int = 1) -> int  # Lay some eggs.\n"
        "    weight: float  # In kilograms.\n"
    )
    full = shown(ada, "hen??")
    assert "fed at dawn" in full and "Never at night" in full
    assert not re.search("Dot|diary|secret", full)
    assert shown(ada, "hen.weight?") == "hen.weight: float  # property\n    In kilograms.\n"
    assert shown(ada, "hen.lay?") == "def hen.lay(count: int = 1) -> int\n    Lay some eggs.\n"


def test_models_plain_classes_and_modules_are_shown_alike(ada):
    ada.inject("things", [Order(item="jam"), Scale()])
    assert shown(ada, "things[0]?") == (
        "things[0]: Order\n    item: str  # What to bring\n    def cancel()\n"
    )
    assert shown(ada, "things[1]?") == (
        "things[1]: Scale\n    Weighs things.\n    tare: float\n"
        "    def of(kind: str)\n    async def zero(slowly: bool)\n"
    )
    assert shown(ada, "type(things[0])?").startswith("class Order(*, item: str)\n")
    assert re.match(r"module math\n.*pi: float.*acos, acosh", shown(ada, "math?"), re.S)
    assert "def sqrt(x)  # Return the square root" in shown(ada, "math??")


def test_what_has_a_signature_is_a_function_and_dir_is_respected(ada):
    ada.inject("things", [Remote(), Counter()])
    assert shown(ada, "things[0]?") == "def things[0](city, days = 3)\n    Runs elsewhere.\n"
    assert shown(ada, "things[1]?") == (
        "things[1]: Counter\n    def forecast(city, days = 3)  # Runs elsewhere.\n"
    )


def test_a_bridge_is_shown_like_what_it_stands_for(shared, ada):
    shared.bridge("coop", Hen("Dot", []), methods=["lay"])
    assert "def lay(count: int = 1) -> int  # Lay some eggs." in shown(ada, "coop?")
    assert "Never at night" in shown(ada, "coop.lay??")


def test_a_frame_shows_its_columns_and_not_its_rows(ada):
    ada.inject("sales", pd.DataFrame({"eggs": [31337], "unit price": [0.5]}))
    brief = shown(ada, "sales?")
    assert brief.startswith("sales: DataFrame  # shape (1, 2)\n")
    assert "    'eggs': int64\n    'unit price': float64\n" in brief
    assert len(brief) < 1500 and "31337" not in brief


def test_an_entity_shows_private_fields_and_actions_only_to_its_own_session(ada, village):
    mine = shown(ada, "me??")
    assert "plan: str  # private" in mine and "@action def give(" in mine
    other = shown(ada, "village.farmers[1]??")
    assert "coins: int" in other and not re.search("plan|give|eggs", other)
    assert "Refused" in ada.execute("village.farmers[1].plan?").error
    assert shown(ada, "me.give?").startswith("@action def me.give(to: Farmer, coins: int)")


@pytest.mark.parametrize(
    ("code", "heads"),
    [
        ("n = 1.5\nn?\nprint('end')", ["n: float", "end"]),
        ("é = len('ü'); é ??  # why?", ["é: int"]),
        ("for n in (1, 'a'):\n    n?\r\n", ["n: int", "n: str"]),
        ("([1] +\n [2])?", ["[1] + [2]: list[int]"]),
        ("print('''a?\nb??\n''', f'{1}?')\nlen?", ["a?", "b??", "def len(obj)"]),
    ],
)
def test_a_question_can_be_about_any_expression_on_any_line(ada, code, heads):
    assert [line for line in shown(ada, code).splitlines() if line[:1].strip()] == heads


@pytest.mark.parametrize("code", ["n = len?", "print(len?)", "len???", "?", "1 ? 2 : 3"])
def test_a_question_mark_anywhere_else_is_a_syntax_error(ada, code):
    assert "SyntaxError" in ada.execute(code).error


def prompt(runtime, **variables):
    session = runtime.session("looker", **variables)
    model = ScriptedModel(["Seen."])
    Agent("looker", model=model, runtime=runtime).run("Look")
    session.close()
    return model.requests[0].messages[0].content


def test_the_prompt_is_the_same_but_for_digits_however_much_data_there_is(shared):
    def data(rows):
        ids = np.arange(rows)
        frame = pd.DataFrame({"id": ids, "kind": pd.Categorical(ids % (rows // 100))})
        return {"sales": frame, "grid": np.zeros((rows, 2), "i1"), "ids": ids.tolist()}

    small, large = prompt(shared, **data(1000)), prompt(shared, **data(1_000_000))
    assert large == small.replace("1000", "1000000")
    assert "sales: DataFrame  # shape (1000, 2), columns {'id': int64, 'kind': category}\n" in small
    assert "grid: ndarray  # shape (1000, 2), dtype int8\nids: list[int]\n" in small


def test_the_prompt_gives_types_and_a_first_line_of_docs_and_caps_a_wide_frame(shared):
    wide = pd.DataFrame(np.zeros((1, 5000)))
    text = prompt(shared, hen=Hen("Dot", []), stock={"jam": [1], "tea": [], "x": None}, wide=wide)
    assert "hen: Hen  # A laying hen.\nstock: dict[str, list[int] | None]\n" in text
    assert "19: float64, and 4980 more}" in text
    assert "Dot" not in text and "'jam'" not in text


@pytest.mark.parametrize("reply", ["hen?", "`hen.lay??`", "Hen?", "<think>Hm</think>hen?\nHen?"])
def test_a_model_may_send_a_question_bare(shared, reply):
    shared.session("asker", hen=Hen("Dot", []), Hen=Hen)
    model = ScriptedModel([reply, "Ready?"])
    answer = Agent("asker", model=model, runtime=shared).run("Look")
    assert "Lay some eggs." in model.requests[1].messages[-1].content
    assert (answer.stop_reason, answer.text) == ("answered", "Ready?")
