"""Every error that townsim raises, under one root."""

from typing import Any


class TownsimError(Exception):
    """The root of townsim's errors. The message names the cause and reads well alone."""


class UsageError(TownsimError, ValueError):
    """A mistake in what was asked for: an argument, a name, a file. Nothing was changed."""


class WrongType(UsageError, TypeError):
    """A retrieved object is not of the type that was asked for. It stays in the runtime."""


class CheckFailed(UsageError):
    """An object did not pass the check of a handoff. The receiver got nothing."""


class StageFailed(TownsimError):
    """A pipeline's stage gave no acceptable output. What the others finished is in its file."""

    outputs: dict[str, Any]
    """The `PipelineOutputs` of the stages and items that did pass."""


class WorldError(TownsimError):
    """A bug in a world's own code: a hook raised, or a law of the whole world broke."""


class Refused(TownsimError):
    """The running code may not do this. Its session carries on."""


class LawBroken(Refused):
    """A change would break a law, so it was undone. The session carries on."""


class CellFailed(TownsimError):
    """A cell that was run for a `Ref` failed. The world is unchanged and the runtime carries on."""


class ToolError(TownsimError):
    """A server's tool reported a failure, or the server gave no answer. The session carries on."""


class RuntimeLost(TownsimError):
    """The runtime is closed or could not be started, and so are its sessions."""


class StorageError(TownsimError):
    """The run file could not be written. It is intact, and the run can go on once there is room."""


class BudgetSpent(TownsimError):
    """The budget allows no further model call. The run can go on with a new one."""


class ModelError(TownsimError):
    """A model gave no reply to one request. The agent's session carries on."""


class ModelUnavailable(ModelError):
    """No request to this model can succeed for now: no server, a bad key, no quota."""


class ModelNotGiven(ModelUnavailable):
    """A reopened run needs a model of the program that made it, which its file cannot hold."""


class ContextOverflow(ModelError):
    """The request is longer than the model's context window."""

    window = 0
    """The window in tokens, or 0 if it is not known."""
    suspected = False
    """Whether only the size of a refused request suggests this, and not the server's words."""
