"""Gives the user's skills to a runtime's agents, and writes the skills that agents save."""

import os
import shutil
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path

import yaml

from townsim import protocol as p
from townsim.agents.skills import load
from townsim.agents.skills.load import (
    BY_AN_AGENT,
    MAX_FILE,
    find_skills,
    read_skill,
    read_skills,
    warn,
)
from townsim.errors import UsageError
from townsim.kernel.guard.policy import absolute
from townsim.protocol.names import CODE_FILE, SAVING
from townsim.runtime.bridges import bridge_of
from townsim.runtime.client import KernelClient, raised
from townsim.state.codec.encoding import valid_text
from townsim.util import PathLike

MAX_SAVED = 1_000
"""Skills in one folder."""

Skills = PathLike | Iterable[PathLike]


def give_skills(
    client: KernelClient, session: str | None, skills: Skills, folder: PathLike | None
) -> None:
    """Give `skills`, and those in `folder`, to one session or (with None) to all characters."""
    single = isinstance(skills, str | os.PathLike) or not isinstance(skills, Iterable)
    places = [Path(absolute("skills", place)) for place in ([skills] if single else skills)]  # type: ignore[union-attr]
    if not places and folder is None:
        return
    saving = allow_saving(client, session, folder)
    documents = [] if saving is None else list(find_skills(saving))
    for place in reversed(places):
        if not place.exists():
            raise UsageError(f"there is no skill at {place}: it does not exist.")
        found = list(find_skills(place)) if place.is_dir() else [place]
        if not found and place.resolve() != saving:
            warn(place, "there is no SKILL.md in it, or in its folders")
        documents[:0] = found
    if loaded := read_skills(documents, _writable(client)):
        _send(client, loaded)
        _submit(client, p.OfferSkills(session, [skill.digest for skill in loaded]))


def allow_saving(client: KernelClient, session: str | None, folder: PathLike | None) -> Path | None:
    """Let a session's cells save skills in `folder`. Returns the folder's resolved path."""
    if folder is None:
        return None
    place = Path(absolute("skill_folder", folder)).resolve()
    if any(place.is_relative_to(writable) for writable in _writable(client)):
        raise UsageError(f"cells can write any file in {place}. Choose another skill_folder.")
    if (place / "SKILL.md").exists():
        raise UsageError(f"{place} is a skill. The skill_folder is a folder of skills.")
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{place} cannot be the skill_folder: {error.strerror}.") from None
    later = weakref.proxy(client)

    def save(name: str, description: str, instructions: str, code: str) -> None:
        skill = read_skill(write_skill(place, name, description, instructions, code))
        _send(later, [skill])
        _submit(later, p.SkillSaved(session, skill.digest))

    # With no threads, skills that are saved in one round are recorded in the cells' order.
    bridge = bridge_of(SAVING, {"": save}, "", "", session, threads=False)
    client.bridge(bridge, named=False)
    _submit(client, p.OfferSkills(session, folder=str(place)))
    return place


def write_skill(folder: Path, name: str, description: str, instructions: str, code: str) -> Path:
    """Write a skill whole or not at all, and never over another. Returns its SKILL.md.

    The name and the texts come from a cell, so they are checked.
    """
    description = load.one_line(description)
    if not load.is_standard(name):
        raise ValueError(f"a skill's name is {load.NAME_RULE}, such as 'count-words'")
    if not 0 < len(description) <= load.MAX_DESCRIPTION:
        raise ValueError(f"a skill's description has 1 to {load.MAX_DESCRIPTION:,} characters")
    if len(instructions) > load.MAX_INSTRUCTIONS or len(code) > MAX_FILE // 8:
        raise ValueError("the skill's instructions or code are too long")
    fields = {"name": name, "description": description}
    head = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=10**6)
    texts = {"SKILL.md": f"---\n{head}---\n\n{instructions}\n", CODE_FILE: f"{BY_AN_AGENT}\n{code}"}
    files = {file: valid_text(text).encode() for file, text in texts.items()}
    try:
        _publish(folder / name, files)
    except FileExistsError:
        raise FileExistsError(f"there is a skill {name!r} already. Choose another name") from None
    except OSError as error:
        raise OSError(f"the skill could not be saved: {error.strerror or error}") from None
    return folder / name / "SKILL.md"


def _publish(place: Path, files: dict[str, bytes]) -> None:
    if os.path.lexists(place):
        # A fork does again what its parent did.
        there = {file: (place / file).read_bytes() for file in files if (place / file).is_file()}
        if place.is_symlink() or there != files:
            raise FileExistsError
        return
    if len(os.listdir(place.parent)) >= MAX_SAVED:
        raise OSError(f"the folder has its limit of {MAX_SAVED:,} skills")
    draft = place.with_name(f".{uuid.uuid4().hex}")
    draft.mkdir()
    try:
        for file, data in files.items():
            (draft / file).write_bytes(data)
        draft.rename(place)  # fails if another process has just put a skill there
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _writable(client: KernelClient) -> list[str]:
    return [os.path.realpath(x) for x in (client.grants.workspace, *client.grants.write) if x]


def _send(client: KernelClient, skills: list[p.Skill]) -> None:
    """Each skill is stored once, however many agents have it."""
    for skill in skills:
        if skill.digest not in client.skills_sent:
            _submit(client, p.Define(skills=[skill]))
            client.skills_sent.add(skill.digest)


def _submit(client: KernelClient, entry: p.AnyEntry) -> None:
    if (failure := client.submit([entry])[0].outcome.failure) is not None:
        raise raised(failure)
