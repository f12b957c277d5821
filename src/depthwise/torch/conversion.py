"""Moves a model's depthwise layers to this library's kernels and back, by changing nothing but their classes."""

from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from depthwise.engine import dispatch
from depthwise.errors import ArgumentTypeError
from depthwise.torch import classes, modules, tracing
from depthwise.tuning import efforts

_Model = TypeVar("_Model", bound=nn.Module)
_Status = Literal["converted", "convertible", "left"]


class Entry(NamedTuple):
    """One convolution module of a model."""

    name: str  # as in `named_modules`
    kind: str  # its class's name
    status: _Status
    reason: str = ""  # why it is left


class Report(tuple[Entry, ...]):
    """An `Entry` for each convolution module. It prints as a table."""

    def __str__(self) -> str:
        rows = [(entry.name or "(the model)", *entry[1:]) for entry in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def convert(model: _Model, *, tune: str = "off", budget: float | None = None) -> _Model:
    """Make the model's depthwise Conv1d, Conv2d and ConvTranspose modules use this library. Returns the model.

    Each module stays the same object, with its parameters and hooks, and an instance of the class that it had.
    With `tune`, each is tuned when it first meets an input, for up to `budget` seconds a kernel.
    """
    effort = efforts.parse(tune, budget)
    if effort:  # a remembered launch would pass the tuner by
        dispatch.forget()
    for _, module in _convolutions(model):
        if not _is_converted(module) and not _obstacle(module):
            _set_class(module, classes.converted(_class(module)))
        if effort and _is_converted(module):
            module.depthwise_effort = tuple(effort)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, as `torch.ao.quantization` needs. Returns the model."""
    for _, module in _convolutions(model):
        if original := vars(_class(module)).get("original_class"):
            _set_class(module, original)
        tracing.detach(module)
        vars(module).pop("depthwise_effort", None)
        if not isinstance(module, LazyModuleMixin):
            vars(module).pop("cls_to_become", None)
    return model


def report(model: nn.Module) -> Report:
    """Which convolutions are converted, which `convert` would convert, and why it leaves the others."""
    entries = []
    for name, module in _convolutions(model):
        is_converted = _is_converted(module)
        # A converted layer that was lazy, or has been pruned, may not be depthwise after all.
        reason = _why_not_depthwise(module) if is_converted else _obstacle(module)
        status: _Status = "left" if reason else "converted" if is_converted else "convertible"
        entries.append(Entry(name, type(module).__name__, status, reason))
    return Report(entries)


def _convolutions(model: nn.Module) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; give a torch.nn.Module")
    return [(name, module) for name, module in model.named_modules() if isinstance(module, _ConvNd)]


def _is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and module.cls_to_become is not None


def _class(module: Any) -> Any:
    """The class that decides how the module computes: for a lazy one, the class that it will take."""
    return module.cls_to_become if _is_lazy(module) else parametrize.type_before_parametrizations(module)


def _is_converted(module: Any) -> bool:
    return issubclass(_class(module), modules.Converted) or tracing.is_attached(module)


def _set_class(module: Any, cls: type) -> None:
    if _is_lazy(module):
        module.cls_to_become = cls
    elif parametrize.is_parametrized(module):
        # The injected class holds the parametrized tensors' properties. Copies of the module share it, so it is remade.
        module.__class__ = type(type(module).__name__, (cls,), dict(vars(type(module))))
    else:
        module.__class__ = cls


def _why_not_depthwise(module: Any) -> str:
    groups = module.groups
    if groups == 1:
        return "not depthwise: groups is 1"
    may_fit = _is_lazy(module) and not module.in_channels
    if may_fit or groups == module.in_channels or (module.transposed and groups == module.out_channels):
        return ""
    return f"not depthwise: {groups} groups for {module.in_channels} input channels"


def _obstacle(module: Any) -> str:
    """Why a module is left as it is, or nothing."""
    cls = _class(module)
    if not issubclass(cls, tuple(classes.CONVERTED)):
        return "it is no Conv1d, Conv2d, ConvTranspose1d or ConvTranspose2d"
    if reason := _why_not_depthwise(module):
        return reason
    if cls.__module__.startswith("torch.ao.") or getattr(module, "qconfig", None) is not None:
        return "torch.ao.quantization finds it by its exact class"
    # Not `module.weight`, since reading it runs any parametrization, and spectral_norm's has side effects.
    for parameter in module.parameters():
        if parameter.is_complex():
            return f"it has {parameter.dtype} parameters"
        if not modules.is_supported(parameter.device):
            return f"it is on {parameter.device}, and the kernels are for the CPU and NVIDIA GPUs"
    if not classes.would_reach_kernels(cls):
        return f"{cls.__name__} convolves in its own way, without its base class's forward or _conv_forward"
    try:
        classes.converted(cls)
    except TypeError as error:
        return f"{cls.__name__} cannot be subclassed: {error}"
    return ""
