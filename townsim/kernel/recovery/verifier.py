"""Records what a recovery can be checked against, and makes those checks."""

import math

from townsim import protocol as p
from townsim.kernel.guard.audit import take_effect
from townsim.kernel.recovery import checkpoint
from townsim.kernel.recovery.exactness import HASH_OF_TEXT, Audit
from townsim.kernel.recovery.variable_digests import (
    AT_A_TICK,
    UNKNOWABLE,
    StaticsWatch,
    data_only,
    digests_of,
    session_variables,
)
from townsim.kernel.serialization.transfer import Transfer


class Verifier:
    """A kernel's account of the state that lies outside its entities and tracked objects."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer, self._objects = transfer, transfer.store.objects
        self.statics = StaticsWatch(transfer.store.catalog, in_host=transfer.store.in_host)
        self._last_tick_end = 0
        self._had_other_hashes = False
        self.effect = ""
        """Something that an entry did outside the kernel since the last exact checkpoint."""

    def end_tick(self, entry: int) -> p.Digests | None:
        """The digests of what has changed since the last tick ended."""
        since, self._last_tick_end = self._last_tick_end, entry
        with self._objects.paused():
            variables = digests_of(session_variables(self._transfer.sessions, since), AT_A_TICK)
            digests = p.Digests(variables, self.statics.report(), 0 if since else HASH_OF_TEXT)
        return None if digests == p.Digests() else digests

    def judge(self, snapshot: p.Snapshot) -> list[str]:
        """Decide whether a snapshot that was just made is exact. Returns warnings."""
        with self._objects.paused():
            statics = self.statics.digests(large=True)
            audit = checkpoint.audit(self._transfer, self.statics)
            changed = dict.fromkeys(self.statics.changed(statics), "it belongs to the code")
            snapshot.doubts = changed | audit.doubts
            snapshot.exact &= not snapshot.doubts
            effect = take_effect(self._transfer.store) or self.effect
            snapshot.effect = self.effect = "" if snapshot.exact else effect
            # The journal is run in place of an inexact snapshot, and is then checked against it.
            variables = {} if snapshot.exact else session_variables(self._transfer.sessions)
            snapshot.digests = p.Digests(
                digests_of(variables, math.inf), data_only(statics), HASH_OF_TEXT
            )
        return self._unordered(audit)

    def differing(self, recorded: p.Digests) -> p.Digests:
        """Those of the recorded digests that the variables no longer have."""
        self._had_other_hashes |= recorded.hash_of_text not in (0, HASH_OF_TEXT)
        with self._objects.paused():
            values = session_variables(self._transfer.sessions) if recorded.variables else {}
            wanted = {label: values[label] for label in recorded.variables.keys() & values.keys()}
            variables = digests_of(wanted, math.inf)
            statics = self.statics.digests(large=True) if recorded.statics else {}
        return p.Digests(
            {k: x for k, x in recorded.variables.items() if x != variables.get(k)},
            {k: x for k, x in recorded.statics.items() if statics.get(k, x) not in (x, UNKNOWABLE)},
        )

    def verify(self, query: p.Verify) -> p.Outcome:
        outcome = p.Outcome(digests=self.differing(query.digests))
        if query.last:
            outcome.warnings = self._unordered(checkpoint.audit(self._transfer, self.statics))
            if effect := take_effect(self._transfer.store):
                self.effect = effect
                outcome.warnings.append(f"An entry {effect} again while the runtime was restored.")
        return outcome

    def _unordered(self, audit: Audit) -> list[str]:
        return [
            *(
                f"{label} holds a set of objects that are hashed by their addresses, so its order "
                "differs in each process, and after a recovery. Sort it before use, or use a list."
                for label in audit.by_address
            ),
            *(
                f"{label} holds a set whose order differs from what it was, because this process "
                "hashes text in another way. Use the process backend, or set PYTHONHASHSEED=0."
                for label in (audit.by_text if self._had_other_hashes else ())
            ),
        ]
