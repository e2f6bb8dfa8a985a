"""The halves of B are gathered into one tile by every way of loading it, with its scales and metadata."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.epilogues import apart, together

import gemmsmith
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import launches
from gemmsmith.problem import Epilogue, dense_problem
from gemmsmith.problem.dtypes import F16, F32, I4, TF32
from gemmsmith.problem.epilogue.columns import HALVES
from gemmsmith.problem.epilogue.function import Function, Output
from gemmsmith.selection import ranked
from gemmsmith.solution import geometry
from gemmsmith.targets import target_named

STEPS = (("input", "acc"), ("input", "acc.1"), ("mul", 0, 1))
GATED = Epilogue(function=Function(steps=STEPS, pairs=HALVES, outputs=(Output("d", parts=(2,)),)))
ONE_TILE = {"tile_m": 64, "tile_n": 64, "split_k": 1}


def difference(acc):
    first, second = np.split(acc, 2, axis=-1)
    return first - 2 * second


def operand(rows, depth, format):
    values = np.random.default_rng(rows).standard_normal((rows, depth), np.float32)
    values *= 2.0 ** (np.arange(rows) // 64 % 3)[:, None]  # So that a neighbouring block's scale would be wrong.
    if format == "sparse":
        values = (values * (np.arange(depth) % 4 < 2)).astype("f2")
        return gemmsmith.compress(values), values
    stored = gemmsmith.quantize(values, format) if format else values.astype("f2")
    return stored, gemmsmith.dequantize(stored) if format else stored


@pytest.mark.parametrize(
    ("target", "n", "formats", "solution"),
    [
        ("sm_90a", 256, ("e4m3_1x128", "e4m3_128x128"), {"loop": "copy_engine", "tile_m": 64, "tile_n": 128}),
        ("sm_90a", 72, ("e4m3_1x128", "e4m3_1x128"), {"loop": "copy_engine"}),
        ("gfx942", 72, ("", "sparse"), None),
        ("gfx950", 72, ("mxfp8", "mxfp4"), None),
        ("gfx1250", 74, ("", ""), {"loop": "copy_engine"}),
    ],
    ids=str,
)
def test_halves(target, n, formats, solution):
    (x, exact_x), (w, exact_w) = operand(5, 160, formats[0]), operand(n, 160, formats[1])
    options = {"out_dtype": "f32", "target": target, "device": "emulator", "solution": solution}
    wanted = difference(exact_x.astype("f8") @ exact_w.T.astype("f8"))
    assert_allclose(gemmsmith.matmul(x, w.T, epilogue=difference, **options), wanted, atol=2e-3 * abs(wanted).max())


def test_a_block_of_scales_that_lies_across_the_halves_is_refused():
    x, w = operand(5, 128, "e4m3_1x128")[0], operand(192, 128, "e4m3_128x128")[0]
    with pytest.raises(Unsupported, match="96 apart cannot be paired"):
        gemmsmith.matmul(x, w.T, epilogue=difference, target="sm_90a", device="emulator")


@pytest.mark.parametrize("run", [2, 4])
def test_close_pairs_leave_by_bulk_stores_only_if_lanes_trade_within_a_box(run):
    x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, 16)).astype("f2") for rows in (100, 32))

    def is_right(**fixed):
        solution = {"tile_n": 32, "workers_m": 1, "swap": False, "cluster_m": 1, "cluster_n": 1, **fixed}
        options = {"target": "sm_90a", "device": "emulator", "solution": solution}
        found = gemmsmith.matmul(x, w.T, epilogue=lambda acc: np.subtract(*apart(acc, run)), **options)
        return (found == np.subtract(*apart(x @ w.T, run))).all()

    assert is_right(tile_m=64, store="bulk")
    assert is_right(tile_m=128, ping_pong=True, persistent=True)
    with pytest.raises(Unsupported, match="lanes trade the sums of different instruction tiles"):
        is_right(tile_m=128, store="bulk")


def test_a_result_in_runs_of_four_words_leaves_by_bulk_stores_only_if_lanes_hold_such_runs():
    x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, 16)).astype("f2") for rows in (100, 32))

    def is_right(function, store):
        solution = {"tile_m": 64, "tile_n": 32, "workers_m": 1, "swap": False, "cluster_n": 1, "store": store}
        options = {"out_dtype": "f32", "target": "sm_90a", "device": "emulator", "solution": solution}
        return (gemmsmith.matmul(x, w.T, epilogue=function, **options) == function(x @ w.T)).all()

    assert is_right(lambda acc: together(*apart(acc, 4)[::-1], 4), "bulk")
    assert is_right(lambda acc: together(acc, -acc, 4), "remap")
    with pytest.raises(Unsupported, match="a result lies in runs of 4; use store=remap"):
        is_right(lambda acc: together(acc, -acc, 4), "bulk")


def launched(problem, **fixed):
    """The best solution on gfx950, once its launches have been worked out. Nothing is allocated."""
    target = target_named("gfx950")
    g = geometry(problem.type, ranked(problem, target, fixed=ONE_TILE | fixed)[0], target)
    launches(problem, g, {name: problem.dense_strides(name) for name in problem.type.tensors}, 1)
    return g.solution


@pytest.mark.parametrize(
    ("n", "dtype", "options", "fixed", "is_near"),
    [
        (16384, F32, {"pieces": "bf16x6"}, {}, True),
        (30000, F32, {"pieces": "bf16x6"}, {}, False),  # B has less than 1 GiB, and its pieces nearly 3.
        (57344, F32, {"pieces": "f16x3"}, {}, False),
        (57344, TF32, {}, {"emulate_tf32": True}, False),
        (160000, F16, {"dtype_b": I4, "scaling": ("", "1x128")}, {"pack_b": True}, False),
        (320000, F16, {"dtype_b": I4, "scaling": ("", "1x128")}, {"pack_b": False}, False),
    ],
    ids=str,
)
def test_a_copy_of_b_that_outgrows_a_buffer_is_read_with_whole_addresses(n, dtype, options, fixed, is_near):
    assert launched(dense_problem(64, n, 8192, dtype, epilogue=GATED, **options), **fixed).buffer_load == is_near


def test_and_is_refused_where_a_buffer_is_asked_for():
    with pytest.raises(Unsupported, match="use buffer_load=False"):
        launched(dense_problem(64, 160000, 8192, F16, epilogue=GATED), pack_b=True, buffer_load=True)


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_pieces_of_a_b_that_needs_whole_addresses(target):
    x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, 24)).astype("f4")[::-1] for rows in (5, 40))
    options = {"precision": "bf16x3", "target": target, "device": "emulator", "solution": ONE_TILE}
    assert (gemmsmith.matmul(x, w.T, epilogue=difference, **options) == difference(x @ w.T)).all()
