"""Turns the model and budget flags into models, and says who plays whom and at what cost."""

import logging
import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from townsim.agents.models import REASONING_REPLY_TOKENS
from townsim.agents.models.base import Model, Reply, Request, Usage
from townsim.agents.models.budget import Budget, BudgetTracker, SharedBudgetModel, has_limit
from townsim.agents.models.http.endpoint import Address
from townsim.agents.models.named import ModelsFile, chosen_file
from townsim.agents.models.reply_cap import ReplyCapModel
from townsim.agents.models.spec import ModelSpec, NamedModel, RecordedModel, spec_of
from townsim.cli import process
from townsim.errors import ModelError, ModelUnavailable, UsageError
from townsim.orchestrator.simulation.config import ModelAssignment
from townsim.orchestrator.simulation.controls import Controls
from townsim.orchestrator.simulation.forecast import Forecast
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.protocol import Player
from townsim.state.permissions.rights import WORLD
from townsim.state.world import Character
from townsim.util import count, money

_log = logging.getLogger("townsim.models")
# Before its first `=`, a model's own name has a path, a tag or a query, and a character's has none.
_FOR_SOME = re.compile(r"([^=:/@?]*)=(.*)", re.DOTALL)
_EVERYONE = Character.__name__

MANY_CALLS, MANY_TOKENS = 500, 1_000_000
_FLAGS = {
    "calls": "--max-calls",
    "tokens": "--max-tokens",
    "cost": "--max-cost",
    "input_price": "--input-price",
    "output_price": "--output-price",
}

_OF_ONE_MODEL = ("alias", "prices")
_MOST_NAMES = 3


@dataclass(frozen=True)
class ModelFlags:
    """The flags that choose and configure models."""

    models: list[str]
    base_url: str | None
    temperature: float | None
    reply_tokens: int | None
    file: Path | None = None
    """The models file, if `--models` gives one."""

    def names(self) -> dict[str, str]:
        """The model's name for each character or kind that is given one."""
        names: dict[str, str] = {}
        for flag in self.models:
            parts = _FOR_SOME.fullmatch(flag)
            who, name = (part.strip() for part in (parts.groups() if parts else ("", flag)))
            if not name:
                raise UsageError(f"--model takes NAME or WHO=NAME, not {flag!r}.")
            if (first := names.setdefault(who or _EVERYONE, name)) != name:
                raise UsageError(
                    f"--model gives {who or 'everyone'} both {first} and {name}. "
                    "Use WHO=NAME for one character or kind."
                )
        return names

    def words(self) -> list[str]:
        """The flags again, without any secret in the URL."""
        url = self.base_url and Address.parse(self.base_url, "the base URL").url
        given: list[tuple[str, object]] = [("--model", name) for name in self.models]
        given += [("--base-url", url), ("--temperature", self.temperature)]
        given += [("--reply-tokens", self.reply_tokens), ("--models", self.file)]
        return [f"{flag} {shlex.quote(str(value))}" for flag, value in given if value is not None]

    def applied_to(self, spec: ModelSpec) -> ModelSpec:
        spec = {**spec, "settings": dict(spec["settings"])}
        if self.temperature is not None:
            spec["settings"]["temperature"] = self.temperature
        if self.reply_tokens is not None:
            spec["settings"]["max_tokens"] = self.reply_tokens
            spec.pop("reasons", None)
        return spec


class CountedModel(ReplyCapModel):
    """A command's model: a named model under the default reply cap and the limit on calls."""

    def __init__(self, model: NamedModel, tracker: BudgetTracker) -> None:
        self.counts = SharedBudgetModel(model, tracker)
        super().__init__(self.counts, model.spec)
        self.cut_off = 0

    @property
    def usage(self) -> Usage:
        return self.counts.usage

    @property
    def last_error(self) -> ModelError | None:
        return self.counts.last_error

    async def complete(self, request: Request) -> Reply:
        reply = await super().complete(request)
        self.cut_off += reply.finish_reason == "length"
        return reply

    def raise_cap(self) -> None:
        super().raise_cap()
        _log.warning(
            "%s reasons at length, so its replies may now take %d tokens (--reply-tokens)",
            self.name,
            REASONING_REPLY_TOKENS,
        )


