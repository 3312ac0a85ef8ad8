"""How many town turns of a real model end in a valid action, for each interface.

    python benchmarks/valid_actions.py --model NAME --base-url URL

A turn is a tick in which a resident's model was called. It is valid if one of its cells changed
the world, or if its last cell succeeded and was a plain decision to wait, rest or remember.
"""

import argparse
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from townsim import OpenAIModel, Run, Simulation
from townsim.worlds.town import Town

INTERFACES = ["auto", "choice", "code", "stateless", "tools"]
DECISION = re.compile(r"pass$|rest\(|remember\(")


def measure(run: Run) -> str:
    turns = {(call["tick"], call["agent"]) for call in run.calls()}
    acted = turns & {(change["tick"], change["author"]) for change in run.changes()}
    last = defaultdict(dict, {(cell["tick"], cell["author"]): cell for cell in run.cells()})
    decided = {t for t in turns if last[t].get("ok") and DECISION.match(last[t]["code"])}
    valid = len(acted | decided)
    return f"{len(turns)} | {valid} ({valid / len(turns):.0%}) | {len(acted)} | {len(run.calls())}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    parser.add_argument("--agents", type=int, default=5)
    parser.add_argument("--ticks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="the most steps in a turn")
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--reply-tokens", type=int, default=120)
    parser.add_argument("--interface", action="append", choices=INTERFACES)
    parser.add_argument("--keep", help="a folder for the run files")
    options = parser.parse_args()
    model = OpenAIModel(
        options.model,
        base_url=options.base_url,
        max_tokens=options.reply_tokens,
        temperature=options.temperature,
        concurrency=1,  # a small local server answers one call at a time
        timeout=900,
    )
    print("| Interface | Turns | Valid | Changed the world | Calls |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for interface in options.interface or INTERFACES:
            out = Path(options.keep or scratch, f"{interface}.db")
            with Simulation(
                Town,
                agents=options.agents,
                model=model,
                interface=interface,
                max_steps=options.steps,
                backend="process",
                out=out,
            ) as sim:
                sim.run(options.ticks)
            print(f"| `{interface}` | {measure(Run.open(out))} |", flush=True)


if __name__ == "__main__":
    main()
