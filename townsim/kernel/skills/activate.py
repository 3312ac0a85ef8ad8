"""Activates skills, for the builtins `activate_skill`, `read_skill_file` and `save_skill`."""

import builtins
import inspect
import posixpath
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from townsim import protocol as p
from townsim.errors import Refused, TownsimError
from townsim.kernel.cells.cell import CellRun, own_cell
from townsim.kernel.cells.compile import FILENAME
from townsim.kernel.cells.proxies import BridgeCall, unwrap
from townsim.kernel.cells.tracebacks import error_text
from townsim.kernel.describe.names import callable_text, name_line
from townsim.kernel.skills import registry
from townsim.kernel.skills.extract import FunctionExtractor
from townsim.kernel.skills.registry import Activation, SkillRegistry, exports_of, text_of
from townsim.protocol.names import CODE_FILE, SAVING
from townsim.state.objects.strategies import Unchanging
from townsim.state.permissions.rights import CELL_MODULE

_FILES_NAMED = 30


_CAVE_AGENT = SimpleNamespace(
    Function=registry.Function, Variable=registry.Variable, Type=registry.Type
)
_CAVE_AGENT.runtime = _CAVE_AGENT.primitives = _CAVE_AGENT
_CAVE_MODULES = ("runtime", "runtime.primitives")


class SkillFailed(TownsimError):
    """A skill's code could not be run. The session carries on without it."""


class SkillHelpers:
    """The builtins through which a cell uses skills. Models read their docstrings."""

    def builtins(self) -> dict[str, Any]:
        return {f.__name__: f for f in (self.activate_skill, self.read_skill_file, self.save_skill)}

    def _find(self, run: CellRun, name: str) -> p.Skill:
        offered = run.cells.sessions.skill_registry.offered(run.session.name, run.session.plays)
        if not isinstance(name, str) or name not in offered:
            known = ", ".join(map(repr, offered)) or "none"
            raise Refused(f"there is no skill {name!r:.80}. You have: {known}.")
        return offered[name]

    def activate_skill(self, name: str) -> str:
        """Show a skill's instructions, and make its functions and files available."""
        run = own_cell("activate_skill")
        session, skill = run.session, self._find(run, name)
        active = session.active(skill) or self._load(run, skill)
        names = {export.name: export.description or "" for export in active.exports}
        hidden = [
            export.name
            for export in active.exports
            if session.namespace.get(export.name, export.value) is not export.value
            or export.name in run.cells.sessions.shared
        ]
        # New dicts, so that a cell that is stopped can have the old ones back.
        session.skills = session.skills | {skill.name: active}
        session.descriptions = session.descriptions | names
        session.namespace.update((export.name, export.value) for export in active.exports)
        run.segments.capture.attach(skill.instructions, _introduction(skill, active, hidden))
        return skill.instructions

    def _load(self, run: CellRun, skill: p.Skill) -> Activation:
        if CODE_FILE not in skill.files:
            return Activation(skill.name, skill.digest, [])
        if skill.untrusted and run.session.rights.trusted:
            raise Refused(f"an agent wrote {skill.name!r}, so it cannot have an admin's rights.")
        try:
            if skill.untrusted:
                return Activation(
                    skill.name, skill.digest, exports_of(self._run_as_cell(run, skill))
                )
            loader = Loader(run.cells.sessions.skill_registry, skill, run.cells.imported)
            module = loader.load(CODE_FILE.removesuffix(".py"))
            exports = exports_of(vars(module))
            run.cells.enforcer.grant_packages_of(export.value for export in exports)
            return Activation(skill.name, skill.digest, exports, loader, loader.modules)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise SkillFailed(_explain(skill, error)) from None

    def _run_as_cell(self, run: CellRun, skill: p.Skill) -> dict[str, Any]:
        """Under the session's rules and rights, but apart from its variables."""
        code, names = run.cells.compile(text_of(skill.files[CODE_FILE]) or "", None)
        if code.co_flags & inspect.CO_COROUTINE:
            raise SyntaxError("it may await only inside its functions")
        scope = new_scope(run.session.builtins)
        classes = run.cells.describer.classes(run.session)
        scope.update((name, classes[name]) for name in names if name in classes)
        run.executor.store.objects.reach.shared(names)
        exec(code, scope)
        return scope

    def read_skill_file(self, skill: str, path: str) -> str | bytes:
        """A file of a skill that you have activated: text, or bytes if it is not text."""
        run = own_cell("read_skill_file")
        found = self._find(run, skill)
        if run.session.active(found) is None:
            raise Refused(f"call activate_skill({skill!r}) first.")
        data = found.files.get(posixpath.normpath(str(path).replace("\\", "/")))
        if data is None:
            raise FileNotFoundError(f"{skill!r} has no file {path!r}. It has: {_files(found)}")
        text = text_of(data)
        return data if text is None else text

    def save_skill(
        self, function: Any, name: str, description: str, instructions: str = ""
    ) -> None:
        """Keep a function that you wrote, with the imports, helpers and constants that it uses."""
        run = own_cell("save_skill")
        session, skill_registry = run.session, run.cells.sessions.skill_registry
        savers = skill_registry.savers(session.name, session.plays)
        if not savers:
            raise Refused(
                "you have no folder to save skills in. Its owner can give a skill_folder."
            )
        if not all(type(text) is str for text in (name, description, instructions)):
            raise TypeError("a skill's name, description and instructions are text")
        if name in skill_registry.offered(session.name, session.plays):
            raise FileExistsError(f"there is a skill {name!r} already. Choose another name")
        classes = run.cells.describer.classes(session)
        own, source = FunctionExtractor(session, run.source_of, classes).module(function)
        run.cells.compile(source, None)
        usage = f"Call `{callable_text(own, function)}`.\n\n{inspect.getdoc(function) or ''}"
        texts = (name, description, instructions.strip() or usage.strip(), source)
        [result] = run.call_out([BridgeCall(p.Bridge(SAVING, "", [], savers[-1]), "", texts, {})])
        try:
            unwrap(result)
        except Exception as error:
            if type(error).__name__ != "BridgeError":
                raise
            raise Refused("this run was reopened without its skill_folder.") from None
        print(f"Saved the skill {name!r}.")


