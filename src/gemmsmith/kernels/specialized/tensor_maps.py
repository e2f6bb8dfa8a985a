"""The descriptors that the host gives the copy engine."""

from collections.abc import Mapping
from dataclasses import replace

from gemmsmith.arithmetic import ceil_div, larger, smaller, where
from gemmsmith.kernels.description import Call, Placed
from gemmsmith.kernels.references import MAX_ELEMENT_BYTES, Argument, TensorMap
from gemmsmith.kernels.specialized.copies import output_boxes, output_descriptor
from gemmsmith.kernels.specialized.group_ends import with_movable_end
from gemmsmith.problem import Problem, ProblemType, Strides
from gemmsmith.problem.epilogue.columns import part_name
from gemmsmith.problem.indexed import IndexStrides
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.stores import STORE_ROWS

STREAMED_ROWS, STREAMED_DEPTH = 384, 2048


def ring_arguments(call: Call, g: SpecializedGeometry, placed: Mapping[str, Placed]) -> dict[str, Argument]:
    maps = _tensor_maps(call.problem, g, placed, call.schedule.rows)
    return maps | {"stages": g.stages_for(call.schedule.rows)} if g.solution.tile_rows else maps


def _tensor_maps(
    problem: Problem, g: SpecializedGeometry, placed: Mapping[str, Placed], rows: int
) -> dict[str, Argument]:
    def described(part: str, line_length: int, lines: int) -> TensorMap:
        """Where a tensor's columns are paired as halves, each is described as a tensor of its own."""
        name = part.partition(".")[0]
        tensor, (base, strides) = g.kernel_type.tensors[name], placed[part]
        sizes = g.kernel_type.stored_sizes(name, problem.sizes)
        sizes["n"] //= 2 if part_name(name, 1) in placed else 1
        slow, fast = tensor.axes
        extents, steps = [larger(sizes[fast], 1), larger(sizes[slow], 1)], [strides.along(slow)]
        for count, step in _batch_dimensions(problem, g.kernel_type, name, strides):
            extents.append(where(step, count, 1))
            steps.append(step)
        if name in "ab":  # With no K it is never used, but the descriptor must be valid.
            extents = [where(problem.k, extent, 1) for extent in extents]
        units = ceil_div(tensor.dtype.bytes, MAX_ELEMENT_BYTES)
        return TensorMap(
            base=base,
            element_bytes=tensor.dtype.bytes // units,
            extents=(extents[0] * units, *extents[1:]),
            strides=tuple(where(size > 1, step, LINE_BYTES) for step, size in zip(steps, extents[1:], strict=True)),
            box=(line_length * units, lines, 1, 1, 1)[: len(extents)],
        )

    maps: dict[str, Argument] = {}
    for part, places, row_bytes in output_boxes(g):
        length = row_bytes // g.kernel_type.tensors[part.partition(".")[0]].dtype.bytes
        maps[f"{part}.map{places}"] = own = described(
            part, *(STORE_ROWS, length) if g.transposes_boxes else (length, STORE_ROWS)
        )
        if g.kernel_type.ragged_axis == "m":  # Grouped kernels that release 0.1.0 built take the plain one.
            maps[output_descriptor(g, part, places)] = with_movable_end(own)
    for name in g.bulk_outputs if g.solution.tile_rows else ():
        maps[f"{name}.short_map"] = described(name, STORE_ROWS, (rows - 1) % g.store_columns + 1)
    for side in g.engine_sides:
        axis, boxes = AXIS_OF[side], g.boxes(side).part
        whole = short = rows if axis == "m" and g.solution.tile_rows else boxes.fetched_lines
        promotion = _promotion_bytes(problem, g, side)
        if g.has_short_box(side) and axis == g.kernel_type.ragged_axis:
            short = boxes.group_lines
        elif g.has_short_box(side):  # Where only one of the two is used they are the same, and are encoded once.
            short = (problem.sizes[axis] + whole - 1) % whole + 1
            whole = smaller(whole, larger(problem.sizes[axis], short))
        for half in range(g.boxes(side).halves):
            own = replace(described(part_name(side, half), boxes.line_length, whole), promotion_bytes=promotion)
            is_cut = g.kernel_type.ragged_axis == "k"
            maps[f"{part_name(side, half)}.map"] = with_movable_end(own) if is_cut else own
        maps[f"{side}.short_map"] = replace(described(side, boxes.line_length, short), promotion_bytes=promotion)
    return maps


def _promotion_bytes(problem: Problem, g: SpecializedGeometry, side: str) -> int:
    """Return two lines where the second is the next chunk of a long row, which few other tiles will ask for.

    There it gained up to 7% on an H100. Anywhere else it cost up to 9% on an H200.
    """
    boxes = g.boxes(side)
    if side in g.decodes:
        return 2 * LINE_BYTES
    if boxes.axes[1] != "k" or boxes.columns > 1:
        return LINE_BYTES
    if g.kernel_type.ragged_axis:
        return 2 * LINE_BYTES
    for_long_rows = where(problem.k >= STREAMED_DEPTH, 2 * LINE_BYTES, LINE_BYTES)
    return where(problem.sizes["n" if side == "a" else "m"] <= STREAMED_ROWS, for_long_rows, LINE_BYTES)


def _batch_dimensions(problem: Problem, kernel_type: ProblemType, name: str, strides: Strides) -> list[tuple[int, int]]:
    """Return the count and the stride of each batch dimension."""
    if not kernel_type.contraction:
        return [(problem.batch, strides.batch)] * kernel_type.has_batches(name)
    steps = dict(strides.by_index) if isinstance(strides, IndexStrides) else {}  # A packed operand has one run.
    runs = kernel_type.contraction.runs(name, "batch")
    return [(max(problem.index_extents.size(run), 1), steps.get(run[0], strides.batch)) for run in runs]
