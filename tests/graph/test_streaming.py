"""TFLite's variables, which a model keeps from one call to the next."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from model_checks import assert_agree
from sampling import on_devices
from tflite_models import Net

import depthwise as dw

SHAPE = (1, 3, 1, 4)
_RANDOM = np.random.default_rng(0)


class Streaming(Net):
    def __init__(self, **initial):
        super().__init__()
        main = self.graph
        self.graph = schema.SubGraphT([], [], [], [])
        for name, value in initial.items():
            self.assign(name, self.constant(np.full(SHAPE, value, np.float32)))
        self.model.subgraphs.append(self.graph)
        self.graph = main
        self.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)

    def handle(self, name):
        index = self.add("VAR_HANDLE", [], "VarHandle", container="", sharedName=name)
        self.graph.tensors[index].type = schema.TensorType.RESOURCE
        return index

    def read(self, name):
        return self.add("READ_VARIABLE", [self.handle(name)], shape=SHAPE)

    def assign(self, name, value):
        self.operator("ASSIGN_VARIABLE", [self.handle(name), value], [])


def _window(net, x, between=None):
    """The usual layer: new frames join the old ones, of which the latest are kept."""
    joined = net.add("CONCATENATION", [net.read("a"), x], "Concatenation", shape=(1, 6, 1, 4), axis=1)
    w, bias = (net.constant(_RANDOM.standard_normal(shape, np.float32)) for shape in ((1, 4, 1, 4), 4))
    fields = {"shape": SHAPE, "padding": 1, "strideH": 1, "strideW": 1}
    y = net.add("DEPTHWISE_CONV_2D", [joined, w, bias], "DepthwiseConv2D", **fields)
    net.assign("a", net.add(between, [y], shape=SHAPE) if between else x)
    return [y]


def _swapped(net, x):
    """Each state takes the other's old value, and an old value is an output."""
    a, b = net.read("a"), net.read("b")
    net.assign("a", b)
    net.assign("b", net.add("ADD", [a, x], "Add", shape=SHAPE))
    return [a, net.add("MUL", [b, x], "Mul")]


def _read_after_writing(net, x):
    net.assign("a", net.add("ADD", [net.read("a"), x], "Add", shape=SHAPE))
    return [net.add("SUB", [net.read("a"), net.read("b")], "Sub"), net.read("a")]


def _growing(net, x):
    """The variable changes its shape, so LiteRT keeps it."""
    joined = net.add("CONCATENATION", [net.read("a"), x], "Concatenation", shape=(1, 6, 1, 4), axis=1)
    net.assign("a", joined)
    return [joined]


_BODIES = {
    "window": _window,
    "recurrence": lambda net, x: _window(net, x, "TANH"),
    "swapped": _swapped,
    "read-after-writing": _read_after_writing,
    "through-a-handed-over-part": lambda net, x: _window(net, x, "SIN"),
    "growing": _growing,
}


def _content(body, shape=SHAPE):
    net = Streaming(a=0.5, b=-2)
    net.graph.outputs = body(net, net.input(shape))
    return net.content()


@on_devices("name", {name: name for name in _BODIES}, cpu=6, opencl=1, gles=1, cuda=6)
def test_sequence_of_calls(device, name):
    content, frames = _content(_BODIES[name]), _RANDOM.standard_normal((4, *SHAPE), np.float32)
    interpreter, expected = (
        Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF),
        [],
    )
    interpreter.allocate_tensors()
    for x in frames:
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        expected.append([interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()])
    model = dw.load(content, device)
    assert bool(model.handed_over) == (name in ("through-a-handed-over-part", "growing"))
    assert len(model.inputs) == 1 and len(model.outputs) == len(expected[0])
    for _ in range(2):
        for x, wanted in zip(frames, expected, strict=True):
            assert_agree(model(x), wanted)
            model.summary(times=True)
        assert_agree(pickle.loads(pickle.dumps(model))(frames[0]), expected[0])
        model.reset()


def _counter(net, x):
    total = net.add("SUM", [x, net.constant([0])], "Reducer", shape=SHAPE, keepDims=True)
    net.assign("a", y := net.add("ADD", [net.read("a"), total], "Add", shape=SHAPE))
    return [y]


def test_threads_and_shapes_share_one_state():
    model = dw.load(_content(_counter, (None, *SHAPE[1:])))
    with ThreadPoolExecutor(3) as pool:
        totals = list(pool.map(lambda turn: model(np.ones((1 + turn % 2, *SHAPE[1:]), "f4"))[0].max(), range(60)))
    assert len(set(totals)) == 60 and max(totals) == pytest.approx(90.5)
