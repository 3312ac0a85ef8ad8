"""Queries on what happened in a span of a simulation's ticks."""

from collections import Counter

from townsim.storage.database import Query


def metrics_at(query: Query, tick: int) -> dict[str, float | None]:
    """The metrics at the end of a tick, in the world's order. None stands for NaN."""
    return dict(query("SELECT name, value FROM metrics WHERE tick = ? ORDER BY rowid", tick))


def last_entry_of(query: Query, tick: int) -> int:
    """The number of the journal entry that ended a tick."""
    [(entry,)] = query("SELECT entry FROM ticks WHERE tick = ?", tick)
    return int(entry)


def changes_by_field(query: Query, after: int, last: int) -> Counter[str]:
    """How often each field but `tick` changed, in the entries after `after` and up to `last`.

    The items of a container are counted together, under its path.
    """
    select = (
        "SELECT CASE WHEN substr(field, 1, 1) IN ('', '[') THEN entity ELSE field END, count(*) "
        "FROM changes WHERE entry > ? AND entry <= ? AND field != 'tick' GROUP BY 1"
    )
    return Counter(dict(query(select, after, last)))


def cells_of_others(query: Query, author: str, after: int, last: int) -> list[tuple[str, str, int]]:
    """The author, code and success of each cell in those entries that `author` did not run."""
    select = (
        "SELECT author, code, ok FROM cells WHERE number > ? AND number <= ? AND author != ? "
        "ORDER BY number"
    )
    return query(select, after, last, author)


def observations_and_cells(query: Query, after_tick: int) -> list[tuple[str, int, str, str, str]]:
    """The author, tick, kind, text and error of each observation and cell since a tick's end."""
    select = (
        "SELECT author, tick, kind, text, error FROM entries WHERE kind IN ('Observe', 'Cell') "
        "AND number > (SELECT entry FROM ticks WHERE tick = ?) ORDER BY number"
    )
    return query(select, after_tick)


def steps_after_step_down(query: Query, last_tick: int | None = None) -> dict[str, int]:
    """For each agent that `auto` moved from code to a menu, its steps on the menu."""
    if query("SELECT 1 FROM settings WHERE name = 'interface' AND value != '\"auto\"'"):
        return {}
    select = (
        "SELECT agent, sum(purpose = 'choice') AS steps FROM calls WHERE tick <= coalesce(?, tick) "
        "GROUP BY agent HAVING steps AND sum(purpose = 'code') ORDER BY agent"
    )
    return dict(query(select, last_tick))
