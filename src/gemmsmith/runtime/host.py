"""A call on host arrays: running it on any device, making one up, and checking its result.

Every array has three axes: (batch, M, K) for A, (batch, K, N) for B, and (batch, M, N) for the rest,
with length one where a tensor has no such axis. Scales and metadata have their operand's axes, and
every length is in stored units: a sub-byte operand is an array of bytes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gemmsmith.problem import Problem, ProblemType, Strides, Tensor
from gemmsmith.problem.dtypes import E2M1, Array, DType, quantize
from gemmsmith.problem.encoding import regrouped
from gemmsmith.problem.epilogue.function import NUMBER_NAMES, SECOND_HALF
from gemmsmith.problem.reference import Expected, reference, widen
from gemmsmith.problem.tensor import describe
from gemmsmith.runtime.device import Device, Executable
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.runtime.host_encoded import decoded, fill_encoded, is_coded, unshuffled
from gemmsmith.runtime.prepared import Prepared
from gemmsmith.runtime.scalars import scalar_arguments

POISON = 0xFF  # NaN in every float type but the FNUZ ones.


def matrix_axes(name: str, sparse: str = "") -> str:
    """The metadata has those of the `sparse` operand."""
    return {"a": "mk", "b": "kn"}.get(
        sparse if name == "metadata" else name.removesuffix("_scales").removesuffix("_zeros"), "mn"
    )


def strides_of(name: str, shape: tuple[int, ...], steps: tuple[int, ...], sparse: str = "") -> Strides:
    axes = ("batch", *matrix_axes(name, sparse))
    return Strides(**{axis: step if size > 1 else 0 for axis, size, step in zip(axes, shape, steps, strict=True)})


@dataclass(frozen=True)
class HostCall:
    problem: Problem
    arrays: dict[str, Array]
    scalars: dict[str, complex] = field(default_factory=dict)
    offsets: Array | None = None  # The running ends of ragged groups.

    @property
    def strides(self) -> dict[str, Strides]:
        sparse = self.problem.type.sparse
        return {name: strides_of(name, array.shape, array.strides, sparse) for name, array in self.arrays.items()}

    def described(self) -> "HostCall":
        """Return the call with the problem type that these very arrays have."""
        problem_type, strides = self.problem.type, self.strides
        tensors = {
            name: describe(
                tensor.dtype,
                tensor.axes,
                problem_type.stored_sizes(name, self.problem.sizes),
                strides[name],
                self.arrays[name].ctypes.data,
            )
            for name, tensor in problem_type.tensors.items()
        }
        return replace(
            self,
            problem=replace(self.problem, type=problem_type.with_tensors(tensors).within_groups()).within_parts(
                strides
            ),
        )

    def run(self, prepared: Prepared) -> None:
        self.run_on(prepared.device, prepared.run)

    def run_on(self, device: Device, executable: Executable) -> None:
        problem_type = self.problem.type
        tables = {
            name: np.zeros(self.problem.batch, np.int64)
            for name in problem_type.tensors
            if problem_type.is_indirect(name)
        }
        extra = {f"{name}.table": table for name, table in tables.items()}
        extra |= {} if self.offsets is None else {"offsets": self.offsets}
        with device.holding({**self.arrays, **extra}, list(problem_type.outputs)) as addresses:
            for name, table in tables.items():
                device.write(
                    addresses[f"{name}.table"], addresses[name] + self.strides[name].batch * np.arange(len(table))
                )
                addresses[name] = addresses[f"{name}.table"]
            executable(addresses | self.second_half(addresses), scalar_arguments(problem_type, self.scalars), 0)

    @property
    def _is_one_matrix(self) -> bool:
        """A function sees all groups of rows as one matrix."""
        return self.problem.type.ragged_axis == "m" and self.problem.type.epilogue.function is not None

    def second_half(self, addresses: Mapping[str, int]) -> dict[str, int]:
        """Where a kernel takes the halves of B as two arrays, both are here parts of one."""
        function = self.problem.type.epilogue.function
        is_apart = function and function.has_halves_apart
        return {SECOND_HALF: addresses["b"] + self.problem.places * self.strides["b"].n} if is_apart else {}

    def _products(self) -> Iterator[dict[str, Array]]:
        """Views of the arrays, in the largest pieces that the reference can take at once."""
        problem_type = self.problem.type
        if self.offsets is None or self._is_one_matrix:
            yield self.arrays
            return
        ends = self.offsets.tolist()
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            views = {}
            for name, array in self.arrays.items():
                ragged = (
                    problem_type.ragged_axis if problem_type.ragged_axis in problem_type.tensors[name].axes else None
                )
                cuts = [
                    slice(start, end) if axis == ragged else slice(None)
                    for axis in matrix_axes(name, problem_type.sparse)
                ]
                views[name] = array[(slice(group, group + 1) if len(array) > 1 else slice(None), *cuts)]
            yield views

    def expected(self) -> list[tuple[str, Array, Expected]]:
        """Return each output, or a part of one, with what it should hold. Ask before the call if C is D."""
        problem_type, parts = self.problem.type, []
        across_batches = problem_type.epilogue.across_batches
        for stored in self._products():
            views = stored | unshuffled(stored, self.problem)
            inputs = {name: widen(view) for name, view in views.items() if name not in problem_type.outputs}
            if problem_type.is_encoded:
                inputs |= decoded(views, problem_type, "a") | decoded(views, problem_type, "b")
            batches = max(len(views[name]) for name in problem_type.outputs if name not in across_batches)
            inputs["a"] = np.broadcast_to(inputs["a"], (batches, *inputs["a"].shape[1:]))
            ends = self.offsets.tolist() if self.offsets is not None and self._is_one_matrix else None
            results = reference(problem_type, inputs, self.scalars, ends=ends)
            parts += [(name, views[name], result) for name, result in results.items()]
        return merged_across_batches(parts, problem_type)


def merged_across_batches(
    parts: list[tuple[str, Array, Expected]], problem_type: ProblemType
) -> list[tuple[str, Array, Expected]]:
    """An output that all products share holds the largest of their values."""
    for name in problem_type.epilogue.across_batches:
        peaks = sorted((part for part in parts if part[0] == name), key=lambda part: part[2].value)
        parts = [part for part in parts if part[0] != name] + peaks[-1:]
    return parts


def mistakes(expected: list[tuple[str, Array, Expected]]) -> list[str]:
    """Return a line for each output that is wrong."""
    found = []
    for name, actual, result in expected:
        if actual.dtype == np.uint8:  # The only output that is packed.
            actual = regrouped(actual, 8, E2M1.bits, np).view(E2M1.numpy)
        wrong = np.broadcast_to(result.wrong(widen(actual)), actual.shape)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            value, bound = (np.broadcast_to(part, actual.shape)[at] for part in (result.value, result.bound))
            found.append(
                f"{name}: {wrong.sum()} of {wrong.size} wrong; at {at} got {actual[at]}, not {value:.7g} ± {bound:.2g}"
            )
    return found


def blank(problem: Problem, name: str, tensor: Tensor) -> Array:
    """Return a poisoned array with the strides of `problem.dense_strides`."""
    strides = problem.dense_strides(name)
    axes = ("batch", *matrix_axes(name, problem.type.sparse))
    sizes, steps = problem.stored_sizes(name), [strides.along(axis) for axis in axes]
    shape = [sizes[axis] if axis in ("batch", *tensor.axes) else 1 for axis in axes]
    reach = max(size * step for size, step in zip(shape, steps, strict=True)) if all(shape) else 0
    block = aligned_bytes(max(reach, tensor.dtype.bytes), POISON)
    return np.ndarray(shape, tensor.dtype.stored_numpy, block, strides=steps)


_LEAST_NORMAL_F16 = 2.0**-14


def sample_scalars(seed: int = 0) -> dict[str, complex]:
    return {"alpha": 2, "beta": -1, "activation_a": 0, "activation_b": 2, "seed": seed} | dict.fromkeys(NUMBER_NAMES, 2)


def _sample_values(chance: np.random.Generator, shape: tuple[int, ...], dtype: DType, integers: bool) -> Array:
    whole = integers or dtype.kind == "int"
    draws = [chance.integers(-3, 4, shape) if whole else chance.standard_normal(shape) for _ in "ri"]
    if not whole:  # gfx90a's matrix instructions flush what is subnormal in f16, which no bound should have to cover.
        draws = [np.where(abs(draw) < _LEAST_NORMAL_F16, 0, draw) for draw in draws]
    return draws[0] + 1j * draws[1] if dtype.kind == "complex" else draws[0].astype(np.float64)


def sample_call(problem: Problem, seed: int = 0, *, integers: bool = False, **scalars: complex) -> HostCall:
    """Dense arrays of normal random values, or of small integers whose sums are exact in any order."""
    if problem.type.contraction:
        from gemmsmith.runtime.host_contraction import sample_contraction  # It builds on this module.

        return sample_contraction(problem, seed, strides=None, integers=integers, **scalars)
    problem_type, chance, arrays = problem.type, np.random.default_rng(seed), {}
    for name, tensor in problem_type.tensors.items():
        arrays[name] = array = blank(problem, name, tensor)
        if (side := problem_type.operand_of(name)) and (name != side or is_coded(problem_type, side)):
            fill_encoded(array, problem_type, name, chance, integers=integers)
        elif name not in problem_type.outputs:
            values = _sample_values(chance, array.shape, tensor.dtype, integers)
            array[...] = quantize(
                np.where(values == 0, 1, values) if name.startswith("scale") else values, tensor.dtype
            )
    offsets = None
    if problem_type.ragged_axis:
        total = problem.sizes[problem_type.ragged_axis]
        offsets = np.array(
            [*np.sort(chance.integers(0, total + 1, max(problem.batch - 1, 0))), total][: problem.batch], np.int32
        )
    return HostCall(problem, arrays, {**sample_scalars(seed), **scalars}, offsets)


def check(prepared: Prepared, call: HostCall) -> list[str]:
    """Run the call, and say what is wrong with its outputs."""
    expected = call.expected()
    call.run(prepared)
    return mistakes(expected)
