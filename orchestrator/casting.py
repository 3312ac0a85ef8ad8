"""Decides which model plays which character."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from townsim.agents.mind import check_model
from townsim.agents.model import Model
from townsim.errors import UsageError
from townsim.kernel.protocol import Player
from townsim.state.schema import known_classes
from townsim.state.world import Character

ModelChoice = Model | Mapping[Any, Model | None] | Callable[[Any], Model | None] | None


class Casting:
    """A mapping's keys are names, classes or names of classes. The most specific one wins."""

    def __init__(self, choice: ModelChoice) -> None:
        self._function: Callable[[Any], Model | None] | None = None
        self._models: dict[str, Model | None] = {}
        if isinstance(choice, Mapping):
            self._models = {_key(key): model for key, model in choice.items()}
        elif callable(choice) and not hasattr(choice, "complete"):
            self._function = choice
        else:
            self._models = {Character.__name__: choice}  # type: ignore[dict-item]
        for model in self._models.values():
            if model is not None:
                check_model(model)

    def check(self, players: list[Player]) -> None:
        """A misspelt key would quietly leave a character rule-based."""
        known = {name for player in players for name in (player.name, *player.kinds)}
        known.update(cls.__name__ for cls in known_classes() if issubclass(cls, Character))
        for key in self._models.keys() - known:
            near = difflib.get_close_matches(key, sorted(known), n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UsageError(f"a model is given for {key}, which is no character or kind.{hint}")

    def model_for(self, player: Player, character: Callable[[], Any]) -> Model | None:
        if self._function is None:
            keys = (key for key in (player.name, *player.kinds) if key in self._models)
            return self._models.get(next(keys, ""))
        model = self._function(character())
        if model is not None:
            check_model(model)
        return model


def _key(key: object) -> str:
    if isinstance(key, type) and issubclass(key, Character):
        return key.__name__
    if not isinstance(key, str):
        raise UsageError(f"{key!r} is neither a character's name nor a Character class.")
    return key
