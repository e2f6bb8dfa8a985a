"""Whatever the text, the emulator runs it or reports on it. benchmarks/emulator_fuzz.py tries many more."""

import pytest
from emulator.damage import damaged, made_up
from emulator.generated_products import generated
from emulator.snippets import finding

from gemmsmith import emulator


def test_damaged_kernels_run_or_draw_a_report():
    case, kinds = generated("gfx1250", 16, 16, 32, tile_m=32, tile_n=32, tile_k=32), set()
    for seed in range(30):
        try:
            case.mistakes(emulator.parse(damaged(case.text, seed)), max_instructions=2000)
        except emulator.Fault as fault:
            kinds.add(fault.kind)
    assert len(kinds) > 3


def test_made_up_instructions_run_or_draw_a_report():
    assert {"ran", "bad operand", "uninitialised"} <= {getattr(made_up(seed), "kind", "ran") for seed in range(300)}


@pytest.mark.parametrize(
    ("line", "report"),
    [
        (f"s_mov_b32 s4, {'9' * 300}", "over 200 characters"),
        (f"v_mov_b32 v1, {'-' * 5000}v1", "at most 1000 characters"),
        ("v_mov_b32 v1,\N{NO-BREAK SPACE}v0", "must be ASCII"),
        ("/* v_mov_b32 v1, v0", "has no */"),
        ("first:", "defined twice"),
        (".long 0xbf800000", "raw data"),
        ("v_pk_add_f16 v1, v0, v0 op_sel:[9]", "numbers from 0 to 1"),
        ("s_nop 0 :: s_nop 0", "only two v_dual_"),
        (".amdhsa_kernarg_size 0x10000000000", "up to 32 bits"),
    ],
    ids=lambda text: text[:20],
)
def test_the_report_names_the_line_and_the_cause(line, report):
    fault = finding(f"first:\n{line}")
    assert (fault.line, report in fault.detail) == (2, True)
