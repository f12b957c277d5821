"""Whole networks on PyTorch's tensors, on side streams and in CUDA graphs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_graph import _check, _graph, _image

import depthwise as dw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("cuda")


def _on_host(results):
    assert all(each.is_cuda for each in results)
    return [each.cpu().numpy() for each in results]


def test_tensors_on_one_stream_after_another():
    model = dw.Model(_graph())
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = _image(3, 12, 12, 8)
            _check(_on_host(model(torch.from_numpy(x).cuda())), x)


def test_a_captured_call_reads_new_inputs():
    model, given, graph = dw.Model(_graph()), torch.zeros(2, 12, 12, 8, device="cuda"), torch.cuda.CUDAGraph()
    model(given)
    with torch.cuda.graph(graph):
        results = model(given)
    given.copy_(torch.from_numpy(x := _image(2, 12, 12, 8)))
    graph.replay()
    _check(_on_host(results), x)


def test_a_model_that_is_dropped_during_a_capture_does_not_spoil_it():
    model, x, graph = dw.Model(_graph()), torch.ones(2, 12, 12, 8, device="cuda"), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = x + 1
        del model
        gc.collect()
    graph.replay()
    assert (y == 2).all()


def test_new_shapes_while_another_thread_waits_for_the_device():
    model, done = dw.Model(_graph(), "cuda"), threading.Event()

    def wait():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait)
        try:
            for batch in range(1, 20):
                _check(model(x := _image(batch, 12, 12, 8)), x)
        finally:
            done.set()
        waiting.result()
