"""Makes up residents with their households and pasts, and fills in what a persona leaves open."""

import random
import re
from collections.abc import Iterator
from itertools import count, cycle, permutations
from typing import Any, NamedTuple

from townsim import UsageError
from townsim.worlds.town.story import listed
from townsim.worlds.town.streets import HOMES, place_called


class Nature(NamedTuple):
    """A temperament: words for a model, and numbers for the rule-based routine."""

    description: str
    talk: float
    courage: float
    rises: int
    haunt: str
    saying: str


NATURES = {
    "warm": Nature("You are warm and love company.", 0.5, 1.1, 7, "Tavern", "Good to see you!"),
    "steady": Nature("You are calm and dependable.", 0.2, 1.3, 6, "Park", "One thing at a time."),
    "nosy": Nature("You cannot keep a secret.", 0.6, 0.7, 7, "Square", "So, what's the news?"),
    "shy": Nature("You are shy but loyal.", 0.1, 1.0, 6, "Docks", "Oh. Hello."),
    "bold": Nature("You are bold and act first.", 0.35, 1.6, 6, "Tavern", "Race you to the Docks!"),
    "anxious": Nature("You worry a lot.", 0.3, 0.4, 7, "Square", "Is the river higher today?"),
    "dreamy": Nature("You are a dreamer, often late.", 0.25, 0.8, 8, "Park", "Look at that sky."),
    "gruff": Nature("You grumble, but you help.", 0.2, 1.2, 6, "Docks", "It was better before."),
}
WORKPLACES = {
    "baker": "Bakery",
    "fisher": "Docks",
    "teacher": "School",
    "farmer": "Farm",
    "innkeeper": "Tavern",
    "grocer": "Market",
    "musician": "Square",
    "gardener": "Park",
    "boatbuilder": "Docks",
    "clerk": "Hall",
    "miller": "Bakery",
}
_WISHES = (
    "save up for a boat",
    "be elected mayor",
    "make one true friend",
    "write the town's history",
    "see the sea",
    "be the best at your trade",
    "make up with an old rival",
    "open a shop of your own",
    "be asked for advice",
    "fall in love",
    "live quietly",
    "know everyone by name",
    "be remembered for a brave deed",
)
_HOUSEHOLDS = (
    (("partner", 0), ("partner", 3)),
    (("parent", 30), ("parent", 27), ("child", 0)),
    (("lodger", 12),),
    (("sibling", 5), ("sibling", 9)),
    (("parent", 26), ("child", 0)),
    (("partner", 28), ("partner", 30)),
    (("housemate", 0), ("housemate", 2), ("housemate", 6)),
)
"""Each member's role, and the years that it has more than the household's base age."""
_PASTS = (
    "Your family has lived here for five generations.",
    "You came from the city to start again.",
    "You lost all that you owned in the last flood.",
    "You left at sixteen, and came back last spring.",
    "You learnt your trade from your grandmother.",
    "You were a sailor until you were shipwrecked.",
    "You are still paying off your father's debts.",
    "You once pulled a child from the river.",
    "You only meant to stay for one summer.",
)
_FRIENDSHIPS = (
    "You and {} have been friends since school.",
    "You and {} became friends in a hard winter.",
    "You and your friend {} share a leaky boat.",
)
_QUARRELS = (
    "You and {} fell out over a loan.",
    "You and {} have not been on good terms since the election.",
    "You and {} each blame the other for a fire.",
)
# How close people feel at the start.
_FAMILY, _OLD_FRIEND, _WORKMATE, _RIVAL = 7, 4, 1, -3
_FIRST_NAMES = (
    "Ada Bruno Chen Dara Emil Farah Gus Hana Ivo Jun Kofi Lena Mateo Nia Omar Priya Quinn Rosa "
    "Sami Tove Uma Viktor Wren Ximena Yusuf Zoe Anil Bea Cyrus Dot Eshe Finn Greta Hugo Ines Jonas"
)
_SURNAMES = (
    "Alder Brook Costa Diaz Eze Frost Gill Haas Ito Jain Kaya Lund Moss Novak Okoro Park Reed Sato "
    "Toth Ueda Vega Wolf Yang Zima"
)


def _names() -> Iterator[str]:
    first_names = _FIRST_NAMES.split()
    yield from first_names
    for generation in count(1):
        suffix = f" {generation}" if generation > 1 else ""
        for surname in _SURNAMES.split():
            yield from (f"{name} {surname}{suffix}" for name in first_names)


