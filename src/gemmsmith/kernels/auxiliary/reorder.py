"""The kernel that copies a contraction's operands into the workspace, contiguous along K's first index.

A copy is a table of 16-byte vectors. Its columns run along that index, and its rows through all other axes, in the
order in which the source has them. A work-group takes a block of the table, which is as wide as the host says. Where
the source is contiguous along the rows, the block is turned in shared memory, so that loads and stores both fill
whole cache lines. One launch copies both operands.

Arguments start with the operand: "a.source" and "a.copy" are addresses, and "a.source2" and "a.copy2" their strides
along the second of the other axes, which has "a.size2" positions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import I64, Bytes, Pointer, SharedBuffer, Value
from gemmsmith.kernels.description import AUXILIARY_THREADS, CACHE_LINE_BYTES, Call, KernelDescription, Launch
from gemmsmith.kernels.references import Argument, Ref
from gemmsmith.kernels.scheduler.mapping import Divisor
from gemmsmith.problem.indexed import IndexStrides
from gemmsmith.problem.stored_axes import stored_letters
from gemmsmith.solution.operands.reordering import Reordering
from gemmsmith.solution.schedule import divisor_arguments
from gemmsmith.targets import MAX_ACCESS_BYTES

BLOCK_VECTORS = 2 * AUXILIARY_THREADS
BLOCK_BITS = BLOCK_VECTORS.bit_length() - 1
LINE_VECTORS = CACHE_LINE_BYTES // MAX_ACCESS_BYTES
TURNING_BYTES = (BLOCK_VECTORS + BLOCK_VECTORS // LINE_VECTORS) * MAX_ACCESS_BYTES


class _Spot(NamedTuple):
    """One vector of a block."""

    row: Value
    column: Value


class _Axis(NamedTuple):
    size: int
    source: int  # The strides, in bytes.
    copy: int


def _source_width(plan: Reordering, side: str) -> int:
    """Return the elements that one load takes along the leading index, or 0 if the source is not contiguous there."""
    tensor, run = plan.asked_type.tensors[side], plan.asked.fastest_run(side, "k")
    if tensor.fastest != "k" or tensor.strided or run[0] != plan.lead:
        return 0
    is_known = run == plan.lead or plan.sides != "ab"  # Otherwise the tensor speaks of more indices than this one.
    return min(tensor.aligned_elements, tensor.whole_elements) if is_known else 1


class _Block:
    """One work-group's part of one operand."""

    def __init__(self, plan: Reordering, side: str, number: Value) -> None:
        self.side, self.element_bytes = side, plan.asked_type.tensors[side].dtype.bytes
        self.rank = len(stored_letters(plan.asked, side)) - 1
        self.width = _source_width(plan, side)
        self.column_bits = self._argument("column_bits")
        self.row_bits = ir.constant(BLOCK_BITS) - self.column_bits
        down, across = Divisor.named(f"{side}.across").divmod(number)
        self.corner = _Spot(down << self.row_bits, across << self.column_bits)

    def _argument(self, name: str, type: ir.Type = ir.I32) -> Value:
        return ir.param(f"{self.side}.{name}", type)

    def copy(self, buffer: SharedBuffer) -> None:
        numbers = [ir.thread_id() + first for first in range(0, BLOCK_VECTORS, AUXILIARY_THREADS)]
        stored = [_Spot(*_cut(number, self.column_bits)) for number in numbers]
        if self.width:
            vectors = self._load(stored)
        else:
            loaded = [_Spot(*_cut(number, self.row_bits)[::-1]) for number in numbers]
            for spot, vector in zip(loaded, self._load(loaded), strict=True):
                number = (spot.row << self.column_bits) + spot.column
                ir.store_shared(buffer, _padded(number), vector, MAX_ACCESS_BYTES)
            ir.barrier()
            vectors = [ir.load_shared(buffer, _padded(number), MAX_ACCESS_BYTES) for number in numbers]
        for spot, vector in zip(stored, vectors, strict=True):
            self._store(spot, vector)

    def _digits(self, row: Value) -> Iterator[tuple[int, Value]]:
        """Yield the number of each other axis, and the row's position along it."""
        for axis in range(1, self.rank):
            row, digit = Divisor.named(f"{self.side}.size{axis}").divmod(row)
            yield axis, digit
        if self.rank:
            yield self.rank, row

    def _load(self, spots: list[_Spot]) -> list[Value]:
        """Start all the loads before any is used. What lies past the leading index's end arrives as zeros."""
        width, length = self.width or 1, MAX_ACCESS_BYTES // self.element_bytes
        step = ir.constant(self.element_bytes, I64) if self.width else self._argument("source0", I64)
        loads = []
        for spot in spots:
            row, first = self.corner.row + spot.row, (self.corner.column + spot.column) * length
            address = self._argument("source", I64) + ir.widen(first) * step
            for axis, digit in self._digits(row):
                address = address + ir.widen(digit) * self._argument(f"source{axis}", I64)
            left = ir.select(row < self._argument("rows"), self._argument("length") - first, 0)
            pointers = (Pointer(address + step * skipped, mask=left > skipped) for skipped in range(0, length, width))
            loads.append([ir.load(each, width * self.element_bytes, cache="constant") for each in pointers])
        return [ir.gather([Bytes(part, 0) for part in parts], width * self.element_bytes) for parts in loads]

    def _store(self, spot: _Spot, vector: Value) -> None:
        row, column = self.corner.row + spot.row, self.corner.column + spot.column
        offset = column * MAX_ACCESS_BYTES
        for axis, digit in self._digits(row):
            offset = offset + digit * self._argument(f"copy{axis}")
        is_inside = (row < self._argument("rows")) & (column < self._argument("columns"))
        ir.store(Pointer(ir.window(self._argument("copy", I64)), offset, mask=is_inside), vector, MAX_ACCESS_BYTES)


