"""What one edge added to a graph costs, in time and in bytes stored, as the graph grows.

    python benchmarks/plain_objects.py

The graphs take turns in short rounds, so that a busy machine slows them alike. It needs Linux.
"""

import ctypes
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from townsim import Entity, Runtime, Session, action

SIZES, ROUNDS, CELLS = (1_000, 100_000), 20, 25


class Town(Entity):
    graph: object

    @action
    def link(self, start: int, end: int):
        self.graph.add_edge(start, end)


def seconds_of(session: Session, cells: Iterable[str]) -> list[float]:
    """The processor time of each cell, in this process and its kernels together."""
    clocks = [time.CLOCK_PROCESS_CPUTIME_ID]
    for kernel in psutil.Process().children():
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(kernel.pid, ctypes.byref(clock))
        clocks.append(clock.value)
    took = []
    for code in cells:
        start = sum(map(time.clock_gettime, clocks))
        session.execute(code)
        took.append(sum(map(time.clock_gettime, clocks)) - start)
    return took


def row(work: str, ours: float, beside: float, target: float, show: Callable[[float], str]) -> str:
    missed = " **missed**" * (ours > target * beside)
    return (
        f"| {work} | {show(ours)}; {show(beside)} | {ours / beside:.2f}{missed} "
        f"| at most {target} |"
    )


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs"


def bytes_of_a_cell(path: Path) -> float:
    with closing(sqlite3.connect(path)) as db:
        [(size, failed)] = db.execute(
            "SELECT avg(length(effects) + length(outcome) + length(message) + length(text)), "
            "count(error) FROM entries WHERE author = 'builder' AND kind = 'Cell'"
        )
    if failed:
        raise SystemExit(f"{failed} cells failed.")
    return size


def main() -> None:
    import networkx as nx

    took: dict[int, list[float]] = {size: [] for size in SIZES}
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.db") for size in SIZES}
        with ExitStack() as stack:
            sessions = {}
            for size, path in paths.items():
                runtime = stack.enter_context(Runtime("process", path=path))
                runtime.inject("town", Town(graph=nx.path_graph(size)))
                sessions[size] = runtime.session("builder")
            for first in range(0, ROUNDS * CELLS, CELLS):
                cells = [f"town.link({n}, {n + 7})" for n in range(first, first + CELLS)]
                for size, session in sessions.items():
                    took[size] += seconds_of(session, cells)
        small, large = (bytes_of_a_cell(paths[size]) for size in SIZES)
    quick, slow = (statistics.median(took[size]) for size in SIZES)
    work = f"One edge added to {SIZES[1]:,} nodes, beside {SIZES[0]:,}"
    print(row(f"{work}: time", slow, quick, 2, microseconds))
    print(row(f"{work}: stored", large, small, 2, lambda size: f"{size:.0f} bytes"))


if __name__ == "__main__":
    main()