def _files(skill: p.Skill) -> str:
    names, more = list(skill.files)[:_FILES_NAMED], len(skill.files) - _FILES_NAMED
    return (", ".join(names) or "none") + (f" and {more} more" if more > 0 else "")


def _introduction(skill: p.Skill, active: Activation, hidden: list[str]) -> str:
    parts = [f"The skill {skill.name!r} is active.", skill.instructions]
    if active.exports:
        lines = (name_line(x.name, x.value, x.description or "") for x in active.exports)
        parts.append("\n".join(["You now have:", *lines]))
    if hidden:
        parts.append(f"These names meant something else before: {', '.join(hidden)}.")
    if skill.files.keys() - {CODE_FILE}:
        parts.append(f"Read its files with read_skill_file({skill.name!r}, path): {_files(skill)}")
    return "\n\n".join(filter(None, parts))


def _explain(skill: p.Skill, error: BaseException) -> str:
    file, line = CODE_FILE, getattr(error, "line", None)
    locations = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        locations.append((error.filename, error.lineno))
    start = label_of(skill, "")[:-1]
    for label, number in locations:
        if label.startswith(start) or (skill.untrusted and label == FILENAME):
            file, line = CODE_FILE if label == FILENAME else label[len(start) : -1], number
    kind = "" if isinstance(error, TownsimError) else f"{type(error).__name__}: "
    said = error_text(error).removesuffix(" Nothing of this cell ran.")
    where = f"{file}, line {line}" if type(line) is int else file
    return f"{skill.name!r} was not activated ({where}): {kind}{said}"


# Running a skill's modules


class Module(Unchanging):
    """A module of a skill. It has the cells' module name, so that what it defines is saved and
    guarded like theirs.
    """

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


