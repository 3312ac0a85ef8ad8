"""`@action`, `@view`, `@law` and `caller()`: how a world lets itself be changed and seen.

An action that a session calls gets sanitised arguments and the world's rights. If it raises, its
changes are undone and the private values that it read are masked in the error.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from itertools import islice
from operator import is_
from types import MappingProxyType, MethodType
from typing import Any, ClassVar, Literal, Protocol, TypeVar, overload

from townsim.errors import Refused, WorldError
from townsim.state.arguments import TypeCheck, UnknownName, sanitised, type_text, with_characters
from townsim.state.codec.encoding import is_numpy_number, is_scalar, valid_text
from townsim.state.containers.types import plain
from townsim.state.entity import EntityType, brief
from townsim.state.objects.copying import independent
from townsim.state.objects.fields import without_private_objects
from townsim.state.objects.statics import with_statics
from townsim.state.objects.strategies import walk
from townsim.state.ordered_set import OrderedSet
from townsim.state.permissions.access import advice, may_see, unchangeable
from townsim.state.permissions.disguise import is_asked_by_agent, no_attribute
from townsim.state.permissions.rights import WORLD, Rights, authority, current, run_as
from townsim.state.permissions.sight import character_kinds, characters_in_sight, leaves_of
from townsim.state.records import EntityBase, Record, is_entity, record_of
from townsim.state.schema import Declaration, Once, resolve_hint, schema_of, settle
from townsim.state.transaction import Transaction
from townsim.util import signature_of

MAX_VALUES = 10_000
"""How many values of one private field are masked in an action's error."""

F = TypeVar("F", bound=Callable[..., Any])
E = TypeVar("E", bound=EntityBase)
Condition = Callable[[Any], object]
Options = Mapping[str, Callable[[Any], Iterable[Any]]]
Secrets = dict[tuple[Record, str, int], Any]

_derives = type.__subclasscheck__  # `issubclass` would go through ABCMeta, in Python
_NAMES = ("__name__", "__qualname__", "__doc__")
_STARS: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}


