"""The schedules for GPUs."""
