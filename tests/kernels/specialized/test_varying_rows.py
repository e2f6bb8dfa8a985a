"""`tile_rows` on Hopper: one kernel, whose tiles take as many rows as the launch says."""

from dataclasses import replace

import pytest

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3, F16, F32, I8
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection.library.mirror import mirrored_problem, mirrored_solution

DEVICES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = {"tile_m": 64, "tile_n": 64, "cluster_m": 1, "ping_pong": False, "grid": 2}
ONE_WORKER = {"tile_rows": 32, "swap": True, "workers_m": 1, "workers_n": 1, "store": "remap", "cluster_k": 1}
BOTH_INPUTS = Epilogue(c=Tensor(BF16, "mn"), bias=Tensor(BF16, "n"))
CASES = {
    "the last tile is lower": (dense_problem(91, 72, 136, BF16), {"tile_rows": 40}),
    "the ring goes round": (dense_problem(50, 64, 712, BF16), {"tile_rows": 32}),
    "stages that the caller fixed": (dense_problem(50, 64, 264, BF16), {"tile_rows": 32, "stages": 3}),
    "the second of a pair has no rows": (dense_problem(5, 72, 136, BF16), {"tile_rows": 16, "cluster_m": 2}),
    "ping-pong": (dense_problem(70, 136, 328, BF16), {"tile_rows": 24, "tile_n": 128, "ping_pong": True}),
    "batches, and B along N": (dense_problem(45, 72, 72, BF16, batch=3, layout="rrr"), {"tile_rows": 24}),
    "inputs of the epilogue": (dense_problem(100, 72, 72, BF16, epilogue=BOTH_INPUTS), {"tile_rows": 56}),
    "direct stores of words": (dense_problem(77, 67, 72, BF16, out_dtype=F32), {"tile_rows": 48, "store": "direct"}),
    "remapped stores": (dense_problem(91, 72, 72, BF16), {"tile_rows": 56, "store": "remap"}),
    "a tile ends in its second box": (dense_problem(300, 72, 72, BF16), {"tile_m": 144, "tile_rows": 104}),
    "and in its narrow last one": (dense_problem(270, 72, 72, BF16), {"tile_m": 144, "tile_rows": 136}),
    "halves": (dense_problem(60, 80, 136, F16), {"tile_rows": 24}),
}


def is_right(prepared):
    return check(prepared, sample_call(prepared.problem, integers=True)) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_every_row_belongs_to_one_tile(device, name):
    problem, fixed = CASES[name]
    assert is_right(prepare(problem, open_device("sm_90a", device), fixed=SMALL | fixed))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fixed", [{"tile_n": 64}, {"tile_n": 192}, {"tile_n": 256}, {"ping_pong": True}, {"tile_n": 128, "cluster_m": 2}]
)
def test_one_kernel_serves_every_height(fixed):
    device = open_device("sm_90a", "cuda")
    first = prepare(dense_problem(4096, 264, 1160, BF16), device, fixed={"tile_rows": 160, "grid": 4} | fixed)
    for rows in range(8, first.solution.tile_m + 1, 8):
        solution = replace(first.solution, tile_rows=rows)
        prepared = prepare_solution(dense_problem(4 * rows - 11, 264, 1160, BF16), device, solution)
        assert prepared.kernels["gemm"].compile().binary == first.kernels["gemm"].compile().binary
        assert is_right(prepared)


def test_rows_are_dealt_evenly_and_lower_tiles_get_more_stages():
    device, fixed = open_device("sm_90a", "emulator"), {"tile_m": 256, "tile_n": 128, "cluster_m": 1}
    launches = [
        prepare(dense_problem(m, 128, 64, BF16), device, fixed=fixed | {"tile_rows": rows}).launches.steps[0]
        for m, rows in ((290, 112), (512, 256))
    ]
    assert [(each.arguments["tile_rows"], each.arguments["stages"]) for each in launches] == [(104, 6), (256, 4)]


def test_a_tuned_solution_serves_the_mirrored_product():
    device, (problem, fixed) = open_device("sm_90a", "emulator"), CASES["the last tile is lower"]
    solution = prepare(problem, device, fixed=SMALL | fixed).solution
    assert is_right(prepare_solution(mirrored_problem(problem), device, mirrored_solution(solution)))


@pytest.mark.parametrize(
    ("options", "fixed", "reason"),
    [
        ({}, {"tile_rows": 20}, "multiple of 8"),
        ({}, {"tile_rows": 72}, "at most tile_m=64"),
        ({}, {"split_k": 2}, "an undivided K"),
        ({}, {"cluster_n": 2}, "cluster_n=1"),
        ({"layout": "crr"}, {}, "A contiguous along K"),
        ({"dtype": E4M3, "out_dtype": BF16}, {}, "plain operands"),
        ({"dtype": I8}, {}, "floating-point"),
        ({"batch": 2, "batching": "ragged_m"}, {}, "a strided batch"),
    ],
)
def test_it_is_refused_where_the_height_is_compiled_in(options, fixed, reason):
    problem = dense_problem(256, 256, 256, **{"dtype": BF16} | options)
    with pytest.raises(Unsupported, match=reason):
        prepare(problem, open_device("sm_90a", "emulator"), fixed=SMALL | ONE_WORKER | fixed)
