"""Each family is played at its smallest size. `TOWNSIM_WHOLE_SUITE=1` plays every size."""

import functools
import os
import re
from collections import Counter
from dataclasses import replace

import pytest

from townsim import Runtime, evaluate
from townsim.worlds import suite

tasks = functools.cache(suite.tasks)


def play(solutions, interfaces="code", keep=lambda task: True, change=lambda task: task):
    whole = os.environ.get("TOWNSIM_WHOLE_SUITE")
    chosen = [t for t in tasks(solutions=solutions) if (whole or "tiny" in t.tags) and keep(t)]
    result = evaluate(map(change, chosen), interfaces=interfaces, backend="inline")
    assert not any(episode.model_error for episode in result.episodes)
    return result


@pytest.fixture(scope="module")
def reference():
    return play("reference", ["tools", "stateless", "code"])


def test_a_third_of_each_api_s_tasks_are_of_each_kind():
    every = tasks(solutions="reference")
    kinds = Counter((*task.tags[:2], len(task.turns)) for task in every)
    assert kinds == {
        (api, kind, turns): 8
        for api in ("shop", "calendar", "market")
        for kind, turns in (("single", 1), ("follow-up", 2), ("fault", 1))
    }
    words = " ".join(turn.text for task in every for turn in task.turns)
    assert not re.search(r"python|variable|\bcode|\bcell|\bcall|[_(]", words, re.IGNORECASE)


def test_the_seed_decides_the_tasks_and_their_hundreds_of_entities():
    def drawn(every):
        with Runtime("inline") as rt:
            every[0].setup(rt)
            return [turn.text for t in every for turn in t.turns], rt.execute(
                "print(len(world.records), [*world.records.values()][-3:])"
            ).output

    first = drawn(tasks(solutions="reference"))
    assert first == drawn(tasks(solutions="wrong")) != drawn(suite.tasks(1))
    assert int(first[1].split()[0]) > 200


def test_the_reference_passes_through_each_interface_and_meets_one_fault_where_it_should(reference):
    assert [row["interface"] for row in reference.summary()] == ["tools", "stateless", "code"]
    for episode in reference.episodes:
        outcome = (episode.passed, episode.api_errors, episode.other_errors)
        assert outcome == (True, "fault" in episode.tags, 0), episode
    faults = " ".join(cell.error for e in reference.episodes for cell in e.failed_cells)
    assert "TimeoutError" in faults
    assert "ConnectionError" in faults


def test_a_large_task_needs_over_a_hundred_calls():
    [task] = [task for task in tasks(solutions="reference") if task.name == "shop-late-large"]
    [episode] = evaluate(task, interfaces="tools", backend="inline").episodes
    assert episode.passed
    assert sum(len(reply.tool_calls) for _, reply in episode.calls) > 150


def test_doing_nothing_earns_nothing():
    assert {episode.reward for episode in play("nothing").episodes} == {0}


def test_a_plausible_slip_runs_cleanly_and_fails_the_checks():
    for episode in play("wrong").episodes:
        assert (episode.passed, len(episode.failed_cells)) == (False, "fault" in episode.tags)
        if "fault" in episode.tags:
            assert [v.name for v in episode.verdicts if v.score < 1] == ["no job was repeated"]


def test_assigning_the_right_state_fails_for_lack_of_rights_alone():
    for episode in play("assigned").episodes:
        assert episode.reward == 0  # though it gives the right answer
        assert all("Refused" in cell.error for cell in episode.failed_cells)
        assert len(episode.failed_cells) == len(episode.answers)

    def as_admin(task):
        return replace(task, setup=lambda rt: (task.setup(rt), rt.session("agent", admin=True)))

    allowed = play("assigned", keep=lambda task: "fault" not in task.tags, change=as_admin)
    assert allowed.summary()[0]["pass_rate"] == 1
