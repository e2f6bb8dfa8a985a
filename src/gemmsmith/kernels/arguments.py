"""The sizes and tensors of one product, as a kernel reads them from its arguments.

Arguments go by name: "m", "n", "k" and "batch" are sizes, "a" is A's address, and "a.m" and "a.batch"
are its strides in bytes. Every form of batching ends in the same `Product`, so nothing later knows
which form it was. Each value is fetched where it is first used, which keeps scalar registers free.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.ir import I32, I64, Operand, Value
from gemmsmith.kernels.operands.indices import Indices
from gemmsmith.kernels.operands.rows import RowIndex
from gemmsmith.problem import ProblemType, Tensor

RECORD_FIELD_BYTES = 8


def record_fields(problem_type: ProblemType) -> list[str]:
    """Return the 64-bit fields that describe each product of a list, in order."""
    per_product = [name for name in problem_type.tensors if problem_type.has_batches(name)]
    strides = [f"{name}.{axis}" for name in per_product for axis in problem_type.tensors[name].axes]
    return ["m", "n", "k", *per_product, *strides]


@dataclass(frozen=True)
class View:
    tensor: Tensor
    address: Value
    long_stride: Callable[[str], Value]
    indices: Indices | None = None  # In a contraction. The strides are then those of each axis's fastest run.
    rows: RowIndex | None = None  # If positions along its slow axis are looked up.

    def is_unit(self, axis: str) -> bool:
        return axis == self.tensor.fastest and not self.tensor.strided

    def stride(self, axis: str, *, wide: bool = True) -> Value:
        if self.is_unit(axis):
            return ir.constant(self.tensor.dtype.bytes, I64 if wide else I32)
        return self.long_stride(axis) if wide else ir.extract(self.long_stride(axis), 0)

    @property
    def is_split(self) -> bool:
        """Whether an axis takes more than one stride."""
        return bool(self.rows) or (self.indices is not None and any(map(self.indices.is_split, self.tensor.axes)))

    def offset(self, axis: str, position: Operand, *, wide: bool = True) -> Value:
        if self.indices:
            return self.indices.offset(self.tensor, axis, position, wide=wide)
        if self.rows and axis == self.tensor.axes[0]:
            position = self.rows.row(position)
        return (ir.widen(position) if wide else position) * self.stride(axis, wide=wide)

    def at(self, position: dict[str, Operand]) -> Value:
        """Return the address of an element. Axes that the tensor lacks are ignored."""
        address = self.address
        for axis in self.tensor.axes:
            address = address + self.offset(axis, position.get(axis, 0))
        return address


@dataclass(frozen=True)
class Product:
    problem_type: ProblemType
    index: Value  # Its batch or group.
    start: Operand = 0  # Along the ragged axis, if there is one,
    length: Value | None = None  # and its size there.
    depth: str = "k"  # The argument that holds K. It is zero when alpha is, while "stored_k" never changes.

    @staticmethod
    def numbered(problem_type: ProblemType, index: Value, start: Value | None = None, *, depth: str = "k") -> "Product":
        """Offsets are clamped to run forward and stay inside, so bad ones cannot make a kernel stray."""
        if not problem_type.ragged_axis:
            return Product(problem_type, index, depth=depth)

        def end_of(group: Value, at_least: Operand) -> Value:
            end = ir.load_uniform(ir.param("offsets", I64) + ir.widen(group) * 4, I32)
            return ir.maximum(ir.minimum(end, ir.param(depth if problem_type.ragged_axis == "k" else "m")), at_least)

        if start is None:
            start = ir.select(index > 0, end_of(ir.maximum(index - 1, 0), 0), 0)
        return Product(problem_type, index, start, end_of(index, start) - start, depth)

    def _argument(self, name: str, type: ir.Type) -> Value:
        if self.problem_type.batching == "list" and name in (fields := record_fields(self.problem_type)):
            place = ir.widen(self.index) * len(fields) + fields.index(name)
            return ir.load_uniform(ir.param("records", I64) + place * RECORD_FIELD_BYTES, type)
        return ir.param(name, type)

    def address_of(self, name: str) -> Value:
        """Give a tensor's address as the call passed it, before any batch is added."""
        return self._argument(name, I64)

    def size(self, axis: str) -> Value:
        if axis == self.problem_type.ragged_axis and self.length is not None:
            return self.length
        if axis == "k" and self.problem_type.batching != "list":
            return ir.param(self.depth)
        size = self._argument(axis, I32)  # The launch's own K is the largest of the list's.
        return ir.minimum(size, ir.param(self.depth)) if axis == "k" and self.problem_type.epilogue.alpha else size

    def view(self, name: str, tensor: Tensor | None = None) -> View:
        """Return a tensor of the problem, or with `tensor` given, one in the workspace that is shaped like it."""
        problem_type, is_own = self.problem_type, tensor is None
        tensor = tensor or problem_type.tensors[name]
        view = View(tensor, self._argument(name, I64), lambda axis: self._argument(f"{name}.{axis}", I64))
        if problem_type.contraction:
            view = replace(view, indices=Indices(problem_type.contraction, name))
            return replace(view, address=view.address + view.offset("batch", self.index))
        if is_own and name == problem_type.gathered:
            return replace(view, rows=RowIndex(self.start, self.size(tensor.axes[0])))
        if problem_type.ragged_axis and problem_type.ragged_axis in tensor.axes:
            address = view.at({problem_type.ragged_axis: self.start})
        elif is_own and problem_type.is_indirect(name):
            address = ir.load_uniform(view.address + ir.widen(self.index) * 8, I64)
        elif is_own and (problem_type.batching == "list" or not problem_type.has_batches(name)):
            address = view.address
        else:
            address = view.address + ir.widen(self.index) * ir.param(f"{name}.batch", I64)
        return View(tensor, address, view.long_stride)

    def descriptor_position(self, name: str, position: dict[str, Operand]) -> list[Operand]:
        """Coordinates for the copy engine, fastest first. A broadcast tensor has the one batch 0."""
        axes, ragged = self.problem_type.tensors[name].axes, self.problem_type.ragged_axis
        coordinates = [position[axis] + self.start if axis == ragged else position[axis] for axis in reversed(axes)]
        if contraction := self.problem_type.contraction:
            return [*coordinates, *Indices(contraction, name).batch_coordinates(self.index)]
        return (
            [*coordinates, self.index * ir.param(f"{name}.batched")]
            if self.problem_type.has_batches(name)
            else coordinates
        )
