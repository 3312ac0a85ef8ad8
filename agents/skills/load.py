"""Finds skills in folders and reads their files, without running anything in them.

A SKILL.md is read as people write it, which is not always as the standard has it.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.kernel.serialization.modules import known_keys
from townsim.kernel.skills.registry import text_of
from townsim.protocol.names import CODE_FILE
from townsim.state.codec.encoding import valid_text

MAX_NAME = 64
MAX_DESCRIPTION = 1_024
MAX_SHOWN = 4_000
"""Characters of a description that breaks the standard's limit. The rest is cut."""
MAX_HEADER = 50_000
MAX_INSTRUCTIONS = 200_000
NAME_RULE = f"1 to {MAX_NAME} lowercase letters, digits and single hyphens"
MAX_FILE = 10 * 10**6
MAX_SKILL = 50 * 10**6
"""Bytes in all the files of one skill."""
MAX_FILES = 2_000
MAX_DEPTH = 3
"""Levels beneath a folder in which skills are looked for."""
BY_AN_AGENT = "# An agent wrote this. While this line is here, it is checked and run like a cell."
_NEVER_SENT = ("__pycache__", "node_modules", "venv")

_OPENING = re.compile(r"\s*-{3,}[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.{3})[^\S\n]*$", re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[^\S\n]*[:：]""", re.MULTILINE)
_DEEP = re.compile(r"(?:[\[{]\s*){30}|(?:[-?] +){30}")


log = logging.getLogger("townsim.skills")


class Header(NamedTuple):
    """The parts of a SKILL.md, with warnings about where it departs from the standard."""

    name: str
    description: str
    instructions: str
    warnings: list[str]


def is_standard(name: str) -> bool:
    return len(name) <= MAX_NAME and bool(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name))


def one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", valid_text(text)).split())


def read_header(text: str, folder: str) -> Header:
    opening = _OPENING.match(text)
    closing = opening and _CLOSING.search(text, opening.end())
    if not (opening and closing):
        raise UsageError("it must begin with a name and a description between two lines of ---")
    head, instructions = text[opening.end() : closing.start()], text[closing.end() :].strip()
    if len(head) > MAX_HEADER or _DEEP.search(head):
        raise UsageError(f"its front matter is nested too deeply or over {MAX_HEADER:,} characters")
    if len(instructions) > MAX_INSTRUCTIONS:
        raise UsageError(f"its instructions are over {MAX_INSTRUCTIONS:,} characters")
    fields = _fields(head)
    name, description = (_text(key, fields.get(key, "")) for key in ("name", "description"))
    if not description:
        raise UsageError("it has no description")
    warnings = []
    if not name:
        warnings.append("it has no name, and goes by its folder's")
    elif name != folder:
        warnings.append(f"its name, {name!r:.80}, is not its folder's")
    if name and not is_standard(name):
        warnings.append(f"a name should be {NAME_RULE}")
    if len(description) > MAX_DESCRIPTION:
        cut = f", and is cut at {MAX_SHOWN:,}" if len(description) > MAX_SHOWN else ""
        warnings.append(f"its description is over {MAX_DESCRIPTION:,} characters{cut}")
    name = (name or one_line(folder))[: 4 * MAX_NAME]
    return Header(name, description[:MAX_SHOWN], instructions, warnings)


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"its {key} is not text. Put it in quotes")
    return "" if value in ("~", "null") else one_line(value)


def _yaml(text: str) -> object:
    """Every scalar stays text, so that `name: 2048` and `name: no` are names."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return None


def _fields(head: str) -> dict[str, object]:
    """YAML where it is that. The two fields that matter are also read one by one."""
    whole = _yaml(head)
    fields = {str(k).lower(): v for k, v in whole.items()} if isinstance(whole, dict) else {}
    keys = list(_KEY.finditer(head))
    for match, end in zip(keys, [*(k.start() for k in keys[1:]), len(head)], strict=False):
        key, raw = match[1].lower(), head[match.end() : end].expandtabs(2)
        if key not in ("name", "description"):
            continue
        plain = re.sub(r"(?m)^#.*", "", raw).strip()
        # As in "rated #1", where YAML would see a comment.
        if re.match(r"[^\"'|>#].* #\S", plain, re.DOTALL) and key == "description":
            fields[key] = plain
        elif not isinstance(whole, dict) or key not in fields:
            fields[key] = _alone(key, raw, plain)
    return fields


def _alone(key: str, raw: str, plain: str) -> object:
    parsed = _yaml(f"{key}: {raw}")
    if isinstance(parsed, dict) and list(parsed) == [key] and isinstance(parsed[key], str):
        return parsed[key]
    closer = {"[": "]", "{": "}", '"': '"', "'": "'"}.get(plain[:1])
    if closer and closer not in plain[1:]:
        raise UsageError(f"its {key} is not valid YAML: the {plain[0]} is never closed")
    if closer in ('"', "'") and plain.endswith(closer):
        return plain[1:-1]
    return re.sub(r"^[|>][-+]?\s*\n", "", plain)


def warn(place: Path, message: str) -> None:
    log.warning("Skill %r: %s.", str(place), message.removesuffix("."))


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_SENT


def find_skills(place: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The SKILL.md of each skill in or beneath `place`."""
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
    """Read one skill. Code in a `writable` place is untrusted, as a cell may have written it."""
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
