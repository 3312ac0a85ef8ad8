"""Parses a model's reply: finds its reasoning, its prose, and its code or JSON object."""

import ast
import json
import re
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from townsim.agents.models.base import Reply
from townsim.kernel.cells.compile import is_question, parse_cell

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 100

# A tag's name, such as think, seed:think or reasoning_scratchpad.
_TAG = r"(?:[a-z]{1,12}[:_])?(?:think(?:ing)?|thoughts?|reasoning|scratchpad|monologue)"
_REASONING_MARKS = [
    (rf"<{_TAG}(?: \w{{1,20}}=[^<>\n]{{1,80}})?>", rf"</{_TAG}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (rf"<\|(?:begin_of|start)_{_TAG}\|>", rf"<\|end(?:_of)?_{_TAG}\|>"),  # OpenThinker, Command
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),  # Apertus
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (  # gpt-oss
        r"<\|channel\|>analysis<\|message\|>",
        r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    ),
    (r"\A(?-i:analysis(?=[A-Z]))", "assistantfinal"),  # gpt-oss, if its tokens are stripped
]
"""How model families begin and end reasoning that a server has left in the reply's text."""
_BEGIN, _END = ("|".join(marks) for marks in zip(*_REASONING_MARKS, strict=True))
# A mark that follows a lone backtick is being quoted, not used.
THINK = rf"(?=[<\[◁a])(?:(?<!`)|(?<=```))(?:{_BEGIN}|(?P<end>{_END}))"
END_OF_THINK = re.compile(_END, re.IGNORECASE)

_PYTHON = {"python", "python3", "py", "py3", "ipython", "tool_code"}
_MARK = re.compile(rf"{THINK}|(?P<indent>^[ \t]*+)?(?P<fence>`{{3,}}+|~{{3,}}+)", re.I | re.M)
_LABEL = re.compile(r"[ \t]*+\{?\.?([\w+#-]++)\}?(?::[\w./-]++)?(?=\s|\Z)")
_ATTRIBUTES = re.compile(r"[ \t]*+(?:(?:title|filename|linenums|hl_lines)=.*+|\{.*+)?(?:\n|\Z)")
_LINE_END = re.compile(r"[ \t]*+(?:\n|\Z)")
_FENCE_OR_NEWLINE = re.compile(r"`{3}|~{3}|\n")
_PYTHON_TOKEN = re.compile(
    rf"""\\[\s\S]|"{{3}}|'{{3}}|["'#\n]|`{{3,}}|~{{3,}}|(?P<end>{_END})""", re.IGNORECASE
)
_PLAIN_TOKEN = re.compile(rf"`{{3,}}|~{{3,}}|^(?P<end>{_END})", re.I | re.M)
_WORDS_FOLLOW = re.compile(r"[`~]++[^\w\n`~]*+\w")

_CUT_OFF = {"length", "max_tokens", "content_filter", "abort", "error"}
_WANT_CODE = "Write your code in one fenced python block."
_WANT_JSON = "Reply with one JSON object and nothing else."
_TOOL_MARKUP = re.compile(r"^[ \t]*+(?:<tool_call>|<function[=_]|\[TOOL_CALLS\])", re.MULTILINE)
_INVENTED = re.compile(r"^[ \t#*>]*+(?:output|result|observation)s?\**+:", re.I | re.M)
_ONLY_CODE = re.compile(r"```python\n(\w[^`~<]*?)\s*\n```\s*")
_CALL = re.compile(r"[\w\])]\(")
_STATEMENT = re.compile(
    r"(?:import|from \S++ import) [\w., ]++$|(?:for|if|while|with|def|class|try)\b.*:$|"
    r"(?:await )?[\w.\[\]'\"]++(?:\(| ?[-+*]?= ?[^=])|\w++(?:, \w++)++ = "
)
_CLAUSE_END = re.compile(r"""[.,;:!…*()`"\n]| as | because """)
_PASS = re.compile(
    r"(?:(?:so|i|i'll|i’ll|will|just|simply|(?:choose|decide) to) )*+"
    r"(?:do nothing|pass|wait|skip|(?:take )?no action|nothing(?: to do)?|stay (?:put|here))"
    r"(?: (?:for|this|my|the|turn|tick|hour|time|round|now|today|here|and see))*+"
)
_QUESTION = re.compile(r"\w++(?:(?:\.\w|[\[(]).*)?\?\??")
_JSON_MARK = re.compile(rf"""{THINK}|\{{(?=\s*+(?:["'}}]|\w++\s*+:|\Z))""", re.IGNORECASE)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_EMPTY_FENCE = re.compile(r"(?<![`~])(?:`{3,}+|~{3,}+)\w*+\s*+\Z")


