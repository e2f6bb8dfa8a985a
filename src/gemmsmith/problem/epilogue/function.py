"""A user's epilogue function, in the form in which it is stored and compared.

Tracing leaves no shape in it, so one kernel serves every size. SwiGLU is:

    Function(
        steps=(("input", "acc"), ("sigmoid", 0), ("mul", 0, 1), ("input", "acc.1"), ("mul", 2, 3)),
        pairs=HALVES,
        outputs=(Output("d", parts=(4,)),),
    )

The names are ours, never the user's: "in0" is an array and "number0" a number. The first matrix that it returns is "d",
and the other results are "out0", "out1" and so on, by their position.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.epilogue.columns import HALVES, Columns, part_name
from gemmsmith.problem.epilogue.expression import ARITY, CONDITIONS, Expr, Node, named, walk
from gemmsmith.problem.epilogue.program import Blocks, Fold, Program, Reduction, Sink, is_position
from gemmsmith.problem.tensor import Tensor

MAX_STEPS = 600
MAX_DEPTH = 250  # Expressions are evaluated by recursion.
MAX_ARGUMENTS = 32  # Of each kind. With their strides, they must fit a kernel's argument block.
INPUT_NAMES, NUMBER_NAMES, OUTPUT_NAMES, SCALE_NAMES = (
    tuple(f"{stem}{index}" for index in range(MAX_ARGUMENTS)) for stem in ("in", "number", "out", "scales")
)
SECOND_HALF = "b_second"  # The address of that array.


def reduction_name(index: int) -> str:
    return f"reduced{index}"


@dataclass(frozen=True)
class Input:
    name: str
    columns: Columns = Columns()


@dataclass(frozen=True)
class Reduced:
    fold: Fold
    kept: Literal["m", "n"]
    terms: tuple[int, ...]  # Steps.


@dataclass(frozen=True)
class Output:
    name: str
    parts: tuple[int, ...]  # Steps.
    columns: Columns = Columns()
    blocks: Blocks | None = None


@dataclass(frozen=True, kw_only=True)
class Function:
    steps: tuple[Node, ...]
    pairs: int = 0  # Of the product's columns, as in `Columns`.
    inputs: tuple[Input, ...] = ()
    numbers: tuple[str, ...] = ()
    reductions: tuple[Reduced, ...] = ()
    outputs: tuple[Output, ...]
    tensors: tuple[tuple[str, Tensor], ...] = ()  # Of its inputs, outputs and scales, except D.
    has_halves_apart: bool = False  # The second half of B is an array of its own, with the same strides.

    def __post_init__(self) -> None:
        names = [*(each.name for each in self.inputs), *self.written]
        known = {"d", *INPUT_NAMES, *OUTPUT_NAMES, *SCALE_NAMES}
        is_named = len(set(names)) == len(names) and known.issuperset(names) and set(self.numbers) <= set(NUMBER_NAMES)
        if not (self.outputs and is_named and set(names) - {"d"} == set(dict(self.tensors))):
            raise InvalidInput("the stored epilogue is damaged: its tensors do not match its inputs and outputs")
        if self.has_halves_apart and self.pairs != HALVES:
            raise InvalidInput(
                "b is given as two halves, so the epilogue must pair them, as numpy.split(acc, 2, -1) does"
            )

    @property
    def written(self) -> list[str]:
        scales = (output.blocks.scales for output in self.outputs if output.blocks)
        return [*(output.name for output in self.outputs), *scales]

    @property
    def is_positional(self) -> bool:
        """Whether it matters where an element lies, so that its axes cannot stand in for each other."""
        orders = {each.columns for each in self.inputs} | {each.columns for each in self.outputs}
        is_counted = any(op == "input" and is_position(str(name)) for op, name, *_ in self.steps)
        is_blocked = any(output.blocks for output in self.outputs)
        return bool(self.pairs or self.reductions or orders - {Columns()}) or is_counted or is_blocked

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Function":
        return replace(self, tensors=tuple((name, tensors.get(name, tensor)) for name, tensor in self.tensors))

    def places(self, n: int) -> int:
        return n // Columns(self.pairs).parts

    def width(self, name: str, n: int) -> int:
        """Return the columns of this tensor, where the product has `n`."""
        for each in self.inputs:
            if each.name == name:
                return each.columns.width(self.places(n))
        for output in self.outputs:
            if output.name == name:
                return output.columns.width(self.places(n))
            if output.blocks and output.blocks.scales == name:
                return ceil_div(self.width(output.name, n), output.blocks.length)
        return n

    def program(self, first: Program) -> Program:
        """Return this function after `first`, whose one sink is the sum with its scales and bias."""
        pairs, tensors = Columns(self.pairs), dict(self.tensors)
        columns = {name: pairs for name, tensor in first.inputs.items() if "n" in tensor.axes}
        columns |= {each.name: each.columns for each in self.inputs}
        columns |= {output.name: output.columns for output in self.outputs}
        paired = {"acc", *columns}
        sums = {
            part_name("acc", part): _renamed(
                first.sinks["d"].parts[0], {name: part_name(name, part) for name in paired}
            )
            for part in range(pairs.parts)
        }
        step = _rebuilt(self.steps, sums)
        inputs = {**first.inputs, **{each.name: tensors[each.name] for each in self.inputs}}
        reductions = {
            reduction_name(index): Reduction(each.fold, each.kept, step(each.terms), spans_groups=True)
            for index, each in enumerate(self.reductions)
        }
        sinks: dict[str, dict[str, Sink]] = {"": {}}  # By the one axis that they have, if they are vectors.
        for output in self.outputs:
            axes = tensors[output.name].axes if output.name in tensors else "mn"
            sinks.setdefault(axes * (len(axes) == 1), {})[output.name] = Sink(step(output.parts), blocks=output.blocks)
        whole = Program(
            sums=tuple(sums),
            pairs=self.pairs,
            inputs=inputs,
            scalars=(*first.scalars, *self.numbers),
            sinks=sinks.pop(""),
            columns=columns,
            reductions=reductions,
        )
        finals = {}
        for axis, own in sinks.items():
            reduced = tuple(name for name, each in reductions.items() if each.kept == axis)
            finals[axis] = _trimmed(replace(whole, sums=reduced, sinks=own, reductions={}))
        return _trimmed(replace(whole, finals=finals))


def _trimmed(program: Program) -> Program:
    """Return the program with only the inputs that it reads."""
    known = {part_name(name, part) for name in program.inputs for part in range(program.columns_of(name).parts)}
    if stray := program.leaves - {*known, *program.sums, *program.scalars, *program.positions}:
        raise InvalidInput(f"the stored epilogue is damaged: it reads {min(stray)!r:.40}, which it does not have")
    if any(len(sink.parts) != program.columns_of(name).parts for name, sink in program.sinks.items()):
        raise InvalidInput("the stored epilogue is damaged: an output has the wrong number of parts")
    used = {leaf.partition(".")[0] for leaf in program.leaves}
    return replace(program, inputs={name: tensor for name, tensor in program.inputs.items() if name in used})


def _renamed(root: Expr, names: Mapping[str, str]) -> Expr:
    if root.op == "input":
        return named(names.get(str(root.leaf), str(root.leaf)))
    return Expr(root.op, [_renamed(arg, names) for arg in root.args], root.leaf)


def _rebuilt(steps: Sequence[Node], given: Mapping[str, Expr]) -> Callable[[Sequence[int]], tuple[Expr, ...]]:
    """Build the steps, and give the function that looks some of them up."""
    built: list[Expr] = []
    damaged = InvalidInput("the stored epilogue is damaged: one of its steps is not valid")

    def looked_up(indices: Sequence[int]) -> tuple[Expr, ...]:
        if not all(0 <= index < len(built) for index in indices):
            raise damaged
        return tuple(built[index] for index in indices)

    def as_numbers(indices: Sequence[int]) -> tuple[Expr, ...]:
        if not indices or any(value.op in CONDITIONS for value in looked_up(indices)):
            raise damaged
        return looked_up(indices)

    try:
        for op, *rest in steps:
            if op == "input":
                built.append(given[str(rest[0])] if rest[0] in given else named(str(rest[0])))
            elif op == "constant":
                built.append(Expr("constant", leaf=float(rest[0])))
            elif ARITY[str(op)] == len(rest):
                built.append(Expr(str(op), looked_up([int(index) for index in rest])))
            else:
                raise damaged
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise damaged from error
    if is_too_long(steps):
        raise damaged
    return as_numbers


def is_too_long(steps: Sequence[Node]) -> bool:
    depths: list[int] = []
    for op, *rest in steps:
        depths.append(0 if op in ("input", "constant") else 1 + max(depths[int(index)] for index in rest))
    return len(steps) > MAX_STEPS or max(depths, default=0) > MAX_DEPTH


class Steps:
    """Collects expressions as a list in which equal ones appear once."""

    def __init__(self) -> None:
        self._index: dict[Node, int] = {}

    def add(self, roots: Sequence[Expr]) -> tuple[int, ...]:
        """Return the step of each root."""
        step: dict[int, int] = {}
        for node in walk(*roots):
            key: Node = (node.op, *(step[id(arg)] for arg in node.args)) if node.args else (node.op, str(node.leaf))
            step[id(node)] = self._index.setdefault(key, len(self._index))
        return tuple(step[id(root)] for root in roots)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._index)
