"""Says what to compute, and validates the arguments that describe it."""