class Supervisor(Protocol):
    """The kernel's part in each action that a session calls."""

    is_final: bool
    """Whether the running action is final, or has called one that is."""

    def run(
        self,
        txn: Transaction,
        action: Action,
        rights: Rights,
        entity: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the action's `for_session`."""

    def check_final(self, txn: Transaction) -> None:
        """Raise if a final action, which can still be undone, could not commit."""


class _WrongCaller(Refused):
    """The refusal that `caller(kind)` raises when the caller is of another class."""


class _Method(Declaration):
    """The base of actions and laws: a declaration that wraps a method."""

    function: Callable[..., Any]
    name: str
    owner: type
    _saved: ClassVar[tuple[str, ...]] = ("function", "name", "owner", "__wrapped__")

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise WorldError(f"@{self.role[:-1]} goes on a method, and takes keyword options only.")
        if function.__code__.co_flags & (
            inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
        ):
            raise WorldError(f"{function.__qualname__} must run to its end: no async, no yield.")
        if not signature_of(function).parameters:
            raise WorldError(f"{function.__qualname__} needs self as its first parameter.")
        settle(self, function=function, name=function.__name__, __wrapped__=function)
        settle(self, **{name: getattr(function, name) for name in _NAMES})

    def __set_name__(self, owner: type, name: str) -> None:
        settle(self, owner=owner, name=name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._saved, *_NAMES)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settle(self, **state)

    def __get__(self, entity: object, owner: type | None = None) -> Any:
        return self if entity is None else MethodType(self, entity)

    def __call__(self, entity: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(entity, *args, **kwargs)

    @property
    def doc(self) -> str:
        return inspect.cleandoc(self.function.__doc__ or "")


class Law(_Method):
    """A method marked with `@law`, which must return True."""

    role = "laws"
    every: str
    _saved = (*_Method._saved, "every")

    def __init__(self, function: Callable[..., Any], every: str) -> None:
        super().__init__(function)
        try:
            signature_of(function).bind(None)
        except TypeError:
            raise WorldError(f"the law {function.__qualname__} must take only self.") from None
        settle(self, every=every)

    def broken(self, record: Record) -> str:
        doc = " ".join(self.doc.split())
        return f"{record.label} would break the law {record.kind}.{self.name}. {doc}".strip()


class Action(_Method):
    """A method marked with `@action`, which a session may call to change the world."""

    role = "actions"
    title: ClassVar[str] = "an action"
    when: Condition | None
    options: Options
    final = False
    answers = False
    any_final: ClassVar[bool] = False
    """Whether this process has a final action. Only then must every cell be able to wait."""
    # The hints go along evaluated: the names in them may exist only where the class was made.
    _saved = (*_Method._saved, "when", "options", "hints")

    def __init__(
        self,
        function: Callable[..., Any],
        when: Condition | None,
        options: Options,
        final: bool = False,
        answers: bool = False,
    ) -> None:
        super().__init__(function)
        flags = {"final": final, "answers": answers}
        self.__setstate__({"when": when, "options": MappingProxyType(dict(options)), **flags})
        for name in (name for name, flag in flags.items() if type(flag) is not bool):
            raise WorldError(f"{name}= of {self.name} must be True or False.")
        if when is not None and not callable(when):
            raise WorldError(f"when= of {self.name} must be a function of the entity.")
        for name in options.keys() - self.signature.parameters.keys():
            raise WorldError(f"options= names {name}, which is no parameter of {self.name}.")

    def __getstate__(self) -> dict[str, Any]:
        # Left out if false, so that a class keeps the fingerprint under which it was stored.
        return super().__getstate__() | {x: True for x in ("final", "answers") if getattr(self, x)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.final:
            Action.any_final = True

    @Once
    def signature(self) -> inspect.Signature:
        """The method's signature without `self`."""
        whole = signature_of(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    @Once
    def hints(self) -> Mapping[str, Any]:
        scope = inspect.unwrap(self.function).__globals__
        hints = {
            name: resolve_hint(parameter.annotation, self.owner, f"{name} in {self.name}", scope)
            for name, parameter in self.signature.parameters.items()
        }
        return MappingProxyType(hints)

    @Once
    def checks(self) -> Mapping[str, TypeCheck]:
        return MappingProxyType({name: TypeCheck(hint) for name, hint in self.hints.items()})

    @Once
    def in_order(self) -> tuple[tuple[str, TypeCheck], ...] | None:
        """The checks, if every parameter can be given by its position. That needs no `bind`."""
        kinds = (parameter.kind for parameter in self.signature.parameters.values())
        plain = all(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        return tuple(self.checks.items()) if plain else None

    @Once
    def usual(self) -> tuple[tuple[type | None, ...], tuple[int, ...]]:
        """The types of arguments that need no conversion or copy, and which are entities."""
        hints = tuple(check.hint for _, check in self.in_order or ())
        places = tuple(at for at, hint in enumerate(hints) if hint not in (int, str, bool))
        are_entities = all(type(hints[at]) is EntityType for at in places)
        return hints if self.in_order is not None and are_entities else (None,), places

    @property
    def usage(self) -> str:
        return f"{self.name}({', '.join(self.signature.parameters)})"

    @property
    def typed_usage(self) -> str:
        signature = self.signature
        if self.answers:  # the agent is told the text, and its code gets nothing
            signature = signature.replace(return_annotation=None)
        return signature_text(self.name, signature, self.hints)

    def is_open(self, txn: Transaction, entity: EntityBase) -> bool:
        """Whether this action is available to the transaction's session now."""
        outer = txn.caller
        try:
            txn.caller = txn.rights.me
            return self._is_allowed(txn, entity)
        except _WrongCaller:
            return False
        finally:
            txn.caller = outer

    def _is_allowed(self, txn: Transaction, entity: EntityBase) -> bool:
        if self.when is None:
            return True
        with txn.looking("an action's condition", recorded=True):
            return bool(run_as(txn, WORLD, self.when, entity))

    def __call__(self, entity: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (issubclass(type(entity), EntityBase) and _derives(self.owner, type(entity))):
            raise TypeError(f"{self.name} is {self.title} of {self.owner.__name__}")
        record, txn = record_of(entity), current.get()
        if record.store is None:
            return self.function(entity, *args, **kwargs)
        if txn is None or txn.store is not record.store or txn.closed:
            raise unchangeable(record)
        if txn.read_only or record.undone:
            raise unchangeable(record)
        return self._in_runtime(txn, record, args, kwargs)

    def _in_runtime(
        self, txn: Transaction, record: Record, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        entity, rights = record.entity, authority(txn, 3)
        if rights is WORLD:
            return self._atomically(txn, entity, args, kwargs)
        if not rights.trusted and (declared := self._permitted(rights, record)) is not self:
            return declared(entity, *args, **kwargs)
        return self.perform(txn, rights, entity, args, kwargs)

    def perform(
        self,
        txn: Transaction,
        rights: Rights,
        entity: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run it for a session or the orchestrator, which has the right to."""
        args, kwargs = self._checked(txn, rights, entity, args, kwargs)
        # With secrets, an action has called the session's code.
        if txn.supervisor is None or txn.secrets is not None:
            return self.for_session(txn, None, {}, rights, entity, args, kwargs)
        return txn.supervisor.run(txn, self, rights, entity, args, kwargs)

    def for_session(
        self,
        txn: Transaction,
        supervisor: Supervisor | None,
        secrets: Secrets,
        rights: Rights,
        entity: EntityBase,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run it with checked arguments. `secrets` is given the private values that it reads."""
        caller, outer_secrets, moves = txn.caller, txn.secrets, txn.moves
        try:
            txn.caller, txn.secrets, txn.moves = rights.me, secrets, None
            if moves is not None:
                moves.starting([entity, self.name, args, kwargs])
            if rights.trusted:
                result = self._atomically(txn, entity, args, kwargs, supervisor)
            else:
                held = {} if txn.given is None else txn.given.set_aside()
                try:
                    result = self._atomically(txn, entity, args, kwargs, supervisor, True)
                finally:
                    if txn.given is not None:
                        txn.given.take_back(held)
            if moves is not None:
                moves.made()
            return result
        except Exception as error:
            shown = (
                error
                if rights.trusted
                else without_secrets(error, _unseen(txn, secrets, rights), rights, [args, kwargs])
            )
            if shown is error:
                raise
        finally:
            txn.caller, txn.secrets, txn.moves = caller, outer_secrets, moves
        raise shown  # out here, so that the original is not its context

    def _permitted(self, rights: Rights, record: Record) -> Action:
        """The class's own action, of which a variable restored from a checkpoint holds a copy."""
        schema = schema_of(type(record.entity))
        if schema.is_character and rights.me is not record.entity:
            what = f"{self.role[:-1]} {self.name}"
            raise Refused(f"only {record.label} can use its {what}. {advice(rights)}")
        declared: Action | None = getattr(schema, self.role).get(self.name)
        if declared is None or (
            declared is not self and declared is not vars(self.owner).get(self.name)
        ):
            raise Refused(f"a {record.kind} has its own {self.name}. {advice(rights, record)}")
        return declared

    def _checked(
        self,
        txn: Transaction,
        rights: Rights,
        entity: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kinds, entities = self.usual
        if not kwargs and len(args) == len(kinds) and all(map(is_, map(type, args), kinds)):
            for place in entities:
                record = record_of(args[place])
                if record.store is not txn.store or record.undone:
                    break
            else:
                return args, kwargs
        if not kwargs and self.in_order is not None and len(args) == len(self.in_order):
            values = []
            for place, (name, check) in enumerate(self.in_order):
                try:
                    value = sanitised(args[place], txn, rights)
                    if type(value) is not check.hint:
                        value = self._fitted(name, txn, rights, entity, value)
                    values.append(value)
                except TypeError as error:
                    raise TypeError(f"{self.usage}: {name} {error}") from None
            return tuple(values), kwargs
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.typed_usage}: {error}") from None
        for name, given in bound.arguments.items():
            kind = self.signature.parameters[name].kind
            fit = partial(self._fitted, name, txn, rights, entity)
            try:
                value = sanitised(given, txn, rights)
                if kind is inspect.Parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(map(fit, value))
                elif kind is inspect.Parameter.VAR_KEYWORD:
                    bound.arguments[name] = {key: fit(item) for key, item in value.items()}
                else:
                    bound.arguments[name] = fit(value)
            except TypeError as error:
                raise TypeError(f"{self.usage}: {name} {error}") from None
        return bound.args, bound.kwargs

    def _fitted(self, name: str, txn: Transaction, rights: Rights, entity: Any, value: Any) -> Any:
        """The argument as its annotation wants it. An agent's may name characters."""
        check = self.checks[name]
        try:
            return check(value)
        except TypeError as error:
            if rights.trusted or txn.store.format == 1 or not character_kinds(check.hint):
                raise
            misfit = str(error)

        @cache
        def characters() -> list[Record]:
            listed: list[Any] = []
            if name in self.options and self.is_open(txn, entity):
                with txn.looking("an action's options"):
                    listed = run_as(txn, WORLD, lambda: list(self.options[name](entity)))
            offered = map(record_of, filter(is_entity, listed))
            return list(dict.fromkeys([*offered, *characters_in_sight(txn, rights, entity)]))

        txn.settle()
        try:
            return check(with_characters(value, check.hint, characters))
        except UnknownName as error:
            raise TypeError(f"{misfit}. {error}") from None

    def _atomically(
        self,
        txn: Transaction,
        entity: EntityBase,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        supervisor: Supervisor | None = None,
        copy_result: bool = False,
    ) -> Any:
        """Undo a failed action at once, or catching its error would keep half of it."""
        txn.settle()
        if self.when is not None and not self._is_allowed(txn, entity):
            raise Refused(f"{self.usage} is not possible now.")
        if txn.store.format > 1:
            own, of_world = type(entity), type(txn.store.world)
            for code in with_statics(self.function, own, of_world):  # type: ignore[arg-type]
                txn.store.objects.reach.statics(code)
        savepoint = txn.savepoint()
        try:
            result = run_as(txn, WORLD, self.function, entity, *args, **kwargs)
            txn.settle(True)
            if copy_result and result is None:
                txn.is_answered = False
            elif copy_result and (result := self._answered(txn, result)) is not None:
                result = run_as(txn, WORLD, _for_a_session, result, txn)
            if self.final and txn.supervisor is not None:
                txn.supervisor.is_final = True
            if supervisor is not None and supervisor.is_final:
                supervisor.check_final(txn)
        except BaseException:
            txn.roll_back(savepoint)
            if not copy_result:
                txn.copies.spoil()
            raise
        return result

    def _answered(self, txn: Transaction, result: Any) -> Any:
        """Take the action's answer for the agent. Returned as well, it would be shown twice."""
        if not self.answers:
            txn.is_answered = False
            return result
        if not isinstance(result, str):
            raise WorldError(f"{self.name} answers, so it must return text, not {brief(result)}.")
        txn.undo.append((txn.answers.__delitem__, slice(len(txn.answers), None)))
        txn.answers.append(valid_text(str(result)))
        return None


class View(Action):
    """A method marked with `@view`: an action that may only read."""

    role = "views"
    title = "a view"

    @Once
    def returns(self) -> Any:
        """The return annotation evaluated, or as written if it cannot be."""
        written, scope = self.signature.return_annotation, inspect.unwrap(self.function).__globals__
        try:
            return resolve_hint(written, self.owner, self.name, scope)
        except WorldError:
            return written

    def __call__(self, entity: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_entity(entity) and _derives(self.owner, type(entity))):
            raise TypeError(f"{self.name} is a view of {self.owner.__name__}")
        if self.name[0] == "_" and is_asked_by_agent():
            raise no_attribute(entity, self.name)
        txn, record = current.get(), record_of(entity)
        if txn is None or txn.store is not record.store or txn.closed:
            return self.function(entity, *args, **kwargs)
        return self._in_runtime(txn, record, args, kwargs)

    def perform(
        self,
        txn: Transaction,
        rights: Rights,
        entity: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """It is no move, and there is nothing in it to undo, so it needs no supervisor."""
        args, kwargs = self._checked(txn, rights, entity, args, kwargs)
        moves = txn.moves
        try:
            txn.moves = None
            return self.for_session(txn, None, {}, rights, entity, args, kwargs)
        finally:
            txn.moves = moves

    def _atomically(
        self,
        txn: Transaction,
        entity: EntityBase,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        supervisor: Supervisor | None = None,
        copy_result: bool = False,
    ) -> Any:
        def look() -> Any:
            result = self.function(entity, *args, **kwargs)
            # A generator would run later, with the rights of whoever went through it.
            result = plain(list(result) if isinstance(result, Iterator) else result, OrderedSet)
            if is_scalar(result) or is_entity(result):
                return result
            try:
                return independent(result, filter(is_entity, walk([result]).values()))
            except TypeError as error:
                raise WorldError(f"the result of {self.name} cannot be copied: {error}") from None

        txn.settle()
        with txn.looking(f"the view {self.name}", recorded=True):
            result = run_as(txn, WORLD, look)
            # It is not refused, since the change may be no more than a cached property.
            for node in txn.store.objects.watched:
                has_caches = getattr(node.layout.attributes, "unrecorded", None)
                if node.root is not None and not has_caches and node.differs():
                    txn.warn(
                        f"The view {self.owner.__name__}.{self.name} changed {node.root.label}. "
                        "That was undone, as a view may only read."
                    )
        return result


def _unseen(txn: Transaction, secrets: Secrets, rights: Rights) -> list[Any]:
    """The values that an action read in private, and that its caller may not see."""
    return [
        value
        for (record, field, _), value in secrets.items()
        if not may_see(txn, rights.me, record, field)
    ]


def _for_a_session(result: Any, txn: Transaction) -> Any:
    return without_private_objects(plain(result, OrderedSet), txn.store)


def signature_text(name: str, signature: inspect.Signature, hints: Mapping[str, Any]) -> str:
    parts: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        text = _STARS.get(parameter.kind, "") + parameter.name
        hint = hints.get(parameter.name, parameter.annotation)
        if hint is not parameter.empty:
            text += f": {type_text(hint)}"
        if parameter.default is not parameter.empty:
            default = repr(parameter.default)
            text += f" = {'...' if ' at 0x' in default or len(default) > 40 else default}"
        parts.append(text)
    returns = signature.return_annotation
    silent = returns is signature.empty or type_text(returns) == "None"
    return f"{name}({', '.join(parts)})" + ("" if silent else f" -> {type_text(returns)}")


@overload
def action(function: F, /) -> F: ...
@overload
def action(
    *,
    when: Condition | None = None,
    options: Options | None = None,
    final: bool = False,
    answers: bool = False,
) -> Callable[[F], F]: ...
def action(
    function: Any = None,
    /,
    *,
    when: Condition | None = None,
    options: Options | None = None,
    final: bool = False,
    answers: bool = False,
) -> Any:
    """Mark a method as a way for agents to change the world. It happens whole or not at all.

    `when(self)` must hold for the action to be offered or allowed. `options` maps a parameter to a
    function of `self` that lists the values worth offering in the `choice` interface.

    A `final` action commits when it returns, with all that the cell did before it, so that no later
    failure of the cell undoes it. Use it where the caller learns its luck or a secret.

    With `answers`, the action returns text, such as "You liked it.", which the agent is told in
    place of a list of changes.

    Where a parameter wants a character, an agent may give the name of one that it can see.
    """
    if function is None:
        return lambda method: Action(method, when, options or {}, final, answers)
    return Action(function, when, options or {}, final, answers)


@overload
def view(function: F, /) -> F: ...
@overload
def view(*, options: Options | None = None) -> Callable[[F], F]: ...
def view(function: Any = None, /, *, options: Options | None = None) -> Any:
    """Mark a method that shows an agent something. It has the world's rights, and may only read.

    Cells and `observe()` may call it, and it knows its `caller()`. What it returns is a copy, in
    which entities stay themselves. It is offered in prompts, in menus and as a tool, unless its
    name starts with an underscore, which keeps it for the world's own methods. A character's views,
    like its actions, are for itself alone. `options` is as for `@action`.

    `observe()`, `instructions()` and `routine()` can be views too, so as to read hidden fields.
    """
    if function is None:
        return lambda method: View(method, None, options or {})
    return View(function, None, options or {})


@overload
def law(function: F, /) -> F: ...
@overload
def law(*, every: Literal["change", "tick"] = "change") -> Callable[[F], F]: ...
def law(function: Any = None, /, *, every: Literal["change", "tick"] = "change") -> Any:
    """Mark a method that must return True.

    It is checked whenever its entity has changed, and a cell that breaks it is undone. With
    `every="tick"` it is checked at the end of each tick, and breaking it stops the run.
    """
    if every not in ("change", "tick"):
        raise WorldError(f'a law holds every="change" or every="tick", not {every!r}.')
    return (lambda method: Law(method, every)) if function is None else Law(function, every)


@overload
def caller() -> Any: ...
@overload
def caller(kind: type[E]) -> E: ...
def caller(kind: Any = None) -> Any:
    """Inside an action or a view, the character whose agent asked for it.

    None for the orchestrator, and for any other session that has no character. With a class,
    any other caller is refused.
    """
    txn = current.get()
    asking = None if txn is None else txn.caller
    if kind is not None and not isinstance(asking, kind):
        raise _WrongCaller(f"only a {kind.__name__} can do this.")
    return asking


def without_secrets(error: Exception, secrets: list[Any], rights: Rights, given: Any) -> Exception:
    """The error, or a copy in which the values that the action read in private are masked.

    The caller's name and what it passed in are left alone: masking a guess would confirm it.
    """
    text = str(error)
    hidden = {
        form
        for value in secrets
        for form in islice(_spellings(value), MAX_VALUES)
        if form and form in text
    } - set(_spellings([rights.me, given]))
    if not hidden:
        return error
    choices = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    masked = re.sub(rf"(?<![\w.])(?:{choices})(?:\.0+)?(?!\w|\.\d)", "<private>", text)
    if masked == text:
        return error
    kind: type[Exception] = next(
        base
        for base in type(error).__mro__
        if issubclass(base, Exception) and base.__module__ in ("builtins", "townsim.errors")
    )
    return (ValueError if issubclass(kind, UnicodeError | ExceptionGroup) else kind)(masked)


def _spellings(value: Any) -> Iterator[str]:
    """The ways in which the scalars inside a value are likely to be written."""
    for leaf in leaves_of(value, items=1000):
        yield from _forms(record_of(leaf).label if is_entity(leaf) else leaf)


def _forms(value: Any) -> Iterator[str]:
    if is_numpy_number(value):
        value = value.item()
    if isinstance(value, Enum):
        yield from (str(value), value.name, *_spellings(value.value))
    elif type(value) is str:
        yield from (value, repr(value)[1:-1])
    elif type(value) is float:
        yield from (repr(value), f"{value:g}", f"{value:.1f}", f"{value:.2f}")
    elif type(value) is int:
        if value.bit_length() < 1000:
            yield from (str(value), f"{value:,}")
    elif value is not None and type(value) is not bool:
        yield str(value)
