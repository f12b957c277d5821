"""Names the function that is applied to each sum. Its arithmetic is in `kernels/common/activations.py`."""

import math
from dataclasses import dataclass
from numbers import Real

from depthwise.errors import ArgumentError, ArgumentTypeError

# Each activation's parameters and their defaults; None marks a required one.
PARAMETERS: dict[str, dict[str, float | None]] = {
    "identity": {},
    "relu": {},
    "relu6": {},
    "bounded_relu": {"upper": None},
    "clamp": {"lower": -math.inf, "upper": math.inf},
    "leaky_relu": {"slope": 0.01},
    "softplus": {},
    "elu": {"alpha": 1.0},
    "sigmoid": {},
    "tanh": {"a": 1.0, "b": 1.0},
    "abs": {},
    "square": {},
    "sqrt": {},
    "linear": {"a": 1.0, "b": 0.0},
    "hard_swish": {},
    "hard_sigmoid": {"alpha": 1 / 6, "beta": 0.5},
    "silu": {},
    "gelu": {},
    "gelu_tanh": {},
}
_ALIASES = {"swish": "silu", "gelu_erf": "gelu", "hardswish": "hard_swish", "hardsigmoid": "hard_sigmoid"}


@dataclass(frozen=True, init=False, repr=False)
class Activation:
    """An activation with named parameters, such as `Activation("leaky_relu", slope=0.1)`."""

    name: str
    parameters: tuple[tuple[str, float], ...]

    def __init__(self, name: str, **parameters: float) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"activation is {name!r}; give a name such as 'relu', or a dw.Activation")
        known = _ALIASES.get(name.lower(), name.lower())
        if known not in PARAMETERS:
            raise ArgumentError(f"activation is {name!r}; choose one of {', '.join(PARAMETERS)}")
        defaults = PARAMETERS[known]
        if unknown := sorted(parameters.keys() - defaults.keys()):
            takes = " and ".join(defaults) or "none"
            raise ArgumentError(f"activation {known!r} has no parameter {unknown[0]!r}; it takes {takes}")
        values = {key: _number(known, key, parameters.get(key, value)) for key, value in defaults.items()}
        lower = values.get("lower", 0.0)
        if values.get("upper", math.inf) < lower:
            raise ArgumentError(f"activation {known!r} has upper={values['upper']}; it must be at least {lower}")
        object.__setattr__(self, "name", known)
        object.__setattr__(self, "parameters", tuple(values.items()))

    def __getitem__(self, parameter: str) -> float:
        return dict(self.parameters)[parameter]

    def __repr__(self) -> str:
        return f"Activation({self.name!r}{''.join(f', {key}={value!r}' for key, value in self.parameters)})"


def _number(name: str, key: str, value: object) -> float:
    if value is None:
        raise ArgumentError(f"activation {name!r} needs a value for {key}: dw.Activation({name!r}, {key}=...)")
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ArgumentTypeError(f"activation {name!r} has {key}={value!r}; it must be a number")
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    is_bound = key in ("lower", "upper")
    if math.isnan(number) or (math.isinf(number) and not is_bound):
        raise ArgumentError(f"activation {name!r} has {key}={value!r}; it must be a finite number")
    return number


IDENTITY = Activation("identity")


def parse(activation: "str | Activation | None") -> Activation:
    if activation is None:
        return IDENTITY
    return activation if isinstance(activation, Activation) else Activation(activation)
