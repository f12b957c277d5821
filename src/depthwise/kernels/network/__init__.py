"""The kernels of a network's other operators, for every back end."""
