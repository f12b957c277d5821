"""Runs a graph with each tensor and constant in memory of its own, where an overrun cannot hide in a neighbour."""

from unittest import mock

import numpy as np
from guarded import guarded
from simulator import SimulatedRuntime

from depthwise import arrays, runtimes
from depthwise.arrays.device import tensor_in
from depthwise.engine import prepared
from depthwise.graph import linking
from depthwise.graph.compiled import Compiled, Options
from depthwise.graph.passes.in_place import is_view


def kernels_of(graph, shapes, target):
    """Those that a GPU would be given to compile."""
    compiled = Compiled(graph, shapes, SimulatedRuntime(target), Options())
    return list(dict.fromkeys(step.kernel.program.kernel for steps in compiled.steps.values() for step in steps))


def run_isolated(graph, inputs, device, end="back"):
    """On the CPU that memory is flush against a guard page. A simulated device checks bounds by itself."""
    runtime = runtimes.get(device)

    def placed(values, _):
        values = np.ascontiguousarray(values)
        if isinstance(runtime, runtimes.DeviceRuntime):
            return tensor_in(runtime.upload_shared(values), runtime, values.shape, "uint8", None)
        return arrays.inspect(guarded(values, end), "a tensor")

    with mock.patch.object(prepared, "placed", placed):
        compiled = Compiled(graph, [each.shape for each in inputs], runtime, Options())
        graph = compiled.graph
        memory = {value: linking.place_constant(x, runtime) for value, x in zip(graph.inputs, inputs, strict=True)}
        for node in graph.nodes:
            shared = node.inputs[0] if is_view(node) else node.in_place
            junk = np.full(node.output.nbytes, 255, np.uint8).view(node.output.dtype)
            memory[node.output] = memory[shared] if shared else linking.place_constant(junk, runtime)
    steps = [step for steps in compiled.steps.values() for step in steps]
    linking.sequence(steps, runtime, lambda value: memory[value].address)(runtime.default_stream)
    results = [np.empty(value.shape, value.dtype) for value in graph.outputs]
    for value, result in zip(graph.outputs, results, strict=True):
        if isinstance(runtime, runtimes.DeviceRuntime):
            runtime.download(memory[value].address, result, runtime.default_stream)
        else:
            result.reshape(-1).view(np.uint8)[:] = memory[value].host[: value.nbytes]
    return results
