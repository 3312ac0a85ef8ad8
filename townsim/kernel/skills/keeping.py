"""How a checkpoint holds activated skills: by value, each function with the rights that it had."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from townsim.kernel.pickling import Pickler, Recipe, global_names, hook, is_cell_function, later
from townsim.kernel.sessions import Session, Sessions
from townsim.kernel.skills.loader import Loader, Module, loader_of, new_scope
from townsim.kernel.skills.shelf import Activation

_Cached = type(lru_cache(abs))


def activations(session: Session) -> dict[str, Activation]:
    """They are saved among the variables, under what to say if one is lost."""
    return {f"the active skill {name!r}": active for name, active in session.skills.items()}


def reactivate(session: Session, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the rest, which are variables."""
    session.skills = {x.name: x for x in saved.values() if type(x) is Activation}
    for active in session.skills.values():
        if active.loader is not None:
            active.loader.modules = active.modules
    return {name: value for name, value in saved.items() if type(value) is not Activation}


class SkillPickling:
    def __init__(self, pickler: Pickler, sessions: Sessions) -> None:
        self._pickler = pickler
        self._root = sessions.shelf.root
        self._owners = {id(session.builtins): name for name, session in sessions.all.items()}
        self._namespaces = {id(session.namespace) for session in sessions.all.values()}
        self._scopes: dict[int, Any] = {}

    def recipe(self, obj: Any) -> Recipe | None:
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
        if type(obj) is _Cached and self._is_a_skills(function := obj.__wrapped__):
            return hook("skill cache", function, obj.cache_parameters())
        if self._root and issubclass(type(obj), PurePath) and str(obj).startswith(self._root):
            return type(obj), (self._moved(str(obj)),)
        return None

    def _is_a_skills(self, function: Any) -> bool:
        return is_cell_function(function) and id(function.__globals__) not in self._namespaces

    def _scope(self, scope: dict[str, Any], its_builtins: dict[str, Any]) -> Any:
        if id(scope) not in self._scopes:
            owner = self._owners.get(id(its_builtins)) or loader_of(its_builtins)
            self._scopes[id(scope)] = owner and later("skill scope", owner)
        return self._scopes[id(scope)]

    def _values(self, scope: dict[str, Any], names: set[str]) -> dict[str, Any]:
        return {name: self._moved(value) for name, value in scope.items() if name in names}

    def _moved(self, value: Any) -> Any:
        """The next kernel will unpack the skills' files somewhere else."""
        if self._root and type(value) is str and value.startswith(self._root):
            return later("skill path", value.removeprefix(self._root))
        return value


def hooks(sessions: Sessions, imported: Callable[[bool], None]) -> dict[str, Callable[..., Any]]:
    shelf = sessions.shelf

    def scope(owner: str | Loader) -> dict[str, Any]:
        return new_scope((sessions[owner] if isinstance(owner, str) else owner).builtins)

    return {
        "skill loader": lambda digest: Loader(shelf, shelf.skills[digest], imported),
        "skill cache": lambda function, options: lru_cache(**options)(function),
        "skill module": Module,
        "skill scope": scope,
        "skill path": lambda rest: shelf.make_root() + rest,
    }
