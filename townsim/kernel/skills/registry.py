"""The skills that a kernel was sent: their files, their exports, and who may use which."""

import keyword
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.state.codec.encoding import valid_text

_PLAYERS = ""
"""Stands for all the characters of a simulation. No session has this name."""
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOTHING_OFFERED = p.SkillOffer()


# What a skill's code lists in `  exports  `


@dataclass(eq=False)
class Variable:
    """An object for the agent, under this name."""

    name: str
    value: Any = None
    description: str | None = None


class Function(Variable):
    """A function for the agent. Without a description, its docstring describes it."""

    # CaveAgent's skills may pass options for the layout of its prompt, which ours does not have.
    def __init__(
        self, func: Callable[..., Any], description: str | None = None, include_doc: bool = True
    ) -> None:
        if not callable(func) or not hasattr(func, "__name__"):
            raise UsageError(f"Function takes a named function. For {func!r:.60}, use Variable.")
        super().__init__(func.__name__, func, description)


class Type(Variable):
    """A class for the agent. Without a description, its docstring describes it."""

    def __init__(
        self,
        value: type,
        description: str | None = None,
        include_schema: bool = True,
        include_doc: bool = True,
    ) -> None:
        if not isinstance(value, type):
            raise UsageError(f"Type takes a class. For {value!r:.60}, use Variable.")
        super().__init__(value.__name__, value, description)


def exports_of(scope: dict[str, Any]) -> list[Variable]:
    listed = scope.get("__exports__")
    if not isinstance(listed, list | tuple):
        raise UsageError("it must list what it gives, as in __exports__ = [a_function, A_VALUE].")
    return [_checked(x if isinstance(x, Variable) else _named(x, scope)) for x in listed]


def _named(value: Any, scope: dict[str, Any]) -> Variable:
    """A plain object goes by the name that the module has for it."""
    if type(value) is str and value in scope:
        return Variable(value, scope[value])
    own = getattr(value, "__name__", None) if callable(value) else None
    names = [name for name, held in scope.items() if held is value and not name.startswith("__")]
    if isinstance(own, str) and (own in names or not names):
        return Variable(own, value)
    names = [name for name in names if not name.startswith("_")] or names
    if len(names) != 1:
        has = f"the names {' and '.join(names)}" if names else "no name"
        raise UsageError(f"the export {value!r:.40} has {has}. Use Variable(name, value).")
    return Variable(names[0], value)


def _checked(export: Variable) -> Variable:
    name = export.name
    usable = type(name) is str and name.isidentifier() and not keyword.iskeyword(name)
    if not usable or name.startswith("__") or name == "me":
        raise UsageError(f"{name!r} cannot be an export's name. Use Variable(name, value).")
    return Variable(name, export.value, valid_text(str(export.description or "")))


# Skills and their files


class Activation(NamedTuple):
    """A skill as it is active in one session."""

    name: str
    digest: str
    exports: list[Variable]
    loader: Any = None
    modules: Any = None
    """The loader's modules, held here so that a checkpoint saves them."""


class SkillRegistry:
    """A kernel's skills, and which of them each session is offered."""

    def __init__(self) -> None:
        self.skills: dict[str, p.Skill] = {}
        """Every skill, by digest. Skills come with the user's code, so no checkpoint has them."""
        self.offers: dict[str, p.SkillOffer] = {}
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None

    def add(self, skills: list[p.Skill]) -> None:
        self.skills.update((skill.digest, skill) for skill in skills)

    def offer(self, entry: p.OfferSkills) -> None:
        key = entry.session or _PLAYERS
        old = self.offers.get(key, _NOTHING_OFFERED)
        new = {self.skills[digest].name: digest for digest in entry.digests}
        self.offers[key] = p.SkillOffer(old.digests | new, entry.folder or old.folder)

    def share_saved(self, entry: p.SkillSaved) -> None:
        """Offer a saved skill to all who save in its folder, unless they have one of that name."""
        folder = self.offers[entry.session or _PLAYERS].folder
        for key, old in self.offers.items():
            if old.folder == folder and (name := self.skills[entry.digest].name) not in old.digests:
                self.offers[key] = p.SkillOffer(old.digests | {name: entry.digest}, folder)

    def _offers_to(self, session: str, plays: bool) -> list[tuple[str, p.SkillOffer]]:
        keys = (_PLAYERS, session) if plays else (session,)
        return [(key, self.offers[key]) for key in keys if key in self.offers]

    def offered(self, session: str, plays: bool) -> dict[str, p.Skill]:
        pairs = (x for _, offer in self._offers_to(session, plays) for x in offer.digests.items())
        return {name: self.skills[digest] for name, digest in pairs}

    def savers(self, session: str, plays: bool) -> list[str | None]:
        """For whom the host keeps a folder that this session may save in, the nearest last."""
        return [key or None for key, offer in self._offers_to(session, plays) if offer.folder]

    def prompt_lines(self, session: str, plays: bool) -> list[str]:
        lines = []
        if skills := self.offered(session, plays):
            lines.append(
                "def activate_skill(name: str) -> str  # If one of these skills suits your task, "
                "call this first. You are then shown its instructions, and given its functions."
            )
            lines.extend(f"    # {skill.name!r}: {skill.description}" for skill in skills.values())
        if self.savers(session, plays):
            lines.append(
                "def save_skill(function, name: str, description: str, instructions: str = '')  "
                "# Keep a function that you wrote, for other agents. Name it like 'count-words'."
            )
        return lines

    @property
    def root(self) -> str:
        """Where files have been unpacked, if any have."""
        return "" if self._unpacked is None else os.path.realpath(self._unpacked.name)

    def make_root(self) -> str:
        self._unpacked = self._unpacked or tempfile.TemporaryDirectory(prefix="skills-")
        return self.root

    def unpack(self, skill: p.Skill) -> Path:
        """A temporary copy of the skill's folder, for code that looks beside its `__file__`."""
        folder = Path(self.make_root(), skill.digest)
        for name, data in skill.files.items():
            path = folder / name
            inside = ".." not in path.parts and path.is_relative_to(folder)
            if inside and not (path.is_file() and path.read_bytes() == data):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return folder

    def close(self) -> None:
        if self._unpacked is not None:
            self._unpacked.cleanup()


def text_of(data: bytes) -> str | None:
    """A file's text, with Unix line ends. None if it is not UTF-8, UTF-16 or Windows-1252."""
    text = data.decode(errors="replace")
    if "\ufffd" in text or "\0" in text:  # plain UTF-8 spares a kernel the import
        import chardet

        guess = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)
        if guess["encoding"] is None:
            return None
        try:
            text = data.decode(guess["encoding"])
        except UnicodeDecodeError:
            return None
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")
