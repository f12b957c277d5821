"""Holds the recipes that are not tied to one kind of device."""
