"""Each kind of report, with its place, and beside it the nearest kernel that is right."""

import numpy as np
import pytest
from emulator.snippets import final_state, finding, kernel_text, words

from gemmsmith import emulator

POINTER = "s_load_dwordx2 s[4:5], s[0:1], 0\ns_waitcnt lgkmcnt(0)\nv_lshlrev_b32 v1, 2, v0\n"  # Lines 1 to 3.
BUFFER = POINTER + "s_mov_b32 s6, 256\ns_mov_b32 s7, 0x27000\n"  # Lines 1 to 5.
STORE = "\nglobal_store_dword v1, v2, s[4:5]"
MFMA = "v_mov_b64 v[2:3], 0\ns_nop 1\nv_mfma_f32_16x16x16_f16 v[4:7], v[2:3], v[2:3], 0\n"


def place(fault):
    return fault.kind, fault.line, fault.wave, fault.lane


def test_loads_finish_in_order():
    body = POINTER + "global_load_dword v2, v1, s[4:5]\nglobal_load_dword v3, v1, s[4:5]\ns_waitcnt vmcnt(1)\n"
    assert finding(body + "v_mov_b32 v4, v2", words()) is None
    fault = finding(body + "v_mov_b32 v4, v3", words())
    assert str(fault) == (
        "line 7, work-group 0, wave 0, lane 0: missing wait: v3 is read while the load at line 5 is still in flight"
    )
    assert "v3 is overwritten" in str(finding(body + "v_mov_b32 v3, 0", words()))


def test_only_a_count_of_zero_covers_a_scalar_load():
    body = "s_load_dword s4, s[0:1], 0\ns_load_dword s5, s[0:1], 4\ns_waitcnt lgkmcnt({})\ns_mov_b32 s6, s4"
    assert finding(body.format(0), words()) is None
    assert finding(body.format(1), words()).kind == "missing wait"


def test_a_load_straight_to_lds_must_be_waited_for():
    body = BUFFER + "s_mov_b32 m0, 256\ns_nop 0\nbuffer_load_dword v1, s[4:7], 0 offen lds\n{}\n"
    body += "ds_read_b32 v2, v1 offset:256\ns_waitcnt lgkmcnt(0)"
    assert (final_state(body.format("s_waitcnt vmcnt(0)"), words()).registers["v2"] == words(64)).all()
    assert place(finding(body.format("s_waitcnt lgkmcnt(0)"), words())) == ("missing wait", 10, 0, 0)


@pytest.mark.parametrize(
    ("between", "is_race"),
    [
        ("s_waitcnt lgkmcnt(0)\ns_barrier", False),
        ("s_waitcnt lgkmcnt(0)\ns_nop 0", True),
        ("s_barrier\ns_waitcnt lgkmcnt(0)", True),
    ],
)
@pytest.mark.parametrize("reads_first", [False, True])
def test_waves_share_lds_only_across_a_wait_and_a_barrier(between, is_race, reads_first):
    write, read = "ds_write_b32 v1, v0", "ds_read_b32 v3, v2"
    first, second = (read, write) if reads_first else (write, read)
    fault = finding(f"v_lshlrev_b32 v1, 2, v0\nv_add_u32 v2, 4, v1\n{first}\n{between}\n{second}", threads=128)
    assert (fault and place(fault)) == (("LDS race", 3 if reads_first else 6, 0, 63) if is_race else None)


def test_two_waves_may_write_one_value_or_different_bytes_of_a_word():
    assert finding("v_mov_b32 v1, 0\nds_write_b32 v1, v1", threads=128) is None
    assert finding("v_lshrrev_b32 v1, 6, v0\nds_write_b8 v1, v1", threads=128) is None
    assert finding("v_mov_b32 v1, 0\nds_write_b32 v1, v0", threads=128).kind == "LDS race"


