"""Handing data between work-groups, with the release and acquire sequences that clang writes for each chip."""

import re
from functools import cache

import numpy as np
import pytest
from emulator.compiled_products import Case, clang
from numpy.testing import assert_array_equal

from gemmsmith import emulator

TARGETS = ["gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201", "gfx1250"]
CHAIN = """
#define DEVICE __MEMORY_SCOPE_DEVICE
KERNEL(128) chain(__global uint *sums, __global uint *flags) {
    uint sum = THREAD;
    if (GROUP > 0) {
        while (!__scoped_atomic_load_n(flags + GROUP - 1, __ATOMIC_RELAXED, DEVICE)) {}
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
        sum += sums[128 * (GROUP - 1) + (THREAD ^ 64)];
    }
    sums[128 * GROUP + THREAD] = sum;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    __builtin_amdgcn_s_barrier();
    if (THREAD == 0) __scoped_atomic_store_n(flags + GROUP, 1, __ATOMIC_RELAXED, DEVICE);
}
"""
LAST_TO_ARRIVE = """
KERNEL(LANES) gather(__global uint *parts, __global uint *counter) {
    parts[LANES * GROUP + THREAD] = THREAD + GROUP;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    uint before = 0;
    if (THREAD == 0) before = __scoped_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    if (__builtin_amdgcn_readfirstlane(before) < 2) return;
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
    parts[3 * LANES + THREAD] = parts[THREAD] + parts[LANES + THREAD] + parts[2 * LANES + THREAD];
}
"""


@cache
def chain(target):
    thread = np.arange(128)
    expected = np.stack([thread, thread + (thread ^ 64), 2 * thread + (thread ^ 64)])
    arguments = np.zeros((3, 128), np.uint32), np.zeros(3, np.uint32)
    return Case(clang(CHAIN, target), arguments, 0, expected, threads=128, groups=3)


def without(case, pattern):
    text, count = re.subn(rf"(?m)^\s*({pattern})\b.*", "", case.text)
    assert count
    return emulator.parse(text)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("options", [{}, {"resident": 1}, {"resident": 2}, {"seed": 3}])
def test_a_chain_of_flags_is_right_in_any_order(target, options):
    assert_array_equal(chain(target).run(**options), chain(target).expected)


@pytest.mark.parametrize("target", TARGETS)
def test_data_behind_a_flag_needs_an_acquire(target):
    with pytest.raises(emulator.Fault, match="missing acquire"):
        chain(target).run(without(chain(target), "buffer_wbinvl1_vol|buffer_inv|buffer_gl1_inv|global_inv"))


@pytest.mark.parametrize(
    ("target", "step"),
    [
        ("gfx942", "buffer_wbl2"),
        ("gfx942", "s_barrier"),
        ("gfx90a", "s_barrier"),
        ("gfx1100", "s_waitcnt_vscnt"),
        ("gfx1201", "s_wait_storecnt"),
        ("gfx1250", "s_wait_storecnt"),
        ("gfx1250", "global_wb"),
    ],
)
def test_a_flag_needs_every_step_of_the_release(target, step):
    with pytest.raises(emulator.Fault, match="missing release"):
        chain(target).run(without(chain(target), step))


def test_waiting_for_a_group_that_cannot_start_is_a_deadlock():
    seed = next(seed for seed in range(9) if np.random.default_rng(seed).permutation(3)[0] == 2)
    with pytest.raises(emulator.Fault, match=r"work-group 2, .*deadlock.* 2 work-group\(s\) from starting"):
        chain("gfx942").run(resident=1, seed=seed)


@pytest.mark.parametrize(
    ("target", "step"), [("gfx942", "buffer_wbl2"), ("gfx1201", "s_wait_storecnt"), ("gfx1250", "global_wb")]
)
def test_a_counter_carries_the_release_of_every_earlier_arrival(target, step):
    lanes = 64 if target == "gfx942" else 32
    arguments = np.zeros((4, lanes), np.uint32), np.zeros(1, np.uint32)
    text = clang(LAST_TO_ARRIVE, target, f"-DLANES={lanes}")
    case = Case(text, arguments, 0, 3 * np.arange(lanes) + 3, threads=lanes, groups=3)
    for options in ({}, {"resident": 1, "seed": 1}):
        assert_array_equal(case.run(**options)[3], case.expected)
        with pytest.raises(emulator.Fault, match="missing release"):
            case.run(without(case, step), **options)
