"""The classes that `convert` gives to modules. They leave to PyTorch what the kernels lack."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from depthwise import dtypes, tuning
from depthwise.arrays.pytorch_storage import FreedStorageError, refuse_freed
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.torch import formats, front, modes, native, tracing
from depthwise.tuning.efforts import Effort

DTYPES = tuple(getattr(torch, name) for name in dtypes.FLOATS)
# Any other subclass may have a convolution of its own, as DTensor does.
_CLASSES = (torch.Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")


def is_supported(device: torch.device) -> bool:
    return device.type in _DEVICES


def _suits(tensor: Any) -> bool:
    return (
        type(tensor) in _CLASSES
        and tensor.dtype in DTYPES
        and is_supported(tensor.device)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _needs_pytorch(x: torch.Tensor) -> bool:
    """Some tools take only PyTorch's operators, and a meta tensor needs nothing but PyTorch's strides."""
    if torch.compiler.is_exporting():
        return torch.onnx.is_in_onnx_export()
    return x.is_meta or modes.is_functionalized() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def can_take(x: Any, w: Any, bias: Any) -> bool:
    """Return whether the kernels can compute a layer on these tensors, here and now."""
    return _suits(x) and _suits(w) and (bias is None or _suits(bias)) and not _needs_pytorch(x)


def _attempt(action: Callable[..., Any], x: Any, w: Any, bias: Any, options: tuple[Any, ...], effort: Any) -> Any:
    """Return what a function of `front` does with the call, or None if PyTorch must compute it."""
    if not can_take(x, w, bias):
        return None
    # A lazy layer may turn out not to be depthwise, and a pruned one may cease to be.
    named = front.Options(*options)._replace(backends=formats.enabled_backends())
    if w.shape[1] != 1 and not (named.is_transposed and w.shape[0] == named.groups):
        return None
    if formats.is_ambiguous(x, w):
        return None
    try:
        if effort is None:
            return action(x, w, bias, named)
        with tuning.tuning(Effort(*effort)):
            return action(x, w, bias, named)
    except FreedStorageError:  # PyTorch might crash
        raise
    except (ArgumentError, ArgumentTypeError):  # the module's callers expect PyTorch's error, a RuntimeError
        return None


def _watched(x: Any, w: Any, bias: Any, options: tuple[Any, ...], effort: Any) -> Any:
    return _attempt(front.call_operator, x, w, bias, options, None)


def _describe(x: Any, w: Any, bias: Any, options: tuple[Any, ...], effort: Any) -> native.Prepared:
    return _attempt(front.plan, x, w, bias, options, effort) or functools.partial(_attempt, front.call_operator)


_repeat = native.Calls(_describe, reads_settings=True).function(otherwise=_watched)


def _convolve(module: Any, options: tuple[Any, ...], x: Any, w: Any, bias: Any) -> torch.Tensor | None:
    """The result for the fields of `front.Options` before `backends`, or None if PyTorch must compute it."""
    if modes.is_traced():
        return _watched(x, w, bias, options, None)  # type: ignore[no-any-return]
    return _repeat(x, w, bias, options, module.__dict__.get("depthwise_effort"))  # type: ignore[no-any-return]


class Converted(nn.Module):
    """The base of every converted module's class."""

    # The class that `revert` restores.
    original_class: ClassVar[type[nn.Module]]
    # The name and seconds of an `Effort`, set if `convert` is asked to tune. A plain tuple, since models are pickled.
    depthwise_effort: tuple[str, float]

    def _get_name(self) -> str:
        return f"Depthwise{type(self).__name__}"

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("input")
        if not isinstance(first, fx.Proxy):
            return super()._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
        # Tracing into the module would lose the kernels, so the graph calls it, as it does PyTorch's own.
        if type(self) in (Conv1d, Conv2d, Conv3d):
            tracing.attach(self, type(self))
        tracer: Any = first.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)


