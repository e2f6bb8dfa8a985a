"""`store_in_loop` on Hopper: a tile's boxes wait in registers, and leave during the next tile's main loop."""

import pytest

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3, F32
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.host import check, sample_call

DEVICES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
HELD = {"loop": "copy_engine", "store_in_loop": True, "tile_m": 64, "tile_n": 192, "cluster_m": 1, "cluster_n": 1}
WHOLE_TILES = {"stream_k": 0, "grid": 2}
CASES = {
    "each box has its turn": (dense_problem(136, 200, 392, BF16), {**WHOLE_TILES, "store_interval": 2}),
    "K ends before the last turn": (dense_problem(136, 200, 136, BF16), {**WHOLE_TILES, "store_interval": 2}),
    "one chunk": (dense_problem(136, 200, 40, BF16, layout="crr"), WHOLE_TILES),
    "batches in pairs": (dense_problem(72, 200, 72, BF16, batch=3), {**WHOLE_TILES, "cluster_m": 2}),
    "another part finishes the tile": (dense_problem(136, 200, 264, BF16), {"stream_k": 2, "grid": 4}),
    "a worker has no rows of its group": (
        dense_problem(200, 200, 136, BF16, batch=4, batching="ragged_m"),
        {**WHOLE_TILES, "tile_m": 128, "workers_m": 2},
    ),
    "groups along K, some empty": (
        dense_problem(72, 200, 96, BF16, batch=5, batching="ragged_k", layout="crr"),
        WHOLE_TILES,
    ),
    "only the last boxes fit": (dense_problem(136, 264, 136, BF16, out_dtype=F32), {**WHOLE_TILES, "tile_n": 256}),
    "inputs of the epilogue": (
        dense_problem(136, 200, 136, BF16, epilogue=Epilogue(c=Tensor(BF16, "mn"), bias=Tensor(BF16, "n"))),
        WHOLE_TILES,
    ),
    "promoted sums": (dense_problem(136, 136, 272, E4M3, out_dtype=BF16), {**WHOLE_TILES, "tile_n": 128}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_every_held_box_reaches_its_own_tile(device, name):
    problem, fixed = CASES[name]
    prepared = prepare(problem, open_device("sm_90a", device), fixed=HELD | fixed)
    assert check(prepared, sample_call(problem, integers=True)) == []


@pytest.mark.parametrize(
    ("fixed", "reason"),
    [
        ({"store": "direct"}, "use store=bulk"),
        ({"ping_pong": True}, "ping_pong hides already"),
        ({"persistent": False, "workers_m": 1}, "so that there is a next tile"),
    ],
)
def test_it_is_refused_where_nothing_could_be_held(fixed, reason):
    with pytest.raises(Unsupported, match=reason):
        prepare(dense_problem(256, 256, 256, BF16), open_device("sm_90a", "emulator"), fixed=HELD | fixed)
