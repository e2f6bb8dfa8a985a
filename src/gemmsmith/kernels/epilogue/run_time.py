"""Inputs whose presence, type or direction only the call knows.

There is a load for each form that an input may take. All but one are closed, so they touch nothing, and a select on
the arguments keeps the one that was open. A vector is short, so this costs little beside the stores.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import and_

from gemmsmith import ir
from gemmsmith.ir import Number, Value
from gemmsmith.kernels.access import TileAccess, interior_width, safe_width
from gemmsmith.kernels.arguments import Product
from gemmsmith.problem.epilogue.expression import Expr, call, named
from gemmsmith.problem.epilogue.program import Program
from gemmsmith.problem.epilogue.run_time import NEUTRAL, Form, RunTimeChoices

_HAS_GATE = "has gate"


def is_given(product: Product, name: str) -> Value:
    """Say whether the call has this tensor, which only an optional one can lack."""
    choices = product.problem_type.run_time
    return product.address_of(name).ne(0) if choices and name in choices.optional else ir.as_value(True)


def _is_chosen(form: Form) -> Value:
    return reduce(and_, (ir.param(name).eq(value) for name, value in form.arguments.items()), ir.as_value(True))


class InputForms:
    """`accesses` has one for each form of each input, and `chosen` makes one number again of what they load."""

    def __init__(self, product: Product, stated: Mapping[str, TileAccess], type: ir.Type) -> None:
        self.type = type
        self.product = product
        self.choices = product.problem_type.run_time or RunTimeChoices()
        self.forms = {name: list(self.choices.forms(name, access.view.tensor)) for name, access in stated.items()}
        self.accesses = {
            self._key(name, index): self._access(stated[name], form) if len(forms) > 1 else stated[name]
            for name, forms in self.forms.items()
            for index, form in enumerate(forms)
        }

    @staticmethod
    def _key(name: str, index: int) -> str:
        return f"{name}, form {index}" if index else name

    @staticmethod
    def _access(stated: TileAccess, form: Form) -> TileAccess:
        width = (safe_width if stated.place.limit else interior_width)(form.tensor, stated.layout)
        view = replace(stated.view, tensor=form.tensor)
        is_open = _is_chosen(form) & stated.is_open
        return TileAccess(view, stated.layout, stated.place, width, stated.wide, is_open, stated.cache)

    def chosen(self, loaded: Mapping[str, Number]) -> dict[str, Number]:
        numbers = dict(loaded)
        for name, forms in self.forms.items():
            for index, form in enumerate(forms[1:], 1):
                numbers[name] = _either(_is_chosen(form), numbers.pop(self._key(name, index)), numbers[name])
            if name in self.choices.optional and name in NEUTRAL:
                numbers[name] = _either(is_given(self.product, name), numbers[name], self._constant(NEUTRAL[name]))
        if self._may_lack_gate:
            numbers[_HAS_GATE] = _either(is_given(self.product, "gate"), self._constant(1)[:1], self._constant(0))
        return numbers

    def _constant(self, number: float) -> Number:
        return ir.constant(int(number) if self.type is ir.I32 else number, self.type), ir.constant(0, self.type)

    @property
    def _may_lack_gate(self) -> bool:
        return "gate" in self.forms and "gate" in self.choices.optional

    def with_optional_gate(self, program: Program) -> Program:
        """No value of a gate changes nothing, so each result of one also keeps what went in, and selects."""
        if not self._may_lack_gate:
            return program
        sinks = {name: replace(sink, parts=_skippable(sink.parts)) for name, sink in program.sinks.items()}
        reductions = {name: replace(each, terms=_skippable(each.terms)) for name, each in program.reductions.items()}
        return replace(program, sinks=sinks, reductions=reductions)


def _skippable(parts: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The gate is an epilogue's last step, `gate * value + gate`."""
    (part,) = parts
    if part.op != "add" or part.args[1].leaf != "gate":
        return parts
    return (call("where", named(_HAS_GATE) > 0, part, part.args[0].args[1]),)


def _either(condition: Value, a: Number, b: Number) -> Number:
    return tuple(ir.select(condition, x, y) for x, y in zip(a, b, strict=False))
