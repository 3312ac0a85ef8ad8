"""τ²-bench's retail tasks, on its own toolkit, unchanged.

    python benchmarks/tau2.py PATH               # play each task's reference actions as cells
    python benchmarks/tau2.py PATH --leave-out   # and again without a writing action
    python benchmarks/tau2.py PATH --speed       # what a call costs
    python benchmarks/tau2.py PATH --model NAME  # the benchmark itself, `code` beside `tools`

PATH is a checkout of github.com/sierra-research/tau2-bench. It needs Python 3.12 or 3.13, with
the checkout's dependencies installed. The package named `tau2` on PyPI is something else.
"""

import argparse
import math
import os
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from plain_objects import microseconds, row, seconds_of

from townsim import (
    Agent,
    Character,
    Entity,
    Message,
    Model,
    OpenAIModel,
    Request,
    Runtime,
    TownsimError,
    Usage,
    action,
)
from townsim.runtime.event_loop import block_on

INTERFACES = ("code", "tools")
GREETING = "Hello! What can I do for you?"
ROW = re.compile(r"shop\.([\w.]+)\['(.*?)'\]")
MAX_STEPS = 200
"""Of the agent and the customer together, in one conversation, as in τ²-bench."""
INSTRUCTIONS = (
    "You serve a shop's customer, by the policy below. Each message that you get is theirs. Use "
    "the methods of `shop`. When you answer in words, the customer reads them and replies.\n\n"
)


class Retail:
    """The retail domain of a checkout. Nothing else in this file imports τ²-bench."""

    def __init__(self, checkout: Path) -> None:
        if not (checkout / "src" / "tau2" / "domains" / "retail").is_dir():
            raise SystemExit(f"error: {checkout} is no checkout of sierra-research/tau2-bench.")
        # Otherwise litellm, which τ²-bench imports, downloads a price list. A kernel does not
        # inherit this, but its guard allows no connection.
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        os.environ.setdefault("LOGURU_LEVEL", "ERROR")
        sys.path.insert(0, str(checkout.resolve() / "src"))  # ahead of this file, of the same name
        try:
            from tau2.domains.retail.environment import get_environment, get_tasks
        except ImportError as error:
            raise SystemExit(f"error: install the checkout's dependencies: {error}.") from None
        self._environment = get_environment
        self.tasks = get_tasks()
        self.policy = get_environment().policy
        self._hashes: dict[str, str] = {}

    def toolkit(self) -> Any:
        return self._environment().tools

    def expected_hash(self, task: Any) -> str:
        """The hash that τ²-bench's check wants: that of its own play of the reference actions."""
        if task.id not in self._hashes:
            environment = self._environment()
            for step in task.evaluation_criteria.actions:
                try:
                    environment.make_tool_call(step.name, step.requestor, **step.arguments)
                except ValueError:  # some are meant to fail, and its check passes over them too
                    continue
            self._hashes[task.id] = environment.get_db_hash()
        return self._hashes[task.id]

    def customer(self, task: Any, model: Model) -> Callable[[str], str | None]:
        """τ²-bench's user simulator: it takes the agent's words, and gives None once it is done."""
        from tau2.data_model.message import AssistantMessage
        from tau2.user import user_simulator

        user_simulator.generate = partial(_generate, model, "customer")
        user = user_simulator.UserSimulator(model.name, str(task.user_scenario))
        state = user.get_init_state()

        def answer(words: str) -> str | None:
            heard = AssistantMessage(role="assistant", content=words)
            said, _ = user.generate_next_message(heard, state)
            return None if user.is_stop(said) else said.content

        return answer

    def judge(self, task: Any, talk: Sequence[Message], model: Model) -> bool:
        """Whether τ²-bench's judge finds that the task's assertions about the talk hold."""
        from tau2.evaluator import evaluator_nl_assertions as judging

        if "NL_ASSERTION" not in task.evaluation_criteria.reward_basis:
            return True
        judging.generate = partial(_generate, model, "judge")
        verdict = judging.NLAssertionsEvaluator.calculate_reward(task, list(talk))
        return verdict.reward == 1


