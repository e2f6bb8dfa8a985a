"""Options that several commands share. `takes_problem` spreads the fields of `ProblemFlags` into a command:

@takes_problem
def explain(flags: ProblemFlags, as_json: JsonFlag = False) -> None:
    ranked(flags.problem(), flags.chosen_target(), fixed=flags.fixed())
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import yaml
from typer import Option

from gemmsmith.api.arithmetic import kernel_scalars, result_type, type_of_call
from gemmsmith.cli.output import DeviceFlag, TargetFlag
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem import DType, Problem, Tensor, dense_problem
from gemmsmith.problem.block_scales import named_scales
from gemmsmith.problem.dtypes import F32, I32, TF32, stored_as
from gemmsmith.problem.encoding import metadata_tensor
from gemmsmith.problem.epilogue.activations import FORMULAS
from gemmsmith.problem.operand_types import QUANTIZED, operand_type
from gemmsmith.problem.problem_type import Batching
from gemmsmith.runtime import Device, open_device
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.prepared import active_libraries
from gemmsmith.runtime.tuned import has_assembler
from gemmsmith.solution.tensile.names import fixed_fields, subsumed_names
from gemmsmith.targets import Target

SetFlag = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Fix a parameter of the solution. May be repeated.")
]

_VECTORS = {"scalar": "", "rows": "m", "columns": "n"}
_BATCHINGS: dict[str, Batching] = {"strided": "strided", "pointers": "pointers", "rows": "ragged_m", "k": "ragged_k"}


@dataclass(frozen=True, kw_only=True)
class ProblemFlags:
    m: Annotated[int, Option("-m", help="Rows of A and D.")] = 256
    n: Annotated[int, Option("-n", help="Columns of B and D.")] = 256
    k: Annotated[int, Option("-k", help="The length of each sum.")] = 256
    batch: Annotated[int, Option(help="Matrices, or groups.")] = 1
    batching: Annotated[str, Option(help="strided, pointers, or groups that share out the rows or k.")] = "strided"
    dtype: Annotated[str, Option(help="Of A and B: such as f16, e4m3, mxfp4, mxfp6_e3m2 or e4m3_1x128.")] = "bf16"
    dtype_b: Annotated[str | None, Option(help="The type of B, if it differs.")] = None
    sparse: Annotated[str | None, Option(help="a or b: that operand is 2:4 sparse.")] = None
    metadata_layout: Annotated[int | None, Option(min=0, max=1, help="0: contiguous along K. By default 1.")] = None
    out_dtype: Annotated[str | None, Option(help="The type of C and D.")] = None
    precision: Annotated[str | None, Option(help="The type to multiply in, or two as A,B.")] = None
    input_rounding: Annotated[str | None, Option(help="To bf16: nearest, truncate or ties_to_zero.")] = None
    accumulate: Annotated[str | None, Option(help="f16 sums f16 products in f16.")] = None
    fast_accumulate: Annotated[bool, Option("--fast-accumulate", help="Hopper's short fp8 sums.")] = False
    conjugate: Annotated[str | None, Option(help="Conjugate a, b or ab.")] = None
    layout: Annotated[str, Option(help="Row- or column-major A, B and D. rcr is x @ w.T.")] = "rcr"
    alpha: Annotated[str, Option(metavar="NUMBER", help="Multiplies A @ B.")] = "1"
    beta: Annotated[str, Option(metavar="NUMBER", help="Multiplies C.")] = "0"
    bias: Annotated[bool, Option("--bias", help="Add a bias to each column.")] = False
    row_bias: Annotated[bool, Option("--row-bias", help="Add a bias to each row instead.")] = False
    activation: Annotated[str | None, Option(help="Such as relu, gelu or dgelu; several as A,B.")] = None
    activation_index: Annotated[int | None, Option(help="Which of several runs.")] = None
    activation_args: Annotated[str | None, Option(metavar="A[,B]", help="The activation's arguments.")] = None
    scale_a: Annotated[str | None, Option(help="scalar or rows.")] = None
    scale_b: Annotated[str | None, Option(help="scalar or columns.")] = None
    alpha_vector: Annotated[str | None, Option(help="rows or columns.")] = None
    scale_c: Annotated[bool, Option("--scale-c", help="Scale C.")] = False
    scale_d: Annotated[bool, Option("--scale-d", help="Scale the result.")] = False
    aux: Annotated[bool, Option("--aux", help="Also write the activation's input.")] = False
    amax: Annotated[bool, Option("--amax", help="Also write the largest magnitude.")] = False
    gate: Annotated[bool, Option("--gate", help="End with gate * D + gate.")] = False
    bias_gradient: Annotated[str | None, Option(help="Also write the sums of a, b or d.")] = None
    stochastic_rounding: Annotated[bool, Option("--stochastic-rounding", help="For fp8 output.")] = False
    batch_invariant: Annotated[bool, Option("--batch-invariant", help="A row's bits do not depend on M.")] = False
    target: TargetFlag = None
    device: DeviceFlag = None
    settings: SetFlag = None

    def problem(self) -> Problem:
        a, b = (operand_type(name).dtype for name in self._type_names.values())
        arguments = self._arguments(TF32 in (a, b))
        a, b = stored_as(a), stored_as(b)
        plain = dense_problem(2, 2, 2, F32, layout=self.layout).type
        d = Tensor(result_type(a, b, None, arguments), plain.d.axes)
        tensors = {
            "a": Tensor(a, plain.a.axes),
            "b": Tensor(b, plain.b.axes),
            "d": d,
            **self._encoding_tensors(),
            **self._epilogue_tensors(a, d, arguments),
        }
        if self.batching not in _BATCHINGS:
            raise unknown("batching", self.batching, _BATCHINGS)
        batching = plain.batching if self.batching == "strided" and self.batch <= 1 else _BATCHINGS[self.batching]
        problem_type = type_of_call(tensors, batching, arguments)
        kernel_scalars(problem_type, arguments)
        return Problem(problem_type, self.m, self.n, self.k, self.batch).densely_packed()

    def scalars(self) -> dict[str, complex]:
        """alpha, beta and the activation's numbers, as `runtime.host.sample_call` takes them."""
        problem_type = self.problem().type
        values = kernel_scalars(problem_type, self._arguments(False))
        numbers = {name: complex(values[name], values[f"{name}.imag"]) for name in problem_type.epilogue.scalars}
        return {"activation": values["activation"], **{n: v if v.imag else v.real for n, v in numbers.items()}}

    def fixed(self) -> dict[str, Any]:
        """Return the fields of `Solution` that --set asks for."""
        return fixed_fields(parse_settings(self.settings), self.chosen_target(), self.problem().type)

    def subsumed(self) -> list[str]:
        """Return the hints in --set that are left to the scheduler."""
        return subsumed_names(parse_settings(self.settings), self.chosen_target())

    def open_device(self) -> Device:
        """The commands show or write a kernel's binary, so with no GPU they still pass over what ptxas refuses."""
        device = open_device(self.target, self.device)
        if device.is_emulated and device.target.vendor == "nvidia":
            return EmulatedDevice(device.target, assembles=has_assembler(device.target))
        return device if self.target else active_libraries().device_as_stored(device)

    def chosen_target(self) -> Target:
        return self.open_device().target

    @property
    def _type_names(self) -> dict[str, str]:
        return {"a": self.dtype, "b": self.dtype_b or self.dtype}

    def _encoding_tensors(self) -> dict[str, Tensor]:
        """Laid out as `quantize` and `compress` do."""
        if self.sparse not in (None, "a", "b"):
            raise unknown("sparse operand", self.sparse, "ab")
        if self.metadata_layout is not None and not self.sparse:
            raise InvalidInput("--metadata-layout is for a sparse operand; add --sparse a or --sparse b")
        tensors = {"metadata": metadata_tensor(self.sparse, self.metadata_layout != 0)} if self.sparse else {}
        for side, name in self._type_names.items():
            if scaling := operand_type(name).scaling:
                tensors[f"{side}_scales"] = named_scales(scaling, side).tensor
        return tensors

    def _arguments(self, is_tf32: bool) -> dict[str, Any]:
        """Return the options as `gemmsmith.matmul` would be given them, with True for an array."""
        if self.conjugate not in (None, "a", "b", "ab"):
            raise unknown("operand to conjugate", self.conjugate, ("a", "b", "ab"))
        if is_tf32 and self.precision:
            raise InvalidInput("--dtype tf32 already sets the precision; use --dtype f32 with --precision")
        precision = "tf32" if is_tf32 else self.precision
        activations = _items(self.activation)
        is_gradient = any(name in FORMULAS and FORMULAS[name].is_gradient for name in activations)
        same = ("out_dtype", "input_rounding", "accumulate", "activation_index")
        switches = ("fast_accumulate", "stochastic_rounding", "batch_invariant")
        arguments = {
            **{name: getattr(self, name) for name in (*same, *switches)},
            **{f"conjugate_{side}": True for side in self.conjugate or ""},
            **{f"{side}.format": name for side, name in self._type_names.items() if name in QUANTIZED},
            **{f"{side}.metadata": True for side in "ab" if side == self.sparse},
            "precision": _items(precision) if precision and "," in precision else precision,
            "alpha": _number("--alpha", self.alpha),
            "beta": (beta := _number("--beta", self.beta)),
            "c": beta != 0 or None,
            "activation": activations,
            "activation_args": [_number("--activation-args", text) for text in _items(self.activation_args)],
            "aux": is_gradient or None,
            "aux_out": self.aux or None,
            "bias_gradient_of": self.bias_gradient,
            "bias_gradient_out": self.bias_gradient,
        }
        return {name: value for name, value in arguments.items() if value is not None}

    def _epilogue_tensors(self, a: DType, d: Tensor, arguments: dict[str, Any]) -> dict[str, Tensor]:
        if self.bias and self.row_bias:
            raise InvalidInput("there is one bias; give --bias or --row-bias")
        scale = a.real if a.real.bits == 64 else F32
        wide = d.dtype if d.dtype.bits > 8 else I32 if d.dtype.kind == "int" else F32
        summed = "m" if self.bias_gradient == "a" or (self.bias_gradient == "d" and self.row_bias) else "n"
        tensors = {
            "c": "c" in arguments and d,
            "bias": (self.bias or self.row_bias) and Tensor(wide, "m" if self.row_bias else "n"),
            "aux": ("aux" in arguments or self.aux) and Tensor(wide, d.axes),
            "gate": self.gate and d,
            "amax": self.amax and Tensor(F32, ""),
            "scale_c": self.scale_c and Tensor(scale, ""),
            "scale_d": self.scale_d and Tensor(scale, ""),
            "bias_gradient": bool(self.bias_gradient) and Tensor(wide, summed),
        }
        forms = {"scale_a": ("scalar", "rows"), "scale_b": ("scalar", "columns"), "alpha_vector": ("rows", "columns")}
        for name, valid in forms.items():
            if (form := getattr(self, name)) is not None:
                if form not in valid:
                    raise unknown(f"form of {name}", form, valid)
                tensors[name] = Tensor(scale, _VECTORS[form])
        return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _items(text: str | None) -> list[str]:
    return [] if text is None else [item.strip() for item in text.split(",")]


def _number(flag: str, text: str) -> complex:
    try:
        number = complex(text)
    except ValueError:
        raise InvalidInput(f"{flag} takes a number such as 0.5 or 1+2j, not {text!r:.40}") from None
    return number if number.imag else number.real


def parse_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    """Values are YAML, as in Tensile's files, and a list may go without its brackets: MatrixInstruction=16,16,16,1."""
    asked: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        try:
            value = yaml.safe_load(f"[{text}]" if "," in text and not text.startswith("[") else text or '""')
        except (yaml.YAMLError, ValueError, RecursionError):
            equals = ""
        if not equals:
            raise InvalidInput(f"--set takes NAME=VALUE, such as DepthU=64, not {setting!r:.60}")
        if asked.setdefault(name, value) != value:
            raise InvalidInput(f"--set gives {name} two values; keep one")
    return asked


def takes_problem(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter is a `ProblemFlags`."""
    own = list(inspect.signature(command).parameters.values())[1:]
    spread = [*inspect.signature(ProblemFlags).parameters.values(), *(p.replace(kind=p.KEYWORD_ONLY) for p in own)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(ProblemFlags(**{field.name: values.pop(field.name) for field in fields(ProblemFlags)}), **values)

    run.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return run
