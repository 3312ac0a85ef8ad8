"""Runs the modules of one of the user's skills, afresh for each session and from memory."""

import builtins
import posixpath
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from townsim.kernel import protocol as p
from townsim.kernel.aspects import Unchanging
from townsim.kernel.skills import exports
from townsim.kernel.skills.shelf import Shelf, text_of
from townsim.state.rights import CELL_MODULE

_CAVE_AGENT = SimpleNamespace(
    Function=exports.Function, Variable=exports.Variable, Type=exports.Type
)
_CAVE_AGENT.runtime = _CAVE_AGENT.primitives = _CAVE_AGENT


class Module(Unchanging):
    """It goes by the cells' module name, so what it defines is saved and guarded like theirs."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


def new_scope(its_builtins: dict[str, Any]) -> dict[str, Any]:
    return {"__name__": CELL_MODULE, "__builtins__": its_builtins}


def label_of(skill: p.Skill, path: str) -> str:
    return f"<{skill.name}/{path}>"


class Loader:
    def __init__(self, shelf: Shelf, skill: p.Skill, imported: Callable[[bool], None]) -> None:
        """`imported` hears of each outside import, and whether numpy was there before it."""
        self.skill = skill
        self.modules: dict[str, Module] = {}
        """By path, without `.py`."""
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._imported = imported
        code = (data for path, data in skill.files.items() if path.endswith(".py"))
        on_disk = any("__file__" in (text_of(data) or "") for data in code)
        self._folder = str(shelf.unpack(skill)) if on_disk else ""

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
            sys.path[:] = [place for place in sys.path if not str(place).startswith(root)]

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
            had_numpy = "numpy" in sys.modules
            outside = builtins.__import__(name, None, None, fromlist, 0)
            self._imported(had_numpy)
            return outside
        path = posixpath.join(base, *name.split(".")).rstrip("/")
        module = self.load(path)
        if not fromlist:
            return self.load(posixpath.join(base, name.partition(".")[0]))
        for part in fromlist:
            if part not in vars(module) and self._has(inner := posixpath.join(path, part)):
                setattr(module, part, self.load(inner))
        return module


_CAVE_MODULES = ("runtime", "runtime.primitives")


def loader_of(its_builtins: dict[str, Any]) -> Loader | None:
    found = getattr(its_builtins.get("__import__"), "__self__", None)
    return found if type(found) is Loader else None
