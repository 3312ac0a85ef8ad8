"""Notices a run in which no model call succeeds, or no agent can act, so that it fails."""

from townsim.errors import ModelError, TownsimError, WorldError

PATIENCE = 10
"""Turns that may be lost before any is played. A run that ends sooner fails at its end."""


class NobodyActed(WorldError):
    """The error for a run whose characters' own hooks raised in every turn."""


class LostTurns:
    """A count of the turns that were lost to an error since a simulation was opened."""

    def __init__(self) -> None:
        self._anyone_observed = self._model_played = False
        self._lost = {True: 0, False: 0}
        """By whether a model was to play the turn."""
        self._causes: dict[bool, ModelError | str] = {}

    def observed(self) -> None:
        self._anyone_observed = True

    def model_played(self) -> None:
        self._model_played = True

    def lost(self, cause: ModelError | str, *, has_model: bool) -> None:
        """`cause` is the model's error, or the message of a hook's."""
        self._lost[has_model] += 1
        self._causes[has_model] = cause

    def failure(self, *, at_end: bool) -> TownsimError | None:
        """The error with which the run is to stop now, if any."""
        for has_model, went_well in ((True, self._model_played), (False, self._anyone_observed)):
            if not went_well and self._lost[has_model] > (0 if at_end else PATIENCE):
                cause = self._causes[has_model]
                if isinstance(cause, ModelError):
                    return ModelError(f"no call has succeeded: {cause}")
                who = "no agent with a model" if self._anyone_observed else "no agent"
                return NobodyActed(f"{who} could act: {cause}")
        return None
