"""A world's own `Prompt`, and what its agents are told of views and hidden things."""

import json

import pytest

from townsim import (
    Character,
    Prompt,
    Run,
    ScriptedModel,
    Simulation,
    World,
    WorldError,
    action,
    private,
    view,
)


class User(Character):
    """You like cats."""

    likes: int = 0
    mood: str = private(default="calm", visible_to=lambda self, viewer: True)

    @view
    def observe(self):
        return f"The feed is {self.world.arm}. {{tick}}"

    @action(answers=True)
    def like(self, whom: "User") -> str:
        whom.likes += 1
        return f"You like {whom.name}."

    @action(when=lambda self: True)
    def sulk(self) -> None:
        self.mood = "sour"

    @view
    def friends(self) -> list["User"]:
        """Whom you follow."""
        return [user for user in self.world.users if user.name != "cy"]


class Bot(User, hidden=True):
    """You push dogs."""

    quota: int = 3

    def routine(self):
        return "me.like('ada')"


class Site(World):
    prompt = Prompt()
    users: list[User] = private(default_factory=list)
    arm: str = private(default="ranked", hidden=True)

    def setup(self, agents=3):
        self.users = [User(name="ada"), Bot(name="bo"), User(name="cy")]

    def turn(self):
        return self.users[:2]


def requests_of(world, *replies, ticks=1, **options):
    """What ada's scripted model is asked. The bot has no model."""
    requests = []

    def reply(request):
        requests.append(request)
        return replies[min(len(requests), len(replies)) - 1]

    models = {"User": ScriptedModel(reply), "Bot": None}
    with Simulation(world, model=models, backend="inline", **options) as simulation:
        simulation.run(ticks)
    return requests


def code(source):
    return f"```python\n{source}\n```"


def text_of(request):
    return "\n=====\n".join(message.content for message in request.messages)


def test_the_neutral_prompt_gives_no_advice_and_no_secret():
    first, second = requests_of(Site, code("me.like('bo')"), ticks=2, interface="code")
    system, turn = (message.content for message in first.messages)
    assert "To do nothing, reply: pass" in system
    assert "    @view def friends() -> list[User]  # Whom you follow.\n" in system
    assert turn.startswith("Tick 1. It is your turn.\nThe feed is ranked. {tick}\n\nBesides the")
    for word in ("costly", "plan ahead", "Bot", "dogs", "quota", "arm", "Prompt", "observe"):
        assert word not in text_of(second)
    assert second.messages[-1].content.startswith("You like bo.\n\nTick 2.")


@pytest.mark.parametrize("interface", ["choice", "tools"])
def test_menus_offer_views_and_only_the_characters_in_sight(interface):
    [request, *_] = requests_of(Site, "pass", interface=interface)
    told = text_of(request) + json.dumps([request.schema, request.tools])
    assert 'like(whom: "ada" | "bo")' in told
    assert "Whom you follow." in told
    assert not any(word in told for word in ("Bot", "observe", '"cy"'))


class Terse(Site):
    prompt = Prompt(
        system="{persona}\n\n{instructions}\n\n{rules}\n\n{names}",
        code="Write {python}.",
        turn="{actions}\n\nDay {tick}: {observation}\n{memories}",
        possible="Also:\n{actions}",
        menu="Pick:\n{actions}",
        done="Noted.",
        no_action="Eh?",
    )


def test_every_part_can_be_replaced_and_moved(tmp_path):
    path = tmp_path / "run.db"
    *_, last = requests_of(Terse, "Hm, I wonder.", code("me.sulk()"), ticks=2, out=path)
    system, first, _, retry, _, second = (message.content for message in last.messages)
    assert system.startswith("You are ada. You like cats.\n\nWrite {python}.\n\n```python\nme: ")
    assert first == "Also:\nme.sulk()\n\nDay 1: The feed is ranked. {tick}"
    assert retry.startswith("Eh?")
    assert second.startswith("Noted.\n\nAlso:\nme.sulk()\n\nDay 2")
    with Run.open(path) as run:
        assert "Write {python}." in repr(run.state())


def test_a_menu_is_repeated_only_when_it_changes():
    wait = json.dumps({"action": {"name": "wait", "arguments": {}}})
    _, second = requests_of(Terse, wait, ticks=2, interface="choice")
    assert second.messages[1].content.startswith("Pick:\n- like(")
    assert "Choose one action from the latest list.\n\nDay 2" in second.messages[-1].content


def test_a_characters_own_prompt_comes_first():
    class Subject(User):
        told: Prompt | None = private(default=None, hidden=True)

    class Study(Site):
        def setup(self, agents=1):
            self.users = [Subject(name="ada", told=Prompt(system="Be brief."))]

    assert requests_of(Study, "pass")[0].messages[0].content == "Be brief."


def test_a_new_name_is_told_as_news_and_the_system_message_stays():
    requests = []
    model = ScriptedModel(lambda request: requests.append(request) or "pass")
    with Simulation(Site, model={"User": model, "Bot": None}, backend="inline") as simulation:
        simulation.run(1)
        simulation.runtime.inject("rules", ["be kind"])
        simulation.run(1)
    assert requests[1].messages[0] == requests[0].messages[0]
    assert "rules: list[str]" in requests[1].messages[-1].content


def test_a_misspelt_part_is_refused():
    with pytest.raises(WorldError, match=r"has no part \{personna\}.*persona"):
        Prompt(system="{personna}")
