"""The GPU schedules that compute y with its statistics, or both gradients, in one pass over memory."""
