"""Finds skills in folders and reads their files. Nothing in them is run."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from townsim.agents.skills.header import read_header
from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.kernel.modules import known_keys
from townsim.kernel.skills.shelf import CODE_FILE, text_of
from townsim.state.scalars import valid_text

log = logging.getLogger("townsim.skills")

MAX_FILE = 10 * 10**6
MAX_SKILL = 50 * 10**6
"""Bytes in all the files of one skill."""
MAX_FILES = 2_000
MAX_DEPTH = 3
"""Levels beneath a folder in which skills are looked for."""
BY_AN_AGENT = "# An agent wrote this. While this line is here, it is checked and run like a cell."
_NEVER_SENT = ("__pycache__", "node_modules", "venv")


def warn(place: Path, message: str) -> None:
    log.warning("Skill %r: %s.", str(place), message.removesuffix("."))


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_SENT


def find_skills(place: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The SKILL.md of each."""
    try:
        inside = sorted(path for path in place.iterdir() if _wanted(path.name))
        own = [path for path in inside if path.name.lower() == "skill.md"]
        folders = [path for path in inside if depth and not own and path.is_dir()]
    except OSError as error:
        warn(place, f"skipped, as it cannot be read: {error.strerror}")
        return
    yield from own[:1]
    for folder in folders:
        yield from find_skills(folder, depth - 1)


def _read(path: Path, root: Path, room: int) -> bytes:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise UsageError("it is a link that leads out of the skill's folder")
    if not real.is_file():
        raise UsageError("it is not an ordinary file")
    try:
        if (size := real.stat().st_size) > MAX_FILE:
            raise UsageError(f"it is larger than {MAX_FILE // 10**6} MB")
        if size > room:
            raise UsageError(f"a skill's files may have {MAX_SKILL // 10**6} MB in all")
        data = real.read_bytes()
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}") from None
    for key in known_keys():
        data = data.replace(key.encode(errors="replace"), b"<key removed>")
    return data


def _files(root: Path, document: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    room = MAX_SKILL
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(filter(_wanted, folders))
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for name in sorted(filter(_wanted, [*names, *links]), key=lambda x: (x != CODE_FILE, x)):
            path = Path(folder, name)
            relative = valid_text(path.relative_to(root).as_posix())
            if relative == document:
                continue
            if len(files) == MAX_FILES:
                warn(root, f"only its first {MAX_FILES:,} files are used")
                return files
            try:
                files[relative] = _read(path, root, room)
                room -= len(files[relative])
            except UsageError as error:
                if relative == CODE_FILE:
                    raise UsageError(f"its {CODE_FILE} cannot be used: {error}") from None
                warn(root, f"{relative!r} is left out, as {error}")
    return files


def read_skill(document: Path, writable: Sequence[str] = ()) -> p.Skill:
    """Code in a `writable` place may be a cell's work, whatever it says of itself."""
    root = document.parent.resolve()
    text = text_of(_read(document, root, MAX_FILE))
    if text is None:
        raise UsageError("it is not text. Save it as UTF-8")
    header = read_header(text, document.parent.name)
    files = _files(root, document.name)
    untrusted = BY_AN_AGENT in (text_of(files.get(CODE_FILE, b"")) or "")
    real_code = Path(os.path.realpath(root / CODE_FILE))
    exposed = (real_code.is_relative_to(x) or Path(x).is_relative_to(root) for x in writable)
    if CODE_FILE in files and not untrusted and any(exposed):
        untrusted = True
        header.warnings.append("cells may write in its folder, so its code is checked like theirs")
    for warning in header.warnings:
        warn(root, warning)
    skill = p.Skill("", header.name, header.description, header.instructions, files, untrusted)
    skill.digest = hashlib.sha256(p.encode(skill)).hexdigest()[:32]
    return skill


def read_skills(documents: Sequence[Path], writable: Sequence[str]) -> list[p.Skill]:
    skills: dict[str, p.Skill] = {}
    for document in dict.fromkeys(documents):
        try:
            skill = read_skill(document, writable)
        except UsageError as error:
            warn(document, f"skipped, as {error}")
            continue
        first = skills.setdefault(skill.name, skill)
        if first.untrusted and not skill.untrusted:  # an agent must not stand in for the user
            skills[skill.name] = skill
            warn(document, f"it is used in place of an agent's skill named {skill.name!r}")
        elif first != skill:
            warn(document, f"skipped, as there is already a skill named {skill.name!r}")
    return list(skills.values())
