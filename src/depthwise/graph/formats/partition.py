"""Divides a file's operators between the generated kernels and the file's own runtime.

Stages take turns: the even ones are graphs, and the odd ones are handed over. Convolutions stay with the kernels, as
does what the other runtime would get wrong. Every operator runs in the earliest stage that it can, which gives the
fewest handed-over parts that this allows.
"""

import difflib
import importlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from depthwise.errors import ModelError
from depthwise.graph import support
from depthwise.graph.form import INPUT_TYPES, Graph, counted
from depthwise.graph.formats.files import MissingOperatorsError, printable, quoted
from depthwise.graph.formats.source import HandedOver, Key, Piece, Source, Variable
from depthwise.graph.operators import CONVOLUTIONS, LAYERS
from depthwise.graph.values import TensorInfo


class Stage(NamedTuple):
    part: Graph | HandedOver
    inputs: Sequence[Key]
    outputs: Sequence[Key]


class Pipeline(NamedTuple):
    """A model as stages that run in turn."""

    stages: list[Stage]
    inputs: list[tuple[Key, TensorInfo]]
    outputs: list[tuple[Key, TensorInfo]]
    variables: Sequence[Variable]


class Partition:
    """A file, cut at the outputs that have these names, or at its own."""

    def __init__(self, source: Source, names: Sequence[str] | None) -> None:
        self._source = source
        self._writers = {key: place for place, step in enumerate(source.steps) for key in step.outputs}
        self._names = list(source.output_names if names is None else names)
        self._whole = self._needed(source.outputs if names is None else _keys(source, names))
        if names is None:
            self._whole = self._whole._replace(inputs=source.inputs)
        self._is_cut = names is not None
        # Why each step that has no kernel has none.
        self.refused: dict[int, str] = {}

    def _needed(self, outputs: Sequence[Key]) -> Piece:
        source = self._source
        after = {each.before: each.after for each in source.variables}
        steps = set(range(len(source.steps)) if source.is_indivisible else ())
        keys, waiting = set(), [*outputs, *(key for step in steps for key in source.steps[step].inputs)]
        while waiting:
            if (key := waiting.pop()) not in keys:
                keys.add(key)
                if key in self._writers:
                    steps.add(self._writers[key])
                    waiting += source.steps[self._writers[key]].inputs
                waiting += [after[key]] if key in after else []
        variables = [each for each in source.variables if each.before in keys]
        return Piece(sorted(steps), [key for key in source.inputs if key in keys], outputs, variables)

    def plan(self, hands_over: bool) -> Graph | Pipeline:
        """Return one graph if every operator has a kernel."""
        source, whole = self._source, self._whole
        if not whole.outputs or not whole.inputs:
            raise ModelError("the model has no inputs or no outputs")
        while True:
            # Unless the model is cut, what is damaged is refused whether or not the outputs need it.
            every = whole._replace(steps=range(len(source.steps)), variables=source.variables)
            survey = source.translate(whole if self._is_cut else every, self.refused)
            graph, read = survey.graph, {each.before for each in whole.variables}
            graph.output_names = self._names
            if not self._is_cut:
                graph.states = tuple(s for s, v in zip(graph.states, source.variables, strict=True) if v.before in read)
            found = support.refusals(graph)
            self._inputs = [node.label for node in graph.nodes if node.step is None]
            if not found and len(graph.inputs) == len(whole.inputs):
                return graph
            self.refused = {node.step: why for node, why in found.items() if node.step is not None} | self.refused
            self._computed = survey.computed_steps | self.refused.keys()
            self._operators = defaultdict[int | None, set[str]](set)
            for node in graph.nodes:
                self._operators[node.step].add(node.operator)
            self._faults = {step: fault for step in whole.steps if (fault := source.runtime_fault(step))}
            pieces = self._pieces()
            if doubtful := [why for step, why in survey.not_understood.items() if step in self.refused]:
                raise self._error(pieces, f"{counted(doubtful)} cannot be handed over, as its meaning is in doubt")
            handed = (step for level, each in pieces.items() if level % 2 for step in each.steps)
            if wrong := counted(self._faults[step] for step in handed if step in self._faults):
                raise self._error(pieces, f"{source.part.runtime} cannot be relied on for {wrong}")
            self._check_runtime(pieces, hands_over)
            graphs = {level: source.translate(each, {}).graph for level, each in pieces.items() if not level % 2}
            # A stage sees less of the model than the survey did, such as the scales of an 8-bit input.
            more = {node.step: why for each in graphs.values() for node, why in support.refusals(each).items()}
            if more.keys() <= {None, *self.refused}:
                return self._pipeline(pieces, graphs)
            self.refused |= {step: why for step, why in more.items() if step is not None}

    def _holds(self, steps: Iterable[int], operators: Iterable[str]) -> bool:
        own = (step for step in steps if step in self._computed and step not in self.refused)
        return any(not self._operators[step].isdisjoint(operators) for step in own)

    def _is_readable(self, key: Key) -> bool:
        """Whether kernels can take it from another stage."""
        return str(self._source.describe(key).dtype) in INPUT_TYPES

    def _levels(self) -> dict[int, int]:
        steps, levels = self._source.steps, dict[int, int]()
        readers = defaultdict(list)
        for step in self._whole.steps:
            level = max((levels.get(self._writers.get(key, -1), 0) for key in steps[step].inputs), default=0)
            needs_kernel = self._holds([step], CONVOLUTIONS) or (step in self._faults and step in self._computed)
            levels[step] = level | 1 if step in self.refused else level + level % 2 * needs_kernel
            for key in steps[step].inputs:
                readers[self._writers.get(key)].append(step)
        # What only leads up to a layer, as its padding or its quantizer does, stays with it.
        for step in reversed(self._whole.steps):
            if levels[step] % 2 and step in self._computed and step not in self.refused:
                written = [key for key in steps[step].inputs if self._writers.get(key) in self._computed]
                leads_up = min((levels[each] for each in readers[step]), default=0) == levels[step] + 1
                levels[step] += leads_up and all(map(self._is_readable, written))
        # A first stage with no layer would only add its overhead.
        first = [step for step, level in levels.items() if not level]
        if self.refused and not self._holds(first, (*LAYERS, "matmul")) and self._faults.keys().isdisjoint(first):
            return {step: max(1, level) for step, level in levels.items()}
        return levels

    def _pieces(self) -> dict[int, Piece]:
        """Return each stage's operators, by its level."""
        whole = self._whole
        if not self._source.is_indivisible:
            pieces = self._cut(self._levels())
            if all(self._source.describe(key).dtype for each in pieces.values() for key in each.inputs):
                return pieces
        # Only arrays of a known type can pass between stages.
        return {
            1: whole._replace(inputs=[*whole.inputs, *(each.before for each in whole.variables)], outputs=self._results)
        }

    @property
    def _given(self) -> set[Key]:
        return {*self._whole.inputs, *(each.before for each in self._whole.variables)}

    @property
    def _results(self) -> list[Key]:
        wanted, given = (*self._whole.outputs, *(each.after for each in self._whole.variables)), self._given
        return [key for key in dict.fromkeys(wanted) if key not in given]

    def _cut(self, levels: dict[int, int]) -> dict[int, Piece]:
        """What follows from shapes and constants alone is worked out again by each stage that needs it."""
        pieces, outputs, given = {}, defaultdict[int, dict[Key, None]](dict), self._given
        last = max(levels.values(), default=0)
        for key in self._results:
            outputs[levels[self._writers[key]] if self._writers.get(key) in self._computed else last][key] = None
        for level in range(last, -1, -1):
            steps, inputs, waiting = set(), dict[Key, None](), list(outputs[level])
            while waiting:
                step = self._writers.get(key := waiting.pop())
                if key in given:
                    inputs[key] = None
                elif step is not None and step in self._computed and levels[step] < level:
                    inputs[key] = outputs[levels[step]][key] = None
                elif step is not None and step not in steps:
                    steps.add(step)
                    waiting += self._source.steps[step].inputs
            if outputs[level]:
                ordered = dict.fromkeys(key for key in self._whole.inputs if key in inputs) | inputs
                pieces[level] = Piece(sorted(steps), list(ordered), list(outputs[level]))
        return dict(sorted(pieces.items()))

    def _check_runtime(self, pieces: dict[int, Piece], hands_over: bool) -> None:
        part = self._source.part
        for key in self._whole.inputs:
            if (info := self._source.describe(key)).dtype is None:
                raise self._error(
                    pieces, f"input {quoted(info.name)} must be an array of one of NumPy's types of numbers"
                )
        if not hands_over:
            raise self._error(pieces, f"omit hand_over=False to let {part.runtime} run them")
        try:
            importlib.import_module(part.module)
        except ImportError:
            raise self._error(pieces, f"{part.runtime} can run them for it: pip install {part.package}") from None

    def _error(self, pieces: dict[int, Piece], advice: str) -> MissingOperatorsError:
        operators = counted([*self._inputs, *self.refused.values()])
        names = [self._source.describe(key).name for key in pieces[0].outputs] if 0 in pieces else []
        cut = f"; or keep what lies before them with outputs={[printable(name, 512) for name in names]}" * bool(names)
        error = MissingOperatorsError(f"the model has operators that depthwise cannot run: {operators}; {advice}{cut}")
        error.operators, error.outputs = operators, names
        return error

    def _pipeline(self, pieces: dict[int, Piece], graphs: dict[int, Graph]) -> Pipeline:
        source, whole, stages = self._source, self._whole, []
        for level, piece in pieces.items():
            reasons = counted(self.refused[step] for step in piece.steps if step in self.refused)
            part = graphs.get(level) or source.extract(piece, reasons or "their variables")
            stages.append(Stage(part, piece.inputs, piece.outputs))
        outputs = [
            (key, source.describe(key)._replace(name=name))
            for key, name in zip(whole.outputs, self._names, strict=True)
        ]
        return Pipeline(stages, [(key, source.describe(key)) for key in whole.inputs], outputs, whole.variables)


def _keys(source: Source, names: Sequence[str]) -> list[Key]:
    known = source.names() | dict(zip(source.output_names, source.outputs, strict=True))
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known) or source.output_names[:3]
            raise ModelError(
                f"outputs has {quoted(name)}, and no operator writes a tensor of that name; "
                f"names are like {', '.join(repr(printable(each, 512)) for each in near)}"
            )
    return [known[name] for name in names]
