"""`StageGraph`: the order of a pipeline's stages, checked before any has run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import networkx

from townsim.agents.agent import Agent
from townsim.errors import UsageError, WrongType
from townsim.orchestrator.pipelines.stage import Stage, name_of
from townsim.state.arguments import type_text
from townsim.state.contracts import conforming
from townsim.util import did_you_mean


def could_fit(made: Any, wanted: Any) -> bool:
    """False only if no value of the one type is of the other."""
    for one, other in ((made, wanted), (wanted, made)):
        if get_origin(one) is Annotated or get_origin(one) in (Union, UnionType):
            choices = get_args(one)[:1] if get_origin(one) is Annotated else get_args(one)
            return any(could_fit(choice, other) for choice in choices)
    classes = [get_origin(hint) or hint for hint in (made, wanted)]
    if Any in classes or not all(isinstance(cls, type) for cls in classes):
        return True
    try:
        related = issubclass(classes[0], classes[1]) or issubclass(classes[1], classes[0])
    except TypeError:  # a protocol or a TypedDict
        return True
    parts = get_args(made), get_args(wanted)
    if related and classes[0] is classes[1] and len(parts[0]) == len(parts[1]):
        return all(map(could_fit, *parts))
    # A mixin, such as scikit-learn's ClassifierMixin, is related to nothing by itself.
    mixes = not any(cls.__module__ in ("builtins", "pandas", "numpy") for cls in classes)
    return related or mixes or set(classes) == {int, float}


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _choices(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [each for choice in get_args(kind) for each in _choices(choice)]
    return [kind]


def names_none(kind: Any) -> bool:
    """Whether a type says that None will do. `Any` does not say so."""
    return NoneType in _choices(kind)


def _is_optional(kind: Any, of: Any) -> bool:
    return get_origin(kind) in (Union, UnionType) and get_args(kind) == (of, NoneType)


def misfit(kind: Any, value: Any) -> str:
    """Why a value is not of a type. Empty if it is."""
    try:
        conforming(kind, value)
    except TypeError as error:
        return str(error)
    return ""


def _list_of(kind: Any) -> Any:
    return list if kind is Any else GenericAlias(list, kind)


def _item_of(kind: Any) -> Any:
    """The type of a list's items, as far as the list's type states it."""
    choices = [choice for choice in _choices(kind) if choice is not NoneType]
    parts = get_args(choices[0]) if len(choices) == 1 else ()
    return parts[0] if len(parts) == 1 else Any


def needs_of(stage: Stage) -> list[str]:
    """The names of the pipeline's values that a stage waits for."""
    return list(dict.fromkeys(stage.each.get(x, x) for x in (*stage.inputs, *stage._deciders)))


def decides_by_item(stage: Stage) -> bool:
    return not stage.each.keys().isdisjoint(stage._deciders)


def _made(stage: Stage, name: str) -> Any:
    return _list_of(stage.outputs[name]) if stage.each else stage.outputs[name]


def _asked(stage: Stage, name: str) -> Iterator[Any]:
    """The types that a stage needs one of the pipeline's values to have."""
    for own, kind in stage.inputs.items():
        if stage.each.get(own, own) == name:
            yield _list_of(kind) if own in stage.each else kind


