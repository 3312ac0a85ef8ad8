"""The stream of events from a simulation. Every model here is scripted."""

import asyncio
import dataclasses
from collections import Counter
from contextlib import ExitStack

import pytest
from barter import Fair, scripted
from sample_worlds import Auction, Village, code

from townsim import ModelError, Run, ScriptedModel, Simulation, Usage
from townsim.orchestrator.simulation import events as e
from townsim.orchestrator.simulation.simulation import controls_of

on_every_schedule = pytest.mark.parametrize("schedule", ["lockstep", "sequential", "free"])


def start(model, world=Village, **options):
    return Simulation(world, model=model, backend="inline", **options)


def subscribed(sim, subscriber, kind=e.Event):
    return controls_of(sim).events.subscribed(kind, subscriber)


def events_of(sim, ticks):
    seen = []
    with subscribed(sim, seen.append):
        sim.run(ticks)
    return seen


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


@on_every_schedule
def test_the_events_of_a_tick_come_in_order_and_add_up_to_its_report(schedule):
    def reply(request):
        if request.agent == "farmer0":
            raise ModelError("no reply today")
        return code("me.say('hi')")

    with start(ScriptedModel(reply), agents=3, schedule=schedule) as sim:
        sim.at(1, "1 + 1")
        seen = events_of(sim, 2)
    assert seen[0] == e.RunStarted(0, planned_ticks=2) and seen[-1] == e.RunEnded(2, None)
    ticks = only((e.TickStarted, e.TickEnded), seen)
    assert [(type(t), t.tick) for t in ticks] == [
        (kind, tick) for tick in (1, 2) for kind in (e.TickStarted, e.TickEnded)
    ]
    for began, ended in zip(ticks[::2], ticks[1::2], strict=True):
        inside, report = seen[seen.index(began) + 1 : seen.index(ended)], ended.report
        assert {event.tick for event in inside} == {report.tick} and not began.resumed
        assert [ran.result for ran in only(e.CellRan, inside)] == report.cells
        assert [(p.agent, p.message) for p in only(e.Problem, inside)] == report.problems
        calls = only(e.CallEnded, inside)
        assert sum((call.usage for call in calls), Usage()) == report.usage
        assert {call.agent: call.error for call in calls if call.error} == {
            "farmer0": "ModelError: no reply today"
        }
        for agent, last in [("farmer0", e.Problem), ("farmer1", e.CellRan)]:
            own = [x for x in inside if (getattr(x, "agent", None) or x.result.author) == agent]
            assert list(map(type, own)) == [e.CallStarted, e.CallEnded, last]
    assert only(e.CellRan, seen)[0].result.author == "orchestrator"
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].tick = 9


@pytest.mark.parametrize(("schedule", "most"), [("lockstep", 3), ("sequential", 1), ("free", 3)])
def test_subscribers_know_who_is_thinking_while_the_calls_are_made(schedule, most):
    thinking, known = set(), []

    async def reply(request):
        await asyncio.sleep(0)
        known.append((request.agent in thinking, len(thinking)))
        return code("pass")

    with start(ScriptedModel(reply), agents=3, schedule=schedule) as sim, ExitStack() as stack:
        stack.enter_context(subscribed(sim, lambda call: thinking.add(call.agent), e.CallStarted))
        stack.enter_context(subscribed(sim, lambda call: thinking.remove(call.agent), e.CallEnded))
        sim.run(1)
    assert max(known) == (True, most) and min(known)[0] and not thinking


def test_a_late_call_ends_in_a_later_tick_or_when_the_run_stops():
    async def reply(request):
        if request.agent == "farmer0":
            await asyncio.Event().wait()
        return code("pass")

    def stop(report):
        if report.tick == 2:
            raise KeyboardInterrupt

    seen = []
    with start(ScriptedModel(reply), agents=2, schedule="free") as sim:
        with subscribed(sim, seen.append), pytest.raises(KeyboardInterrupt):
            sim.run(5, on_tick=stop)
        assert seen[-2:] == [
            e.CallEnded(1, "farmer0", 1, Usage(), "CancelledError"),
            e.RunEnded(2, "KeyboardInterrupt"),
        ]


def test_a_step_down_is_published_once_in_the_tick_that_reports_it():
    with start(ScriptedModel(lambda request: "I would rather not."), agents=2) as sim:
        seen = events_of(sim, 4)
    reported = [(t.tick, name) for t in only(e.TickEnded, seen) for name in t.report.stepped_down]
    assert len(reported) == 2
    assert [(event.tick, event.agent) for event in only(e.SteppedDown, seen)] == reported


def test_a_cell_that_only_chooses_a_move_is_marked_as_sealed():
    with start(None, Auction, agents=3) as sim:
        sim.run(1)
        seen = events_of(sim, 1)
    ran, [ended] = only(e.CellRan, seen), only(e.TickEnded, seen)
    assert [cell.sealed for cell in ran] == [True, True, False, False]
    assert [cell.result for cell in ran[2:]] == ended.report.cells


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    found = {}
    for schedule in ("lockstep", "sequential"):
        model, out = scripted(), tmp_path_factory.mktemp("unbroken") / "run.db"
        with start(model, Fair, schedule=schedule, out=out) as sim:
            found[schedule] = sim.run(3).state_hash, Counter(map(repr, model.requests))
    return found


@on_every_schedule
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("kind", [e.CallStarted, e.CallEnded, e.CellRan, e.TickEnded])
def test_a_subscriber_that_raises_leaves_a_run_that_resumes(unbroken, schedule, error, kind):
    raised, seen, model = [], [], scripted()

    def fail(event):
        if event.tick == 2 and not raised:
            raised.append(event)
            raise error("from a subscriber")

    with start(model, Fair, schedule=schedule) as sim:
        with (
            subscribed(sim, fail, kind),
            subscribed(sim, seen.append),
            pytest.raises(error, match="from a subscriber"),
        ):
            sim.run(3)
        is_whole = error is ValueError or kind is e.TickEnded
        assert sim.tick == 1 + is_whole
    assert seen[-1] == e.RunEnded(sim.tick, f"{error.__name__}: from a subscriber")
    assert error is KeyboardInterrupt or raised[0] in seen
    with Simulation.resume(sim.path, model=model, backend="inline") as again:
        assert only(e.TickStarted, events_of(again, None))[0].resumed is not is_whole
        assert again.tick == 3
    assert "subscriber" not in repr(Run.open(sim.path).cells())
    assert Simulation.replay(sim.path, backend="inline").ok
    if schedule != "free":  # where the clock has no say
        assert (again.summary.state_hash, Counter(map(repr, model.requests))) == unbroken[schedule]


def test_calls_and_cells_make_no_events_when_only_ticks_are_wanted(monkeypatch):
    published = []
    monkeypatch.setattr(e.EventStream, "publish", lambda self, event: published.append(type(event)))
    with start(ScriptedModel(lambda request: code("pass"))) as sim:
        with subscribed(sim, print):
            pass
        sim.run(1, on_tick=print)
    assert published == [e.RunStarted, e.TickStarted, e.TickEnded, e.RunEnded]
