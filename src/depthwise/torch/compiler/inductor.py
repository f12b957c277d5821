"""Hands a graph to Inductor, and tells it about the fused operators. PyTorch has only private names for this."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config, ir, lowering
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true, sym_eq

from depthwise.torch.compiler import calls, nodes
from depthwise.torch.fused import barrier, operators
from depthwise.torch.geometry import strides_of

# PyTorch caches a compiled graph on disk only if it is told what the functions in it depend on.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_CACHEABLE = {f"{each.__module__}.{each.__name__}": _VERSION for each in (calls.layer, calls.transposed_layer)}
# Inductor counts a layer as small if neither side has more channels than this.
_SMALL_LAYER = 64

_compilers: list[Any] = []


def compiler(mode: str | None, options: dict[str, Any] | None) -> Any:
    """Return the compiler that plain `torch.compile` would use with these arguments."""
    made = torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]
    key = "unsafe_marked_cacheable_functions"
    made.config[key] = {**made.config.get(key, getattr(config, key)), **_CACHEABLE}
    if made not in _compilers:
        _compilers.append(made)
    return made


def reset() -> None:
    """Free the CUDA graphs that the compilers hold."""
    while _compilers:
        _compilers.pop().reset()


def prefers_channels_last(module: fx.GraphModule, compiler: Any) -> bool:
    """Say whether Inductor will run the graph's other convolutions in channels_last, whatever format they were given.

    The depthwise layers between them should then do the same. This follows `GraphLowering.decide_layout_opt`, which
    needs a later form of the graph. A wrong guess changes no result.
    """
    if not compiler.config.get("layout_optimization", config.layout_optimization):
        return False
    found = [call for node in nodes.all_nodes(module) if (call := nodes.as_convolution(node))]
    layers = [tuple(map(nodes.value_of, (call.input, call.weight, call.groups))) for call in found]
    dense = [(x, w, groups) for x, w, groups in layers if w.ndim == 4 and groups is not None]
    dense = [(x, w, groups) for x, w, groups in dense if w.shape[1] != 1 or groups == 1]
    if all(x.device.type == "cpu" for x, _, _ in dense):
        return bool(dense) and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]
    return not (
        any(has_free_symbols((x, w)) or groups > 1 for x, w, groups in dense)
        or any(2 * w.shape[0] <= w.shape[1] and w.shape[2] > 1 for _, w, _ in dense)
        or all(max(w.shape[:2]) <= _SMALL_LAYER for _, w, _ in dense)
    )


def _constrain(node: Any, *arguments: Any) -> tuple[list[Any], dict[str, Any]]:
    """Ask for images in the format in which the kernel works, and for other tensors as they were traced.

    A copy in the graph would do the same, but Inductor would make it even where it had chosen that format itself.
    """
    names = [each.name for each in node.target._schema.arguments]
    channels_last, constrained = arguments[names.index("channels_last")], []
    for name, argument, traced in zip(names, arguments, node.args, strict=True):
        if isinstance(argument, ir.IRNode):
            value = traced.meta["val"]
            strides = strides_of(value.shape, channels_last) if name in operators.IMAGES else value.stride()
            is_view = isinstance(getattr(argument, "data", None), ir.BaseView)
            if is_view and statically_known_true(sym_eq(value.stride(), tuple(strides))):
                # A copy of the view would have loops of another shape, which Inductor cannot fuse with a reduction.
                argument.realize()
            argument = ir.ExternKernel.require_exact_strides(argument, strides)
        constrained.append(argument)
    return constrained, {}


def _concatenate(vectors: list[Any]) -> Any:
    """Have each vector's kernel write into its part of one buffer. Inductor fuses nothing across such a buffer."""
    return ir.TensorBox(ir.ConcatKernel.create(vectors, 0))


lowering.register_lowering(barrier.BARRIER, type_promotion_kind=None)(_concatenate)
for _operator in (operators.CONVOLUTION, operators.GRADIENTS):
    lowering.make_fallback(_operator, _constrain, warn=False)  # type: ignore[no-untyped-call]
