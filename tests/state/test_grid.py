from itertools import product
from types import SimpleNamespace

import networkx as nx
import pytest

from townsim import Grid


@pytest.mark.parametrize(("wrap", "diagonal"), list(product([False, True], repeat=2)))
@pytest.mark.parametrize("size", [(5, 4), (2, 1)])
def test_distances_are_those_of_the_shortest_paths(size, wrap, diagonal):
    grid = Grid(*size, wrap=wrap, diagonal=diagonal)
    sides = [(nx.cycle_graph if wrap else nx.path_graph)(side) for side in size]
    graph = (nx.strong_product if diagonal else nx.cartesian_product)(*sides)
    assert sorted(grid) == sorted(graph)
    for start, steps in nx.all_pairs_shortest_path_length(graph):
        assert {end: grid.distance(start, end) for end in grid} == steps
        for radius in 0, 1, 2, 10**9:
            within = [end for end, far in steps.items() if 0 < far <= radius]
            assert sorted(grid.neighbours(start, radius)) == sorted(within)
        for end, far in steps.items():
            step = grid.towards(start, end)
            assert (steps[step], grid.distance(step, end)) == (min(far, 1), max(far - 1, 0))


def test_things_stand_for_their_squares():
    me, far, beside, gone = (SimpleNamespace(pos=p) for p in [(0, 0), [2, 2], (0, 1), None])
    grid = Grid(4, 4)
    assert grid.near(me, [me, far, beside, gone], 2) == [beside, far]
    assert grid.near(me, [me, far, beside, gone]) == [beside]
    assert (me in grid, gone in grid, (4, 0) in grid) == (True, False, False)


def test_what_is_no_square_is_refused():
    with pytest.raises(ValueError, match=r"\(-1, 0\) is off the grid, where x is from 0 to 3"):
        Grid(4, 2).shift((0, 0), -1, 0)
    with pytest.raises(TypeError, match="not a square"):
        Grid(4, 2).distance((0, 0), (0.5, 1))
    with pytest.raises(ValueError, match="whole numbers from 1"):
        Grid(0, 2)
