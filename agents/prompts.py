"""The text of the prompts that a model is shown. It holds no data, addresses or timings."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from townsim.agents.parsing import fenced
from townsim.kernel.cells.compile import parse_cell
from townsim.protocol import ActionSpec, PromptContext
from townsim.protocol.names import KEPT_AS
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import valid_text
from townsim.state.prompt import Prompt, filled

MAX_CHANGES_TOLD = 6
ONE_OF_MANY_CALLS = "if (result := {}) is not None: print(repr(result))"
"""A line of the cell that several tool calls become. An error shows only the call in it."""
_CALL_LINE = re.compile(r"\ALine (\d+): if \(result := (.*?)(?:\) is not None.*)?$", re.MULTILINE)

_WRITING = """\
You act by writing Python. It runs in a live runtime, on real objects that others use too.

- Reply with one ```python block. It runs, and you are shown what it printed, or its error.
- You see names and types, not the data. Print what you need to know.
- A line `x?` shows the fields, methods and docs of any object x; `x??` shows more.
- {variables} `random` and `math` are imported.
- Change shared entities only through methods marked @action. A character's actions are for \
itself alone.
- If a block fails, its changes to the world are undone.
- Old messages may be cut, but history.search("words") finds them.
- If your task has a result, end it with finish(value), or answer in plain words. Code that \
you only want to show goes in a ```text block, which does not run.

An example from another world, where `me` has the action buy(item: str) and `shop` has \
prices: dict[str, int]. Asked to buy the cheapest item, you would reply:
```python
me.buy(min(shop.prices, key=shop.prices.get))
```"""

CODE = _WRITING.format(variables="Your variables last between blocks; variables() lists them.")
STATELESS = _WRITING.format(variables="Each block starts with none of your earlier variables.")

CHOICE = """\
You act by choosing one action from a list, in a world that others act in too.

Reply with one JSON object and nothing else. Use only the listed actions and values.

An example from another world, where the list has buy(item: "tea" | "jam"). To buy tea, you \
would reply:
{"action": {"name": "buy", "arguments": {"item": "tea"}}}"""

TOOLS = """\
You act by calling tools, in a world that others act in too. The calls of one reply happen \
together: if one fails, none changes the world, unless the error says otherwise."""

_FIXED = {"code": CODE, "stateless": STATELESS, "choice": CHOICE, "tools": TOOLS}

_HELPERS = {
    "rest": (
        "- Thinking is costly, so plan ahead. rest(ticks=8, until=lambda: ..., doing=my_function) "
        "runs my_function() as your turn for 8 ticks. You are woken early when until() is true, "
        "someone speaks to you or the function fails."
    ),
    "memory": (
        "- remember(text, importance=1..10) keeps a fact for good; recall(query) finds such facts."
    ),
    "llm_query": (
        "- llm_query(prompt, returns=str) asks a language model, which sees only that prompt, for "
        "a value of any plain type. llm_query_batched(prompts, returns) asks many at once."
    ),
}

SAME_MENU = Prompt.same_menu
Wording = Mapping[str, str]
"""Texts of a world's `Prompt`, by field. It is empty for a world that has none."""
NO_WORDING: Wording = MappingProxyType({})
_ACTIONS_HERE = "\ufdd0"
"""Holds the place of a turn's actions, until those are known. It is a noncharacter of Unicode."""

_NAMES_HEADING = "You have these:"
_ACCESS_AND_NAMES = re.compile(
    rf"(?P<access>[^\n]*)(?:\n\n{_NAMES_HEADING}\n`+python\n(?P<reference>.*)\n`+)?", re.DOTALL
)
_TYPED_CALL = re.compile(
    r"(?P<name>[\w.]+)\((?P<parameters>.*?)\)(?: -> .*?)?(?=  # | \(on |$)", re.M
)
_NAME = re.compile(r"^(\w+): (\w+)", re.MULTILINE)
_CLASS = re.compile(r"^class (\w+):", re.MULTILINE)
_SIGNATURE = re.compile(r" *(?:@action |@view )?(?:async )?(?:def )?([\w.]+)\(")


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


