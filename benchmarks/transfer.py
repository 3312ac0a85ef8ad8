"""Times a 100 MB DataFrame going into a runtime and coming back, against plain pickle.

python benchmarks/transfer.py [BACKEND ...]
"""

import pickle
import statistics
import sys
import time

import numpy as np
import pandas as pd

from townsim import Runtime

REPEATS = 7


def seconds(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def through_pickle(frame):
    pickle.loads(pickle.dumps(frame, 5))


def main():
    frame = pd.DataFrame(np.random.default_rng(0).random((1_250_000, 10)))
    for backend in sys.argv[1:] or ["process", "ray"]:
        with Runtime(backend) as runtime:
            runtime.inject("frame", frame.head())  # so that the kernel has imported pandas
            rounds = [
                (
                    seconds(through_pickle, frame),
                    seconds(runtime.inject, "frame", frame),
                    seconds(runtime.retrieve, "frame"),
                )
                for _ in range(REPEATS)
            ]
        base, inject, retrieve = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{backend}: pickle {base * 1000:.0f} ms, "
            f"inject {inject * 1000:.0f} ms ({inject / base:.1f}x), "
            f"retrieve {retrieve * 1000:.0f} ms ({retrieve / base:.1f}x)"
        )


if __name__ == "__main__":
    main()
