"""Check and time a layer's gradients, and the forward call that goes with them in training."""
