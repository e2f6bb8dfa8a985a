"""Why a solution cannot read operands or scales that were shuffled in advance."""

from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.operands.units import density
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.tiling import Tiling


def shuffle_refusals(g: Tiling) -> Refusals:
    problem_type, solution = g.problem_type, g.solution
    for name in problem_type.tensors:
        if not (shuffle := problem_type.shuffle(name)):
            continue
        side = problem_type.operand_of(name)
        if solution.loop != "cooperative":
            text = f"a copy engine cannot read {name}, which is shuffled; use loop=cooperative"
            yield Refusal(text, ["loop"], is_of_another_loop=True)
        if solution.of("pack", side):
            yield Refusal(f"{name} is shuffled, and is read as it lies; drop pack_{side}", [f"pack_{side}"])
        if side == "b" and g.gathers_pairs:
            yield from not_a_multiple("tile_n", solution.tile_n, 2 * shuffle.rows, f"a group of {name} for each half")
        blocks = {AXIS_OF[side]: shuffle.rows, "k": int(shuffle.depth / density(problem_type, name))}
        for axis, block in blocks.items():
            if solution.tile(axis) % block and block % solution.tile(axis):
                yield Refusal(
                    f"tile_{axis}={solution.tile(axis)} cuts across the blocks of {block} that {name} is shuffled in; "
                    "use a multiple of that, or a power of two",
                    [f"tile_{axis}"],
                )
