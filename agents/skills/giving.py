"""Gives the user's skills to a runtime's agents, and lets them save their own."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.kernel.guard.policy import Place, absolute
from townsim.kernel.skills.helpers import SAVING
from townsim.runtime.bridges import bridge_of
from townsim.runtime.link import Link, raised

Skills = Place | Iterable[Place]


def give_skills(link: Link, session: str | None, skills: Skills, folder: Place | None) -> None:
    """These and the skills in `folder`, to one session or to all the characters."""
    single = isinstance(skills, str | os.PathLike) or not isinstance(skills, Iterable)
    places = [Path(absolute("skills", place)) for place in ([skills] if single else skills)]  # type: ignore[union-attr]
    if not places and folder is None:
        return
    from townsim.agents.skills.reading import find_skills, read_skills, warn

    saving = allow_saving(link, session, folder)
    documents = [] if saving is None else list(find_skills(saving))
    for place in reversed(places):
        if not place.exists():
            raise UsageError(f"there is no skill at {place}: it does not exist.")
        found = list(find_skills(place)) if place.is_dir() else [place]
        if not found and place.resolve() != saving:
            warn(place, "there is no SKILL.md in it, or in its folders")
        documents[:0] = found
    if loaded := read_skills(documents, _writable(link)):
        _send(link, loaded)
        _submit(link, p.OfferSkills(session, [skill.digest for skill in loaded]))


def allow_saving(link: Link, session: str | None, folder: Place | None) -> Path | None:
    if folder is None:
        return None
    from townsim.agents.skills.reading import read_skill
    from townsim.agents.skills.writing import write_skill

    place = Path(absolute("skill_folder", folder)).resolve()
    if any(place.is_relative_to(writable) for writable in _writable(link)):
        raise UsageError(f"cells can write any file in {place}. Choose another skill_folder.")
    if (place / "SKILL.md").exists():
        raise UsageError(f"{place} is a skill. The skill_folder is a folder of skills.")
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{place} cannot be the skill_folder: {error.strerror}.") from None
    later = weakref.proxy(link)

    def save(name: str, description: str, instructions: str, code: str) -> None:
        skill = read_skill(write_skill(place, name, description, instructions, code))
        _send(later, [skill])
        _submit(later, p.SkillSaved(session, skill.digest))

    # With no threads, skills that are saved in one round are recorded in the cells' order.
    bridge = bridge_of(SAVING, {"": save}, "", "", session, threads=False)
    link.switchboard.bridges[session, SAVING] = bridge
    _submit(link, p.OfferSkills(session, folder=str(place)))
    return place


def _writable(link: Link) -> list[str]:
    return [os.path.realpath(x) for x in (link.grants.workspace, *link.grants.write) if x]


def _send(link: Link, skills: list[p.Skill]) -> None:
    """Each skill is stored once, however many agents have it."""
    for skill in skills:
        if skill.digest not in link.skills_sent:
            _submit(link, p.Define(skills=[skill]))
            link.skills_sent.add(skill.digest)


def _submit(link: Link, entry: p.AnyEntry) -> None:
    if (failure := link.engine.submit([entry])[0].outcome.failure) is not None:
        raise raised(failure)
