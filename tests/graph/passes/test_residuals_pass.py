from pass_tools import after, assert_same_unfused, begin, finish, layer, operators

from depthwise.graph.passes.residuals import fold_residuals


def test_skip_connection_that_is_made_later_joins_the_layer():
    graph, x = begin()
    y = layer(graph, x)
    finish(graph, graph.apply("add", y, graph.apply("exp", x), activation="relu"))
    assert operators(after(graph, fold_residuals)) == ["exp", "conv2d"]
    assert_same_unfused(graph)


def test_skip_connection_with_padded_channels_joins_it_too():
    graph, x = begin()
    finish(graph, graph.apply("add", graph.apply("pad", x, pads=(0, 7), axes=3), layer(graph, x, 11)))
    assert operators(after(graph, fold_residuals)) == ["conv2d"]
    assert_same_unfused(graph)


def test_sum_stays_after_an_activation_or_with_broadcasting():
    graph, x = begin()
    mean = graph.apply("mean", x, axes=1, keepdims=True)
    finish(graph, graph.apply("add", layer(graph, x, activation="relu"), x), graph.apply("add", layer(graph, x), mean))
    assert operators(after(graph, fold_residuals)).count("add") == 2
