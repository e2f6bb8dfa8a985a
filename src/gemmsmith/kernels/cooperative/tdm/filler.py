"""Keeping the filler bytes of interleaved MX scales out of the result.

Such scales lie four to a row, and the Tensor Data Mover brings whole fours. With K = 160 there are five blocks, so
three bytes of the second four are filler. Their values are zeros, but a filler of 255 is NaN, and so is NaN times
zero. The chunk that holds any is left to the loop for the end of K, which clears them in shared memory.
"""

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Value
from gemmsmith.kernels.cooperative.shared_operand import SharedOperand
from gemmsmith.kernels.operands.scales import entries_along
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry


def moved_with_filler(g: CooperativeGeometry) -> list[str]:
    """Return the tensors of scales whose filler the Tensor Data Mover may bring."""
    interleaved = [name for name, scales in g.scales.items() if scales.blocks.interleave > 1]
    return [name for name in interleaved if g.operands[name].by_engine and g.has_edge("k")]


def depth_before_filler(g: CooperativeGeometry, name: str, item: WorkItem) -> Value:
    """Return a depth below which every whole chunk is free of filler. With no filler, that takes in the last chunk."""
    depth = item.product.size("k")
    blocks = entries_along(g.operands[name], item.product, "k")
    has_filler = (blocks % g.interleave(name)).ne(0)
    return ir.select(has_filler, depth, ir.ceil_div(depth, g.solution.tile_k) * g.solution.tile_k)


def clear_filler(scales: SharedOperand, item: WorkItem, depth: Value) -> None:
    """Write zeros over the scales past the end of K in stage 0, which holds the chunk that starts at `depth`."""
    g, plan = scales.g, scales.g.operands[scales.side]
    rows, blocks = g.solution.tile(plan.axis), plan.stored_depth(g.stage_k)
    inside = ir.minimum(entries_along(plan, item.product, "k") - depth // plan.block("k"), blocks)
    for block in ir.counted(ir.constant(blocks), start=ir.maximum(inside, 0)):
        for first_row in range(0, rows, g.threads):
            row = ir.thread_id() + first_row
            position: dict[str, Operand] = {plan.axis: row, "k": block}
            with ir.when(row < rows):
                scales.write_element(position, Bytes(ir.constant(0), 0))
