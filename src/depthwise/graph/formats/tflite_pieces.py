"""Writes some of a TFLite model's operators as a model of their own, with LiteRT's copy of the schema."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from depthwise.graph.formats.files import TFLITE_IDENTIFIER, Allowance
from depthwise.graph.formats.source import Piece
from depthwise.graph.formats.tflite_container import Container, Operator

_BLOCKWISE = schema.QuantizationDetails.BlockwiseQuantization


def _listed(found: Any) -> list[Any]:
    return [] if found is None else list(found)


def write(content: bytes, container: Container, operators: Mapping[int, Operator], piece: Piece) -> bytes:
    """`operators` are the piece's, by their places in the file. Subgraphs after the first are kept as they are."""
    root = schema.Model.GetRootAs(content)
    whole = root.Subgraphs(0)
    main, numbers = schema.SubGraphT(tensors=[], operators=[]), {-1: -1}

    def number(index: int) -> int:
        if index not in numbers:
            numbers[index] = len(main.tensors)
            main.tensors.append(tensor := schema.TensorT.InitFromObj(whole.Tensors(index)))
            if tensor.quantization and tensor.quantization.detailsType == _BLOCKWISE:
                blocks = tensor.quantization.details
                blocks.scales, blocks.zeroPoints = number(blocks.scales), number(blocks.zeroPoints)
        return numbers[index]

    for place, operator in operators.items():
        main.operators.append(own := schema.OperatorT.InitFromObj(whole.Operators(place)))
        own.inputs, own.outputs = list(map(number, operator.inputs)), list(map(number, operator.outputs))
        own.intermediates = list(map(number, _listed(own.intermediates)))
    main.inputs, main.outputs = list(map(number, piece.inputs)), list(map(number, piece.outputs))
    others = [schema.SubGraphT.InitFromObj(root.Subgraphs(index)) for index in range(1, container.subgraph_count)]
    model = schema.ModelT(root.Version(), [], [main, *others], buffers=[schema.BufferT()])
    buffers: dict[int, int] = {}
    allowance = Allowance(len(content))
    for tensor in chain(*(_listed(each.tensors) for each in model.subgraphs)):
        if tensor.buffer not in buffers and (data := container.buffer(tensor.buffer)).size:
            allowance.spend(data.size)
            buffers[tensor.buffer] = len(model.buffers)
            model.buffers.append(schema.BufferT(np.array(data)))
        tensor.buffer = buffers.get(tensor.buffer, 0)
    # LiteRT refuses a file that lists an operator which it lacks, even if nothing uses that.
    codes: dict[int, int] = {}
    for own in chain(*(_listed(each.operators) for each in model.subgraphs)):
        own.opcodeIndex = codes.setdefault(own.opcodeIndex, len(codes))
        if (appended := container.appended(own.largeCustomOptionsOffset, own.largeCustomOptionsSize)).size:
            own.customOptions, own.largeCustomOptionsOffset, own.largeCustomOptionsSize = np.array(appended), 0, 0
    model.operatorCodes = [schema.OperatorCodeT.InitFromObj(root.OperatorCodes(index)) for index in codes]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=TFLITE_IDENTIFIER)
    return bytes(builder.Output())
