"""What all sides share: the two scenarios, the scripted words, and the record of a model call."""

import json
import sys
from typing import NamedTuple

ROUNDS = 10
TOPIC = "The city should ban cars from its centre."

NEIGHBOURS = ["Ada", "Bo", "Cai", "Dara"]
PREMISE = f'Ada, Bo, Cai and Dara are neighbours. They have met to discuss a proposal: "{TOPIC}"'
GOAL = "Bring the others round to your view of the proposal."

USERS, FEED_SIZE = 20, 5
ABOUT = "A resident who cycles to work and has two children"


class Call(NamedTuple):
    """One request to a model. Tools and schemas are messages too, with their JSON as the text."""

    is_agents: bool
    """False for a game master's call."""
    messages: list[tuple[str, str]]
    reply: str


def sentence(number):
    """Every free reply. Its number keeps it apart, since a memory may drop what it already has."""
    return f"I counted {1000 + number} cars on our street today, so I think that we should try it."


def require(condition, problem):
    if not condition:
        sys.exit(f"The scenario was not played as intended: {problem}.")


def hand_over(setups):
    """Write each setup's calls to the file that the command line names."""
    with open(sys.argv[1], "w", encoding="utf-8") as file:
        json.dump(setups, file)
