"""Low-bit weights as other libraries store them. Each reader gives a `Quantized` that stands for (..., N, K).

Fields fill a word from its low end, so a row of int32 words is, as bytes, already a row of packed elements. What
differs is the axis that is packed, the order of the fields, and what is added to them. docs/low-bit-weights.md has
the table. Arrays may have leading axes, for a stack of experts.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.arrays.math import converted, in_module, type_in
from gemmsmith.api.operands import Quantized
from gemmsmith.api.quantization.weights import along_rows
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem.block_scales import GROUP_SCALE_TYPES, GROUPS, WHOLE_ROW
from gemmsmith.problem.dtypes import E4M3, E8M0
from gemmsmith.problem.encoding import grouped, joined, regrouped

_SCALE_TYPES = tuple(dtype.numpy.name for dtype in GROUP_SCALE_TYPES)
_WORDS, _INDICES = ("int32", "uint32"), ("int32", "int64")
_PACKED_FP4 = ("uint8", "int8", "float4_e2m1fn_x2")
_AWQ_FIELD_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_GROUP_NAMES = {depth: name for name, depth in GROUPS.items()}


class _Arrays:
    """The arrays of one layer, by the checkpoint's names. Every refusal names the one at fault."""

    def __init__(self, **given: tuple[Any, Sequence[str]]) -> None:
        """Each comes with the types that it may have. The first sets the library and the device."""
        self.arrays: dict[str, Any] = {}
        self.first = next(iter(given))
        self.xp: Any = np
        for name, (array, types) in given.items():
            type_name = str(getattr(array, "dtype", type(array).__name__)).removeprefix("torch.")
            if type_name not in types:
                raise InvalidInput(f"{name} holds {type_name}, but this checkpoint format has {' or '.join(types)}")
            xp, self.arrays[name] = in_module(name, np.asarray(array) if isinstance(array, np.generic) else array)
            self.xp = xp if name == self.first else self.xp
            if xp is not self.xp or self[name].device != self[self.first].device:
                raise InvalidInput(f"{name} and {self.first} differ in their library or device; move them to one")

    def __getitem__(self, name: str) -> Any:
        return self.arrays[name]

    def sizes(self, name: str, axes: str, count: int = 2) -> tuple[tuple[int, ...], list[int]]:
        """Return the leading axes of an array, and the last `count`, which `axes` describes."""
        shape = tuple(self[name].shape)
        if len(shape) < count or 0 in shape:
            raise InvalidInput(f"{name} has shape {shape}, but this checkpoint format has {axes}")
        return shape[:-count], list(shape[-count:])

    def expect(self, name: str, wanted: tuple[int, ...], axes: str) -> None:
        if (shape := tuple(self[name].shape)) != wanted:
            first = f"{self.first} of shape {tuple(self[self.first].shape)}"
            raise InvalidInput(f"{name} has shape {shape}, but beside {first} it must be {wanted}, which is {axes}")

    def fields(self, words: Any, bits: int) -> Any:
        """Return the fields of the words along the last axis, each in a uint8."""
        dense = self.xp.empty(words.shape, dtype=words.dtype, device=words.device)
        dense[...] = words
        return regrouped(dense.view(self.xp.uint8), 8, bits, self.xp)


def _optional(**given: tuple[Any, Sequence[str]]) -> dict[str, tuple[Any, Sequence[str]]]:
    return {name: entry for name, entry in given.items() if entry[0] is not None}


def _check_choice(name: str, value: Any, choices: Mapping[int, str]) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) not in choices:
        listed = " or ".join(f"{choice}{meaning}" for choice, meaning in choices.items())
        raise Unsupported(f"{name}={value!r:.40} is not read; use {listed}")


