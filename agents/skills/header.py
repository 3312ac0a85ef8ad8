"""Reads a SKILL.md as people write it, which is not always as the standard has it."""

import re
from typing import NamedTuple

import yaml

from townsim.errors import UsageError
from townsim.state.scalars import valid_text

MAX_NAME = 64
MAX_DESCRIPTION = 1_024
MAX_SHOWN = 4_000
"""Characters of a description that breaks the standard's limit. The rest is cut."""
MAX_HEADER = 50_000
MAX_INSTRUCTIONS = 200_000
NAME_RULE = f"1 to {MAX_NAME} lowercase letters, digits and single hyphens"

_OPENING = re.compile(r"\s*-{3,}[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.{3})[^\S\n]*$", re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[^\S\n]*[:：]""", re.MULTILINE)
_DEEP = re.compile(r"(?:[\[{]\s*){30}|(?:[-?] +){30}")


class Header(NamedTuple):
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
