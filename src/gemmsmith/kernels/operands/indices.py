"""From a position along M, N, K or the batch back to the indices of a contraction, and on to an offset.

With k="lr", where l has 8 values, position 19 is l = 3, r = 2. The host supplies a multiplier for each
division, and takes indices that one stride walks as one run, which needs no division within it.

Arguments: "a.k" and "a.k1" are the strides of A's runs along K, "size_l" is the length of the run "l", and
"pad0.l" is the step of index l in the first padding.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.errors import InvalidInput
from gemmsmith.ir import I32, I64, Operand, Value
from gemmsmith.kernels.scheduler.mapping import Divisor
from gemmsmith.problem import Problem, Strides, Tensor
from gemmsmith.problem.contraction import AXES, Contraction, Padding
from gemmsmith.problem.indexed import IndexStrides, describe_indexed, joins, own_indices
from gemmsmith.solution.schedule import divisor_arguments

_SIGN = 2**31  # Added to both sides, it makes one signed comparison of 0 <= position < length.


def _stride_name(name: str, axis: str, run: int) -> str:
    return f"{name}.{axis}{run or ''}"


@dataclass(frozen=True)
class Indices:
    """Those of one tensor."""

    contraction: Contraction
    name: str

    def is_split(self, axis: str) -> bool:
        return len(self.contraction.runs(self.name, axis)) > 1

    def _digits(self, axis: str, position: Operand) -> Iterator[tuple[str, Value]]:
        runs, rest = self.contraction.runs(self.name, axis), ir.as_value(position)
        for run in runs[:-1]:
            rest, digit = Divisor.named(f"size_{run}").divmod(rest)
            yield run, digit
        yield from ((run, rest) for run in runs[-1:])

    def offset(self, tensor: Tensor, axis: str, position: Operand, *, wide: bool) -> Value:
        """Return the offset in bytes."""
        total = ir.constant(0, I64 if wide else I32)
        for number, (run, digit) in enumerate(self._digits(axis, position)):
            stride = ir.param(_stride_name(self.name, axis, number), I64)
            if axis == tensor.fastest and run == self.contraction.fastest_run(self.name, axis) and not tensor.strided:
                stride = ir.constant(tensor.dtype.bytes, I64)
            total = total + (ir.widen(digit) * stride if wide else digit * ir.extract(stride, 0))
        return total

    @property
    def below(self) -> Value:
        """How far negative strides can lead below the address."""
        return ir.param(f"{self.name}.below")

    @property
    def _paddings(self) -> dict[int, Padding]:
        return {number: each for number, each in enumerate(self.contraction.padded) if each.side == self.name}

    def padding_starts(self) -> list[Value]:
        return [ir.param(f"pad{number}.start") for number in self._paddings]

    def padding_parts(self, axis: str, position: Operand) -> list[Value]:
        """Return what a position along one axis adds to the element's place in each padding."""
        digits = dict(self._digits(axis, position)) if self._paddings else {}
        return [
            ir.as_value(
                sum(digit * ir.param(f"pad{number}.{run}") for run, digit in digits.items() if run in each.indices)
            )
            for number, each in self._paddings.items()
        ]

    def holds(self, places: Sequence[Value]) -> Value:
        """Say whether an element at these places lies in none of the paddings."""
        inside = ir.as_value(True)
        for number, place in zip(self._paddings, places, strict=True):
            inside = inside & (place < ir.param(f"pad{number}.end"))
        return inside

    def batch_coordinates(self, batch: Operand) -> list[Operand]:
        """Return the copy engine's coordinate for each run.

        One along which the tensor is broadcast has the one value 0.
        """
        digits = (digit for _, digit in self._digits("batch", batch))
        return [digit * ir.param(f"{self.name}.batched{number or ''}") for number, digit in enumerate(digits)]

    def is_inside(self, position: Mapping[str, Operand]) -> Value:
        """Say whether the element is in none of the tensor's padding. `position` ends with what changes most often."""
        parts = [self.padding_parts(axis, along) for axis, along in position.items()]
        return self.holds([sum(own, start) for start, *own in zip(self.padding_starts(), *parts, strict=True)])


def index_arguments(problem: Problem, strides: Mapping[str, Strides]) -> dict[str, int]:
    """Return the host's half: what `Indices` reads, beyond the arguments of an ordinary product."""
    contraction, extents = problem.type.contraction, problem.index_extents
    arguments = dict[str, int]()
    assert contraction
    for name, tensor in problem.type.tensors.items():
        placed = checked_strides(problem, name, strides[name])
        steps = dict(placed.by_index)
        for axis in AXES:
            for number, run in enumerate(contraction.runs(name, axis)):
                arguments[_stride_name(name, axis, number)] = steps[run[0]]
                if axis == "batch":
                    arguments[f"{name}.batched{number or ''}"] = int(steps[run[0]] != 0)
                arguments.update(divisor_arguments(f"size_{run}", min(extents.size(run), _SIGN - 1)))
        lowest = extents.reach(placed.steps(own_indices(contraction, tensor)))[0]
        arguments[f"{name}.below"] = min(-lowest, _SIGN - 1)
    for number, (padding, bound) in enumerate(zip(contraction.padded, extents.bounds, strict=True)):
        arguments |= {f"pad{number}.{letter}": step for letter, step in zip(padding.indices, bound.steps, strict=True)}
        arguments |= {
            f"pad{number}.start": bound.start % 2**32 - _SIGN,
            f"pad{number}.end": max(bound.length, 0) - _SIGN,
        }
    return arguments


def checked_strides(problem: Problem, name: str, strides: Strides) -> IndexStrides:
    """Refuse strides that break what the kernel was compiled for, since they would give a wrong answer."""
    contraction, extents, tensor = problem.type.contraction, problem.index_extents, problem.type.tensors[name]
    assert contraction
    if not isinstance(strides, IndexStrides):
        raise InvalidInput(f"{name} belongs to a contraction; give it a stride for each index")
    actual = describe_indexed(contraction, extents, name, tensor, strides, 0)
    claimed = {entry for entry in contraction.joined if entry.startswith(f"{name}.")}
    if extents.size(contraction.indices_of(name)) and not (
        tensor.aligned_elements <= actual.aligned_elements
        and tensor.whole_elements <= actual.whole_elements
        and tensor.strided >= actual.strided
        and tensor.far >= actual.far
        and claimed <= set(joins(contraction, extents, name, tensor, strides))
    ):
        raise InvalidInput(
            f"with the strides {dict(strides.by_index)} and sizes {dict(extents.sizes)}, {name} is {actual}, "
            f"but the problem type has {tensor}; describe it as it is"
        )
    return strides
