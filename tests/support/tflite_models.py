"""Builds small TFLite models, and runs them with LiteRT's reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_FIRST_VERSIONS = {"BROADCAST_TO": 2}


class Net:
    """Tensors are their indices. `stored_as` is (scales, zero point), perhaps with the scales' axis."""

    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []

    def tensor(self, shape, dtype, stored_as=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", [size or 1 for size in shape]
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if None in shape:
            tensor.shapeSignature = [size or -1 for size in shape]
        if stored_as:
            scales, zero_point, axis = (*stored_as, 0)[:3]
            parameters = tensor.quantization = schema.QuantizationParametersT()
            parameters.scale, parameters.quantizedDimension = np.ravel(scales).tolist(), axis
            parameters.zeroPoint = [int(zero_point)] * np.size(scales)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype="float32", stored_as=None):
        self.graph.inputs.append(self.tensor(shape, dtype, stored_as))
        return self.graph.inputs[-1]

    def constant(self, data, stored_as=None):
        """Lists and Python's integers become int32."""
        data = data if isinstance(data, np.ndarray | np.generic) else np.array(data, np.int32)
        index, buffer = self.tensor(data.shape, data.dtype, stored_as), schema.BufferT()
        buffer.data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def operator(self, name, inputs, outputs, kind=None, **fields):
        """`kind` names the table of options. A name that is no builtin one makes a custom operator."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = _FIRST_VERSIONS.get(name, 1)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.model.operatorCodes), inputs, outputs
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(schema, f"{kind}OptionsT")()
            assert fields.keys() <= vars(operator.builtinOptions).keys()
            vars(operator.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = list(outputs)

    def add(self, name, inputs, kind=None, *, dtype="float32", stored_as=None, shape=(), **fields):
        """An operator with one output, which is the model's until another is added."""
        output = self.tensor(shape, dtype, stored_as)
        self.operator(name, inputs, [output], kind, **fields)
        return output

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        (folder / "net.tflite").write_bytes(self.content())
        return folder / "net.tflite"

    def reference(self, inputs):
        interpreter = Interpreter(
            model_content=self.content(), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
        )
        for index, x in zip(self.graph.inputs, inputs, strict=True):
            interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        for index, x in zip(self.graph.inputs, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self.graph.outputs]
