from dataclasses import replace

import numpy as np
import pytest

import gemmsmith
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import roles
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16, F32
from gemmsmith.selection import estimate_microseconds, ranked
from gemmsmith.selection.cost import resident_groups
from gemmsmith.solution import geometry
from gemmsmith.solution.schedule import schedule
from gemmsmith.targets import target_named

HOPPER, CDNA3 = target_named("sm_90a"), target_named("gfx942")


def best(m, n, k, target=HOPPER, dtype=BF16, **options):
    return ranked(dense_problem(m, n, k, dtype, **options), target)[0]


def test_a_short_m_becomes_the_instructions_n():
    solution = best(4, 8192, 8192)
    assert (solution.loop, solution.swap) == ("copy_engine", True)
    assert solution.tile_m <= 16


@pytest.mark.parametrize("target", [HOPPER, CDNA3], ids=lambda target: target.name)
def test_few_deep_tiles_are_split_until_the_chip_is_busy(target):
    problem = dense_problem(256, 256, 65536, BF16)
    g = geometry(problem.type, ranked(problem, target)[0], target)
    groups = schedule(problem, g, resident_groups(g, target.chip)).workers * g.solution.cluster
    assert groups >= 0.7 * target.chip.compute_units


def test_a_large_unaligned_product_is_packed_for_the_copy_engine():
    solution = best(4095, 4097, 4093)
    assert (solution.loop, solution.pack_a, solution.pack_b) == ("copy_engine", True, True)


def test_rows_that_end_inside_a_16_byte_unit_are_never_stored_in_bulk():
    problem = dense_problem(512, 512, 512, BF16)
    padded = replace(problem.type, d=replace(problem.type.d, whole=2))
    assert "bulk" not in {solution.store for solution in ranked(replace(problem, type=padded), HOPPER, broad=True)}


def test_the_workspace_limit_steers_selection(monkeypatch):
    assert best(512, 512, 16384).split_k > 1
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "0")
    assert best(512, 512, 16384).split_k == 1


def test_without_a_workspace_the_few_kernels_are_chosen_among_undivided_ones(monkeypatch):
    undivided = ranked(dense_problem(512, 1024, 28672, BF16), HOPPER, fixed={"split_k": 1})[0]
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "0")
    assert best(512, 1024, 28672) == undivided


def test_a_band_keeps_the_smaller_operand_in_cache():
    assert best(2048, 65536, 2048).mapping < 0 < best(65536, 2048, 2048).mapping


@pytest.mark.parametrize("target", [HOPPER, CDNA3], ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_no_estimate_is_faster_than_memory(target, dtype):
    problem = dense_problem(1, 16384, 16384, dtype)
    floor = 16384**2 * dtype.bytes / (target.chip.memory_gb_per_s * 1e3)
    for solution in ranked(problem, target)[:5]:
        assert estimate_microseconds(problem, geometry(problem.type, solution, target), target.chip) >= 0.95 * floor


@pytest.mark.parametrize("target", [HOPPER, CDNA3], ids=lambda target: target.name)
def test_a_refusal_is_about_what_was_asked_for(target):
    problem = dense_problem(33, 35, 37, BF16, batch=3, batching="ragged_k", layout="crr")
    with pytest.raises(Unsupported, match="Stream-K needs tiles of one depth"):
        ranked(problem, target, fixed={"stream_k": 2})


def test_a_batch_invariant_product_never_divides_k_through_the_workspace():
    problem = dense_problem(256, 768, 50257, BF16, batch_invariant=True)
    assert {(solution.split_k, solution.stream_k) for solution in ranked(problem, HOPPER)} == {(1, 0)}


def test_one_padded_row_gets_the_batch_invariant_solution_of_many():
    a, b = np.ones((2, 1025), np.float32)[:, :1024], np.ones((1024, 768), np.float32)
    options = {"batch_invariant": True, "target": "sm_90a", "device": "emulator"}
    assert gemmsmith.plan(a[:1], b, **options).solution == gemmsmith.plan(a, b, **options).solution


@pytest.mark.parametrize(
    ("fixed", "reason"),
    [
        ({"warm_chunks": 4, "evict_first": ""}, "warm_chunks=4 draws in"),
        ({"evict_first": "d", "store": "direct"}, "hint to bulk stores"),
        ({"tile_m": 64, "tile_n": 16, "occupancy": 5}, "occupancy=5"),
    ],
)
def test_a_hopper_parameter_that_cannot_take_effect_is_refused(fixed, reason):
    with pytest.raises(Unsupported, match=reason):
        ranked(dense_problem(512, 512, 512, BF16), HOPPER, fixed={"loop": "copy_engine", **fixed})


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (320, 15744)])
def test_a_varying_m_needs_few_kernels(n, k):
    problems = [dense_problem(m, n, k, BF16) for m in (1, *range(2, 200, 7), *range(200, 4097, 61))]
    chosen = {geometry(p.type, ranked(p, HOPPER)[0].compiled_part(), HOPPER) for p in problems}
    assert 4 <= sum(len(roles(g)) for g in chosen) <= 16


@pytest.mark.parametrize("m", [65, 129, 257, 1025])
def test_those_kernels_are_nearly_as_fast_as_any_by_the_model(m):
    problem = dense_problem(m, 4096, 4096, BF16)
    usual, best = (geometry(problem.type, ranked(problem, HOPPER, broad=broad)[0], HOPPER) for broad in (False, True))
    assert estimate_microseconds(problem, usual, HOPPER.chip) <= 1.1 * estimate_microseconds(problem, best, HOPPER.chip)


@pytest.mark.parametrize("batching", ["pointers", "ragged_k", "list"])
def test_a_batching_that_the_copy_engine_cannot_serve_is_named_as_the_cause(batching):
    problem = dense_problem(64, 64, 128, BF16, batch=2, batching=batching)
    with pytest.raises(Unsupported, match=f"{batching} batching"):
        ranked(problem, target_named("sm_90a"), fixed={"loop": "copy_engine"})


def test_pieces_of_f32_are_never_summed_from_the_largest():
    plain = dense_problem(4096, 4096, 4096, F32)
    pieces = replace(plain, type=replace(plain.type, pieces="f16x3"))
    assert ranked(dense_problem(4096, 4096, 4096, BF16), HOPPER)[0].serpentine_k
    assert not any(solution.serpentine_k for solution in ranked(pieces, HOPPER))
    with pytest.raises(Unsupported, match="summed from the smallest"):
        ranked(pieces, HOPPER, fixed={"serpentine_k": True})
