"""What a kernel may name in the objects that it sends back to the host.

That is a fixed table of library classes and functions, and whatever the host itself has sent.
"""

import copyreg
import dataclasses
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, NoReturn

from townsim.errors import UsageError
from townsim.kernel.serialization.modules import is_own
from townsim.kernel.serialization.pickling import Unpickler, is_built_in_class
from townsim.released_names import current_name, released_name
from townsim.state.codec.catalog import Catalog
from townsim.state.records import EntityBase
from townsim.storage.database import Query
from townsim.storage.journal import read_payloads_naming

_SKLEARN = (
    "_loss calibration cluster compose covariance cross_decomposition decomposition "
    "discriminant_analysis dummy ensemble feature_extraction feature_selection frozen "
    "gaussian_process impute isotonic kernel_approximation kernel_ridge linear_model manifold "
    "metrics mixture model_selection multiclass multioutput naive_bayes neighbors neural_network "
    "pipeline preprocessing random_projection semi_supervised svm tree"
)
_MATPLOTLIB = (
    "_enums artist axes axis category cm collections colorbar colorizer colors container contour "
    "dates figure gridspec hatch image inset layout_engine legend legend_handler lines markers "
    "offsetbox patches path patheffects projections quiver scale spines table text ticker "
    "transforms tri units"
)

# Modules (with all below them, if they end in a dot) and the names in them. `<class>` is any class
# that the module itself defines. Nothing here may run text, or touch files, sockets or processes.
_TABLE: list[tuple[str, str]] = [
    (
        "builtins",
        "bool bytearray bytes complex dict float frozenset int list object range set slice str "
        "tuple Ellipsis NotImplemented abs all any len max min round sorted sum "
        "*Error *Warning Exception StopIteration",
    ),
    ("array", "array _array_reconstructor"),
    ("collections", "ChainMap Counter OrderedDict UserDict UserList UserString defaultdict deque"),
    ("cloudpickle.cloudpickle", "_make_dict_keys _make_dict_values _make_dict_items"),
    ("datetime", "date datetime time timedelta timezone"),
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("functools", "partial"),
    ("ipaddress", "IPv[46]Address IPv[46]Interface IPv[46]Network"),
    ("itertools", "count"),
    ("math", "[a-z]*"),
    ("operator", "itemgetter"),
    ("pathlib pathlib._local", "PosixPath PurePosixPath PureWindowsPath"),
    ("random", "Random"),
    ("re", "_compile"),
    ("types", "SimpleNamespace"),
    ("uuid", "UUID"),
    ("zoneinfo", "ZoneInfo"),
    ("dateutil.relativedelta dateutil._common", "relativedelta weekday"),
    ("dateutil.tz.tz", "tzutc tzoffset tzlocal"),
    ("pytz", "_p _UTC FixedOffset"),
    (
        "numpy",
        "<ufunc> <scalar> dtype ndarray matrix recarray poly1d mean median std var sum min max",
    ),
    ("numpy._core.multiarray numpy.core.multiarray", "_reconstruct scalar"),
    ("numpy._core._multiarray_umath", "<ufunc>"),
    ("numpy._core.numeric numpy.core.numeric", "_frombuffer"),
    ("numpy._core._internal", "_convert_to_stringdtype_kwargs"),
    ("numpy.ma.", "MaskedArray MaskedConstant _mareconstruct"),
    ("numpy.rec", "recarray"),
    ("numpy.polynomial.", "<class>"),
    ("numpy.random.", "MT19937 PCG64* Philox SFC64 SeedSequence __*_ctor __pyx_unpickle_Seed*"),
    (
        "pandas",
        "DataFrame Series Index *[a-z]Index *Dtype Categorical Interval Period Timestamp Timedelta "
        "DateOffset NA NaT",
    ),
    ("pandas.arrays pandas.core.arrays. pandas.core.dtypes.dtypes", "<class>"),
    ("pandas.core.frame pandas.core.series", "DataFrame Series"),
    ("pandas.core.indexes.", "<class> _new_*Index"),
    ("pandas.core.internals.managers", "BlockManager SingleBlockManager"),
    ("pandas._libs.arrays pandas._libs.interval", "Interval __pyx_unpickle_*"),
    ("pandas._libs.internals pandas._libs.missing", "_unpickle_block NA"),
    ("pandas._libs.sparse", "IntIndex BlockIndex"),
    ("pandas._libs.tslibs.", "Period _unpickle_timestamp _timedelta_unpickle *_nat_unpickle"),
    ("pandas._libs.tslibs.offsets", "<class>"),
    ("pandas.plotting._matplotlib.converter", "<class> _*_finder"),
    ("pandas.plotting._matplotlib.timeseries", "_format_coord"),
    ("pyarrow.lib", "_restore_array chunked_array py_buffer type_for_alias timestamp"),
    ("pydantic.networks pydantic.types", "*Url Secret*"),
    ("pydantic_core pydantic_core._pydantic_core", "Url TzInfo"),
    ("scipy.sparse.", "???_array ???_matrix"),
    ("scipy.special scipy.special._ufuncs", "<ufunc>"),
    ("scipy.interpolate._bsplines", "BSpline"),
    ("scipy._lib.array_api_compat.numpy._aliases", "asarray"),
    ("shapely.io shapely.geometry.polygon", "from_wkb _unpickle_linearring"),
    ("networkx.classes.", "*Graph *View"),
    (" ".join(f"sklearn.{name}." for name in _SKLEARN.split()), "<class> newObj __pyx_unpickle_*"),
    ("sklearn.cluster._kmeans", "_kmeans_single_*"),
    ("sklearn.feature_selection.", "chi2 f_classif ?_regression mutual_info_*"),
    ("sklearn.metrics._classification sklearn.metrics._regression", "*_score *_error *_loss"),
    ("sklearn.metrics._ranking", "*_score"),
    ("sklearn.utils._bunch", "Bunch"),
    ("sklearn.utils.validation", "check_array"),
    (" ".join(f"matplotlib.{name}." for name in _MATPLOTLIB.split()), "<class>"),
    ("matplotlib.artist", "_stale_axes_callback"),
    ("matplotlib.axes.", "*._remove_legend *._unit_change_handler"),
    ("matplotlib.axis", "Axis._format_with_dict"),
    ("matplotlib.backend_bases", "_key_handler _mouse_handler"),
    ("matplotlib.cbook", "CallbackRegistry Grouper silent_list _OrderedSet _exception_printer"),
    ("matplotlib.colorbar", "Colorbar._[a-z]* Colorbar.drag_pan _remove_cbar_axes"),
    ("matplotlib.figure", "Figure.pick FigureBase.delaxes _stale_figure_callback"),
    ("matplotlib.font_manager", "FontProperties"),
    ("matplotlib.legend", "Legend._findoffset"),
    ("matplotlib.markers", "MarkerStyle._set_*"),
    ("matplotlib.transforms", "*.transform* *.get_affine *.get_matrix *.inverted"),
    ("mpl_toolkits.mplot3d.", "<class> Axes3D._button_* Axes3D._on_move"),
]
_ROWS = [(module, names.split()) for modules, names in _TABLE for module in modules.split()]
PACKAGES = frozenset(module.partition(".")[0] for module, _ in _ROWS)
_NO_LIBRARY_CODE = re.compile(r"(^|\.)(tests?|conftest|setup|__\w+__)(\.|$)")

