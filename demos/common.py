"""What the demos share: the options that choose a model."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from townsim import Agent, CellRan, OpenAIModel, Stopped, TownsimError


@contextlib.contextmanager
def chosen_model(about: str | None, stand_in: str) -> Iterator[OpenAIModel | None]:
    """The model that the command line names. With none, says that the agents are `stand_in`."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", help="a model's name; without one, no key is needed")
    parser.add_argument("--base-url", help="the address of an OpenAI-compatible server")
    parser.add_argument("--reply-tokens", type=int, help="the most tokens in one reply")
    options = parser.parse_args()
    if options.base_url and not options.model:
        parser.error("--base-url needs --model")
    try:
        if options.model:
            print(f"The agents are played by {options.model}.")
            yield OpenAIModel(
                options.model, base_url=options.base_url, max_tokens=options.reply_tokens
            )
        else:
            print(f"The agents are {stand_in}: no language model is called. Try --model NAME.")
            yield None
    except TownsimError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def show_cells(agent: Agent, task: str, *, returns: Any) -> None:
    """Have an agent do a task, and print each cell with what came of it."""

    def show(margin: str, text: str) -> None:
        for line in text.splitlines():
            # A model's code and output may hold escape codes.
            print(margin, line if line.isprintable() else repr(line))

    async def follow() -> None:
        async for event in agent.stream(task, returns=returns):
            if isinstance(event, CellRan):
                if event.agent != agent.name:
                    show("  #", f"{event.agent}, for {agent.name}:")
                show("  >>>" if event.agent == agent.name else "  ...", event.result.code)
                show("     ", event.result.output + (event.result.error or ""))
            elif isinstance(event, Stopped):
                answer = event.answer
                result = answer.text if answer.value is None else answer.value
                print(f"{agent.name} ({answer.stop_reason}): {result!r}")

    print(f"\nTo {agent.name}: {task}")
    asyncio.run(follow())
