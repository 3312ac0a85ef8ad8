"""The rules that a cell's source must keep before any of it runs."""

import ast
import builtins
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from townsim.errors import Refused, UsageError

Finding = tuple[int, str]
"""A line, and what is wrong with it."""

PREIMPORTED = ("random", "math")
SAFE_MODULES = frozenset(
    re.findall(
        r"\S+",
        """__future__ abc array asyncio base64 bisect calendar cmath collections contextlib copy csv
        dataclasses datetime decimal difflib enum fnmatch fractions functools graphlib hashlib heapq
        html io itertools json math numbers operator pprint queue random re statistics string struct
        textwrap time typing unicodedata urllib.parse uuid warnings zlib zoneinfo""",
    )
)
ANALYSIS_MODULES = frozenset(
    re.findall(
        r"\S+",
        """argparse ast binascii bz2 codecs colorsys concurrent configparser email errno filecmp
        fileinput gc glob gzip hmac importlib inspect ipaddress keyword
        locale logging lzma mimetypes multiprocessing os pathlib pickle platform reprlib secrets
        shlex shutil sqlite3 stat sys tarfile tempfile threading timeit tomllib traceback
        tracemalloc types unittest wave weakref xml zipfile cProfile pstats""",
    )
)
"""The standard modules that `Guard.for_analysis()` adds."""
FOR_ANALYSIS = "For analysis code, the runtime's owner can give guard=Guard.for_analysis()."

_WORD = re.compile(r"\w+")
_ONLY_WORDS = bytes(x if _WORD.match(chr(x)) else ord(" ") for x in range(256))
_MAY_MEDDLE = re.compile(r"\.(?:_[^_]|\w+ *[-+*/|]?=[^=])|del ")
_FORMAT_FIELD = re.compile(r"\{\w*([.\[][^{}]*)")
_TAKE_A_NAME = ("getattr", "setattr", "delattr", "attrgetter", "methodcaller")
_FOR_SUPER = ("__setattr__", "__delattr__", "__getattribute__", "__getstate__", "__setstate__")


