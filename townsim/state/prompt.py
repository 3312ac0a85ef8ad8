"""`Prompt`, the templates from which a world's messages to its agents are made."""

import re
from dataclasses import dataclass, fields

from townsim.errors import WorldError
from townsim.util import did_you_mean

_PART = re.compile(r"\{([a-z_]+)\}")
_PARTS = {
    "system": ("rules", "helpers", "access", "names", "persona", "instructions"),
    "turn": ("tick", "observation", "memories", "actions"),
    "memories": ("memories",),
    "possible": ("actions",),
    "menu": ("actions",),
    "done": ("changes",),
    "waking": ("since", "reason", "output"),
}

_CODE = """\
You act by replying with one ```python block. You are then shown what it printed, or its error.
- To act, call a method marked @action, on `me` or on another object.
- To look, print a field or the result of a method marked @view.
- If a block fails, nothing in it happens.
- To do nothing, reply: pass"""

_CHOICE = """\
You act by choosing one action from a list. To do nothing, choose wait.
Reply with one JSON object and nothing else, in this form:
{"action": {"name": "...", "arguments": {...}}}"""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """The wording of what agents are told. `Prompt()` is a neutral one, which advises nothing.

    Put one in a field, of any name, of the World or of a Character. A character's own comes first.
    Agents cannot see that field, and the run stores it like any other:

        class Market(World):
            prompt: Prompt = Prompt(system="{persona}\\n\\n{rules}\\n\\n{names}")

    A word in braces stands for a part. Parts may be reordered or left out, and an empty one leaves
    no gap. Other braces are plain text.
    """

    system: str = "{rules}\n\n{helpers}\n\n{access}\n\n{names}\n\n{persona}\n\n{instructions}"
    """The system message. `access` says what code may import, `names` lists the variables and
    classes, `persona` is the character's `instructions()`, and `instructions` are the agent's own.
    """
    code: str = _CODE
    """`{rules}` for an agent that writes code."""
    choice: str = _CHOICE
    """`{rules}` for an agent that chooses from a menu."""
    tools: str = "You act by calling tools. To do nothing, call wait."
    """`{rules}` for an agent that calls tools."""
    rest: str = "- rest(ticks) skips your next turns, unless someone speaks to you."
    """A line of `{helpers}`, like the next two. `World.agent_helpers` says which agents have."""
    memory: str = "- remember(text) keeps a fact, and recall(query) finds such facts."
    llm_query: str = "- llm_query(prompt) asks a language model, which sees only that prompt."
    turn: str = "Tick {tick}. It is your turn.\n{observation}\n{memories}\n\n{actions}"
    """The message that opens a turn. `actions` is `possible` or `menu`, and is last if left out."""
    memories: str = "You remember:\n{memories}"
    possible: str = "Besides the actions that you always have, these are possible now:\n{actions}"
    """The actions with a `when=` that holds, for an agent that writes code."""
    menu: str = "Choose one action:\n{actions}"
    same_menu: str = "Choose one action from the latest list."
    """Stands for `menu` while that stays the same. If it is empty, the menu is repeated."""
    done: str = "Done. {changes}"
    """The result of a cell that succeeded, unless its actions answered in their own words."""
    sealed: str = "Your actions so far will take effect when everyone has chosen."
    no_action: str = "Nothing happened, because your reply has no action."
    waking: str = "You have rested since tick {since}, and wake because {reason}.\n{output}"

    def __post_init__(self) -> None:
        for field in fields(self):
            text, known = getattr(self, field.name), _PARTS.get(field.name)
            if not isinstance(text, str):
                raise WorldError(f"Prompt.{field.name} must be text, not {type(text).__name__}.")
            for part in _PART.findall(text) if known else ():
                if known and part not in known:
                    hint = did_you_mean(part, known) or f" It has: {', '.join(known)}."
                    raise WorldError(f"Prompt.{field.name} has no part {{{part}}}.{hint}")


def filled(template: str, /, **parts: object) -> str:
    """The template with its parts put in. Braces in the parts themselves stay as they are."""

    def text_of(found: re.Match[str]) -> str:
        return str(parts.get(found[1], found[0]))

    def paragraph(text: str) -> str:
        lines = (_PART.sub(text_of, line).rstrip() for line in text.split("\n"))
        return "\n".join(filter(None, lines))

    return "\n\n".join(filter(None, map(paragraph, template.split("\n\n"))))
