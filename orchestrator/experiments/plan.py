"""An experiment's plan: its keys as pydantic models, their errors in words, and its TOML file."""

import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from townsim.agents.conversation import MIN_CONTEXT
from townsim.agents.interfaces import Interface
from townsim.agents.models.budget import Budget
from townsim.agents.notes import Notes, shown_notes
from townsim.errors import UsageError
from townsim.kernel.skills.registry import text_of
from townsim.orchestrator.simulation.config import (
    ModelAssignment,
    Recording,
    Schedule,
    checked_code,
)
from townsim.util import PathLike, close_matches

MOST_TRIALS = 100_000
MOST_BYTES = 1_000_000
_TABLE = "a table with names for keys"


def misfit(path: str, wanted: str, value: object) -> UsageError:
    return UsageError(f"{path} must be {wanted}, not {value!r:.60}.")


def nearest(word: object, known: Collection[str]) -> str:
    near = close_matches(str(word).lower(), {k.lower() for k in known})
    if near:
        return f"Did you mean {next(k for k in known if k.lower() == near[0])}?"
    return f"Choose from: {', '.join(known)}."


@contextmanager
def located(path: str) -> Iterator[None]:
    """Put `path` before the message of any UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}" if path else str(error)) from None


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def table(path: str, value: Any) -> dict[str, Any]:
    if not _is_table(value):
        raise misfit(path, _TABLE, value)
    return dict(value)


def _problem(words: str) -> PydanticCustomError:
    """An error whose message is the path of the key that is being validated, and then `words`."""
    return PydanticCustomError("problem", "{words}", {"words": words})


def _misfit(wanted: str, value: object, below: str = "") -> PydanticCustomError:
    return _problem(str(misfit(below, wanted, value)))


def _must_be(wanted: str) -> WrapValidator:
    """Replaces pydantic's own words for an error with what the value should have been."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise _misfit(wanted, value) from None

    return WrapValidator(validate)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError
    return text


def _whole_from(least: int) -> WrapValidator:
    return _must_be(f"a whole number from {least:,} up")


def _converted(kind: Any, convert: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, kind) else value)


_T = TypeVar("_T")
_List = Annotated[list[_T], _converted(tuple | range, list)]
_Table = Annotated[dict[str, Any], _converted(Mapping, dict), _must_be(_TABLE)]
_Whole = Annotated[int, Field(ge=0, lt=2**62), _whole_from(0)]
_Count = Annotated[int, Field(ge=1, lt=2**62), _whole_from(1)]
_Number = Annotated[float, Field(ge=0, le=10**6), _must_be("a number from 0 to a million")]
_Text = Annotated[str, AfterValidator(_not_blank), _must_be("some text")]
_Path = Annotated[_Text, _converted(os.PathLike, os.fspath)]
_UNSET: Any = None
"""The default of every key. Only the keys that a plan gives are read."""


class _Keys(BaseModel):
    """A table of a plan, which takes no unknown key and converts no value."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _as_dict(cls, value: Any) -> Any:
        if not _is_table(value):
            raise _misfit(_TABLE, value)
        return dict(value)


class _Intervention(_Keys):
    """An entry of `at`: code that runs at a tick."""

    tick: _Count
    code: _Text


class _BudgetKeys(_Keys):
    """The table `budget`. `Budget` checks its values."""

    calls: Any = None
    tokens: Any = None
    cost: Any = None
    input_price: Any = None
    output_price: Any = None


class TrialKeys(_Keys):
    """The keys that shape a trial.

    At the top of a plan they hold for every condition, and a condition can replace them.
    """

    agents: _Count = _UNSET
    ticks: _Count = _UNSET
    settings: _Table = _UNSET
    personas: _Path = _UNSET
    encoding: _Text = _UNSET
    at: _List[_Intervention] = _UNSET
    model: Any = _UNSET
    base_url: _Text = _UNSET
    temperature: _Number = _UNSET
    reply_tokens: _Count = _UNSET
    interface: Interface = _UNSET
    schedule: Schedule = _UNSET
    max_steps: _Count = _UNSET
    max_rounds: _Count = _UNSET
    record: Recording = _UNSET
    context: Annotated[int, Field(ge=MIN_CONTEXT, lt=2**62), _whole_from(MIN_CONTEXT)] = _UNSET
    skills: _List[_Path] = _UNSET
    notes: Any = _UNSET
    packages: _List[_Text] = _UNSET
    read: _List[_Path] = _UNSET
    time_limit: _Number = _UNSET

    @field_validator("model")
    @classmethod
    def _model(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            names = ModelAssignment(dict.fromkeys(value)).models
            pairs = zip(names, value.values(), strict=True)
            return {who: _one_model(model, f".{who}") for who, model in pairs}
        return value if callable(value) else _one_model(value)

    @field_validator("notes")
    @classmethod
    def _notes(cls, value: Any) -> Any:
        """A file's name, the notes themselves, or `false` for none."""
        if value is None or value is False:
            return False
        if isinstance(value, Notes | Mapping):
            return shown_notes(value)
        return _valid(_Path, value)


