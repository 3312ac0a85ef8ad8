"""A journal entry as a row, and back."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from townsim.kernel import protocol as p
from townsim.kernel.kernel import author_of
from townsim.runs.database import to_json
from townsim.runtime.journal import Logged
from townsim.state.changes import NO_CHANGES, ChangeSet

Query = Callable[..., list[Any]]
_PAGE = 500
_COLUMNS = "number, output, effects, outcome, message"

decode_effects = msgspec.json.Decoder(ChangeSet).decode


def row_of(logged: Logged, tick: int) -> tuple[Any, ...]:
    entry, outcome = logged.entry, logged.outcome
    text, value = getattr(entry, "source", ""), outcome.value
    # What only the tick in progress needs is kept apart, and not for long.
    if isinstance(value, p.Briefing):
        text, value = value.observation, p.Briefing(routine=value.routine)
    elif isinstance(value, p.Injected) and isinstance(entry, p.Inject):
        found, value = value.found, None
        number = f" = #{found.number}" if found and found.kind == "entity" else ""
        text = "" if entry.session else entry.name + number
    elif isinstance(value, p.Players | p.Injected):
        value = None
    elif isinstance(value, p.Measures):
        value = msgspec.structs.replace(value, scene=None)
    rest = msgspec.structs.replace(outcome, output="", effects=NO_CHANGES, value=value)
    return (
        logged.number,
        tick,
        type(entry).__name__,
        author_of(entry),
        entry.cell if isinstance(entry, p.Answer) else None,
        text,
        outcome.output,
        outcome.failure and outcome.failure.message,
        None if outcome.effects == NO_CHANGES else to_json(outcome.effects),
        p.encode(rest),
        logged.encoded,
    )


def _logged(number: int, output: str, effects: str | None, rest: bytes, message: bytes) -> Logged:
    outcome = p.decode_outcome(rest)
    outcome.output = output
    outcome.effects = decode_effects(effects) if effects else NO_CHANGES
    return Logged(number, p.decode_entry(message), message, outcome)


def read_entries(query: Query, after: int, last: int, *, observations: bool) -> Iterator[Logged]:
    """A page at a time, so that a long run need not fit in memory."""
    kinds = "" if observations else "AND kind != 'Observe'"
    select = f"SELECT {_COLUMNS} FROM entries WHERE number > ? AND number <= ? {kinds}"
    while rows := query(f"{select} ORDER BY number LIMIT {_PAGE}", after, last):
        yield from (_logged(*row) for row in rows)
        after = rows[-1][0]


def read_definitions(query: Query) -> list[Logged]:
    """In the order in which to load them. The first of a name wins, so replacements lead."""
    rows = query(f"SELECT {_COLUMNS} FROM entries WHERE kind = 'Define' AND error IS NULL")
    found = sorted((_logged(*row) for row in rows), key=lambda logged: logged.number)
    newer = [x for x in reversed(found) if isinstance(x.entry, p.Define) and x.entry.replaces]
    return [*newer, *(logged for logged in found if logged not in newer)]