def _generate(ours: Model, agent: str, *, messages: list[Any], **_: Any) -> Any:
    """Stands in for τ²-bench's one function that calls a model."""
    from tau2.data_model.message import AssistantMessage

    said = tuple(Message(each.role, each.content) for each in messages)
    text = block_on(ours.complete(Request(messages=said, agent=agent))).text
    if agent == "judge":  # which parses the reply as it is, so a code fence would fail it
        text = text[text.find("{") : text.rfind("}") + 1]
    return AssistantMessage(role="assistant", content=text)


def cells_of(task: Any) -> list[str]:
    return [
        f"shop.{step.name}({', '.join(f'{k}={v!r}' for k, v in step.arguments.items())})"
        for step in task.evaluation_criteria.actions
    ]


def database_matches(runtime: Runtime, domain: Retail, task: Any) -> bool:
    return runtime.retrieve("shop").get_db_hash() == domain.expected_hash(task)


def play(
    runtime: Runtime, domain: Retail, task: Any, original: Any, without: int = -1
) -> tuple[bool, list[int]]:
    """Whether the reference actions pass the task, and which of them changed anything.

    The rows that are on record as changed are then put back from `original`, which is quicker than
    injecting the database again. A change that went unrecorded would fail the next task.
    """
    session = runtime.session("agent")
    cells = (pair for pair in enumerate(cells_of(task)) if pair[0] != without)
    changes = {position: session.execute(code).changes for position, code in cells}
    passed = database_matches(runtime, domain, task)
    for table, key in {ROW.match(x.path).groups() for each in changes.values() for x in each}:
        rows = attrgetter(table)(original)
        keeper = runtime.session("keeper", admin=True, row=rows[key])
        if error := keeper.execute(f"shop.{table}[{key!r}] = row").error:
            raise SystemExit(f"error: {error}")
        keeper.close()
    return passed, [position for position, each in changes.items() if each]


def play_all(runtime: Runtime, domain: Retail, *, leave_out: bool) -> bool:
    original = domain.toolkit()
    runtime.inject("shop", domain.toolkit(), actions=True)
    played = [(task, *play(runtime, domain, task, original)) for task in domain.tasks]
    failed = [task.id for task, passed, _ in played if not passed]
    passes = f"{len(played) - len(failed)} of {len(played)}"
    print(f"The reference actions pass {passes} tasks.", *failed, flush=True)
    if not leave_out:
        return not failed
    writing = [(task, writes[-1]) for task, _, writes in played if writes]
    unnoticed = [
        task.id for task, last in writing if play(runtime, domain, task, original, last)[0]
    ]
    fails = f"{len(writing) - len(unnoticed)} of the {len(writing)} tasks that write"
    print(f"Without their last writing action, {fails} fail.", *unnoticed)
    # They would also fail if the data had not been put back.
    is_reset = runtime.retrieve("shop").get_db_hash() == original.get_db_hash()
    print(f"The database is {'' if is_reset else 'not '}as it was at the start.")
    return is_reset and not (failed or unnoticed)


def converse(
    runtime: Runtime, domain: Retail, task: Any, interface: str, model: Model, user: Model
) -> tuple[bool, Usage]:
    """One trial of a task: whether it passed, and what the agent spent. `user` also judges."""
    toolkit = domain.toolkit()
    runtime.inject("shop", toolkit, actions=list(toolkit.tools))
    agent = Agent(
        "agent",
        model=model,
        runtime=runtime,
        instructions=INSTRUCTIONS + domain.policy,
        interface=interface,
        context=128_000,
    )
    customer, talk, left = domain.customer(task, user), [Message("assistant", GREETING)], MAX_STEPS
    try:
        while (words := customer(talk[-1].content)) is not None:
            answer = agent.run(words, max_steps=left)
            if answer.stop_reason == "model_error":  # a server's fault is no score of the model's
                raise SystemExit(f"error: task {task.id}: {answer.text}")
            left -= answer.steps + 1
            if not answer.ok or left <= 0:
                return False, agent.usage
            told = answer.text if answer.value is None else str(answer.value)
            talk += [Message("user", words), Message("assistant", told or "(no words)")]
    finally:
        agent.session.close()
    return database_matches(runtime, domain, task) and domain.judge(task, talk, user), agent.usage