class Plan(TrialKeys):
    """The keys at the top of a plan. Each table in `conditions` is checked as `TrialKeys`."""

    world: Any = _UNSET
    models: _Path = _UNSET
    name: _Text = _UNSET
    question: Annotated[Literal[""] | _Text, _must_be("some text")] = _UNSET
    seeds: _List[_Whole] = _UNSET
    conditions: _Table = _UNSET
    sweep: _Table = _UNSET
    baseline: _Text = _UNSET
    branch: _Whole = _UNSET
    metrics: _List[_Text] = _UNSET
    budget: Any = _UNSET
    survey: Any = _UNSET

    @field_validator("seeds", mode="wrap")
    @classmethod
    def _seeds(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        seeds = value if isinstance(value, list | tuple | range) else range(_valid(_Count, value))
        if seeds[MOST_TRIALS:]:
            raise _problem(f" gives more than {MOST_TRIALS:,} trials.")
        seeds = handler(seeds)
        if not seeds or len(set(seeds)) < len(seeds):
            raise _misfit("a count, or a list of different seeds", value)
        return seeds

    @field_validator("budget")
    @classmethod
    def _budget(cls, value: Any) -> Budget:
        if isinstance(value, Budget):
            return value
        return Budget(**dict(_BudgetKeys.model_validate(value)))


def _valid(kind: Any, value: Any) -> Any:
    return TypeAdapter(kind).validate_python(value, strict=True)


def _one_model(value: Any, below: str = "") -> Any:
    """TOML has no None, so `false` stands for no model too."""
    if value is None or value is False:
        return None
    if isinstance(value, str):
        if not value.strip():
            raise _misfit("some text", value, below)
    elif not callable(getattr(value, "complete", None)):
        raise _misfit("a model's name, or false for none", value, below)
    return value


def checked(
    kind: type[TrialKeys], path: str, given: Any, world_fields: Collection[str] = ()
) -> dict[str, Any]:
    """The keys that are given, in their order, with the values to use. `path` is their table's."""
    try:
        keys = kind.model_validate(given)
    except ValidationError as error:
        # A misspelt key is the likely cause of any other error.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _in_words(first, kind, path, world_fields) from None
    values = {key: getattr(keys, key) for key in given}
    if "at" in values:
        values["at"] = [
            (each.tick, checked_code(each.code, f"in {_path_to(path, ('at', index))}"))
            for index, each in enumerate(keys.at)
        ]
    return values


def _path_to(path: str, location: Sequence[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    whole = path + "".join(steps)
    return whole if path else whole.removeprefix(".")


def _in_words(
    error: ErrorDetails, kind: type[TrialKeys], path: str, world_fields: Collection[str]
) -> UsageError:
    location, value, context = error["loc"], error["input"], error.get("ctx", {})
    here = _path_to(path, location)
    match error["type"]:
        case "problem":
            return UsageError(here + context["words"])
        case "list_type":
            return misfit(here, "a list", value)
        case "missing":
            return misfit(_path_to(path, location[:-1]), "a table with a tick and its code", value)
        case "extra_forbidden" if len(location) == 1:
            return unknown_key(here, str(location[0]), kind.model_fields, world_fields)
        case "extra_forbidden":
            inner = _Intervention if location[0] == "at" else _BudgetKeys
            return unknown_key(here, str(location[-1]), inner.model_fields)
        case "literal_error":
            choices = get_args(kind.model_fields[str(location[0])].annotation)
            return UsageError(f"{here} cannot be {value!r:.60}. {nearest(value, choices)}")
    return UsageError(f"{here}: {context.get('error', error['msg'])}")


def unknown_key(
    path: str, key: str, known: Collection[str], world_fields: Collection[str] = ()
) -> UsageError:
    near = close_matches(key, [*known, *world_fields])
    if key in ("api_key", "key"):
        advice = "A plan holds no key. Set OPENAI_API_KEY, or name its variable in a models file."
    elif key == "interventions":
        advice = "Did you mean at?"
    elif key in Plan.model_fields and key not in TrialKeys.model_fields:
        advice = "It belongs at the top of the plan, above the first [table]."
    elif near and near[0] not in known:
        advice = f"Did you mean settings.{near[0]}?"
    else:
        advice = nearest(key, known)
    return UsageError(f"{path} is not a key. {advice}")


def shipped_plans() -> dict[str, Path]:
    folder = Path(str(files("townsim.worlds")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_plan(given: PathLike) -> tuple[dict[str, Any], Path]:
    """The plan's keys, unchecked, and the folder from which its paths start."""
    path, shipped = Path(given).expanduser(), shipped_plans()
    if str(given) in shipped and not path.is_file():
        path = shipped[str(given)]
    if path.suffix == ".py":
        raise UsageError(
            f"{given} is Python, and a plan is TOML. The least plan is one line in plan.toml: "
            f'world = "{given}"'
        )
    keys = read_toml(path, given, "plan", shipped)
    return {"name": path.stem} | keys, path.absolute().parent


def read_toml(path: Path, given: object, what: str, others: Collection[str] = ()) -> dict[str, Any]:
    """`given` is the file as the user named it, and `others` are names that they may have meant."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except FileNotFoundError:
        known = [*others, *map(str, sorted(path.parent.glob("*.toml")))]
        advice = f" {nearest(given, known)}" if known else ""
        raise UsageError(f"there is no {what} {given}.{advice}") from None
    except IsADirectoryError:
        raise UsageError(f"{given} is a folder. Give the {what}'s TOML file.") from None
    except OSError as error:
        raise UsageError(f"cannot read {given}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{given} is larger than 1 MB, so it is no {what}.")
    if (text := text_of(data)) is None:
        raise UsageError(f"{given} is not text. Save the {what} as TOML in UTF-8.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{given} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{given} is not valid TOML: {error}.") from None
