"""Parts of the tensor descriptor that Triton's product does not use, against NumPy slices."""

import numpy as np
import pytest
from emulator.snippets import final_state, finding
from numpy.testing import assert_array_equal

TENSOR = np.arange(1, 1 + 3 * 4 * 5 * 8, dtype=np.uint16).reshape(3, 4, 5, 8)
HALVES, ITERATE, PAD, GATHER = 1 << 16, 1 << 19, 1 << 20, 1 << 31
OPTIONS = {"target": "gfx1250", "threads": 32}


def copy(group1, group2=(0, 0, 0, 0), group3=(0, 0, 0, 0), flags=1, wait="s_wait_tensorcnt 0"):
    """The groups are given as whole registers, so the fields' places are spelt here a second time."""
    address = TENSOR.ctypes.data
    words = [flags, 0, address & 0xFFFFFFFF, address >> 32 | 2 << 30, *group1, *group2, *group3]
    moves = [f"s_mov_b32 s{4 + index}, {word}" for index, word in enumerate(words)]
    return "\n".join([*moves, "tensor_load_to_lds s[4:7], s[8:15], s[16:19], s[20:23]", wait])


def plane(mode, extents, tile, tile2=0):
    return [HALVES | mode, extents[0] << 16, extents[1] << 16, tile[0] << 16, tile[1] | tile2 << 16, 8, 40 << 16, 0]


def landed(body, *shape):
    return final_state(body, TENSOR, **OPTIONS).lds.view(np.uint16)[: np.prod(shape)].reshape(shape)


def test_elements_past_the_extents_are_zero_and_pads_are_skipped():
    lds = landed(copy(plane(PAD | 1 << 22, extents=(6, 3), tile=(8, 4))), 4, 10)
    assert_array_equal(lds[:, :8], np.pad(TENSOR[0, 0, :3, :6], ((0, 1), (0, 2))))
    assert (lds[:, 8:] == 0xFFFF).all()


def test_four_dimensions():
    body = copy(plane(0, extents=(8, 5), tile=(4, 2), tile2=3), group2=(4, 3, 160, 2 << 16))
    assert_array_equal(landed(body, 2, 3, 2, 4), TENSOR[:2, :3, :2, :4])


def test_iteration_steps_both_addresses_and_uses_up_the_extents():
    body = copy(plane(ITERATE, extents=(3, 11), tile=(4, 2)), group2=(0, 12, 40, 2 << 16))
    expected = np.pad(TENSOR.reshape(-1, 8)[:11, :3], ((0, 4), (0, 1))).reshape(3, 5, 4)[:, :2]
    assert_array_equal(landed(body, 3, 3, 4)[:, :2], expected)


@pytest.mark.parametrize(("wait", "kind"), [("s_wait_tensorcnt 0", None), ("s_wait_loadcnt 0", "missing wait")])
def test_only_the_tensor_counter_covers_a_copy(wait, kind):
    fault = finding(copy(plane(0, (8, 5), (8, 4)), wait=wait) + "\nds_load_u8 v1, v0", TENSOR, **OPTIONS)
    assert (fault and fault.kind) == kind


def test_a_wave_may_leave_only_eleven_copies_in_flight():
    body = copy(plane(0, (8, 5), (8, 4)), flags=0, wait="")
    again = "tensor_load_to_lds s[4:7], s[8:15]\n"
    assert finding(body + again * 10 + "s_wait_tensorcnt 10\n" + again, TENSOR, **OPTIONS) is None
    assert finding(body + again * 11, TENSOR, **OPTIONS).kind == "missing wait"


@pytest.mark.parametrize("body", [copy(plane(0, (8, 5), (8, 4)), flags=0), copy(plane(0, (8, 5), (0, 4)))])
def test_a_descriptor_that_is_off_or_empty_moves_nothing(body):
    assert (landed(body, 32) == 0xFFFF).all()


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        *(("bad descriptor", copy(plane(0, (8, 5), (8, 4)), flags=1 | 1 << bit)) for bit in (1, 2, 9, 29, 30)),
        ("bad descriptor", copy(plane(0, (8, 5), (8, 4)), group3=(0, 0, 0, 1))),
        ("bad descriptor", copy(plane(0, (8, 5), (8, 0), tile2=2))),
        ("bad descriptor", copy(plane(ITERATE, (8, 5), (8, 0)))),
        ("bad descriptor", copy(plane(ITERATE, (8, 5), (8, 1)), group2=(0, 0, 0, 256 << 16))),
        ("bad descriptor", copy(plane(0, (8, 5), (8, 17)), flags=1 | GATHER)),
        ("bad multicast", copy(plane(0b11, (8, 5), (8, 4)))),
        ("out of bounds", copy(plane(0, (8, 99), (8, 61)))),
        ("out of bounds", copy(plane(0, (8, 5), (8, 65)))),
        ("out of bounds", copy(plane(0, (8, 5), (65535, 65535)))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_malformed_descriptor_is_reported(kind, body):
    assert finding(body, TENSOR, **OPTIONS).kind == kind
