"""Hold-out scores of the rule-based AutoML team, default histogram gradient boosting and FLAML.

All three learn from the same rows and are scored on the same others. FLAML runs in an environment
of its own: `python -m venv flaml-env && flaml-env/bin/pip install 'flaml[automl]'`.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn import datasets, ensemble, metrics

from townsim.worlds.automl import automl

BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes")
PENGUINS = {"penguin_species": "species", "penguin_mass": "body_mass_g"}
FLAML = """
import json, sys, warnings
import pandas as pd
from flaml import AutoML
warnings.showwarning = lambda *_: None  # its fits give thousands, which would bury the table
folder, target, task, metric, seconds, seed = sys.argv[1:]
train, test = pd.read_csv(f"{folder}/train.csv"), pd.read_csv(f"{folder}/test.csv")
search = AutoML()
search.fit(train.drop(columns=target), train[target], task=task, metric=metric,
           time_budget=float(seconds), seed=int(seed), verbose=0)
print(json.dumps(search.predict(test).tolist()))
"""


def load(name: str, penguins: Path | None) -> tuple[pd.DataFrame, str]:
    if name in PENGUINS:
        table = pd.read_csv(penguins).dropna(subset=PENGUINS[name])
        return table.reset_index(drop=True), PENGUINS[name]
    return getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"


def compare(table: pd.DataFrame, target: str, seed: int, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        how = {"time": options.time, "rounds": options.rounds, "backend": options.backend}
        ours = automl(table, target, seed=seed, out=folder, **how)
        line = {"townsim": ours.score, "seconds": time.perf_counter() - began}

        classify = ours.task == "classification"
        score = metrics.accuracy_score if classify else metrics.r2_score
        rows, y = table.drop(columns=target), table[target]
        held = table.index.isin(ours.hold_out)
        typed = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
        kind = "Classifier" if classify else "Regressor"
        boosting = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=seed)
        line["boosting"] = score(y[held], boosting.fit(typed[~held], y[~held]).predict(typed[held]))

        if options.flaml:
            table[~held].to_csv(f"{folder}/train.csv", index=False)
            rows[held].to_csv(f"{folder}/test.csv", index=False)
            words = map(str, (folder, target, ours.task, ours.metric, options.time, seed))
            done = subprocess.run(
                [options.flaml, "-c", FLAML, *words], stdout=subprocess.PIPE, check=True
            )
            line["flaml"] = score(y[held], json.loads(done.stdout.splitlines()[-1]))
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--penguins", type=Path, help="the Palmer penguins, as a CSV file")
    parser.add_argument("--flaml", help="the python of an environment that has FLAML")
    parser.add_argument("--sets", nargs="+", choices=[*PENGUINS, *BUNDLED])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--time", type=float, default=30, help="the budget of each search")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--backend", default="ray")
    options = parser.parse_args()
    names = options.sets or [*(PENGUINS if options.penguins else ()), *BUNDLED]
    if not options.penguins and PENGUINS.keys() & names:
        parser.error("those sets need --penguins")
    print("Means over the seeds: accuracy, or R² for penguin_mass and diabetes.")
    for name in names:
        table, target = load(name, options.penguins)
        runs = pd.DataFrame(compare(table, target, seed, options) for seed in range(options.seeds))
        means = "  ".join(f"{k} {v:.3f}" for k, v in runs.drop(columns="seconds").mean().items())
        gain = runs.townsim - runs.boosting
        print(
            f"{name:<16} {means}  gain over boosting {gain.mean():+.3f} ± {gain.sem():.3f}  "
            f"slowest {runs.seconds.max():.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
