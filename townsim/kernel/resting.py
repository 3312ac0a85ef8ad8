"""Decides whether a resting character wakes."""

from typing import Any

from townsim.kernel import protocol as p
from townsim.kernel.explain import error_text
from townsim.kernel.keeper import Keeper
from townsim.kernel.sessions import Session
from townsim.state.rights import WORLD
from townsim.state.storage import Tracked, record_of

_HEARD = "__heard__"


def reason_to_wake(session: Session, since: int, keeper: Keeper) -> str:
    """Empty if it rests on. `since` is the entry of the character's previous observation."""
    me: Any = session.rights.me
    spoken_to = me.spoken_to()
    if _last_words(session) > since if spoken_to is None else spoken_to:
        return "someone spoke to you"
    until = session.namespace.get(p.UNTIL)
    # An observation is not run again in a recovery, so the condition must leave no trace.
    before = session.namespace.copy()
    keeper.reach([p.UNTIL])
    try:
        return "your condition came true" if until is not None and until() else ""
    except Exception as error:
        return f"your condition failed with {type(error).__name__}: {error_text(error)}"
    finally:
        keeper.roll_back(own_too=True)
        session.namespace.clear()
        session.namespace.update(before)


def note_words(session: Session) -> None:
    """Before a habit runs: a field knows only its last writer, and the habit may write to it."""
    session.namespace[_HEARD] = _last_words(session)


def _last_words(session: Session) -> int:
    """The latest entry in which someone else changed one of its text or container fields."""
    assert session.rights.me is not None
    record = record_of(session.rights.me)
    entries = [
        stamp.entry
        for field, stamp in record.writers.items()
        if stamp.author not in (session.name, WORLD.name)
        and issubclass(type(record.values[field]), str | Tracked)
    ]
    noted = session.namespace.get(_HEARD)
    return max([noted if type(noted) is int else 0, *entries])
