"""Runs a model's script, each time in a new runtime that the operating system confines."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from townsim import Guard, Limits, Runtime, UsageError
from townsim.worlds.automl.portable.script import FittedScript
from townsim.worlds.automl.script_tools import MAX_ERROR, fit_script, predict_script

_UNHURRIED = 3_600
"""Seconds for a fit or a prediction that is no part of a search."""
_MEMORY = 2**35


class ScriptFailed(UsageError):
    """A script's failure. The message is the script's own, and may quote all that it was given."""


class ScriptTimedOut(ScriptFailed):
    """A script's failure to end in time."""


def blind_order(rows: pd.DataFrame) -> Any:
    """An order by contents alone. In a sorted table, a row's place would tell its label."""
    return np.argsort(pd.util.hash_pandas_object(rows, index=False).to_numpy())


class Sandboxes:
    """A source of confined runtimes. Closing it ends those that are still open."""

    def __init__(
        self, options: Mapping[str, Any] | None = None, threads: int | None = None
    ) -> None:
        """`options` are a `Runtime`'s. An inline one cannot be confined, so it gets a process."""
        self._options = {"backend": "process", "seed": 0, **(options or {})}
        if self._options["backend"] == "inline":
            self._options["backend"] = "process"
        self.threads = threads
        self._open: set[Runtime] = set()
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def runtime(self, seconds: float) -> Iterator[Runtime]:
        """A new runtime with no workspace, whose cells may each take this long."""
        limits = Limits(time=seconds, memory=_MEMORY)
        with Runtime(**self._options, guard=Guard.for_analysis(), limits=limits) as runtime:
            if not {"landlock", "seccomp"}.issubset(runtime.layers):
                raise UsageError(
                    "code that a language model wrote runs only where the operating system "
                    f"confines it, and this machine lacks {'; '.join(runtime.unenforced)}. "
                    "Use Linux 5.13 or newer, in a container or a virtual machine if need be."
                )
            with self._lock:
                if self._closed:
                    raise UsageError("the search has been stopped.")
                self._open.add(runtime)
            try:
                yield runtime
            finally:
                with self._lock:
                    self._open.discard(runtime)

    @contextmanager
    def holding(self, script: FittedScript, seconds: float) -> Iterator["ScriptRun"]:
        with self.runtime(seconds) as runtime:
            yield ScriptRun(runtime, script, self._options["seed"], self.threads)

    def close(self) -> None:
        with self._lock:
            self._closed, running = True, list(self._open)
        for runtime in running:
            runtime.close()


class ScriptRun:
    """One script in a runtime of its own. Only bytes and text are taken from there."""

    def __init__(
        self, runtime: Runtime, script: FittedScript, seed: int, threads: int | None
    ) -> None:
        self._classes = len(script.classes_)
        self._runtime = runtime
        self._session = runtime.session(
            "script",
            script=FittedScript(script.source, self._classes, script.fitted),
            fit_script=fit_script,
            predict_script=predict_script,
            seed=seed,
            threads=threads,
        )

    def _call(self, call: str, **values: Any) -> bytes:
        self._runtime.session(self._session.name, **values)
        error = self._session.execute(f"made = {call}").error
        if error and error.kind == "Timeout":
            raise ScriptTimedOut(f"It took over {self._runtime.limits.time:.0f} seconds.")
        try:
            made = error or self._session.retrieve("made", bytes | str)
        except UsageError as refusal:
            made = str(refusal)
        if isinstance(made, str):
            raise ScriptFailed(made[:MAX_ERROR])
        return bytes(made)

    def fit(self, rows: pd.DataFrame, y: Any) -> bytes:
        rows = rows.reset_index(drop=True).copy()
        return self._call("fit_script(script, rows, y, seed, threads)", rows=rows, y=np.array(y))

    def predict(self, rows: pd.DataFrame, *, check: bool = False) -> Any:
        """With `check`, a few rows must get the same prediction when each is given alone."""
        order = blind_order(rows)
        mixed = rows.iloc[order].reset_index(drop=True)
        data = self._call(f"predict_script(script, rows, threads, {check})", rows=mixed)
        shape = (len(rows), self._classes) if self._classes else (len(rows),)
        if len(data) != 8 * np.prod(shape):
            raise ScriptFailed("It did not give one prediction for each row.")
        made = np.frombuffer(data).reshape(shape)[np.argsort(order)]
        if not np.isfinite(made).all():
            raise ScriptFailed("Some of its predictions are NaN or infinite.")
        if self._classes and (made.min() < 0 or not np.allclose(made.sum(axis=1), 1, atol=1e-3)):
            raise ScriptFailed("A row's probabilities are negative, or do not add up to 1.")
        return made / made.sum(axis=1, keepdims=True) if self._classes else made


class ConfinedScript(FittedScript):
    """A `FittedScript` that runs in a confined runtime: `run`'s, or a new one for each call."""

    run: ScriptRun | None = None

    def __init__(self, source: str, classes: int, fitted: bytes, seed: int) -> None:
        """`seed` is for `fit`. With the search's, a refit gives the model that train.py does."""
        super().__init__(source, classes, fitted)
        self.seed = seed

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"seed": self.seed}

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.source, len(self.classes_), b"", self.seed)

    def fit(self, rows: pd.DataFrame, y: Any) -> Self:
        with Sandboxes({"seed": self.seed}).holding(self, _UNHURRIED) as run:
            self.fitted, self.run = run.fit(rows, y), None
        return self

    def predict(self, rows: pd.DataFrame) -> Any:
        if self.run is not None:
            return self.run.predict(rows)
        with Sandboxes().holding(self, _UNHURRIED) as run:
            return run.predict(rows)


@contextmanager
def confined(model: Pipeline) -> Iterator[Pipeline]:
    """A copy of a result's model, or of a loaded model.pkl, whose script runs in one runtime.

    A model that holds no script predicts in this process, as it always does.
    """
    with ExitStack() as stack:

        def safe(member: Any) -> Any:
            if isinstance(member, Pipeline):
                return member
            script = ConfinedScript(member.source, len(member.classes_), member.fitted, seed=0)
            script.run = stack.enter_context(Sandboxes().holding(script, _UNHURRIED))
            return script

        name, blend = model.steps[-1]
        blend = copy(blend)
        blend.members = [safe(member) for member in blend.members]
        yield Pipeline([*model.steps[:-1], (name, blend)])