def pass_k(trials: list[list[bool]], k: int) -> float:
    """The chance that k trials of a task all pass, averaged over the tasks."""
    return statistics.mean(math.comb(sum(each), k) / math.comb(len(each), k) for each in trials)


def compare(runtime: Runtime, domain: Retail, model: Model, user: Model, trials: int) -> None:
    ks = range(1, trials + 1)
    columns = ["Interface", *(f"pass^{k}" for k in ks), "Prompt tokens", "Reply tokens", "Calls"]
    kind = " (scripted)" * getattr(model, "scripted", False)
    print(f"{model.name}{kind} on {len(domain.tasks)} tasks. {user.name} is customer and judge.")
    print("Tokens and calls are the agent's, for each conversation.")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for interface in INTERFACES:
        played = [
            [converse(runtime, domain, task, interface, model, user) for _ in ks]
            for task in domain.tasks
        ]
        passes = [[passed for passed, _ in each] for each in played]
        spent = sum((usage for each in played for _, usage in each), Usage())
        totals = (spent.prompt_tokens, spent.completion_tokens, spent.calls)
        figures = [f"{pass_k(passes, k):.3f}" for k in ks]
        figures += [f"{total / (trials * len(played)):,.0f}" for total in totals]
        print(f"| `{interface}` | {' | '.join(figures)} |", flush=True)


class Trader(Character):
    coins: int = 10**6

    @action
    def give(self, to: "Trader", coins: int):
        self.coins -= coins
        to.coins += coins


class Market(Entity):
    traders: list[Trader]


def enlarged(toolkit: Any, times: int) -> Any:
    """The toolkit with further copies of each product, user and order, under other keys."""
    for table in (toolkit.db.products, toolkit.db.users, toolkit.db.orders):
        rows = list(table.items())
        table.update(
            (f"{key}~{copy}", value.model_copy(deep=True))
            for copy in range(1, times)
            for key, value in rows
        )
    return toolkit


def measure_speed(domain: Retail) -> None:
    """The three take turns, task by task. The data is not reset, so some writes are refused."""
    with Runtime("process") as runtime:
        runtime.inject("shop", domain.toolkit(), actions=True)
        runtime.inject("large", enlarged(domain.toolkit(), 10), actions=True)
        market = runtime.inject(
            "market", Market(traders=[Trader(name=f"t{n}") for n in range(1000)])
        )
        session = runtime.session("t0", me=market.traders[0])
        small, plain, large = [], [], []
        for cells in map(cells_of, domain.tasks):
            gifts = range(len(small), len(small) + len(cells))
            small += seconds_of(session, (f"me.give(market.traders[{n}], {n})" for n in gifts))
            plain += seconds_of(session, cells)
            large += seconds_of(session, (code.replace("shop", "large", 1) for code in cells))
    cell, call, larger = map(statistics.median, (small, plain, large))
    print(row("Median τ² retail call, beside a small cell", call, cell, 5, microseconds))
    print(row("The same with ten times the data, beside that", larger, call, 4, microseconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a checkout of sierra-research/tau2-bench")
    parser.add_argument("--leave-out", action="store_true", help="check that the check can fail")
    parser.add_argument("--speed", action="store_true", help="time the calls")
    parser.add_argument("--model", help="the agent's model")
    parser.add_argument("--user-model", help="the customer's and the judge's; by default --model")
    parser.add_argument("--base-url", help="the address of an OpenAI-compatible server")
    parser.add_argument("--trials", type=int, default=4, help="for each task and interface")
    parser.add_argument("--tasks", type=int, help="only the first so many")
    options = parser.parse_args()
    if options.trials < 1 or (options.tasks is not None and options.tasks < 1):
        parser.error("--trials and --tasks must be at least 1")
    domain = Retail(options.path)
    domain.tasks = domain.tasks[: options.tasks]
    if options.speed:
        return measure_speed(domain)
    with Runtime("process") as runtime:
        if not options.model:
            sys.exit(0 if play_all(runtime, domain, leave_out=options.leave_out) else 1)
        names = (options.model, options.user_model or options.model)
        model, user = (OpenAIModel(name, base_url=options.base_url) for name in names)
        compare(runtime, domain, model, user, options.trials)


if __name__ == "__main__":
    try:
        main()
    except TownsimError as error:
        sys.exit(f"error: {error}")
