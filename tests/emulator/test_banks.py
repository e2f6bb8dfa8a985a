"""gfx1250's registers past v255, and what a page fault may replay."""

import re

import numpy as np
import pytest
from emulator.compiled_products import Case, clang
from emulator.snippets import final_state, finding, words
from numpy.testing import assert_array_equal

from gemmsmith import emulator
from gemmsmith.emulator.banks import with_banks
from gemmsmith.emulator.registers import Register, name_of

# Whatever lives across HIGH() must be past v255; what is made in between is not.
CROWDED = (
    f"""#define HIGH() __asm volatile("" ::: "memory", {", ".join(f'"v{n}"' for n in range(256))})"""
    + """
KERNEL(32) spread(__global uint *data, __global uint *counter) {
    __local uint shared[32];
    uint lane = THREAD, a = data[lane], b = data[32 + lane];
    HIGH();
    shared[lane ^ 1] = a;
    BARRIER();
    uint c = shared[30 ^ lane] * b;
    HIGH();
    unsigned long wide = (unsigned long)c * ~a + 5;
    float f = (float)b;
    HIGH();
    f = __builtin_fmaf((float)a, 3.5f, f);
    uint old = __scoped_atomic_fetch_add(counter + (lane ^ 1), a, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    HIGH();
    data[lane] = (wide >> 32) + (a + 1 <= b ? (uint)f : old);
}
"""
)
OPTIONS = {"target": "gfx1250", "threads": 32, "descriptor": {"next_free_vgpr": 600}}
REPLAYING = "s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1\ns_load_b64 s[4:5], s[0:1], 0\n{}\ns_wait_kmcnt 0\n"
TWO_LOADS = "v_mov_b32 v1, 0\nglobal_load_b32 v2, v0, s[4:5] scale_offset\nglobal_load_b32 v3, v1, s[4:5]\n"


def test_clangs_banks_name_the_registers_of_its_comments_and_give_the_right_result():
    data = np.random.default_rng(0).integers(1, 999, (2, 32)).astype(np.uint32)
    (a, b), text = data.astype(np.uint64), clang(CROWDED, "gfx1250")
    high = (a[::-1] * b * ~data[0] + 5) >> 32
    expected = high + np.where(a < b, (3.5 * a + b).astype(np.uint64), words(32) ^ 1)
    assert_array_equal(Case(text, (data, words(32)), 0, expected, threads=32).run()[0], expected)
    assert text.count("s_set_vgpr_msb") > 10
    lines = text.split("\n")
    for inst in with_banks(emulator.parse(text)):
        operands = inst.operands + (inst.partner.operands if inst.partner else ())
        ours = [int(name_of(x.number)[1:]) for x in operands if isinstance(x, Register) and x.file == "v"]
        assert [n for n in ours if n > 255] == [*map(int, re.findall(r"/\*v\[?(\d+)", lines[inst.line - 1]))]


def test_reports_and_dumps_use_the_full_number():
    body = "s_set_vgpr_msb 0x40\nv_mov_b32 v1, v0\ns_set_vgpr_msb 0x4081\nv_add_nc_u32 v{}, v1, v0"
    assert_array_equal(final_state(body.format(2), **OPTIONS).registers["v514"], 2 * words(32))
    assert "does not allocate v600" in str(finding(body.format(88), **OPTIONS))


def test_a_loop_that_ends_in_another_mode_than_it_began_is_reported():
    fault = finding("again:\nv_mov_b32 v1, 0\ns_set_vgpr_msb 0x40\ns_cbranch_execz again", **OPTIONS)
    assert (fault.kind, fault.line) == ("unsupported", 2)


@pytest.mark.parametrize(
    ("tail", "is_safe"),
    [
        ("v_mov_b32 v0, 0", False),
        ("s_mov_b32 exec_lo, 1", False),
        ("s_wait_xcnt 1\nv_mov_b32 v0, 0", True),
        ("s_wait_xcnt 1\nv_mov_b32 v1, 0", False),
        ("s_wait_loadcnt 1\nv_mov_b32 v0, 0", True),
        ("s_load_b32 s6, s[0:1], 0\nv_mov_b32 v1, 0", True),
        ("s_branch next\nnext:\nv_mov_b32 v1, 0", True),
        ("global_load_b32 v0, v1, s[4:5]\nv_mov_b32 v1, 0", False),
        ("v_mov_b32 v4, 0\nglobal_load_b32 v1, v4, s[4:5]\nv_mov_b32 v0, 0", True),
        ("global_atomic_add_u32 v1, v1, s[4:5]", False),
        ("s_wait_xcnt 0\nglobal_atomic_add_u32 v1, v1, s[4:5]", True),
    ],
)
def test_operands_must_outlive_the_translation_of_their_address(tail, is_safe):
    body = REPLAYING.format("") + TWO_LOADS + tail
    assert ("s_wait_xcnt" not in str(finding(body, words(), **OPTIONS))) == is_safe
    assert finding(body.partition("\n")[2], words(), **OPTIONS) is None  # Without the mode, the hardware waits.


def test_only_a_count_of_zero_frees_the_base_of_a_scalar_load():
    body = REPLAYING.format("s_load_b32 s6, s[0:1], 0\ns_wait_xcnt {}\ns_mov_b32 s0, 0")
    assert finding(body.format(0), words(), **OPTIONS) is None
    assert finding(body.format(1), words(), **OPTIONS).kind == "missing wait"


def test_a_buffer_has_a_57_bit_base_and_a_45_bit_size():
    def loaded(size):
        descriptor = (
            f"s_or_b32 s5, s5, {size % 128 << 25}\ns_mov_b32 s6, {size >> 7 & 2**32 - 1}\ns_mov_b32 s7, {size >> 39}"
        )
        load = "v_lshlrev_b32 v1, 2, v0\nbuffer_load_b32 v2, v1, s[4:7], null offen\ns_wait_loadcnt 0"
        return final_state(f"{REPLAYING.format('')}{descriptor}\n{load}", words() + 1, **OPTIONS).registers["v2"]

    assert [np.count_nonzero(loaded(size)) for size in (0, 43, 128, 2**32, 2**44)] == [0, 10, 32, 32, 32]