class Parsed(msgspec.Struct, frozen=True, kw_only=True):
    """What a reply holds. With no code, data or problem, it is an answer in plain prose."""

    code: str | None = None
    """The one block to run. It may hold a syntax error, which the model should get to see."""
    data: dict[str, Any] | None = None
    among_prose: bool = False
    """Whether the code stood between lines of prose with no fence, and so may be only a mention."""
    text: str = ""
    """The prose, without reasoning. With code or data, only the prose that comes before it."""
    reasoning: str = ""
    kept: str
    """The assistant's message for the history. It is never empty."""
    note: str = ""
    """For the model, beside the result."""
    problem: str = ""
    """For the model: why there is nothing to run."""


class ReplyParser(msgspec.Struct):
    """The way in which one step's reply is parsed. A model's worker can do that ahead of time."""

    form: Literal["code", "json", "calls"]
    reference: str = ""
    ahead: tuple[Reply, Parsed] | None = None
    """A reply that a worker has parsed, and what it found."""

    def parse(self, reply: Reply) -> Parsed:
        # A wrapper of the model may have changed the reply since.
        if self.ahead is not None and _PARSED_PARTS(self.ahead[0]) == _PARSED_PARTS(reply):
            return self.ahead[1]
        if self.form == "json":
            return parse_json(reply)
        if self.form == "calls":  # only the words beside them
            return parse_code(Reply(reply.text, reply.reasoning, reply.finish_reason))
        return parse_code(reply, self.reference)


current_parser: ContextVar[ReplyParser | None] = ContextVar("current_parser", default=None)
"""The parser that waits for the model call which is being made."""
_PARSED_PARTS = attrgetter("text", "reasoning", "finish_reason", "tool_calls")


def parse_code(reply: Reply, reference: str = "") -> Parsed:
    """Find the first block of Python in a reply. `reference` holds the names that it may use."""
    if len(reply.text) > MAX_CHARACTERS:
        return _too_long(reply)
    text = _normal(reply.text)
    only = len(text) < 1_000 and _ONLY_CODE.fullmatch(text)
    # The usual reply: one block, with nothing in it that could be a fence, a tag or a long string.
    if only and not (reply.reasoning or reply.tool_calls or '"""' in text or "'''" in text):
        return Parsed(code=only[1], kept=f"```python\n{only[1]}\n```")
    # Unfenced code is tried first, since its strings may hold fences and tags.
    reasonings, parts = ([], whole) if (whole := _unfenced_code(text)) else split(text)
    if reasonings:
        parts = _unfenced_code(source_of(parts)) or parts
    parts = _bare_question(source_of(parts), reference) or parts
    lines = _code_among_prose(parts, reference)
    parsed = _code_in(lines or parts, reply)
    among_prose = bool(lines) and parsed.code is not None
    return replace(parsed, among_prose=among_prose, reasoning=_reasoning(reply, reasonings))


def parse_json(reply: Reply) -> Parsed:
    """Find the first JSON object in a reply, whatever fences, reasoning or prose surround it."""
    if len(reply.text) > MAX_CHARACTERS:
        return _too_long(reply)
    reasonings, parts = _split_json(_normal(reply.text))
    reasoning = _reasoning(reply, reasonings)
    visible = _json_source(parts).strip()
    found = [(i, part) for i, part in enumerate(parts) if isinstance(part, _Object)]
    # A `{}` in prose is not the answer when a fuller object follows.
    valid = [item for item in found if item[1].data] or [
        item for item in found if item[1].data is not None
    ]
    if valid and not _TOOL_MARKUP.search(before := _json_source(parts[: valid[0][0]])):
        first = valid[0][1]
        notes = ["Only your first JSON object was used."] if len(valid) > 1 else []
        return Parsed(
            data=first.data,
            text=_EMPTY_FENCE.sub("", before).strip(),
            reasoning=reasoning,
            kept=first.source,
            note=" ".join(notes + _tool_notes(reply)),
        )
    why = f"Your reply is not valid JSON: {found[0][1].error}." if found else ""
    problem = _problem(reply, visible) or why or "Your reply holds no JSON object."
    return Parsed(
        text=visible,
        reasoning=reasoning,
        kept=_closed(split(visible)[1]) or _placeholder(reply),
        problem=f"{problem} {_WANT_JSON}",
    )


def prose_of(reply: Reply) -> str:
    """All of a reply but its reasoning."""
    return source_of(split(_normal(reply.text[:MAX_CHARACTERS]))[1]).strip()


