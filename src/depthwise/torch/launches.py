"""Prepares the layers' kernels for real tensors, unseen by autograd."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from depthwise import arrays
from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.engine.placement import Placement
from depthwise.engine.runners import SHARED, Part
from depthwise.problem.arguments import Layer
from depthwise.torch import layers, memory
from depthwise.torch.geometry import Geometry, Sizes, WeightForm, are_readable, strides_of
from depthwise.torch.memory import Form, Launch
from depthwise.torch.native import Calls, Prepared


class Stage(NamedTuple):
    """A layer, and the last two fields of its `Part`."""

    layer: Layer
    renamed: Mapping[str, str] = {}
    spare: str | None = None


def prepare(
    stages: Sequence[Stage], inputs: Mapping[str, torch.Tensor | None], results: Mapping[str, Form], channels_last: bool
) -> Prepared:
    """Return one or more layers as one function, whose first arguments have the same signatures as these inputs."""
    given = {name: tensor.detach() for name, tensor in inputs.items() if tensor is not None}
    device = given["x"].device
    allocate = functools.partial(memory.allocate, device)
    examples = given | {name: allocate(form) for name, form in results.items() if form.is_written}
    runtime = memory.runtime_of(device, "input")

    def place(stage: Stage) -> Placement:
        tensors = {}
        for operand in stage.layer.problem.operands:
            example = examples[stage.renamed.get(operand.name, operand.name)]
            view = example.movedim(1, -1) if operand.is_image and channels_last else example
            tensors[operand.name] = arrays.inspect(view, stage.layer.names.of(operand.name))
        return Placement(stage.layer, runtime, tensors)

    # An input that kernels cannot read is copied by PyTorch at each call, to a tensor of this form.
    copies: dict[str, Form] = {}
    for stage in stages:
        unreadable = place(stage).copied
        for operand in stage.layer.problem.operands:
            name = stage.renamed.get(operand.name, operand.name)
            if name in given and (operand.name in unreadable or given[name].is_neg()):
                shape = tuple(given[name].shape)
                copies[name] = Form(shape, strides_of(shape, operand.is_image and channels_last), given[name].dtype)
                examples[name] = allocate(copies[name])
    # PyTorch promises the same bits for the same inputs, whichever sizes a layer has met before.
    is_fixed, stream = torch.are_deterministic_algorithms_enabled(), memory.stream_source(device)()
    parts = [Part(place(stage).request(stream, is_fixed), *stage[1:]) for stage in stages]
    indices = {name: index for index, name in enumerate(inputs) if name in given}
    launch = Launch(SHARED.make(parts, list(examples)), device, list(indices.values()), list(results.values()))
    return memory.after_copies(launch, {indices[name]: form for name, form in copies.items()})


def _image_form(shape: Sizes, like: torch.Tensor, geometry: Geometry) -> Form:
    return Form(tuple(shape), strides_of(shape, geometry.channels_last), like.dtype)


def _gradient_forms(form: WeightForm) -> dict[str, Form]:
    bias = memory.absent(form.dtype) if form.bias_dtype is None else Form(form.shape[:1], (1,), form.bias_dtype)
    return {"grad_w": Form(form.shape, form.strides, form.dtype), "grad_bias": bias}


def _split(settings: Sequence[Any]) -> tuple[WeightForm, Geometry]:
    count = len(WeightForm._fields)
    return WeightForm(*settings[:count]), Geometry(*settings[count:])


def describe_convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, *settings: Any
) -> Prepared:
    refuse_freed(input=x, weight=w, bias=bias)
    geometry = Geometry(*settings)
    layer, y = layers.convolution(is_transposed, x, w, bias, shape, geometry), _image_form(shape, x, geometry)
    return prepare([Stage(layer)], {"x": x, "w": w, "bias": bias}, {"y": y}, geometry.channels_last)


def _describe_weight_gradient(x: torch.Tensor, grad: torch.Tensor, *settings: Any) -> Prepared:
    refuse_freed(input=x, grad=grad)
    form, geometry = _split(settings)
    if are_readable(torch.empty_strided(form.shape, form.strides, device="meta")):
        layer = layers.weight_gradient(x, grad, form, geometry)
        return prepare([Stage(layer)], {"x": x, "grad_y": grad}, _gradient_forms(form), geometry.channels_last)
    dense = _describe_weight_gradient(x, grad, *form._replace(strides=strides_of(form.shape, False)), *geometry)

    def rearranged(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        grad_w, grad_bias = dense(*arguments)
        return grad_w.new_empty_strided(form.shape, form.strides).copy_(grad_w), grad_bias

    return rearranged


def describe_gradients(x: torch.Tensor, grad: torch.Tensor, w: torch.Tensor, *settings: Any) -> Prepared:
    refuse_freed(input=x, weight=w, grad=grad)
    form, geometry = _split(settings)
    shape = tuple(x.shape)
    to_weights = layers.weight_gradient(x, grad, form, geometry)
    to_input = layers.convolution(True, grad, w, None, shape, geometry)
    is_dense = (x.movedim(1, -1) if geometry.channels_last else x).is_contiguous()
    # One kernel needs each gradient to lie as its tensor does. A copy would cost more than that kernel saves.
    if is_dense and w.stride() == form.strides and not w.is_neg():
        may_round = to_input.problem.may_round_weights
        both = replace(to_weights.problem, computes="both_gradients", may_round_weights=may_round)
        stages = [Stage(replace(to_weights, problem=both))]
    else:
        stages = [Stage(to_weights, spare="grad_x"), Stage(to_input, {"x": "grad_y", "y": "grad_x"})]
    results = {"grad_x": _image_form(shape, x, geometry), **_gradient_forms(form)}
    if form.bias_dtype is None:
        del results["grad_bias"]
    return prepare(stages, {"x": x, "grad_y": grad, "w": w}, results, geometry.channels_last)


# These two take the operators' arguments. The first is indexed by whether the layer is transposed.
CONVOLUTIONS = [Calls(functools.partial(describe_convolution, is_transposed)) for is_transposed in (False, True)]
WEIGHT_GRADIENT = Calls(_describe_weight_gradient)
# From (x, grad, w, *WeightForm, *Geometry) to the gradients of a plain layer's input, weights and any bias.
GRADIENTS = Calls(describe_gradients)
