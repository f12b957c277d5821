"""Runs the layers' kernels on real tensors, unseen by autograd."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from depthwise import arrays
from depthwise.arrays.pytorch_storage import has_memory, refuse_freed
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import Placement
from depthwise.engine.runners import SHARED, Part
from depthwise.problem.arguments import Layer
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.torch import layers, memory
from depthwise.torch.geometry import Geometry, Signature, Sizes, WeightForm, are_readable, strides_of
from depthwise.torch.memory import Form


def signature(tensor: torch.Tensor | None) -> Hashable:
    """Return all that a cached call assumes of a tensor, apart from its having memory, which each call must check."""
    if tensor is None:
        return None
    at = tensor.data_ptr()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(), at % FULL_ALIGNMENT


class _Stage(NamedTuple):
    """A layer, and the last two fields of its `Part`."""

    layer: Layer
    renamed: Mapping[str, str] = {}
    spare: str | None = None


class Operation:
    """One or more layers as one cached call, for tensors with the same signatures as these inputs."""

    def __init__(
        self,
        stages: Sequence[_Stage],
        inputs: Mapping[str, torch.Tensor | None],
        results: Mapping[str, Form],
        channels_last: bool,
    ) -> None:
        given = {name: tensor.detach() for name, tensor in inputs.items() if tensor is not None}
        device = given["x"].device
        allocate = functools.partial(memory.allocate, device)
        examples = given | {name: allocate(form) for name, form in results.items()}
        runtime = memory.runtime_of(device, "input")

        def place(stage: _Stage) -> Placement:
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
        self._copies = [(index, copies[name]) for index, name in enumerate(inputs) if name in copies]
        # PyTorch promises the same bits for the same inputs, whichever sizes a layer has met before.
        is_fixed, stream = torch.are_deterministic_algorithms_enabled(), memory.stream_source(device)()
        parts = [Part(place(stage).request(stream, is_fixed), *stage[1:]) for stage in stages]
        self._device, self._call = (
            device,
            memory.cached_call(SHARED.make(parts, list(examples)), device, results.values()),
        )

    def run(self, *tensors: torch.Tensor | None) -> list[torch.Tensor]:
        """Return the results in order, perhaps followed by a workspace."""
        if self._copies:
            held = list(tensors)
            for index, form in self._copies:
                held[index] = memory.allocate(self._device, form).copy_(held[index])  # type: ignore[arg-type]
            tensors = tuple(held)
        return memory.launch(self._call, tensors)


def _image_form(shape: Sizes, like: torch.Tensor, geometry: Geometry) -> Form:
    return Form(tuple(shape), strides_of(shape, geometry.channels_last), like.dtype)


def _gradient_forms(form: WeightForm) -> dict[str, Form]:
    forms = {"grad_w": Form(form.shape, form.strides, form.dtype)}
    return forms if form.bias_dtype is None else forms | {"grad_bias": Form(form.shape[:1], (1,), form.bias_dtype)}


def describe_convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, geometry: Geometry
) -> Operation:
    """Return the operation from (x, w, bias) to y."""
    layer, y = layers.convolution(is_transposed, x, w, bias, shape, geometry), _image_form(shape, x, geometry)
    return Operation([_Stage(layer)], {"x": x, "w": w, "bias": bias}, {"y": y}, geometry.channels_last)


def _describe_weight_gradient(x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry) -> Operation:
    layer = layers.weight_gradient(x, grad, form, geometry)
    return Operation([_Stage(layer)], {"x": x, "grad_y": grad}, _gradient_forms(form), geometry.channels_last)


def describe_gradients(call: Signature, x: torch.Tensor, grad: torch.Tensor, w: torch.Tensor) -> Operation:
    """Return the operation from (x, grad, w) to the gradients of a plain layer's input, weights and any bias."""
    geometry = call.geometry
    stages = [
        _Stage(layers.weight_gradient(x, grad, call.weights, geometry), spare="grad_x"),
        _Stage(layers.convolution(True, grad, w, None, call.x_shape, geometry), {"x": "grad_y", "y": "grad_x"}),
    ]
    results = {"grad_x": _image_form(call.x_shape, x, geometry), **_gradient_forms(call.weights)}
    return Operation(stages, {"x": x, "grad_y": grad, "w": w}, results, geometry.channels_last)


_convolutions, _weight_gradients = Dispatcher[Operation](4096), Dispatcher[Operation](4096)


def convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, geometry: Geometry
) -> torch.Tensor:
    if not (has_memory(x) and has_memory(w) and has_memory(bias)):
        refuse_freed(input=x, weight=w, bias=bias)
    is_fixed = torch.are_deterministic_algorithms_enabled()
    key = (is_transposed, shape, geometry, is_fixed, signature(x), signature(w), signature(bias))
    return _convolutions.find(key, describe_convolution, is_transposed, x, w, bias, shape, geometry).run(x, w, bias)[0]


def weight_gradient(
    x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not (has_memory(x) and has_memory(grad)):
        refuse_freed(input=x, grad=grad)
    key = (form, geometry, torch.are_deterministic_algorithms_enabled(), signature(x), signature(grad))
    operation = _weight_gradients.get(key)
    if operation is None and not are_readable(torch.empty_strided(form.shape, form.strides, device="meta")):
        grad_w, grad_bias = weight_gradient(x, grad, form._replace(strides=strides_of(form.shape, False)), geometry)
        return grad_w.new_empty_strided(form.shape, form.strides).copy_(grad_w), grad_bias
    operation = operation or _weight_gradients.add(key, _describe_weight_gradient(x, grad, form, geometry))
    results = operation.run(x, grad)
    return results[0], None if form.bias_dtype is None else results[1]