class StageGraph:
    """The stages of a pipeline, with an edge from each output's producers to its consumers."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        if not isinstance(stages, Sequence) or not stages:
            raise UsageError("a pipeline is a list of one or more stages.")
        for stage in stages:
            if not isinstance(stage, Stage):
                raise UsageError(f"a pipeline holds Stage objects, not {stage!r:.60}.")
        self.stages = _by_name(stages)
        self.producers: dict[str, list[str]] = {}
        """The stages that make each output. If there are several, `when` chooses one of them."""
        for name, stage in self.stages.items():
            for output in stage.outputs:
                self.producers.setdefault(output, []).append(name)
        for output, names in self.producers.items():
            makers = [self.stages[name] for name in names]
            if len(names) > 1 and any(x.when is None or decides_by_item(x) for x in makers):
                raise UsageError(
                    f"{output} is an output of {' and '.join(names)}. Stages can share an output "
                    "only if each has a `when` that chooses the whole stage."
                )
        self.graph: networkx.DiGraph[str] = networkx.DiGraph()
        self.graph.add_nodes_from((name, {"stage": stage}) for name, stage in self.stages.items())
        for name, stage in self.stages.items():
            for needed in needs_of(stage):
                for producer in self.producers.get(needed, ()):
                    self._join(producer, name, needed)
        if circle := _circle(self._waits()):
            raise UsageError(
                f"the stages wait for each other: {' → '.join(circle)}. Give each output a new "
                "name; to loop, give a stage a check or a reviewer, and attempts."
            )
        self._check_gaps()
        self._check_reviewers()

    def _join(self, producer: str, consumer: str, name: str) -> None:
        made, stage = _made(self.stages[producer], name), self.stages[consumer]
        for wanted in _asked(stage, name):
            if not could_fit(made, wanted):
                raise UsageError(
                    f"{producer} makes {name} as {type_text(made)}, "
                    f"and {consumer} needs {type_text(wanted)}."
                )
        for own, value in stage.when.items() if isinstance(stage.when, Mapping) else ():
            kind = _item_of(made) if own in stage.each else made
            if stage.each.get(own, own) == name and (why := misfit(kind, value)):
                raise UsageError(f"{consumer} waits for {own} to be {value!r:.60}, but it {why}.")
        self.graph.add_edge(producer, consumer)
        self.graph.edges[producer, consumer].setdefault("names", []).append(name)

    def _waits(self) -> "networkx.DiGraph[str]":
        """The graph, in which a branch also waits for what chooses the others of its output."""
        waits = self.graph.copy()
        for names in self.producers.values():
            deciders = (x for name in names for x in self.stages[name]._deciders)
            makers = [maker for x in deciders for maker in self.producers.get(x, ())]
            waits.add_edges_from(product(makers, names) if len(names) > 1 else ())
        return waits

    def _check_gaps(self) -> None:
        """Refuse a stage that takes a whole list, unless it is ready for the list's gaps."""
        gapped: set[str] = set()
        for name in networkx.topological_sort(self.graph):
            stage = self.stages[name]
            for own, kind in stage.inputs.items():
                if own in gapped and own not in stage.each and misfit(kind, [None]):
                    raise UsageError(
                        f"{own} has None in the place of an item that failed or was skipped, and "
                        f"{name} needs {type_text(kind)}. Ask for "
                        f"list[{type_text(_item_of(kind))} | None]."
                    )
            inherits = any(
                source in gapped and not names_none(stage.inputs[item])
                for item, source in stage.each.items()
            )
            if stage.each and (inherits or not stage.required or decides_by_item(stage)):
                gapped.update(stage.outputs)

    def _check_reviewers(self) -> None:
        """An agent waits for its reviewer, so a circle of them would wait for ever."""
        waits: networkx.DiGraph[Agent] = networkx.DiGraph()
        for stage in self.stages.values():
            if isinstance(stage.worker, Agent) and stage.reviewer is not None:
                waits.add_edge(stage.worker, stage.reviewer)
        if circle := _circle(waits):
            raise UsageError(
                "an agent cannot review itself, or one that reviews it: "
                f"{' → '.join(agent.name for agent in circle)}. Make another agent the reviewer."
            )

    def _wanted(self, name: str) -> list[Any]:
        kinds = (kind for stage in self.stages.values() for kind in _asked(stage, name))
        return [kind for kind in kinds if kind is not Any]

    def wanted(self, stage: Stage) -> dict[str, list[Any]]:
        """The types that later stages need of each output. In a fan-out, they are one item's."""
        found = {}
        for name, own in stage.outputs.items():
            kinds = map(_item_of, self._wanted(name)) if stage.each else self._wanted(name)
            found[name] = [x for x in kinds if x is not Any and not _is_optional(x, own)]
        return found

    def check_inputs(self, given: Mapping[str, Any]) -> None:
        needed = {x: name for name, stage in self.stages.items() for x in needs_of(stage)}
        needed = {x: name for x, name in needed.items() if x not in self.producers}
        for name in given.keys() - needed.keys():
            if name in self.producers:
                makers = " and ".join(self.producers[name])
                raise UsageError(f"{name} is an output of {makers}, not an input.")
            raise UsageError(f"no stage has the input {name}.{did_you_mean(name, needed)}")
        for name in needed.keys() - given.keys():
            advice = did_you_mean(name, self.producers) or f" Give it to run({name}=...)."
            raise UsageError(f"{needed[name]} needs {name}, which no stage makes.{advice}")
        for name, value in given.items():
            for kind in self._wanted(name):
                if why := misfit(kind, value):
                    raise WrongType(f"the input {name} {why}.")


def _circle(graph: "networkx.DiGraph[Any]") -> list[Any]:
    """The nodes of a cycle, with the first again at the end. Empty if there is none."""
    if networkx.is_directed_acyclic_graph(graph):
        return []
    nodes = [edge[0] for edge in networkx.find_cycle(graph)]
    return [*nodes, nodes[0]]


def _by_name(stages: Sequence[Stage]) -> dict[str, Stage]:
    counts = Counter(stage.name or name_of(stage.worker) for stage in stages)
    named: dict[str, Stage] = {}
    for stage in stages:
        name, output = stage.name or name_of(stage.worker), next(iter(stage.outputs))
        if stage.name is None and (counts[name] > 1 or name == "<lambda>"):
            name = output if name == "<lambda>" else f"{name}:{output}"
        if name in named:
            raise UsageError(f"two stages are named {name!r}. Give each its own name and outputs.")
        named[name] = stage
    return named