def _cut(number: Value, bits: Value) -> tuple[Value, Value]:
    """Return what lies above the low `bits` of a number, and those bits."""
    high = number >> bits
    return high, number - (high << bits)


def _padded(number: Value) -> Value:
    """Return a vector's place in shared memory. A gap after each line keeps a column's vectors in different banks."""
    return (number + number // LINE_VECTORS) * MAX_ACCESS_BYTES


class Reorder(KernelDescription):
    role = "reorder"

    def __init__(self, plan: Reordering) -> None:
        self.plan = plan

    def write(self) -> None:
        is_turned = not all(_source_width(self.plan, side) for side in self.plan.sides)
        buffer = ir.shared("turned block", TURNING_BYTES * is_turned)
        with ir.when(ir.param("k") > 0):  # With alpha at zero it is launched all the same, and must read nothing.
            for side in self.plan.sides:
                number = ir.group_id() - ir.param(f"{side}.first_group")
                with ir.when((number >= 0) & (number < ir.param(f"{side}.groups"))):
                    _Block(self.plan, side, number).copy(buffer)

    def reserve(self, call: Call) -> None:
        for side in self.plan.sides:
            room = call.reserve(self.plan.copy_bytes(call.asked, side))
            strides = call.strides[side]
            assert isinstance(strides, IndexStrides)
            call.arguments[f"{side}.copy"] = room
            call.place(side, (Ref(room.name, room.offset + strides.start), strides))

    def launches(self, call: Call) -> Iterator[Launch]:
        arguments, groups = dict(call.arguments), 0
        for side in self.plan.sides:
            count, own = self._arguments(call, side)
            arguments |= {f"{side}.{name}": value for name, value in own.items()} | {f"{side}.first_group": groups}
            groups += count
        yield Launch(self.role, groups, arguments)

    def _arguments(self, call: Call, side: str) -> tuple[int, dict[str, Argument]]:
        """Return an operand's work-groups, and its arguments."""
        source, extents = call.asked_strides[side], call.asked.index_extents
        assert isinstance(source, IndexStrides)
        steps = dict(source.by_index)
        copy = self.plan.copy(self.plan.extents(extents), side)
        start = source.start - sum(axis.origin * axis.stride(steps) for axis, _ in copy.axes)
        lead, *others = (_Axis(axis.size, axis.stride(steps), stride) for axis, stride in copy.axes)
        lead, others = _lengthened(lead._replace(size=extents.size(self.plan.lead)), others)
        others.sort(key=lambda axis: (axis.source == 0, abs(axis.source)))

        rows = 1
        columns = ceil_div(lead.size, self.plan.vector_length) * self.plan.vector_length
        columns = columns * lead.copy // MAX_ACCESS_BYTES
        arguments: dict[str, Argument] = {"source": Ref(side, start), "source0": lead.source, "length": lead.size}
        for number, axis in enumerate(others, 1):
            arguments |= {f"source{number}": axis.source, f"copy{number}": axis.copy}
            arguments.update(divisor_arguments(f"size{number}", axis.size))
            rows *= axis.size
        widest = BLOCK_VECTORS if _source_width(self.plan, side) else LINE_VECTORS
        column_bits = (min(max(columns, 1), widest) - 1).bit_length()
        across = ceil_div(columns, 1 << column_bits)
        groups = across * ceil_div(rows, BLOCK_VECTORS >> column_bits)
        arguments.update(divisor_arguments("across", across))
        return groups, arguments | {"rows": rows, "columns": columns, "column_bits": column_bits, "groups": groups}


def _lengthened(lead: _Axis, others: list[_Axis]) -> tuple[_Axis, list[_Axis]]:
    """Let the leading axis take in those that continue it in both the source and the copy. They keep one position."""
    rest = []
    for axis in others:
        continues = (axis.source, axis.copy) == (lead.size * lead.source, lead.size * lead.copy)
        lead = lead._replace(size=lead.size * axis.size) if continues else lead
        rest.append(axis._replace(size=1) if continues else axis)
    return lead, rest
