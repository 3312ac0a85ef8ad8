"""Recall in many scripts, memories that a world forms, and conversations that last a span."""

import pytest

from townsim import Character, ScriptedModel, Simulation, World, WorldError, remember

STORMS = {
    "폭풍": "폭풍이 다리를 부쉈다",
    "집에서": "집이 무너졌다",
    "嵐": "昨日の嵐で橋が壊れた",
    "暴风雨": "昨天的暴风雨毁了桥",
    "พายุ": "เมื่อวานพายุทำลายสะพาน",
    "ព្យុះ": "ម្សិលមិញព្យុះបានបំផ្លាញស្ពាន",
    "မုန်တိုင်း": "မုန်တိုင်းကတံတားကိုဖျက်ဆီးခဲ့သည်",
    "عاصفة": "انهار الجسر بِالْعَاصِفَةِ",
    "סערה": "הגשר נהרס כשהסערה הגיעה",
    "तूफान": "तूफानों ने पुल तोड़ दिया",
    "புயல்": "புயலால் பாலம் உடைந்தது",
    "буря": "Мост снесло бурей",
    "talo": "Olimme talossa",
    "ev": "Dün evde kaldık",
}


class Watcher(Character):
    forgets = 3
    seen: list[tuple[int, str]] = []

    def observe(self) -> str:
        for tick, event in self.seen:
            remember(event, 7, tick=tick)
        news = [event for tick, event in self.seen if tick == self.world.tick]
        return " ".join(["You watch the river.", *news])


class Tower(World):
    watchers: list[Watcher] = []

    def setup(self, agents: int) -> None:
        self.watchers = [Watcher(name="ada")]


def watch(reply=lambda request: "```python\npass\n```", **options):
    model = ScriptedModel(reply)
    return model, Simulation(Tower, model=model, backend="inline", max_steps=1, **options)


def sees(tick, event):
    return f"tower.watchers[0].seen.append(({tick}, {event!r}))"


def test_a_word_is_recalled_whatever_is_attached_to_it():
    facts = "".join(f"remember({text!r}, 1)\n" for text in STORMS.values())
    others = "remember('오늘 날씨가 좋다', 10); remember('Tea is good', 10)"
    asks = f"print([recall(word)[0] for word in {list(STORMS)}])"
    _, sim = watch(lambda request: f"```python\n{facts}{others}\n{asks}\n```")
    reports = []
    with sim:
        sim.run(1, on_tick=reports.append)
    assert reports[0].cells[0].output == f"{list(STORMS.values())}\n"


def test_what_was_observed_comes_back_once_in_each_later_span():
    model, sim = watch()
    with sim:
        sim.at(2, sees(2, "The river rose."))
        sim.run(4)
    with Simulation.resume(sim.path, model=model, backend="inline") as sim:
        sim.run(3)
    assert [len(request.messages) for request in model.requests] == [2, 4, 6, 2, 4, 6, 2]
    told = [request.messages[-1].content for request in model.requests]
    assert [n for n, text in enumerate(told, 1) if "(tick 2) The river rose." in text] == [4, 7]
    assert {request.purpose for request in model.requests} == {"code"}


def test_a_memory_outlasts_its_log_and_a_look_at_the_prompt_forms_none():
    _, sim = watch()
    with sim:
        sim.at(1, sees(1, "The river rose."))
        sim.run(3)
        sim.runtime.execute(sees(1, "The river froze."))
        assert "froze" in sim.prompt("ada").messages[-1].content
        sim.runtime.execute("tower.watchers[0].seen.clear()")
        told = sim.prompt("ada").messages[-1].content
    assert ("rose" in told, "froze" in told) == (True, False)


def test_no_memory_forms_while_the_helper_is_off():
    model, sim = watch(settings={"agent_helpers": ()})
    with sim:
        sim.at(1, sees(1, "The river rose."))
        sim.run(4)
    assert "rose" not in model.requests[-1].messages[-1].content


class Misplaced(Tower):
    def step(self) -> None:
        remember("The river rose.")


def test_remember_outside_an_observation_says_where_it_belongs():
    with (
        Simulation(Misplaced, backend="inline") as sim,
        pytest.raises(WorldError, match=r"only in a character's observe\(\)"),
    ):
        sim.run(1)
