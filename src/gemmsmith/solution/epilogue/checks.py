"""Why a solution cannot serve an epilogue's pairs of columns or its blocks."""

from gemmsmith.problem.epilogue.columns import HALVES
from gemmsmith.solution.epilogue.layouts import block_places, holds_blocks
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.tiling import Tiling

_SHAPE = ["tile_n", "workers_n", "instruction"]


def epilogue_refusals(g: Tiling) -> Refusals:
    """These come before the loop's own refusals, whose geometry relies on them."""
    program, solution = g.problem_type.epilogue.program, g.solution
    quantized = {name: sink.blocks for name, sink in program.sinks.items() if sink.blocks}
    if g.defers_parts and (program.pairs or quantized):
        yield Refusal(
            "store_in_loop stores a few registers at a time, which hold no whole pairs or blocks; drop it",
            ["store_in_loop"],
        )
    if program.pairs:
        yield from _pair_refusals(g)
    for name, blocks in quantized.items():
        columns = program.columns_of(name)
        if not holds_blocks(g.places, block_places(columns, blocks.length), g.target.lanes):
            yield Refusal(
                f"a block of {blocks.length} columns of the result must lie in one wave, but tile_n={solution.tile_n} "
                f"with workers_n={solution.workers_n} cuts it; use a wider tile, with one worker along N",
                _SHAPE,
            )
        if g.problem_type.tensors[name].dtype.is_sub_byte and g.places.run("n") < 2 and columns.pairs != 1:
            yield Refusal(
                "two neighbouring results share a byte, so one thread must hold both; use vector_width_n=2 or more",
                ["vector_width_n", "swap"],
            )
    if solution.store == "remap" and (quantized or not program.sinks) and not g.has_finishing_kernel:
        yield Refusal("store=remap is for plain matrices, not blocks or reductions alone; use store=direct", ["store"])


def _pair_refusals(g: Tiling) -> Refusals:
    solution = g.solution
    yield from not_a_multiple("tile_n", solution.tile_n, 2 * g.pair_step, "the span of a pair of columns")
    if not (g.has_finishing_kernel or g.pairing):
        yield Refusal(
            f"the epilogue pairs columns that lie {g.pair_step} apart in a tile, and with tile_n={solution.tile_n} and "
            f"workers_n={solution.workers_n} those are in different waves; use a wider tile, or fewer workers along N",
            _SHAPE,
        )
    if not g.gathers_pairs:
        return
    function, pairs = g.problem_type.epilogue.function, g.problem_type.epilogue.pairs
    if solution.pack_b and function and function.has_halves_apart:
        yield Refusal("the halves of B are two arrays, which are not packed; use pack_b=False", ["pack_b"])
    for name, plan in g.operands.items():
        if plan.side != "b":
            continue
        if name == "b" and plan.skips_shared and plan.tensor.fastest == "n":
            yield Refusal(
                "the paired columns of B cannot be gathered in this order of its elements; "
                "use direct_to_registers_b=False",
                ["direct_to_registers_b"],
            )
        is_boxed = g.operands["b"].transport in ("tma", "tdm")
        is_scale = plan.scales is not None or "b" in g.decodes
        if is_boxed and not (pairs == HALVES and (is_scale or (name == "b" and not plan.transforms))):
            yield Refusal(
                f"the copy engine does not gather the paired columns of {name} into one tile; use loop=cooperative",
                ["loop"],
            )
        rows, half = plan.block("n"), solution.tile_n // 2
        if not (g.operands["b"].transport == "tma" and plan.scales and rows % half == 0):
            yield from not_a_multiple("tile_n", solution.tile_n, 2 * rows, "a block of B's scales for each half")