def _forward(module: Any, rank: int, x: Any, w: Any, bias: Any) -> torch.Tensor | None:
    if module.padding_mode == "zeros":
        return _convolve(
            module, (False, rank, module.stride, module.padding, module.dilation, module.groups), x, w, bias
        )
    if not _suits(x):
        return None
    refuse_freed(input=x)
    padded = nn.functional.pad(x, module._reversed_padding_repeated_twice, mode=module.padding_mode)
    return _convolve(module, (False, rank, module.stride, 0, module.dilation, module.groups), padded, w, bias)


def _forward_transposed(module: Any, rank: int, x: Any, w: Any, bias: Any, extra: list[int]) -> torch.Tensor | None:
    options = (True, rank, module.stride, module.padding, module.dilation, module.groups, tuple(extra))
    return _convolve(module, options, x, w, bias)


# TorchScript compiles the methods below without the kernels. It has no `super()`, so they call PyTorch themselves.


class Conv1d(Converted, nn.Conv1d):
    original_class = nn.Conv1d

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward(self, 1, input, weight, bias)
            if y is not None:
                return y
        if self.padding_mode == "zeros":
            return torch.conv1d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return torch.conv1d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class Conv2d(Converted, nn.Conv2d):
    original_class = nn.Conv2d

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward(self, 2, input, weight, bias)
            if y is not None:
                return y
        if self.padding_mode == "zeros":
            return torch.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return torch.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class Conv3d(Converted, nn.Conv3d):
    original_class = nn.Conv3d

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward(self, 3, input, weight, bias)
            if y is not None:
                return y
        if self.padding_mode == "zeros":
            return torch.conv3d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return torch.conv3d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class ConvTranspose1d(Converted, nn.ConvTranspose1d):
    original_class = nn.ConvTranspose1d

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if self.padding_mode != "zeros":
            raise ValueError("Only `zeros` padding mode is supported for ConvTranspose1d")
        assert isinstance(self.padding, tuple)
        stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
        extra = self._output_padding(input, output_size, stride, padding, list(self.kernel_size), 1, dilation)
        weight, bias = self.weight, self.bias  # read once, since a parametrization computes them at each reading
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward_transposed(self, 1, input, weight, bias, extra)
            if y is not None:
                return y
        return torch.conv_transpose1d(input, weight, bias, stride, padding, extra, self.groups, dilation)


class ConvTranspose2d(Converted, nn.ConvTranspose2d):
    original_class = nn.ConvTranspose2d

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if self.padding_mode != "zeros":
            raise ValueError("Only `zeros` padding mode is supported for ConvTranspose2d")
        assert isinstance(self.padding, tuple)
        stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
        extra = self._output_padding(input, output_size, stride, padding, list(self.kernel_size), 2, dilation)
        weight, bias = self.weight, self.bias  # read once, since a parametrization computes them at each reading
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward_transposed(self, 2, input, weight, bias, extra)
            if y is not None:
                return y
        return torch.conv_transpose2d(input, weight, bias, stride, padding, extra, self.groups, dilation)


class ConvTranspose3d(Converted, nn.ConvTranspose3d):
    original_class = nn.ConvTranspose3d

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if self.padding_mode != "zeros":
            raise ValueError("Only `zeros` padding mode is supported for ConvTranspose3d")
        assert isinstance(self.padding, tuple)
        stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
        extra = self._output_padding(input, output_size, stride, padding, list(self.kernel_size), 3, dilation)
        weight, bias = self.weight, self.bias  # read once, since a parametrization computes them at each reading
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = _forward_transposed(self, 3, input, weight, bias, extra)
            if y is not None:
                return y
        return torch.conv_transpose3d(input, weight, bias, stride, padding, extra, self.groups, dilation)


def forward_same(self: Any, x: torch.Tensor) -> Any:
    """Stands in for the `forward` of timm's Conv2dSame, and needs no padded copy."""
    y = _convolve(self, (False, 2, self.stride, "same", self.dilation, self.groups), x, self.weight, self.bias)
    return self.original_class.forward(self, x) if y is None else y


def refuse_scripting(self: Any) -> nn.Module:
    """For a class with `forward_same`, from which TorchScript cannot reach the original."""
    raise ArgumentTypeError(
        f"the model has a {self._get_name()}, which torch.jit.script cannot compile; "
        "call depthwise.torch.revert(model) first"
    )
