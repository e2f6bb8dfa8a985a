"""Why a solution for the Tensor Data Mover cannot be built. The cooperative loop's checks apply too."""

from gemmsmith.solution.cooperative.checks import broken_vectors, cooperative_refusals
from gemmsmith.solution.cooperative.tdm.geometry import TdmGeometry, TdmTile
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.targets.tdm import MAX_ITERATIONS, PAD_BYTES, PAD_INTERVAL_BYTES

_ABOUT_THREADS = ("load_width", "loads_coalesced", "wave_separate", "direct_to_shared", "direct_to_registers")


def tdm_refusals(g: TdmGeometry) -> Refusals:
    if g.kernel_type.gathered:
        yield Refusal("the copy engine does not gather rows; use loop=cooperative", ["loop"])
    yield from _option_refusals(g)
    for side in g.solution.engine_operands:
        yield from _operand_refusals(g, side)
    yield from not_a_multiple("tile_k", g.solution.tile_k, g.instruction.k, "the instruction's depth")
    for name in g.transported_by("tdm"):
        yield from _padding_refusals(g, name)
    yield from cooperative_refusals(g)
    yield from _cluster_refusals(g)
    for name in g.transported_by("tdm") if g.gathers_pairs else ():
        yield from _half_refusals(g, name)


def _half_refusals(g: TdmGeometry, name: str) -> Refusals:
    tile = g.tiles[name]
    assert isinstance(tile, TdmTile)
    if g.operands[name].side == "b" and (tile.axes[0] != "n" or g.slabs(name, tile) * g.halves(name) % 2):
        yield Refusal(
            f"the epilogue pairs the halves of {name}, so each of its slabs must be whole columns of one half; "
            "use k_major_b=True, engine_operands=a or loop=cooperative",
            ["k_major_b", "engine_operands", "loop"],
        )


def _option_refusals(g: TdmGeometry) -> Refusals:
    solution, operands = g.solution, g.solution.engine_operands
    waves = g.threads // g.target.lanes
    if solution.engine_separate_waves and (operands != "ab" or waves % 2):
        yield Refusal(
            f"engine_separate_waves needs engine_operands=ab and an even number of waves, not {operands} and {waves}; "
            "drop it",
            ["engine_separate_waves", "engine_operands"],
        )
    if not set(solution.engine_iterate) <= set(operands):
        yield Refusal(
            f"engine_iterate={solution.engine_iterate} names more than engine_operands={operands}; drop it",
            ["engine_iterate", "engine_operands"],
        )
    if solution.stagger > 1:
        yield Refusal(
            f"stagger={solution.stagger} is for loads by threads; drop it, or use loop=cooperative", ["stagger", "loop"]
        )
    if solution.shared_parts > 1:
        yield Refusal(
            f"shared_parts={solution.shared_parts} holds a chunk in registers, which the copy engine skips; drop it",
            ["shared_parts"],
        )
    if "shared_writes" in solution.disable and "global_reads" not in solution.disable:
        yield Refusal("the copy engine's global reads are its shared writes; disable global_reads too", ["disable"])
    if not solution.buffer_load and all(plan.by_engine for plan in g.operands.values()):
        yield Refusal(
            "buffer_load=False is for loads by threads, and the copy engine's addresses are always whole; drop it",
            ["buffer_load"],
        )


def _operand_refusals(g: TdmGeometry, side: str) -> Refusals:
    solution = g.solution
    tensor = g.kernel_type.tensors[side]
    other = "ab".replace(side, "")
    remedy = f"use {f'pack_{side}=True, ' * g.can_pack(side)}engine_operands={other} or loop=cooperative"
    for parameter in _ABOUT_THREADS:
        if value := solution.of(parameter, side):
            yield Refusal(
                f"{parameter}_{side}={value} is for loads by threads; drop it, or use engine_operands={other}",
                [f"{parameter}_{side}", "engine_operands"],
            )
    if tensor.backwards:
        yield Refusal(
            f"the copy engine takes only positive strides, which those of {side.upper()} are not; {remedy}",
            [f"pack_{side}", "engine_operands", "loop"],
        )
    if "convert" in g.operands[side].transforms:
        yield Refusal(
            f"the copy engine cannot convert {side.upper()} from {tensor.dtype} "
            f"to {g.operands[side].shared_type}; {remedy}",
            [f"pack_{side}", "engine_operands", "loop"],
        )
    if g.interleave(side) > 1:
        yield Refusal(
            f"k_interleave={solution.k_interleave} reorders {side.upper()}, which the copy engine cannot; drop it",
            ["k_interleave"],
        )
    if side in solution.engine_iterate and g.moves_elements(side):
        yield Refusal(
            f"engine_iterate={solution.engine_iterate} needs {side.upper()} contiguous along its lines; drop it",
            ["engine_iterate"],
        )