@pytest.mark.parametrize(("target", "states"), [("gfx90a", 11), ("gfx942", 7), ("gfx950", 8)])
def test_a_matrix_result_needs_its_wait_states(target, states):
    assert finding(MFMA + f"s_nop {states - 1}\nv_mov_b32 v8, v5", target=target) is None
    fault = finding(MFMA + f"s_nop {states - 2}\nv_mov_b32 v8, v5", target=target)
    assert place(fault) == ("hazard", 5, 0, 0)
    assert f"needs {states} wait states" in fault.detail


@pytest.mark.parametrize("register", ["v8", "v16", "v24", "v32"])
def test_no_operand_of_a_running_wmma_may_be_overwritten(register):
    body = "v_wmma_f32_16x16x32_f16 v[8:15], v[16:23], v[24:31], v[32:39]\n{}v_mov_b32 " + register + ", 0"
    assert finding(body.format("v_nop\n" * 4), target="gfx1250") is None
    assert place(finding(body.format("v_nop\n" * 3 + "s_nop 7\n"), target="gfx1250")) == ("hazard", 6, 0, 0)


def test_an_f64_multiply_on_gfx90a_does_not_hide_a_fresh_address():
    body = "v_mov_b32 v1, 0\nv_mfma_f64_16x16x4f64 v[8:15], v[2:3], v[2:3], 0\n{}\nds_read_b32 v4, v1"
    assert finding(body.format("s_nop 0"), target="gfx90a") is None
    assert place(finding(body.format(""), target="gfx90a")) == ("hazard", 4, 0, 0)


def test_a_hazard_is_followed_round_a_loop():
    body = "s_mov_b32 s4, 2\nagain:\nv_mov_b32 v8, v5\n" + MFMA + "s_sub_u32 s4, s4, 1\ns_cbranch_scc0 again"
    assert place(finding(body)) == ("hazard", 3, 0, 0)


def test_a_clause_that_spoils_its_own_address_matters_only_with_xnack():
    body = POINTER + "global_load_dword v2, v1, s[4:5]\nglobal_load_dword v1, v1, s[4:5]"
    assert finding(body, words()).kind == "hazard"
    assert finding(body, words(), target="gfx942:xnack-") is None


@pytest.mark.parametrize(
    ("middle", "lane"),
    [
        ("v_add_u32 v2, v9, v0", 0),
        ("v_and_b32 v2, 0, v9", None),
        ("v_cmp_gt_u32 vcc, 9, v0\ns_nop 1\nv_cndmask_b32 v2, v9, v0, vcc", 9),
        ("v_cmp_gt_u32 vcc, 64, v0\ns_nop 1\nv_cndmask_b32 v2, v9, v0, vcc", None),
        ("s_mov_b64 exec, 31\nv_mov_b32 v2, 0\ns_mov_b64 exec, -1", 5),
        ("s_mov_b64 exec, 31\nv_mov_b32 v2, 0", None),
        ("ds_write_b32 v1, v0\nds_read_b32 v2, v1 offset:4\ns_waitcnt lgkmcnt(0)", 63),
        ("ds_write_b32 v1, v9\nds_read_b32 v2, v1\ns_waitcnt lgkmcnt(0)", 0),
        ("ds_write_b16 v1, v0\nds_read_b32 v2, v1\ns_waitcnt lgkmcnt(0)\nv_and_b32 v2, 0xffff, v2", None),
        ("v_mul_f32 v2, 0, v9", 0),  # The garbage may be a NaN.
    ],
)
def test_garbage_is_reported_only_if_it_reaches_memory(middle, lane):
    fault = finding(POINTER + middle + STORE, words())
    assert (fault and (fault.kind, fault.lane)) == (None if lane is None else ("uninitialised", lane))


def test_the_report_of_garbage_names_where_it_came_from():
    fault = finding(POINTER + "v_mov_b32 v3, v9\nv_add_u32 v2, v0, v3" + STORE, words())
    assert fault.line == 6
    assert "v9, which line 4 reads" in fault.detail


def test_garbage_may_not_steer_a_branch_or_an_address():
    assert "the branch" in finding("s_cmp_eq_u32 s9, 0\ns_cbranch_scc1 end\nend:").detail
    assert "the address" in finding("ds_read_b32 v1, v9").detail


