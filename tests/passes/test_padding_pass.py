import pytest
from pass_tools import after, assert_same_unfused, begin, finish, layer, operators

from depthwise.graph.passes.padding import fold_padding

SPATIAL = (0, 0, 1, 2, 0, 1, 0, 0)


@pytest.mark.parametrize("channels", [1, 4], ids=["depthwise", "dense"])
def test_zero_padding_joins_the_layers_own(channels):
    graph, x = begin()
    finish(graph, layer(graph, graph.apply("pad", x, pads=SPATIAL), 4, 3, channels, stride=2, padding="same"))
    assert operators(after(graph, fold_padding)) == ["conv2d"]
    assert_same_unfused(graph)


@pytest.mark.parametrize(
    "options",
    [{"value": 1.0}, {"mode": "reflect"}, {"pads": (1, *SPATIAL[1:])}, {"pads": (0, 0, -1, *SPATIAL[3:])}],
    ids=["value", "mode", "batch", "crop"],
)
def test_other_padding_stays(options):
    graph, x = begin()
    finish(graph, layer(graph, graph.apply("pad", x, **{"pads": SPATIAL, **options})))
    assert operators(after(graph, fold_padding)) == ["pad", "conv2d"]


def test_padding_with_another_reader_stays():
    graph, x = begin()
    padded = graph.apply("pad", x, pads=SPATIAL)
    assert operators(after(finish(graph, layer(graph, padded), padded), fold_padding)) == ["pad", "conv2d"]
