"""What every peer needs."""

import math

from depthwise.activation import Activation
from depthwise.bench.peers import UnavailableError
from depthwise.bench.workload import Workload
from depthwise.dtypes import HostArray
from depthwise.problem.layer import Layout


def clamp_bounds(activation: Activation) -> tuple[float, float] | None:
    """The bounds of an activation that is a clamp, as those fused in model files are; None for identity."""
    match activation.name:
        case "identity":
            return None
        case "relu":
            return 0.0, math.inf
        case "relu6":
            return 0.0, 6.0
        case "clamp":
            return activation["lower"], activation["upper"]
    raise UnavailableError(f"it is not compared on layers with {activation.name}")


def require_match(workload: Workload, outputs: HostArray, layout: Layout) -> None:
    if not workload.roughly_matches(outputs, layout):
        raise UnavailableError("its result differs from the reference")
