"""The entries of the list that `autotune` yields. Users' pickles name this module, and `efforts`."""

from typing import NamedTuple, Self

from depthwise.kernels import Schedule
from depthwise.problem.layer import Problem
from depthwise.selection.entries import Winner
from depthwise.tuning.efforts import Effort


class Result(NamedTuple):
    """What tuning found for one problem on one device."""

    problem: Problem
    effort: Effort
    schedule: Schedule
    best_us: float
    default_us: float
    batch: int  # at which those were measured
    candidates: int  # that were timed
    was_stored: bool = False

    @classmethod
    def from_store(cls, problem: Problem, winner: Winner) -> Self:
        figures = winner.best_us, winner.default_us, winner.batch, winner.candidates
        return cls(problem, Effort(winner.effort, winner.budget), winner.schedule, *figures, was_stored=True)

    @property
    def winner(self) -> Winner:
        """Return the part that is stored under the problem's key."""
        return Winner(*self.effort, self.schedule, self.best_us, self.default_us, self.batch, self.candidates)

    @property
    def gain(self) -> float:
        return self.default_us / self.best_us
