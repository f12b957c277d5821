"""A convolution in one call: replayed if one like it was seen, else validated and run."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from depthwise import arrays
from depthwise.arguments import Layer, Spec
from depthwise.execution.calls import Call, choose_runtime
from depthwise.execution.replay import PROBES, Replay, remember
from depthwise.runtimes import Device

Options: TypeAlias = tuple[Any, ...]
# Validates the options against x, the weights and the bias.
Describe: TypeAlias = Callable[[Options, Spec, Spec, Spec | None], Layer]

_replays: dict[Hashable, Replay] = {}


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
