"""How hard the tuner tries."""

import math
from numbers import Real
from typing import Any, NamedTuple

from depthwise.errors import ArgumentError, ArgumentTypeError


class Level(NamedTuple):
    candidates: int  # the most that are compiled
    within: float  # a plausible candidate's estimated cost, over the least
    seconds: float


# Their names are part of the stored format, in `selection.entries`.
LEVELS = {"rapid": Level(12, 2.0, 2.4), "normal": Level(40, 3.0, 10.0), "exhaustive": Level(104, 4.0, 60.0)}


class Effort(NamedTuple):
    name: str
    seconds: float

    @property
    def level(self) -> Level:
        return LEVELS[self.name]

    def covers(self, other: "Effort") -> bool:
        """Say whether tuning with the other effort would add nothing.

        One that was given less time may have been cut.
        """
        needed = min(other.seconds, other.level.seconds) if self.name != other.name else other.seconds
        return self.level.candidates >= other.level.candidates and self.seconds >= needed


def parse(tune: Any, budget: Any) -> Effort | None:
    """Return the effort that the arguments ask for, or None for "off"."""
    if not isinstance(tune, str) or tune not in ("off", *LEVELS):
        raise ArgumentError(f"tune is {tune!r}; choose 'off', {', '.join(map(repr, LEVELS))}")
    if budget is not None:
        if not isinstance(budget, Real) or isinstance(budget, bool):
            raise ArgumentTypeError(f"budget is {budget!r}; give a number of seconds, or None")
        if not 0 < float(budget) < math.inf:
            raise ArgumentError(f"budget is {budget!r}; give a positive, finite number of seconds")
    return None if tune == "off" else Effort(tune, LEVELS[tune].seconds if budget is None else float(budget))
