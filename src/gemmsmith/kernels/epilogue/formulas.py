"""Evaluating the epilogue's expressions on registers."""

import operator
from collections.abc import Callable, Mapping, Sequence

from gemmsmith import ir
from gemmsmith.ir import F32, Number, Value, functions
from gemmsmith.problem.epilogue.expression import FUNCTIONS, ROUNDINGS, Expr, evaluate, named
from gemmsmith.problem.epilogue.program import CHOSEN, Choice, Program

_REAL: dict[str, Callable[..., Value]] = {
    **{name: getattr(functions, name) for name in FUNCTIONS},
    "div": functions.divide,
    "max": ir.maximum,
    "min": ir.minimum,
    "where": ir.select,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": lambda x: ir.maximum(x, -x) if x.type is ir.I32 else ir.unary("fabs", x),
}
CHOSEN_AT_ONCE = 4


def _numbered(arguments: Sequence[Expr]) -> dict[str, Expr]:
    return {f"argument {number}": argument for number, argument in enumerate(arguments)}


class Formulas:
    """Gives each primitive its meaning on real or complex numbers. A product that is added becomes one fma."""

    def __init__(self, type: ir.Type) -> None:
        self.type = type
        self.factors: dict[Value, tuple[Value, Value]] = {}

    def evaluate(self, expressions: Mapping[str, Expr], inputs: Mapping[str, Number]) -> dict[str, Number]:
        known: dict[int, Number] = {}
        return {name: evaluate(expression, inputs, self._apply, known) for name, expression in expressions.items()}

    def run(self, program: Program, inputs: Sequence[Mapping[str, Number]]) -> list[dict[str, Number]]:
        """Return the value of every sink, for each element's inputs."""
        if choice := program.choice:
            arguments = [self.evaluate(_numbered(choice.arguments), each) for each in inputs]
            chosen = self._chosen(choice, arguments, {name: inputs[0][name] for name in program.scalars})
            inputs = [{**each, CHOSEN: (value,)} for each, value in zip(inputs, chosen, strict=True)]
        expressions = program.expressions
        return [self.evaluate(expressions, each) for each in inputs]

    def _apply(self, op: str, *args: Number) -> Number:
        if op == "constant":
            number: float = args[0]  # type: ignore[assignment]
            return (ir.constant(round(number) if self.type is ir.I32 else number, self.type),)
        if op == "neg":
            return tuple(-part for part in args[0])
        if op in ("add", "sub"):
            longer = args[0]
            shorter = args[1] if op == "add" else tuple(-part for part in args[1])
            longer, shorter = (longer, shorter) if len(longer) >= len(shorter) else (shorter, longer)
            return (*map(self._add, longer, shorter), *longer[len(shorter) :])
        if op == "mul" and len(args[0]) == len(args[1]) == 2:
            (a, b), (c, d) = args
            return self._add(self._mul(a, c), -(b * d)), self._add(self._mul(a, d), b * c)
        if op == "mul":
            return tuple(self._mul(x, y) for x in args[0] for y in args[1])
        if op in ROUNDINGS:
            return (ir.convert(ir.unpack(ir.pack(args[0], ROUNDINGS[op]), 0, ROUNDINGS[op]), self.type),)
        return (_REAL[op](*(arg[0] for arg in args)),)

    def _mul(self, a: Value, b: Value) -> Value:
        product = a * b
        if product is not a and product is not b:
            self.factors[product] = a, b
        return product

    def _add(self, a: Value, b: Value) -> Value:
        for product, addend in ((a, b), (b, a)):
            if product in self.factors:
                return ir.fma(*self.factors[product], addend)
        return a + b

    def _chosen(
        self, choice: Choice, arguments: Sequence[Mapping[str, Number]], scalars: Mapping[str, Number]
    ) -> list[Value]:
        """Apply the function that a run-time argument picks, to each element's arguments.

        Elements rotate through a loop a few at a time, so that each function's code appears only that often.
        A result takes the place of the element's last argument.
        """
        count, names = min(CHOSEN_AT_ONCE, len(arguments)), list(arguments[0])
        padded = (*arguments, *arguments[: -len(arguments) % count])
        queues = {name: [ir.variable(each[name][0], uniform=False) for each in padded] for name in names}
        formulas = [{"y": function(*map(named, names))} for function in choice.functions]
        rounds = ir.constant(len(padded) // count)
        if formulas[0]["y"].op == "input" and formulas[0]["y"].leaf == names[-1]:  # No activation needs no loop.
            rounds = ir.select(ir.param("activation").eq(0), 0, rounds)
        for _ in ir.counted(rounds):
            fronts = {
                name: [ir.variable(ir.snapshot(var), uniform=False) for var in queue[:count]]
                for name, queue in queues.items()
            }
            for index, formula in enumerate(formulas):
                with ir.when(ir.param("activation").eq(index)):
                    for place, result in enumerate(fronts[names[-1]]):
                        given = {name: (ir.snapshot(front[place]),) for name, front in fronts.items()}
                        result.set(self.evaluate(formula, {**scalars, **given})["y"][0])
            for name, queue in queues.items():
                for var, value in zip(queue, [*queue[count:], *fronts[name]], strict=True):
                    var.set(value)
        return [ir.snapshot(var) for var in queues[names[-1]][: len(arguments)]]


def noise(seed: Value, *coordinates: ir.Operand) -> Value:
    """Random bits that depend only on the seed and an element's place, not on which thread holds it."""
    bits = seed
    for coordinate in coordinates:
        bits = bits + coordinate
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalising constants.
            bits = (bits ^ (bits >> shift)) * multiplier
    return bits ^ (bits >> 16)


def largest_in_wave(value: Value) -> Value:
    value = ir.convert(value, F32)
    for bit in range(ir.current().target.lanes.bit_length() - 1):
        value = ir.maximum(value, ir.exchange_lanes(value, 1 << bit))
    return value
