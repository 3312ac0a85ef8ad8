"""Speech and notices: who is near enough to hear, and what is kept."""

from __future__ import annotations

import zlib
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from townsim import Refused

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

EARSHOT = 8
"""The most people that one resident sees, or is heard by."""
REMEMBERED = 4
"""Remarks that a resident keeps, and notices that the board holds."""
MAX_WORDS = 200
"""Characters in a remark or a notice."""


class Remark(NamedTuple):
    tick: int
    by: str
    words: str


def remark(speaker: Resident, words: str) -> Remark:
    return Remark(speaker.world.tick, speaker.name, one_line(words))


def one_line(words: str) -> str:
    """The words on one line, so that no one can forge a line of someone else's observation."""
    words = " ".join(words[: 10 * MAX_WORDS].split())
    if not words:
        raise Refused('give the words as text, such as "Good morning!"')
    return words if len(words) <= MAX_WORDS else words[: MAX_WORDS - 1] + "…"


def keep(remarks: list[Remark], latest: Remark) -> None:
    remarks.append(latest)
    if len(remarks) > REMEMBERED:
        del remarks[:-REMEMBERED]


def just_heard(me: Resident) -> list[Remark]:
    since = me.world.tick - 1
    return [each for each in me.heard if each.tick >= since]


def called(town: Town, name: str) -> Resident | None:
    return town.directory.get(name.strip().casefold())


def company(me: Resident) -> list[Resident]:
    """Those awake in the same place. In a throng, a few of them, found in constant time."""
    place = me.place
    crowd: list[Resident] = me.world.crowds[place]
    span = 4 * EARSHOT
    # Not drawn, so that the people whom a resident sees in this hour are those who hear it.
    start = zlib.crc32(f"{me.world.tick} {me.name!a}".encode()) % max(1, len(crowd) - span + 1)
    # A crowd keeps those who have left until the hour ends, and lists twice one who came back.
    near = dict.fromkeys(crowd[start : start + span])
    present = (r for r in near if r is not me and r.place == place and r.doing != "sleeping")
    return list(islice(present, EARSHOT))
