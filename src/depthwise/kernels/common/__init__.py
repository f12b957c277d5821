"""Holds the parts that the kernels for every device share."""
