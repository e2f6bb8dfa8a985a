"""The fixed options of an epilogue, in the form in which they are stored.

`Epilogue` lists the steps that were asked for. `program` writes them out once, in order, for kernels and the reference:

    Epilogue(alpha=True, bias=Tensor(F32, "n"), activations=(Activation("relu"),)).program.expressions
    # {"d": max(acc * alpha + bias, 0)}
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from gemmsmith.errors import InvalidInput
from gemmsmith.problem.epilogue.activations import Activation
from gemmsmith.problem.epilogue.expression import Expr, call, named
from gemmsmith.problem.epilogue.function import Function, reduction_name
from gemmsmith.problem.epilogue.program import CHOSEN, Choice, OperandSum, Program, Reduction, Sink
from gemmsmith.problem.tensor import Tensor

TENSOR_FIELDS = (
    "scale_a", "scale_b", "alpha_vector", "c", "scale_c", "bias", "aux", "amax", "scale_d", "gate", "bias_gradient",
)  # fmt: skip
PIECE_SCALES = ("piece_scale_a", "piece_scale_b")  # No caller gives these. See `solution.operands.pieces`.
# The steps that follow the bias. A function takes their place.
AFTER_BIAS = ("aux", "activations", "amax", "scale_d", "gate", "bias_gradient", "stochastic_rounding")


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """A step that is None or False costs no instruction."""

    piece_scale_a: Tensor | None = None  # Each is the square root of a factor, so that their product is in range.
    piece_scale_b: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    alpha: bool = False
    alpha_vector: Tensor | None = None
    c: Tensor | None = None  # Comes with beta. It is not read when beta is zero.
    scale_c: Tensor | None = None
    bias: Tensor | None = None
    aux: Tensor | None = None  # The activation's input: written going forward, read going backward.
    activations: tuple[Activation, ...] = ()  # With several, a run-time index picks one.
    amax: Tensor | None = None  # The largest magnitude after the activation and before scale_d.
    scale_d: Tensor | None = None
    gate: Tensor | None = None
    bias_gradient: Tensor | None = None  # Sums of `bias_source` along the axis that this tensor lacks.
    bias_source: Literal["a", "b", "d"] = "d"
    stochastic_rounding: bool = False
    function: Function | None = None  # The user's own, of the sum with its scales and bias.

    def __post_init__(self) -> None:
        if self.function and (step := next((name for name in AFTER_BIAS if getattr(self, name)), None)):
            raise InvalidInput(f"an epilogue function takes the place of {step}; write that step in the function")
        if self.is_gradient and not self.aux:
            raise InvalidInput("a gradient activation needs the auxiliary tensor that the forward pass wrote")
        if self.is_gradient and not all(act.is_gradient or act.name == "none" for act in self.activations):
            raise InvalidInput("one kernel cannot choose between forward and gradient activations; build two")
        if self.scale_c and not self.c:
            raise InvalidInput("scale_c needs c and a beta that is not zero")
        kept = {"a": ("m",), "b": ("n",), "d": ("m", "n")}[self.bias_source]
        if self.bias_gradient and self.bias_gradient.axes not in kept:
            raise InvalidInput(f"the bias gradient from {self.bias_source.upper()} runs along {' or '.join(kept)}")

    @property
    def is_gradient(self) -> bool:
        return any(activation.is_gradient for activation in self.activations)

    @property
    def tensors(self) -> dict[str, Tensor]:
        fixed = {name: tensor for name in (*TENSOR_FIELDS, *PIECE_SCALES) if (tensor := getattr(self, name))}
        return fixed | dict(self.function.tensors) if self.function else fixed

    @property
    def step_names(self) -> list[str]:
        """For tables and summaries. A digest of its steps tells one function from another."""
        names = [*(name for name in self.tensors if name in TENSOR_FIELDS), *(each.name for each in self.activations)]
        return [*names, f"function {zlib.crc32(repr(self.function.steps).encode()):08x}"] if self.function else names

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Epilogue":
        fixed: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if name in TENSOR_FIELDS}
        return replace(self, **fixed, function=self.function and self.function.with_tensors(tensors))

    @property
    def stores_d(self) -> bool:
        """A function that returns only reductions has no D. The problem's then gives no more than an order."""
        return not self.function or "d" in self.function.written

    @property
    def pairs(self) -> int:
        """How the product's columns are paired, as in `Columns`."""
        return self.function.pairs if self.function else 0

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors written, besides D."""
        written = ["amax", "bias_gradient", *(() if self.is_gradient else ("aux",))]
        written += self.function.written if self.function else []
        return {name: tensor for name, tensor in self.tensors.items() if name in written}

    @property
    def inputs(self) -> dict[str, Tensor]:
        outputs = self.outputs
        return {name: tensor for name, tensor in self.tensors.items() if name not in outputs}

    @property
    def scalars(self) -> tuple[str, ...]:
        """The numbers that the host passes by value, in the type that the epilogue computes in."""
        arguments = max((len(activation.defaults) for activation in self.activations), default=0)
        fixed = ("alpha",) * self.alpha + ("beta",) * bool(self.c) + ("activation_a", "activation_b")[:arguments]
        return fixed + self.function.numbers if self.function else fixed

    @property
    def is_linear(self) -> bool:
        """Whether D is the sum of the epilogue's values on parts of K, as atomic accumulation needs."""
        return not (self.function or any(getattr(self, name) for name in AFTER_BIAS))

    def scaled_sum(self) -> Expr:
        value = named("acc")
        if self.piece_scale_a:
            root = named("piece_scale_a") * named("piece_scale_b")
            value = value * root * root
        factor = named("alpha") if self.alpha else None
        for name in ("scale_a", "scale_b"):
            if scale := self.tensors.get(name):
                if scale.axes:
                    value = value * named(name)
                else:  # The same for every element, so it is folded into alpha once.
                    factor = named(name) if factor is None else factor * named(name)
        if factor is not None:
            value = value * factor
        return value * named("alpha_vector") if self.alpha_vector else value

    @cached_property
    def biased_sum(self) -> Expr:
        value = self.scaled_sum()
        if self.c:
            value = (named("beta") * named("scale_c") if self.scale_c else named("beta")) * named("c") + value
        return value + named("bias") if self.bias else value

    @cached_property
    def program(self) -> Program:
        """With several activations, it leaves the choice to run time."""
        return self.program_with(0 if len(self.activations) < 2 else None)

    def program_with(self, choice: int | None) -> Program:
        """Return the program with this one of the activations."""
        if self.function:
            return self.function.program(replace(self, function=None).program)
        sinks: dict[str, Sink] = {}
        value = self.biased_sum
        if self.aux and not self.is_gradient:
            sinks["aux"] = Sink((value,))
        arguments = (named("aux"), value) if self.is_gradient else (value,)
        functions = tuple(each.backward if self.is_gradient else each for each in self.activations)
        if functions:
            value = named(CHOSEN) if choice is None else functions[choice](*arguments)
        if self.amax:
            sinks["amax"] = Sink((call("abs", value),), is_largest=True)
        if self.scale_d:
            value = value * named("scale_d")
        if self.gate:
            value = named("gate") * value + named("gate")
        reductions, finals = {}, {}
        if self.bias_gradient and self.bias_source == "d":
            total, kept = reduction_name(0), self.bias_gradient.axes
            reductions[total] = Reduction("sum", kept, (value,))
            finals[kept] = Program(sums=(total,), inputs={}, scalars=(), sinks={"bias_gradient": Sink((named(total),))})
        sinks["d"] = Sink((value,), is_stochastic=self.stochastic_rounding)
        sums_operand = self.bias_gradient and self.bias_source != "d"
        return Program(
            inputs=self.inputs,
            scalars=self.scalars,
            sinks=sinks,
            reductions=reductions,
            finals=finals,
            operand_sums={"bias_gradient": OperandSum(self.bias_source)} if sums_operand else {},
            choice=Choice(arguments, functions) if choice is None else None,
        )

    @cached_property
    def across_groups(self) -> list[str]:
        """The tensors of which all groups of rows share one. A function sees the product as one matrix."""
        return [name for name, _ in self.function.tensors] if self.function else []

    @cached_property
    def across_batches(self) -> list[str]:
        """The outputs of which all batches and groups share one."""
        return self.program.largest

    def __getstate__(self) -> dict[str, object]:
        """Its fields are pickled, without what was derived from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
