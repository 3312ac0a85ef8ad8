"""The sessions that were opened by name, and when each expires."""

import itertools
import math
import time
from dataclasses import dataclass, field

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.runtime.engine import Engine


@dataclass(eq=False)
class Lease:
    """One opening of a session: its time to live, its last use and its count of resets."""

    ttl: float | None
    last_used: float
    resets: int = 0
    serial: int = field(default_factory=itertools.count().__next__)
    """Identifies the lease in an attached process, which has only a copy."""


class SessionRegistry:
    """The leases of a runtime's open sessions.

    Expiry is checked whenever a session is used, opened or listed. It goes by the wall clock, so
    that time passes while a persistent runtime is closed.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.leases = {name: Lease(ttl, used) for name, ttl, used in engine.journal.sessions()}
        self._next_expiry = 0.0

    def expire(self) -> None:
        now = time.time()
        if now >= self._next_expiry:
            with self.engine.lock:
                ends = {n: x.last_used + x.ttl for n, x in self.leases.items() if x.ttl is not None}
                self._next_expiry = min((e for e in ends.values() if e > now), default=math.inf)
                for name in [name for name, end in ends.items() if end <= now]:
                    self.close(name)

    def open(self, name: str, ttl: float | None) -> Lease:
        with self.engine.lock:
            lease = self.leases.setdefault(name, Lease(ttl, 0.0))
            if ttl is not None:
                lease.ttl, self._next_expiry = ttl, 0.0
            self._renew(name, lease)
            self.engine.journal.flush()
            return lease

    def use(self, name: str, lease: Lease) -> None:
        if self._next_expiry != math.inf:
            self.expire()
        if self.leases.get(name) is not lease:
            raise UsageError(f"the session {name!r} has been closed or has expired. Open it again.")
        if lease.ttl is not None:
            self._renew(name, lease)

    def _renew(self, name: str, lease: Lease) -> None:
        lease.last_used = time.time()
        self.engine.journal.note_session(name, lease.ttl, lease.last_used)

    def close(self, name: str, *, reset: bool = False) -> None:
        def forget(_: object) -> None:
            self.engine.journal.forget_session(name, closed=not reset)
            if reset:
                self.leases[name].resets += 1
            else:
                del self.leases[name]

        self.engine.submit([p.CloseSession(name, reset)], forget)