class SystemPrompt(NamedTuple):
    """The parts of a system message. What agents share comes first, for a server's cache."""

    rules: str
    helpers: str
    access: str
    reference: str
    persona: str
    instructions: str
    template: str | None = None
    """The order of the parts, if the world has a `Prompt`."""

    @property
    def text(self) -> str:
        if self.template is not None:
            names = self.reference and fenced(self.reference, "python")
            return valid_text(filled(self.template, names=names, **self._asdict()))
        names = self.reference and f"{_NAMES_HEADING}\n{fenced(self.reference, 'python')}"
        return valid_text(paragraphs(*self._replace(reference=names)[:-1]))

    def as_in(self, text: str) -> "SystemPrompt | None":
        """The parts of an earlier message, if it differs in `access` and `reference` alone."""
        if self.template is not None:
            blanks = {"access": "ACCESS_GOES_HERE", "reference": "REFERENCE_GOES_HERE"}
            pattern = re.escape(self._replace(**blanks).text)
            for part, blank in blanks.items():
                pattern = pattern.replace(blank, f"(?P<{part}>.*?)", 1)
            found = re.fullmatch(pattern, text, re.DOTALL) if self.access else None
            return found and self._replace(**found.groupdict())
        head = paragraphs(self.rules, self.helpers)
        middle = text.removeprefix(head).removesuffix(paragraphs(self.persona, self.instructions))
        if self.access and (found := _ACCESS_AND_NAMES.fullmatch(middle.strip())):
            earlier = self._replace(access=found["access"], reference=found["reference"] or "")
            return earlier if earlier.text == text else None
        return None

    def entries(self) -> dict[str, str]:
        """The text on each name or class of the reference, and on access under the empty name."""
        entries = {"": self.access}
        for entry in filter(None, re.split(r"\n(?! )", self.reference)):
            name = re.split(r"[:(\n]", entry, maxsplit=1)[0]
            entries[name] = f"{entries.get(name, '')}\n{entry}".lstrip()
        return entries


def system(interface: str, prompt_context: PromptContext, instructions: str) -> SystemPrompt:
    helpers = access = reference = ""
    own = prompt_context.prompt
    if interface in ("code", "stateless"):
        lines = map((own or _HELPERS).__getitem__, reversed(prompt_context.helpers))
        helpers, access, reference = _shared(
            "\n".join(filter(None, lines)), prompt_context.access, prompt_context.reference
        )
    persona = prompt_context.instructions
    rules = own.get(interface, own["code"]) if own else _FIXED[interface]
    return SystemPrompt(rules, helpers, access, reference, persona, instructions, own.get("system"))


@lru_cache(maxsize=256)
def _shared(*texts: str) -> tuple[str, ...]:
    """One copy of texts that many agents are given."""
    return texts


def changed_entries(entries: Mapping[str, str]) -> str:
    """The news of `SystemPrompt.entries` that have changed. An empty one is gone."""
    lines = "\n".join(text or f"# {name} is gone" for name, text in entries.items() if name)
    names = lines and f"These are new or have changed:\n{fenced(lines, 'python')}"
    return paragraphs(entries.get("", ""), names)


def available_actions(prompt_context: PromptContext) -> str:
    if not prompt_context.openings:
        return ""
    lines = "\n".join(map(_as_call, prompt_context.openings))
    if prompt_context.prompt:
        return filled(prompt_context.prompt["possible"], actions=lines)
    return f"Actions that are possible just now:\n{lines}"


@lru_cache(maxsize=1024)
def _as_call(line: str) -> str:
    """An action's line with its types in the comment, since models copy the line as it stands."""
    if not (found := _TYPED_CALL.match(line)):
        return line
    try:
        [function] = parse_cell(f"def f({found['parameters']}): pass").body
    except (SyntaxError, ValueError):
        return line
    assert isinstance(function, ast.FunctionDef)
    typed = [n for n in ast.walk(function.args) if isinstance(n, ast.arg) and n.annotation]
    types = ", ".join(map(ast.unparse, typed))
    for parameter in typed:
        parameter.annotation = None
    call = f"{found['name']}({ast.unparse(function.args)})"
    return f"{call}  # {types}. {line[found.end() :].lstrip(' #')}".rstrip() if types else line


def _listed(items: Sequence[object]) -> str:
    return "\n".join(f"- {item}" for item in items)


def observation(tick: int, prompt_context: PromptContext, recalled: Sequence[object]) -> str:
    if own := prompt_context.prompt:
        return filled(
            own["turn"].rstrip().removesuffix("{actions}"),
            tick=tick,
            observation=prompt_context.observation,
            memories=filled(own["memories"], memories=_listed(recalled)) if recalled else "",
            actions=_ACTIONS_HERE,
        )
    memories = f"\nYou remember:\n{_listed(recalled)}" if recalled else ""
    return f"Tick {tick}. It is your turn.\n{prompt_context.observation}".rstrip() + memories


def with_actions(pending: Sequence[str], actions: str) -> str:
    """The pending messages, with the actions where the turn's template has them, or else last."""
    before, found, after = paragraphs(*pending).rpartition(_ACTIONS_HERE)
    if not found:
        return paragraphs(after, actions)
    text = before.replace(_ACTIONS_HERE, "") + actions + after
    return (
        text if actions else paragraphs(before.replace(_ACTIONS_HERE, "").rstrip(), after.strip())
    )


def wording_of(prompt_context: PromptContext) -> dict[str, str]:
    """The templates that a conversation keeps, as it needs them between observations."""
    own = prompt_context.prompt
    return own and {name: own[name] for name in ("done", "sealed", "no_action", "waking")}


