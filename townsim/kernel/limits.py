"""The limits on a cell."""

import dataclasses
from dataclasses import dataclass

from townsim.errors import UsageError

HOOK_TIME_FACTOR = 20
"""A World hook may take this many times as long as a cell."""
_LEAST_MEMORY = 128 * 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one cell may use."""

    time: float = 30.0
    """Seconds of running. Waiting in the queue does not count."""
    output: int = 4_000
    """Characters of output. Of more, the start and the end are kept."""
    calls: int = 1_000
    """Calls out, to bridges and tools."""
    snapshot: int = 256 * 2**20
    """Bytes of plain objects that are saved for a rollback. What does not fit is named."""
    memory: int = 8 * 2**30
    """Bytes that the kernel may hold while a cell or hook runs, with all objects and variables."""
    code: int = 100_000
    """Characters of source."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = (int, float) if field.type is float else (int,)
            if type(value) not in kinds or not 0 < value < 2**62:
                raise UsageError(f"Limits.{field.name} must be a positive number, not {value!r}.")
        if self.memory < _LEAST_MEMORY:
            raise UsageError(
                f"Limits.memory is in bytes, and must be at least {_LEAST_MEMORY:,}, "
                f"not {self.memory:,}."
            )
