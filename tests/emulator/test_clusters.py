"""gfx1250's clusters: their numbers, their barrier and their multicast loads."""

from functools import cache

import numpy as np
import pytest
from emulator.compiled_products import Case, clang
from emulator.snippets import finding, kernel_text, words
from numpy.testing import assert_array_equal

from gemmsmith import emulator

PLACES = """
KERNEL(64) places(__global uint *out, __global uint *shared) {
    uint rank = __builtin_amdgcn_cluster_workgroup_id_x(), last = __builtin_amdgcn_cluster_workgroup_max_id_x();
    uint cluster = __builtin_amdgcn_cluster_id_x();
    out += 4 * (cluster * (last + 1) + rank);
    __builtin_amdgcn_s_cluster_barrier();
    out[0] = __builtin_amdgcn_cluster_load_b32((__global int *)shared + cluster, 0, (2 << last) - 1);
    __builtin_amdgcn_s_cluster_barrier();
    out[1] = rank;
    out[2] = __builtin_amdgcn_cluster_workgroup_flat_id();
    out[3] = __builtin_amdgcn_cluster_workgroup_max_flat_id();
}
"""
OPTIONS = {"target": "gfx1250", "threads": 32, "groups": 4, "cluster": 2}
POINTER = "s_load_b64 s[4:5], s[0:1], 0\ns_wait_kmcnt 0\ns_and_b32 s6, ttmp6, 15\n"  # Lines 1 to 3; s6 is the rank.
ONLY_RANK_0 = POINTER + "s_cbranch_scc1 end\n"
LOAD = "s_mov_b32 m0, {}\nv_mov_b32 v1, {}\ncluster_load_b32 v2, v1, s[4:5] scale_offset\nend:"


@cache
def places_text():
    return clang(PLACES, "gfx1250")


@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (3, {}), (3, {"resident": 1, "seed": 1}), (16, {"resident": 20})]
)
def test_clangs_ids_barrier_and_load_work_however_few_are_resident(size, options):
    cluster, rank = np.divmod(np.arange(3 * size), size)
    expected = np.stack([cluster + 7, rank, rank, 0 * rank + size - 1], axis=1)
    arguments = np.zeros(expected.shape, np.uint32), words(3) + 7
    case = Case(places_text(), arguments, 0, expected, threads=64, groups=3 * size, cluster=size)
    assert_array_equal(case.run(**options), expected)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (POINTER + LOAD.format(3, "ttmp9"), None),
        (POINTER + LOAD.format(0, "s6"), None),
        (POINTER + LOAD.format(3, "s6"), "line 6, work-group 0, wave 0, lane 0: bad multicast: the mask 0b11 names"),
        (ONLY_RANK_0 + LOAD.format(3, 0), "names work-group 1, which does not ask for the same data"),
        (POINTER + LOAD.format(1, 0), "work-group 1, wave 0, lane 0: bad multicast: the mask 0b1 must name rank 1"),
        (POINTER + LOAD.format(7, 0), "none beyond a cluster of 2"),
        (
            ONLY_RANK_0 + "s_barrier_signal -3\ns_barrier_wait -3\nend:",
            "line 6, work-group 0, wave 0, lane 0: deadlock",
        ),
        ("s_barrier_signal -3\ns_barrier_signal -3\ns_barrier_wait -3", "line 2, work-group 0, wave 0, lane 0: broken"),
    ],
)
def test_work_groups_must_ask_and_signal_together(body, report):
    fault = finding(body, words(), **OPTIONS)
    assert report in str(fault) if report else fault is None


def test_only_one_wave_of_a_work_group_signals():
    assert finding("s_barrier_signal -3\ns_barrier_wait -3", **OPTIONS) is None
    assert finding("s_barrier_signal -3\ns_barrier_wait -3", **OPTIONS | {"threads": 64}).kind == "broken barrier"


@pytest.mark.parametrize(
    "options", [{"groups": 3}, {"cluster": 0}, {"cluster": 17, "groups": 17}, {"target": "gfx1201"}]
)
def test_a_launch_that_the_chip_cannot_cluster_is_refused(options):
    assert finding("s_nop 0", **OPTIONS | options).kind == "bad launch"


@pytest.mark.parametrize("sizes", ['".cluster_dims": [2, 1, 1],', ".cluster_dims:\n      - 2\n      - 1\n      - 1"])
def test_the_metadata_fixes_the_size(sizes):
    metadata = f".amdgpu_metadata\n  - {sizes}\n    .name: k\n.end_amdgpu_metadata"
    program = emulator.parse(kernel_text("s_nop 0", "gfx1250") + metadata)
    for options, report in (({"groups": 3}, "clusters of 2"), ({"groups": 4, "cluster": 4}, "asks for clusters of 2")):
        with pytest.raises(emulator.Fault, match=report):
            emulator.launch(program, b"", threads=32, memory=emulator.Memory(), **options)
