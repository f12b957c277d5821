"""Holds the schedules for GPUs."""