def _group_size(t: _Arrays, scales: str, k: int, groups: int, given: int | None, index: str = "") -> int:
    """Return the depth that shares a scale. Where K is no whole number of groups, the shapes alone do not tell it."""
    if given is not None:
        _check_choice("group_size", given, {**dict.fromkeys(list(GROUPS.values())[:-1], ""), k: "", -1: " for rows"})
        depth = WHOLE_ROW if given in (-1, k) else int(given)
        if ceil_div(k, depth) != groups:
            raise InvalidInput(
                f"{scales} has {groups} groups, but group_size={given} makes {ceil_div(k, depth)} of K = {k}"
            )
        return depth
    if groups == 1:
        return WHOLE_ROW
    if index in t.arrays:
        depth = int((t[index].reshape(-1, k)[0] == 0).sum())
        source = f"{index} has groups of"
    elif k % groups:
        raise InvalidInput(f"{scales} has {groups} groups, which do not divide K = {k}; pass group_size=")
    else:
        depth = k // groups
        source = f"{scales} has {groups} groups for K = {k}, so groups of"
    if depth not in _GROUP_NAMES:
        raise Unsupported(f"{source} {depth}; the group size must be 32, 64, 128, 256 or all of K")
    if ceil_div(k, depth) != groups:
        raise InvalidInput(f"{scales} has {groups} groups, but {source} {depth}, which makes {ceil_div(k, depth)}")
    return depth


def _sorted_into_groups(t: _Arrays, index: str, codes: Any, depth: int) -> tuple[Any, Any]:
    """Return the codes with each group's columns together, and the k of each column if any has moved."""
    if index not in t.arrays:
        return codes, None
    xp, k = t.xp, codes.shape[-1]
    t.expect(index, (*codes.shape[:-2], k), "(K,)")
    in_order = xp.arange(k, device=codes.device) // depth
    take = np.take_along_axis if xp is np else xp.take_along_dim
    if (t[index] == in_order).all():
        return codes, None
    permutation = xp.argsort(t[index], -1, stable=True) if xp is np else xp.argsort(t[index], dim=-1, stable=True)
    if (take(t[index], permutation, -1) != in_order).any():
        size = min(depth, k)
        raise InvalidInput(f"{index} must name each group from 0 to {ceil_div(k, depth) - 1} for {size} columns")
    return take(codes, permutation[..., None, :], -1), converted(permutation, xp.int32)


