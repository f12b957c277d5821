"""Exports a model as a bundle: a folder that runs it on a CPU from C, or from Python with NumPy alone."""
