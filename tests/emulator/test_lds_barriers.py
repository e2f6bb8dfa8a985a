"""A producer wave and a consumer wave that meet only at barriers in LDS."""

import re

import numpy as np
import pytest
from emulator.snippets import finding, run
from numpy.testing import assert_array_equal

# The barrier at 512 opens when a copy has landed, and the one at 520 when all 32 lanes of the consumer have read it.
RING = """
s_load_b128 s[4:7], s[0:1], 0
v_dual_mov_b32 v1, 512 :: v_dual_mov_b32 v3, 0
v_dual_mov_b32 v2, 0 :: v_dual_mov_b32 v5, 0
v_dual_mov_b32 v6, 31 :: v_dual_mov_b32 v7, 31
v_dual_mov_b32 v4, 1 :: v_dual_and_b32 v0, 31, v0
s_mov_b32 s20, 0
s_bfe_u32 s21, ttmp8, 0x50019
s_cbranch_scc1 ready
ds_store_b64 v1, v[2:3]
ds_store_b64 v1, v[6:7] offset:8 // init
ready:
s_wait_kmcnt 0
s_wait_dscnt 0
s_barrier_signal -1 // start
s_barrier_wait -1 // start
s_cbranch_scc1 consume
s_mov_b64 s[24:25], 1
s_or_b64 s[26:27], s[4:5], 0
s_bitset1_b32 s27, 31
s_mov_b32 s8, 0x60000
s_mov_b32 s9, 0x200040
s_mov_b32 s10, 0
s_mov_b32 s11, 0x200000
s_mov_b64 s[12:13], 0
s_mov_b64 s[14:15], 0
produce:
tensor_load_to_lds s[24:27], s[8:15]
s_add_nc_u64 s[26:27], s[26:27], 128
{empty}
s_add_co_i32 s20, s20, 1
s_cmp_lt_u32 s20, 4
s_cbranch_scc1 produce
s_endpgm
consume:
{full}
v_lshlrev_b32 v8, 2, v0
ds_load_b32 v9, v8
ds_atomic_barrier_arrive_rtn_b64 v[10:11], v1, v[4:5] offset:8 // release
s_wait_dscnt 0
v_lshl_add_u32 v8, s20, 7, v8
global_store_b32 v8, v9, s[6:7]
s_add_co_i32 s20, s20, 1
s_cmp_lt_u32 s20, 4
s_cbranch_scc1 consume
"""
POLL = """{0}: ds_load_b32 v12, v1 offset:{1} // {0}
s_wait_dscnt 0
v_readfirstlane_b32 s22, v12 // {0}
s_lshr_b32 s22, s22, 29 // {0}
s_xor_b32 s22, s22, s20 // {0}
s_bitcmp0_b32 s22, 0 // {0}
s_cbranch_scc1 {0} // {0}"""
BODY = RING.format(empty=POLL.format("empty", 8), full=POLL.format("full", 0))
SOURCE, OPTIONS = np.arange(128, dtype=np.uint32), {"target": "gfx1250", "threads": 64}


def test_the_ring_passes_every_tile_along():
    run(BODY, SOURCE, result := np.zeros_like(SOURCE), **OPTIONS)
    assert_array_equal(result, SOURCE)


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        ("empty", "LDS race"),
        ("full", "LDS race"),
        ("release", "deadlock"),
        ("start", "uninitialised"),
        ("init", "uninitialised"),
    ],
)
def test_each_step_is_needed(step, kind):
    assert finding(re.sub(f".*// {step}", "", BODY), SOURCE, np.zeros_like(SOURCE), **OPTIONS).kind == kind


def test_a_read_after_the_release_races_with_the_next_copy():
    late = re.sub(r"(ds_load_b32 v9, v8\n)(.*\n)", r"\2\1", BODY)
    assert "no barrier orders this write after wave 1's read" in str(finding(late, SOURCE, SOURCE.copy(), **OPTIONS))
