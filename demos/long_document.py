"""A document far larger than the context window is searched from code, with llm_query."""

import json
import random

from common import chosen_model

from townsim import Agent, Budget, Runtime, ScriptedModel

CONTEXT = 4_000
QUESTION = "In which years did the levee give way? It is worded in many ways."
BREACHES = {
    1871: "The levee gave way at dawn, and the mill stood in water.",
    1902: "Nothing was left of the levee below the bridge, and boats went down the high street.",
    1958: "The river came straight through the levee.",
}
SEARCH = """```python
entries = chronicle.split("\\n\\n")
near = [entry for entry in entries if "levee" in entry]
question = "Does this say that the levee failed?\\n"
failed = llm_query_batched([question + entry for entry in near], returns=bool)
finish([int(entry[:4]) for entry, yes in zip(near, failed) if yes])
```"""


def make_chronicle() -> str:
    rng = random.Random(0)
    news = ["Bread was dear.", "The fair drew a crowd.", "Frost came early.", "A barn was raised."]
    harmless = dict.fromkeys(range(1810, 2000, 25), "The levee was mown and found sound.")
    return "\n\n".join(
        f"{year}, week {week}. {' '.join(rng.choices(news, k=8))}"
        + (f" {(harmless | BREACHES).get(year, '')}" if week == 12 else "")
        for year in range(1800, 2000)
        for week in range(1, 53)
    )


def scripted(request) -> str:
    """Stands in for a model, both as the agent and as the reader of each passage."""
    if request.purpose == "query":
        return json.dumps({"value": "found sound" not in request.messages[0].content})
    return SEARCH


def main() -> None:
    chronicle = make_chronicle()
    with chosen_model(__doc__, "scripted") as model, Runtime("process") as rt:
        rt.inject("chronicle", chronicle, "The town's chronicle; blank lines part its entries")
        model = model or ScriptedModel(scripted)
        agent = Agent(
            "historian", model=model, runtime=rt, context=CONTEXT, budget=Budget(calls=60)
        )
        answer = agent.run(QUESTION, returns=list[int])
        print(f"The chronicle has about {len(chronicle) // 4:,} tokens; the window, {CONTEXT:,}.")
        print(f"Found: {answer.value}" if answer.ok else f"No answer: {answer.text!r}")
        print(f"Truth: {list(BREACHES)}")
        print(f"It took {answer.usage.calls} calls and {answer.usage.tokens:,} tokens.")


if __name__ == "__main__":
    main()
