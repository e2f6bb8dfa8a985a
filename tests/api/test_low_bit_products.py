"""Low-bit weights beside 16-bit and fp8 activations, against `dequantize` and a float64 product."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.devices import device_named, on
from support.weights import HALVES, as_multiplied, assert_is_product, uneven_matrix, where

import gemmsmith
from gemmsmith.api.quantization.decoding import decoded_by_kernel
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import dtypes

BF16 = HALVES["bf16"]
IN_REGISTERS, ONCE = {"pack_b": False}, {"pack_b": True}
FORMATS = ("i4_1x128", "u4_1x32", "u4_row", "i8_row", "u8_1x64", "mxfp4", "nvfp4", "e4m3_row", "e4m3_128x128", "mxfp8")


def thin_tile(device, **fixed):
    if device.target.copy_engine == "tma":
        return {"loop": "copy_engine", "tile_m": 16, "tile_n": 64, "cluster_k": 1, **fixed}
    return {"tile_m": 16, "tile_n": 32, **fixed}


def check(device, format, half, solution, *, prepacked_for=None, shape=(19, 40, 384)):
    (m, n, k), half = shape, HALVES[half]
    x, weights = uneven_matrix(m, k, seed=1).astype(half), gemmsmith.quantize(uneven_matrix(n, k).astype(half), format)
    given = gemmsmith.prepack(weights, prepacked_for) if prepacked_for else weights
    y = gemmsmith.matmul(x, given.T, out_dtype="f32", solution=solution, **where(device))
    assert_is_product(y, x, as_multiplied(weights, half).T)


# Every way of decoding meets each family once. benchmarks/sweep_low_bit.py runs all the combinations.
@pytest.mark.parametrize(
    ("target", "format", "half", "is_prepacked"),
    [
        ("sm_90a", "i4_1x128", "bf16", True),
        ("sm_90a", "u4_1x32", "f16", True),
        ("sm_90a", "u4_row", "bf16", False),
        ("sm_90a", "u8_1x64", "bf16", True),
        ("sm_90a", "mxfp4", "bf16", True),
        ("sm_90a", "nvfp4", "f16", True),
        ("sm_90a", "nvfp4", "bf16", False),
        ("sm_90a", "e4m3_128x128", "bf16", False),
        ("sm_80", "u4_1x32", "bf16", False),
        ("sm_80", "i8_row", "f16", True),
        ("gfx900", "u4_1x32", "bf16", False),
        ("gfx906", "i4_1x128", "f16", False),
        ("gfx908", "mxfp4", "f16", False),
        ("gfx90a", "u8_1x64", "f16", False),
        ("gfx942", "i4_1x128", "f16", True),
        ("gfx942", "u4_1x32", "f16", False),
        ("gfx942", "e4m3_row", "bf16", False),
        ("gfx950", "mxfp4", "bf16", True),
        ("gfx950", "nvfp4", "bf16", False),
        ("gfx1030", "i8_row", "f16", False),
        ("gfx1100", "u4_1x32", "f16", True),
        ("gfx1201", "i4_1x128", "f16", False),
        ("gfx1250", "mxfp4", "bf16", False),
    ],
)
def test_weights_are_decoded_in_registers_with_k_split(target, format, half, is_prepacked):
    device = device_named(target)
    solution = thin_tile(device, split_k=2, **IN_REGISTERS)
    check(device, format, half, solution, prepacked_for=target if is_prepacked else None)


@pytest.mark.parametrize(
    ("target", "format", "prepacked_for", "k"),
    [
        ("sm_90a", "u4_1x32", "sm_90a", 288),
        ("sm_90a", "i8_row", "gfx942", 76),
        ("gfx942", "u8_1x64", "sm_90a", 80),
        ("gfx942", "nvfp4", None, 74),
    ],
)
def test_weights_in_any_order_are_decoded_once(target, format, prepacked_for, k):
    device = device_named(target)
    check(device, format, "bf16", thin_tile(device, **ONCE), prepacked_for=prepacked_for, shape=(19, 67, k))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("half", HALVES)
def test_every_format_is_right_on_the_gpu(format, half):
    hopper, ampere = device_named("cuda:sm_90a"), device_named("cuda:sm_80")
    for m, prepacked_for in ((19, "sm_90a"), (150, None)):
        check(hopper, format, half, IN_REGISTERS, prepacked_for=prepacked_for, shape=(m, 336, 2176))
    check(hopper, format, half, {**ONCE, "split_k": 2}, prepacked_for="sm_90a", shape=(150, 331, 1056))
    check(ampere, format, half, {**IN_REGISTERS, "split_k": 2}, shape=(19, 331, 1058))


@on("gfx942", "sm_90a", gpu=("sm_90a",))
def test_k_may_end_inside_a_group_and_a_word(device):
    check(device, "u4_1x32", "f16", None, shape=(3, 21, 78))


@on("gfx942", gpu=("sm_90a",))
def test_weights_that_were_prepacked_for_another_loop_are_still_decoded_in_registers(device):
    check(device, "u4_1x32", "f16", {"loop": "cooperative", **thin_tile(device_named("gfx942"), **IN_REGISTERS)},
          prepacked_for="sm_90a", shape=(5, 24, 160))  # fmt: skip


@on("gfx942", "sm_90a", gpu=("sm_90a",))
def test_experts_take_their_own_scales_and_an_epilogue(device):
    x, weights = uneven_matrix(30, 128).astype(BF16), gemmsmith.quantize(uneven_matrix(3, 32, 128, seed=2), "nvfp4")
    bias, ends = uneven_matrix(3, 32, seed=3), [11, 11, 30]
    given, solution = gemmsmith.prepack(weights, device.target.name).mT, thin_tile(device, **IN_REGISTERS)
    y = gemmsmith.grouped_matmul(
        x, given, ends, bias=bias, activation="relu", out_dtype="f32", solution=solution, **where(device)
    )
    matrices, group = as_multiplied(weights, BF16), np.searchsorted(ends, np.arange(30), "right")
    expected = np.einsum("mk,mnk->mn", x.astype(np.float64), matrices[group]) + bias[group]
    np.testing.assert_allclose(y, np.maximum(expected, 0), atol=1e-4)


def gated(acc):
    gate, up = np.split(acc, 2, axis=-1)
    return np.maximum(gate, 0) * up


@on("gfx942", "sm_90a", gpu=("sm_90a",))
@pytest.mark.parametrize(("format", "n", "fixed"), [("u4_1x64", 112, {}), ("nvfp4", 72, {"split_k": 2})])
def test_an_epilogue_may_pair_the_halves_of_the_weights(device, format, n, fixed):
    check_gated(device, format, n, fixed)


@on("sm_90a", gpu=("sm_90a",))
def test_each_half_of_a_tile_may_lie_inside_a_block_of_scales(device):
    check_gated(device, "e4m3_128x128", 256, {})


def check_gated(device, format, n, fixed):
    x, weights = uneven_matrix(9, 256).astype(BF16), gemmsmith.quantize(uneven_matrix(n, 256, seed=2), format)
    given, solution = gemmsmith.prepack(weights, device.target.name).T, thin_tile(device, **IN_REGISTERS, **fixed)
    y = gemmsmith.matmul(x, given, epilogue=gated, out_dtype="f32", solution=solution, **where(device))
    np.testing.assert_allclose(y, gated(x.astype(np.float64) @ as_multiplied(weights, BF16).T), rtol=1e-4, atol=1e-3)


@on("sm_90a", gpu=("sm_90a",))
def test_the_weights_may_be_the_first_operand(device):
    x, weights = uneven_matrix(9, 256).astype(BF16), gemmsmith.quantize(uneven_matrix(48, 256, seed=2), "u4_1x64")
    y = gemmsmith.matmul(weights, x.T, out_dtype="f32", solution={"pack_a": False}, **where(device))
    assert_is_product(y, as_multiplied(weights, BF16), x.T)


@on("gfx942", "sm_90a", gpu=("sm_90a",))
@pytest.mark.parametrize("is_scaled", [False, True])
def test_four_bit_weights_multiply_fp8_activations(device, is_scaled):
    x, weights = uneven_matrix(9, 256), gemmsmith.quantize(uneven_matrix(48, 256, seed=2), "i4_1x128")
    x = gemmsmith.quantize(x, "e4m3_1x128") if is_scaled else x.astype(ml_dtypes.float8_e4m3fn)
    y = gemmsmith.matmul(x, weights.T, out_dtype="f32", solution=thin_tile(device, **IN_REGISTERS), **where(device))
    assert_is_product(y, as_multiplied(x, BF16) if is_scaled else x, as_multiplied(weights, BF16).T)


@on("sm_90a", gpu=("sm_90a",))
def test_mx_on_both_sides_reaches_wgmma(device):
    x, w = gemmsmith.quantize(uneven_matrix(24, 160), "mxfp8"), gemmsmith.quantize(uneven_matrix(40, 160), "mxfp6")
    options = {"out_dtype": "f32", "solution": {"loop": "copy_engine"}, **where(device)}
    assert_is_product(gemmsmith.matmul(x, w.T, **options), gemmsmith.dequantize(x), gemmsmith.dequantize(w).T)


@on("sm_90a", gpu=("sm_90a",))
def test_one_rows_mx_scales_do_not_choose_the_kernel_of_a_batch_invariant_product(device):
    x, w = (gemmsmith.quantize(uneven_matrix(rows, 160, seed=rows), "mxfp8") for rows in (24, 40))
    options = {"out_dtype": "f32", "batch_invariant": True, **where(device)}
    assert_is_product(gemmsmith.matmul(x, w.T, **options), gemmsmith.dequantize(x), gemmsmith.dequantize(w).T)
    with pytest.raises(Unsupported, match="not batch-invariant"):
        gemmsmith.matmul(x, w.T, solution={"loop": "copy_engine"}, **options)


@on("sm_90a", gpu=("sm_90a",))
def test_mx_scales_beyond_the_range_of_bf16_take_the_fallback_and_read_c_once(device):
    x, w = (gemmsmith.quantize(uneven_matrix(rows, 160, seed=rows), "mxfp8") for rows in (24, 40))
    product = gemmsmith.dequantize(x).astype(np.float64) @ gemmsmith.dequantize(w).T
    options = {"beta": 1, "solution": {"loop": "copy_engine", "split_k": 2}, **where(device)}
    for shift in (0, 112, 0):
        large, small = x.scales.view(np.uint8).copy(), w.scales.view(np.uint8).copy()
        large[:, 1], small[:, 1] = large[:, 1] + shift + 20 * bool(shift), small[:, 1] - shift
        both, y = (replace(x, scales=large), replace(w, scales=small).T), np.ones((24, 40), np.float32)
        gemmsmith.matmul(*both, c=y, out=y, **options)
        block = gemmsmith.dequantize(x)[:, 32:64].astype(np.float64) @ gemmsmith.dequantize(w)[:, 32:64].T
        expected = 1 + product + block * (2**20 - 1) * bool(shift)
        np.testing.assert_allclose(y, expected, atol=1e-5 * abs(expected).max())


@on("gfx950", "sm_90a", gpu=("sm_90a",))
def test_the_least_and_the_nan_scale_of_mxfp4_keep_their_meaning(device):
    sixes, scales = np.full((16, 64), 0x77, np.uint8), np.full((16, 4), 127, np.uint8)
    scales[0], scales[1, 2], scales[2] = 0, 255, 1
    x, solution = np.full((2, 128), 2.0**100, BF16), thin_tile(device, **IN_REGISTERS)
    y = gemmsmith.matmul(x, gemmsmith.Quantized(sixes, scales, "mxfp4").T, solution=solution, **where(device))
    np.testing.assert_array_equal(y[0, :4].astype(np.float64), 768 * np.array([2**-27, np.nan, 2**-26, 2.0**100]))


@on("gfx942", gpu=("sm_90a",))
def test_the_gradient_for_the_input_sums_over_the_rows_of_the_weights(device):
    gradient, weights = uneven_matrix(7, 24).astype(BF16), gemmsmith.quantize(uneven_matrix(24, 64, seed=2), "u4_1x32")
    dx = gemmsmith.matmul(gradient, gemmsmith.prepack(weights, "sm_90a"), out_dtype="f32", **where(device))
    assert_is_product(dx, gradient, as_multiplied(weights, BF16))


@on("gfx942", gpu=("sm_90a",))
@pytest.mark.parametrize("format", ["u4_1x32", "nvfp4"])
def test_the_decoding_kernel_alone_gives_the_matrices_of_dequantize(device, format):
    weights = gemmsmith.prepack(gemmsmith.quantize(uneven_matrix(2, 70, 36), format), "sm_90a").mT
    np.testing.assert_array_equal(
        decoded_by_kernel(weights, dtypes.BF16, device), gemmsmith.dequantize(weights).astype(BF16)
    )


@on("gfx942", gpu=("sm_90a",))
def test_activations_are_gathered_into_the_order_of_sorted_columns(device):
    x, plain = uneven_matrix(7, 64).astype(BF16), gemmsmith.quantize(uneven_matrix(24, 64, seed=2), "u4_1x32")
    permutation = np.random.default_rng(0).permutation(64).astype(np.int32)
    y = gemmsmith.matmul(x, replace(plain, permutation=permutation).T, out_dtype="f32", **where(device))
    assert_is_product(y, x[:, permutation], as_multiplied(plain, BF16).T)


def test_a_scale_of_the_other_half_type_is_rounded_to_that_of_the_activations():
    x, w = np.eye(32, dtype=BF16), uneven_matrix(16, 32).astype(np.float16)
    weights = gemmsmith.quantize(w, "i4_1x32")
    y = gemmsmith.matmul(x, weights.T, target="gfx942")
    rounded = replace(weights, scales=weights.scales.astype(BF16))
    np.testing.assert_array_equal(y, gemmsmith.dequantize(rounded).astype(BF16).T)


@pytest.mark.parametrize(
    ("dtype", "format", "options", "error", "text"),
    [
        (np.float32, "i4_1x32", {}, InvalidInput, "multiply f16, bf16 or fp8, not f32; convert it, or pass precision"),
        (np.int8, "i8_row", {}, InvalidInput, "multiply f16, bf16 or fp8, not i8"),
        (BF16, "i4_1x32", {"precision": "f32"}, InvalidInput, "is multiplied in f16 or bf16, not f32"),
        (BF16, "nvfp4", {"scale_b": 2.0}, Unsupported, "takes the place of scale_b; pass yours as alpha_vector"),
    ],
)
def test_what_cannot_be_multiplied_is_refused(dtype, format, options, error, text):
    weights = gemmsmith.quantize(uneven_matrix(16, 32), format)
    with pytest.raises(error, match=text):
        gemmsmith.matmul(np.ones((2, 32), dtype), weights.T, target="gfx942", **options)


def test_a_list_refuses_weights_that_one_kernel_would_read_wrongly():
    x, plain = uneven_matrix(3, 256).astype("f2"), uneven_matrix(32, 256).astype("f2")
    q = gemmsmith.quantize(plain, "i4_1x128")
    for first, second in (
        (q, gemmsmith.quantize(plain, "i4_1x32")),
        (q, gemmsmith.prepack(q, "gfx942")),
        (plain, gemmsmith.prepack(plain, "gfx942")),
    ):
        with pytest.raises(InvalidInput, match=r"product 1 differs from product 0 in .*format, prepacking"):
            gemmsmith.matmul_list([x, x], [first.T, second.T], device="emulator")
