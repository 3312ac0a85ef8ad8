"""Writes a skill that an agent saves. All that it is given comes from a cell, and is checked."""

import os
import shutil
import uuid
from pathlib import Path

import yaml

from townsim.agents.skills import header
from townsim.agents.skills.reading import BY_AN_AGENT, MAX_FILE
from townsim.kernel.skills.shelf import CODE_FILE
from townsim.state.scalars import valid_text

MAX_SAVED = 1_000
"""Skills in one folder."""


def write_skill(folder: Path, name: str, description: str, instructions: str, code: str) -> Path:
    """Whole or not at all, and never over something else. Returns its SKILL.md."""
    description = header.one_line(description)
    if not header.is_standard(name):
        raise ValueError(f"a skill's name is {header.NAME_RULE}, such as 'count-words'")
    if not 0 < len(description) <= header.MAX_DESCRIPTION:
        raise ValueError(f"a skill's description has 1 to {header.MAX_DESCRIPTION:,} characters")
    if len(instructions) > header.MAX_INSTRUCTIONS or len(code) > MAX_FILE // 8:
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
