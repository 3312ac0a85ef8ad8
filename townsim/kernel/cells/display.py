"""Gives each session its own pyplot figures and display options, and captures what a cell shows.

The libraries keep these for the whole process. So a session's are put in their place while one of
its cells runs, and taken out when the cell ends or calls out.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from townsim.kernel.cells.display_options import LIBRARIES, Options
from townsim.kernel.cells.output import Capture, capture_threads, current_capture
from townsim.protocol.images import Image, drawn, is_a, is_drawable

MAX_FIGURES = 12
"""The most figures that one cell can show."""
_SAVED_OPTIONS, _SAVED_FIGURES = "your display options", "your open figures"
"""Their names among a session's variables in a checkpoint, and in the notice if they are lost."""


class SessionDisplay:
    """A session's open pyplot figures, and the display options that it has set."""

    def __init__(self) -> None:
        self.options: dict[str, Options] = {}
        self.managers: OrderedDict[Any, Any] = OrderedDict()
        """pyplot's figure managers by number, with the current one last."""
        self.backend: Any = None

    def saved(self) -> dict[str, Any]:
        figures = {number: manager.canvas.figure for number, manager in self.managers.items()}
        parts = {_SAVED_OPTIONS: self.options, _SAVED_FIGURES: figures}
        return {name: part for name, part in parts.items() if part}

    def restore(self, variables: dict[str, Any]) -> None:
        """Take what `saved` gave out of a checkpoint's variables."""
        self.options = variables.pop(_SAVED_OPTIONS, {})
        for number, figure in variables.pop(_SAVED_FIGURES, {}).items():
            import matplotlib.pyplot  # noqa: F401, as the figure is to be found there
            from matplotlib.backends.backend_agg import FigureCanvasAgg

            manager: Any = FigureCanvasAgg.new_manager(figure, number)
            manager._cidgcf, figure.stale = None, False
            self.managers[number] = manager


class CellDisplay:
    """One cell's use of its session's display, and the figures that it has shown."""

    def __init__(
        self, session: SessionDisplay, namespace: dict[str, Any], capture: Capture
    ) -> None:
        self._namespace = namespace
        self.session = session
        self.capture = capture
        self.figures: list[Image] = []
        self._undo: list[Callable[[], None]] = []
        self._outer: CellDisplay | None = None
        self._before: tuple[dict[str, Options], list[tuple[Any, Any]]] | None = None

    def enter(self) -> None:
        """Begin a segment."""
        global _running
        self._before = self.session.options, list(self.session.managers.items())
        self._outer, _running = _running, self
        capture_threads((self._namespace, self.capture))
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)
        for name in _WATCHED:
            if (module := sys.modules.get(name)) is not None:
                self.take_over(name, module)

    def leave(self) -> None:
        """End a segment. If the time limit interrupts this, a second call does the rest."""
        global _running
        while self._undo:
            self._undo[0]()
            del self._undo[0]
        if _running is self:
            _running = self._outer
            capture_threads(None)

    def take_over(self, name: str, module: Any) -> None:
        session = self.session
        if library := LIBRARIES.get(name):
            applied = library.in_cells | session.options.get(name, {})
            outside = library.apply(module, applied)

            def withdraw() -> None:
                if (own := library.withdraw(module, applied, outside)) or name in session.options:
                    session.options = session.options | {name: own}

            self._undo.append(withdraw)
        elif name == "matplotlib.pyplot":
            self._undo.append(lambda: setattr(session, "backend", module._backend_mod))
            self._replace(module, "_backend_mod", session.backend)
            self._replace(module._pylab_helpers.Gcf, "figs", session.managers)
            self._replace(module.FigureManagerBase, "show", _show_and_close)
            self._replace(module.Figure, "show", _show_method)
        elif name == "PIL.Image":
            self._replace(module.Image, "show", _show_method)
        elif name == "plotly.basedatatypes":
            self._replace(module.BaseFigure, "show", _cannot_show_plotly)
        else:
            self._replace(module, "display", display)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        old = getattr(owner, name)
        self._undo.append(lambda: setattr(owner, name, old))
        setattr(owner, name, value)

    def show(self, value: Any) -> None:
        """Capture a figure or an image, and mark its place in the output."""
        if len(self.figures) >= MAX_FIGURES:
            self.capture.write(f"[Figure left out: a cell can show {MAX_FIGURES}]\n")
        elif (image := drawn(value)) not in self.figures:
            self.figures.append(image)
            self.capture.write(f"[Figure {len(self.figures)}: {image.description}]\n")
        if is_a(value, "matplotlib.figure", "Figure"):
            value.stale = False

    def show_open_figures(self) -> None:
        """Show each open figure that the cell has drawn on since it was last shown."""
        if not self.session.managers:
            return
        figures = [manager.canvas.figure for manager in self.session.managers.values()]
        changed = [figure for figure in figures if figure.stale and figure.axes]
        for figure in changed:
            try:
                self.show(figure)
            except Exception as error:  # the cell itself did not ask for this
                self.capture.write(f"[A figure could not be drawn: {str(error).strip():.300}]\n")
        if changed:
            self.capture.write(
                "Note: plots go on the open figure until plt.show() or plt.close().\n"
            )

    def end(self, *, stopped: bool) -> None:
        """A stopped segment's options and new figures are discarded, like its variables."""
        self.leave()
        if stopped and self._before is not None:
            self.session.options = self._before[0]
            self.session.managers = OrderedDict(self._before[1])
        for manager in self.session.managers.values():
            manager.canvas.figure.stale = False


_running: CellDisplay | None = None
_WATCHED = (*LIBRARIES, "matplotlib.pyplot", "PIL.Image", "plotly.basedatatypes", "IPython.display")


def _of_this_cell() -> CellDisplay | None:
    """The running cell's display, unless this is one of the host's threads."""
    return _running if _running and _running.capture is current_capture() else None


def display(*values: Any, **_: Any) -> None:
    """Show figures and images, and print any other value."""
    for value in values:
        if value is None:
            continue
        if is_drawable(value) and (cell := _of_this_cell()):
            cell.show(value)
            continue
        print(repr(value))
        if is_a(value, "matplotlib.axes", "Axes") and (cell := _of_this_cell()):
            figure = value.figure.figure  # the second, in case the first is a subfigure
            if figure.canvas.manager not in cell.session.managers.values():
                cell.show(figure)


def _show_method(self: Any, *_: Any, **__: Any) -> None:
    if cell := _of_this_cell():
        cell.show(self)


def _show_and_close(manager: Any) -> None:
    """What `plt.show()` does with each figure. As in a notebook, the next plot starts a new one."""
    if cell := _of_this_cell():
        try:
            cell.show(manager.canvas.figure)
        finally:  # or a figure that cannot be drawn would fail every later `plt.show()`
            sys.modules["matplotlib.pyplot"].close(manager.canvas.figure)


def _cannot_show_plotly(*_: Any, **__: Any) -> None:
    print("[A plotly figure cannot be shown. Draw it with matplotlib, or use write_html]")


class _ImportWatcher:
    """An import finder that lets a cell take over a library which is first imported within it."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        cell = _of_this_cell() if fullname in _WATCHED else None
        spec = PathFinder.find_spec(fullname, path) if cell else None
        if cell is None or spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader

        def load(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if _running is cell:
                cell.take_over(fullname, module)

        loader.exec_module = load
        return spec


_WATCHER = _ImportWatcher()
