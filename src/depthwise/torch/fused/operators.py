"""The two operators that run the fused kernels. They have no derivatives: `layer` joins them for autograd.

An activation is given as text, and every vector has the type of the sums. A result that is not asked for is empty.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.errors import ArgumentError
from depthwise.problem import fused
from depthwise.problem.arguments import Layer
from depthwise.torch import flops, launches, layers, memory, native
from depthwise.torch.fused import activations
from depthwise.torch.fused.norms import summed_type
from depthwise.torch.geometry import Geometry, WeightForm, strides_of
from depthwise.torch.memory import Form
from depthwise.torch.operators import LIBRARY, geometry_of

_SETTINGS = (
    "str input_activation, str activation, "
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool channels_last, bool may_round_weights"
)
_CONVOLUTION = (
    "(Tensor input, Tensor weight, Tensor? bias, Tensor? input_scale, Tensor? input_shift, Tensor? output_scale, "
    f"Tensor? output_shift, Tensor? output_residual, SymInt[] shape, bool statistics, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)"
)
_GRADIENTS = (
    "(Tensor input, Tensor grad, Tensor weight, Tensor? input_scale, Tensor? input_shift, Tensor? input_center, "
    "Tensor? output_saved, Tensor? output_scale, Tensor? output_shift, Tensor? output_slope, Tensor? output_offset, "
    f"ScalarType? bias_dtype, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# The arguments that hold batches of images.
IMAGES = ("input", "grad", "output_residual", "output_saved")
# The kernels' names for the arguments that have other names here.
_OPERANDS = {"input": "x", "weight": "w", "grad": "grad_y"}

_Tensors = Mapping[str, Any]
_Results = dict[str, Form]


def _image(shape: Sequence[int], x: Tensor, geometry: Geometry) -> Form:
    return Form(tuple(shape), strides_of(shape, geometry.channels_last), x.dtype)


def _vector(length: int, dtype: torch.dtype | None) -> Form:
    return memory.absent(torch.float32) if dtype is None else Form((length,), (1,), dtype)


def _chain(scale: Tensor | None, activation: str) -> fused.Chain:
    return (*[fused.ScaleShift()] * (scale is not None), *fused.chain_of(activations.from_text(activation)))


def _convolution_results(tensors: _Tensors, shape: Sequence[int], statistics: bool, *settings: Any) -> _Results:
    x = tensors["x"]
    vector = _vector(shape[1], summed_type(x) if statistics else None)
    return {"y": _image(shape, x, geometry_of(settings)), "output_mean": vector, "output_variance": vector}


def _convolution_layer(tensors: _Tensors, shape: Sequence[int], statistics: bool, *settings: Any) -> Layer:
    layer = layers.convolution(False, tensors["x"], tensors["w"], tensors["bias"], tuple(shape), geometry_of(settings))
    epilogue = (
        *_chain(tensors["output_scale"], settings[1]),
        *[fused.AddTensor()] * (tensors["output_residual"] is not None),
        *[fused.ChannelStatistics()] * statistics,
    )
    prologue = _chain(tensors["input_scale"], settings[0])
    return replace(layer, problem=replace(layer.problem, prologue=prologue, epilogue=epilogue))


def _gradient_results(tensors: _Tensors, bias_dtype: torch.dtype | None, *settings: Any) -> _Results:
    x, w = tensors["x"], WeightForm.of(tensors["w"], None)
    sums = _vector(x.shape[1], None if tensors["input_scale"] is None else summed_type(x))
    return {
        "grad_x": _image(x.shape, x, geometry_of(settings)),
        "grad_w": Form(w.shape, w.strides, w.dtype),
        "grad_bias": _vector(w.shape[0], bias_dtype),
        "grad_input_scale": sums,
        "grad_input_shift": sums,
    }


def _gradient_layer(tensors: _Tensors, bias_dtype: torch.dtype | None, *settings: Any) -> Layer:
    x, w, geometry = tensors["x"], tensors["w"], geometry_of(settings)
    form = WeightForm.of(w, None)._replace(bias_dtype=bias_dtype)
    layer = layers.weight_gradient(x, tensors["grad_y"], form, geometry)
    has_norm = tensors["output_saved"] is not None
    problem = replace(
        layer.problem,
        computes="both_gradients",
        prologue=_chain(tensors["input_scale"], settings[0]),
        grad_prologue=(fused.NormGradient(activations.from_text(settings[1])),) * has_norm,
        may_round_weights=geometry.may_round_weights and w.dtype != x.dtype,
    )
    return replace(layer, problem=problem)


def _check(layer: Layer, tensors: _Tensors, y_shape: Sequence[int]) -> None:
    """Refuse operands that the kernels would read beyond their ends."""
    x, read = tensors["x"], {each.name: each for each in layer.problem.operands if not each.is_written}
    shapes = {"output": tuple(y_shape), "input_channels": (x.shape[1],), "output_channels": (y_shape[1],)}
    for name, tensor in tensors.items():
        if (tensor is None) == (name in read):
            raise ArgumentError(f"{name} is {'missing' if tensor is None else 'of no use'} beside the other arguments")
        if tensor is not None and name.startswith(("input_", "output_")):
            given = (tuple(tensor.shape), tensor.dtype, tensor.device)
            wanted = (shapes[read[name].extent], getattr(torch, read[name].dtype), x.device)
            if given != wanted:
                raise ArgumentError(f"{name} has the shape, type and device {given}; they must be {wanted}")


def _define(name: str, schema: str, results_of: Callable[..., _Results], layer_of: Callable[..., Layer]) -> Any:
    # The tensors' layouts have no tag, since `compiler.inductor` tells Inductor what they should be.
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.depthwise, name).default
    names = [_OPERANDS.get(each.name, each.name) for each in operator._schema.arguments if "Tensor" in str(each.type)]

    def describe(*arguments: Any) -> native.Prepared:
        tensors, settings = dict(zip(names, arguments, strict=False)), arguments[len(names) :]
        refuse_freed(**tensors)
        layer, results = layer_of(tensors, *settings), results_of(tensors, *settings)
        _check(layer, tensors, (results.get("y") or tensors["grad_y"]).shape)
        return launches.prepare([launches.Stage(layer)], tensors, results, geometry_of(settings).channels_last)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        forms = results_of(dict(zip(names, arguments, strict=False)), *arguments[len(names) :]).values()
        return tuple(arguments[0].new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in forms)

    native.register(operator, native.Calls(describe))
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


CONVOLUTION = _define("fused_convolution", _CONVOLUTION, _convolution_results, _convolution_layer)
GRADIENTS = _define("fused_gradients", _GRADIENTS, _gradient_results, _gradient_layer)

register_flop_formula(torch.ops.depthwise.fused_convolution)(lambda x, w, *_, out_shape: flops._count(out_shape[0], w))
register_flop_formula(torch.ops.depthwise.fused_gradients)(lambda x, grad, w, *_, out_shape: 2 * flops._count(grad, w))
