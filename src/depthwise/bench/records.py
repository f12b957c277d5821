"""What the benchmark found."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from depthwise.bench.layer import Layer

# The calls of a training step. The last two are its backward pass.
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = PASSES = ("forward", "input_gradient", "weight_gradient")
# This is one call for all the gradients.
BOTH = "both"
SMALL_FILTER_TAPS = 25


@dataclass(frozen=True)
class PeerTime:
    seconds: float
    # Our time with allocation counted as it is for this peer.
    own_seconds: float
    # How the peer was run.
    note: str
    # With `Settings.backward`, the seconds of each of `PASSES`.
    passes: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        return self.seconds / self.own_seconds


@dataclass(frozen=True)
class Measurement:
    """One layer's check and times. A wrong result is not timed."""

    schedule: str
    error_ratio: float
    seconds: float | None = None
    peers: dict[str, PeerTime] = field(default_factory=dict)
    # Why each other peer has no time.
    absent: dict[str, str] = field(default_factory=dict)
    # With `Settings.backward`, the seconds of each of `PASSES`; `seconds` is then that of one call for both gradients.
    passes: dict[str, float] = field(default_factory=dict)

    @property
    def correct(self) -> bool:
        return self.error_ratio <= 1


@dataclass(frozen=True)
class Record:
    layer: Layer
    measurement: Measurement
    bytes_moved: int
    multiply_adds: int
    # The least time in which the device can move those bytes, and do those multiply-adds.
    memory_seconds: float
    arithmetic_seconds: float
    is_backward: bool = False

    @property
    def floor_seconds(self) -> float:
        return max(self.memory_seconds, self.arithmetic_seconds)

    @property
    def figures(self) -> dict[str, float | None]:
        """The figures that have a geometric mean over layers, apart from each peer's speed-up."""
        seconds, peers = self.measurement.seconds, self.measurement.peers
        return {
            "time_us": seconds * 1e6 if seconds else None,
            "gb_per_s": self.bytes_moved / seconds / 1e9 if seconds else None,
            "floor_share": self.floor_seconds / seconds if seconds else None,
            "speedup_over_fastest": min((peer.speedup for peer in peers.values()), default=None),
            **(self._training_figures if self.is_backward else {}),
        }

    @property
    def _training_figures(self) -> dict[str, float | None]:
        own = _microseconds(self.measurement.passes, self.measurement.seconds)
        peers = [_microseconds(peer.passes, peer.seconds) for peer in self.measurement.peers.values()]
        ratios = (peer["forward_backward_us"] / own["forward_backward_us"] for peer in peers)
        names = (*(f"{name}_us" for name in PASSES), "forward_backward_us")
        return {**{name: own.get(name) for name in names}, "forward_backward_speedup": min(ratios, default=None)}

    def as_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold."""
        layer, measurement = self.layer, self.measurement
        return {
            "name": layer.name,
            "size": layer.size,
            "channels": layer.channels,
            "filter": layer.filter,
            "stride": layer.stride,
            "dilation": layer.dilation,
            "padding": layer.padding,
            "multiplier": layer.multiplier,
            "activation": layer.activation.name,
            "schedule": measurement.schedule,
            "correct": measurement.correct,
            "error_ratio": measurement.error_ratio if math.isfinite(measurement.error_ratio) else None,
            "bytes": self.bytes_moved,
            "multiply_adds": self.multiply_adds,
            "floor_us": self.floor_seconds * 1e6,
            "bound": "memory" if self.memory_seconds >= self.arithmetic_seconds else "arithmetic",
            **self.figures,
            "peers": {
                name: {
                    "time_us": peer.seconds * 1e6,
                    "own_time_us": peer.own_seconds * 1e6,
                    "speedup": peer.speedup,
                    "note": peer.note,
                    **_microseconds(peer.passes, peer.seconds),
                }
                for name, peer in measurement.peers.items()
            },
            "absent": measurement.absent,
        }


def _microseconds(passes: dict[str, float], backward: float | None) -> dict[str, float]:
    if not (passes and backward):
        return {}
    times = passes | {"forward_backward": passes[FORWARD] + backward}
    return {f"{name}_us": seconds * 1e6 for name, seconds in times.items()}


def worst_layer(records: Sequence[Record], figure: str = "speedup_over_fastest") -> tuple[str, float] | None:
    """The name of the layer where a figure is least, and its value there."""
    values = [(record.layer.name, value) for record in records if (value := record.figures[figure])]
    return min(values, key=lambda each: each[1], default=None)


def by_filter_size(records: Sequence[Record]) -> dict[str, list[Record]]:
    """XNNPACK has fast 8-bit kernels only for small filters with multiplier 1, so the rest are reported apart."""
    groups: dict[str, list[Record]] = {"small_filters": [], "other_layers": []}
    for record in records:
        is_small = record.layer.taps <= SMALL_FILTER_TAPS and record.layer.multiplier == 1
        groups["small_filters" if is_small else "other_layers"].append(record)
    return {name: group for name, group in groups.items() if group}


def geometric_means(records: Sequence[Record]) -> dict[str, Any]:
    """The mean of each figure, and under "speedup" each peer's, over the layers that have it."""
    figures: dict[str, list[float]] = {}
    speedups: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.figures.items():
            figures.setdefault(name, []).extend([value] if value else [])
        for name, peer in record.measurement.peers.items():
            speedups.setdefault(name, []).append(peer.speedup)
    return {
        **{name: statistics.geometric_mean(values) if values else None for name, values in figures.items()},
        "speedup": {name: statistics.geometric_mean(values) for name, values in speedups.items()},
    }