def is_pass(prose: str, actions: Iterable[str]) -> bool:
    """Whether the words say that their writer does nothing, and name none of the `actions`."""
    clauses = [" ".join(clause.split()) for clause in _CLAUSE_END.split(prose.lower())]
    others = [clause for clause in clauses if not _PASS.fullmatch(clause)]
    return others != clauses and set(re.findall(r"\w+", " ".join(others))).isdisjoint(actions)


def fenced(text: str, language: str = "") -> str:
    """Wrap `text` in a fence that nothing in it can close."""
    fence = "`" * (max(map(len, re.findall("`+", text))) + 1 if "```" in text else 3)
    newline = "" if text.endswith("\n") else "\n"
    return f"{fence}{language}\n{text}{newline}{fence}"


@dataclass(frozen=True)
class Block:
    """A fenced block. `language` is "python" for every spelling of it, and "" if unlabelled."""

    language: str
    body: str
    closed: bool
    source: str


def _read_reasoning(text: str, start: int) -> tuple[str, int]:
    """The reasoning that begins at `start`, and where it ends. If never closed, it is the rest."""
    end = END_OF_THINK.search(text, start)
    return (text[start : end.start()], end.end()) if end else (text[start:], len(text))


def source_of(parts: list[str | Block]) -> str:
    return "".join(part if isinstance(part, str) else part.source for part in parts)


def split(text: str) -> tuple[list[str], list[str | Block]]:
    """The reasoning in `text`, and the rest of it as prose and blocks in their order."""
    reasonings: list[str] = []
    parts: list[str | Block] = []
    reader = _BlockReader(text)
    done = position = 0
    while mark := _MARK.search(text, position):
        position = mark.end()
        if mark["fence"]:
            if not (block := reader.read(mark)):
                continue
            parts += [text[done : mark.start()], block]
            position = mark.start() + len(block.source)
        elif mark["end"]:
            # Some templates open the tag in the prompt, so the reply only closes it.
            reasonings.append(source_of(parts) + text[done : mark.start()])
            parts.clear()
        else:
            parts.append(text[done : mark.start()])
            reasoning, position = _read_reasoning(text, position)
            reasonings.append(reasoning)
        done = position
    return reasonings, [*parts, text[done:]]


class _BlockReader:
    """A reader of the fenced blocks in one text, which takes linear time over all of them."""

    def __init__(self, text: str):
        self._text = text
        self._strings_close = True

    def read(self, mark: re.Match[str]) -> Block | None:
        """The block that this fence opens, if it opens one."""
        if not (opening := self._opening(mark)):
            return None
        language, start = opening
        text, fence = self._text, mark["fence"]
        end, in_string = None, False
        if language in ("python", "") and self._strings_close:
            end = self._end_of_python(start, fence, labelled=bool(language))
            in_string = end is None
            # Trying again for each later block would take quadratic time.
            self._strings_close = not in_string
        stop, after = end or self._end_of_plain(start, fence)
        # Inside an open string, a fence may be the string's own, and the true end lost.
        closed = text.startswith(fence[:3], stop) and not (language == "python" and in_string)
        return Block(language, text[start:stop], closed, text[mark.start() : after])

    def _opening(self, mark: re.Match[str]) -> tuple[str, int] | None:
        text, start = self._text, mark.end()
        label = _LABEL.match(text, start)
        language = label[1].lower() if label else ""
        starts_line = mark["indent"] is not None or text.endswith(">", 0, mark.start())
        following = _FENCE_OR_NEWLINE.search(text, start)
        one_line = following is not None and following[0] == mark["fence"][:3]
        if label and language in _PYTHON:
            if header := (_ATTRIBUTES if starts_line else _LINE_END).match(text, label.end()):
                return "python", header.end()
            # Prose can mention two fences on one line; code between them calls or assigns.
            end = following.start() if following and one_line else start
            # A sentence that goes on around the code is quoting it.
            inline = set("(=") & set(text[start:end]) and not _WORDS_FOLLOW.match(text, end)
            return ("python", label.end()) if starts_line or inline else None
        if label and (header := _LINE_END.match(text, label.end())):
            return (language, header.end()) if starts_line else None
        if header := _LINE_END.match(text, start):
            after_colon = text.endswith((":", ": "), 0, mark.start())
            return ("", header.end()) if starts_line or after_colon else None
        if not starts_line:
            return None
        return (language, label.end()) if label and not one_line else ("", start)

    def _end_of_python(self, start: int, fence: str, labelled: bool) -> tuple[int, int] | None:
        """Find the end outside strings and comments. None if a long string is left open."""
        text, inside = self._text, ""
        position = start
        while match := _PYTHON_TOKEN.search(text, position):
            token, position = match[0], match.end()
            if inside == "#":
                inside = "" if token.endswith("\n") else inside
            elif len(inside) == 1 and token[0] in (inside, "\n"):
                inside, position = "", match.start() + 1
            elif inside:
                inside = "" if token == inside else inside
            elif token[0] in "\"'#":
                inside = token
            elif match["end"]:
                return match.start(), match.start()
            elif token[0] == fence[0] and (labelled or len(token) >= len(fence)):
                label = _LABEL.match(text, position)
                if label and label[1].lower() in _PYTHON:
                    return match.start(), match.start()
                # Unlike backticks, `~~~x` is Python.
                if token[0] == "`" or _LINE_END.match(text, position):
                    return match.span()
        return None if len(inside) == 3 else (len(text), len(text))

    def _end_of_plain(self, start: int, fence: str) -> tuple[int, int]:
        for match in _PLAIN_TOKEN.finditer(self._text, start):
            if match["end"]:
                return match.start(), match.start()
            if match[0].startswith(fence) and _LINE_END.match(self._text, match.end()):
                return match.span()
        return len(self._text), len(self._text)


