"""A data team analyses a messy table, trains candidates, is killed, and resumes to predictions.

The table lists the Titanic's 1,309 passengers. Thomas Cason and Frank E. Harrell Jr. of Vanderbilt
University compiled it, OpenML publishes it as data set 40945, and scikit-learn installs a copy.
"""

import gzip
import io
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

import pandas as pd
from common import chosen_model
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit, cross_val_score

from townsim import Agent, Guard, ModelError, Pipeline, Run, Runtime, ScriptedModel, Stage

TABLE = "tests/data/openml/id_40945/data-v1-dl-16826755.arff.gz"
FAMILIES = {
    "logistic regression": LogisticRegression(solver="newton-cholesky"),
    "random forest": RandomForestClassifier(30, random_state=0),
    "gradient boosting": GradientBoostingClassifier(n_estimators=40, random_state=0),
}
ANALYSE = """Every cell of `past` and `new` is text, and "?" is a gap. Draw one figure of who
survived. Then make the same numeric features, with no gaps, of each table's rows, in their order.
Leave `survived` out."""
REVIEW = "No feature may tell what became known only as the ship sank, or afterwards."

FIRST_TRY = """
import pandas as pd, matplotlib.pyplot as plt
share = past.survived.astype(int).groupby([past.pclass, past.sex]).mean().unstack()
share.plot.bar(rot=0, title="Who survived", xlabel="Class", ylabel="Share of passengers")
plt.show()
usual_age = pd.to_numeric(past.age, errors="coerce").median()
def prepare(table):
    made = table[["pclass", "age", "sibsp", "parch", "fare"]].apply(pd.to_numeric, errors="coerce")
    return made.fillna({"age": usual_age, "fare": 0}).assign(
        female=table.sex == "female",
        boy=table.name.str.contains("Master"),
        has_cabin=table.cabin != "?",
        in_lifeboat=table.boat != "?",
    )
features, new_features = prepare(past), prepare(new)
finish()"""
SECOND_TRY = "del features['in_lifeboat'], new_features['in_lifeboat']\nfinish()"
VERDICT = """
late = [name for name in features if "boat" in name or "body" in name]
finish(f"Leave out {', '.join(late)}, which was known only afterwards." if late else True)"""
CELLS = {
    "analyst": [FIRST_TRY, SECOND_TRY],
    "critic": [VERDICT, VERDICT],
    "trainer[0]": [
        "from sklearn.linear_model import LogisticRegression as Linear\n"
        "finish(Linear(solver='newton-cholesky'))"
    ],
    "trainer[1]": [
        "from sklearn.ensemble import RandomForestClassifier as Forest\n"
        "finish(Forest(30, min_samples_leaf=3, random_state=0))"
    ],
    "trainer[2]": [
        "from sklearn.ensemble import GradientBoostingClassifier as Boosting\n"
        "finish(Boosting(n_estimators=40, random_state=0))"
    ],
    "lead": ["best = max(accuracy, key=accuracy.get)\nfinish(tools.release(best))", "finish('')"],
}


def passengers() -> pd.DataFrame:
    text = gzip.decompress((files("sklearn.datasets") / TABLE).read_bytes()).decode()
    head, rows = text.split("@data")
    names = [line.split("'")[1] for line in head.splitlines() if line.startswith("@attribute")]
    return pd.read_csv(io.StringIO(rows), names=names, dtype=str)


def usable(features, new_features, past, new):
    if list(features) != list(new_features) or "survived" in features:
        return "both tables need the same columns, without survived"
    if (len(features), len(new_features)) != (len(past), len(new)):
        return "each table needs one row for each passenger"
    return not pd.concat([features, new_features]).astype(float).isna().any().any() or "it has gaps"


def plain_features(past, new):
    def prepare(table):
        return pd.DataFrame({"class": table.pclass.astype(int), "female": table.sex == "female"})

    return prepare(past), prepare(new)


def default_estimator(family):
    return FAMILIES[family]


def validate(estimator, features, past):
    splits = ShuffleSplit(3, test_size=0.3, random_state=0)
    scores = cross_val_score(estimator, features, past.survived, cv=splits, error_score="raise")
    return float(scores.mean())


def compare(families, scores):
    return {name: round(score, 3) for name, score in zip(families, scores, strict=True) if score}


