"""Counts the calls and tokens of a resident's day. The replies are scripted, and no model is run.

A rule-based town is played first. Each of its cells is then the reply to that resident's next
prompt, after a sentence of thought. It needs `pip install 'tokenizers<1'`.
"""

import argparse
import tempfile
from collections import defaultdict, deque
from functools import cache
from statistics import fmean

from tokenizers import Tokenizer

from townsim import ScriptedModel, Simulation
from townsim.worlds.town import Town

RESIDENTS, DAYS = 25, 2
THOUGHT = "Given the hour, my plans and the people around me, this seems the best thing to do now."
SUMMARY = "I have worked, eaten and talked with my neighbours, and I mean to go on so. " * 10
FRAME = "<|im_start|>{}\n{}<|im_end|>\n"
"""How a chat template wraps a message."""


def play(model, on_tick=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        Simulation(
            Town, agents=RESIDENTS, model=model, backend="inline", out=f"{folder}/town.db"
        ) as sim,
    ):
        sim.at(30, 'town.weather = "storm_warning"')
        return sim.run(24 * DAYS, on_tick=on_tick)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    tokenizer = Tokenizer.from_pretrained(parser.parse_args().tokenizer)

    @cache
    def tokens(role, text):
        return len(tokenizer.encode(FRAME.format(role, text)))

    cells, replies = defaultdict(deque), []
    ruled = play(None, lambda report: [cells[c.author].append(c.code) for c in report.cells])

    def reply(request):
        if request.purpose == "summary":
            replies.append(SUMMARY)
        else:
            replies.append(f"{THOUGHT}\n```python\n{cells[request.agent].popleft()}\n```")
        return replies[-1]

    model = ScriptedModel(reply)
    if play(model).metrics != ruled.metrics:
        raise SystemExit("The scripted town did not live as the rule-based one did.")

    sizes, repeated, latest = [], 0, {}
    for request in model.requests:
        messages = [(message.role, message.content) for message in request.messages]
        sizes.append(sum(tokens(*message) for message in messages))
        for message, before in zip(messages, latest.get(request.agent, []), strict=False):
            if message != before:
                break
            repeated += tokens(*message)
        latest[request.agent] = messages
    days = RESIDENTS * DAYS
    print(f"A prompt: {fmean(sizes):,.0f} tokens on average, and {max(sizes):,} at most")
    print(f"A resident's day: {len(sizes) / days:.1f} calls, {sum(sizes) / days:,.0f} tokens in")
    print(f"  and {sum(tokens('assistant', text) for text in replies) / days:,.0f} out")
    print(f"Repeated from the start of the resident's last prompt: {repeated / sum(sizes):.0%}")


if __name__ == "__main__":
    main()
