"""A depthwise layer together with the batch norms and activations on either side of it."""
