"""Decides whether a resting character wakes."""

from typing import Any

from townsim import protocol as p
from townsim.kernel.cells.tracebacks import error_text
from townsim.kernel.sessions import SessionState
from townsim.state.objects.tracker import Tracker
from townsim.state.objects.undo import Before, restore
from townsim.state.permissions.rights import WORLD
from townsim.state.records import Tracked, record_of
from townsim.state.schema import schema_of

_HEARD = "__heard__"


def reason_to_wake(session: SessionState, since: int, tracker: Tracker) -> str:
    """Why the character wakes, or nothing. `since` is the entry of its previous observation."""
    me: Any = session.rights.me
    spoken_to = me.spoken_to()
    if _last_spoken_to(session) > since if spoken_to is None else spoken_to:
        return "someone spoke to you"
    until = session.namespace.get(p.UNTIL)
    # An observation is not run again in a recovery, so the condition must leave no trace.
    before = session.namespace.copy()
    tracker.reach.by_names([p.UNTIL], session.namespace)
    try:
        return "your condition came true" if until is not None and until() else ""
    except Exception as error:
        return f"your condition failed with {type(error).__name__}: {error_text(error)}"
    finally:
        for node, _ in reversed(tracker.reach.own):
            restore(node, Before.of(node))
        session.namespace.clear()
        session.namespace.update(before)


def note_last_spoken_to(session: SessionState) -> None:
    """Call before a habit runs: a field knows only its last writer, which may be the habit."""
    session.namespace[_HEARD] = _last_spoken_to(session)


def _last_spoken_to(session: SessionState) -> int:
    """The latest entry in which another wrote one of the character's text or container fields."""
    assert session.rights.me is not None
    record = record_of(session.rights.me)
    entries = [
        writer.entry
        for field, writer in record.writers.items()
        if writer.author not in (session.name, WORLD.name)
        and field not in schema_of(type(record.entity)).hidden
        and issubclass(type(record.values[field]), str | Tracked)
    ]
    noted = session.namespace.get(_HEARD)
    return max([noted if type(noted) is int else 0, *entries])
