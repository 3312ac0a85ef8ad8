"""A simulation's own rows in its run file: ticks, plans and conversations."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from townsim.agents.mind import Mind
from townsim.agents.recording import save_mind
from townsim.kernel import protocol as p
from townsim.orchestrator.reports import TickReport
from townsim.runs.conversations import Conversations
from townsim.runs.database import to_json
from townsim.runs.file import RunFile
from townsim.state.scalars import valid_text


class Standing(NamedTuple):
    """Where the last whole tick left the run."""

    entry: int
    measures: p.Measures
    cells: int
    failed_cells: int
    problems: int


class Logbook:
    def __init__(self, file: RunFile, conversations: Conversations) -> None:
        self.file = file
        self.conversations = conversations

    def standing(self) -> Standing:
        query = self.file.query
        [(entry, outcome)] = query(
            "SELECT entry, outcome FROM ticks JOIN entries ON entry = number "
            "ORDER BY ticks.tick DESC LIMIT 1"
        )
        measures = p.decode_outcome(outcome).value
        assert isinstance(measures, p.Measures)
        [(cells, failed)] = query("SELECT sum(cells), sum(failed_cells) FROM ticks")
        return Standing(
            entry, measures, cells, failed, query("SELECT count(*) FROM problems")[0][0]
        )

    def end_tick(
        self,
        before: Standing | None,
        survey: int,
        measures: p.Measures,
        report: TickReport | None,
        minds: Iterable[Mind],
    ) -> Standing:
        """Queue all that makes a tick whole. It reaches the file with the next commit."""
        tick, file = measures.tick, self.file
        cells = report.cells if report else []
        problems = report.problems if report else []
        failed = sum(not cell.ok for cell in cells)
        scene = measures.scene and to_json(measures.scene)
        for mind in minds:
            save_mind(self.conversations, mind, survey)
        file.put("metrics", *((tick, *metric) for metric in measures.metrics.items()))
        file.put(
            "problems", *((tick, i, who, valid_text(why)) for i, (who, why) in enumerate(problems))
        )
        row = (measures.state_hash, measures.agents, measures.done, len(cells), failed)
        file.put("ticks", (tick, survey, *row, to_json(measures.roots), scene))
        file.run("DELETE FROM open_tick")
        totals = (0, 0, 0) if before is None else before[2:]
        return Standing(
            survey, measures, totals[0] + len(cells), totals[1] + failed, totals[2] + len(problems)
        )

    def interventions(self, tick: int) -> list[str]:
        rows = self.file.query(
            "SELECT code FROM interventions WHERE tick = ? ORDER BY position", tick
        )
        return [code for (code,) in rows]

    def schedule(self, tick: int, code: str) -> None:
        self.file.put("interventions", (tick, len(self.interventions(tick)), code))
        self.file.commit()


def plain_settings(settings: dict[str, Any]) -> Any:
    """For readers of the file. The values themselves travel in the Setup entry."""

    def plain(value: Any) -> Any:
        try:
            return msgspec.json.decode(msgspec.json.encode(value, enc_hook=repr))
        except (TypeError, ValueError, RecursionError):
            return f"<{type(value).__name__}>"

    return {name: plain(value) for name, value in settings.items()}
