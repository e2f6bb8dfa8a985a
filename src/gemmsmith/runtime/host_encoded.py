"""Packed values, block scales and metadata in a call on host arrays: making them up, and reading them back."""

import itertools
from collections.abc import Mapping

import numpy as np

from gemmsmith.problem import BlockScales, Problem, ProblemType
from gemmsmith.problem.dtypes import E8M0, Array, quantize
from gemmsmith.problem.encoding import GROUP, grouped, joined, metadata_of, regrouped, spread
from gemmsmith.problem.orders import place_of
from gemmsmith.problem.reference import widen

_PAIRS = np.array(list(itertools.combinations(range(GROUP), 2)), np.uint8)


def _k_last(array: Array, side: str) -> Array:
    """Return a view with K last. This is its own inverse."""
    return array if side == "a" else array.swapaxes(-1, -2)


def is_coded(problem_type: ProblemType, side: str) -> bool:
    """Say whether `fill_encoded` makes up this operand's elements, which are then no plain numbers."""
    dtype = problem_type.tensors[side].dtype
    return dtype.is_sub_byte or (dtype.kind == "int" and problem_type.dequantizes(side))


def unshuffled(arrays: Mapping[str, Array], problem: Problem) -> dict[str, Array]:
    """Return each tensor that is shuffled as a copy in the plain order, without its filler."""
    found = {}
    for name, array in arrays.items():
        if shuffle := problem.type.shuffle(name):
            side, scales = problem.type.operand_of(name), problem.type.scales(name[0])
            dtype = problem.type.tensors[name].dtype
            rows = problem.m if side == "a" else problem.n
            depth = dtype.bytes_of(problem.k) if dtype.is_sub_byte else problem.k
            depth = scales.stored_size("k", problem.k) if scales and name != side else depth
            found[name] = _k_last(shuffle.applied(_k_last(array, side), np, undo=True)[:, :rows, :depth], side)
    return found


def decoded(arrays: Mapping[str, Array], problem_type: ProblemType, side: str) -> dict[str, Array]:
    """Return an operand and its scales as the reference takes them."""
    values, dtype = _k_last(arrays[side], side), problem_type.tensors[side].dtype
    values = widen(regrouped(values, 8, dtype.bits).view(dtype.numpy) if dtype.is_sub_byte else values)
    if order := problem_type.order(side):
        values = values[..., [place_of(k, order, dtype.bits) for k in range(values.shape[-1])]]
    parts = {side: spread(values, _k_last(arrays["metadata"], side)) if side == problem_type.sparse else values}
    if scales := problem_type.scales(side):
        by_row = grouped(_k_last(widen(arrays[f"{side}_scales"]), side).swapaxes(1, 2), scales.interleave)
        parts[f"{side}_scales"] = joined(by_row.swapaxes(1, 2))
    return {name: _k_last(part, side) for name, part in parts.items()}


def fill_encoded(
    array: Array, problem_type: ProblemType, name: str, chance: np.random.Generator, *, integers: bool
) -> None:
    side, dtype = problem_type.operand_of(name), problem_type.tensors[name].dtype
    view = _k_last(array, side)
    batch, rows, depth = view.shape
    if name == "metadata":
        view[...] = metadata_of(joined(chance.choice(_PAIRS, (batch, rows, 2 * depth))))
    elif name.endswith("_zeros"):
        view[...] = chance.integers(0, 2 ** problem_type.tensors[side].dtype.bits, view.shape)
    elif name == side and dtype.kind == "int":
        view[...] = chance.integers(0, 256, view.shape, np.uint8).view(view.dtype)
    elif name == side:
        shape = batch, rows, depth * 8 // dtype.bits
        values = chance.integers(-3, 4, shape).astype(np.float64) if integers else chance.normal(0, 2, shape)
        view[...] = regrouped(quantize(values, dtype).view(np.uint8), dtype.bits, 8)
    elif scales := problem_type.scales(side):
        view[...] = _sample_scales(scales, view.shape, chance, integers)


def _sample_scales(scales: BlockScales, stored: tuple[int, ...], chance: np.random.Generator, integers: bool) -> Array:
    """No scale equals the next along K, so a kernel that takes them in the wrong order is wrong."""
    shape = stored[0], stored[1] // scales.interleave, stored[2] * scales.interleave
    choices, dtype = 3 if integers else 5, scales.tensor.dtype
    steps = chance.integers(1, choices, shape).cumsum(-1) + chance.integers(0, choices, (*shape[:-1], 1))
    fractions = 0 if integers or dtype is E8M0 else chance.uniform(0, 0.5, shape)
    values = quantize(2.0 ** (steps % choices - choices // 2 + fractions), dtype)
    return grouped(values, scales.interleave).swapaxes(2, 3).reshape(stored)  # type: ignore[no-any-return]
