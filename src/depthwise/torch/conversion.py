"""Moves a model's depthwise layers to this library's kernels and back, by changing nothing but their classes."""

import warnings
from types import MethodType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from depthwise.engine import dispatch
from depthwise.errors import ArgumentTypeError
from depthwise.text import table_lines
from depthwise.torch import bytecode, classes, counting, modules, tracing
from depthwise.torch.transformers import mixers
from depthwise.tuning import efforts

_Model = TypeVar("_Model", bound=nn.Module)
_Status = Literal["converted", "convertible", "left"]


class Entry(NamedTuple):
    """One convolution module of a model."""

    name: str  # as in `named_modules`
    kind: str  # its class's name
    status: _Status
    reason: str = ""  # why it is left


class CountedEntry(NamedTuple):
    """An `Entry`, with the depthwise convolutions that example inputs gave rise to."""

    name: str
    kind: str
    status: _Status
    reason: str
    reached: int  # the calls that this library's kernels ran
    missed: int  # and those that others did


def _cells(entry: Entry | CountedEntry) -> tuple[str, ...]:
    counts = [f"{entry.reached} reached, {entry.missed} missed"] if isinstance(entry, CountedEntry) else []
    return (entry.name or "(the model)", entry.kind, entry.status, *counts, entry.reason)


class Report(tuple[Entry | CountedEntry, ...]):
    """An entry for each convolution module. It prints as a table."""

    def __str__(self) -> str:
        return "\n".join(table_lines([_cells(entry) for entry in self]))


def convert(model: _Model, *, tune: str = "off", budget: float | None = None) -> _Model:
    """Make the model's depthwise Conv and ConvTranspose modules, from 1-D to 3-D, use this library. Returns the model.

    Each module stays the same object, with its parameters and hooks, and an instance of the class that it had.
    So do the layers of transformers' language models that convolve with a Conv1d's weights.
    With `tune`, each is tuned when it first meets an input, for up to `budget` seconds a kernel.
    """
    effort = efforts.parse(tune, budget)
    if effort:  # a remembered launch would pass the tuner by
        dispatch.forget()
    left = _convert_mixers(model)
    for _, module in _convolutions(model):
        if module not in left and not _is_converted(module) and not _obstacle(module):
            _set_class(module, classes.converted(_class(module)))
        if effort and _is_converted(module):
            module.depthwise_effort = tuple(effort)
    return model


def _convert_mixers(model: nn.Module) -> set[nn.Module]:
    """Return the modules inside those that must stay as transformers made them."""
    left, messages = set[nn.Module](), set[str]()
    for mixer in filter(mixers.is_mixer, _modules(model).values()):
        cls = mixers.original(_class(mixer))
        if reason := mixers.why_unsupported(cls) or mixers.why_bypassed(mixer):
            left.update(mixer.modules())
            messages.add(mixers.warning(cls, reason))
        elif not isinstance(mixer, mixers.ConvertedMixer):
            _set_class(mixer, mixers.converted(cls))
    for message in sorted(messages):
        warnings.warn(message, stacklevel=3)
    return left


def revert(model: _Model) -> _Model:
    """Undo `convert`, as `torch.ao.quantization` needs. Returns the model."""
    for module in _modules(model).values():
        if isinstance(module, mixers.ConvertedMixer) and (original := vars(_class(module)).get("original_class")):
            _set_class(module, original)
    for _, module in _convolutions(model):
        if original := vars(_class(module)).get("original_class"):
            _set_class(module, original)
        tracing.detach(module)
        vars(module).pop("depthwise_effort", None)
        if not isinstance(module, LazyModuleMixin):
            vars(module).pop("cls_to_become", None)
    return model


def report(model: nn.Module, *inputs: Any, **named_inputs: Any) -> Report:
    """Say which convolutions are converted, which `convert` would convert, and why it leaves the others.

    Given example inputs, it runs the model on them, and counts the calls that reach the kernels and those that do not.
    In their place it takes a function without arguments that runs the model, as `generate` or a training step does.
    """
    entries = _entries(model)
    if not inputs and not named_inputs:
        return Report(entries.values())
    is_function = len(inputs) == 1 and not named_inputs and callable(inputs[0])
    run = inputs[0] if is_function else torch.no_grad()(lambda: model(*inputs, **named_inputs))
    calls = counting.count_calls(model, run)
    counted = []
    for name, module in _modules(model).items():
        entry, reached, missed = entries.get(module), calls.reached[module], calls.missed[module]
        if entry is None and (reached or missed):
            reason = "it calls a convolution function itself" if missed else ""
            entry = Entry(name, type(module).__name__, "left" if missed else "converted", reason)
        elif entry and entry.status == "converted" and missed:
            entry = entry._replace(status="left", reason="calls with its weights went to other kernels")
        if entry:
            counted.append(CountedEntry(*entry, reached, missed))
    return Report(counted)


