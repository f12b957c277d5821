"""Simulates the inner loops of the kernels that Arm processors get, with llvm-mca 17 or later. Nothing is measured.

    python benchmarks/neon.py [--mca llvm-mca-19] [--cpu cortex-a76] [--dtype int8] [--layer k3] [--show]

A kernel's inner loop is its innermost one with the most multiply-adds. The loop's bound is the time that its
multiply-adds alone, or its loads alone, would take, whichever is longer. A second, longer bound also counts the
loop's other vector arithmetic, which converts and requantizes. Every load hits the L1 cache.
"""

import argparse
import functools
import re
import statistics
import subprocess
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import llvmlite.binding as llvm
import sweep_cases

from depthwise import Activation, bench
from depthwise.kernels.network.cpu_dense import CpuDense
from depthwise.kernels.network.dense import DenseLayer
from depthwise.printers import print_kernel
from depthwise.runtimes.native import jit
from depthwise.selection import heuristics

TRIPLE = "aarch64-unknown-linux-gnu"
# Each processor's features, and the model that simulates it. LLVM times an A76 as an A57, but its pipeline is the N1's.
PROCESSORS = {
    "cortex-a53": ((), "cortex-a53"),
    "cortex-a76": (("dotprod",), "neoverse-n1"),
    "neoverse-n1": (("dotprod",), "neoverse-n1"),
}
DTYPES = ("float32", "float16", "int8")
# The pixels, channels and filters of some of MobileNetV2's pointwise layers.
POINTWISE = ((56 * 56, 24, 144), (56 * 56, 144, 24), (14 * 14, 96, 576), (7 * 7, 960, 160))
_MULTIPLY_ADD = re.compile(r"(fmla|mla|sdot|[su]mlal2?)\tv")
_ARITHMETIC = re.compile(r"(?!mov|ld|st|dup)\w+\tv")
_LOAD = re.compile(r"ld\w+\t[{bhsdq]")
_STORE = re.compile(r"st\w+\t(?!.*Spill)")
_VECTOR_ON_STACK = re.compile(r"(ld|st)\w+\t[{dq].*(Spill|Reload)")
_TURNS = 50


class Figures(NamedTuple):
    cycles: float
    bound: float
    longer_bound: float
    multiply_adds: int
    spills: int  # stores of vector registers to the stack, and loads from it

    @property
    def share(self):
        return self.bound / self.cycles


def target_of(cpu):
    return jit.target_of("aarch64", cpu, PROCESSORS[cpu][0])


def layers(dtype, target):
    """Yield each layer's kind, its name, and a function that chooses its kernel."""
    for layer in bench.NETWORKS["suite"]:
        problem = sweep_cases.Case(layer.name, dtype, "NHWC", "taps", 1).problem
        yield "depthwise", layer.name, lambda problem=problem: heuristics.choose(problem, target)
    scaled = sweep_cases.Case(bench.NETWORKS["suite"][0].name, dtype, "NHWC", "taps", 1).problem
    how = {"scaling": scaled.scaling, "weight_dtype": "int8"} if scaled.scaling else {"activation": Activation("relu6")}
    for pixels, channels, filters in POINTWISE:
        layer = DenseLayer(dtype, channels, filters, **how)
        name = f"pointwise_{pixels}x{channels}x{filters}"
        yield "pointwise", name, lambda layer=layer, pixels=pixels: CpuDense.chosen(target, layer, pixels)


def assembly(recipe, cpu):
    """Its comments say which loop each block is in, and which accesses are spills."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=cpu, opt=2, jit=True)
    machine.set_asm_verbosity(True)
    return machine.emit_assembly(llvm.parse_assembly(print_kernel(recipe.build(), "llvm", recipe.target)))


def inner_loop(text):
    """Return the instructions of a turn away from the image's edges: the shortest with all the work and no prefetch."""
    blocks = re.split(r"\n(?=\.LBB\d+_\d+:|// %bb\.\d+:)", text)
    labels = [block.partition(":")[0] for block in blocks]
    code = [re.findall(r"^\t([a-z].*)", block, re.MULTILINE) for block in blocks]

    def work(lines):
        return _count(_MULTIPLY_ADD, lines), _count(_STORE, lines), -len(lines)

    @functools.cache
    def rest_of_turn(header, place):
        following = {labels.index(label) for line in code[place] for label in re.findall(r"\.LBB\w+", line)}
        if not code[place] or not code[place][-1].startswith("b\t"):
            following.add(place + 1)
        inside = [each for each in following if f"in Loop: Header={labels[header][2:]} " in blocks[each]]
        rests = [*filter(None, (rest_of_turn(header, each) for each in inside)), *[[]] * (header in following)]
        return code[place] + max(rests, key=work) if rests else None

    turns = [rest_of_turn(place, place) for place, block in enumerate(blocks) if "Inner Loop Header" in block]
    return max(filter(None, turns), key=work)