MISSING: Any = object()

_MACHINERY = frozenset(
    {"builtins", "cloudpickle", "copyreg", "functools", "importlib", "marshal", "operator"}
    | {"pickle", "types", "typing", "weakref"}
)
"""Pickles of harmless things mention these modules, and they can make or call anything."""
_OURS = tuple(f"townsim.{x}" for x in ("state", "protocol", "kernel", "storage", "runtime"))


def defined_in(module: ModuleType | None, path: str) -> Any:
    """What a module, or a class in it, holds under a name. No code runs to find it."""
    found: Any = module
    for part in path.split("."):
        if found is None or not (found is module or isinstance(found, type)):
            return MISSING
        found = vars(found).get(part, MISSING)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def allowlisted(module: str, path: str) -> Any:
    """The thing of this name if the table has it, else MISSING. Only its modules are imported."""
    patterns = [
        pattern
        for row, names in _ROWS
        if module == row or (row[-1] == "." and f"{module}.".startswith(row))
        for pattern in names
    ]
    if not patterns or _NO_LIBRARY_CODE.search(module):
        return MISSING
    with suppress(ImportError):
        found = defined_in(importlib.import_module(module), path)
        if any(_fits(pattern, module, path, found) for pattern in patterns):
            return found
    return MISSING


def _fits(pattern: str, module: str, path: str, found: Any) -> bool:
    if pattern == "<class>":
        return isinstance(found, type) and found.__module__ == module
    if pattern == "<ufunc>":
        return isinstance(found, sys.modules["numpy"].ufunc)
    if pattern == "<scalar>":
        return isinstance(found, type) and issubclass(found, sys.modules["numpy"].generic)
    if path == pattern:
        return True
    # A wildcard must not reach what the module only imported from another package.
    home = getattr(found, "__module__", None) or ""
    return (
        fnmatchcase(path, pattern)
        and path.count(".") == pattern.count(".")
        and home.partition(".")[0] == module.partition(".")[0]
    )


def is_code(thing: Any) -> bool:
    """Whether it is a class or a function of some kind."""
    return callable(thing) and hasattr(thing, "__qualname__")


