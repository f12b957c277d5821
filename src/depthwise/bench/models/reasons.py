"""Why a reader leaves a layer out. Each follows a count, as in "13 with more than two spatial axes"."""

QUANTIZED = "with a quantization other than 8-bit inputs, weights and outputs of fixed scales"
COMPUTED_WEIGHTS = "with weights that are computed at run time"
UNKNOWN_SIZE = "with no fixed height and width (export the model with a fixed input size)"
UNKNOWN_ACTIVATION = "with an activation that cannot be fused"
THREE_DIMENSIONS = "with more than two spatial axes"