def _count(pattern, lines):
    return sum(bool(pattern.match(line)) for line in lines)


def spills(loop):
    return _count(_VECTOR_ON_STACK, loop)


def needed_loads(loop):
    """Leave out reloads of spills and repeated loads of one address, which would make the bound easier to reach."""
    addresses = set()
    for line in loop:
        if written := re.match(r"(?!st|cmp)\w+\t(x\d+)(?:, (x\d+), \[)?", line):
            addresses = {each for each in addresses if not set(re.findall(r"x\d+", each)) & set(written.groups())}
        elif _LOAD.match(line) and "Reload" not in line and (address := line[line.index("[") :]) not in addresses:
            if address.endswith("]"):  # otherwise the load moves its own pointer
                addresses.add(address)
            yield line


def simulate(loop, cpu, mca):
    multiply_adds = list(filter(_MULTIPLY_ADD.match, loop))
    parts = (loop, multiply_adds, needed_loads(loop), filter(_ARITHMETIC.match, loop))
    regions = "".join("\n".join(["# LLVM-MCA-BEGIN", *part, "# LLVM-MCA-END\n"]) for part in parts)
    command = [mca, f"-mtriple={TRIPLE}", f"-mcpu={PROCESSORS[cpu][1]}", f"-iterations={_TURNS}"]
    command += ["-instruction-info=false", "-resource-pressure=false"]
    report = subprocess.run(command, input=regions, stdout=subprocess.PIPE, text=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _TURNS
    alone = [float(each) for each in re.findall(r"Block RThroughput: ([\d.]+)", report)[1:]]
    return Figures(cycles, max(alone[:2]), max(alone), len(multiply_adds), spills(loop))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    parser.add_argument("--cpu", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--layer", default="", help="a regular expression for the layers' names")
    parser.add_argument("--show", action="store_true", help="print each loop")
    options = parser.parse_args()
    version = re.search(r"version (\d+)", subprocess.check_output([options.mca, "--version"], text=True))[1]
    if int(version) < 17:
        parser.error(f"{options.mca} is version {version}, which has no model of the N1; give 17 or later with --mca")
    for cpu, dtype in product(options.cpu, options.dtype):
        print(f"\n{cpu}, {dtype}: simulated by llvm-mca {version}")
        print(f"{'layer':32}{'multiply-adds':>14}{'cycles':>8}{'of bound':>10}{'of longer':>11}{'spills':>8}  tile")
        by_kind = defaultdict(list)
        for kind, name, choose in layers(dtype, target_of(cpu)):
            if re.search(options.layer, name):
                loop = inner_loop(assembly(recipe := choose(), cpu))
                by_kind[kind].append(each := simulate(loop, cpu, options.mca))
                tile = recipe.schedule if kind == "depthwise" else f"{recipe.tile} pixels × {recipe.vectors} vectors"
                shares = f"{each.share:10.0%}{each.longer_bound / each.cycles:11.0%}"
                print(f"{name:32}{each.multiply_adds:14}{each.cycles:8.1f}{shares}{each.spills:8}  {tile}")
                if options.show:
                    print(*loop, sep="\n")
        for kind, figures in by_kind.items():
            shares, spilling = [each.share for each in figures], sum(each.spills > 0 for each in figures)
            longer = statistics.geometric_mean(each.longer_bound / each.cycles for each in figures)
            print(
                f"{kind}, simulated: {statistics.geometric_mean(shares):.0%} of the bound ({min(shares):.0%} at worst) "
                f"and {longer:.0%} of the longer one; {spilling} of {len(figures)} loops spill"
            )


if __name__ == "__main__":
    main()
