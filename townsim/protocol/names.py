"""The names on which a host and its kernel agree: of variables, files and bridges."""

import keyword
import re

from townsim.errors import UsageError
from townsim.state.records import snake_case

KEPT_AS = "last_output"
"""The variable that holds the output of a cell that printed too much to be shown."""

CODE_FILE = "injection.py"
"""The file of a skill that holds its code."""

SAVING = "save skill"
"""The bridge that writes a skill to the user's folder. No variable can have this name."""


def variable_for(label: str) -> str:
    """A valid variable name that resembles an entity's label."""
    name = re.sub(r"\W+", "_", snake_case(label)).strip("_")
    usable = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return name if usable and name != "me" else "target"


def agent_variable(name: str) -> str:
    return name if name.isidentifier() else variable_for(name)


def check_name(name: str) -> None:
    usable = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    if not usable or name.startswith("__"):
        raise UsageError(f"{name!r} cannot be a variable's name.")
