"""What a model is shown in each interface, and what becomes of a choice."""

import asyncio
import dataclasses
import enum
import json
from typing import Literal

import jsonschema
import pytest
from sample_worlds import Farmer, Village, Well, choice, code, everything_in

from townsim import (
    Agent,
    CellRan,
    Character,
    Reply,
    Runtime,
    ScriptedModel,
    ToolCall,
    UsageError,
    action,
)


class Crop(enum.Enum):
    OATS = "oats"
    RYE = "rye"


@dataclasses.dataclass
class Plot:
    row: int
    crop: Crop


class Reeve(Character):
    noted: str = ""

    @action
    def sow(self, crop: Crop, depth: Literal[1, 2] = 1) -> None:
        self.noted = f"{crop.name} {depth}"

    @action
    def summon(self, guests: list[Farmer], chair: Farmer | None = None) -> None:
        self.noted = f"{[guest.name for guest in guests]} {chair and chair.name}"

    @action
    def invite(self, guests: list[Farmer] | None) -> None:
        self.noted = str(guests and [guest.name for guest in guests])

    @action
    def tally(self, counts: list[int], /, share: float, note: str | None = None) -> None:
        self.noted = f"{counts} {share} {note}"

    @action
    def survey(self, plot: Plot) -> None:
        self.noted = f"{plot.row} {plot.crop.name}"

    @action(options={"item": lambda self: self.world.prices})
    def buy(self, item: str) -> None:
        self.noted = item

    @action(when=lambda self: self.world.weather == "storm")
    def ring_bell(self) -> None:
        """Warn everyone."""
        self.noted = "rang"

    @action(when=lambda self: self.world.weather == "storm")
    def shout(self, times: int, words: str = "a) #") -> None:
        """Call (loudly)."""


@pytest.fixture
def runtime():
    with Runtime("inline") as runtime:
        farmers = [Farmer(name="ada", coins=4321, plan="hidden"), Farmer(name="Bo O'Neil")]
        village = runtime.inject("village", Village(farmers=farmers, weather="drizzle"), "Home")
        runtime.inject("well", Well())
        runtime.session("ada", me=village.farmers[0])
        runtime.session("bo", me=village.farmers[1])
        runtime.session("reeve", me=Reeve(name="reeve"))
        yield runtime


def first_request(runtime, name, **options):
    model = ScriptedModel([""])
    Agent(name, model=model, runtime=runtime, **options).run("Act", max_steps=1)
    return model.requests[0]


def test_the_prompt_shows_names_types_signatures_and_docstrings(runtime):
    def harvest(field: str, *, early: bool = False) -> int:
        """Bring a crop in."""

    runtime.inject("harvest", harvest)
    prompt = everything_in(first_request(runtime, "ada", instructions="Be brief."))
    for expected in (
        "me: Farmer",
        "village: Village  # Home",
        "farmers: list[Farmer]",
        "@action def give(to: Farmer, coins: int)  # Hand coins to another farmer.",
        "@action def draw(litres: int = 1)",
        "def harvest(field: str, *, early: bool = False) -> int  # Bring a crop in.",
        "You are ada. You keep hens",
        "Be brief.",
    ):
        assert expected in prompt


def test_the_prompt_holds_no_data_and_no_addresses(runtime):
    runtime.inject("ledger", {"owed": 8765})
    runtime.inject("pin", 9876)
    runtime.inject("visit", lambda who=first_request: None)
    prompt = everything_in(first_request(runtime, "ada"))
    for absent in ("4321", "8765", "9876", "hidden", "drizzle", "Neil", "0x"):
        assert absent not in prompt


def test_another_characters_persona_private_fields_and_actions_are_not_shown(runtime):
    prompt = everything_in(first_request(runtime, "reeve"))
    assert "class Farmer:" in prompt
    for absent in ("You keep hens", "plan", "give("):
        assert absent not in prompt


@pytest.mark.parametrize("interface", ["code", "choice"])
def test_the_fixed_part_is_short_and_the_same_at_the_front_of_every_prompt(runtime, interface):
    with Runtime("inline") as empty:
        fixed = first_request(empty, "anyone", interface=interface).messages[0].content
    fixed = fixed.partition("\n\nYou can import")[0]
    assert 200 < len(fixed) < 2_000
    assert "An example" in fixed
    for name in ("ada", "reeve"):
        assert (
            first_request(runtime, name, interface=interface).messages[0].content.startswith(fixed)
        )


def test_characters_of_one_kind_share_all_but_their_persona(runtime):
    first, second = (first_request(runtime, name).messages[0].content for name in ("ada", "bo"))
    assert first.partition("You are ada.")[0] == second.partition("You are Bo O'Neil.")[0]


def test_the_system_message_stays_the_same_when_the_world_changes(runtime):
    before = first_request(runtime, "reeve")
    runtime.execute("village.weather = 'storm'")
    after = first_request(runtime, "reeve")
    assert after.messages[0] == before.messages[0]
    assert "ring_bell" not in everything_in(before)
    assert "me.ring_bell()  # Warn everyone." in after.messages[-1].content
    # Small models copy the line, so it must be a call and not a definition.
    assert after.messages[-1].content.endswith(
        "me.shout(times, words='a) #')  # times: int, words: str. Call (loudly)."
    )


def test_an_object_injected_between_tasks_is_in_the_next_prompt(runtime):
    model = ScriptedModel(["Yes.", code("finish(len(basket))")])
    agent = Agent("ada", model=model, runtime=runtime)
    agent.run("Ready?")
    runtime.inject("basket", [1, 2], "Eggs")
    assert agent.run("Count").value == 2
    assert "basket: list[int]  # Eggs" in everything_in(model.requests[1])


