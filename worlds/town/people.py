"""Makes up residents, and fills in what a user's persona leaves open."""

import random
from collections.abc import Iterator
from itertools import count, cycle
from typing import Any, NamedTuple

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


def population(personas: list[dict[str, Any]], size: int) -> Iterator[dict[str, Any]]:
    """The fields of each resident: first the given personas, then made-up ones."""
    taken = {persona["name"].casefold() for persona in personas}
    names = (name for name in _names() if name.casefold() not in taken)
    # These cycles' lengths share no factor, so a combination is slow to recur.
    natures = cycle(random.sample(list(NATURES), len(NATURES)))
    ages = cycle(random.sample(range(19, 72), 53))
    wishes = cycle(random.sample(_WISHES, len(_WISHES)))
    for index, job, nature, wish in zip(
        range(size), cycle(WORKPLACES), natures, wishes, strict=False
    ):
        if index < len(personas):
            persona = personas[index]
        else:
            about = f"You are {next(ages)}. {NATURES[nature].description}"
            persona = {"name": next(names), "about": f"{about} You hope to {wish}."}
        yield _fields({"job": job, **persona}, nature, HOMES[index % 2])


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
        "about": "\n".join(filter(None, about)),
    }


def _take_place(persona: dict[str, Any], key: str) -> str | None:
    """A place that is not on the map, or not a home, stays in the persona as a detail."""
    place = place_called(persona.get(key, ""))
    if place is None or (key == "home" and place not in HOMES):
        return None
    del persona[key]
    return place
