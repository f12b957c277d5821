"""Damages small models: their bytes at random, or their fields so that the file still parses."""

import math

import numpy as np
import onnx
import onnx_cases
import tflite_cases
from ai_edge_litert import schema_py_generated as schema

_INTEGERS = (0, 1, 2, 3, 4, 5, 7, 9, -1, -2, -5, 127, 255, 65536, 2**24, 2**31 - 1, -(2**31))
_LONG_INTEGERS = (*_INTEGERS, 2**40, 2**63 - 1, -(2**63))
_REALS = (0.0, -1.0, 0.5, 3.0, 1e-45, 1e-20, 1e20, 3e38, math.inf, -math.inf, math.nan)
_ONNX_KINDS = sorted({node.op_type for name in onnx_cases.NAMES for node in onnx_cases.build(name).nodes})


def damaged_bytes(random, content):
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        place, kind = random.randrange(len(content)), random.random()
        if kind < 0.4:
            content[place] ^= 1 << random.randrange(8)
        elif kind < 0.7:
            content[place] = random.choice(_INTEGERS) % 256
        elif kind < 0.95:
            content[place & ~3 : (place & ~3) + 4] = (random.choice(_INTEGERS) % 2**32).to_bytes(4, "little")
        else:
            del content[place + 1 : place + random.choice((4, len(content)))]
    return bytes(content)


def _changed_list(random, items, choices):
    items, kind = list(items), random.random()
    if items and kind < 0.6:
        items[random.randrange(len(items))] = random.choice(choices)
    elif items and kind < 0.75:
        del items[random.randrange(len(items))]
    elif kind < 0.9:
        items.insert(random.randint(0, len(items)), random.choice(choices))
    else:
        items = random.sample(items, random.choice((0, len(items))))
    return items


def _changed_array(random, array):
    if random.random() < 0.3:
        with np.errstate(all="ignore"):
            array = array.astype(random.choice(("f4", "f2", "i1", "u1", "i4", "i8", "?")))
    elif random.random() < 0.4 or not array.size:
        array = np.resize(array, [min(size, 9) for size in _changed_list(random, array.shape, range(5))])
    else:
        array = array.copy()
        with np.errstate(all="ignore"):
            number = np.array(random.choice(_REALS if array.dtype.kind == "f" else _LONG_INTEGERS)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = number
    return array


def _change_tflite(random, case):
    graph, kind = case.graph, random.randrange(10)
    tensor, operator = random.choice(graph.tensors), random.choice(graph.operators)
    indices = range(-1, len(graph.tensors) + 1)
    if kind == 0:
        tensor.shape = _changed_list(random, tensor.shape, _INTEGERS)
    elif kind == 1:
        tensor.type = random.choice((0, 1, 2, 3, 4, 6, 9, random.randrange(25)))
    elif kind == 2 and (parameters := tensor.quantization):
        field, choices = random.choice((("scale", _REALS), ("zeroPoint", _LONG_INTEGERS)))
        setattr(parameters, field, _changed_list(random, getattr(parameters, field), choices))
        parameters.quantizedDimension = random.choice((parameters.quantizedDimension, random.choice(_INTEGERS)))
    elif kind == 3:
        tensor.quantization = random.choice([None, *(each.quantization for each in graph.tensors)])
    elif kind == 4:
        owner, field = random.choice((operator, operator, graph)), random.choice(("inputs", "outputs"))
        setattr(owner, field, _changed_list(random, getattr(owner, field), indices))
    elif kind == 5:
        code = random.choice(case.model.operatorCodes)
        code.builtinCode = random.randrange(160)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    elif kind in (6, 7) and (options := operator.builtinOptions) and vars(options):
        field, old = random.choice(list(vars(options).items()))
        if isinstance(old, list):
            setattr(options, field, _changed_list(random, old, _INTEGERS))
        elif old is not None:
            # Enumerations and flags take one byte.
            is_wide = field.startswith(("stride", "dilation", "filter", "axis", "num")) or field.endswith("Mask")
            choices = {float: _REALS, bool: (False, True), int: _INTEGERS if is_wide else range(7)}[type(old)]
            setattr(options, field, random.choice(choices))
    elif operator.inputs:
        # Another constant, which agrees with its own data.
        place = random.randrange(len(operator.inputs))
        old = graph.tensors[operator.inputs[place] % len(graph.tensors)]
        data = case.model.buffers[old.buffer].data
        dtype = "f4" if old.type == schema.TensorType.FLOAT32 else "i4" if old.type == schema.TensorType.INT32 else "i1"
        shape = [min(max(size, 0), 9) for size in old.shape]
        array = np.resize(np.ones(1, dtype) if data is None else np.resize(data, 4 * data.size).view(dtype), shape)
        operator.inputs[place] = case.constant(_changed_array(random, array))
        graph.tensors[-1].quantization = old.quantization


def _change_onnx(random, case):
    node, kind = random.choice(case.nodes), random.randrange(10)
    names = ["", *(each.name for each in case.inputs + case.initializers), *(y for n in case.nodes for y in n.output)]
    if kind == 0:
        declared = random.choice(case.inputs).type.tensor_type
        sizes = _changed_list(random, [axis.dim_value for axis in declared.shape.dim], _LONG_INTEGERS)
        del declared.shape.dim[:]
        declared.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=size) for size in sizes)
    elif kind == 1:
        random.choice(case.inputs).type.tensor_type.elem_type = random.choice((1, 2, 3, 10, random.randrange(30)))
    elif kind == 2:
        listed = random.choice((node.input, node.input, node.output, case.outputs))
        listed[:] = _changed_list(random, listed, names)
    elif kind == 3:
        node.op_type = random.choice(_ONNX_KINDS)
        del node.attribute[: random.choice((0, len(node.attribute)))]
    elif kind == 4:
        case.opset = random.randrange(30)
    elif kind in (5, 6) and node.attribute:
        attribute = random.choice(node.attribute)
        attribute.i, attribute.f = random.choice(_LONG_INTEGERS), random.choice(_REALS)
        attribute.ints[:] = _changed_list(random, attribute.ints, _LONG_INTEGERS)
        attribute.floats[:] = _changed_list(random, attribute.floats, _REALS)
    elif kind == 7 and node.input:
        node.input[random.randrange(len(node.input))] = case.constant(case.numbers(*case.values[0].shape))
    elif case.initializers:
        tensor = random.choice(case.initializers)
        changed = _changed_array(random, onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))


FORMATS = {".tflite": (tflite_cases, _change_tflite), ".onnx": (onnx_cases, _change_onnx)}


def damaged_model(random, suffix):
    cases, change = FORMATS[suffix]
    case = cases.build(random.choice(cases.NAMES))
    if random.random() < 0.3:
        return damaged_bytes(random, case.content())
    for _ in range(random.choice((1, 1, 2, 3))):
        change(random, case)
    return case.content()
