"""The copy engine's ring in f32, f64 and complex. Its PTX runs on the tests' machine, and on a Hopper GPU."""

import re

import numpy as np
import pytest
from support.printed import PrintedDevice

from gemmsmith.backends.ptx.printer import print_ptx
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import MAIN
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import C64, C128, F32, F64
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.selection import ranked
from gemmsmith.solution import geometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.targets import target_named

HOPPER = target_named("sm_90a")
RING = {"loop": "copy_engine", "tile_m": 32, "tile_n": 32, "split_k": 1, "stages": 2, "grid": 2}
RELU = Epilogue(bias=Tensor(F64, "n"), activations=(Activation("relu"),))
TURNED = {"pack_a": True, "k_major_a": False}
PRODUCTS = {
    "f64": (dense_problem(40, 30, 38, F64, epilogue=RELU), RING),
    "f64, transposed": (dense_problem(30, 22, 38, F64, layout="crc"), {**RING, "tile_k": 32, "swap": True}),
    "f64, groups": (dense_problem(40, 16, 12, F64, batch=2, batching="ragged_m"), RING),
    "f64, in a cluster": (dense_problem(30, 30, 30, F64), {**RING, "grid": 0, "tile_k": 16, "cluster_k": 2}),
    "c128": (dense_problem(29, 27, 19, C128, conjugate_a=True), {**RING, "tile_k": 8, "stream_k": 3}),
    "c128, multicast": (dense_problem(35, 21, 7, C128, layout="crr", conjugate_b=True), {**RING, "cluster_m": 2}),
    "f32, A turned": (dense_problem(30, 28, 43, F32), {**RING, **TURNED}),
    "c64": (dense_problem(30, 22, 22, C64, layout="rrc", conjugate_a=True), RING),
}


@pytest.mark.parametrize("where", ["text", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name, where):
    problem, fixed = PRODUCTS[name]
    device = PrintedDevice(HOPPER) if where == "text" else open_device(HOPPER.name, "cuda")
    prepared = prepare(problem, device, fixed=fixed)
    assert prepared.geometry.loop == "specialized wide"
    assert check(prepared, sample_call(problem, integers=True)) == []


def test_a_pass_may_start_within_the_swizzles_period():
    problem = dense_problem(20, 18, 16, C64, layout="crr")
    fixed = {**RING, "tile_m": 64, "tile_n": 128, "tile_k": 16, "workers_m": 8, "workers_n": 16}
    prepared = prepare(problem, EmulatedDevice(HOPPER), fixed=fixed)
    assert prepared.geometry.pass_depth == 4
    assert check(prepared, sample_call(problem, integers=True)) == []


@pytest.mark.parametrize(
    ("dtype", "layout", "packed"), [(F32, "rcr", "ab"), (F32, "crr", ""), (C64, "rrr", "b"), (C128, "rrr", "")], ids=str
)
def test_large_products_take_the_ring_and_are_packed_only_against_bank_conflicts(dtype, layout, packed):
    best = ranked(dense_problem(4096, 4096, 4096, dtype, layout=layout), HOPPER)[0]
    assert best.loop == "copy_engine"
    assert "".join(side for side in "ab" if best.of("pack", side)) == packed


def test_f64_is_read_and_summed_in_doubles():
    one_tile_a_warp = {**RING, "workers_m": 2, "workers_n": 4}
    prepared = prepare(PRODUCTS["f64"][0], EmulatedDevice(HOPPER), fixed=one_tile_a_warp)
    source = print_ptx(prepared.kernels[MAIN].build(), HOPPER)
    assert set(re.findall(r"ld\.shared\.(\S+)", source)) == {"b64"}
    sums = re.findall(r"mma\.sync\S+ (\{.*?\})", source)
    assert len(set(sums)) == 1 < len(sums)


@pytest.mark.parametrize("layout", ["rcr", "crr"])
@pytest.mark.parametrize("dtype", [F64, C128], ids=str)
def test_the_lanes_that_shared_memory_serves_together_read_different_banks(dtype, layout):
    problem = dense_problem(64, 64, 64, dtype, layout=layout)
    g, lanes = geometry(problem.type, ranked(problem, HOPPER, fixed=RING)[0], HOPPER), np.arange(32)
    for side, axis in AXIS_OF.items():
        factor = g.factor(side)
        for depth in factor.offsets("k"):
            offsets = g.offset(side, factor.origin(axis, lanes), g.permuted(factor.origin("k", lanes) + depth))
            for together in (offsets % 128).reshape(-1, 128 // dtype.bytes):
                assert sorted(together) == list(range(0, 128, dtype.bytes))


@pytest.mark.parametrize(
    ("options", "fixed", "words"),
    [
        ({"batching": "ragged_k", "batch": 2, "layout": "crr"}, {}, "loop=cooperative"),
        ({"batching": "ragged_m", "batch": 2}, TURNED, "k_major_a"),  # A group could start inside a vector.
        ({}, {"store": "bulk"}, "store=direct"),
        ({}, {"workers_m": 1, "workers_n": 2}, "multiple of 4"),
    ],
)
def test_refusals_name_the_remedy(options, fixed, words):
    with pytest.raises(Unsupported, match=words):
        ranked(dense_problem(64, 64, 64, F64, **options), HOPPER, fixed={**RING, **fixed})
