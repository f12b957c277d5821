import pytest
from pass_tools import after, assert_same_unfused, begin, finish, layer, operators

from depthwise.graph.passes.planar_input import read_planes


@pytest.mark.parametrize(
    ("channels", "taken", "nodes"), [(3, 3, 1), (3, 1, 2), (8, 8, 2)], ids=["few", "depthwise", "many"]
)
def test_first_layer_reads_few_planes_where_they_lie(channels, taken, nodes):
    graph, x = begin((2, channels, 9, 10))
    finish(graph, layer(graph, graph.apply("transpose", x, axes=(0, 2, 3, 1)), 6, 3, taken, stride=2, padding=1))
    assert len(operators(after(graph, read_planes))) == nodes
    assert_same_unfused(graph)
