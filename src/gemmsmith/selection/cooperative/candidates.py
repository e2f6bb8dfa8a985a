"""Candidates for the cooperative loop, on any target.

There is a family for each tile. Its variations start with the fastest form and end with the plainest,
which any legal problem can use. What the caller fixed shapes the rest: with workers_m=3, tiles grow to
a multiple of three workers.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, NamedTuple

from gemmsmith.arithmetic import round_up
from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import C64, C128, F32, F64, stored_as
from gemmsmith.selection.candidates import Candidates, Family, Fields, either
from gemmsmith.selection.cooperative.amd_routes import LARGE_AREA, AmdRoutes
from gemmsmith.solution.instructions import instructions_for, lane_instructions_for, matrix_instructions
from gemmsmith.solution.operands.units import density
from gemmsmith.targets import MatrixInstruction, Target

Shape = tuple[int, int, int, int] | None
_SIDES = (16, 32, 64, 128, 256)
_BROAD_SIDES = (16, 32, 64, 96, 128, 192, 224, 256)
# Where there are accumulator registers, these fill a last round of tiles that powers of two leave half empty.
_FILLING_TILES = ((256, 224), (224, 256), (256, 192), (192, 256), (128, 96), (96, 128))
_NEEDS_MANY_TILES = ("store_in_loop", "prefetch_across_tiles", "grid")
_FOR_SINGLE_THREADS = ("lanes_m", "k_interleave")
_FOR_SHARED_MEMORY = ("local_read_width", "pad_a", "pad_b", "k_major_a", "k_major_b", "direct_to_registers_a")
_AGAINST_COPYING = ("shared_parts", "k_interleave", "cache_a", "cache_b")
_LEAVE_TEAMS_FREE = {"loop", "split_k", "stream_k"}
# Small tiles, and the teams that divide their K. More waves can hold a chunk twice as deep, so fewer are waited for.
_TEAMS = ((16, 16, 4), (16, 32, 2), (32, 16, 2), (32, 32, 4))

MAX_LOADS = 32  # For a thread in one chunk, a converted element counting as one. More take seconds to compile.


class _Form(NamedTuple):
    tile: tuple[int, int, int]
    workers: tuple[int, int]
    occupancy: int
    stages: int  # Of the ring that is copied into; 0 loads through registers.
    depth: int = 0  # Of the matrix instruction, if there is one.
    is_default: bool = False


# Large tiles for the wide types, where loads can be copied to any place in shared memory. Each has the most
# accumulators that ptxas fits. The largest default of each type was within 1% of the fastest on an H100.
_FORMS = {
    F32: (
        _Form((128, 128, 8), (16, 8), 2, 0, is_default=True),
        _Form((128, 128, 16), (16, 8), 2, 0),
        _Form((128, 128, 8), (16, 8), 2, 3),
        _Form((128, 256, 16), (16, 16), 1, 0),
        _Form((64, 128, 16), (8, 16), 3, 3, is_default=True),
    ),
    C64: (
        _Form((64, 128, 8), (16, 8), 2, 3, is_default=True),
        _Form((64, 128, 8), (8, 16), 2, 3),
        _Form((64, 128, 8), (16, 16), 2, 3),
        _Form((64, 64, 16), (16, 8), 3, 3, is_default=True),
    ),
    F64: (
        _Form((128, 128, 16), (2, 4), 1, 4, 8, is_default=True),
        _Form((128, 128, 16), (4, 2), 1, 4, 4),
        _Form((64, 128, 16), (2, 2), 2, 4, 8, is_default=True),
    ),
    C128: (
        _Form((64, 64, 16), (2, 2), 2, 3, 8),
        _Form((64, 64, 8), (2, 2), 2, 4, 8),
        _Form((64, 128, 8), (2, 4), 1, 4, 8, is_default=True),
        _Form((64, 32, 16), (2, 2), 2, 3, 8, is_default=True),
    ),
}


def cooperative_candidates(
    problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool
) -> Candidates:
    choices = _Choices(problem_type, target, fixed)
    sides = _BROAD_SIDES if broad else _SIDES
    shapes, forms = choices.shapes(), list(choices.listed_forms(broad))
    least_known = min((form["tile_m"] * form["tile_n"] for form in forms), default=math.inf)
    tiles = [*product(either(fixed, "tile_m", sides), either(fixed, "tile_n", sides))]
    if target.accumulator_registers and _is_matrix(shapes[0]) and not (broad or fixed.keys() & {"tile_m", "tile_n"}):
        tiles += _FILLING_TILES
    for m, n in tiles:
        known = [form for form in forms if (form["tile_m"], form["tile_n"]) == (m, n)]
        if not (known or broad or fixed.keys() & {"tile_m", "tile_n"}) and m * n >= least_known:
            continue  # The cost model cannot see why these are slower than the forms that are listed.
        yield chain(known, *(choices.variations(m, n, shape) for shape in choices.shapes_for(m * n, shapes)))
        if target.vendor == "amd" and _is_matrix(shapes[0]):
            yield from _other_pipelines(choices, m, n, shapes[0], broad)
        if broad:
            yield from ([form] for form in known[1:])
            yield from (choices.variations(m, n, shape) for shape in shapes[1:] if shape)
            if choices.can_copy or target.direct_to_shared_in_lane_order:
                yield choices.variations(m, n, shapes[0], other_route=True)
    if _is_matrix(shapes[0]) and not forms and fixed.keys() <= _LEAVE_TEAMS_FREE:
        for m, n, teams in _TEAMS:
            entries = _Choices(problem_type, target, {**fixed, "local_split": teams}).variations(m, n, shapes[0])
            yield (entry | {"local_split": teams, "tile_k": min(2 * entry["tile_k"], 1024)} for entry in entries)
    if choices.quantizes:
        yield from _with_rows_in_one_wave(choices, shapes[0])


def _with_rows_in_one_wave(choices: "_Choices", shape: Shape) -> Candidates:
    """Yield tiles for a quantised block of 128 pairs, which the usual ones cut or have too few registers for."""
    forms: list[tuple[int, Shape, Fields]]
    forms = [(32, None, {"workers_m": 8, "workers_n": choices.target.lanes, "lanes_m": 1})]
    if _is_matrix(shape):
        forms += [(m, shape, {"workers_m": m // 16, "workers_n": 1}) for m in (64, 128)]
    for m, instruction, grid in forms:
        entries = replace(choices, fixed={**grid, "tile_n": 256, **choices.fixed}).variations(m, 256, instruction)
        yield [entry | grid for entry in entries]


def _other_pipelines(choices: "_Choices", m: int, n: int, shape: Shape, broad: bool) -> Candidates:
    """Yield a tile's other pipelines: shuffled weights that skip LDS, a longer ring, and for the tuner ping-pong."""
    if choices.fixed.keys() & {"stages", "prefetch_global", "ping_pong"}:
        return
    changes = list(choices.amd.skipping_shared())
    if choices.amd.copies_by_default and (broad or m * n < LARGE_AREA):
        changes.append(choices.amd.ring(4))
    if broad and m * n >= LARGE_AREA and choices.target.accumulator_registers:
        changes.append({"ping_pong": True})
    for change in changes:
        entries = replace(choices, fixed={**choices.fixed, **change}).variations(m, n, shape)
        yield [entry | change for entry in entries]