def _entries(model: nn.Module) -> dict[nn.Module, Entry]:
    owners = {child: (owner, name) for owner in _modules(model).values() for name, child in owner.named_children()}
    # A mixer reads its filter's weights, even through a wrapper.
    mixer_of = {each: mixer for mixer in filter(mixers.is_mixer, model.modules()) for each in mixer.modules()}
    entries = {}
    for name, module in _convolutions(model):
        is_converted = _is_converted(module)
        # A converted layer that was lazy, or has been pruned or moved, may not suit the kernels after all.
        reason = (_why_not_depthwise(module) or _why_unsuited(module)) if is_converted else _obstacle(module)
        if not reason and (mixer := mixer_of.get(module)) is not None:
            is_converted = isinstance(mixer, mixers.ConvertedMixer)
            reason = mixers.why_unsupported(mixers.original(_class(mixer))) or mixers.why_bypassed(mixer)
        elif not reason and module in owners:
            owner, attribute = owners[module]
            reason = bytecode.why_bypassed(type(owner), attribute)
        status: _Status = "left" if reason else "converted" if is_converted else "convertible"
        entries[module] = Entry(name, type(module).__name__, status, reason)
    return entries


def _modules(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; give a torch.nn.Module")
    return dict(model.named_modules())


def _convolutions(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in _modules(model).items() if isinstance(module, _ConvNd)]


def _is_lazy(module: Any) -> bool:
    return isinstance(module, LazyModuleMixin) and module.cls_to_become is not None


def _class(module: Any) -> Any:
    """The class that decides how the module computes: for a lazy one, the class that it will take."""
    return module.cls_to_become if _is_lazy(module) else parametrize.type_before_parametrizations(module)


def _is_converted(module: Any) -> bool:
    return issubclass(_class(module), modules.Converted) or tracing.is_attached(module)


def _set_class(module: Any, cls: type) -> None:
    # Accelerate's hooks keep the method that they wrap in an attribute.
    kept = [name for name, value in vars(module).items() if getattr(value, "__func__", None) is type(module).forward]
    if _is_lazy(module):
        module.cls_to_become = cls
    elif parametrize.is_parametrized(module):
        # The injected class holds the parametrized tensors' properties. Copies of the module share it, so it is remade.
        module.__class__ = type(type(module).__name__, (cls,), dict(vars(type(module))))
    else:
        module.__class__ = cls
    vars(module).update(dict.fromkeys(kept, MethodType(type(module).forward, module)))


def _why_not_depthwise(module: Any) -> str:
    groups = module.groups
    if groups == 1:
        return "not depthwise: groups is 1"
    may_fit = _is_lazy(module) and not module.in_channels
    if may_fit or groups == module.in_channels or (module.transposed and groups == module.out_channels):
        return ""
    return f"not depthwise: {groups} groups for {module.in_channels} input channels"


def _why_unsuited(module: Any) -> str:
    # Not `module.weight`, since reading it runs any parametrization, and spectral_norm's has side effects.
    for parameter in module.parameters():
        if parameter.is_complex():
            return f"it has {parameter.dtype} parameters"
        if not modules.is_supported(parameter.device):
            return f"it is on {parameter.device}, and the kernels are for the CPU and NVIDIA GPUs"
    return ""


def _obstacle(module: Any) -> str:
    """Why a module is left as it is, or nothing."""
    cls = _class(module)
    if not issubclass(cls, tuple(classes.CONVERTED)):
        return "it is none of torch.nn's Conv and ConvTranspose classes"
    if reason := _why_not_depthwise(module):
        return reason
    if cls.__module__.startswith("torch.ao.") or getattr(module, "qconfig", None) is not None:
        return "torch.ao.quantization finds it by its exact class"
    if reason := _why_unsuited(module):
        return reason
    if not classes.would_reach_kernels(cls):
        return f"{cls.__name__} convolves in its own way, without its base class's forward or _conv_forward"
    try:
        classes.converted(cls)
    except TypeError as error:
        return f"{cls.__name__} cannot be subclassed: {error}"
    return ""
