"""Holds the schedules for CPUs."""
