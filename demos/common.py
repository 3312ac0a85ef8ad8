"""What the demos share: the options that choose a model."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from townsim import OpenAIModel, TownsimError


@contextlib.contextmanager
def chosen_model(about: str | None, stand_in: str) -> Iterator[OpenAIModel | None]:
    """The model that the command line names. With none, says that the agents are `stand_in`."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", help="a model's name; without one, no key is needed")
    parser.add_argument("--base-url", help="the address of an OpenAI-compatible server")
    options = parser.parse_args()
    if options.base_url and not options.model:
        parser.error("--base-url needs --model")
    try:
        if options.model:
            print(f"The agents are played by {options.model}.")
            yield OpenAIModel(options.model, base_url=options.base_url)
        else:
            print(f"The agents are {stand_in}: no language model is called. Try --model NAME.")
            yield None
    except TownsimError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
