"""Chooses among the schedules' candidates."""
