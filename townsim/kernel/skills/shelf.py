"""The skills that a kernel was sent, who may use which, and their files."""

import codecs
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from townsim.kernel import protocol as p
from townsim.kernel.skills.exports import Variable

CODE_FILE = "injection.py"
_PLAYERS = ""
"""Stands for all the characters of a simulation. No session has this name."""
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NO_OFFER = p.SkillOffer()


def text_of(data: bytes) -> str | None:
    """With `\\n` for line ends. None for what is not text in UTF-8, UTF-16 or Windows-1252."""
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    if not encodings and b"\0" in data:
        sample = data[:200]
        sides = {"utf-16-le": sample[1::2], "utf-16-be": sample[::2]}
        encodings = [name for name, high in sides.items() if high.count(0) > 8 + len(high) / 2]
    elif not encodings:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
        except UnicodeDecodeError:
            continue
        if "\0" not in text and (encoding != "cp1252" or not re.search("[\1-\b\x0e-\x1a]", text)):
            return re.sub(r"\r+\n|\r", "\n", text)
    return None


class Activation(NamedTuple):
    """A skill in one session."""

    name: str
    digest: str
    exports: list[Variable]
    loader: Any = None
    modules: Any = None
    """The loader's, which a checkpoint keeps here."""


class Shelf:
    def __init__(self) -> None:
        self.skills: dict[str, p.Skill] = {}
        """By digest. They come with the code, and so are in no checkpoint."""
        self.offers: dict[str, p.SkillOffer] = {}
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None

    def stock(self, skills: list[p.Skill]) -> None:
        self.skills.update((skill.digest, skill) for skill in skills)

    def offer(self, entry: p.OfferSkills) -> None:
        key = entry.session or _PLAYERS
        old = self.offers.get(key, _NO_OFFER)
        new = {self.skills[digest].name: digest for digest in entry.digests}
        self.offers[key] = p.SkillOffer(old.digests | new, entry.folder or old.folder)

    def spread(self, entry: p.SkillSaved) -> None:
        """To all who save in the same folder. It takes the place of none that they have."""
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