class Models:
    """The models of one command. `assignment` is what a Simulation takes as its `model`.

    `stored` is the settings of a run that is carried on. What the flags do not give stays as there.
    """

    def __init__(
        self,
        flags: ModelFlags | None = None,
        stored: Mapping[str, Any] | None = None,
        most_calls: int | None = None,
    ) -> None:
        self.all: list[CountedModel] = []
        # A run's own budget counts a call as one even if it was repeated with a larger cap.
        self._tracker = BudgetTracker(Budget(calls=most_calls))
        self._is_new = stored is None
        self._format_1 = bool(stored and stored.get("rules") == 1)
        self._file = ModelsFile(None) if flags is None else chosen_file(flags.file)
        self._has_used_url = False
        self.flags = flags = flags or ModelFlags([], None, None, None)
        names, recorded = flags.names(), stored["models"] if stored else {}
        served = [spec for spec in recorded.values() if spec and "base_url" in spec]
        if flags.base_url is not None and not (names or served):
            raise UsageError("--base-url needs --model NAME: which of the server's models?")
        if flags.file is not None and not (names or served):
            raise UsageError(f"--models needs --model NAME, one of: {', '.join(self._file)}.")
        # A model for every character is none for the world.
        kept = {
            who: spec
            for who, spec in recorded.items()
            if who not in names and (_EVERYONE not in names or who == WORLD.name)
        }
        by_function = bool(stored and stored["models_by_function"] and not names)
        self._carried_on: dict[str, Model] = {}
        self.assignment: Any = ModelAssignment.recorded(
            {"models": kept, "models_by_function": by_function}, self._recorded
        )
        named = {name: self._named(name, served) for name in dict.fromkeys(names.values())}
        self.assignment.models |= {who: named[name] for who, name in names.items()}
        if flags.base_url is not None and not self._has_used_url:
            raise UsageError(
                "--base-url would have no effect: it is for an OpenAI-compatible model that no "
                "models file names. Give the model its base_url in a models file."
            )

    def take_prices(self, budget: Budget) -> None:
        """Count costs by a budget's own prices, if it has any."""
        self._tracker.budget = replace(
            self._tracker.budget, input_price=budget.input_price, output_price=budget.output_price
        )

    def _named(self, name: str, served: list[ModelSpec]) -> Model:
        """The file's model of that name, or the run's. A new name is like the run's first model."""
        flags = self.flags
        if served and name not in self._file:
            like = {key: value for key, value in served[0].items() if key not in _OF_ONE_MODEL}
            same = (spec for spec in served if name in (spec["name"], spec.get("alias")))
            return self._recorded(next(same, like | {"name": name}))
        self._has_used_url |= name not in self._file
        model = self._file.named(name, flags.base_url, flags.temperature, flags.reply_tokens)
        return self._counted(model)

    def _recorded(self, spec: ModelSpec) -> Model:
        if "base_url" not in spec:
            return RecordedModel(spec)  # a program's own model: only its replies are left
        if repr(spec) not in self._carried_on:
            changed = self.flags.applied_to(spec)
            model = self._file.for_recorded(changed)
            if model is None:
                url = None if "provider" in spec else self.flags.base_url
                self._has_used_url |= url is not None
                model = NamedModel(changed, url, format_1=self._format_1)
                model.access()  # its question comes before a display takes the terminal
                if self.flags.words():
                    model.connect()  # a bad flag is refused at once
            self._carried_on[repr(spec)] = self._counted(model)
        return self._carried_on[repr(spec)]

    def _counted(self, model: NamedModel) -> CountedModel:
        self.all.append(CountedModel(model, self._tracker))
        return self.all[-1]

    @property
    def usage(self) -> Usage:
        return sum((model.usage for model in self.all), Usage())

    @property
    def calls(self) -> int:
        """Requests that a server replied to or refused."""
        return sum(model.usage.calls + model.counts.refusals for model in self.all)

    @property
    def cut_off(self) -> int:
        return sum(model.cut_off for model in self.all)

    @property
    def unproven(self) -> list[CountedModel]:
        """The models that have failed, and have never replied."""
        return [model for model in self.all if model.last_error and not model.usage.calls]

    def check_answered(self, patience: int = 0) -> None:
        """Raise if a model that has never replied has refused more than `patience` calls or, in a
        new run, is unavailable."""
        for model in self.unproven:
            if isinstance(model.last_error, ModelUnavailable):
                if self._is_new:
                    raise UsageError(str(model.last_error))
            elif model.counts.refusals > patience:
                raise UsageError(f"no call has succeeded: {model.last_error}")