class RuleBroken(Refused):
    """A cell broke a rule. The session carries on."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def words_of(source: str) -> set[str]:
    if source.isascii():  # a third of the time of the pattern
        return set(source.encode().translate(_ONLY_WORDS).decode().split())
    # Python reads names in their normal form, so a look-alike letter must not hide one.
    return set(_WORD.findall(unicodedata.normalize("NFKC", source)))


class Code:
    """A cell as a rule sees it."""

    def __init__(
        self,
        source: str,
        parse: Callable[[], ast.Module],
        packages: frozenset[str],
        hidden: frozenset[str],
    ) -> None:
        self.source = source
        self._parse = parse
        self.packages = packages
        """What the runtime grants besides the rule's own modules."""
        self._hidden = hidden
        self.words = words_of(source)
        """Lets a rule pass most cells without walking their tree."""

    @cached_property
    def tree(self) -> ast.Module:
        return self._parse()

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @cached_property
    def variables(self) -> set[str]:
        """Names that the session has given a meaning of its own, other than by `import x`."""
        names = set(self._hidden)
        for node in self.nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                names.add(node.id)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
        return names

    @cached_property
    def imported(self) -> dict[str, str]:
        """What each imported name stands for, such as `np` for `numpy`."""
        names = {name: name for name in PREIMPORTED}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    names[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom):
                names.update((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)
        return {name: path for name, path in names.items() if name not in self.variables}

    def path_of(self, node: ast.AST) -> str:
        """The dotted name of an imported thing, or else nothing."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        root = self.imported.get(node.id) if isinstance(node, ast.Name) else None
        return ".".join([root, *reversed(parts)]) if root else ""


class Rule:
    """Subclass this for a rule of your own. Its verdict must depend on the cell alone."""

    def check(self, cell: Code) -> Iterable[Finding]:
        """Yield a line number and a message for each fault in `cell.source` or `cell.tree`."""
        raise NotImplementedError(f"{type(self).__name__} has no check(self, cell)")


def names_in(what: str, given: object) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Iterable):
        raise UsageError(f"{what} must be a list of names, not {given!r:.60}.")
    names = list(names)
    for name in names:
        if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
            raise UsageError(
                f"{what} takes names as they are written in code, such as 'sklearn', "
                f"not {name!r:.60}."
            )
    return frozenset(names)


def within(module: str, names: Collection[str]) -> bool:
    """Whether the module is one of these, or inside one."""
    while module and module not in names:
        module = module.rpartition(".")[0]
    return bool(module)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def shared_code(path: str) -> str:
    return f"{path} cannot be changed, because all sessions share it. Use a variable of your own."


def private_part(path: str) -> str:
    return f"{path} is internal to its module. Use the module's public names."


@dataclass(frozen=True, kw_only=True)
class ImportRule(Rule):
    """Cells import only `allow`, the runtime's `packages` and those of injected objects, and never
    `deny`. They cannot change a module, or reach another through it.
    """

    allow: Collection[str] = SAFE_MODULES
    deny: Collection[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "allow", names_in("ImportRule's allow", self.allow))
        object.__setattr__(self, "deny", names_in("ImportRule's deny", self.deny))

    def permits(self, module: str, packages: Collection[str]) -> bool:
        granted = within(module, self.allow) or within(module, packages)
        return granted and not within(module, self.deny)

    def refusal(self, module: str, packages: Collection[str]) -> str:
        names = [*sorted(packages), *sorted(self.allow)]
        offered = [n for n in dict.fromkeys(names) if self.permits(n, packages) and n[0] != "_"]
        others = f"You can import: {', '.join(offered)}." if offered else "Use what you were given."
        top = module.partition(".")[0]
        is_package = top not in {"", "townsim", *sys.stdlib_module_names}
        if (is_package or within(module, ANALYSIS_MODULES)) and not within(module, self.deny):
            others += f" {FOR_ANALYSIS}"
        return f"{module} cannot be imported, as it is not among this runtime's packages. {others}"

    def check(self, cell: Code) -> Iterator[Finding]:
        imports = cell.source.count("import") if "import" in cell.words else 0
        if imports:
            yield from self._check_imports(cell, imports)
        uses_modules = imports or not cell.words.isdisjoint(PREIMPORTED)
        if uses_modules and _MAY_MEDDLE.search(cell.source):
            yield from _check_uses(cell)

    def _check_imports(self, cell: Code, most: int) -> Iterator[Finding]:
        outermost = [node for node in cell.tree.body if type(node) in (ast.Import, ast.ImportFrom)]
        for node in outermost if len(outermost) == most else cell.nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    if not self.permits(alias.name, cell.packages):
                        yield node.lineno, self.refusal(alias.name, cell.packages)
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                for alias in node.names:
                    path = f"{module}.{alias.name}"
                    if node.level or not self.permits(path, cell.packages):
                        named = path if self.permits(module, cell.packages) else module
                        yield node.lineno, self.refusal(named, cell.packages)
                    elif is_internal(module, alias.name, cell.packages):
                        yield node.lineno, private_part(path)


def _check_uses(cell: Code) -> Iterator[Finding]:
    for node in cell.nodes:
        if isinstance(node, ast.Attribute) and (owner := cell.path_of(node.value)):
            # Settings such as `pd.options.display.width` are there to be assigned.
            is_code = "." not in owner or owner.rpartition(".")[2][0].isupper()
            if is_code and not isinstance(node.ctx, ast.Load):
                yield node.lineno, shared_code(f"{owner}.{node.attr}")
            elif "." not in owner and is_internal(owner, node.attr, cell.packages):
                yield node.lineno, private_part(f"{owner}.{node.attr}")


def is_internal(module: str, name: str, packages: Collection[str]) -> bool:
    """A package that was granted is granted whole."""
    return name.startswith("_") and not is_dunder(name) and not within(module, packages)


@dataclass(frozen=True)
class FunctionRule(Rule):
    """Cells cannot use these functions: plain names such as `eval`, or dotted ones such as
    `time.sleep`. `advice` says what to do instead.
    """

    names: Collection[str]
    advice: str = "Do without it."

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", names_in("FunctionRule", self.names))

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(name.rpartition(".")[2] for name in self.names)

    def refusal(self, name: str) -> str:
        return f"{name}() is not allowed. {self.advice}"

    def check(self, cell: Code) -> Iterator[Finding]:
        if self._words.isdisjoint(cell.words):
            return
        for node in cell.nodes:
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            name = cell.path_of(node) or (node.id if isinstance(node, ast.Name) else "")
            # The built-in is withdrawn too, so a variable of the same name can do no harm.
            if name in self.names and not (can_withdraw(name) and name in cell.variables):
                yield node.lineno, self.refusal(name)


def can_withdraw(name: str) -> bool:
    return name in vars(builtins) and not is_dunder(name)


@dataclass(frozen=True)
class AttributeRule(Rule):
    """Cells cannot use these attributes of any object, by a dot, `getattr`, `attrgetter`, a format
    string or a pattern. `advice` says what to do instead.
    """

    names: Collection[str]
    advice: str = "Do without it."

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", names_in("AttributeRule", self.names))

    def refusal(self, name: str) -> str:
        return f"the attribute {name} is not allowed. {self.advice}"

    def check(self, cell: Code) -> Iterator[Finding]:
        if cell.words.isdisjoint(self.names):
            return
        for node in cell.nodes:
            for name in _attributes_used(node):
                if name in self.names:
                    yield getattr(node, "lineno", 1), self.refusal(name)


def _attributes_used(node: ast.AST) -> list[str]:
    match node:
        case ast.Attribute(value=ast.Call(func=ast.Name("super"), args=[]), attr=name):
            return [] if name in _FOR_SUPER else [name]
        case ast.Attribute(attr=name):
            return [name]
        case ast.Name(id=name) | ast.Subscript(slice=ast.Constant(str(name))) if is_dunder(name):
            return [name]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _TAKE_A_NAME:
            given = node.args[1:2] if name.endswith("attr") else node.args
            texts = [str(part.value) for part in given if isinstance(part, ast.Constant)]
            return ".".join(texts).split(".")
        case ast.Constant(str(text)):
            return _WORD.findall(" ".join(_FORMAT_FIELD.findall(text)))
        case ast.MatchClass(kwd_attrs=names):
            return names
        case ast.ImportFrom(names=aliases):
            return [alias.name for alias in aliases]
    return []


@dataclass(frozen=True)
class RegexRule(Rule):
    """No part of a cell's source may match the pattern. `advice` says what to do instead."""

    pattern: str
    advice: str = "Do without it."

    def __post_init__(self) -> None:
        try:
            if not isinstance(self.pattern, str):
                raise re.error("it is not text")
            re.compile(self.pattern)
        except re.error as error:
            raise UsageError(f"{self.pattern!r:.60} is not a pattern: {error}.") from None

    def check(self, cell: Code) -> Iterator[Finding]:
        if found := re.search(self.pattern, cell.source, re.MULTILINE):
            line = cell.source.count("\n", 0, found.start()) + 1
            yield line, f"{found[0][:60]!r} is not allowed. {self.advice}"
