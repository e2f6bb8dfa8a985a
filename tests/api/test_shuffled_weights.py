"""Weights that `prepack` shuffles for AMD's MFMA, and the orders that hipBLASLt uses for them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmsmith
from gemmsmith.api.quantization.prepacking import unpacked
from gemmsmith.errors import InvalidInput, Unsupported

SMALL = {"tile_m": 32, "tile_n": 64, "split_k": 1}


def on(target, **solution):
    return {"target": target, "device": "emulator", "solution": {**SMALL, **solution}}


def integers(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def mx(seed, rows, depth, format="mxfp4"):
    """Its scales differ from block to block, and its products are exact."""
    powers = 2.0 ** np.random.default_rng(seed).integers(-1, 2, (rows, depth // 32)).repeat(32, axis=1)
    return gemmsmith.quantize((integers(seed, rows, depth) * powers).astype(np.float32), format)


def test_values_lie_as_hipblaslts_client_swizzles_them():
    weights = np.arange(32 * 64, dtype=np.int16).view(np.float16).reshape(32, 64)
    expected = weights.reshape(2, 16, 2, 4, 8).transpose(0, 2, 3, 1, 4).reshape(32, 64)
    assert gemmsmith.prepack(weights, "gfx942").data.tobytes() == expected.tobytes()


def test_scales_lie_as_hipblaslt_and_triton_shuffle_them():
    weights = replace(mx(1, 64, 512), scales=np.random.default_rng(0).integers(0, 255, (64, 16), np.uint8))
    expected = weights.scales.reshape(2, 2, 16, 2, 2, 4).transpose(0, 3, 5, 2, 4, 1)
    assert gemmsmith.prepack(weights, "gfx950").scales.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx942", ml_dtypes.bfloat16), ("gfx950", np.int8), ("sm_90a", np.float16)]
)
def test_plain_weights_give_the_same_product_on_any_target(target, dtype):
    x, weights = integers(1, 5, 192, dtype=dtype), integers(2, 80, 192, dtype=dtype)
    packed = gemmsmith.prepack(weights, "gfx942")
    result = gemmsmith.matmul(x, packed.T, **on(target, tile_k=64))
    assert result.dtype == (np.int32 if dtype is np.int8 else dtype)
    assert_array_equal(result, (x.astype(np.float32) @ weights.astype(np.float32).T).astype(result.dtype))


def test_shuffled_weights_serve_groups_and_a_product_along_their_rows():
    x, weights = integers(1, 9, 64, dtype=np.float16), integers(2, 2, 32, 64, dtype=np.float16)
    packed = gemmsmith.prepack(weights, "gfx942")
    result = gemmsmith.grouped_matmul(x, packed.mT, [4, 9], **on("gfx942"))
    assert_array_equal(result, np.concatenate([x[:4] @ weights[0].T, x[4:] @ weights[1].T]))
    assert_array_equal(gemmsmith.matmul(x[:, :32], packed, **on("gfx942", tile_k=32)), x[:, :32] @ weights)


def test_a_tracer_sees_a_product_with_shuffled_weights():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    x, weights = (torch.from_numpy(integers(seed, 16, 64, dtype=np.float16)) for seed in (1, 2))
    packed = gemmsmith.prepack(weights, "gfx942")
    graph = make_fx(lambda x: gemmsmith.matmul(x, packed.T, **on("gfx942", tile_k=64)))(x)
    assert torch.equal(graph(-x), -x @ weights.T)
    along_rows = make_fx(lambda x: gemmsmith.matmul(x[:, :16], packed, **on("sm_80", tile_k=16)))(x)
    assert torch.equal(along_rows(x), x[:, :16] @ weights)


def test_what_cannot_be_shuffled_without_filler_or_to_any_gain_comes_back_as_it_is():
    for weights, target in (
        (integers(1, 24, 64, dtype=np.float16), "gfx942"),
        (integers(1, 32, 40, dtype=np.float16), "gfx942"),
        (integers(1, 32, 64, dtype=np.float16), "gfx1100"),
        (integers(1, 32, 64), "gfx942"),
        (mx(1, 32, 128, "mxfp8"), "gfx950"),
    ):
        assert gemmsmith.prepack(weights, target) is weights


@pytest.mark.parametrize(
    ("target", "format", "both"), [("gfx950", "mxfp4", False), ("gfx950", "mxfp8", True), ("gfx942", "mxfp4", False)]
)
def test_mx_weights_give_the_same_product(target, format, both):
    x, weights = mx(1, 32, 768, format), mx(2, 96, 768, format)
    expected, packed = gemmsmith.dequantize(x) @ gemmsmith.dequantize(weights).T, gemmsmith.prepack(weights, "gfx950")
    x = gemmsmith.prepack(x, "gfx950") if both else x
    assert_array_equal(gemmsmith.matmul(x, packed.T, out_dtype=np.float32, **on(target)), expected)


def test_mx_weights_are_decoded_beside_sixteen_bits_and_can_be_had_back():
    x, weights = integers(1, 3, 256, dtype=ml_dtypes.bfloat16), mx(2, 32, 256)
    packed, plain = gemmsmith.prepack(weights, "gfx950"), gemmsmith.dequantize(weights)
    assert_array_equal(gemmsmith.dequantize(packed.T), plain.T)
    assert_array_equal(unpacked(packed.T).data, weights.data.T)
    assert_array_equal(gemmsmith.dequantize(gemmsmith.prepack(packed, "sm_90a")), plain)
    result = gemmsmith.matmul(x, packed.T, out_dtype=np.float32, **on("gfx950"))
    assert_array_equal(result, x.astype(np.float32) @ plain.T)


def test_a_slice_of_shuffled_weights_and_a_solution_that_would_repack_them_are_refused():
    packed = gemmsmith.prepack(mx(2, 32, 512), "gfx950")
    with pytest.raises(InvalidInput, match="each matrix must be dense"):
        replace(packed, data=packed.data[:, :128], scales=packed.scales[:, :8])
    weights = gemmsmith.prepack(integers(1, 32, 64, dtype=np.float16), "gfx942")
    with pytest.raises(Unsupported, match="is shuffled, and is read as it lies"):
        gemmsmith.matmul(integers(1, 4, 64, dtype=np.float16), weights.T, **on("gfx942", pack_b=True))


def gated(acc):
    gate, up = np.split(acc, 2, axis=-1)
    return gate * up


@pytest.mark.parametrize(("target", "format"), [("gfx942", None), ("gfx950", "mxfp4")])
def test_a_gate_reads_both_halves_of_shuffled_weights_where_they_lie(target, format, monkeypatch):
    x = mx(1, 5, 256) if format else integers(1, 5, 256, dtype=np.float16)
    weights = mx(2, 192, 256) if format else integers(2, 192, 256, dtype=np.float16)
    packed = gemmsmith.prepack(weights, target)
    monkeypatch.setattr(type(packed), "_in_plain_order", None)  # So no copy can be made.
    result = gemmsmith.matmul(x, packed.T, epilogue=gated, out_dtype="f32", **on(target, tile_n=128))
    x, weights = (gemmsmith.dequantize(each) if format else each.astype(np.float32) for each in (x, weights))
    assert_array_equal(result, gated(x @ weights.T))


def with_sums_of_b(x, w, **where):
    sums = np.zeros(32, np.float32)
    gemmsmith.matmul(x, w.T, bias_gradient_out=sums, bias_gradient_of="b", **where)
    return sums


@pytest.mark.parametrize(
    ("format", "call"),
    [
        ("mxfp4", lambda x, w, **where: gemmsmith.plan(x, w.T, epilogue=gated, out_dtype="f32", **where)(x, w.T)),
        (None, lambda x, w, **where: gemmsmith.einsum("mk,nk->nm", x, w, **where)),
        (None, lambda x, w, **where: gemmsmith.grouped_matmul(x, w.T, [100, 256], **where)),
        (None, with_sums_of_b),
    ],
)
def test_a_call_that_cannot_read_the_shuffled_order_is_still_served(format, call):
    x, weights = integers(1, 4, 256, dtype=np.float16), mx(2, 32, 256) if format else integers(2, 32, 256, dtype="f2")
    where = on("sm_80", tile_m=16, tile_n=32, tile_k=32)
    assert_array_equal(call(x, gemmsmith.prepack(weights, "gfx950"), **where), call(x, weights, **where))


def test_reordered_weights_serve_a_product_that_does_not_decode_them():
    x, weights = mx(1, 4, 64), mx(2, 16, 64)
    packed, where = gemmsmith.prepack(weights, "gfx942"), on("sm_80", tile_m=16, tile_n=16, tile_k=32)
    result = gemmsmith.matmul(x, packed.T, precision="f32", out_dtype="f32", **where)
    assert packed.order
    assert_array_equal(result, gemmsmith.dequantize(x) @ gemmsmith.dequantize(weights).T)