def population(personas: list[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    """The fields of each resident: first the given personas, then made-up ones.

    A given persona gets no past or family that its author did not write.
    """
    taken = {persona["name"].casefold() for persona in personas}
    personas = personas[:size]
    names = (name for name in _names() if name.casefold() not in taken)
    # These cycles' lengths share no factor, so a combination is slow to recur.
    natures = cycle(random.sample(list(NATURES), len(NATURES)))
    pasts = cycle(random.sample(_PASTS, len(_PASTS)))
    wishes = cycle(random.sample(_WISHES, len(_WISHES)))
    people = []
    for index, job, nature, wish in zip(
        range(size), cycle(WORKPLACES), natures, wishes, strict=False
    ):
        if index < len(personas):
            persona = personas[index]
        else:
            about = f"{NATURES[nature].description} {next(pasts)} You hope to {wish}."
            persona = {"name": next(names), "about": about}
        people.append(_fields({"job": job, **persona}, nature, HOMES[index % 2]))
    _link_workmates(people)
    if any("lives with" in persona for persona in personas):
        _link_housemates(people[: len(personas)], personas)
    made_up = people[len(personas) :]
    for number, home in enumerate(HOMES):
        _form_households([each for each in made_up if each["home"] == home], first=number)
    _pair_off(random.sample(made_up, len(made_up)), _FRIENDSHIPS, _OLD_FRIEND)
    _pair_off(random.sample(made_up, len(made_up) // 3), _QUARRELS, _RIVAL)
    return people


def _housemates_of(persona: dict[str, Any]) -> list[str]:
    return [name.strip().casefold() for name in re.split("[,;、，]", persona.get("lives with", ""))]


def _link_housemates(people: list[dict[str, Any]], personas: list[dict[str, Any]]) -> None:
    """Join the given personas who name each other. Those with no home given join the rest."""
    import networkx

    graph: networkx.Graph[int] = networkx.Graph()
    index_of = {each["name"].casefold(): index for index, each in enumerate(people)}
    for index, persona in enumerate(personas):
        graph.add_edges_from((index, index_of[x]) for x in _housemates_of(persona) if x in index_of)
    for group in map(sorted, networkx.connected_components(graph)):
        housed = [
            index for index in group if place_called(personas[index].get("home", "")) in HOMES
        ]
        homes = {people[index]["home"] for index in housed or group[:1]}
        if len(homes) > 1:
            names = listed([people[index]["name"] for index in group])
            raise UsageError(f"{names} live together, but their personas give different homes.")
        [home] = homes
        for one, other in permutations((people[index] for index in group), 2):
            one["home"] = one["place"] = home
            one["household"][other["name"]], one["ties"][other["name"]] = "housemate", _FAMILY


def _link_workmates(people: list[dict[str, Any]]) -> None:
    """Each knows the one before and the one after it at its workplace."""
    latest: dict[str, dict[str, Any]] = {}
    for one in people:
        if other := latest.get(one["workplace"]):
            one["ties"][other["name"]] = other["ties"][one["name"]] = _WORKMATE
        latest[one["workplace"]] = one


def _form_households(neighbours: list[dict[str, Any]], first: int) -> None:
    waiting = iter(neighbours)
    for roles in cycle(_HOUSEHOLDS[3 * first :] + _HOUSEHOLDS[: 3 * first]):
        members = list(zip(roles, waiting, strict=False))
        if not members:
            return
        age = random.randint(19, 41)
        for (_, older_by), one in members:
            one["about"] = f"You are {age + older_by}. {one['about']}"
        for ((mine, _), one), ((theirs, _), other) in permutations(members, 2):
            role = "partner" if mine == theirs == "parent" else theirs
            one["household"][other["name"]], one["ties"][other["name"]] = role, _FAMILY


def _pair_off(people: list[dict[str, Any]], stories: tuple[str, ...], closeness: int) -> None:
    for pair, story in zip(zip(people[::2], people[1::2], strict=False), cycle(stories)):
        if pair[0]["ties"].get(pair[1]["name"], 0) <= _WORKMATE:
            for one, other in permutations(pair):
                one["about"] += f" {story.format(other['name'])}"
                one["ties"][other["name"]] = closeness


def _fields(persona: dict[str, Any], nature: str, usual_home: str) -> dict[str, Any]:
    name, job = persona.pop("name"), persona.pop("job")
    if (known := job.casefold().rstrip(".")) in WORKPLACES:
        job = known
    coins = persona.pop("money", random.randint(15, 45))
    home = _take_place(persona, "home") or usual_home
    workplace = _take_place(persona, "workplace") or WORKPLACES.get(job, "Square")
    about = [persona.pop("about", ""), *(f"{key}: {value}" for key, value in persona.items())]
    return {
        "name": name,
        "job": job,
        "home": home,
        "workplace": workplace,
        "place": home,
        "coins": coins,
        "hunger": random.randint(25, 65),
        "energy": random.randint(80, 100),
        "nature": nature,
        "household": {},
        "ties": {},
        "about": "\n".join(filter(None, about)),
    }


def _take_place(persona: dict[str, Any], key: str) -> str | None:
    """A place that is not on the map, or not a home, stays in the persona as a detail."""
    place = place_called(persona.get(key, ""))
    if place is None or (key == "home" and place not in HOMES):
        return None
    del persona[key]
    return place