def _code_in(parts: list[str | Block], reply: Reply) -> Parsed:
    blocks = [(i, part) for i, part in enumerate(parts) if isinstance(part, Block)]
    labelled = [(i, block) for i, block in blocks if block.language == "python"]
    runnable = [(i, block) for i, block in labelled if block.body.strip()] or [
        (i, block) for i, block in blocks if not block.language and _is_code(block.body)
    ]
    cut_off = reply.finish_reason in _CUT_OFF
    if runnable and (runnable[0][1].closed or not cut_off):
        index, block = runnable[0]
        code, prose = _dedent(block.body), source_of(parts[:index]).strip()
        rest = parts[index + 1 :]
        notes = []
        if len(runnable) > 1 or any(isinstance(part, Block) for part in rest):
            notes.append("Only your first code block ran; what came after it was discarded.")
        elif _INVENTED.search(source_of(rest)):
            notes.append("The output that you wrote was discarded. Stop after your code block.")
        return Parsed(
            code=code,
            text=prose,
            kept=f"{prose}\n{fenced(code, 'python')}".lstrip(),
            note=" ".join(notes + _tool_notes(reply)),
        )
    visible = source_of(parts).strip()
    problem = _problem(reply, visible) or ("Your code block is empty." if labelled else "")
    first_code = min((i for i, _ in labelled + runnable), default=len(parts))
    return Parsed(
        text=source_of(parts[:first_code]).strip(),
        kept=_closed(parts) or _placeholder(reply),
        problem=problem and f"{problem} {_WANT_CODE}",
    )


def _unfenced_code(text: str) -> list[str | Block]:
    # "Done (at last)" also parses as a call, hence the search for a bracket with no space before.
    if _CALL.search(text) and _is_code(text, needs=(ast.Call,)):
        return [Block("python", text, closed=False, source=text)]
    return []


def _code_among_prose(parts: list[str | Block], reference: str) -> list[str | Block]:
    """The parts with a block made of the whole lines of code that stand among their prose.

    All from the first statement to the last must parse together, so half a program never runs.
    """
    if any(isinstance(part, Block) for part in parts) or not _CALL.search(text := source_of(parts)):
        return []
    lines = [re.sub(r"^`([^`]+)`$", r"\1", line.rstrip()) for line in text.split("\n")]
    starts = [index for index, line in enumerate(lines) if _STATEMENT.match(line)]
    if not starts:
        return []
    start, end = starts[0], starts[-1] + 1
    while end < len(lines) and lines[end][:1] in " \t)]}":
        end += 1
    before, code, after = map("\n".join, (lines[:start], lines[start:end], lines[end:]))
    known = {"finish", "print", *re.findall(r"^(?:async |def |class )*(\w+)[:(]", reference, re.M)}
    if known.isdisjoint(re.findall(r"\w+", code)) or not _is_code(code, needs=(ast.Call,)):
        return []
    return [before, Block("python", code, closed=bool(after), source=code), after]


