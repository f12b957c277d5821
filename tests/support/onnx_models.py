"""Builds small ONNX models, and runs them with ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

_MICROSOFT = "com.microsoft"


class Net:
    """Tensors are their names. Any other input of a node becomes an initializer, and None an absent input."""

    def __init__(self, opset=13):
        self.opset, self.nodes, self.inputs, self.initializers, self.outputs = opset, [], [], [], []

    def input(self, shape, dtype="float32"):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, data):
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(data)
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name))
        return name

    def add(self, kind, *inputs, count=1, **attributes):
        """A node, whose outputs are the model's until another is added."""
        names = [each if isinstance(each, str) else "" if each is None else self.constant(each) for each in inputs]
        self.outputs = [f"y{len(self.nodes)}_{place}" for place in range(count)]
        domain, _, kind = kind.rpartition(".")
        self.nodes.append(helper.make_node(kind, names, self.outputs, domain=domain, **attributes))
        return self.outputs[0] if count == 1 else self.outputs

    def model(self):
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def content(self):
        return self.model().SerializeToString()

    def save(self, folder):
        (folder / "net.onnx").write_bytes(self.content())
        return folder / "net.onnx"

    def reference(self, inputs):
        return run(self.content(), inputs)


def run(content, inputs):
    """The file as it is written, but for the rewriting that keeps sums of uint8 × int8 products from saturating."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    has_sums = any(kind in content for kind in (b"QLinearConv", b"QLinearMatMul", b"QGemm"))
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if has_sums else levels.ORT_DISABLE_ALL
    if not any(x.dtype == np.int8 for x in inputs):  # it would pair int8 data with uint8 weights, which no kernel takes
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(content, options)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
