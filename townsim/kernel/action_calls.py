"""Supervises the actions that a session calls: their random numbers, and whether they are final."""

from typing import Any, Protocol

from townsim.kernel.cells.output import capturing
from townsim.kernel.dice import Dice
from townsim.kernel.seeding import position
from townsim.kernel.world_code import WorldCode
from townsim.state.actions import Action, Secrets
from townsim.state.permissions.rights import Rights
from townsim.state.transaction import Transaction


class Committer(Protocol):
    """The work that can keep a final action from being undone: a cell, or a reveal."""

    def check_final(self, txn: Transaction) -> None:
        """Raise if the transaction could not commit now."""

    def commit_final(self, txn: Transaction, name: str) -> None: ...


class ActionCalls:
    """The supervisor of the actions in one cell, hook or query.

    Without a committer, `final` has no effect: no agent can make that work fail afterwards.
    """

    __slots__ = ("_code", "_committer", "_dice", "exposed", "is_final", "may_draw")

    def __init__(self, dice: Dice, code: WorldCode, committer: Committer | None = None) -> None:
        self._dice = dice
        self._code = code
        self._committer = committer
        self.is_final = False
        self.may_draw = not dice.shared
        """Whether any of the actions could need a stream of its own."""
        self.exposed: dict[Action, str] = {}
        """The uncommitted actions that an agent could profit from undoing, and what each did."""

    def run(
        self,
        txn: Transaction,
        action: Action,
        rights: Rights,
        entity: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        dice, trial = self._dice, "" if txn.moves is None else txn.moves.trial
        secrets: Secrets = {}
        self.is_final, steps, capture = False, len(txn.undo), capturing.get()
        printed = capture and capture.length
        drew = False
        if not self.may_draw:
            result = action.for_session(txn, self, secrets, rights, entity, args, kwargs)
        elif not self._code.may_draw(action, (entity, *args, *kwargs.values())):
            before = position(True)
            try:
                result = action.for_session(txn, self, secrets, rights, entity, args, kwargs)
            finally:
                if position(True) != before:
                    self._code.note_unforeseen_draw(txn)
        else:
            stream, callers = dice.start_action(trial)
            try:
                result = action.for_session(txn, self, secrets, rights, entity, args, kwargs)
            finally:
                drew = dice.end_action(stream, callers, trial)
        if not (self.is_final or drew or secrets) or self._committer is None or txn.read_only:
            return result
        if drew and trial:
            txn.notes.append(
                f"{action.name}() depends on chance, and this was only a trial. It draws again "
                "when all moves are made."
            )
        if self.is_final:
            self._committer.commit_final(txn, action.name)
        elif drew and not trial:
            self.exposed[action] = "drew random numbers"
        elif (
            (result is not None or printed != (capture and capture.length))
            and len(txn.undo) > steps  # or there is no price to get back
            and any(owner.entity is not txn.rights.me for owner, *_ in secrets)
        ):
            how = "printed text" if result is None else "returned a value"
            self.exposed[action] = f"read private fields and {how}"
        return result

    def check_final(self, txn: Transaction) -> None:
        if self._committer is not None and not txn.read_only:
            self._committer.check_final(txn)

    def warnings(self) -> list[str]:
        """What the world's author should know if the uncommitted actions are undone."""
        return [_warning(action, what) for action, what in self.exposed.items()]


def _warning(action: Action, what: str) -> str:
    name, remedy = f"{action.owner.__name__}.{action.name}", "@action(final=True)"
    if action.owner is object:  # the method of an injected object
        name, remedy = action.name, f"Calling it from an entity's {remedy}"
    return (
        f"An agent's failed cell undid {name}(), which {what}. An agent can fail on purpose, to "
        f"take back bad luck or to learn a secret for free. {remedy} rules that out."
    )