def new_scope(its_builtins: dict[str, Any]) -> dict[str, Any]:
    return {"__name__": CELL_MODULE, "__builtins__": its_builtins}


def label_of(skill: p.Skill, path: str) -> str:
    return f"<{skill.name}/{path}>"


class Loader:
    """The importer of one skill's modules. It runs them from memory, afresh for each session."""

    def __init__(
        self, skill_registry: SkillRegistry, skill: p.Skill, imported: Callable[[], None]
    ) -> None:
        """`imported` is called after each outside import."""
        self.skill = skill
        self.modules: dict[str, Module] = {}
        """By path, without `.py`."""
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._imported = imported
        code = (data for path, data in skill.files.items() if path.endswith(".py"))
        on_disk = any("__file__" in (text_of(data) or "") for data in code)
        self._folder = str(skill_registry.unpack(skill)) if on_disk else ""

    def _has(self, path: str) -> bool:
        files = self.skill.files
        inside = (name for name in files if name.startswith(f"{path}/") and name.endswith(".py"))
        return f"{path}.py" in files or any(inside)

    def load(self, path: str) -> Module:
        if path in self.modules:
            return self.modules[path]
        parent, name = posixpath.split(path)
        holder = self.load(parent) if parent else None
        if path not in self.modules:  # its package may have imported it
            if path and not self._has(path):
                raise ModuleNotFoundError(f"the skill has no module {path.replace('/', '.')}")
            self.modules[path] = Module(new_scope(self.builtins))
            try:
                self._run(path)
            except BaseException:
                del self.modules[path]
                raise
            if holder is not None:
                setattr(holder, name, self.modules[path])
        return self.modules[path]

    def _run(self, path: str) -> None:
        module, files = self.modules[path], self.skill.files
        file = f"{path}.py" if f"{path}.py" in files else f"{path}/__init__.py"
        if file not in files:
            return
        scope = vars(module)
        scope["__package__"] = posixpath.dirname(file).replace("/", ".")
        if self._folder:
            scope["__file__"] = f"{self._folder}/{file}"
        source = text_of(files[file]) or files[file]
        code = compile(source, label_of(self.skill, file), "exec", dont_inherit=True)
        # Dataclasses and pydantic read annotations in the module that a class names.
        modules: dict[str, Any] = sys.modules
        usual, modules[CELL_MODULE] = modules[CELL_MODULE], module
        try:
            exec(code, scope)
        finally:
            modules[CELL_MODULE] = usual
            self._keep_off_the_path()

    def _keep_off_the_path(self) -> None:
        """Cells can write where the copy is, so nothing may be imported from there."""
        if self._folder:
            root = posixpath.dirname(self._folder)
            sys.path[:] = [path for path in sys.path if not str(path).startswith(root)]

    def _base(self, name: str, package: str, level: int) -> str | None:
        """The folder of the skill in which an import finds its module, if there is one."""
        parts = package.split(".") if package else []
        if level:
            return "/".join(parts[: max(0, len(parts) - level + 1)])
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names:
            return None
        folders = ("", "/".join(parts), "scripts")
        return next((each for each in folders if self._has(posixpath.join(each, top))), None)

    def _import(
        self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and name in ("cave_agent", *(f"cave_agent.{x}" for x in _CAVE_MODULES)):
            return _CAVE_AGENT
        base = self._base(name, (scope or {}).get("__package__") or "", level)
        if base is None:
            self._keep_off_the_path()
            outside = builtins.__import__(name, None, None, fromlist, 0)
            self._imported()
            return outside
        path = posixpath.join(base, *name.split(".")).rstrip("/")
        module = self.load(path)
        if not fromlist:
            return self.load(posixpath.join(base, name.partition(".")[0]))
        for part in fromlist:
            if part not in vars(module) and self._has(inner := posixpath.join(path, part)):
                setattr(module, part, self.load(inner))
        return module


def loader_of(its_builtins: dict[str, Any]) -> Loader | None:
    found = getattr(its_builtins.get("__import__"), "__self__", None)
    return found if type(found) is Loader else None
