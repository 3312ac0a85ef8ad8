"""What a cell gets in place of a module or a built-in that could lead around the rules."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from cloudpickle.cloudpickle import subimport

from townsim.kernel.guard.rules import RuleBroken, shared_code


class _Sealed(type):
    def __setattr__(cls, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{cls.__name__}.{name}"))

    def __delattr__(cls, name: str) -> NoReturn:
        raise RuleBroken(shared_code(f"{cls.__name__}.{name}"))


class ModuleView(ModuleType, metaclass=_Sealed):
    """A module that cannot be changed. Pickled, it is the module itself."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __delattr__(self, name: str) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return subimport, (self.__name__,)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}>"


def view_of(module: ModuleType, name: str, admit: Callable[[str, Any], Any]) -> ModuleView:
    """`admit` is shown each attribute that is asked for, and gives what the cell is to have."""
    view = ModuleView(name, module.__doc__)
    known = vars(view)

    def look_up(attribute: str) -> Any:
        if attribute == "__all__":
            return starred()
        value = admit(attribute, getattr(module, attribute))
        # Other values may be replaced in the module, and so are looked up each time.
        if callable(value) or isinstance(value, ModuleType) or name == "math":
            known[attribute] = value
        return value

    def starred() -> list[str]:
        names = []
        for attribute in getattr(module, "__all__", None) or public():
            try:
                admit(attribute, vars(module).get(attribute))
            except (RuleBroken, AttributeError):
                continue
            names.append(attribute)
        return names

    def public() -> list[str]:
        return [attribute for attribute in dir(module) if not attribute.startswith("_")]

    known.update(__getattr__=look_up, __dir__=public)
    return view


class StandIn(metaclass=_Sealed):
    """Is called in place of a function. Pickled, it is the function itself."""

    __slots__ = ("__name__", "__wrapped__", "home")

    def __init__(self, home: str, name: str, function: Callable[..., Any]) -> None:
        for slot, value in (("home", home), ("__name__", name), ("__wrapped__", function)):
            object.__setattr__(self, slot, value)

    __name__: str
    __wrapped__: Callable[..., Any]
    home: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (importlib.import_module(self.home), self.__name__)

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def original(value: Any) -> Any:
    """What a view or a stand-in is for, and anything else as it is."""
    if type(value) is StandIn:
        return getattr(importlib.import_module(value.home), value.__name__)
    return importlib.import_module(value.__name__) if type(value) is ModuleView else value
