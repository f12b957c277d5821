import pytest
from pass_tools import after, assert_same_unfused, begin, finish, layer, operators, optimised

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


@pytest.mark.parametrize("taps", [1, 3])
def test_padding_of_a_planar_input_is_folded_too(taps):
    graph, x = begin((2, 3, 6, 7))
    y = graph.apply("transpose", graph.apply("pad", x, pads=((0, 1), (2, 1)), axes=(2, 3)), axes=(0, 2, 3, 1))
    finish(graph, layer(graph, y, taps=taps, channels=3, stride=2))
    assert operators(optimised(graph)) == ["conv2d"]
    assert_same_unfused(graph)
