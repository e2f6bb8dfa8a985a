"""Which operands of a contraction selection copies. The arrays are never touched, so they take no memory."""

import numpy as np
import pytest

from gemmsmith.api.einsum.lowering import lower_einsum
from gemmsmith.errors import Unsupported
from gemmsmith.selection import ranked
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.solution import geometry
from gemmsmith.targets import target_named

FIRST, LAST = "n c (h+r-1) (w+s-1), k c r s -> n k h w", "n (h+r-1) (w+s-1) c, k r s c -> n h w k"


def problem_of(subscripts, a, b, dtype="f2", **sizes):
    arrays = {"a": np.empty(a, dtype), "b": np.empty(b, dtype)}
    return lower_einsum({"subscripts": subscripts, "sizes": sizes, **arrays}).problem


def chosen(problem, name, **fixed):
    target = target_named(name)
    return geometry(problem.type, ranked(problem, target, fixed=fixed)[0], target)


@pytest.mark.parametrize(("pad", "side"), [("-1", 28), ("", 26)])
def test_a_channels_first_image_is_turned_and_then_gathered(pad, side):
    problem = problem_of(FIRST.replace("-1", pad), (32, 128, 28, 28), (128, 128, 3, 3), h=side, w=side)
    g = chosen(problem, "sm_90a")
    assert (g.solution.reorder, g.gathered, g.solution.pack_a) == ("ab", "a", False)
    assert g.reordering.copy_bytes(problem, "a") == tensor_bytes(problem, "a") == 32 * 128 * 28 * 28 * 2


def test_a_channels_last_image_is_read_where_it_lies_by_a_tile_as_wide_as_its_filters():
    solution = chosen(problem_of(LAST, (32, 56, 56, 64), (64, 3, 3, 64), h=56, w=56), "sm_90a").solution
    assert (solution.reorder, solution.pack_a, solution.tile_n) == ("", False, 64)


@pytest.mark.parametrize(("target", "size"), [("sm_90a", 48), ("gfx942", 45)])
def test_a_large_f64_contraction_becomes_a_matrix_product(target, size):
    g = chosen(problem_of("aebf,dfce->abcd", (size,) * 4, (size,) * 4, "f8"), target)
    assert (g.solution.reorder, g.kernel_type.contraction) == ("ab", None)


def test_nothing_is_copied_that_is_small_or_outgrows_the_workspace(monkeypatch):
    assert chosen(problem_of(FIRST, (1, 8, 8, 8), (8, 8, 3, 3), h=8, w=8), "gfx942").solution.reorder == ""
    large = problem_of(FIRST, (32, 128, 28, 28), (128, 128, 3, 3), h=28, w=28)
    assert chosen(large, "gfx942").solution.reorder == "ab"
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "4")
    assert chosen(large, "gfx942").solution.reorder == ""


def test_the_result_keeps_its_vectors_unless_the_operand_is_far_larger():
    shallow, deep = (problem_of("akbc,kd->adcb", (8, k, 64, 64), (k, 32)) for k in (64, 512))
    assert (shallow.type.a.strided, shallow.type.d.strided) == (True, False)
    assert (deep.type.a.strided, deep.type.d.strided) == (False, True)
    assert "a" in chosen(shallow, "gfx942").solution.reorder


def test_a_tile_whose_windows_the_producer_cannot_hold_is_refused():
    problem = problem_of(LAST, (32, 56, 56, 64), (128, 3, 3, 64), h=56, w=56)
    tile = {"tile_m": 256, "tile_n": 128, "workers_m": 2, "workers_n": 1, "swap": False}
    with pytest.raises(Unsupported, match="producer's registers"):
        chosen(problem, "sm_90a", loop="copy_engine", pack_a=False, **tile)
