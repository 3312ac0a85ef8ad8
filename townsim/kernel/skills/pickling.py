"""How a checkpoint holds activated skills: by value, each function with the rights that it had."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from townsim.kernel.serialization.pickling import (
    Pickler,
    Reduction,
    deferred_hook,
    hook,
    is_cell_function,
)
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.kernel.skills.activate import Loader, Module, loader_of, new_scope
from townsim.kernel.skills.registry import Activation
from townsim.state.objects.statics import global_names


def activations(session: SessionState) -> dict[str, Activation]:
    """The session's active skills, to be saved among its variables. Each key is what to call the
    skill if it is lost.
    """
    return {f"the active skill {name!r}": active for name, active in session.skills.items()}


def reactivate(session: SessionState, saved: dict[str, Any]) -> dict[str, Any]:
    """Take the active skills out of a session's saved values, and return the variables."""
    session.skills = {x.name: x for x in saved.values() if type(x) is Activation}
    for active in session.skills.values():
        if active.loader is not None:
            active.loader.modules = active.modules
    return {name: value for name, value in saved.items() if type(value) is not Activation}


class SkillPickling:
    """The part of a checkpoint's pickler that saves skills' modules, functions and paths."""

    def __init__(self, pickler: Pickler, sessions: SessionTable) -> None:
        self._pickler = pickler
        self._root = sessions.skill_registry.root
        self._owners = {id(session.builtins): name for name, session in sessions.all.items()}
        self._scopes: dict[int, Any] = {}

    def reduction(self, obj: Any) -> Reduction | None:
        """For what is not in a session's own namespace."""
        if type(obj) is Loader:
            return hook("skill loader", obj.skill.digest)
        if type(obj) is Module:
            scope = vars(obj)
            made = hook("skill module", self._scope(scope, scope["__builtins__"]))
            return *made, self._values(scope, scope.keys() - {"__name__", "__builtins__"})
        if is_cell_function(obj) and (home := self._scope(obj.__globals__, obj.__builtins__)):
            names = {"__package__", *global_names(obj.__code__)} - {"__builtins__"}
            return self._pickler.function_in(obj, home, self._values(obj.__globals__, names))
        if self._root and issubclass(type(obj), PurePath) and str(obj).startswith(self._root):
            return type(obj), (self._moved(str(obj)),)
        return None

    def _scope(self, scope: dict[str, Any], its_builtins: dict[str, Any]) -> Any:
        if id(scope) not in self._scopes:
            owner = self._owners.get(id(its_builtins)) or loader_of(its_builtins)
            self._scopes[id(scope)] = owner and deferred_hook("skill scope", owner)
        return self._scopes[id(scope)]

    def _values(self, scope: dict[str, Any], names: set[str]) -> dict[str, Any]:
        return {name: self._moved(value) for name, value in scope.items() if name in names}

    def _moved(self, value: Any) -> Any:
        """The next kernel will unpack the skills' files somewhere else."""
        if self._root and type(value) is str and value.startswith(self._root):
            return deferred_hook("skill path", value.removeprefix(self._root))
        return value


def hooks(sessions: SessionTable, imported: Callable[[], None]) -> dict[str, Callable[..., Any]]:
    skill_registry = sessions.skill_registry

    def scope(owner: str | Loader) -> dict[str, Any]:
        return new_scope((sessions[owner] if isinstance(owner, str) else owner).builtins)

    return {
        "skill loader": lambda digest: Loader(
            skill_registry, skill_registry.skills[digest], imported
        ),
        # Checkpoints of format 1 have this name for the hook "cached".
        "skill cache": lambda function, options: lru_cache(**options)(function),
        "skill module": Module,
        "skill scope": scope,
        "skill path": lambda rest: skill_registry.make_root() + rest,
    }
