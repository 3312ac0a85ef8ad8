"""`--play`: a person plays a character, and is shown nothing that the character cannot know."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TextIO

from rich.text import Text

from townsim.agents.human import HumanInput, NoHumanInput
from townsim.cli import process
from townsim.cli.display.plain import JsonDisplay, Opening, PlainDisplay
from townsim.cli.display.prompt import Keyboard, plain_console, result_lines, typed_lines
from townsim.cli.display.summary import Highlights, Outcome
from townsim.cli.display.terminal import modes_kept
from townsim.cli.display.text import fit, one_line, printable
from townsim.cli.models import PlayerSummary
from townsim.cli.plan import Part, Plan
from townsim.errors import TownsimError, UsageError
from townsim.orchestrator.simulation.controls import Controls
from townsim.orchestrator.simulation.events import TickReport
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.protocol import PromptContext
from townsim.runtime.results import CellResult
from townsim.util import close_matches

_QUIT = ("exit", "exit()", "quit", "quit()")
_HELP = ("?", "help", "help()")
_CALLABLE = re.compile(r"    @(?:action|view) def (.*)")
_SKILL = re.compile(r"^    # ('.+?'): (.*)", re.MULTILINE)
_FENCE = re.compile(r"^`{3,}\n?", re.MULTILINE)
_HOW = [
    ("(empty line)", "pass, or end a block"),
    ("me.name, x?", "look around; that and mistakes do not use up the turn"),
    ("?  ??", "show this again; list all names and fields"),
    ("Ctrl-D", "stop; the run can be resumed"),
]
_REST = ("rest(8, until=f)", "skip up to 8 turns; with doing=g, g() acts in each")


class PlayerLeft(TownsimError):
    """The error that ends a run when the person stops playing."""


class TerminalInput:
    """The dialogue in the terminal with a person who plays a character.

    `before_output` clears any line that is shown only while the person waits.
    """

    def __init__(self, name: str, before_output: Callable[[], None]) -> None:
        self.name = name
        self._before_output = before_output
        self._prompt = f"{fit(name, 30)}> "
        self._keyboard, self._console = Keyboard(), plain_console()
        self._persona: str | None = None
        self._openings: list[str] = []
        self._turn: list[Text] = []
        self._is_due = False

    def begin_turn(self, tick: int, prompt_context: PromptContext, recalled: list[str]) -> None:
        """Keeps the turn's text for `read`, which other characters' models may delay."""
        self._turn = [Text(), Text(printable(f"── Tick {tick} · your turn ──"), "bold cyan")]
        self._turn += _lines(prompt_context.observation)
        self._turn += _section("You remember", recalled)
        self._is_due = True

    def read(self, prompt_context: PromptContext) -> str:
        self._present(prompt_context)
        while True:
            try:
                code = self._keyboard.read(self._prompt)
            except EOFError:
                raise PlayerLeft("the input ended.") from None
            if code in _QUIT:
                raise PlayerLeft("you left the run.")
            if code in _HELP:
                self._print(
                    [
                        *_introduction(prompt_context),
                        *self._turn,
                        *_possible(prompt_context.openings),
                    ]
                )
            elif code == "??":
                self._print(_lines(prompt_context.reference))
            else:
                return code

    def repeat(self, prompt_context: PromptContext, code: str) -> None:
        self._present(prompt_context)
        lines = typed_lines(self._prompt, code)
        lines[-1].append("  (on record)", "dim")
        self._print(lines)

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        note = _lines("That takes effect when everyone has chosen.", "dim") if sealed else []
        self._print([*result_lines(result), *note])

    def tell(self, text: str) -> None:
        self._print(_lines(_FENCE.sub("", text), "yellow"))

    def _present(self, prompt_context: PromptContext) -> None:
        lines: list[Text] = []
        if self._persona is None:
            lines = _introduction(prompt_context)
        elif self._persona != prompt_context.instructions:
            lines = [Text(), *_lines(prompt_context.instructions)]
        if self._is_due:
            lines += self._turn
        if self._is_due or prompt_context.openings != self._openings:
            lines += _possible(prompt_context.openings)
        self._persona, self._openings = prompt_context.instructions, prompt_context.openings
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


def _introduction(prompt_context: PromptContext) -> list[Text]:
    how = [*_HOW[:2], *([_REST] if "rest" in prompt_context.helpers else []), *_HOW[2:]]
    names, actions = names_and_actions(prompt_context.reference)
    found = _SKILL.findall(prompt_context.reference)
    skills = [f"activate_skill({name})  # {about}" for name, about in found]
    return [
        Text(),
        *_lines(prompt_context.instructions),
        Text(),
        *_section("Your actions", actions),
        *_section("Your skills", skills),
        *_section(f"Type Python, using {', '.join(names)}", [f"{k}  # {v}" for k, v in how]),
    ]


def names_and_actions(reference: str) -> tuple[list[str], list[str]]:
    """The names in a model's reference, and its actions and views as they would be typed."""
    names, actions, owner = [], [], ""
    instances: dict[str, str] = {}
    for line in reference.splitlines():
        if found := re.match(r"class (\w+)", line):
            owner = instances.get(found[1], f"<{found[1]}>")
        elif found := _CALLABLE.match(line):
            actions.append(f"{owner}.{found[1]}")
        elif found := re.match(r"(?:def )?(\w+)(?:: (\w+)|\()", line):
            names.append(found[1])
            instances.setdefault(found[2], found[1])
    return names, actions


