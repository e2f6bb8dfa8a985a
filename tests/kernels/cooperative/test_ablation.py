"""Leaving out one piece of a kernel must leave the others in."""

import numpy as np
import pytest
from kernels.cooperative.products import built
from support.devices import on

import gemmsmith
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import F16
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection import ranked

EMULATED = {"target": "gfx942", "device": "emulator"}
OPS = {
    "global_reads": "load",
    "shared_writes": "store_shared",
    "shared_reads": "load_shared",
    "waits": "barrier",
    "multiplies": "multiply",
}


@pytest.mark.parametrize("piece", [*OPS, "stores"])
def test_only_the_named_piece_leaves_the_loop(device, piece):
    whole, kernel = built(device), built(device, disable=(piece,))
    for name, op in OPS.items():
        assert kernel.in_loop[op] == (0 if name == piece else whole.in_loop[op])
    assert all(whole.in_loop[op] for op in OPS.values())


@on("gfx942", gpu=("sm_90a",))
@pytest.mark.parametrize("piece", ["stores", "global_reads", "shared_reads", "multiplies", "setup", "everything"])
def test_a_kernel_without_a_piece_runs_and_is_wrong(device, piece):
    kernel = built(device, disable=(piece,))
    assert check(prepare_solution(kernel.problem, device, kernel.solution), sample_call(kernel.problem))


def test_a_product_that_is_only_reduced_can_do_without_a_piece():
    x, solution = np.ones((8, 16), np.float16), {"tile_m": 16, "tile_n": 16, "split_k": 1, "disable": ("multiplies",)}
    sums = gemmsmith.matmul(x, x.T, epilogue=lambda acc: acc.sum(-1), solution=solution, **EMULATED)
    assert (sums == 0).all()


def test_selection_never_leaves_anything_out(device):
    offered = ranked(dense_problem(512, 512, 512, F16), device.target, None, {"tile_n": 64}, broad=True)
    assert {each.disable for each in offered} == {()}
