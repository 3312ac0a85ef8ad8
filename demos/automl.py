"""A team of agents trains a model on a messy table, and the saved model predicts from raw rows."""

import pickle
import tempfile

import numpy as np
import pandas as pd
from common import chosen_model

from townsim.worlds.automl import automl


def make_flats(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    width, depth = rng.uniform(4, 12, (2, count)).round(1)
    district = rng.choice(["harbour", "hill", "old town"], count)
    rent = width * depth * np.where(district == "hill", 14, 11) + rng.normal(0, 40, count)
    return pd.DataFrame(
        {
            "listing": [f"L-{number}" for number in range(count)],  # an identifier
            "width": [f"{metres} m" for metres in width],
            "depth": depth,
            "district": district,
            "deposit": (3 * rent).round(),  # it gives the rent away
            "rent": rent.round(),
        }
    )


def show(step) -> None:
    line = f"round {step.round}, {step.agent}: {step.did}"
    print(line if line.isprintable() else repr(line))  # a model's words may hold escape codes


def main() -> None:
    with chosen_model(__doc__, "rule-based") as model, tempfile.TemporaryDirectory() as folder:
        # A language model's code needs a confined process. The rules alone start sooner without.
        backend = "process" if model else "inline"
        flats = make_flats(150)
        result = automl(
            flats, "rent", model=model, rounds=2, backend=backend, out=folder, on_step=show
        )
        print(result.leaderboard[["name", "score", "weight", "ideas_from"]].head(6))
        print("Dropped:", result.dropped)
        print(f"R² on the hold-out: {result.score:.3f}, against {result.baseline:.3f} for the mean")

        saved = pickle.loads(result.model_file.read_bytes())  # this needs no townsim
        [rent] = saved.predict([{"width": "6 m", "depth": 10, "district": "Hill"}])
        print(f"A flat of 6 by 10 metres on the hill should cost {rent:.0f}.")


if __name__ == "__main__":
    main()
