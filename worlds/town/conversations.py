"""Conversations of two residents, who answer each other in the rounds of one hour."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from townsim.worlds.town.diary import note
from townsim.worlds.town.talk import Remark, called
from townsim.worlds.town.ties import draw_together, shift

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

MAX_LINES = 6


class Conversation(NamedTuple):
    """One resident's side of its conversation in this hour."""

    partner: str
    lines: tuple[Remark, ...]
    is_over: bool


def add_line(speaker: Resident, listener: Resident, line: Remark, *, last: bool) -> bool:
    """Begin or continue their conversation. Returns whether it is over."""
    lines = (*speaker.conversation.lines, line) if speaker.conversation else (line,)
    is_over = last or len(lines) == MAX_LINES
    speaker.conversation = Conversation(listener.name, lines, is_over)
    listener.conversation = Conversation(speaker.name, lines, is_over)
    return is_over


def owes_answer(me: Resident, round: int = 0) -> bool:
    """Line n is answered in round n, so one who lets that round pass is not asked again."""
    talk = me.conversation
    if talk is None or talk.is_over:
        return False
    return talk.lines[-1].by != me.name and len(talk.lines) >= round


def pass_hour(town: Town) -> None:
    """Turn the hour's conversations into memories and ties."""
    spoken: list[Remark] = []
    pairs: list[tuple[Resident, Resident, bool]] = []
    for me in town.residents:
        if (talk := me.conversation) is None:
            continue
        me.conversation, other = None, called(town, talk.partner)
        if other is None:
            continue
        if words := " ".join(line.words for line in talk.lines if line.by != me.name):
            verb = "met" if me.ties.get(other.name) is None else "talked with"
            kind = "met" if verb == "met" else "talk"
            note(me, kind, f'You {verb} {other.name}, who said: "{words}"', other.name)
        else:
            note(me, "snub", f"{other.name} did not answer you.", other.name)
        if talk.lines[0].by == me.name:
            spoken.extend(talk.lines)
            pairs.append((me, other, len(talk.lines) > 1))
    for me, other, was_answered in pairs:
        if was_answered:
            draw_together(me, other, 1)
        else:
            shift(me, other, -1)
    if pairs:
        town.conversations += sum(was_answered for _, _, was_answered in pairs)
        town.speech = [*spoken, *town.speech]