def test_the_classes_that_the_prompt_shows_can_be_named_in_code(runtime):
    assert "class Plot: row: int, crop: Crop" in everything_in(first_request(runtime, "reeve"))
    reeve = runtime.session("reeve")
    result = reeve.execute("me.survey(Plot(2, Crop.RYE)); me.noted, isinstance(me, Farmer)")
    assert result.output == "('2 RYE', False)\n"
    assert reeve.execute("Farmer(name='cy')").error.kind == "Refused"
    assert runtime.session("ada").execute("Plot").error.kind == "NameError"


def test_tools_stay_the_same_and_the_messages_say_what_is_allowed_now(runtime):
    def ring():
        model = ScriptedModel([Reply("", tool_calls=(ToolCall("ring_bell", "{}"),)), "Done."])
        Agent("reeve", model=model, runtime=runtime, interface="tools").run("Ring")
        return model.requests

    calm, refused = ring()
    assert '- buy(item: "egg")\n- ring_bell is not possible' in calm.messages[-1].content
    assert refused.messages[-1].content == "ring_bell is not possible just now. Nothing was done."
    runtime.execute("village.weather = 'storm'; village.prices['hen'] = 9")
    storm, _ = ring()
    assert storm.tools == calm.tools
    assert storm.messages[-1].content.endswith('- buy(item: "egg" | "hen")')
    assert runtime.session("reeve").retrieve("me").noted == "rang"


def choose(runtime, name, *replies, **options):
    """The model, the cells that ran, and the answer."""

    async def collect():
        agent = Agent(name, model=model, runtime=runtime, interface="choice")
        return [event async for event in agent.stream("Act", max_steps=len(replies), **options)]

    model = ScriptedModel(replies)
    events = asyncio.run(collect())
    return model, [e.result for e in events if isinstance(e, CellRan)], events[-1].answer


def allows(request, reply):
    jsonschema.Draft202012Validator.check_schema(request.schema)
    return jsonschema.Draft202012Validator(request.schema).is_valid(json.loads(reply))


def test_a_choice_becomes_a_one_line_cell(runtime):
    reply = choice("give", to="Bo O'Neil", coins=2)
    model, [cell], _ = choose(runtime, "ada", reply)
    assert allows(model.requests[0], reply)
    assert cell.code == "me.give(to=bo_o_neil, coins=2)"
    assert runtime.retrieve("village").farmers[1].coins == 12
    assert runtime.session("ada").execute("bo_o_neil").error.kind == "NameError"


@pytest.mark.parametrize(
    ("reply", "noted"),
    [
        (choice("sow", crop="rye", depth=2), "RYE 2"),
        (
            choice("summon", guests=["ada", "Bo O'Neil"], chair=None),
            """['ada', "Bo O'Neil"] None""",
        ),
        (choice("summon", guests=[], chair="ada"), "[] ada"),
        (choice("invite", guests=["ada"]), "['ada']"),
        (choice("tally", counts=[1, 2], share=1, note="a\n'b"), "[1, 2] 1.0 a\n'b"),
        (choice("tally", counts=[], share=0.5, note=None), "[] 0.5 None"),
        (choice("survey", plot={"row": 3, "crop": "oats"}), "3 OATS"),
        (choice("buy", item="egg"), "egg"),
    ],
)
def test_each_kind_of_parameter_can_be_chosen(runtime, reply, noted):
    model, [cell], _ = choose(runtime, "reeve", reply)
    assert allows(model.requests[0], reply)
    assert (cell.error, "\n" in cell.code) == (None, False)
    assert runtime.session("reeve").retrieve("me").noted == noted


@pytest.mark.parametrize(
    "reply",
    [
        choice("sow", crop="corn", depth=1),
        choice("summon", guests=["nobody"], chair=None),
        choice("summon", guests="ada", chair=None),
        choice("buy", item="cow"),
        choice("buy"),
        choice("buy", item="egg", extra=1),
        choice("ring_bell"),
        choice("give", to="ada", coins=1),
    ],
)
def test_a_choice_outside_the_schema_runs_nothing_and_is_explained(runtime, reply):
    model, cells, _ = choose(runtime, "reeve", reply, "")
    assert not allows(model.requests[0], reply)
    assert cells == []
    assert not model.requests[1].messages[-1].content.startswith("Choose one action")


def test_an_optional_argument_may_be_left_out(runtime):
    _, [cell], _ = choose(runtime, "reeve", '{"action": "sow", "crop": "oats"}')
    assert (cell.code, cell.ok) == ("me.sow(crop='oats')", True)


def test_the_menu_lists_valid_targets_and_other_entities_actions(runtime):
    model, [cell], _ = choose(runtime, "ada", choice("well.draw", litres=2))
    menu = model.requests[0].messages[-1].content
    assert """give(to: "ada" | "Bo O'Neil", coins: integer) Hand coins""" in menu
    assert (cell.code, runtime.retrieve("well").last_user) == ("well.draw(litres=2)", "ada")


def test_a_choice_can_finish_with_a_typed_value(runtime):
    reply = choice("finish", value=[{"row": 1, "crop": "rye"}])
    model, _, answer = choose(runtime, "ada", reply, returns=list[Plot])
    assert allows(model.requests[0], reply)
    assert answer.value == [Plot(1, Crop.RYE)]


def test_a_type_that_json_cannot_make_is_refused_in_choice(runtime):
    with pytest.raises(UsageError, match="cannot make a value of type Farmer"):
        choose(runtime, "ada", "", returns=Farmer)
