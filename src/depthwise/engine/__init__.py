"""Runs a validated layer on arrays: compiles, moves what must be moved, launches and remembers how."""
