import asyncio
import itertools
import pickle

import pytest
from tills import Till, cell, till_task

from townsim import Environment, UsageError


def test_a_trainer_s_loop_gets_chats_and_then_a_reward():
    call = {"id": "1", "function": {"name": "till_refund", "arguments": '{"cents": 5}'}}
    with Environment(till_task(), interface="tools", backend="inline") as env:
        assert env.reset().chat["messages"][-1]["content"] == "Refund 5 cents."
        step = env.step({"role": "assistant", "content": None, "tool_calls": [call]})
        assert (step.done, step.reward, step.chat["messages"][-1]["role"]) == (False, 0, "tool")
        with pytest.raises(UsageError, match="a reply is"):
            env.step(5)
        step = env.step("Done.")
        assert (step.done, step.reward, step.episode.steps) == (True, 1, 2)
        with pytest.raises(UsageError, match="over"):
            env.step("More.")


def test_rollouts_from_a_checkpoint_share_its_past_and_nothing_else():
    def setup(rt):
        log = []
        rt.inject("till", Till())
        rt.bridge("note", lambda n: log.append(n))
        return {"log": log}

    task = till_task(setup=setup, constraints={"noted once": lambda log: log == [2]})
    with Environment(task, backend="inline") as env:
        env.reset()
        there = env.step(cell("n = 2; till.refund(n); note(n)"))
        checkpoint = pickle.loads(pickle.dumps(env.checkpoint()))
    rewards = []
    with Environment(task, backend="inline") as other:
        for more in (1, 0, 1):
            assert other.reset(checkpoint).request == there.request
            rewards.append(other.step(cell(f"till.refund(n + {more}); finish()")).reward)
    assert rewards == [1, 0, 1]


def test_a_setup_that_does_not_repeat_cannot_pass_for_the_checkpoint():
    counts = itertools.count()
    task = till_task(setup=lambda rt: rt.inject("till", Till(refunded=next(counts))))
    with Environment(task, backend="inline") as env:
        env.reset()
        with pytest.raises(UsageError, match="did not come back"):
            env.reset(env.checkpoint())


def test_a_cell_that_shows_the_clock_is_named_as_a_cause():
    with Environment(till_task(), backend="inline") as env:
        env.reset()
        env.step(cell("import time; print(time.time_ns())"))
        with pytest.raises(UsageError, match="no cell before it"):
            env.reset(env.checkpoint())


def test_it_works_inside_a_running_loop_and_closes_in_the_middle_of_a_cell():
    async def main():
        with Environment(till_task(), backend="inline") as env:
            env.reset()
            return env.step(cell("llm_query_batched(['a', 'b'])")).request

    assert asyncio.run(main()).purpose == "query"
