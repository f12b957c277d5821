"""Why a reader leaves a layer out. Each follows a count, as in "13 with quantized weights"."""

QUANTIZED = "with quantized weights (use the float model)"
COMPUTED_WEIGHTS = "with weights that are computed at run time"
UNKNOWN_SIZE = "with no fixed height and width (export the model with a fixed input size)"
UNKNOWN_ACTIVATION = "with an activation that cannot be fused"
THREE_DIMENSIONS = "with more than two spatial axes"
