"""A questionnaire: its typed items, its waves and whom it asks, from Python or from TOML."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from townsim.errors import UsageError
from townsim.orchestrator.experiments.plan import located, misfit, nearest, read_toml, table
from townsim.orchestrator.simulation.questions import ANSWER_TYPES, Question
from townsim.runs.answers import Wave

LAST = -1
"""The tick that stands for the last of each run."""
_MOST_POINTS = 20
"""A longer scale is described by its ends, and not point by point."""
_KEYS = ("items", "ticks", "agent")
_TYPE_KEYS = ("returns", "choices", "scale")


class Questionnaire(NamedTuple):
    """The items that are asked, the ticks at whose ends they are, and of whom."""

    items: dict[str, Question]
    ticks: list[int]
    agents: list[str]
    """Names or kinds of characters. An empty list means everyone."""

    def respondents(self, wave: Wave) -> list[str]:
        return [
            agent
            for agent, names in wave.respondents.items()
            if not self.agents or {agent, *names}.intersection(self.agents)
        ]


def questionnaire(given: Any, folder: Path, **changes: Any) -> Questionnaire:
    """From a table of its keys, or the path of a TOML file. `changes` replace keys, unless None."""
    if isinstance(given, str | PathLike):
        keys = read_toml(folder / Path(given).expanduser(), given, "questionnaire")
        with located(str(given)):
            return questionnaire(keys, folder, **changes)
    keys = table("a questionnaire", given) | {k: v for k, v in changes.items() if v is not None}
    _check_keys("", keys, _KEYS)
    if not (items := table("items", keys.get("items", {}))):
        raise UsageError('there are no items. Add one: items.mood = "How do you feel?"')
    ticks, agents = _listed(keys.get("ticks", LAST)), _listed(keys.get("agent", []))
    if not ticks or not all(type(tick) is int and tick >= LAST for tick in ticks):
        raise misfit("ticks", "a list of ticks from 0 up, with -1 for the last", keys["ticks"])
    agents = [each.__name__ if isinstance(each, type) else each for each in agents]
    if not all(isinstance(each, str) for each in agents):
        raise misfit("agent", "a list of characters' names or kinds", keys["agent"])
    questions = {}
    for name, item in items.items():
        with located(f"items.{name}"):
            questions[name] = _question(item)
    return Questionnaire(questions, ticks, agents)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _check_keys(what: str, keys: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in keys:
        if key not in known:
            raise UsageError(f"{key} is not a key{what}. {nearest(key, known)}")


def _question(item: Any) -> Question:
    if isinstance(item, str):
        return Question(item, str)
    if isinstance(item, tuple) and len(item) == 2:
        return Question(*item)
    if not isinstance(item, Mapping) or "question" not in item:
        if isinstance(item, Mapping):
            _check_keys(" of an item", item, ("question", *_TYPE_KEYS))
        raise misfit("an item", "a question, or a table with a question", item)
    _check_keys(" of an item", item, ("question", *_TYPE_KEYS))
    if len(item) > 2:
        raise UsageError(f"give only one of: {', '.join(_TYPE_KEYS)}.")
    if "choices" in item:
        return Question(item["question"], _choices(item["choices"]))
    if "scale" in item:
        return Question(item["question"], _scale(item["scale"]))
    returns = item.get("returns", str)
    if isinstance(returns, str) and returns not in ANSWER_TYPES:
        raise UsageError(f"returns cannot be {returns!r}. {nearest(returns, ANSWER_TYPES)}")
    return Question(item["question"], ANSWER_TYPES[returns] if type(returns) is str else returns)


def _choices(given: Any) -> Any:
    choices = _listed(given)
    if not all(type(choice) in (str, int) for choice in choices) or len(set(choices)) < 2:
        raise misfit("choices", "a list of two or more texts or whole numbers", given)
    return Literal[tuple(choices)]


def _scale(given: Any) -> Any:
    ends = _listed(given)
    if len(ends) != 2 or not all(type(x) in (int, float) for x in ends) or not ends[0] < ends[1]:
        raise misfit("scale", "its lowest and its highest number, such as [1, 7]", given)
    low, high = ends
    if not type(low) is type(high) is int:
        return Annotated[float, Field(ge=low, le=high)]
    if high - low < _MOST_POINTS:
        return Literal[tuple(range(low, high + 1))]
    return Annotated[int, Field(ge=low, le=high)]
