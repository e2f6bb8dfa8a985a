"""The meaning of multiplies on registers. Each operand is put back into a matrix by its layout."""

import functools

import numpy as np

from gemmsmith.errors import DeviceError
from gemmsmith.ir.core import Op
from gemmsmith.ir.interpreter.state import Wave, runs
from gemmsmith.problem.dtypes import E8M0, TF32, Array, DType
from gemmsmith.targets import Layout, MatrixInstruction


@functools.cache
def positions(layout: Layout, axes: str, first_thread: int, lanes: int) -> tuple[Array, ...]:
    """Return, for each axis, the position of every [lane, register]."""
    threads = first_thread + np.arange(lanes)
    origins = (np.broadcast_to(layout.origin(axis, threads), lanes)[:, None] for axis in axes)
    return tuple(origin + np.array(layout.offsets(axis)) for origin, axis in zip(origins, axes, strict=True))


def bit_fields(data: Array, bits: int) -> Array:
    """Return the bytes along the last axis as fields of a few bits, lowest first."""
    single = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return np.packbits(single, axis=-1, bitorder="little")[..., 0]


def decoded(data: Array, dtype: DType) -> Array:
    if dtype.bits < 8:
        data = bit_fields(data, dtype.bits)
    data = data.view(np.uint32) & np.uint32(0xFFFFE000) if dtype is TF32 else data
    return data.view(dtype.numpy).astype(np.float64)


def expanded(kept: Array, indices: Array) -> Array:
    """Build the dense matrix from the two kept values of every four along the last axis, and their places."""
    is_blank = (kept[..., 0::2] == 0) & (kept[..., 1::2] == 0)
    if ((indices[..., 0::2] >= indices[..., 1::2]) & ~is_blank).any():
        raise DeviceError("the two indices of a group of a sparse factor do not rise")
    dense = np.zeros((*kept.shape[:-1], 2 * kept.shape[-1]))
    np.put_along_axis(dense, np.arange(kept.shape[-1]) // 2 * 4 + indices, kept, axis=-1)
    return dense


def accumulated(instruction: MatrixInstruction, before: Array, product: Array) -> Array:
    """Return the bytes of the accumulator, once `product` is added to those in `before`."""
    if instruction.spreads_sums:
        halves = before.view(np.float16).copy()
        halves[:, ::2] = halves[:, ::2] + product
        return halves.view(np.uint8)
    total = decoded(before, instruction.acc_type)[:, : product.shape[1]] + product
    total = total.astype(np.int64) if instruction.acc_type.kind == "int" else total
    return np.ascontiguousarray(total, instruction.acc_type.numpy).view(np.uint8)


@functools.cache
def _register_pairs(instruction: MatrixInstruction) -> list[list[tuple[int, int]]]:
    """Return, for each result of a single thread's instruction, the registers of A and B whose products it sums."""
    a, b, d = (
        list(zip(*map(layout.offsets, axes), strict=True))
        for layout, axes in ((instruction.a, "mk"), (instruction.b, "kn"), (instruction.d, "mn"))
    )
    return [[(a.index((m, k)), b.index((k, n))) for k in range(instruction.k)] for m, n in d]


def _matrix(layout: Layout, axes: str, held: Array) -> Array:
    """Build the matrix from what each [lane, register] holds."""
    matrix = np.zeros([layout.extent(axis) for axis in axes], held.dtype)
    matrix[positions(layout, axes, 0, len(held))] = held
    return matrix


def _factors(instruction: MatrixInstruction, x: Array, y: Array, scales_or_indices: list[Array]) -> tuple[Array, Array]:
    """Dense and scaled, with K as the last axis of both."""
    left, right = _matrix(instruction.a, "bmk", x), _matrix(instruction.b, "bnk", y)
    if instruction.indices:
        left = expanded(left, _matrix(instruction.indices, "bmk", bit_fields(scales_or_indices[0], 2)))
    if instruction.a_scales and instruction.b_scales:
        firsts = np.arange(instruction.k) // instruction.scale_depth * instruction.scale_depth
        left *= _matrix(instruction.a_scales, "bmk", decoded(scales_or_indices[0], E8M0))[..., firsts]
        right *= _matrix(instruction.b_scales, "bnk", decoded(scales_or_indices[1], E8M0))[..., firsts]
    return left, right


@runs("multiply")
def _multiply(w: Wave, op: Op) -> None:
    instruction, (acc, a, b, *spans) = op.attrs["instruction"], map(w.bytes, op.args)
    x, y = decoded(a, instruction.a_type), decoded(b, instruction.b_type)
    if instruction.d.threads == 1:
        product = np.stack([sum(x[:, i] * y[:, j] for i, j in pairs) for pairs in _register_pairs(instruction)], axis=1)
    else:
        places = zip(spans, op.attrs["starts"], instruction.scale_or_index_bytes, strict=True)
        left, right = _factors(instruction, x, y, [span[:, start : start + size] for span, start, size in places])
        product = (left @ right.swapaxes(1, 2))[positions(instruction.d, "bmn", 0, w.lanes)]
    w.set_bytes(op.results[0], slice(None), accumulated(instruction, acc, product))
