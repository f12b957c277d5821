"""Small model files to export, and ways to run their bundles."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_models
import tflite_models
from ai_edge_litert import schema_py_generated as schema

# Where Debian's cross compiler keeps Arm's C library.
ARM_ROOT = "/usr/aarch64-linux-gnu"


def float_net(shape=(1, 8, 48, 48)):
    """It is large enough for two threads, and has two inputs, an integer output and a constant one."""
    random, net = np.random.default_rng(0), onnx_models.Net()
    x, gain = net.input(shape), net.input((1, 8, 1, 1))
    y = net.add("Conv", x, random.normal(size=(8, 1, 3, 3)), random.normal(size=8), group=8, pads=[1] * 4)
    y = net.add("Mul", net.add("Sigmoid", net.add("Conv", y, random.normal(size=(8, 8, 1, 1)))), gain)
    net.outputs = [y, net.add("ArgMax", y, axis=1), net.add("Shape", y)]
    return net


def quantized_net():
    random, net = np.random.default_rng(0), tflite_models.Net()
    y = net.input((1, 32, 32, 16), "int8", (0.05, 3))
    for name, kind, shape, extra in (
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 3, 16), {"depthMultiplier": 1}),
        ("CONV_2D", "Conv2D", (24, 1, 1, 16), {}),
    ):
        w = net.constant(random.integers(-127, 128, shape, np.int8), (0.004, 0))
        bias = net.constant(random.integers(-999, 999, max(shape[0], shape[3]), np.int32), (0.05 * 0.004, 0))
        y = net.add(name, [y, w, bias], kind, dtype="int8", stored_as=(0.05, 3), strideH=1, strideW=1, **extra)
    return net


def streaming_net():
    """It gives a running total, which starts at 5."""
    net = tflite_models.Net()

    def handle():
        index = net.add("VAR_HANDLE", [], "VarHandle", container="", sharedName="total")
        net.graph.tensors[index].type = schema.TensorType.RESOURCE
        return index

    main, net.graph = net.graph, schema.SubGraphT([], [], [], [])
    net.operator("ASSIGN_VARIABLE", [handle(), net.constant(np.full((1, 4), 5, np.float32))], [])
    net.model.subgraphs.append(net.graph)
    net.graph = main
    net.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    total = net.add("ADD", [net.add("READ_VARIABLE", [handle()], shape=(1, 4)), net.input((1, 4))], "Add", shape=(1, 4))
    net.operator("ASSIGN_VARIABLE", [handle(), total], [])
    net.graph.outputs = [total]
    return net


def inputs_for(ports, seed=0):
    random = np.random.default_rng(seed)
    return [
        (random.normal(size=each.shape) if each.dtype.kind == "f" else random.integers(0, 256, each.shape)).astype(
            each.dtype
        )
        for each in ports
    ]


def imported(folder):
    """A bundle's loader, which stays out of `sys.modules` since many bundles share a name."""
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    module, earlier = importlib.util.module_from_spec(spec), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        spec.loader.exec_module(module)
    finally:
        sys.dont_write_bytecode = earlier
    return module


def build_program(compiler, bundle, *flags):
    """Compile bundle_program.c beside a bundle named `net`."""
    program, source = bundle.with_name("program"), Path(__file__).with_name("bundle_program.c")
    linking = [f"-L{bundle}", "-lnet", f"-Wl,-rpath,{bundle}"]
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([compiler, *strict, f"-I{bundle}", *flags, source, *linking, "-o", program], check=True)
    return program


def run_program(command, bundle, calls):
    """The finished process, and the bytes of the outputs of all the calls."""
    given, results = bundle.with_name("given"), bundle.with_name("results")
    given.write_bytes(joined(calls))
    results.write_bytes(b"")
    done = subprocess.run([*command, bundle, given, results], capture_output=True, text=True, timeout=300)
    return done, results.read_bytes()


def joined(calls):
    return b"".join(array.tobytes() for arrays in calls for array in arrays)
