"""Repeats in a fork what its parent's orchestrator did by hand between later ticks."""

import logging
from functools import partial

import msgspec

from townsim.errors import TownsimError
from townsim.kernel import protocol as p
from townsim.runs.file import RunFile
from townsim.runtime.link import Link
from townsim.runtime.ref import Address

log = logging.getLogger("townsim.simulation")


def make_inherited_edits(link: Link, file: RunFile, tick: int) -> None:
    def settle(position: int, done: object = None) -> None:
        """Queued just before the edit's own entry, so that both are committed together."""
        file.run("DELETE FROM inherited WHERE position = ?", position)

    select = "SELECT position, failed, entities, message FROM inherited WHERE tick <= ? ORDER BY 1"
    for position, failed, entities, message in file.query(select, tick):
        entry = p.decode_entry(message)
        if isinstance(entry, p.Define) and entry.replaces:
            # The running kernel would ignore it, and a restored one would not.
            entry.replaces = False
            log.warning(
                "The parent run was given new code at tick %d. This fork keeps the code that "
                "it began with, so it may differ from here on.",
                tick,
            )
        named = msgspec.json.decode(entities, type=dict[int, str])
        error: str | None
        if missing := [label for number, label in named.items() if _label(link, number) != label]:
            error = f"it was made to {missing[0]}, which is not the same entity here."
            settle(position)
            file.commit()
        elif isinstance(entry, p.Cell):
            error = link.switchboard.run(entry, partial(settle, position)).error
        else:
            failure = link.engine.submit([entry], partial(settle, position))[0].outcome.failure
            error = None if failure is None else failure.message
        if error is not None and not failed:
            log.warning("An edit of the parent run failed in this fork: %s", error)


def _label(link: Link, number: int) -> str | None:
    try:
        return link.look("value", Address(link, ("entity", number), "")).label
    except (KeyError, TownsimError):
        return None
