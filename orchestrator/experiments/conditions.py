"""Expands a plan into its conditions, and says what each condition's trials are made from."""

import ast
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from townsim.agents.models.base import Model, name_of
from townsim.agents.models.budget import Budget
from townsim.agents.models.named import ModelsFile, chosen_file
from townsim.agents.models.spec import identity_of, spec_of
from townsim.agents.notes import shown_notes
from townsim.errors import UsageError
from townsim.kernel.guard.policy import Guard
from townsim.kernel.serialization.modules import own_sources
from townsim.orchestrator.experiments.plan import (
    MOST_TRIALS,
    Plan,
    TrialKeys,
    checked,
    located,
    misfit,
    nearest,
    table,
    unknown_key,
)
from townsim.orchestrator.experiments.questionnaire import Questionnaire, questionnaire
from townsim.orchestrator.simulation.config import (
    ModelAssignment,
    check_world,
    checked_settings,
    plain_settings,
    settable_field,
    usual_size,
)
from townsim.orchestrator.simulation.world_loader import (
    BUILT_IN,
    StoredCode,
    find_world,
    read_personas,
)
from townsim.protocol.types import Limits, Source
from townsim.runs.experiment import PREFIX, Condition, Manifest
from townsim.state.records import snake_case
from townsim.state.schema import schema_of
from townsim.state.world import World

DEFAULT_TICKS = 48
DEFAULT_SEEDS = 10
_AS_THEY_ARE = ("interface", "schedule", "max_steps", "max_rounds", "record", "context", "packages")
_AFTER_A_BRANCH = ("settings", "at", "ticks", "model", "base_url", "temperature", "reply_tokens")
_WORLDS = ", ".join(BUILT_IN)

Keys = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """All that one condition's trials are made from, apart from their seeds."""

    world: type[World]
    ticks: int
    settings: dict[str, Any]
    options: dict[str, Any]
    """The other arguments of `Simulation`."""
    model: Any
    """The choice of models as `Simulation` takes it. A mapping has names for its keys."""
    at: list[tuple[int, str]]
    stored_code: StoredCode | None = None
    """The code of the folder's earlier trials, where it is to run in place of `world`."""
    granted: Mapping[str, str] = field(default_factory=dict)
    """Each path that may be read, with the path as the plan gives it."""

    @property
    def guard(self) -> Guard | None:
        guard: Guard | None = self.options.get("guard")
        return guard

    @property
    def models(self) -> list[Model]:
        """The models that are known in advance, and so not those that a function will choose."""
        return [model for model in ModelAssignment(self.model).models.values() if model is not None]

    @property
    def chooses_by_function(self) -> bool:
        return bool(ModelAssignment(self.model).record()["models_by_function"])

    @property
    def is_rule_based(self) -> bool:
        return not self.models and not self.chooses_by_function

    @property
    def players(self) -> str:
        if self.chooses_by_function:
            return "chosen by a function"
        assigned = ModelAssignment(self.model).models
        names = [model_label(model) for model in assigned.values()]
        if "Character" not in assigned and not self.is_rule_based:
            names.append("any others rule-based")
        return ", ".join(dict.fromkeys(names)) or "rule-based"

    def fingerprint(self) -> dict[str, Any]:
        """The spec as JSON, by which a changed plan is noticed.

        A server's address is left out, since it may move or hold a password.
        """
        specs = {who: spec_of(model) for who, model in ModelAssignment(self.model).models.items()}
        models = {who: identity_of(spec) for who, spec in specs.items() if spec}
        options = {"interface": "auto", "schedule": "lockstep"} | self.options
        options["skills"] = [Path(place).name for place in options.get("skills", ())]
        if options.pop("guard", None):
            options["read"] = {given: _contents(Path(at)) for at, given in self.granted.items()}
        settings = {
            f"settings.{name}": self.granted.get(value, value) if type(value) is str else value
            for name, value in self.settings.items()
        }
        return dict(
            plain_settings(
                {
                    "world": _code_digest(self.world),
                    "ticks": self.ticks,
                    **settings,
                    **options,
                    "model": "function" if self.chooses_by_function else models,
                    "at": self.at,
                }
            )
        )


