"""Says what to compute, and validates the arguments that describe it."""

# Pickled tuning results find these records by the package's name.
from depthwise.problem.layer import Access, Axis, Problem, Scaling

__all__ = ["Access", "Axis", "Problem", "Scaling"]