class PlayerAssignment:
    """The assignment of the person to the character that `--play` names.

    A tick that has begun is ended by those who began it, so a change may wait for the next tick.
    """

    def __init__(self, part: Part, simulation: Simulation, screen: "PlayDisplay | None") -> None:
        self._simulation, self._screen = simulation, screen
        self._controls = controls = controls_of(simulation)
        self._wanted, self._so_far = part.name, part.so_far
        if part.name is not None and part.is_given:
            self._wanted = _session_called(part.name, controls)
            # Or a fork would repeat what was typed in its parent, and never ask.
            controls.forget_cached_replies(self._wanted)
        self._assign(self._wanted if controls.is_between_ticks else part.so_far)

    def after_tick(self) -> None:
        if self._controls.person != self._wanted:
            self._assign(self._wanted)
        elif self._screen is not None and self._controls.has_lost_person:
            self._screen.lose(str(self._wanted))
            self._wanted = None
            self._assign(None)

    def _assign(self, session: str | None) -> None:
        simulation, screen = self._simulation, self._screen
        if session is None and self._so_far is None and screen is None:
            return
        stays = screen is not None and session is not None and session == self._wanted
        human_input = screen.human_input(session) if stays and screen and session else _Passes()
        self._controls.assign_person(session, human_input)
        if stays and screen:
            self._controls.participants.conversations.file.set(person_client=screen.client)
        if screen is not None and not stays and self._wanted is not None:
            screen.say(f"Tick {simulation.tick + 1} has begun, so you take over in the next.")


class _Passes(NoHumanInput):
    """An input that passes every turn, for a character whose person is not at the terminal."""

    def read(self, prompt_context: object) -> str:
        return ""


def _session_called(name: str, controls: Controls) -> str:
    sessions = [player.session for player in controls.players()]
    if name in sessions:
        return name
    folded = {session.casefold(): session for session in sessions}
    near = close_matches(name.casefold(), folded, cutoff=0.5)
    some = f"Try: {', '.join(sessions[:5])}." if sessions else "The world has none."
    hint = f"Did you mean {folded[near[0]]}?" if near else some
    raise UsageError(f"there is no character named {name!r} to play. {hint}")


class PlayDisplay(PlainDisplay):
    """The display of a played run. It leaves out news, speech, metrics and others' cells.

    It does not say who plays the others, which would tell a subject who the bots are.
    """

    client: str | None = None
    """The program that plays in the person's place, if one does."""

    def __init__(self, out: TextIO, json: JsonDisplay | None) -> None:
        super().__init__(out)
        self._json = json
        self._stack = ExitStack()
        self._is_waiting = False

    def open(self, plan: Plan) -> None:
        super().open(plan)
        who = self.client or "a person"
        self._players = PlayerSummary(text=f"{who[0].upper()}{who[1:]} plays {plan.part.name}.")
        self._stack.enter_context(modes_kept())
        self._progress = self._stack.enter_context(process.progress())
        self._wait(f"Starting {plan.title}…")

    def human_input(self, session: str) -> HumanInput:
        """The dialogue with whoever plays this character."""
        return TerminalInput(session, self.clear)

    def lose(self, session: str) -> None:
        self.say(f"{session} has left the world. The run goes on without you.")

    def _wait(self, text: str) -> None:
        self._is_waiting = True
        self._progress(text)

    def clear(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._progress("")

    def say(self, text: str) -> None:
        self._print([one_line(text)])

    def _print(self, lines: list[str]) -> None:
        self.clear()
        super()._print(lines)

    def confirm(self, forecast: str) -> bool:
        self.clear()
        return super().confirm(forecast)

    def warn(self, message: str) -> None:
        self.clear()
        super().warn(message)

    def begin(self, opening: Opening) -> None:
        super().begin(replace(opening, player_summary=self._players))
        self.tick(opening.report)

    def tick(self, report: TickReport) -> None:
        if report.tick < self._last_tick:
            self._wait(f"Tick {report.tick + 1}/{self._last_tick}: waiting for the others…")

    def close(self) -> None:
        self._stack.close()
        self._is_waiting = False

    def end(self, outcome: Outcome) -> None:
        outcome = replace(outcome, highlights=Highlights(), try_with_model="")
        if self._json is not None:
            self._json.end(outcome)
        else:
            summary = outcome.summary and replace(outcome.summary, metrics={})
            outcome = replace(outcome, player_summary=self._players)
            report = outcome.next_commands[:1]  # the others would name what someone else did
            super().end(replace(outcome, summary=summary, comparison=None, next_commands=report))
