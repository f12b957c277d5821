"""8-bit arithmetic in C-like languages, on 32-bit words: in inline PTX where that is taken, else in plain shifts."""

from collections.abc import Sequence

from depthwise.dtypes import QUANTIZED, limits

_PTX_TYPES = {"int8": "s", "uint8": "u"}


def join_bytes(sources: Sequence[tuple[str, int]]) -> str:
    """A word that begins with the given bytes, each of a word and a place in it."""
    words = list(dict.fromkeys(word for word, _ in sources))
    first = sources[0][1]
    if len(words) == 1 and all(place == first + index for index, (_, place) in enumerate(sources)):
        return f"({words[0]} >> {8 * first})" if first else words[0]
    if len(words) > 2:
        halves = [sources[:2], sources[2:]]
        joined = [
            half if len({word for word, _ in half}) == 1 else [(join_bytes(half), i) for i in (0, 1)] for half in halves
        ]
        return join_bytes([*joined[0], *joined[1]])
    selector = sum((4 * words.index(word) + place) << 4 * index for index, (word, place) in enumerate(sources))
    return f"permute_bytes({words[0]}, {words[-1]}, 0x{selector:04x}u)"


def _ptx(kind: str, instruction: str, *operands: str) -> str:
    inputs = ", ".join(f'"r"({operand})' for operand in operands)
    return f'{kind} word; asm("{instruction}" : "=r"(word) : {inputs}); return word;'


def integer_helpers(prefix: str, multiply_high: str, has_ptx: bool) -> dict[str, str]:
    """Definitions by name, for a `Dialect`."""
    helpers: dict[str, str] = {}

    def define(kind: str, name: str, parameters: str, body: str) -> None:
        helpers[name] = f"{prefix} {kind} {name}({parameters}) {{\n  {body}\n}}".lstrip()

    define("int", "multiply_high", "int a, int b", f"return {multiply_high}(a, b);")
    for scalar, kind in (("int8", "signed char"), ("uint8", "unsigned char"), ("int16", "short")):
        define("int", f"widen_{scalar}", "unsigned word", f"return ({kind})word;")
    picks = (
        f"((selector & {4 << 4 * i}u ? b : a) >> (selector >> {4 * i} & 3u) * 8 & 255u) << {8 * i}" for i in range(4)
    )
    permute = _ptx("unsigned", "prmt.b32 %0, %1, %2, %3;", "a", "b", "selector")
    portable = "return " + "\n    | ".join(picks) + ";"
    define("unsigned", "permute_bytes", "unsigned a, unsigned b, unsigned selector", permute if has_ptx else portable)
    for scalar in QUANTIZED:
        least, greatest = limits(scalar)
        form = f"cvt.pack.sat.{_PTX_TYPES[scalar]}8.s32.b32"
        packs = _ptx("unsigned", f"{{ .reg .b32 t; {form} t, %4, %3, 0; {form} %0, %2, %1, t; }}", *"abcd")
        clamps = (
            f"(unsigned)(min(max({name}, {least}), {greatest}) & 255) << {8 * i}" for i, name in enumerate("abcd")
        )
        portable = "return " + "\n    | ".join(clamps) + ";"
        define("unsigned", f"saturate_{scalar}", "int a, int b, int c, int d", packs if has_ptx else portable)
        if has_ptx:
            sign, parameters = _PTX_TYPES[scalar], "unsigned x, unsigned w, int total"
            for name, instruction in (("", "dp4a"), ("_low", "dp2a.lo"), ("_high", "dp2a.hi")):
                text = f"{instruction}.s32.{sign}32 %0, %1, %2, %3;"
                define("int", f"dot{name}_{scalar}", parameters, _ptx("int", text, "w", "x", "total"))
    return helpers
