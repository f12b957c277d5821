import pytest
from pass_tools import SHAPE, after, begin, finish, layer, operators

import depthwise as dw
from depthwise.graph import pairing, timing
from depthwise.graph.passes.pairs import fuse_pairs


def _fused(graph, verdict=True):
    return operators(after(graph, lambda each: fuse_pairs(each, lambda *_: verdict)))


def _block(taps=1, shape=SHAPE):
    graph, x = begin(shape)
    between = layer(graph, x, taps=3, channels=1)
    return finish(graph, layer(graph, between, taps=taps)), between


def test_pair_is_fused_only_if_that_is_faster():
    assert (_fused(_block()[0]), _fused(_block()[0], False)) == (["pair"], ["conv2d"] * 2)


def test_no_pair_with_a_larger_filter_or_another_reader():
    assert _fused(_block(3)[0]) == _fused(finish(*_block())) == ["conv2d"] * 2


@pytest.mark.parametrize(("seconds", "pairs"), [([1, 2], 1), ([2, 1], 0)])
def test_measurement_decides_and_is_remembered(seconds, pairs, own_cache, monkeypatch):
    graph, verdicts = _block(shape=(1, 130, 130, 4))[0], [seconds]
    monkeypatch.setattr(timing, "seconds", lambda *_: verdicts.pop())
    assert pairing._SMALLEST_BETWEEN <= 128 * 128 * 16
    for _ in range(2):
        assert f"; {pairs} depthwise + pointwise pairs" in dw.Model(graph).summary()
