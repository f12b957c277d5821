import pytest
from pass_tools import SHAPE, after, begin, finish, layer, operators

import depthwise as dw
from depthwise.graph.passes.pairs import fuse_pairs
from depthwise.runtimes.cpu.runtime import CpuRuntime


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


@pytest.mark.parametrize(("size", "threads", "pairs"), [(128, 1, 1), (512, 2, 1), (128, 256, 0), (64, 1, 0)])
def test_a_pair_needs_a_large_tensor_between_and_work_for_every_thread(size, threads, pairs, monkeypatch):
    monkeypatch.setattr(CpuRuntime, "expected_threads", threads)
    assert f"; {pairs} depthwise + pointwise pairs" in dw.Model(_block(shape=(1, size, size, 4))[0]).summary()
