"""What happens to a resident, which its agent then remembers, and the end of each day."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from townsim.worlds.town.clock import hour_of

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident

KEPT = 12
"""Events that a diary holds. They must last until the resident next observes, as after a rest."""
IMPORTANCE = {
    "talk": 4,
    "snub": 5,
    "met": 5,
    "invited": 7,
    "storm": 7,
    "thought": 8,
    "party": 8,
    "missed": 8,
    "levee": 9,
    "flood": 10,
    "let down": 10,
}
"""The importance of each kind of event. A table saves the model call that would rate each one."""
DUSK, MIDNIGHT, DAWN = 21, 23, 4
"""The first and last hours in which to reflect, and the hour in which the day's plan lapses."""


class Event(NamedTuple):
    tick: int
    kind: str
    text: str
    who: str = ""


def note(me: Resident, kind: str, text: str, who: str = "") -> None:
    diary = me.diary
    diary.append(Event(me.world.tick, kind, text, who))
    if len(diary) > KEPT:
        older = diary[: KEPT // 2]
        del diary[min(range(len(older)), key=lambda index: IMPORTANCE[older[index].kind])]


def highlights(me: Resident) -> list[Event]:
    """The day's three most important events, the greatest first."""
    since = me.world.tick - (hour_of(me.world.tick) - DAWN) % 24
    today = [event for event in me.diary if event.tick >= since and event.kind != "thought"]
    return sorted(today, key=lambda event: (IMPORTANCE[event.kind], event.tick), reverse=True)[:3]


def may_reflect(me: Resident) -> bool:
    return DUSK <= hour_of(me.world.tick) <= MIDNIGHT and not me.thought
