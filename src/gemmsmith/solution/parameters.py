"""How to compute a product: the choices, and nothing that follows from them.

A zero or None means "derive it". `geometry` works out the rest, and says why a solution is refused.
Each field's type says which main loops honour it. Every other loop refuses it, so a field that says nothing
is refused by all.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from gemmsmith.errors import InvalidInput

T = TypeVar("T")
LoopName = Literal["cooperative", "tdm", "specialized", "specialized warps", "specialized wide"]
AnyLoop = Annotated[T, "cooperative", "tdm", "specialized", "specialized warps", "specialized wide"]
Cooperative = Annotated[T, "cooperative", "tdm"]  # The TDM only changes how that loop's stages are filled.
Deferring = Annotated[T, "cooperative", "tdm", "specialized"]
CopyEngine = Annotated[T, "tdm", "specialized", "specialized warps", "specialized wide"]
Specialized = Annotated[T, "specialized", "specialized warps", "specialized wide"]
Warpgroups = Annotated[T, "specialized"]
Tdm = Annotated[T, "tdm"]
LoneWorkers = Annotated[T, "cooperative", "tdm", "specialized wide"]  # The loops in which a worker may be one thread.

Evicted = Literal["", "a", "b", "d", "ab", "ad", "bd"]
Reordered = Literal["", "a", "b", "ab"]
SplitAlgorithm = Literal["MultipleBuffer", "MultipleBufferSingleKernel", "SingleBuffer"]
# AMD's cache bits, in the order in which Tensile numbers their combinations. Older chips say glc and slc.
CacheBits = Literal["sc0", "sc1", "sc0+sc1", "nt", "sc0+nt", "sc1+nt", "sc0+sc1+nt"]
# Used once; or fetched from, and written to, the device-wide cache.
CachePolicy = Literal["", "streaming", "coherent", CacheBits]
Ablated = Literal[
    "stores", "global_reads", "shared_writes", "shared_reads", "waits", "multiplies", "setup", "everything"
]
# (subject, relation, value), such as ("k", "multiple", 8). `solution.requirements` says what each subject is.
Subject = Literal[
    "m", "n", "k", "batch", "alpha", "beta", "c_is_d", "intensity",
    "a.m", "a.k", "a.batch", "b.k", "b.n", "b.batch", "c.m", "c.n", "c.batch", "d.m", "d.n", "d.batch",
]  # fmt: skip
Requirement = tuple[Subject, Literal["multiple", "==", "<", "<=", ">", ">="], float | int]


def _number(default: int, low: int, high: int) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Solution:
    loop: AnyLoop[Literal["cooperative", "copy_engine"]] = "cooperative"

    # The tile. A worker is the threads that run one instruction: a wave, a warpgroup, or a single thread.
    tile_m: AnyLoop[int] = field(metadata={"range": (1, 1024)})
    tile_n: AnyLoop[int] = field(metadata={"range": (1, 1024)})
    tile_k: AnyLoop[int] = field(metadata={"range": (1, 1024)})
    instruction: AnyLoop[tuple[int, int, int, int] | None] = None  # m, n, k and blocks; None for multiply-adds.
    blocks_m: Cooperative[int] = _number(1, 1, 16)  # The instruction's blocks along M. The rest repeat along N.
    workers_m: AnyLoop[int] = _number(1, 1, 1024)
    workers_n: AnyLoop[int] = _number(1, 1, 1024)
    lanes_m: LoneWorkers[int] = _number(0, 0, 64)  # Where a worker is one thread: a wave's lanes along M.
    swap: AnyLoop[bool] = False  # B is the instruction's first operand, so the instruction's m runs along N.
    stages: AnyLoop[int] = _number(0, 0, 32)  # Copies of the A and B tiles in shared memory.
    occupancy: AnyLoop[int] = _number(1, 1, 16)  # Work-groups that must fit on a compute unit together.

    # The cooperative loop. Widths count elements.
    prefetch_global: Cooperative[int] = _number(2, 0, 16)  # Chunks of K by which global loads run ahead.
    prefetch_local: Cooperative[int] = _number(1, 0, 128)  # Steps by which LDS reads lead, modulo a stage's steps.
    load_width_a: Cooperative[int] = _number(0, 0, 32)
    load_width_b: Cooperative[int] = _number(0, 0, 32)
    loads_coalesced_a: Cooperative[int] = _number(0, 0, 64)  # A thread's loads that lie in one line of the tile.
    loads_coalesced_b: Cooperative[int] = _number(0, 0, 64)
    wave_separate_a: Cooperative[int] = _number(0, 0, 2)  # 1: a slab of lines a wave. 2: waves take lines in turn.
    wave_separate_b: Cooperative[int] = _number(0, 0, 2)
    direct_to_shared_a: Cooperative[bool] = False  # Loads land in shared memory without passing registers.
    direct_to_shared_b: Cooperative[bool] = False
    direct_to_registers_a: Cooperative[bool] = (
        False  # Loads skip shared memory, and arrive as the instruction takes them.
    )
    direct_to_registers_b: Cooperative[bool] = False
    direct_to_registers_metadata: Cooperative[bool] = False  # The same for the positions of a sparse operand.
    transposing_reads_a: Cooperative[bool] = False  # The hardware turns a tile-contiguous operand as it is read.
    transposing_reads_b: Cooperative[bool] = False
    unroll_stages: Cooperative[bool] = False  # The loop has a pass for each stage, so stage offsets are constants.
    shared_parts: Cooperative[int] = _number(1, 1, 4)  # A loaded chunk passes through shared memory in this many parts.
    k_interleave: Cooperative[int] = _number(1, 1, 8)  # K values side by side in LDS, for dot products.
    local_read_width: Cooperative[int] = _number(0, 0, 32)  # Along K.
    vector_width_m: Cooperative[int] = _number(0, 0, 16)  # Neighbouring rows that one thread multiplies.
    vector_width_n: Cooperative[int] = _number(0, 0, 16)
    k_major_a: AnyLoop[bool | None] = None  # K is contiguous in shared memory. By default, as in global memory.
    k_major_b: AnyLoop[bool | None] = None
    pad_a: Cooperative[int | None] = None  # Elements of padding in shared memory.
    pad_b: Cooperative[int | None] = None
    pad_interval_a: Cooperative[int | None] = None  # Bytes between pads; 0 pads every row.
    pad_interval_b: Cooperative[int | None] = None
    pad_scales_a: Cooperative[int | None] = None  # Elements of padding after each line of block scales.
    pad_scales_b: Cooperative[int | None] = None
    pad_metadata: Cooperative[int | None] = None  # The same for a sparse operand's positions.
    buffer_load: Cooperative[bool] = True  # 32-bit offsets from a base, rather than a 64-bit address in each lane.
    accumulate_in_vgprs: Cooperative[bool] = False
    cache_a: Cooperative[CachePolicy] = ""  # The cache policy of the loads of A.
    cache_b: Cooperative[CachePolicy] = ""  # The same for B.

    # Two sets of workers in turns. While one multiplies, the other reads, or with a copy engine stores its own tile.
    ping_pong: Annotated[bool, "cooperative", "specialized", "specialized warps", "specialized wide"] = False

    # The copy-engine loop.
    cluster_m: CopyEngine[int] = _number(1, 1, 16)  # Work-groups that share their loads by multicast.
    cluster_n: CopyEngine[int] = _number(1, 1, 16)
    evict_first: Specialized[Evicted] = ""  # What TMA moves once, and should not push others out of L2.
    warm_chunks: Specialized[int] = _number(0, 0, 64)  # Chunks drawn into L2 while the previous kernel runs.
    tile_rows: Warpgroups[int] = _number(0, 0, 256)  # At most this many of tile_m's rows are used, chosen at run time.

    # Only on AMD chips.
    wave_lanes: Cooperative[Literal[0, 32, 64]] = 0  # RDNA's waves have 32 lanes, unless this asks for 64.
    cache_aux: Cooperative[Literal["", CacheBits]] = ""  # For the second output.
    cache_partials: Cooperative[Literal["", CacheBits]] = ""  # For the partial sums of a divided K.
    cache_scales_a: Cooperative[Literal["", CacheBits]] = ""  # For block scales.
    cache_scales_b: Cooperative[Literal["", CacheBits]] = ""
    cache_metadata: Cooperative[Literal["", CacheBits]] = ""  # For a sparse operand's positions.
    loop_priority: Cooperative[bool] = False  # Waves in the main loop go before those that store their results.
    multiply_priority: Cooperative[bool] = False  # Waves that multiply go before those that load.
    max_registers: Cooperative[int] = _number(0, 0, 1024)  # Ordinary vector registers that a lane may have.
    max_occupancy: Cooperative[int] = _number(0, 0, 64)  # Take enough LDS that no more work-groups share it.
    code_object_version: Cooperative[Literal[0, 4, 5, 6]] = 0

    # Where the copy engine is a Tensor Data Mover, which also takes the cooperative loop's parameters.
    engine_operands: Tdm[Literal["ab", "a", "b"]] = "ab"  # Those that it moves. The threads load the other.
    engine_separate_waves: Tdm[bool] = False  # Even waves move A and odd ones B, rather than each a slab of both.
    engine_split: Tdm[bool] = False  # Each slab of A and B is moved in two halves.
    engine_iterate: Tdm[Literal["", "a", "b", "ab"]] = (
        ""  # Moved a pad interval at a time, which can then be any length.
    )

    # Before and after the loop.
    emulate_tf32: AnyLoop[bool] = False  # Multiply as bf16x3. The other fields then describe that product.
    pack_a: AnyLoop[bool] = False  # A first kernel copies the operand into the form that the loop likes best.
    pack_b: AnyLoop[bool] = False  # The same for B. Low-bit weights are decoded in that copy.
    reorder: AnyLoop[Reordered] = ""  # A contraction's operands that are first copied, K fastest.
    store: AnyLoop[Literal["direct", "remap", "bulk"]] = "direct"
    store_width: AnyLoop[int] = _number(0, 0, 16)
    buffer_store: AnyLoop[bool] = True
    cache_c: AnyLoop[CachePolicy] = ""  # The cache policy of the loads of C.
    cache_d: AnyLoop[CachePolicy] = ""  # The same for the stores of D.
    atomic_add_c: AnyLoop[bool] = (
        False  # Add into D atomically, rather than load C. Requires that C is D and beta is 1.
    )
    store_in_loop: Deferring[bool] = False  # Store each tile during the next one's main loop.
    store_interval: Deferring[int] = _number(1, 1, 16)  # A part of that tile is stored every this many chunks.
    preload_arguments: AnyLoop[bool] = (
        False  # The first arguments arrive in scalar registers, rather than being loaded.
    )
    dependent_launch: AnyLoop[bool] = False  # Start while the previous kernel of the stream drains.

    # Dividing K.
    local_split: Cooperative[int] = _number(1, 1, 256)  # Among teams of one work-group.
    cluster_k: Specialized[int] = _number(1, 1, 16)  # Among the work-groups of a cluster.
    split_k: AnyLoop[int] = _number(1, 1, 4096)  # Among independent work-groups.
    split_algorithm: AnyLoop[SplitAlgorithm] = "MultipleBuffer"
    split_contiguous: AnyLoop[bool] = True  # A slice is one range of K, rather than every split_k-th chunk.
    split_slices_last: AnyLoop[bool] = False  # Launch every tile's first slice before any second one.
    stream_k: AnyLoop[int] = _number(0, 0, 3)
    stream_k_rounds: AnyLoop[int] = _number(1, 0, 8)  # Full rounds of tiles split along with the ragged one.
    stream_k_atomic: AnyLoop[bool] = False

    # Ordering the tiles.
    persistent: AnyLoop[bool] = False  # Launch as many work-groups as are resident, and let each take many tiles.
    grid: AnyLoop[int] = _number(0, 0, 2**20)  # That many instead, for persistent and Stream-K kernels.
    prefetch_across_tiles: Cooperative[bool] = False
    mapping: AnyLoop[int] = _number(8, -1024, 1024)  # Bands this many tiles wide along N; if negative, along M.
    serpentine: AnyLoop[bool] = False  # Walk every second band backwards.
    serpentine_k: Warpgroups[bool] = False  # Walk K backwards in every second round, from what L2 still holds.
    chiplets: AnyLoop[int] = _number(1, 1, 32)  # Undo the round-robin deal of work-groups to this many chiplets.
    chiplet_group: AnyLoop[int] = _number(0, 0, 2**20)  # Do so within runs this long; 0 is the whole grid.
    stagger: Cooperative[int] = _number(0, 0, 64)  # Distinct places at which work-groups start K.
    stagger_stride: Cooperative[int] = _number(256, 0, 2048)  # Bytes between them.
    stagger_mapping: Cooperative[int] = _number(0, 0, 4)  # By tile m, tile n, batch, tile number, or the last.

    requires: AnyLoop[tuple[Requirement, ...]] = ()  # Kernels rely on these; a call that breaks one is refused.
    disable: Cooperative[tuple[Ablated, ...]] = ()  # Leave these out, to time the rest. The results are wrong.

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise InvalidInput(
                    f"{name}={value} is out of range; the nearest valid value is {min(max(value, low), high)}"
                )

    def tile(self, axis: str) -> int:
        return self.tile_m if axis == "m" else self.tile_n if axis == "n" else self.tile_k

    def of(self, parameter: str, suffix: str) -> Any:
        """Return a parameter that comes once for each operand or axis: `of("pad", "a")`."""
        return getattr(self, f"{parameter}_{suffix}")

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def is_atomic(self) -> bool:
        return self.stream_k_atomic or (self.split_k > 1 and self.split_algorithm == "SingleBuffer")

    @property
    def meets_in_kernel(self) -> bool:
        """Whether the last part of a tile to arrive sums the others, in the main kernel."""
        return not self.is_atomic and (
            self.stream_k > 0 or (self.split_k > 1 and self.split_algorithm == "MultipleBufferSingleKernel")
        )

    @property
    def takes_many_tiles(self) -> bool:
        return self.persistent or self.stream_k > 0

    def compiled_part(self) -> "Solution":
        """Return the solution without the choices that are run-time arguments.

        Solutions with equal parts share their kernels.
        """
        rows = self.tile_rows and self.tile_m
        return replace(self, split_k=min(self.split_k, 2), tile_rows=rows, mapping=8, grid=0, stream_k_rounds=1)

    @property
    def name(self) -> str:
        """The main choices, for kernel names and tables."""
        tags = {
            f"c{self.cluster_m}x{self.cluster_n}x{self.cluster_k}": self.cluster > 1,
            "pingpong": self.ping_pong,
            "held": self.store_in_loop and self.store == "bulk",
            "swap": self.swap,
            f"rows{self.tile_rows}": self.tile_rows > 0,
            f"wave{self.wave_lanes}": self.wave_lanes > 0,
            f"occ{self.occupancy}": self.occupancy > 1,
            f"lsu{self.local_split}": self.local_split > 1,
            "split": self.split_k > 1,
            f"streamk{self.stream_k}": self.stream_k > 0,
            "packed": self.pack_a or self.pack_b,
            f"reorder_{self.reorder}": self.reorder != "",
        }
        return "_".join([f"{self.tile_m}x{self.tile_n}x{self.tile_k}", *(tag for tag, holds in tags.items() if holds)])


RANGES: dict[str, tuple[int, int]] = {f.name: f.metadata["range"] for f in fields(Solution) if f.metadata}


@cache
def not_honoured_by(loop: LoopName) -> tuple[str, ...]:
    """Return the fields that must be left at their defaults in this loop."""
    hints = get_type_hints(Solution, include_extras=True)
    return tuple(name for name, hint in hints.items() if loop not in getattr(hint, "__metadata__", ()))
