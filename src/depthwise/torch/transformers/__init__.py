"""Moves the causal convolutions of transformers' language models to this library's kernels.

Such a layer, which transformers calls a mixer, holds an `nn.Conv1d` and never calls it. It passes the weights to
functions of its own file. Nothing here imports transformers before a model of it is met.
"""
