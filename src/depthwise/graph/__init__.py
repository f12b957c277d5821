"""Whole networks: one graph form, the passes that simplify it, and the models that run it."""
