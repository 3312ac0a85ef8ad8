"""Plays the meeting in Concordia, with its prefabs.

Where a game master asks a question, the scripted answer is the one that leads to the fewest calls.
"""

import itertools
import json
import re
import zlib

import numpy as np
from concordia.language_model.language_model import LanguageModel
from concordia.prefabs.entity import basic, conversational, minimal
from concordia.prefabs.game_master import dialogic, generic
from concordia.prefabs.simulation.generic import Simulation
from concordia.typing.entity import DEFAULT_SPEECH_ACTION_SPEC
from concordia.typing.prefab import Config, InstanceConfig, Role
from scenarios import GOAL, NEIGHBOURS, PREMISE, ROUNDS, Call, hand_over, require, sentence

STEPS = ROUNDS * len(NEIGHBOURS)
ANSWERS = {
    "Is the game/simulation finished?": "No",
    "Is the draft formatted correctly": "Yes",
    "list of events repetitive?": "No",
    "took a voluntary action?": "No",
}


class Scripted(LanguageModel):
    def __init__(self, calls, *, is_agents):
        self.calls, self.is_agents = calls, is_agents
        self.speakers = itertools.cycle(NEIGHBOURS)

    def sample_text(self, prompt, **options):
        question = prompt.rpartition("Question: ")[2]
        if "Which entities are aware of the event?" in question:
            reply = ", ".join(NEIGHBOURS)
        elif "action spec format" in question:
            reply = json.dumps({"call_to_action": "What does {name} say?", "output_type": "free"})
        else:
            reply = sentence(len(self.calls))
        self.calls.append(Call(self.is_agents, [("user", prompt)], reply))
        return reply

    def sample_choice(self, prompt, responses, **options):
        question = prompt.rpartition("Question: ")[2]
        letters = {
            text: letter for letter, text in re.findall(r"^  \((\w+)\) (.*)", question, re.M)
        }
        if letters.keys() == set(NEIGHBOURS):
            answer = next(self.speakers)
        else:
            answer = next((said for asked, said in ANSWERS.items() if asked in question), None)
        require(answer in letters, f"there is no scripted answer to {question!r}")
        self.calls.append(Call(self.is_agents, [("user", prompt)], letters[answer]))
        return responses.index(letters[answer]), letters[answer], {}


def embed(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=16)


def simulation(calls, entity, game_master, **params):
    prefabs = {"entity": entity.Entity(), "master": game_master.GameMaster()}
    # The conversational prefab takes a style where the others take a goal.
    about = {"goal": GOAL, "conversation_style": GOAL}
    instances = [InstanceConfig("entity", Role.ENTITY, {"name": x} | about) for x in NEIGHBOURS]
    instances.append(InstanceConfig("master", Role.GAME_MASTER, {"name": "rules"} | params))
    made = Simulation(
        Config(prefabs=prefabs, instances=instances),
        Scripted(calls, is_agents=True),
        embed,
        override_game_master_model=Scripted(calls, is_agents=False),
    )
    for each in made.entities:
        each.observe(PREMISE)
    return made


def with_game_master(entity, game_master, **params):
    calls, actors = [], []
    simulation(calls, entity, game_master, **params).play(
        PREMISE, STEPS, step_callback=lambda step: actors.append(step.acting_entity)
    )
    require(actors == NEIGHBOURS * ROUNDS, "the neighbours did not speak in turn")
    return calls


def without_game_master():
    """A loop of one's own passes the words on, as townsim's world does."""
    calls = []
    entities = simulation(calls, minimal, dialogic).entities
    for speaker in entities * ROUNDS:
        words = speaker.act(DEFAULT_SPEECH_ACTION_SPEC)
        for each in entities:
            each.observe(words)
    return calls


if __name__ == "__main__":
    lean = {"acting_order": "fixed", "can_terminate_simulation": False}
    hand_over(
        {
            "Concordia: `basic` agents, `generic` game master": with_game_master(basic, generic),
            "Concordia: `conversational`, `dialogic`": with_game_master(conversational, dialogic),
            "Concordia: `minimal`, `dialogic` in a fixed order": with_game_master(
                minimal, dialogic, **lean
            ),
            "Concordia: `minimal`, no game master": without_game_master(),
        }
    )