def _contents(place: Path) -> str:
    """A digest of a file, or of all the files in a folder but the hidden ones."""
    whole = hashlib.sha256()
    try:
        for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
            name = file.relative_to(place)
            if file.is_file() and not any(part.startswith((".", "__")) for part in name.parts):
                status = file.stat()
                whole.update(bytes(name) + _file_digest(file, status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
    return whole.hexdigest()[:12]


@lru_cache(maxsize=4096)
def _file_digest(file: Path, *version: int) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def model_label(model: Model | str | None) -> str:
    if model is None or isinstance(model, str):
        return model or "rule-based"
    name = name_of(model)
    return f"{name} (scripted)" if getattr(model, "scripted", 0) and name != "scripted" else name


@lru_cache(maxsize=16)
def _code_digest(world: type[World]) -> str:
    """A world's name and a hash of its source, in which comments and layout do not count.

    A class in a script or a notebook has only its name.
    """
    return f"{world.__qualname__} {source_digest(own_sources(world.__module__, set()))}"


def source_digest(sources: Iterable[Source]) -> str:
    texts = []
    for source in sources:
        with suppress(SyntaxError):  # a module that is named, and never imported
            texts.append(ast.unparse(ast.parse(source.text)))
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:12]


class TrialSpecBuilder:
    """Makes a `TrialSpec` from checked keys. Conditions that name the same model share it."""

    def __init__(self, world: type[World], folder: Path, models: ModelsFile) -> None:
        self.world = world
        self._file = models
        self.folder = folder
        self._models: dict[tuple[Any, ...], Model] = {}

    def build(self, keys: Mapping[str, Any]) -> TrialSpec:
        settings, agents = dict(keys.get("settings", {})), usual_size(self.world)
        if "personas" in keys:
            path = self._path(keys["personas"])
            settings["personas"] = read_personas(self.world, path, keys.get("encoding"))
            agents = len(settings["personas"])
        options = {name: keys[name] for name in _AS_THEY_ARE if name in keys}
        options["agents"] = keys.get("agents", agents)
        if "skills" in keys:
            options["skills"] = [self._path(place) for place in keys["skills"]]
            for place in options["skills"]:
                if not place.exists():
                    raise UsageError(f"there is no skill at {place}.")
        if notes := keys.get("notes"):
            options["notes"] = shown_notes(self._path(notes) if isinstance(notes, str) else notes)
        paths = {given: str(self._path(given).absolute()) for given in keys.get("read", ())}
        for given, place in paths.items():
            if not Path(place).exists():
                raise UsageError(f"`read` names {given}, and there is no {place}.")
        if paths:
            options["guard"] = Guard(read=list(paths.values()))
            # A world runs in a folder of its own, so it needs the whole path.
            settings |= {name: paths.get(v, v) for name, v in settings.items() if type(v) is str}
        if "time_limit" in keys:
            options["limits"] = Limits(time=keys["time_limit"])
        ticks, at = keys.get("ticks", DEFAULT_TICKS), keys.get("at", [])
        for tick, _ in at:
            if tick > ticks:
                raise UsageError(f"`at` has tick {tick}, but `ticks` ends the trials at {ticks}.")
        spec = TrialSpec(
            world=self.world,
            ticks=ticks,
            settings=checked_settings(self.world, settings),
            options=options,
            model=self._model(keys.get("model"), keys),
            at=at,
            granted={place: given for given, place in paths.items()},
        )
        named = [id(model) for model in self._models.values()]
        if not spec.is_rule_based and not any(id(model) in named for model in spec.models):
            for key in keys.keys() & {"temperature", "reply_tokens"}:
                raise UsageError(
                    f"{key} would have no effect, as it is for models that are given by name. "
                    "Set it on the model itself."
                )
        return spec

    def _path(self, place: str) -> Path:
        return self.folder / Path(place).expanduser()

    def _model(self, given: Any, keys: Mapping[str, Any]) -> Any:
        if isinstance(given, Mapping):
            return {who: self._model(each, keys) for who, each in given.items()}
        if not isinstance(given, str):
            return given
        url, temperature, longest = map(keys.get, ("base_url", "temperature", "reply_tokens"))
        key = (given, url, temperature, longest)
        if key not in self._models:
            self._models[key] = self._file.named(given, url, temperature, longest)
        return self._models[key]


class ConditionSpec(NamedTuple):
    """A condition or the shared prefix, and how to run it. Either is a variant of the plan."""

    condition: Condition
    spec: TrialSpec
    start: int | None = None
    """The tick at which it leaves the shared prefix. Its settings are then assigned there."""


@dataclass(frozen=True)
class Design:
    """A checked plan: its conditions, the prefix that they share, if any, and its budget."""

    manifest: Manifest
    variants: list[ConditionSpec]
    prefix: ConditionSpec | None
    budget: Budget
    survey: Questionnaire | None = None


def world_of(given: Any, folder: Path) -> type[World]:
    if given is None:
        raise UsageError(f'the plan names no world. Add world = "FILE.py", or one of: {_WORLDS}.')
    if isinstance(given, str | Path):
        is_file = re.search(r"\.py(:[^/]*)?$", str(given))
        return find_world(str(folder / Path(given).expanduser()) if is_file else str(given))
    check_world(given)
    world: type[World] = given
    return world


def design(given: Mapping[str, Any], folder: Path) -> Design:
    """Check a plan's keys and expand them. `folder` is where the plan's paths start."""
    if "world" not in given:
        checked(Plan, "", given)  # it may be misspelt
    world = world_of(given.get("world"), folder)
    plan = checked(Plan, "", given, schema_of(world).fields)
    base = {key: value for key, value in plan.items() if key in TrialKeys.model_fields}
    _check_fields(world, "", base)
    seeds, branch = plan.get("seeds", list(range(DEFAULT_SEEDS))), plan.get("branch")
    models = folder / Path(plan["models"]).expanduser() if "models" in plan else None
    builder = TrialSpecBuilder(world, folder, chosen_file(models))
    prefix = None if branch is None else _prefix(builder, base, branch)
    variants = []
    for name, own in _conditions(world, plan, len(seeds)):
        with located(f"condition {name}" if own else ""):
            variants.append(_variant(name, own, builder.build(merged(base, own)), prefix))
    names = [variant.condition.name for variant in variants]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"the condition {twice} is there twice.")
    baseline = plan.get("baseline", "baseline" if "baseline" in names else names[0])
    if baseline not in names:
        raise UsageError(f"the baseline, {baseline}, is no condition. {nearest(baseline, names)}")
    manifest = Manifest(
        name=plan.get("name", snake_case(world.__name__)),
        question=plan.get("question", ""),
        world=world.__name__,
        seeds=seeds,
        baseline=baseline,
        conditions=[variant.condition for variant in variants],
        metrics=plan.get("metrics", []),
        branch_tick=branch,
    )
    survey = _survey(plan["survey"], folder, variants) if "survey" in plan else None
    return Design(manifest, variants, prefix, plan.get("budget", Budget()), survey)


