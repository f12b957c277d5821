"""The classes that `convert` gives to modules. They leave to PyTorch what the kernels lack."""

from typing import Any, ClassVar

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling

from depthwise import dtypes, tuning
from depthwise.arrays.pytorch_storage import FreedStorageError, refuse_freed
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.torch import eager, front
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


def _convolve(module: Any, options: tuple[Any, ...], x: Any, w: Any, bias: Any) -> torch.Tensor | None:
    """The result for the fields of `front.Options`, or None if PyTorch must compute it."""
    key = effort = None
    if not is_compiling():
        effort = module.depthwise_effort
        # A layer that was tuned for inference is tuned again once it needs gradients.
        wanted = effort and torch.is_grad_enabled() and tuple(getattr(each, "requires_grad", 0) for each in (x, w))
        key = eager.key_of((options, effort, wanted), x, w, bias)
        try:
            y = eager.repeat(key, x, w, bias)
        except TypeError:  # a setting has been replaced by a list, which has no hash
            key = y = None
        if y is not None:
            return y
    if not (_suits(x) and _suits(w) and (bias is None or _suits(bias))) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    # A lazy layer may turn out not to be depthwise, and a pruned one may cease to be.
    named = front.Options(*options)
    if w.shape[1] != 1 and not (named.is_transposed and w.shape[0] == named.groups):
        return None
    try:
        if effort is None or key is None:
            return front.first_call(key, x, w, bias, named)
        with tuning.tuning(Effort(*effort)):
            return front.first_call(key, x, w, bias, named)
    except FreedStorageError:  # PyTorch might crash
        raise
    except (ArgumentError, ArgumentTypeError):  # the module's callers expect PyTorch's error, a RuntimeError
        return None


class Converted(nn.Module):
    """The base of every converted module's class."""

    # The class that `revert` restores.
    original_class: ClassVar[type[nn.Module]]
    # The name and seconds of an `Effort`, if `convert` was asked to tune. A plain tuple, since models are pickled.
    depthwise_effort: tuple[str, float] | None = None

    def _get_name(self) -> str:
        return f"Depthwise{type(self).__name__}"

    def __prepare_scriptable__(self) -> nn.Module:
        raise ArgumentTypeError(
            f"the model has a {self._get_name()}, which torch.jit.script cannot compile; "
            "call depthwise.torch.revert(model) first"
        )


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


def _forward_transposed(module: Any, rank: int, x: Any, output_size: list[int] | None) -> torch.Tensor:
    if module.padding_mode != "zeros":
        raise ValueError(f"Only `zeros` padding mode is supported for ConvTranspose{rank}d")
    stride, padding, dilation, groups = module.stride, module.padding, module.dilation, module.groups
    extra = tuple(module._output_padding(x, output_size, stride, padding, module.kernel_size, rank, dilation))
    # Read once, since a parametrization computes them at each reading.
    w, bias = module.weight, module.bias
    y = _convolve(module, (True, rank, stride, padding, dilation, groups, extra), x, w, bias)
    theirs = torch.conv_transpose1d if rank == 1 else torch.conv_transpose2d
    return theirs(x, w, bias, stride, padding, extra, groups, dilation) if y is None else y


class Conv1d(Converted, nn.Conv1d):
    original_class = nn.Conv1d

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        y = _forward(self, 1, input, weight, bias)
        return super()._conv_forward(input, weight, bias) if y is None else y


class Conv2d(Converted, nn.Conv2d):
    original_class = nn.Conv2d

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        y = _forward(self, 2, input, weight, bias)
        return super()._conv_forward(input, weight, bias) if y is None else y


class ConvTranspose1d(Converted, nn.ConvTranspose1d):
    original_class = nn.ConvTranspose1d

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return _forward_transposed(self, 1, input, output_size)


class ConvTranspose2d(Converted, nn.ConvTranspose2d):
    original_class = nn.ConvTranspose2d

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return _forward_transposed(self, 2, input, output_size)


def forward_same(self: Any, x: torch.Tensor) -> Any:
    """Stands in for the `forward` of timm's Conv2dSame, and needs no padded copy."""
    y = _convolve(self, (False, 2, self.stride, "same", self.dilation, self.groups), x, self.weight, self.bias)
    return self.original_class.forward(self, x) if y is None else y