def _bare_question(text: str, reference: str) -> list[str | Block]:
    """`sales?` is code, while `Ready?` is a question for the user."""
    lines = [line.strip().strip("`") for line in text.strip().split("\n") if line.strip()]
    matches = [_QUESTION.fullmatch(line) for line in lines]
    if not lines or not all(matches) or not _is_code("\n".join(lines)):
        return []
    word = lines[0].removesuffix("?")
    if word.isalpha() and not word.islower() and not re.search(rf"\b{word}\b", reference):
        return []
    return [Block("python", "\n".join(lines), closed=False, source=text)]


def _is_code(text: str, needs: tuple[type[ast.AST], ...] = (ast.Call, ast.stmt)) -> bool:
    """Whether `text` is Python that does something, rather than words or output that parse."""
    try:
        tree = parse_cell(_dedent(text))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    if any(isinstance(line, ast.AnnAssign) and not line.value for line in tree.body):
        return False  # "Answer: f(x)"
    return any(
        isinstance(n, needs) and (is_question(n) or not isinstance(n, ast.Expr))
        for n in ast.walk(tree)
    )


def _dedent(code: str) -> str:
    # The first statement sets the margin: lines inside a long string may lie left of it.
    lines = code.split("\n")
    first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
    margin = first[: len(first) - len(first.lstrip())]
    return "\n".join(line.removeprefix(margin) for line in lines).strip()


def _closed(parts: list[str | Block]) -> str:
    return "".join(
        part
        if isinstance(part, str)
        else (part.source if part.closed else fenced(part.body, part.language))
        for part in parts
    ).strip()


@dataclass(frozen=True)
class _Object:
    """A JSON object in a reply: its source, and its data or why it is not valid."""

    source: str
    data: dict[str, Any] | None = None
    error: str = ""


def _split_json(text: str) -> tuple[list[str], list[str | _Object]]:
    reasonings: list[str] = []
    parts: list[str | _Object] = []
    position = 0
    while mark := _JSON_MARK.search(text, position):
        parts.append(text[position : mark.start()])
        if mark[0] == "{":
            found = _read_object(text, mark.start())
            if found.data is None and (ends := list(END_OF_THINK.finditer(found.source))):
                # An unfinished draft ran on past the end of the reasoning.
                position = mark.start() + ends[-1].end()
                reasonings.append(_json_source([*parts, found.source[: ends[-1].start()]]))
                parts.clear()
            else:
                parts.append(found)
                position = mark.start() + len(found.source)
        elif mark["end"]:
            reasonings.append(_json_source(parts))
            parts.clear()
            position = mark.end()
        else:
            reasoning, position = _read_reasoning(text, mark.end())
            reasonings.append(reasoning)
    return reasonings, [*parts, text[position:]]


def _read_object(text: str, start: int) -> _Object:
    """Read to the matching brace, so that a piece of a broken object is never taken for it."""
    depth = deepest = 0
    end = len(text)
    for token in _JSON_TOKEN.finditer(text, start):
        if token[0] in "{[":
            depth += 1
            deepest = max(deepest, depth)
        elif token[0] in "}]" and not (depth := depth - 1):
            end = token.end()
            break
    source = text[start:end]
    if deepest > MAX_DEPTH:
        return _Object(source, error=f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        data = json.loads(source, strict=False)
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        return _Object(source, error=str(error))
    except ValueError:
        return _Object(source, error="it holds a number or a character that is out of range")
    return _Object(source, data)


def _json_source(parts: list[str | _Object]) -> str:
    return "".join(part if isinstance(part, str) else part.source for part in parts)


def _problem(reply: Reply, visible: str) -> str:
    if reply.finish_reason in _CUT_OFF:
        return "Your reply was cut off, so nothing ran. Be brief."
    if reply.tool_calls or _TOOL_MARKUP.search(visible):
        return "You made a tool call, but there are no tools here, so nothing ran."
    return "" if visible else "Your reply was blank."


def _tool_notes(reply: Reply) -> list[str]:
    return ["Your tool call was ignored: there are no tools here."] if reply.tool_calls else []


def _placeholder(reply: Reply) -> str:
    """The text that stands in for an empty message, which some servers refuse."""
    names = ", ".join(call.name for call in reply.tool_calls)
    return f"(a tool call: {names:.200})" if reply.tool_calls else "(no reply)"


def _too_long(reply: Reply) -> Parsed:
    return Parsed(
        reasoning=reply.reasoning,
        kept="(a reply that was too long)",
        problem=f"Your reply is over {MAX_CHARACTERS:,} characters, so nothing ran. Be brief.",
    )


def _reasoning(reply: Reply, reasonings: list[str]) -> str:
    return "\n\n".join(filter(None, (part.strip() for part in [reply.reasoning, *reasonings])))


def _normal(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