def _survey(given: Any, folder: Path, variants: list[ConditionSpec]) -> Questionnaire:
    with located("survey"):
        asked = questionnaire(given, folder)
        if (wave := max(asked.ticks)) > (end := max(each.spec.ticks for each in variants)):
            raise UsageError(f"it has a wave at tick {wave}, but the trials end at {end}.")
    return asked


def merged(base: Keys, own: Keys) -> Keys:
    """`own` keys over `base` keys. Settings are replaced one by one, and interventions add up."""
    both = base | own
    if "settings" in base and "settings" in own:
        both["settings"] = table("settings", base["settings"]) | own["settings"]
    if "at" in base and "at" in own:
        both["at"] = [*base["at"], *own["at"]]
    return both


def folder_name(name: str) -> str:
    """A folder's name that is different for each name, even where the file system ignores case."""
    plain = re.sub(r"[^a-z0-9.=-]+", "-", name.lower()).strip("-.=")[:60]
    if re.fullmatch(r"[a-z0-9][a-z0-9_.=-]{0,60}", name):
        return name
    return f"{plain or 'x'}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def _check_fields(world: type[World], path: str, keys: Keys) -> None:
    with located(f"{path}.settings" if path else "settings"):
        for name in keys.get("settings", {}):
            settable_field(world, name)