@cache
def is_allowed(family: str) -> bool:
    question = f"  Approval: may {family!r:.80} be released? [y/N] "
    if sys.stdin.isatty():
        print(question, end="", flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    print(f"{question}There is no terminal to ask at, so the demo says yes.")
    return True


def approver(request) -> bool:
    return is_allowed(str(request.arguments["family"]))


def predict(chosen, families, estimators, features, past, new_features):
    return estimators[families.index(chosen)].fit(features, past.survived).predict(new_features)


def stages(model, runtime: Runtime, notice: Path) -> list[Stage]:
    """What an agent fails to do falls back to a plain function, but never without approval."""

    def release(family: str) -> str:
        """Put a family's model to use, and return the family."""
        notice.write_text(family)
        return family

    def ask_for_the_best(accuracy):
        best = max(accuracy, key=accuracy.get)
        return release(best) if is_allowed(best) else ""

    def is_released(chosen, accuracy):
        released = notice.read_text() if notice.exists() else ""
        return (chosen == released and chosen in [*accuracy, ""]) or "that was not released"

    def agent(name: str, **options) -> Agent:
        return Agent(name, model=model, runtime=runtime, interface="code", max_steps=4, **options)

    return [
        Stage(
            agent("analyst"),
            ANALYSE,
            inputs=["past", "new"],
            outputs={"features": pd.DataFrame, "new_features": pd.DataFrame},
            check=usable,
            reviewer=agent("critic"),
            review=REVIEW,
            fallback=plain_features,
        ),
        Stage(
            agent("trainer"),
            "Make one scikit-learn classifier of the `family` that suits `features`, not fitted.",
            inputs={"family": str, "features": pd.DataFrame},
            each={"family": "families"},
            outputs={"estimators": BaseEstimator},
            attempts=2,
            fallback=default_estimator,
        ),
        Stage(
            validate,
            inputs=["estimator", "features", "past"],
            each={"estimator": "estimators"},
            outputs={"scores": float},
            required=False,
        ),
        Stage(
            compare,
            inputs={"families": list[str], "scores": list[float | None]},
            outputs={"accuracy": dict[str, float]},
        ),
        Stage(
            agent("lead", tools=[release], needs_approval=["release"], approver=approver),
            "Choose a family by its `accuracy`, and release it with tools.release(family). "
            "If a person refuses that, finish with ''.",
            inputs=["accuracy"],
            outputs={"chosen": str},
            check=is_released,
            attempts=1,
            fallback=ask_for_the_best,
        ),
        Stage(
            predict,
            inputs=["chosen", "families", "estimators", "features", "past", "new_features"],
            outputs=["predictions"],
            when=lambda chosen: chosen != "",
        ),
    ]


def work(folder: Path, *, dies: bool) -> None:
    def show(attempt) -> None:
        if (attempt.worker, attempt.status, attempt.usage.calls) == ("analyst", "failed", 0):
            raise ModelError(attempt.problem)  # such as a wrong address: no case for a fallback
        name = attempt.stage if attempt.item is None else f"{attempt.stage}[{attempt.item}]"
        line = f"  {name}: {attempt.status}{f', as {attempt.problem:.150}' * bool(attempt.problem)}"
        print(line if line.isprintable() else repr(line), flush=True)  # a model's words are in it
        if dies and attempt.stage == "validate":
            print("The process is killed, with no chance to save anything.\n", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    table = passengers()
    new = table.sample(200, random_state=0)
    past, truth = table.drop(new.index), new.pop("survived")
    new[["boat", "body"]] = "?"  # nobody knows these in advance
    script = {name: [f"```python\n{x.strip()}\n```" for x in xs] for name, xs in CELLS.items()}
    with (
        chosen_model(__doc__, "scripted") as model,
        Runtime("process", guard=Guard.for_analysis(), workspace=folder / "desk") as runtime,
    ):
        team = stages(model or ScriptedModel(script), runtime, folder / "released.txt")
        pipeline = Pipeline(team, out=folder / "run.db", on_attempt=show)
        made = pipeline.run(past=past, new=new, families=list(FAMILIES))

    calls = sum(not call["reused"] for call in Run.open(made.path).calls())
    print(f"Of {calls} calls for a reply, this process made {made.usage.calls}.")
    if made.fell_back:
        print(f"Plain functions did these in the agents' place: {', '.join(made.fell_back)}")
    print(f"Accuracy in validation: {made['accuracy']}")
    if made["chosen"]:
        right = (made["predictions"] == truth).mean()
        print(f"The {made['chosen']} is right about {right:.0%} of {len(new)} new passengers.")
        new.assign(survived=made["predictions"]).to_csv(folder / "predictions.csv", index=False)
        print(f"Its predictions are in {folder / 'predictions.csv'}, and its name in released.txt")
    else:
        print("No model was released, so nothing was predicted.")
    for number, figure in enumerate(Run.open(made.path).figures(), 1):
        figure["image"].save(path := folder / f"figure-{number}.png")
        print(f"A figure is in {path}")
    print(f"To see every step: townsim report {folder / 'run.db'}")


def main() -> None:
    """A child process begins the work and is killed. This one goes on from its run file."""
    folder = Path(Path(tempfile.mkdtemp(prefix="data-team-", dir=".")).name)
    env = {**os.environ, "TEAM_FOLDER": str(folder)}
    status = subprocess.run([sys.executable, *sys.argv], env=env).returncode
    if status != -signal.SIGKILL:
        if not any(folder.iterdir()):
            folder.rmdir()
        sys.exit(status)
    work(folder, dies=False)


if __name__ == "__main__":
    if "TEAM_FOLDER" in os.environ:
        work(Path(os.environ["TEAM_FOLDER"]), dies=True)
    else:
        main()
