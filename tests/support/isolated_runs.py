"""Runs a graph with each tensor and constant in memory of its own, where an overrun cannot hide in a neighbour."""

from dataclasses import replace
from unittest import mock

import numpy as np
from guarded import guarded
from simulator import SimulatedRuntime

from depthwise import arrays, runtimes
from depthwise.arrays.device import tensor_in
from depthwise.executable import Buffer, Ref
from depthwise.graph import compiled, linking
from depthwise.graph.compiled import Compiled, Options
from depthwise.graph.passes.in_place import is_view
from depthwise.graph.passes.memory import MemoryPlan

# Tensors are first laid out this far apart, so that an offset shows which one it is in.
_APART = 1 << 40


def kernels_of(graph, shapes, target):
    """Those that a GPU would be given to compile."""
    return [spec.kernel for spec in Compiled(graph, shapes, SimulatedRuntime(target), Options()).executable.programs]


def _far_apart(graph):
    offsets = {value: index * _APART for index, value in enumerate(graph.inputs, 1)}
    for node in graph.nodes:
        shared = node.inputs[0] if is_view(node) else node.in_place
        offsets[node.output] = offsets[shared] if shared else (len(offsets) + 1) * _APART
    return MemoryPlan(offsets, 0, 0)


def run_isolated(graph, inputs, device, end="back"):
    """On the CPU that memory is flush against a guard page. A simulated device checks bounds by itself."""
    runtime = runtimes.get(device)

    def placed(values):
        if isinstance(runtime, runtimes.DeviceRuntime):
            return tensor_in(runtime.upload_shared(values), runtime, values.shape, "uint8", None)
        return arrays.inspect(guarded(values, end), "a tensor")

    with mock.patch.multiple(compiled, plan_memory=_far_apart, Workspace=lambda _: None):
        model = Compiled(graph, [each.shape for each in inputs], runtime, Options())
    graph, offsets, whole = model.graph, model.memory.offsets, model.executable
    contents = {offsets[value]: x for value, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        contents.setdefault(offsets[node.output], np.full(node.output.nbytes, 255, np.uint8).view(node.output.dtype))
    indices = {offset: index for index, offset in enumerate(contents, len(whole.buffers))}
    buffers = (
        *whole.buffers,
        *(Buffer("tensor", "constant", 0, 0, linking.padded(each)) for each in contents.values()),
    )

    def moved(ref):
        return Ref(indices[ref.offset - ref.offset % _APART], ref.offset % _APART) if ref.offset >= _APART else ref

    launches = tuple(each._replace(arrays=tuple(map(moved, each.arrays))) for each in whole.launches)
    memory = [placed(np.zeros(each.nbytes, np.uint8) if each.data is None else each.data) for each in buffers]
    fixed = {index: each.address for index, each in enumerate(memory)}
    runtime.prepare(replace(whole, buffers=buffers, launches=launches), fixed).run(runtime.default_stream)
    results = [np.empty(value.shape, value.dtype) for value in graph.outputs]
    for value, result in zip(graph.outputs, results, strict=True):
        held = memory[indices[offsets[value]]]
        if isinstance(runtime, runtimes.DeviceRuntime):
            runtime.download(held.address, result, runtime.default_stream)
        else:
            result.reshape(-1).view(np.uint8)[:] = held.host[: value.nbytes]
    return results
