"""A convolution, or its weights' gradient, in one call: replayed if one like it was seen, else validated and run."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from depthwise import arrays
from depthwise.engine.calls import Call, choose_runtime
from depthwise.engine.gradient_calls import GradientCall, GradientReplay
from depthwise.engine.replay import PROBES, Replay, remember, table
from depthwise.problem.arguments import Layer, Spec
from depthwise.runtimes import Device

Options: TypeAlias = tuple[Any, ...]
# Validates the options against x, the weights and the bias.
Describe: TypeAlias = Callable[[Options, Spec, Spec, Spec | None], Layer]
# Validates the options against x and the result's gradient; also gives what the weights' gradient is to be.
DescribeGradient: TypeAlias = Callable[[Options, Spec, Spec], tuple[Layer, Spec]]

_replays: dict[Hashable, Replay] = table()
_gradient_replays: dict[Hashable, GradientReplay] = table()


def convolve(
    x: Any, w: Any, bias: Any, out: Any, describe: Describe, options: Options, device: str | Device | None
) -> Any:
    (x_facts, x_at), (w_facts, w_at) = PROBES[type(x)](x), PROBES[type(w)](w)
    (bias_facts, bias_at), (y_facts, y_at) = PROBES[type(bias)](bias), PROBES[type(out)](out)
    # Unlike the options themselves, their text is hashable and tells 1 from 1.0 and True.
    key = (describe, repr((options, device)), x_facts, w_facts, bias_facts, y_facts)
    replay = _replays.get(key)
    if replay and (result := replay.run(x, out, x_at, w_at, bias_at or w_at, y_at)) is not None:
        return result
    data, weights, biases = arrays.inspect_operands(x, w, bias)
    layer = describe(options, data.spec, weights.spec, biases.spec if biases else None)
    result, replay = Call(layer, choose_runtime(data, device), data).run(out, (weights, biases))
    remember(_replays, key, replay)
    return result


def correlate(x: Any, grad: Any, describe: DescribeGradient, options: Options, device: str | Device | None) -> Any:
    """The weights' gradient, or the pair of that and the bias's."""
    (x_facts, x_at), (grad_facts, grad_at) = PROBES[type(x)](x), PROBES[type(grad)](grad)
    key = (repr((options, device)), x_facts, grad_facts)
    if replay := _gradient_replays.get(key):
        return replay.run(x, x_at, grad_at)
    if isinstance(x, list | tuple):  # lists take the type of the array beside them
        grad_y = arrays.inspect(grad, "grad", "float64")
        data = arrays.inspect(x, "x", grad_y.dtype)
    else:
        data = arrays.inspect(x, "x", "float64")
        grad_y = arrays.inspect(grad, "grad", data.dtype)
    layer, w = describe(options, data.spec, grad_y.spec)
    call = GradientCall(layer, choose_runtime(data, device), data)
    biases = layer.problem.filters if layer.problem.bias_dtype else 0
    grad_w = data.kind.empty(data, *w)
    grad_bias = data.kind.empty(data, (biases,), w.dtype) if biases else None
    if done := call.run(grad_y, grad_w, grad_bias):
        remember(_gradient_replays, key, GradientReplay.of(done, data, grad_y, grad_w, biases))
    result = data.kind.deliver(grad_w, data)
    return (result, data.kind.deliver(grad_bias, data)) if grad_bias else result
