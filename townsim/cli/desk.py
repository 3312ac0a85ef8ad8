"""The dialogue with a person who plays a character."""

import re
from collections.abc import Callable, Iterable

from rich.text import Text

from townsim.cli.keyboard import Keyboard, plain_console, result_lines, typed_lines
from townsim.cli.text import fit, printable
from townsim.errors import TownsimError
from townsim.kernel.protocol import Briefing
from townsim.runtime.results import CellResult

_QUIT = ("exit", "exit()", "quit", "quit()")
_HELP = ("?", "help", "help()")
_ACTION = "    @action def "
_SKILL = re.compile(r"^    # ('.+?'): (.*)", re.MULTILINE)
_FENCE = re.compile(r"^`{3,}\n?", re.MULTILINE)
_HOW = [
    ("(empty line)", "pass, or end a block"),
    ("me.name, x?", "look around; that and mistakes do not use up the turn"),
    ("?  ??", "show this again; list all names and fields"),
    ("Ctrl-D", "stop; the run can be resumed"),
]
_REST = ("rest(8, until=f)", "skip up to 8 turns; with doing=g, g() acts in each")


class LeftTheDesk(TownsimError):
    """The person has stopped playing."""


class TerminalDesk:
    """`before_output` takes away any line that is only there while the person waits."""

    def __init__(self, name: str, before_output: Callable[[], None]) -> None:
        self.name = name
        self._before_output = before_output
        self._prompt = f"{fit(name, 30)}> "
        self._keyboard, self._console = Keyboard(), plain_console()
        self._persona: str | None = None
        self._openings: list[str] = []
        self._turn: list[Text] = []
        self._is_due = False

    def begin_turn(self, tick: int, briefing: Briefing, recalled: list[str]) -> None:
        """It is shown with the prompt, for which the other characters' models may keep us."""
        self._turn = [Text(), Text(printable(f"── Tick {tick} · your turn ──"), "bold cyan")]
        self._turn += _lines(briefing.observation)
        self._turn += _section("You remember", recalled)
        self._is_due = True

    def read(self, briefing: Briefing) -> str:
        self._present(briefing)
        while True:
            try:
                code = self._keyboard.read(self._prompt)
            except EOFError:
                raise LeftTheDesk("the input ended.") from None
            if code in _QUIT:
                raise LeftTheDesk("you left the run.")
            if code in _HELP:
                self._print([*_introduction(briefing), *self._turn, *_possible(briefing.openings)])
            elif code == "??":
                self._print(_lines(briefing.reference))
            else:
                return code

    def repeat(self, briefing: Briefing, code: str) -> None:
        self._present(briefing)
        lines = typed_lines(self._prompt, code)
        lines[-1].append("  (on record)", "dim")
        self._print(lines)

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        note = _lines("That takes effect when everyone has chosen.", "dim") if sealed else []
        self._print([*result_lines(result), *note])

    def tell(self, text: str) -> None:
        self._print(_lines(_FENCE.sub("", text), "yellow"))

    def _present(self, briefing: Briefing) -> None:
        lines: list[Text] = []
        if self._persona is None:
            lines = _introduction(briefing)
        elif self._persona != briefing.instructions:
            lines = [Text(), *_lines(briefing.instructions)]
        if self._is_due:
            lines += self._turn
        if self._is_due or briefing.openings != self._openings:
            lines += _possible(briefing.openings)
        self._persona, self._openings = briefing.instructions, briefing.openings
        self._is_due = False
        self._print(lines)

    def _print(self, lines: Iterable[Text]) -> None:
        self._before_output()
        for line in lines:
            self._console.print(line)


def _lines(text: str, style: str = "") -> list[Text]:
    return [Text(line, style) for line in printable(text).splitlines()]


def _section(title: str, items: list[str]) -> list[Text]:
    """The comments are dimmed, and lined up where the code is short."""
    rows = [printable(item).partition("  # ") for item in items]
    width = min(max((len(code) for code, _, _ in rows), default=0), 28)
    lines = [
        Text.assemble("  ", code.ljust(width) + "  " if about else code, (about, "dim"))
        for code, _, about in rows
    ]
    return [Text(title, "bold"), *lines] if lines else []


def _possible(openings: list[str]) -> list[Text]:
    return _section("Also possible just now", openings)


def _introduction(briefing: Briefing) -> list[Text]:
    how = [*_HOW[:2], *([_REST] if "rest" in briefing.helpers else []), *_HOW[2:]]
    names, actions = _digest(briefing.reference)
    found = _SKILL.findall(briefing.reference)
    skills = [f"activate_skill({name})  # {about}" for name, about in found]
    return [
        Text(),
        *_lines(briefing.instructions),
        Text(),
        *_section("Your actions", actions),
        *_section("Your skills", skills),
        *_section(f"Type Python, using {', '.join(names)}", [f"{k}  # {v}" for k, v in how]),
    ]


def _digest(reference: str) -> tuple[list[str], list[str]]:
    """The names in a model's reference, and its actions as they would be typed."""
    names, actions, owner = [], [], ""
    instances: dict[str, str] = {}
    for line in reference.splitlines():
        if found := re.match(r"class (\w+)", line):
            owner = instances.get(found[1], f"<{found[1]}>")
        elif line.startswith(_ACTION):
            actions.append(f"{owner}.{line.removeprefix(_ACTION)}")
        elif found := re.match(r"(?:def )?(\w+)(?:: (\w+)|\()", line):
            names.append(found[1])
            instances.setdefault(found[2], found[1])
    return names, actions
