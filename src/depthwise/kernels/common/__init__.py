"""The parts that kernels for every device share."""