def waking(since: int, reason: str, printed: str, wording: Wording = NO_WORDING) -> str:
    if wording:
        output = printed and fenced(printed)
        return filled(wording["waking"], since=since, reason=reason, output=output)
    output = f"\nYour habit's latest output:\n{fenced(printed)}" if printed else ""
    return f"You have rested since tick {since}, and wake because {reason}.{output}"


def no_action(interface: str, wording: Wording = NO_WORDING) -> str:
    if wording.get("no_action"):  # with no advice at all, words would count as a pass
        return wording["no_action"]
    if interface == "choice":
        return "Nothing happened, because your reply has no action. Choose one, as a JSON object."
    if interface == "tools":
        return "Nothing happened, because your reply has no call. Call a tool."
    return (
        "Nothing happened, because your reply has no code. Act in one ```python block. "
        "To do nothing, reply: pass"
    )


BACK_TO_CODE = "From now on, act in one ```python block, and not with JSON."
UNFENCED_CODE = (
    "Your code is in no block, so nothing ran. To run it, put it in a ```python block. "
    "To show it in your answer, put it in a ```text block."
)


def summarise(length: int) -> str:
    return (
        f"Pause. In at most {length // 7} words of plain text, with no code, write a note to "
        "yourself on all of the above: your goals, what you have learnt and done, your variables "
        "and what is left to do. The note will replace these messages."
    )


def preface(summary: str, task: str) -> str:
    return paragraphs(
        f"Your note on what came before:\n{summary}" if summary else "(Older messages are cut.)",
        task and f"Your task is still:\n{task}",
    )


def reflect(persona: str, memories: Sequence[object]) -> str:
    question = "In one or two plain sentences, what do you conclude from them?"
    return paragraphs(persona, f"Your latest memories:\n{_listed(memories)}", question)


def report(
    result: CellResult,
    *,
    sealed: bool = False,
    interface: str = "code",
    wording: Wording = NO_WORDING,
) -> str:
    """What a model is told of its cell."""
    output, error = result.output.rstrip(), result.error or ""
    if interface != "code":
        error = error.removesuffix(" Your variables are kept.")
    if interface in ("tools", "choice"):
        output = output.replace(f"slice {KEPT_AS} to see them", "ask for less at a time")
        error = _CALL_LINE.sub(r"Call \1 failed: \2", error)
    parts = [f"Output:\n{fenced(output)}"] if output.strip() else []
    parts.extend(filter(None, result.answers))
    if result.error is not None:
        parts.append(f"Error:\n{fenced(error)}")
    elif sealed:
        parts.append(wording.get("sealed", Prompt.sealed))
    else:
        texts, count = result._unanswered_texts(MAX_CHANGES_TOLD)
        told = "; ".join(texts) + (
            f"; and {count - len(texts)} more." if count > len(texts) else ""
        )
        if count or not parts:
            parts.append(_done(told, wording))
    return "\n".join(filter(None, parts)) or "Done."


def _done(changes: str, wording: Wording) -> str:
    if "done" in wording:
        return filled(wording["done"], changes=changes)
    return f"Done. {changes}".rstrip()


def with_notes(prompt_context: PromptContext, notes: Mapping[str, str]) -> PromptContext:
    """The context with each note beside its method, in every form that an interface shows.

    `notes` has the advice for each `Class.method`, `bridge.method` or function.
    """
    if not notes:
        return prompt_context
    kinds = dict(_NAME.findall(prompt_context.reference))

    def line_with_note(line: str) -> str:
        owner, _, name = line.partition("(")[0].rpartition(".")
        note = notes.get(f"{kinds.get(owner, owner)}.{name}")
        return f"{line}\n    # Note: {note}" if note else line

    def spec_with_note(each: ActionSpec) -> ActionSpec:
        note = notes.get(f"{each.kind or each.owner}.{each.name}".lstrip("."))
        return replace(each, doc=f"{each.doc} Note: {note}".lstrip()) if note else each

    return replace(
        prompt_context,
        reference="\n".join(_reference(prompt_context.reference, notes)),
        openings=[line_with_note(line) for line in prompt_context.openings],
        offers=[spec_with_note(each) for each in prompt_context.offers],
    )


def _reference(reference: str, notes: Mapping[str, str]) -> Iterator[str]:
    described, inside = set(_CLASS.findall(reference)), ""
    for line in reference.split("\n"):
        yield line
        if not line.startswith(" "):
            inside = found[1] if (found := _CLASS.match(line)) else ""
        if found := _SIGNATURE.match(line):
            if note := notes.get(f"{inside}.{found[1]}".lstrip(".")):
                yield f"{' ' * (4 + len(line) - len(line.lstrip()))}# Note: {note}"
        elif (found := _NAME.match(line)) and found[2] not in described:
            # The methods of a plain object, or of a large bridge, have no lines of their own.
            is_bridge = f"{line}\n    " in reference
            for method, note in notes.items():
                owner, _, name = method.rpartition(".")
                if owner == found[1 if is_bridge else 2] and f"\n    {method}(" not in reference:
                    yield f"    # Note on {found[1]}.{name}: {note}"