def _padding_refusals(g: TdmGeometry, name: str) -> Refusals:
    """Where several arrangements were tried, the first says why none will do."""
    tiles = list(g.unchecked_arrangements(name))
    pad_name = f"pad_scales_{name[0]}" if name in g.scales else f"pad_{name}"
    pad, interval = g.asked("pad", name), g.asked("pad_interval", name)
    if interval is not None and interval < 0:
        yield Refusal(f"pad_interval_{name}={interval} is negative; use 0 to pad every line", [f"pad_interval_{name}"])
    if interval and pad is None:  # An interval must not pass just because no pad was chosen to go with it.
        tiles = [tile for tile in tiles if tile.pad]
    if any(tile.padding and g.slabs(name, tile) for tile in tiles):
        return
    if not tiles and (read := g.transposing_read(name)):  # Nothing else rules out every arrangement.
        yield broken_vectors(name, read)
    tile = next((tile for tile in tiles if tile.padding), tiles[0])
    if tile.pad and tile.pad not in PAD_BYTES:
        nearest = min(
            (size for size in PAD_BYTES if 8 * size % tile.dtype.bits == 0), key=lambda size: abs(size - tile.pad)
        )
        yield Refusal(
            f"{pad_name}={pad} is {tile.pad} bytes, but a descriptor pads a multiple of 4 up to {PAD_BYTES[-1]}; "
            f"the nearest is {8 * nearest // tile.dtype.bits}",
            [pad_name],
        )
    if not tile.padding and tile.iterates:
        yield Refusal(
            f"with engine_iterate, pad_interval_{name}={interval} must be whole lines of {tile.line_bytes} bytes, "
            f"and divide the tile's {tile.lines}; use 0",
            ["engine_iterate", f"pad_interval_{name}"],
        )
    if not tile.padding:
        yield Refusal(
            f"pad_interval_{name}={interval} is neither a line of {tile.line_bytes} bytes nor a power of two from "
            f"{PAD_INTERVAL_BYTES[0]} to {PAD_INTERVAL_BYTES[-1]}, which is all that a descriptor encodes; "
            f"use 0, or engine_iterate={name} for several whole lines",
            [f"pad_interval_{name}", "engine_iterate"],
        )
    if g.halves(name) > 1 and tile.can_be_cut(1):
        yield Refusal(
            f"engine_split cannot halve the {tile.lines} lines of {name.upper()} at the start of a pad interval of "
            f"{tile.interval} bytes; drop it",
            ["engine_split"],
        )
    yield Refusal(
        f"engine_iterate={g.solution.engine_iterate} cannot deal the {tile.dense_bytes // tile.interval} intervals of "
        f"{name.upper()} evenly, {MAX_ITERATIONS} at most to a descriptor; use another pad_interval_{name}",
        ["engine_iterate", f"pad_interval_{name}"],
    )


def _cluster_refusals(g: TdmGeometry) -> Refusals:
    solution, target = g.solution, g.target
    shape = f"cluster_m={solution.cluster_m} by cluster_n={solution.cluster_n}"
    if solution.cluster > target.max_cluster:
        yield Refusal(
            f"{shape} is more than {target.name} allows; use at most {target.max_cluster} work-groups",
            ["cluster_m", "cluster_n"],
        )
    loaded = [name for name in g.operands if not g.operands[name].by_engine]
    if solution.cluster > 1 and loaded:
        yield Refusal(
            f"{shape} keeps work-groups in step, so the copy engine must move {loaded[0]} too; use a cluster of 1",
            ["cluster_m", "cluster_n"],
        )
