"""An 8-bit layer to test. Its results must equal the reference's."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from cases import Case, on_host

import depthwise as dw
from depthwise import dtypes, reference
from depthwise.problem import folding

# Kinds of scale and data, each hard in its own way.
REGIMES = ("usual", "large_ratios", "tiny_ratios", "dead_channels", "ties", "huge_sums", "mixed_ratios")
# Where sums must be small, lest every output saturate.
_SMALL_SUMS = ("large_ratios", "ties", "mixed_ratios")


def uniform(rng, dtype, shape=None):
    return rng.integers(*dtypes.limits(dtype), shape, dtype, endpoint=True)


@dataclass(frozen=True)
class QuantizedCase(Case):
    dtype: str = "int8"
    weight_dtype: str = "int8"
    regime: str = "usual"
    rounding: str = "tflite"
    # Chooses the scales and zero points.
    variant: int = 0

    @classmethod
    def like(cls, case, rng, **changes):
        """A float case's geometry, with random types and quantization."""
        drawn = {
            "dtype": rng.choice(dtypes.QUANTIZED),
            "weight_dtype": rng.choice(["int8", "int8", "uint8"]),
            "regime": rng.choice(["usual"] * 3 + list(REGIMES)),
            "rounding": rng.choice(["tflite"] * 3 + ["onnx"]),
            "variant": rng.randrange(1000),
        }
        return cls(**{each.name: getattr(case, each.name) for each in fields(Case)} | drawn | changes)

    @property
    def filters(self):
        return self.channels * self.multiplier

    @property
    def terms(self):
        return math.prod(self.taps[-self.rank :])

    @cached_property
    def quant(self):
        rng, count = np.random.default_rng(self.variant), self.filters
        ratios = {
            "large_ratios": np.exp(rng.uniform(-3, 9, count)),
            "tiny_ratios": np.exp(rng.uniform(-26, -15, count)),
            "mixed_ratios": np.exp(rng.uniform(-1, 5, count)) * np.resize([2.0**-26, 1], count),
            "ties": 0.5 ** rng.integers(1, 5, count),
            "huge_sums": 2.0 ** rng.uniform(-26, -25, count),
        }.get(self.regime, np.exp(rng.uniform(-1, 1, count)) / (150 * math.sqrt(self.terms)))
        if self.regime == "dead_channels":
            ratios[::3] = 1e-8
        # Converters make int8 weights symmetric, and only weights that fit in int8 can be summed in fours.
        is_symmetric = self.weight_dtype == "int8" and self.variant % 4 < 3
        weight_zero = 0 if is_symmetric else uniform(rng, self.weight_dtype)
        least = dtypes.limits(self.dtype)[0]
        output_zero = (least + 128, least, uniform(rng, self.dtype))[self.variant % 3]
        weights = (ratios if self.variant % 5 < 4 else ratios[-1], weight_zero)
        return dw.Quant((1 / 16, uniform(rng, self.dtype)), weights, (1 / 16, output_zero), self.rounding)

    @property
    def options(self):
        return super().options | {"quant": self.quant}

    def _values(self, rng, dtype, shape, zero):
        if self.regime not in _SMALL_SUMS:
            return uniform(rng, dtype, shape)
        return (zero + rng.integers(-2, 3, shape)).clip(*dtypes.limits(dtype)).astype(dtype)

    def parameters(self, seed=0):
        rng = np.random.default_rng([seed, 1])
        w = self._values(rng, self.weight_dtype, (*self.taps[-self.rank :], self.filters), self.quant.weights[1][0])
        largest = 2**31 - 1 - self.terms * 255**2
        bound = largest if self.regime == "tiny_ratios" else 3 if self.regime in _SMALL_SUMS else 9000
        bias = rng.integers(-bound, bound, self.filters)
        if self.regime in ("huge_sums", "dead_channels"):
            step = 1 if self.regime == "huge_sums" else 3
            bias[::step] = rng.choice([-largest, largest], bias[::step].size)
        if self.regime in ("tiny_ratios", "huge_sums", "mixed_ratios"):
            # Where a ratio is tiny, the products decide the result only if the bias lies at a rounding boundary.
            ratios = np.array(self.quant.weights[0])
            boundaries = (np.trunc(bias * ratios) - np.copysign(0.5, bias)) / ratios
            bias = np.where((ratios < 1e-5) & (abs(boundaries) < largest), boundaries.round(), bias)
        return w, bias.astype(np.int32) if self.has_bias else None

    def operands(self, seed=0):
        x = self._values(np.random.default_rng(seed), self.dtype, self.shape, self.quant.input[1])
        return x, *self.parameters(seed)

    def folded(self, problem, seed=0):
        w, bias = self.parameters(seed)
        return folding.fold(problem, self.quant, w.reshape(-1, *w.shape[-2:]), bias)

    def expected(self, x, w, bias=None, quant=None):
        options = self._reference_options | {"ceil_mode": self.ceil_mode, "activation": self.activation}
        w = w if self.rank > 1 else w[None]
        y = reference.quantized_conv2d(self._with_rows(x), w, bias, quant or self.quant, **options)
        return y if self.rank > 1 else y.squeeze(1 if self.is_channels_last else 2)

    def blank(self, shape):
        return np.full(shape, 77, self.dtype)

    def check(self, result, expected, note=""):
        np.testing.assert_array_equal(on_host(result), expected, f"{self} {note}", strict=True)