@dataclass(frozen=True)
class _Choices:
    problem_type: ProblemType
    target: Target
    fixed: Mapping[str, Any]

    def shapes(self) -> list[Shape]:
        """Matrix instructions, then dot products and packed multiply-adds, then plain ones."""
        problem_type, fixed = self.problem_type, self.fixed
        if "instruction" in fixed:
            return [fixed["instruction"]]
        matrices = self._matrices
        blocks = fixed.get("blocks_m", 1)
        shapes = [each.shape for each in matrices if (each.blocks % blocks == 0 if blocks > 1 else each.blocks == 1)]
        alone = [each.shape for each in lane_instructions_for(problem_type, self.target)]
        if any(fixed.get(name, 0) > (name == "k_interleave") for name in _FOR_SINGLE_THREADS):
            shapes = []
        return [*dict.fromkeys(shapes), *alone, None]

    def shapes_for(self, area: int, shapes: list[Shape]) -> list[Shape]:
        """Return them in this tile's order. Reads of a large, copied tile can lead only if a chunk has two steps."""
        line = 1024 // max(self.problem_type.a.dtype.bits, self.problem_type.b.dtype.bits)
        is_one_step = shapes[0] is not None and shapes[0][2] >= line and not self.fixed.get("ping_pong")
        if is_one_step and area > LARGE_AREA and self.amd.copies_by_default and not self.amd.has_shuffled_scales:
            return [*shapes[1:2], shapes[0], *shapes[2:]]
        return shapes

    @cached_property
    def quantizes(self) -> bool:
        """Whether a result is stored in blocks with scales."""
        return any(sink.blocks for sink in self.problem_type.epilogue.program.sinks.values())

    @cached_property
    def amd(self) -> AmdRoutes:
        return AmdRoutes(self.problem_type, self.target, self.fixed)

    @cached_property
    def _matrices(self) -> list[MatrixInstruction]:
        """An instruction that takes no scales must lie inside a block."""
        swap = self.fixed.get("swap", self.problem_type.sparse == "b")
        rows = matrix_instructions(self.problem_type, self.target, swap=swap)
        return [row for row in rows if row.is_scaled or not 0 < self._block < row.k]

    @property
    def _block(self) -> int:
        """The least depth that shares a scale, or 0."""
        return min((scales.depth for side in "ab" if (scales := self.problem_type.scales(side))), default=0)

    def _scales_sums(self, shape: Shape) -> bool:
        return self._block > 0 and not any(row.is_scaled and row.shape == shape for row in self._matrices)

    @property
    def can_copy(self) -> bool:
        """Whether both operands can be copied to shared memory in the vectors that they would be loaded in."""
        problem_type, target = self.problem_type, self.target
        as_stored = (problem_type.a.dtype, problem_type.b.dtype) == tuple(map(stored_as, problem_type.factor_types))
        has_room = all(tensor.align >= 4 and not tensor.strided for tensor in (problem_type.a, problem_type.b))
        free = not any(self.fixed.get(name) not in (None, False, "", 1) for name in _AGAINST_COPYING)
        anywhere = bool(target.direct_to_shared_bytes) and not target.direct_to_shared_in_lane_order
        return anywhere and as_stored and has_room and free and not self.fixed.get("prefetch_across_tiles")

    def _common(self) -> Fields:
        far = {name for name, tensor in self.problem_type.tensors.items() if tensor.far}
        return {
            "buffer_load": not any(map(self.problem_type.operand_of, far)),
            "buffer_store": all(map(self.problem_type.operand_of, far)),
            "dependent_launch": self.target.dependent_launch,
            "chiplets": self.target.chip.chiplets,
            "persistent": any(map(self.fixed.get, _NEEDS_MANY_TILES)) and not self.fixed.get("stream_k"),
        }

    def _copying(self, stages: int) -> Fields:
        """Return a ring with one stage being read, and the others being filled."""
        ahead = self.fixed.get("prefetch_global", max(1, self.fixed.get("stages", stages) - 1))
        sides = {f"direct_to_shared_{side}": not self.fixed.get(f"direct_to_registers_{side}") for side in "ab"}
        return {**sides, "prefetch_global": ahead, "stages": ahead + 1}

    def listed_forms(self, broad: bool) -> Iterator[Fields]:
        forms = _FORMS.get(self.problem_type.factor_types[0], ()) if self.can_copy else ()
        shapes = self.shapes()
        forms = () if self.problem_type.is_encoded else forms
        for (m, n, k), (workers_m, workers_n), occupancy, stages, depth, is_default in forms:
            if (shape := (16, 8, depth, 1) if depth else None) not in shapes or not (is_default or broad):
                continue
            form = self._common() | {"tile_m": m, "tile_n": n, "tile_k": k, "instruction": shape}
            form |= {"workers_m": workers_m, "workers_n": workers_n, "occupancy": occupancy, "mapping": 16}
            # Wider reads would put a row's elements in neighbouring registers, where mma wants two rows.
            form |= {"local_read_width": 1} if shape else {"lanes_m": workers_m // 2}
            if stages and not shape:  # Eight lanes to a line, so that their transposed writes miss each other's banks.
                along_k = [side for side in "ab" if self.problem_type.tensors[side].fastest == "k"]
                form |= {f"loads_coalesced_{side}": k // 8 for side in along_k}
            yield form | (self._copying(stages) if stages else {})

    def variations(self, m: int, n: int, shape: Shape, *, other_route: bool = False) -> Family:
        fixed, is_matrix = self.fixed, _is_matrix(shape)
        # Put the axis along which a thread holds neighbours, or its lanes do, on D's contiguous axis.
        swap = is_matrix and (self.problem_type.d.fastest == "n") == (self.target.vendor == "amd")
        if any(row.is_sparse and row.shape == shape for row in self._matrices):
            swap = self.problem_type.sparse == "b"
        for swapped in either(fixed, "swap", (swap, not swap) if shape and shape[0] != shape[1] else (swap,)):
            spans = self._spans(shape, swapped)
            tile_m, tile_n = self._side("m", "a", m, spans[0]), self._side("n", "b", n, spans[1])
            if self.amd.has_shuffled_scales:  # A word of them serves two tiles of rows.
                spans = _paired(spans[0], tile_m), _paired(spans[1], tile_n)
            grids, common = self._worker_grids(tile_m, tile_n, spans, shape), self._common()
            routes = self._routes(m * n, other_route)
            if self.target.vendor == "amd" and is_matrix:
                routes = self.amd.with_reads(routes, next((row for row in self._matrices if row.shape == shape), None))
            for tile_k, route, grid in product(self._depths(m, n, shape), routes, grids):
                tile = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": tile_k, "instruction": shape, "swap": swapped}
                interleaves = shape and not is_matrix and not (route or any(map(fixed.get, _FOR_SHARED_MEMORY)))
                yield {**common, **tile, **route, **grid, "k_interleave": shape[2] if shape and interleaves else 1}

    def _routes(self, area: int, other: bool) -> list[Fields]:
        fixed = self.fixed
        if not self.target.direct_to_shared_bytes:
            return [{}]
        if fixed.get("stages", 0) > 2 or fixed.get("prefetch_global", 0) > 2:
            return [self._copying(3), {**self._copying(3), "stages": fixed.get("prefetch_global", 0)}]
        if other:
            return [{}] if self.can_copy or self.amd.copies_by_default else [self._copying(2)]
        asked = [fixed[name] for name in ("direct_to_shared_a", "direct_to_shared_b") if name in fixed]
        if any(asked):  # Only what was asked for is copied.
            if fixed.get("ping_pong"):
                return [{"stages": fixed.get("prefetch_global", 2) + 1}, {"stages": 2, "prefetch_global": 1}]
            return [{"prefetch_global": 1}] if fixed.get("stages") == 1 else [{}]
        if self.target.direct_to_shared_in_lane_order:
            return self.amd.transports(area)
        return [self._copying(3), {}] if self.can_copy and not asked and fixed.get("stages") != 1 else [{}]

    def _spans(self, shape: Shape, swapped: bool) -> tuple[int, int]:
        """Return what one worker must cover at the least, along M and N."""
        first, second, _, blocks = shape or (1, 1, 1, 1)
        m, n, blocks_m = *((second, first) if swapped else (first, second)), self.fixed.get("blocks_m", 1)
        widths = [self.fixed.get(f"vector_width_{axis}") or 1 for axis in "mn"]
        if not _is_matrix(shape):
            return math.lcm(m, widths[0]), math.lcm(n, widths[1])
        return m * blocks_m * widths[0], n * max(1, blocks // blocks_m) * widths[1]

    def _load_multiple(self, side: str, axis: str) -> int:
        width, loads = (self.fixed.get(f"{name}_{side}") or 1 for name in ("load_width", "loads_coalesced"))
        return int(width * loads) if self.problem_type.tensors[side].fastest == axis else 1

    def _side(self, axis: str, side: str, length: int, span: int) -> int:
        multiple = math.lcm(span * self.fixed.get(f"workers_{axis}", 1), self._load_multiple(side, axis))
        return length if f"tile_{axis}" in self.fixed or multiple > 1024 else min(round_up(length, multiple), 1024)

    def _width(self, side: str) -> int:
        """Return the elements that one of `MAX_LOADS` brings."""
        problem_type, target, tensor = self.problem_type, self.target, self.problem_type.tensors[side]
        rows = instructions_for(problem_type.factor_types, problem_type.acc_type, target, reads_shared=False)
        rows += lane_instructions_for(problem_type, target)
        multiplied = (rows[0].a_type if rows else problem_type.acc_type).real
        if self.fixed.get(f"pack_{side}"):
            return 16 // multiplied.bytes
        factor = stored_as(problem_type.factor_types[side == "b"])
        if tensor.dtype.real.bits != multiplied.bits or tensor.dtype is not factor:
            return 4 if tensor.dtype.is_sub_byte else 1  # These are widened in few instructions.
        anywhere = target.unaligned_access and not tensor.strided
        widest = 16 // tensor.dtype.bytes if anywhere else tensor.aligned_elements
        if problem_type.contraction:
            return min(widest, tensor.whole_elements)
        return math.ceil(widest / density(problem_type, side))

    def _threads(self, area: int, shape: Shape) -> int:
        is_matrix = _is_matrix(shape)
        if is_matrix and self.fixed.get("ping_pong"):
            return 8 * self.target.lanes
        if is_matrix and self._scales_sums(shape) and area > 256 * self.target.lanes:
            return 8 * self.target.lanes  # Sums that are scaled stay in ordinary registers, of which there are fewer.
        if self.target.vendor == "amd" and self.target.registers <= 256 and area >= LARGE_AREA:
            return 256  # Four waves of 32 have too few registers for a chunk of 32.
        return 256 if self.target.lanes == 64 or area > 16384 or not is_matrix else 128

    def _depths(self, m: int, n: int, shape: Shape) -> list[int]:
        fixed, problem_type = self.fixed, self.problem_type
        if "tile_k" in fixed:
            return [fixed["tile_k"]]
        dtypes = problem_type.a.dtype, problem_type.b.dtype
        line = 1024 // max(4 if dtype.bits == 4 else 8 * dtype.bytes for dtype in dtypes)
        area = m * n
        small = 4 if area <= 1024 else 2 if area <= 4096 else 1
        depths = [line * small, line, line // 2, line // 4] if _is_matrix(shape) else [line // 2, line // 4, line // 8]
        if _is_matrix(shape) and area > 8192 and not (self.target.accumulator_registers or self.can_copy):
            # On RDNA a smaller tile beats a shallower chunk, which uses a quarter of each cache line.
            depths = depths[2:] if self.target.vendor != "amd" or fixed.keys() & {"tile_m", "tile_n"} else depths[2:3]
        deepest = MAX_LOADS * self._threads(area, shape) / (m / self._width("a") + n / self._width("b"))
        depths = [min(depth, 1 << max(3, int(math.log2(deepest)))) for depth in depths]
        if self._scales_sums(shape):  # A chunk that is shorter than a block would scale its sums more often.
            block = min(self._block, line)
            is_last_resort = area <= 1024 or bool(fixed.keys() & {"tile_m", "tile_n"})
            deep = [max(depth, block) for depth in depths]
            depths = [*deep, max(block // 2, min(block, 64)), *(depths if is_last_resort else ())]
        if (contraction := problem_type.contraction) and contraction.interleave > 1:
            least = min(contraction.interleave * problem_type.b.whole_elements, line)  # Less would cut B's vectors.
            depths = [max(depth, least) for depth in depths]
        if self.amd.has_shuffled_scales:  # A word of them spans this much.
            depths = [*(depth for depth in (2 * line * (area <= 4096), 256) if depth >= 256), *depths]
        wide_read = max(fixed.get("local_read_width", 0), fixed.get("k_interleave", 1))
        step = math.lcm(shape[2] if shape else 1, problem_type.k_multiple) * fixed.get("local_split", 1)
        loads = math.lcm(*(self._load_multiple(side, "k") for side in "ab"))
        units = (math.lcm(step * each, loads) * fixed.get("shared_parts", 1) for each in (1, max(1, wide_read)))
        return list(dict.fromkeys(min(round_up(max(1, depth), unit), 1024) for unit in units for depth in depths))

    def _worker_grids(self, m: int, n: int, spans: tuple[int, int], shape: Shape) -> list[Fields]:
        """About 256 threads, or 128 for a small tile, each with as square a part as possible."""
        fixed, lanes, is_matrix = self.fixed, self.target.lanes, _is_matrix(shape)
        each = (lanes if is_matrix else 1) * fixed.get("local_split", 1)
        wanted = self._threads(m * n, shape)

        def counts(axis: str, length: int, span: int) -> list[int]:
            most = min(16 if is_matrix else 256, length // span)
            return list(either(fixed, f"workers_{axis}", [c for c in range(1, most + 1) if length % (c * span) == 0]))

        def badness(grid: tuple[int, int]) -> tuple[bool, int, float]:
            threads = grid[0] * grid[1] * each
            return threads % lanes > 0, abs(threads - wanted), m / grid[0] + n / grid[1]

        grids = sorted(product(counts("m", m, spans[0]) or [1], counts("n", n, spans[1]) or [1]), key=badness)
        if rows := fixed.get("lanes_m"):
            grids.sort(key=lambda grid: bool(grid[0] % rows or grid[1] * rows % lanes))
        whole_rows = [grid for grid in grids if self.quantizes and grid[1] == 1]  # A wave must hold each block.
        return [
            {"workers_m": down, "workers_n": across, **self._lanes(down, across, is_matrix)}
            for down, across in (*grids[:3], *whole_rows[:1])
        ]

    def _lanes(self, workers_m: int, workers_n: int, is_matrix: bool) -> Fields:
        """A wave that is nearly square reads the least from shared memory."""
        fits = not is_matrix and workers_m % 8 == 0 and workers_n * 8 % self.target.lanes == 0
        return {"lanes_m": 8} if fits else {}


def _paired(span: int, length: int) -> int:
    """Return twice the span, unless that leaves this side of a tile to a single worker."""
    return 2 * span if length % (2 * span) == 0 and length > 2 * span else span


def _is_matrix(shape: Shape) -> bool:
    """Rather than an instruction that each thread runs for itself."""
    return shape is not None and shape[0] > 2
