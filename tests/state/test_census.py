"""What is kept up from changes equals what a walk over the whole world finds."""

import random

import pytest

from townsim import Entity, Runtime, private
from townsim.state.census import Census


class Knot(Entity):
    ties: list = []
    secret_ties: list = private(default=[])
    held: object = None


class Bag:
    def __init__(self):
        self.items = []


EDITS = [
    "a.ties.append(b)",
    "a.secret_ties.append(b)",
    "a.ties = a.ties[1:]",
    "a.ties = a.ties[1:]",
    "a.secret_ties = []",
    "a.ties, a.secret_ties = list(a.secret_ties), list(a.ties)",
    "a.held = Bag(); a.held.items.append(b)",
    "a.held and a.held.items.clear()",
    "knots.append(Knot(ties=[b])); a.ties.append(knots[-1])",
    "a.ties.append(b); 1 / 0",
]


@pytest.mark.parametrize("seed", range(4))
def test_a_census_follows_any_edits_to_links_cycles_and_roots(seed):
    rng, sizes = random.Random(seed), set()
    with Runtime("inline") as rt:
        rt.inject("Knot", Knot), rt.inject("Bag", Bag)
        assert rt.execute("knots = [Knot() for _ in range(12)]").ok
        store = rt._client.engine.backend._kernel.store
        roots, kept = [store.entity(1)], [Census(store), Census(store, public=True)]
        for step in range(150):
            for edit in rng.choices(EDITS, k=rng.randint(1, 4)):
                a, b = (f"knots[{rng.randrange(99)} % len(knots)]" for _ in "ab")
                assert rt.execute(f"a, b = {a}, {b}; {edit}").ok != edit.endswith("0")
            if step % 10 == 0:
                roots = [store.entity(rng.randint(1, 12)) for _ in range(2)]
            for census, public in zip(kept, (False, True), strict=True):
                fresh, before, told = (
                    Census(store, public=public),
                    {*census.members},
                    census.watch(),
                )
                told.clear()
                fresh.update(roots), census.update(roots), store.censuses.remove(fresh)
                assert (census.members, census.total) == (fresh.members, fresh.total)
                assert told >= before ^ census.members.keys()
            assert kept[0].records() == store.reachable(roots)
            sizes.add(len(kept[0].members))
    assert len(sizes) > 8