def package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0].lstrip("_")


def reduces_itself(cls: Any) -> bool:
    return (
        cls.__reduce__ is not object.__reduce__
        or cls.__reduce_ex__ is not object.__reduce_ex__
        or cls in copyreg.dispatch_table
    )


def _is_data_class(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or any(
        hasattr(cls, mark) for mark in ("_fields", "__attrs_attrs__", "__pydantic_fields__")
    )


class SentRegistry:
    """The classes and functions that the host has sent, and that may come back by name."""

    def __init__(self, catalog: Catalog, *, inline: bool) -> None:
        self.catalog = catalog
        self.modules: set[str] = set()
        """The user's own modules that were sent as source."""
        self.stored: set[str] = set()
        """The names of the classes that an earlier process sent."""
        self.recall: Callable[[str], Any] = lambda name: MISSING
        """Finds a function that an earlier process sent to the same runtime."""
        self._inline = inline
        self._sent: dict[int, Any] = {}
        self._makers: dict[int, Any] = {}
        self._kinds: set[type] = set()
        self._packages: set[str] = set()

    def note(self, met: Iterable[Any], *, has_code: bool = False) -> None:
        """Register pickled things, but not what a function merely uses, such as `os.system`."""
        for thing in met:
            if not is_code(thing):
                self._note_instance(thing)
            elif not has_code or self._is_own(getattr(thing, "__module__", None) or ""):
                self._add(thing)

    def _add(self, thing: Any) -> None:
        if package_of(thing) not in _MACHINERY:
            self._sent[id(thing)] = thing

    def _note_instance(self, instance: Any) -> None:
        kind, package = type(instance), package_of(type(instance))
        if kind in self._kinds or package in _MACHINERY or kind.__module__.startswith(_OURS):
            return
        self._add(kind)
        self._kinds.add(kind)
        self._packages.add(package)
        if reduces_itself(kind) and not (package in PACKAGES and _is_bulky(instance)):
            with suppress(Exception):
                reducer = copyreg.dispatch_table.get(kind)
                recipe = reducer(instance) if reducer else instance.__reduce_ex__(5)
                if isinstance(recipe, str):
                    self._sent[id(instance)] = instance
                    self._kinds.remove(kind)  # the class may have more such constants
                elif package_of(maker := getattr(recipe[0], "__func__", recipe[0])) == package:
                    self._sent[id(maker)] = self._makers[id(maker)] = maker

    def _is_own(self, module: str) -> bool:
        return module in self.modules or (self._inline and is_own(module))

    def makes(self, thing: Any) -> bool:
        """Whether a class asks to be rebuilt by a call of this."""
        if isinstance(thing, type):
            return reduces_itself(thing)
        return id(thing) in self._makers

    def find(self, name: str) -> Any:
        """What this name means, if it may come back. Else MISSING."""
        catalog = self.catalog
        module, _, path = name.partition(":")
        if name in catalog.listed:
            listed = catalog.listed[name]
            return MISSING if is_built_in_class(listed) else listed
        if module not in catalog.modules:
            module, path = current_name(module, path)
        found = defined_in(catalog.modules.get(module) or sys.modules.get(module), path)
        if found is not MISSING:
            spellings = (name, f"{module}:{path}", ":".join(released_name(module, path)))
            was_sent = not self.stored.isdisjoint(spellings)
            return found if was_sent or self._admits(found) else MISSING
        return self.find(name) if catalog.load_more() else self.recall(name)

    def _admits(self, thing: Any) -> bool:
        if id(thing) in self._sent:
            return True
        if not isinstance(thing, type):
            return False
        return (
            issubclass(thing, EntityBase | Enum)
            or self._is_own(thing.__module__)
            or (package_of(thing) in self._packages and _is_data_class(thing))
        )


def _is_bulky(instance: Any) -> bool:
    """Whether it is an array, whose recipe is allowlisted and could copy the data if asked for."""
    return hasattr(type(instance), "nbytes")


class _Placeholder:
    """A stand-in for an entity or a Ref that was stored with a recalled function."""

    def __init__(self, *address: Any) -> None: ...

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError("this function uses an object in the runtime. Call it through its Ref.")


def recall_function(query: Query, catalog: Catalog, name: str) -> Any:
    """Find a function that an earlier process injected, in the run file.

    It is read from the host's own entry, since a cell could have altered the kernel's copy.
    """
    for payload in read_payloads_naming(query, name) if "@" in name else ():
        unpickler = Unpickler(payload, catalog, entity=_Placeholder, ref=_Placeholder)
        unpickler.load()
        functions = unpickler.load()
        if name in functions:
            catalog.add(name, functions[name])
            return functions[name]
    return MISSING
