"""Finds the fastest of some kernels from noisy timings."""

from collections.abc import Callable, Hashable
from statistics import median
from typing import Generic, TypeAlias, TypeVar

from depthwise.errors import DeviceError

Runner = TypeVar("Runner", bound=Hashable)
# Gives the seconds of one call.
Timer: TypeAlias = Callable[[], float]

# After each heat, those within so much of the best go on, up to so many.
_HEATS = ((1.6, 32), (1.25, 12), (1.12, 6), (1.08, 4), (1.05, 3))
_FEWEST_PAIRS, _MOST_PAIRS = 3, 11
_LEAST_GAIN = 0.02


class Race(Generic[Runner]):
    def __init__(self, default: Runner, timer: Timer) -> None:
        self.default, self.timers = default, {default: timer}
        self.times: dict[Runner, list[float]] = {}

    def enter(self, runner: Runner, timer: Timer) -> None:
        self.timers[runner] = timer

    def measure(self, runner: Runner) -> None:
        """Time one candidate. One that fails drops out, unless it is the default."""
        try:
            seconds = self.timers[runner]()
        except DeviceError:
            if runner == self.default:
                raise
            del self.timers[runner]
            self.times.pop(runner, None)
        else:
            self.times.setdefault(runner, []).append(seconds)

    def _leaders(self, among: list[Runner], within: float, most: int) -> list[Runner]:
        # Noise only ever adds time.
        least = {runner: min(self.times[runner]) for runner in among if runner in self.times}
        ranked = sorted(least, key=least.__getitem__)
        return [runner for runner in ranked[:most] if least[runner] <= within * least[ranked[0]]]

    def heats(self, has_time: Callable[[], bool]) -> Runner:
        """Return the challenger. Candidates take turns, so that a noisy moment does not fall on one of them."""
        left = list(self.timers)
        for heat, (within, most) in enumerate(_HEATS):
            for runner in left:
                if len(self.times.get(runner, ())) <= heat and has_time():
                    self.measure(runner)
            left = self._leaders(left, within, most)
            if len(left) <= 1:
                break
        return left[0] if left else self.default

    def final(self, challenger: Runner, has_time: Callable[[], bool]) -> tuple[Runner, float, float]:
        """Return the winner, its seconds and the default's. The heats' times do not count, as they favour the lucky."""
        pair = list(dict.fromkeys((self.default, challenger)))
        times: dict[Runner, list[float]] = {runner: [] for runner in pair}
        for turn in range(_MOST_PAIRS):
            if turn >= _FEWEST_PAIRS and not has_time():
                break
            for runner in pair[:: -1 if turn % 2 else 1]:
                self.measure(runner)
                if runner not in self.timers:
                    return self.final(self.default, has_time)
                times[runner].append(self.times[runner][-1])
        ratios = [ours / theirs for ours, theirs in zip(times[self.default], times[challenger], strict=True)]
        gain, default = median(ratios), median(times[self.default])
        # About two standard errors of the median.
        noise = 3.7 * median(abs(ratio - gain) for ratio in ratios) / len(ratios) ** 0.5
        if gain > 1 + max(_LEAST_GAIN, noise):
            return challenger, default / gain, default
        return self.default, default, default
