"""The flags that widen what cells may reach."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from townsim.kernel.guard.policy import Guard


@dataclass(frozen=True)
class GrantFlags:
    packages: list[str] | None
    workspace: Path | None
    read: list[Path] | None

    def options(self) -> dict[str, Any]:
        """As a Simulation takes them."""
        guard = Guard(read=self.read or ())
        return {"packages": self.packages or (), "workspace": self.workspace, "guard": guard}

    def words(self) -> list[str]:
        """What a later command must give again. A run keeps its packages."""
        given = [("--workspace", self.workspace), *(("--read", path) for path in self.read or ())]
        return [f"{flag} {shlex.quote(str(path))}" for flag, path in given if path is not None]


def with_flags_named(message: str) -> str:
    """The warning about grants that a reopened run lacks is in Python's terms."""
    if "which a run file cannot grant itself" in message:
        return f"{message} The flags are --workspace and --read."
    return message
