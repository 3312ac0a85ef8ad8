"""What a run shows in a notebook: a summary and, if the run is small, its report in a frame.

All text is escaped. The frame is sandboxed, so the report cannot reach the notebook's page.
"""

import math
import sqlite3
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from townsim.errors import TownsimError
from townsim.runs.report.build import write_report
from townsim.runs.report.ticks import clip
from townsim.state.objects.table import class_name
from townsim.storage import database
from townsim.util import count

MAX_ENTRIES = 10_000
MAX_FILE_BYTES = 30_000_000
"""A run with more entries or bytes gets no report, which would take seconds to build."""
MAX_PAGE_BYTES = 5_000_000
_MOST_METRICS, _MOST_MODELS, _POINTS = 12, 4, 60
_WIDTH, _HEIGHT = 120, 18
_DIM = 'style="opacity:.7"'
_METRIC = "display:inline-block;vertical-align:top;min-width:130px;margin:0 16px 10px 0"
_ANYTHING_RUN = (
    "SELECT 1 FROM ticks WHERE tick > 0 UNION ALL SELECT 1 FROM cells "
    "UNION ALL SELECT 1 FROM stages LIMIT 1"
)


def notebook_html(path: Path) -> str:
    """It reads the file, and runs none of its code. What cannot be shown is said, not raised."""
    parts: list[str] = []
    try:
        with database.reading(path) as db:
            [(entries, calls)] = db.execute(
                "SELECT (SELECT max(number) FROM entries), (SELECT max(id) FROM calls)"
            )
            [(size,)] = db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            )
            parts += [_heading(db, path), _metrics(db)]
            has_run = db.execute(_ANYTHING_RUN).fetchone()
        if max(entries or 0, calls or 0) > MAX_ENTRIES or size > MAX_FILE_BYTES:
            parts.append(_too_large())
        else:
            parts.append(_frame(path) if has_run or calls else _note("Nothing has run yet."))
    except Exception as error:  # a notebook would show a traceback in place of the cell's value
        kind = "" if isinstance(error, TownsimError) else f"{type(error).__name__}: "
        parts.append(_note(f"The run cannot be shown: {kind}{error}"))
    # The classes keep MathJax from reading text between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(value: object, most: int = 100) -> str:
    return escape(clip(str(value), most).encode(errors="replace").decode())


def _note(text: str) -> str:
    return f"<p {_DIM}>{_text(text, 500)}</p>"


def _too_large() -> str:
    return _note("It is too large to show here. Run.open(path).report() writes it as a page.")


def _heading(db: sqlite3.Connection, path: Path) -> str:
    settings = database.settings_of(db)
    title = class_name(settings["world"]) if "world" in settings else path.stem
    last = db.execute("SELECT tick, agents, done FROM ticks ORDER BY tick DESC").fetchone()
    facts = [settings.get("kind", "runtime")]
    if last is not None:
        tick, agents, done = last
        [(cells, failed)] = db.execute("SELECT sum(cells), sum(failed_cells) FROM ticks")
        [(problems,)] = db.execute("SELECT count(*) FROM problems")
        planned = settings.get("planned_ticks") or 0
        of = ", done" if done else f" of {planned:,}" if planned > tick else ""
        facts = [f"tick {tick:,}{of}", count(agents, "agent")]
        facts += [f"{count(cells, 'cell')}, {failed:,} failed", count(problems, "problem")]
        facts += _players(settings)
    told = " · ".join(map(_text, facts))
    return f"<p><b>{_text(title)}</b> · {told} · <span {_DIM}>{_text(path.name)}</span></p>"


def _players(settings: dict[str, Any]) -> list[str]:
    specs = [spec for spec in (settings.get("models") or {}).values() if spec]
    names = {"scripted" if spec.get("scripted") else spec["name"]: None for spec in specs}
    told = [f"models: {', '.join(list(names)[:_MOST_MODELS])}" if names else "rule-based"]
    if settings.get("models_by_function") and not settings.get("models"):
        told = []  # the function has not been asked yet
    if person := settings.get("person"):
        told.append(f"{settings.get('person_client') or 'a person'} plays {person}")
    return told


def _metrics(db: sqlite3.Connection) -> str:
    """Each metric's latest value, and its line through evenly spaced ticks."""
    last = db.execute("SELECT max(tick) FROM ticks").fetchone()[0] or 0
    latest = db.execute("SELECT name, value FROM metrics WHERE tick = ? ORDER BY rowid", (last,))
    ticks = sorted({round(last * point / _POINTS) for point in range(_POINTS + 1)})
    select = f"SELECT tick, value FROM metrics WHERE name = ? AND tick IN ({str(ticks)[1:-1]})"
    found = latest.fetchall()
    shown = [
        f'<span class="metric" style="{_METRIC}">{_text(name, 60)} <b>{_number(value)}</b><br>'
        f"{_line(db.execute(f'{select} ORDER BY tick', (name,)).fetchall(), last)}</span>"
        for name, value in found[:_MOST_METRICS]
    ]
    more = _note(f"and {len(found) - len(shown):,} more") if len(found) > len(shown) else ""
    return f"<div>{''.join(shown)}</div>{more}"


def _number(value: object) -> str:
    if not isinstance(value, int | float):
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _line(series: list[tuple[int, Any]], last: int) -> str:
    series = [(tick, x) for tick, x in series if isinstance(x, int | float) and math.isfinite(x)]
    if len(series) < 2:
        return ""
    low, high = min(x for _, x in series), max(x for _, x in series)
    heights = [(high - x) / (high - low) if high > low else 0.5 for _, x in series]
    points = " ".join(
        f"{_WIDTH * tick / last:.0f},{1 + (_HEIGHT - 2) * height:.1f}"
        for (tick, _), height in zip(series, heights, strict=True)
    )
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" style="vertical-align:middle" role="img">'
        f"<title>From {_number(low)} to {_number(high)}</title>"
        f'<polyline points="{points}" fill="none" stroke="currentColor"/></svg>'
    )


def _frame(path: Path) -> str:
    with TemporaryDirectory() as folder:
        page = write_report(path, Path(folder, "report.html")).read_bytes()
    if len(page) > MAX_PAGE_BYTES:
        return _too_large()
    return (
        '<iframe title="The run\'s report" sandbox="allow-scripts allow-downloads" '
        'style="width:100%;height:720px;border:1px solid #8884;border-radius:6px" '
        f'srcdoc="{escape(page.decode())}"></iframe>'
    )
