"""`tile_rows`: one kernel for tiles of many heights.

With `swap`, M is the instruction's n, which may be any multiple of 8. The kernel has a main loop for each, and is told
how many rows a tile takes. M = 290 with tile_rows=112 is three tiles, and so each takes only 104 rows. Lower tiles make
smaller stages, and the same shared memory then holds more of them.
"""

from typing import TYPE_CHECKING

from gemmsmith.arithmetic import smaller
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.schedule import ROW_STEP
from gemmsmith.solution.specialized.boxes import LINE_BYTES

if TYPE_CHECKING:
    from gemmsmith.solution.specialized.geometry import SpecializedGeometry

MOST_VARYING_STAGES = 8  # Each has two signals, which are set up before the first load.


def stages_that_fit(rows: int, bytes_of_b: int, ring_bytes: int, slots: int) -> int:
    """Return the stages of a launch whose tiles take that many rows. The cost model passes arrays."""
    return smaller(ring_bytes // (rows * LINE_BYTES + bytes_of_b), slots)


def varying_rows_refusals(g: "SpecializedGeometry") -> Refusals:
    solution, kernel_type, epilogue = g.solution, g.kernel_type, g.kernel_type.epilogue
    yield from not_a_multiple("tile_rows", solution.tile_rows, ROW_STEP, "the step of the instruction's n")
    is_plain = not (kernel_type.is_encoded or kernel_type.contraction or g.gathered or g.promotes)
    is_undivided = solution.split_k == solution.cluster_k == 1 and not solution.stream_k
    spans_results = epilogue.program.reductions or any(sink.blocks for sink in epilogue.program.sinks.values())
    needs = {
        "one product or a strided batch": kernel_type.batching in ("single", "strided"),
        "plain operands, whose sums stay in the instruction": is_plain,
        "floating-point operands, which have an instruction for every height": kernel_type.acc_type.kind != "int",
        "A contiguous along K, and D along N": kernel_type.a.fastest == "k" and kernel_type.d.fastest == "n",
        "an epilogue that neither reduces nor quantises": not spans_results,
        f"at most tile_m={solution.tile_m} rows": solution.tile_rows <= solution.tile_m,
        "swap=True, and one instruction across tile_m": solution.swap and g.instruction.n == solution.tile_m,
        f"a tile_k of {LINE_BYTES} bytes": g.boxes("a").columns == 1,
        "cluster_n=1": solution.cluster_n == 1,
        "store_in_loop=False": not solution.store_in_loop,
        "an undivided K": is_undivided,
    }
    for need, is_met in needs.items():
        if not is_met:
            yield Refusal(f"tile_rows={solution.tile_rows} needs {need}; or use tile_rows=0", ["tile_rows"])
