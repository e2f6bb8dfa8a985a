"""The reference for block-scaled, sub-byte and sparse operands, and the mistakes that sample calls expose."""

import numpy as np
import pytest

from gemmsmith.problem import BlockScales, Problem, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E2M1, E2M3, E4M3, E8M0, F32
from gemmsmith.problem.records import from_record, to_record
from gemmsmith.runtime.host import mistakes, sample_call

INTERLEAVED = BlockScales(Tensor(E8M0, "km"), 32, interleave=4)
PROBLEMS = [
    dense_problem(9, 7, 1000, E2M3, dtype_b=E2M1, scaling="mx", batch=2),
    dense_problem(9, 200, 1000, E4M3, scaling=("1x128", "128x128"), batch=3, batching="ragged_m"),
    dense_problem(9, 7, 1000, E4M3, scales_a=INTERLEAVED),
    dense_problem(9, 7, 1000, BF16, sparse="b", metadata_layout=1),
]


def worked(problem, **arrays):
    call = sample_call(problem)
    for name, values in arrays.items():
        array = call.arrays[name]
        (array.view(np.uint8) if "float8_e8" in array.dtype.name else array)[...] = np.reshape(values, array.shape)
    return call.expected()[0][2].value.ravel().tolist()


def test_packed_values_meet_their_own_scales():
    problem = dense_problem(1, 1, 36, E2M1, dtype_b=E2M3, scaling="mx")
    a = [0x71, *[0] * 15, 0x0A, 0]  # 0.5 and 6; -1 at the start of the second block.
    b = [0b00_001000, 0b0000_0100, *[0] * 22, 0b00_011111, 0, 0]  # 1 and 2; 7.5.
    assert worked(problem, a=a, b=b, a_scales=[128, 127], b_scales=[127, 124]) == [2 * 12.5 - 7.5 / 8]


def test_columns_share_a_scale_in_blocks():
    problem = dense_problem(1, 130, 130, E4M3, scaling=("", "128x128"))
    assert worked(problem, a=[1] * 130, b=[1] * 130**2, b_scales=[[1, 2], [10, 20]]) == [148] * 128 + [296] * 2


def test_interleaved_scales_lie_four_to_a_row():
    problem = dense_problem(2, 1, 160, E4M3, scales_a=INTERLEAVED)
    memory = 127 + np.array([[0, 1, 2, 3, 4, 4, 4, 4], [5, 9, 9, 9, 6, 9, 9, 9]])
    assert worked(problem, a=[1] * 320, b=[1] * 160, a_scales=memory.T) == [32 * (15 + 32), 32 * (64 + 64)]


def test_metadata_picks_the_other_operand_s_values():
    problem = dense_problem(1, 1, 8, F32, sparse="a")
    assert worked(problem, a=[5, 6, 7, 8], metadata=0b0100_1101, b=10.0 ** np.arange(8)) == [876050]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_two_blocks_in_the_wrong_order_are_caught(problem):
    call = sample_call(problem)
    expected = call.expected()
    for name in call.arrays.keys() & {"a_scales", "b_scales", "metadata"}:
        along_k = call.arrays[name] if name == "a_scales" else call.arrays[name].mT
        for is_wrong in (True, False):
            along_k[..., :2] = along_k[..., 1::-1].copy()
            for _, output, result in call.expected():
                output[...] = result.value
            assert bool(mistakes(expected)) == is_wrong


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_sample_call_is_as_its_problem_describes_and_a_record_keeps_it(problem):
    assert sample_call(problem).described().problem == problem == from_record(Problem, to_record(problem))