@dataclass(frozen=True)
class CostControl:
    """The budget that the flags give, and whether the user has agreed to a large run."""

    budget: Budget
    agreed: bool

    @classmethod
    def of(
        cls,
        calls: int | None,
        tokens: int | None,
        cost: float | None,
        input_price: float | None,
        output_price: float | None,
        *,
        agreed: bool,
    ) -> Self:
        if (input_price is None) != (output_price is None):
            raise UsageError(
                "a cost needs both --input-price and --output-price, each for a million tokens."
            )
        budget = Budget(
            calls=calls,
            tokens=tokens,
            cost=cost,
            input_price=input_price,
            output_price=output_price,
        )
        return cls(budget, agreed)

    def under(self, kept: Budget) -> Self:
        """For a run whose file keeps a budget: that is a limit too, and may have the prices."""
        if self.budget.whole_run:
            return self
        prices = kept if self.budget.input_price is None else self.budget
        budget = replace(
            self.budget, input_price=prices.input_price, output_price=prices.output_price
        )
        return replace(self, budget=budget, agreed=self.agreed or has_limit(kept))

    def flags(self) -> list[str]:
        if self.budget.whole_run:  # the run file keeps it
            return []
        values = {flag: getattr(self.budget, name) for name, flag in _FLAGS.items()}
        return [f"{flag} {v}".removesuffix(".0") for flag, v in values.items() if v is not None]

    def forecast(self, expected: Forecast, more: str = "") -> str:
        def figures(measure: Callable[[Usage], Any], shown: Callable[[Any], str]) -> list[str]:
            return [shown(measure(each)) for each in (expected.low, expected.high, expected)]

        calls = "{} to {}".format(*figures(lambda usage: usage.calls, "{:,}".format))
        tokens = "{2} tokens ({0} to {1})".format(*figures(lambda usage: usage.tokens, _rounded))
        price = costing(None)
        if self.budget.cost_of(expected) is not None:
            price = ", costing {2} ({0} to {1})".format(*figures(self.budget.cost_of, money))
        likely = count(expected.calls, f"{more}model call")
        return f"Expect about {likely} ({calls}) and {tokens}{price}."

    def must_ask(self, expected: Usage) -> bool:
        return self.is_large(expected) and process.can_ask()

    def is_large(self, expected: Usage) -> bool:
        """Whether this is more than is spent without a budget or the user's agreement."""
        large = expected.calls > MANY_CALLS or expected.tokens > MANY_TOKENS
        return large and not has_limit(self.budget) and not self.agreed


def _rounded(tokens: int) -> str:
    return f"{round(tokens, 2 - len(str(tokens))):,}"


def costing(cost: float | None) -> str:
    """The end of a sentence on some calls."""
    return ", at an unknown price" if cost is None else f", costing {money(cost)}"


def agrees(forecast: str) -> bool:
    question = f"{forecast}\nThere is no budget, such as --max-calls N. Go on? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


@dataclass(frozen=True)
class PlayerSummary:
    """Who plays the characters: models, rules or a person."""

    rule_based: int = 0
    has_model: bool = False
    text: str = ""


def summarise_players(simulation: Simulation) -> PlayerSummary:
    controls = controls_of(simulation)
    summary = _of_characters(controls)
    for model, role in (controls.director, "director"), (controls.world_model, "game master"):
        if model is not None:
            text = f"{summary.text} {_label(model)} is the {role}."
            summary = PlayerSummary(summary.rule_based, True, text)
    return summary


def _label(model: Model) -> str:
    """A model's name in its models file, if it has one, or else its own."""
    return str((spec_of(model) or {}).get("alias", model.name))


def _of_characters(controls: Controls) -> PlayerSummary:
    players, person = controls.players(), controls.person
    groups: dict[str | None, list[Player]] = defaultdict(list)
    for player in (each for each in players if each.session != person):
        model = controls.model_of(player)
        groups[None if model is None else _label(model)].append(player)
    ruled = groups.pop(None, [])
    if not players:
        return PlayerSummary(text="The world has no characters.")
    if not groups and person is None:
        return PlayerSummary(
            len(ruled), False, "The characters are rule-based, with no language model."
        )
    kinds = Counter(player.kinds[0] for player in players)
    parts = [f"{name} plays {_who(group, kinds)}." for name, group in groups.items()]
    if person is not None:
        parts.insert(0, f"A person plays {person}.")
    if ruled:
        parts.append(f"Rule-based: {_who(ruled, kinds)}.")
    return PlayerSummary(len(ruled), bool(groups), " ".join(parts))


def _who(group: list[Player], everyone: Counter[str]) -> str:
    if len(group) == everyone.total():
        return "everyone"
    kinds = Counter(player.kinds[0] for player in group)
    if len(group) > _MOST_NAMES and all(everyone[kind] == size for kind, size in kinds.items()):
        return ", ".join(f"every {kind} ({size:,})" for kind, size in kinds.items())
    names = ", ".join(player.name for player in group[:_MOST_NAMES])
    more = len(group) - _MOST_NAMES
    return f"{names} and {more:,} more" if more > 0 else names