def _integers(t: _Arrays, codes: Any, scales: Any, zeros: Any, bits: int, depth: int, index: str = "") -> Quantized:
    """Join unsigned codes (N, K) with scales and zero points (N, groups). Without zeros, the middle code is zero."""
    xp, middle = t.xp, 2 ** (bits - 1)
    codes, permutation = _sorted_into_groups(t, index, codes, depth)
    is_signed = zeros is None or bool((zeros == middle).all())
    parts = {}
    for name, entries in (("scales", scales), *(() if is_signed else (("zeros", zeros),))):
        parts[name] = along_rows(tuple(entries.shape), entries.dtype, entries.device, xp)
        parts[name][...] = entries
    data = xp.empty((*codes.shape[:-1], codes.shape[-1] * bits // 8), dtype=xp.uint8, device=codes.device)
    data[...] = regrouped(codes ^ middle if is_signed else codes, bits, 8, xp)
    data = data.view(xp.int8) if is_signed and bits == 8 else data
    format = f"{'i' if is_signed else 'u'}{bits}_{_GROUP_NAMES[depth]}"
    return Quantized(data, parts["scales"], format, zeros=parts.get("zeros"), permutation=permutation)


def gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, bits: int, version: int, group_size: int | None
) -> Quantized:
    _check_choice("bits", bits, {4: "", 8: ""})
    _check_choice("version", version, {1: " for the checkpoint format 'gptq'", 2: " for 'gptq_v2'"})
    optional = _optional(g_idx=(g_idx, _INDICES))
    t = _Arrays(qweight=(qweight, _WORDS), qzeros=(qzeros, _WORDS), scales=(scales, _SCALE_TYPES), **optional)
    per_word = 32 // bits
    batch, (words, n) = t.sizes("qweight", f"(K / {per_word}, N)")
    k, groups = words * per_word, t.sizes("scales", "(groups, N)")[1][0]
    t.expect("scales", (*batch, groups, n), "(groups, N)")
    if optional:
        t.expect("g_idx", (*batch, k), "(K,)")
    depth = _group_size(t, "scales", k, groups, group_size, "g_idx")
    t.expect("qzeros", (*batch, groups, ceil_div(n, per_word)), f"(groups, N / {per_word})")
    zeros = (t.fields(t["qzeros"], bits)[..., :n] + int(version == 1)) & (2**bits - 1)
    codes = t.fields(t["qweight"].swapaxes(-1, -2), bits)
    return _integers(t, codes, t["scales"].swapaxes(-1, -2), zeros.swapaxes(-1, -2), bits, depth, "g_idx")


def awq(qweight: Any, qzeros: Any, scales: Any, group_size: int | None) -> Quantized:
    t = _Arrays(qweight=(qweight, _WORDS), qzeros=(qzeros, _WORDS), scales=(scales, _SCALE_TYPES))
    batch, (k, words) = t.sizes("qweight", "(K, N / 8)")
    groups = t.sizes("scales", "(groups, N)")[1][0]
    t.expect("scales", (*batch, groups, 8 * words), "(groups, N)")
    depth = _group_size(t, "scales", k, groups, group_size)
    t.expect("qzeros", (*batch, groups, words), "(groups, N / 8)")
    if k % 2:
        raise Unsupported(f"qweight has {k} rows, but 4-bit weights need an even K")
    codes, zeros = (
        joined(grouped(t.fields(t[name], 4), 8)[..., _AWQ_FIELD_OF_COLUMN]).swapaxes(-1, -2)
        for name in ("qweight", "qzeros")
    )
    return _integers(t, codes, t["scales"].swapaxes(-1, -2), zeros, 4, depth)


def compressed_tensors(
    packed: Any,
    scale: Any,
    shape: Any,
    zero_point: Any,
    global_scale: Any,
    g_idx: Any,
    bits: int,
    group_size: int | None,
) -> Quantized:
    if global_scale is not None:
        if zero_point is not None or g_idx is not None or bits != 4 or group_size not in (None, 16):
            raise InvalidInput("weight_global_scale belongs to nvfp4, which has 4 bits in groups of 16, in order, "
                               "and no zero points; drop it, or the other arguments")  # fmt: skip
        weights = _nvfp4({"weight_packed": packed, "weight_scale": scale, "weight_global_scale": global_scale}, True)
        if shape is not None and _stated_shape(shape)[-2:] != weights.shape[-2:]:
            raise InvalidInput(f"weight_shape is {_stated_shape(shape)}, but weight_packed holds {weights.shape}")
        return weights
    _check_choice("bits", bits, {4: "", 8: ""})
    if str(getattr(packed, "dtype", "")).endswith("uint8"):
        raise InvalidInput("weight_packed holds uint8, as nvfp4 does; pass its weight_global_scale too")
    optional = _optional(weight_zero_point=(zero_point, _WORDS), weight_g_idx=(g_idx, _INDICES))
    t = _Arrays(weight_packed=(packed, _WORDS), weight_scale=(scale, _SCALE_TYPES), **optional)
    per_word = 32 // bits
    batch, (n, words) = t.sizes("weight_packed", f"(N, K / {per_word})")
    if shape is None:
        raise InvalidInput("weight_shape is missing, and only it says where the last word of a row ends; pass it")
    stated = _stated_shape(shape)
    k = stated[-1]
    if stated[-2] != n or ceil_div(k, per_word) != words or k * bits % 8:
        held = f"{n} rows of {words * per_word} values of {bits} bits"
        raise InvalidInput(
            f"weight_shape is {stated}, but weight_packed holds {held}; check bits=, and that K fills bytes"
        )
    groups = t.sizes("weight_scale", "(N, groups)")[1][1]
    t.expect("weight_scale", (*batch, n, groups), "(N, groups)")
    if g_idx is not None:
        t.expect("weight_g_idx", (*batch, k), "(K,)")
    depth = _group_size(t, "weight_scale", k, groups, group_size, "weight_g_idx")
    zeros = None
    if zero_point is not None:
        t.expect("weight_zero_point", (*batch, ceil_div(n, per_word), groups), f"(N / {per_word}, groups)")
        zeros = t.fields(t["weight_zero_point"].swapaxes(-1, -2), bits)[..., :n].swapaxes(-1, -2)
    codes = t.fields(t["weight_packed"], bits)[..., :k]
    return _integers(t, codes, t["weight_scale"], zeros, bits, depth, "weight_g_idx")


def _stated_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape.tolist() if hasattr(shape, "tolist") else shape
    if not (isinstance(sizes, Sequence) and len(sizes) >= 2 and all(isinstance(size, int) for size in sizes)):
        raise InvalidInput(f"weight_shape must be the integers (N, K), not {sizes!r:.60}")
    return tuple(sizes)


def gpt_oss(blocks: Any, scales: Any) -> Quantized:
    t = _Arrays(blocks=(blocks, ("uint8",)), scales=(scales, ("uint8", E8M0.numpy.name)))
    batch, (n, count, size) = t.sizes("blocks", "(E, N, K / 32, 16)", 3)
    if size != 16:
        raise InvalidInput(f"blocks has shape {tuple(blocks.shape)}, but this checkpoint format has (E, N, K / 32, 16)")
    t.expect("scales", (*batch, n, count), "(E, N, K / 32)")
    return Quantized(joined(t["blocks"]), t["scales"], "mxfp4")


def modelopt(weight: Any, weight_scale: Any, weight_scale_2: Any) -> Quantized:
    return _nvfp4({"weight": weight, "weight_scale": weight_scale, "weight_scale_2": weight_scale_2}, False)


def _nvfp4(arrays: Mapping[str, Any], divides: bool) -> Quantized:
    data, scales, outer = arrays
    types = _PACKED_FP4, (E4M3.numpy.name,), ("float32",)
    t = _Arrays(**{name: (array, allowed) for (name, array), allowed in zip(arrays.items(), types, strict=True)})
    batch, (n, size) = t.sizes(data, "(N, K / 2)")
    t.expect(scales, (*batch, n, ceil_div(size, 8)), "(N, K / 16)")
    factors = t[outer]
    if (shape := tuple(factors.shape)) in ((*batch, n), (*batch, n, 1)):
        factors = factors.reshape(*batch, n, 1)
    elif shape in (batch, (*batch, 1), (*batch, 1, 1)):
        factors = factors.reshape(*batch, 1, 1)
    else:
        raise InvalidInput(
            f"{outer} has shape {shape}; it must be one number for each matrix, {(*batch, 1)}, or for merged "
            f"projections one for each row, {(*batch, n)}"
        )
    return Quantized(t[data].view(t.xp.uint8), t[scales], "nvfp4", global_scale=1 / factors if divides else factors)


def deepseek(weight: Any, weight_scale_inv: Any) -> Quantized:
    types = (*_SCALE_TYPES, E8M0.numpy.name)
    t = _Arrays(weight=(weight, (E4M3.numpy.name, "int8")), weight_scale_inv=(weight_scale_inv, types))
    batch, (n, size) = t.sizes("weight", "(N, K)")
    if t["weight"].dtype == t.xp.int8:  # V4's 4-bit experts.
        if t["weight_scale_inv"].dtype != type_in(t.xp, E8M0):
            raise InvalidInput("weight holds int8, which is packed fp4, so weight_scale_inv must be float8_e8m0fnu")
        t.expect("weight_scale_inv", (*batch, n, ceil_div(size, 16)), "(N, K / 32)")
        return Quantized(t["weight"].view(t.xp.uint8), t["weight_scale_inv"], "mxfp4")
    t.expect("weight_scale_inv", (*batch, ceil_div(n, 128), ceil_div(size, 128)), "(N / 128, K / 128), rounded up")
    return Quantized(t["weight"], converted(t["weight_scale_inv"], t.xp.float32), "e4m3_128x128")
