"""Runs a model, and counts for each layer the depthwise convolutions that reach the kernels and those that do not."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode


def _is_foreign_depthwise(name: str, arguments: dict[str, Any]) -> bool:
    """Return whether an operator of PyTorch, or of the `causal_conv1d` package, is a depthwise layer's forward pass."""
    if "conv" not in name or "backward" in name or "bwd" in name or "weight" not in arguments:
        return False
    if "causal_conv1d" in name:
        return True
    groups, shape = arguments.get("groups", 1), arguments["weight"].shape
    is_transposed = "transpose" in name or arguments.get("transposed", False)
    return bool(groups > 1 and (shape[1] == 1 or (is_transposed and shape[0] == groups)))


class Calls(TorchDispatchMode):
    """The calls of each module. A call outside every module, as in a backward pass, is not counted."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reached, self.missed = Counter[nn.Module](), Counter[nn.Module]()
        self._running: list[nn.Module] = []

    def enter(self, module: nn.Module, inputs: object) -> None:
        self._running.append(module)

    def leave(self, module: nn.Module, inputs: object, output: object) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._running and hasattr(func, "_schema"):
            arguments = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            if func.namespace == "depthwise":
                self.reached[self._layer(args)] += 1
            elif _is_foreign_depthwise(func.name(), arguments):
                self.missed[self._layer(args)] += 1
        return func(*args, **kwargs)

    def _layer(self, args: Any) -> nn.Module:
        """Return the convolution module whose weights the running module has given, or else the running module."""
        running = self._running[-1]
        given = {id(each if each._base is None else each._base) for each in args if isinstance(each, torch.Tensor)}
        children = [child for child in running.children() if isinstance(child, _ConvNd) and child.groups > 1]
        owners = [child for child in children if any(id(each) in given for each in child.parameters())]
        # Weights that were converted to another type cannot be told, but an only child needs no telling.
        is_plain = len(children) == 1 and not any(id(each) in given for each in running.parameters(recurse=False))
        return owners[0] if owners else children[0] if is_plain else running


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """A model that is training would otherwise update its batch norms' statistics."""
    kept = [
        (buffer, buffer.clone()) for buffer in model.buffers() if model.training and not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for buffer, values in kept:
            buffer.copy_(values)


def count_calls(model: nn.Module, run: Callable[[], object]) -> Calls:
    calls = Calls()
    with contextlib.ExitStack() as hooks, _keeping_buffers(model):
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(calls.enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(calls.leave, always_call=True))
        with torch.compiler.set_stance("force_eager"), calls:
            run()
    return calls
