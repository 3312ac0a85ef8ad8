"""Picks a tick's most telling cells, and words them."""

from collections.abc import Sequence

from townsim.kernel.protocol import ORCHESTRATOR
from townsim.runtime.results import CellResult, Change


def is_intervention(cell: CellResult) -> bool:
    return cell.author == ORCHESTRATOR


def highlights(cells: Sequence[CellResult], room: int) -> list[CellResult]:
    """Interventions, some failures, then the others, with those that begin alike last."""
    failed = [cell for cell in cells if not cell.ok]
    ordinary = [cell for cell in cells if cell.ok and not is_intervention(cell)]
    first_of_kind = {cell.code.partition("(")[0]: cell for cell in reversed(ordinary)}
    ranked = [
        *filter(is_intervention, cells),
        *failed[: max(1, room // 3)],
        *reversed(first_of_kind.values()),
        *ordinary,
        *failed,
    ]
    return sorted(list(dict.fromkeys(ranked))[:room], key=lambda cell: cell.number)


def code_of(cell: CellResult) -> str:
    lines = (line.strip() for line in cell.code.splitlines())
    statements = [line for line in lines if line and not line.startswith("#")]
    return " ".join(s if s[-1] in ":,([{" else s + ";" for s in statements).removesuffix(";")


def effect_of(cell: CellResult) -> str:
    if cell.error is not None:
        return cell.error
    changes = sorted(cell.changes, key=_dullness)
    parts = [_brief(change).removeprefix(f"{cell.author}.") for change in changes]
    if cell.output.strip():
        parts.append(f"printed {cell.output.strip()}")
    return ", ".join(parts) or "no visible change"


def _brief(change: Change) -> str:
    if _is_short(change.old) and _is_short(change.new):
        return f"{change.entity}.{change.field} {change.old}→{change.new}"
    return str(change)


def _is_short(value: object) -> bool:
    return 0 < len(value) < 30 if isinstance(value, str) else isinstance(value, int | float)


def _dullness(change: Change) -> int:
    """Words say more at a glance than numbers, and numbers more than containers."""
    return 0 if isinstance(change.new, str) else 1 if isinstance(change.new, int | float) else 2
