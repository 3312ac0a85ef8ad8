"""Measures townsim beside its peers, and prints the table in docs/measurements.md.

    make bench                     all but million_users
    make bench ARGS="turns"        some of it

Each comparison has a process of its own, in an empty folder.
"""

import os
import pkgutil
import platform
import subprocess
import sys
import tempfile

COMPARISONS = {
    "small_cells": "cells",
    "turns": "turns",
    "world_size": "cells",
    "computation": "cells",
    "transfer": "cells",
    "over_http": "turns",
    "workers": "turns",
    "residents": "scale",
    "long_run": "scale",
    "untouched_table": "growth",
    "appends": "growth",
    "turnover": "growth",
    "recovery": "scale",
    "startup": "scale",
    "wealth": "crowds",
    "few_of_many": "crowds",
    "checkpoints": "crowds",
    "town_file": "crowds",
    "million_users": "crowds",
}
ONLY_BY_NAME = {"million_users"}
"""These take as long as all the others together."""


def main(names):
    if names[:1] == ["--alone"]:
        out = sys.stdout  # IPython replaces it
        for row in pkgutil.resolve_name(f"{COMPARISONS[names[1]]}:{names[1]}")():
            print(row, file=out, flush=True)
        return 0
    if unknown := set(names) - COMPARISONS.keys():
        return f"There is no {', '.join(unknown)}. Choose from: {', '.join(COMPARISONS)}."
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
    print("| Work | townsim; beside it | Ratio | Target |\n|---|---|---|---|", flush=True)
    failed = False
    for name in names or [x for x in COMPARISONS if x not in ONLY_BY_NAME]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, os.path.abspath(__file__), "--alone", name]
            failed |= subprocess.run(command, cwd=folder).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