def _conditions(world: type[World], plan: Keys, seeds: int) -> Iterator[tuple[str, Keys]]:
    """Each named condition, with each combination of the swept values."""
    named = {}
    for name, keys in plan.get("conditions", {}).items():
        if not name.strip() or not name.isprintable():
            raise UsageError(f"{name!r} cannot be a condition's name.")
        path = f"conditions.{name}"
        named[name] = checked(TrialKeys, path, keys, schema_of(world).fields)
        _check_fields(world, path, named[name])
    axes = _axes(world, plan.get("sweep", {}))
    if max(len(named), 1) * math.prod(map(len, axes)) * seeds > MOST_TRIALS:
        raise UsageError(f"the plan has more than {MOST_TRIALS:,} trials. Split it.")
    for (name, own), *levels in itertools.product(named.items() or [("", {})], *axes):
        for _, keys in levels:
            for key in _flat(own).keys() & _flat(keys).keys() - {"at"}:
                raise UsageError(f"{key} is in the sweep, so conditions.{name} cannot set it.")
            own = merged(own, keys)
        yield ", ".join(filter(None, [name, *(label for label, _ in levels)])) or "baseline", own


def _axes(world: type[World], sweep: Keys) -> list[list[tuple[str, Keys]]]:
    """For each swept key, its levels: a label, and the keys that it stands for."""
    sweepable = [key for key in TrialKeys.model_fields if key != "base_url"]
    for key in sweep:
        if key not in sweepable:
            raise unknown_key(f"sweep.{key}", key, sweepable, schema_of(world).fields)
    _check_fields(world, "sweep", {"settings": table("sweep.settings", sweep.get("settings", {}))})
    axes = []
    for path, values in _flat(sweep).items():
        if not isinstance(values, list | tuple | range) or not values:
            raise misfit(f"sweep.{path}", "a list of values to try", values)
        key, _, name = path.partition(".")
        levels = []
        for position, given in enumerate(values[: MOST_TRIALS + 1], 1):
            value = given if name else checked(TrialKeys, "sweep", {key: given})[key]
            text = _shown(key, value)
            text = text if isinstance(text, str) else json.dumps(text)
            label = text if len(text) <= 40 and text.isprintable() else f"#{position}"
            levels.append((f"{name or key}={label}", {key: {name: value} if name else value}))
        axes.append(levels)
    return axes


def _flat(keys: Keys) -> Keys:
    settings = {f"settings.{name}": value for name, value in keys.get("settings", {}).items()}
    return {key: value for key, value in keys.items() if key != "settings"} | settings


def _shown(key: str, value: Any) -> Any:
    if key != "model":
        return plain_settings({key: value})[key]
    if isinstance(value, Mapping):
        return {who: model_label(each) for who, each in value.items()}
    return model_label(value) if hasattr(value, "complete") or not callable(value) else "function"


def _prefix(builder: TrialSpecBuilder, base: Keys, branch: int) -> ConditionSpec:
    early = [each for each in base.get("at", []) if each[0] <= branch]
    spec = builder.build(base | {"ticks": branch, "at": early})
    condition = Condition(
        name=PREFIX.name, folder=PREFIX.folder, players=spec.players, recipe=spec.fingerprint()
    )
    return ConditionSpec(condition, spec)


def _variant(name: str, own: Keys, spec: TrialSpec, prefix: ConditionSpec | None) -> ConditionSpec:
    fingerprint, start = spec.fingerprint(), None
    if prefix is not None:
        start = prefix.spec.ticks
        for key in own:
            if key not in _AFTER_A_BRANCH:
                raise UsageError(
                    f"{key} is fixed before the branch, so it cannot differ. Leave out `branch`."
                )
        if spec.ticks <= start or any(tick <= start for tick, _ in own.get("at", [])):
            raise UsageError(
                f"`ticks`, and each tick in `at`, must be after the branch at {start}."
            )
        fingerprint["branch"] = prefix.condition.recipe
        spec = replace(
            spec,
            settings={name: spec.settings[name] for name in own.get("settings", {})},
            at=[each for each in spec.at if each[0] > start],
        )
    varies = {key: _shown(key, value) for key, value in _flat(own).items() if key != "base_url"}
    condition = Condition(
        name=name,
        folder=folder_name(name),
        players=spec.players,
        varies=varies,
        recipe=fingerprint,
    )
    return ConditionSpec(condition, spec, start)
