"""Builds the suite: draws each family at each size, and makes it a `Task` with checks."""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any, Literal

from townsim import Limits, Runtime, Task, UsageError, UserTurn
from townsim.worlds.suite import calendar, market, shop, solvers
from townsim.worlds.suite.api import Api, Record, Service
from townsim.worlds.suite.turn_spec import AmbiguousDraw, Family, Job, TurnSpec

SIZES = {"tiny": 5, "small": 15, "medium": 50, "large": 150}
"""How many records a task has to look at, among the hundreds in its world."""
_FAMILIES = {
    "shop": shop.FAMILIES,
    "calendar": calendar.FAMILIES,
    "market": market.FAMILIES,
}
_SOLUTIONS = {
    "reference": solvers.reference,
    "wrong": solvers.wrong,
    "nothing": solvers.nothing,
    "assigned": solvers.assigned,
}
# A tool's caller cannot slice a long result, so none may be cut short.
_LIMITS = Limits(output=100_000)
_BOOKKEEPING = ("previous_price",)

State = dict[tuple[str, str], Any]


def _fields(record: Record) -> dict[str, Any]:
    values = {field: getattr(record, field) for field in type(record).__annotations__}
    return {field: list(v) if isinstance(v, list) else v for field, v in values.items()}


def _state(world: Api) -> State:
    records = world.records.items()
    return {(name, field): v for name, r in records for field, v in _fields(r).items()}


def _copy(world: Api) -> Api:
    """An inline runtime takes the entities themselves, so each episode needs its own."""
    records = world.records.items()
    return type(world)(records={name: type(r)(name=name, **_fields(r)) for name, r in records})


def _share(right: Iterable[bool]) -> float:
    return fmean([*right] or [True])


def _holds(world: Api, wanted: State) -> float:
    return _share(getattr(world.records[name], field) == v for (name, field), v in wanted.items())


def _turn(spec: TurnSpec, first: Api, earlier: State) -> UserTurn:
    """`earlier` has the changes that the turns before asked for."""

    def changed(world: Api) -> float:
        # A product, or undoing a change that was never made would earn a reward.
        stays = {key: value for key, value in earlier.items() if key not in spec.changes}
        return _holds(world, spec.changes) * _holds(world, stays)

    def reported(world: Api, answer: object) -> float:
        # Or a guess, or a total of refunds that were never made, would earn half the reward.
        return changed(world) * (answer == spec.answer)

    def rest_untouched(world: Api) -> bool:
        now = _state(world)
        return all(
            now[key] in (value, earlier.get(key, value))
            for key, value in _state(first).items()
            if key not in spec.changes and key[1] not in _BOOKKEEPING
        )

    def jobs_done(service: Service) -> float:
        return _share(job in service.completed for job in spec.jobs)

    def none_repeated(service: Service) -> bool:
        done: Counter[Job] = Counter(service.completed)
        return all(done[job] <= 1 for job in spec.jobs)

    def none_extra(service: Service) -> bool:
        return all(job in spec.jobs for job in service.completed)

    checks: dict[str, Callable[..., object]] = {}
    constraints: dict[str, Callable[..., object]] = {"no other record changed": rest_untouched}
    if spec.changes:
        checks["the records are right"] = changed
    if spec.answer is not None:
        checks["the answer says what was done"] = reported
    if spec.service_spec:
        checks["each job was done"] = jobs_done
        constraints |= {"no job was repeated": none_repeated, "no other job was done": none_extra}
    returns = None if spec.answer is None else int
    return UserTurn(spec.text, returns=returns, checks=checks, constraints=constraints)


def _task(api: str, family: Family, size: str, seed: int, solutions: str) -> Task:
    name = f"{api}-{family.__name__.replace('_', '-')}-{size}"
    rng = random.Random(f"{seed} {name}")
    while True:
        try:
            world, specs = family(rng, SIZES[size])
            break
        except AmbiguousDraw:
            continue
    service_spec = specs[0].service_spec
    # Some jobs are done before the fault, and some are left after it.
    fault = rng.randint(2, len(specs[0].jobs) - 1) if service_spec else 0
    reply_lost = (_FAMILIES[api].index(family) + list(SIZES).index(size)) % 2 == 1

    def setup(runtime: Runtime) -> dict[str, Service]:
        runtime.inject(api, _copy(world))
        if service_spec is None:
            return {}
        service = service_spec.kind(fault, reply_lost)
        runtime.bridge(service_spec.name, service, threads=False)
        return {"service": service}

    turns, earlier = [], State()
    for spec in specs:
        turns.append(_turn(spec, world, earlier))
        earlier = earlier | spec.changes
    kind = "fault" if service_spec else "follow-up" if len(specs) > 1 else "single"
    return Task(
        name=name,
        setup=setup,
        turns=turns,
        solution=partial(_SOLUTIONS[solutions], specs),
        tags=(api, kind, size),
        max_steps=15 + 4 * SIZES[size],  # enough for a model that makes one call at a time
        limits=_LIMITS,
    )


def tasks(
    seed: int = 0, *, solutions: Literal["reference", "wrong", "nothing", "assigned"] = "reference"
) -> list[Task]:
    """The suite's 72 tasks, smallest first. Each seed gives other data and other right answers.

    `solutions` is what is played when there is no model. All but `reference` should fail.
    """
    if solutions not in _SOLUTIONS:
        raise UsageError(f"{solutions!r} is no solution. Choose from: {', '.join(_SOLUTIONS)}.")
    return [
        _task(api, family, size, seed, solutions)
        for size in SIZES
        for api, families in _FAMILIES.items()
        for family in families
    ]
