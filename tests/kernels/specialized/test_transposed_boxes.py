"""Bulk stores where a wave's rows lie along D, so that each box is written transposed."""

import pytest

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3, F16, F32
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.host import check, sample_call

DEVICES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
TRANSPOSED = {
    "loop": "copy_engine",
    "store": "bulk",
    "swap": True,
    "tile_m": 112,
    "tile_n": 64,
    "stream_k": 0,
    "grid": 2,
}
WITH_INPUTS = Epilogue(c=Tensor(BF16, "mn"), bias=Tensor(BF16, "n"))
CASES = {
    "both edges": (dense_problem(133, 88, 72, BF16), {}),
    "batches of halves": (dense_problem(50, 72, 72, F16, batch=2), {}),
    "two instructions for each wave": (dense_problem(120, 136, 72, BF16), {"tile_n": 128, "ping_pong": True}),
    "held": (dense_problem(230, 72, 136, BF16), {"store_in_loop": True}),
    "inputs of the epilogue": (dense_problem(133, 72, 72, BF16, epilogue=WITH_INPUTS), {}),
    "promoted sums": (dense_problem(120, 72, 272, E4M3, out_dtype=BF16), {}),
    "D along M": (dense_problem(72, 133, 72, BF16, layout="rcc"), {"swap": False, "tile_m": 64, "tile_n": 112}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_each_result_lands_in_its_own_place(device, name):
    problem, fixed = CASES[name]
    prepared = prepare(problem, open_device("sm_90a", device), fixed=TRANSPOSED | fixed)
    assert prepared.geometry.transposes_boxes
    assert check(prepared, sample_call(problem, integers=True)) == []


@pytest.mark.parametrize("options", [{"out_dtype": F32}, {"batch": 2, "batching": "ragged_m"}])
def test_it_is_refused_where_stmatrix_cannot_turn_them(options):
    one_worker = {"workers_m": 1, "workers_n": 1, "cluster_k": 1}
    with pytest.raises(Unsupported, match="transposes its boxes"):
        prepare(
            dense_problem(256, 256, 256, BF16, **options),
            open_device("sm_90a", "emulator"),
            fixed=TRANSPOSED | one_worker,
        )
