"""The schedules that run on every device."""
