"""Any legal problem, and any sensible part of a solution, gets a kernel."""

from dataclasses import replace

import pytest

from gemmsmith.backends import compile_kernel
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import MAIN, build_kernel
from gemmsmith.problem import Problem, ProblemType, Tensor, dense_problem
from gemmsmith.problem.dtypes import C64, C128, DTYPES, F16, F32, F64, TF32
from gemmsmith.selection import ranked
from gemmsmith.solution import geometry
from gemmsmith.targets import TARGETS

ONE_OF_EACH_FAMILY = ("gfx906", "gfx942", "gfx1100", "sm_80")
PARTS = [
    {"tile_m": 48},
    {"tile_m": 80, "tile_n": 112},
    {"tile_m": 15, "tile_n": 64},
    {"tile_k": 24},
    {"workers_m": 3},
    {"vector_width_m": 3},
    {"vector_width_n": 8},
    {"load_width_a": 6},
    {"loads_coalesced_a": 3},
    {"local_read_width": 16},
    {"local_split": 3},
    {"local_split": 16},
    {"shared_parts": 4},
    {"k_interleave": 4},
    {"lanes_m": 2},
    {"stages": 1},
    {"prefetch_global": 0},
    {"occupancy": 4},
    {"instruction": None},
    {"direct_to_registers_b": True},
    {"wave_separate_a": 1, "wave_separate_b": 2},
    {"store_in_loop": True},
    {"prefetch_across_tiles": True},
    {"grid": 7},
    {"cache_a": "streaming"},
]


def best(problem, target, **fixed):
    return ranked(problem, TARGETS[target], None, {"loop": "cooperative", **fixed})[0]


@pytest.mark.parametrize("target", ONE_OF_EACH_FAMILY)
def test_part_of_a_solution_is_completed(target):
    for fixed in PARTS:
        solution = best(dense_problem(512, 512, 512, F16), target, **{"tile_n": 64, "split_k": 1, **fixed})
        assert {name: getattr(solution, name) for name in fixed} == fixed


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("fixed", [{"stages": 4}, {"prefetch_global": 4}])
def test_a_deep_ring_brings_copies_with_it(target, fixed):
    solution = best(dense_problem(512, 512, 512, F16), target, **fixed)
    assert solution.direct_to_shared_a
    assert solution.direct_to_shared_b


@pytest.mark.parametrize("target", TARGETS)
def test_the_most_awkward_tensors_of_every_type_have_a_kernel(target):
    for dtype in set(DTYPES.values()) - {TF32}:
        loose = Tensor(dtype, "km", align=dtype.bytes, whole=dtype.bytes, strided=True, far=True, backwards=True)
        problem_type = ProblemType(a=loose, b=replace(loose, axes="nk"), d=replace(loose, axes="nm"))
        assert not best(Problem(problem_type, 33, 17, 9), target, tile_m=32, split_k=1).buffer_load


@pytest.mark.parametrize(
    ("target", "fixed", "cause"),
    [
        ("gfx1100", {"direct_to_shared_a": True}, "gfx1100 cannot load straight to shared memory"),
        ("gfx1100", {"stages": 3}, "stages=3 needs direct_to_shared"),
        ("sm_80", {"accumulate_in_vgprs": True}, "one register file"),
        ("gfx942", {"instruction": (16, 16, 17, 1)}, r"the nearest is \[16, 16, 16, 1\]"),
        ("gfx942", {"tile_m": 256, "tile_n": 256, "tile_k": 256}, "bytes of shared memory"),
        ("gfx942", {"tile_m": 1024, "tile_n": 1024}, "accumulator registers"),
        ("gfx942", {"stagger": 3}, "stagger=3 must be a power of two"),
        ("sm_80", {"store_interval": 2}, "needs store_in_loop"),
    ],
)
def test_a_refusal_names_the_real_cause(target, fixed, cause):
    with pytest.raises(Unsupported, match=cause):
        best(dense_problem(512, 512, 512, F16), target, **{"tile_n": 64, **fixed})


@pytest.mark.parametrize("dtype", [F32, F64, C64, C128])
def test_hoppers_choice_for_a_wide_type_is_free_of_conflicts_and_does_not_spill(dtype):
    problem, target = dense_problem(4096, 4096, 4096, dtype), TARGETS["sm_90a"]
    g = geometry(problem.type, ranked(problem, target, fixed={"loop": "cooperative"})[0], target)
    for side, tile in g.tiles.items():
        assert g.reads(side, tile).conflict_ways(target, is_read=True) == 1
        assert g.writes(side, tile).conflict_ways(target, is_read=False) == 1
    registers = compile_kernel(build_kernel(g, MAIN), target).registers
    assert registers * g.threads * g.solution.occupancy <= target.registers_per_unit


@pytest.mark.parametrize(("sizes", "has_teams"), [((16, 4096, 1024), True), ((4096, 4096, 4096), False)])
def test_teams_divide_k_where_tiles_are_few_and_small(sizes, has_teams):
    assert (best(dense_problem(*sizes, F16), "gfx942").local_split > 1) == has_teams
