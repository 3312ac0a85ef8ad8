"""The libraries whose display options each session has to itself, and how those are exchanged."""

from collections.abc import Callable
from typing import Any

Options = dict[str, Any]
"""Values by name. A dict among them is a group of options."""


class Library:
    """One library's options, which it holds in a dict for the whole process."""

    def __init__(self, find: Callable[[Any], Options], in_cells: Options | None = None) -> None:
        self._find = find
        self.in_cells = in_cells or {}
        """The options that every session starts with, whatever the host has set."""
        self._outside: Options = {}
        """The options that hold outside cells, as last seen."""

    def _assign(self, module: Any, options: Options) -> None:
        _update(self._find(module), options)

    def apply(self, module: Any, own: Options) -> Options:
        """Put a session's options into force. Returns those that held before, for `withdraw`."""
        if _differs(now := self._find(module), self._outside):
            self._outside = _copy(now)
        if own:
            self._assign(module, own)
        return self._outside

    def withdraw(self, module: Any, applied: Options, outside: Options) -> Options:
        """Put the options back as they were, and return those that the session had set."""
        own: Options = {}
        if applied:  # first, since most cells then leave nothing to be searched for
            own = _picked(self._find(module), applied, outside)
            self._assign(module, _picked(outside, applied, outside))
        if _differs(now := self._find(module), outside):
            _update(own, _changes(now, outside))
            self._assign(module, _changes(outside, now))
        return own


class _Numpy(Library):
    """numpy's print options, of which it hands out only a copy."""

    def _assign(self, module: Any, options: Options) -> None:
        module.set_printoptions(**self._find(module) | options)


def _differs(now: Any, before: Any) -> bool:
    try:
        are_dicts = isinstance(now, dict) and isinstance(before, dict)
        return bool(dict.__ne__(now, before) if are_dicts else now != before)
    except ValueError:  # an array
        return True


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy(part) for name, part in dict.items(value)}
    return list(value) if type(value) is list else value


def _changes(now: Options, before: Options) -> Options:
    changes = {}
    for name, value in dict.items(now):
        old: Any = dict.get(before, name)
        if value is not old and _differs(value, old):
            is_group = type(value) is dict and type(old) is dict
            changes[name] = _changes(value, old) if is_group else _copy(value)
    return changes


def _picked(options: Options, names: Options, groups: Options) -> Options:
    """The options that `names` has too. `groups` shows which dicts are groups, and not values."""
    return {
        name: _picked(options[name], inner, groups[name])
        if type(inner) is type(dict.get(groups, name)) is type(dict.get(options, name)) is dict
        else _copy(dict.get(options, name))
        for name, inner in names.items()
    }


def _update(options: Options, changes: Options) -> None:
    for name, value in changes.items():
        if type(value) is dict and type(group := dict.get(options, name)) is dict:
            _update(group, value)
        else:  # the value has been through the library's own checks
            dict.__setitem__(options, name, _copy(value))


class _ColorCodes(Library):
    """What matplotlib's "b", "g" and so on stand for, which seaborn's themes change."""

    def _assign(self, module: Any, options: Options) -> None:
        for code, color in options.items():
            module.colorConverter.colors[code] = color  # which also empties its cache


LIBRARIES: dict[str, Library] = {
    "numpy": _Numpy(lambda numpy: numpy.get_printoptions()),
    "pandas": Library(lambda pandas: pandas._config.config._global_config),
    "matplotlib": Library(lambda mpl: mpl.rcParams, {"backend": "agg"}),
    # The defaults share their lists with rcParams, so a change in place reaches both.
    "matplotlib.figure": Library(lambda figure: figure.mpl.rcParamsDefault),
    "matplotlib.colors": _ColorCodes(
        lambda colors: {code: colors.colorConverter.colors[code] for code in "bgrmyck"}
    ),
}
"""By the name of a module through which the options are found."""
