"""A network's kernels are compiled once each, in several processes."""

import functools
import os
import sys

import numpy as np
import pytest

import depthwise as dw
from depthwise.engine import compile, workers
from depthwise.runtimes.cpu import threads
from depthwise.runtimes.native import jit

X = np.random.default_rng(0).standard_normal((1, 4, 4, 1), np.float32)


def _chain(layers=workers.JOBS_PER_WORKER + 2):
    """Pointwise layers that each need a kernel of their own, and the result for X."""
    graph, expected = dw.Graph(), X
    y = graph.input(X.shape, "float32")
    for channels in range(2, layers + 2):
        w = np.random.default_rng(channels).standard_normal((1, 1, channels - 1, channels))
        y, expected = graph.apply("conv2d", y, w), expected @ w[0, 0]
    graph.output(y)
    return graph, expected


@pytest.fixture
def compiled_here(own_cache, monkeypatch):
    """The kernels that this process compiles, as if it had two cores."""
    sources, object_code = [], jit.object_code

    def noting(source, *processor):
        sources.extend([source] if "define void @depthwise" in source else [])
        return object_code(source, *processor)

    monkeypatch.setattr(jit, "object_code", noting)
    monkeypatch.setattr(threads, "get_num_threads", lambda: 2)
    return sources


@pytest.fixture
def ready():
    """A worker that has started."""
    [worker] = workers.prepare(1)
    assert worker.greet()
    return worker


def _after_a_worker_has_begun(jobs, monkeypatch):
    """Yield the jobs, and wait until a worker has taken one."""
    began, run = workers.SimpleQueue(), workers.Worker.run
    monkeypatch.setattr(workers.Worker, "run", lambda *arguments: began.put(1) or run(*arguments))
    yield from jobs
    began.get(timeout=60)


@pytest.mark.parametrize("megabytes", ["512", "0"])
def test_workers_compile_some_kernels_and_none_is_compiled_twice(compiled_here, ready, monkeypatch, megabytes):
    monkeypatch.setenv("DEPTHWISE_CACHE_MB", megabytes)
    share, (graph, expected) = workers.share, _chain()
    with monkeypatch.context() as patch:
        patch.setattr(workers, "share", lambda jobs, most: share(_after_a_worker_has_begun(jobs, patch), most))
        np.testing.assert_allclose(dw.Model(graph)(X)[0], expected, rtol=1e-3, atol=1e-3)
    assert len(set(compiled_here)) == len(compiled_here) < len(graph.nodes)
    compiled_here.clear()
    monkeypatch.setattr(workers, "claim", None)
    if megabytes != "0":
        compile.program.cache_clear()
    dw.Model(graph)
    assert not compiled_here


def test_an_application_that_embeds_python_is_not_started_again(compiled_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/application")
    monkeypatch.setattr(workers, "Worker", None)
    graph, expected = _chain()
    np.testing.assert_allclose(dw.Model(graph)(X)[0], expected, rtol=1e-3, atol=1e-3)
    assert len(compiled_here) == len(graph.nodes)


def test_a_worker_that_crashes_loses_only_its_job(ready, monkeypatch):
    jobs = [(0, functools.partial(os._exit, 1)), *((key, functools.partial(abs, -key)) for key in range(1, 9))]
    results = workers.share(_after_a_worker_has_begun(jobs, monkeypatch), 8)
    assert results == {0: None} | {key: key for key in range(1, 9)}
    assert ready.process.wait(60) == 1


def test_layers_that_differ_only_in_their_comments_share_a_binary(compiled_here):
    for zero_point in (3, 4):
        graph = dw.Graph()
        x = graph.input((1, 4, 4, 8), "int8", quantization=dw.Quantization(0.5, zero_point))
        w = graph.constant(np.ones((1, 1, 8, 8), np.int8), quantization=dw.Quantization(0.25))
        graph.output(graph.apply("conv2d", x, w, quantization=dw.Quantization(1.0, 0)))
        [y] = dw.Model(graph)(np.full((1, 4, 4, 8), 10, np.int8))
        assert (y == 10 - zero_point).all()
    assert len(compiled_here) == 1
