"""Counts model calls and tokens for one agent's step, beside Concordia and OASIS.

    make bench-tokens

No language model is run: every side gets scripted replies of the same length. Each peer is played
by the Python of its own environment, as they have no version of Python in common.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from bisect import bisect
from pathlib import Path

import with_townsim
from scenarios import NEIGHBOURS, ROUNDS, USERS, Call
from tokenizers import Tokenizer

FRAME = "<|im_start|>{}\n{}<|im_end|>\n"
"""How a chat template wraps a message."""
HEAD = """
| {} | Calls | Of them a game master's | Tokens in | Of them new | Tokens out |
|---|---|---|---|---|---|"""


def peer(python, script):
    """A peer's calls. It runs in an empty folder, as it may leave logs there."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "calls.json")
        command = [os.path.abspath(python), Path(__file__).resolve().with_name(script), out]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        setups = json.loads(out.read_bytes())
    return {label: [Call(*call) for call in calls] for label, calls in setups.items()}


def new_tokens(prompts):
    """The tokens after each prompt's longest start in common with an earlier one."""
    earlier, new = [], 0
    for prompt in prompts:
        at = bisect(earlier, prompt)
        nearest = earlier[max(0, at - 1) : at + 1]
        starts = [os.path.commonprefix([prompt, x]) for x in nearest]  # noqa: RUF071
        new += len(prompt) - max(map(len, starts), default=0)
        earlier.insert(at, prompt)
    return new


def row(label, calls, steps, tokenizer):
    texts = ("".join(FRAME.format(*message) for message in call.messages) for call in calls)
    prompts = [tokenizer.encode(text).ids for text in texts]
    counts = len(calls), sum(not call.is_agents for call in calls)
    replies = sum(len(tokenizer.encode(call.reply)) for call in calls)
    tokens = sum(map(len, prompts)), new_tokens(prompts), replies
    figures = [f"{x / steps:.1f}" for x in counts] + [f"{x / steps:,.0f}" for x in tokens]
    return f"| {label} | {' | '.join(figures)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concordia", metavar="PYTHON", help="a Python that has Concordia")
    parser.add_argument("--oasis", metavar="PYTHON", help="a Python that has OASIS")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    given = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(given.tokenizer)
    for title, agents, ours, python, script in (
        ("A meeting", len(NEIGHBOURS), with_townsim.meeting, given.concordia, "with_concordia.py"),
        ("A feed", USERS, with_townsim.feed, given.oasis, "with_oasis.py"),
    ):
        print(HEAD.format(f"{title} of {agents}, for each step"))
        for label, calls in (ours() | (peer(python, script) if python else {})).items():
            print(row(label, calls, agents * ROUNDS, tokenizer), flush=True)


if __name__ == "__main__":
    main()