def test_access_outside_the_buffers_names_its_lane():
    assert place(finding(POINTER + "global_load_dword v2, v1, s[4:5]", words(100), threads=128)) == (
        ("out of bounds", 4, 1, 36)
    )
    assert place(finding("v_lshlrev_b32 v1, 5, v0\nds_write_b32 v1, v0")) == ("out of bounds", 2, 0, 32)
    (constant := words()).flags.writeable = False
    assert finding(POINTER + "v_mov_b32 v2, 0" + STORE, constant).kind == "out of bounds"
    assert (constant == words()).all()


def test_a_buffer_gives_zeros_past_its_size_word_by_word():
    state = final_state(BUFFER + "buffer_load_dwordx2 v[2:3], v1, s[4:7], 0 offen\ns_waitcnt vmcnt(0)", words(64))
    assert state.registers["v2"][-1] == 63
    assert state.registers["v3"][-2:].tolist() == [63, 0]
    assert "scalar offset" in finding(BUFFER + "buffer_load_dword v2, v1, s[4:7], 8 offen", words(64)).detail


@pytest.mark.parametrize(
    ("kind", "target", "line"),
    [
        ("register beyond the descriptor", "gfx942", "v_mov_b32 v64, 0"),
        ("register beyond the descriptor", "gfx942", "s_mov_b32 s48, 0"),
        ("register beyond the descriptor", "gfx942", "v_accvgpr_write_b32 a0, 0"),
        ("truncated field", "gfx942", "buffer_load_dword v2, v1, s[4:7], 0 offen offset:4100"),
        ("truncated field", "gfx1030", "global_load_dword v2, v1, s[4:5] offset:2048"),
        ("truncated field", "gfx942", "ds_read_b32 v2, v1 offset:65536"),
        ("truncated field", "gfx942", "ds_read2_b32 v[2:3], v1 offset1:256"),
        ("truncated field", "gfx942", "s_nop 16"),
        ("truncated field", "gfx942", "s_waitcnt lgkmcnt(16)"),
        ("truncated field", "gfx1201", "s_wait_dscnt 64"),
        ("truncated field", "gfx942", "s_movk_i32 s4, 0x10000"),
        ("truncated field", "gfx942", "v_mov_b32 v1, 0x100000000"),
        ("truncated field", "gfx942", "s_mov_b64 s[5:6], 0"),
        ("unknown instruction", "gfx942", "v_teleport_b32 v1, v0"),
        ("unknown instruction", "gfx1201", "s_barrier"),
        ("unknown label", "gfx942", "s_branch nowhere"),
        ("unsupported", "gfx942", "v_mov_b32 v1, v0 sideways:1"),
        ("bad operand", "gfx942", "v_mov_b32 v1"),
        ("bad operand", "gfx942", "v_mov_b32 s1, v0"),
        ("bad operand", "gfx942", "v_mov_b32 v[3:1], v0"),
    ],
)
def test_faults_in_the_text_are_found_even_where_nothing_runs(kind, target, line):
    fault = finding(f"s_endpgm\n{line}", target=target)
    assert (fault.kind, fault.line) == (kind, 2)


def test_an_endless_loop_ends():
    assert finding("again:\ns_branch again").kind == "deadlock"
    counting = "s_mov_b32 s4, 0\nagain:\ns_add_u32 s4, s4, 1\ns_branch again"
    assert finding(counting, max_instructions=100).kind == "no end"


def test_windows_line_ends_and_a_byte_order_mark_change_nothing():
    text = kernel_text("v_mov_b32 v1, 1.0 // one\nloop: s_nop 0 ; none")
    assert emulator.parse("\ufeff" + text.replace("\n", "\r\n")).instructions == emulator.parse(text).instructions


def test_subnormals_are_flushed_unless_the_descriptor_keeps_them():
    body = "v_mul_f32 v1, 0.5, 0x00800000"
    assert final_state(body).registers["v1"][0].view(np.float32) == np.finfo(np.float32).tiny / 2
    assert final_state(body, descriptor={"float_denorm_mode_32": 0}).registers["v1"][0] == 0
