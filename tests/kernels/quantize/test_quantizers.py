"""The generated quantisers give the bits that NumPy's arithmetic gives."""

import ml_dtypes
import numpy as np
import pytest
from support.devices import device_named

import gemmsmith
from gemmsmith.api.arrays.libraries import NUMPY
from gemmsmith.api.quantization.on_device import Quantizer, takes_one_pass
from gemmsmith.problem.operand_types import QUANTIZED

CUDA = pytest.param("cuda:sm_90a", marks=pytest.mark.gpu)


def awkward(shape, dtype=np.float32, *, finite=False):
    """Rows of very different sizes, with zeros of both signs, subnormals and many ties."""
    chance = np.random.default_rng(sum(shape))
    x = chance.standard_normal(shape) * 2.0 ** chance.integers(-12, 4, shape)
    x = np.where(chance.random(shape) < 0.3, np.round(x * 16) / 16, x)
    if np.dtype(dtype) != np.float16:
        x[..., 1::3, :] *= 2.0 ** chance.choice([-140, -126, -115, -70, 60, 120], x[..., 1::3, :1].shape)
    x[..., 0, :] *= 0
    if not finite:
        x[..., -1, 5], x[..., 2, -1] = np.nan, -np.inf
    return x.astype(dtype)


def quantized_by_kernel(x, format, axes, device):
    return Quantizer(x, NUMPY.span("x", x), NUMPY, QUANTIZED[format], axes, device).quantized(x, x.ctypes.data)


def assert_same_bits(x, format, axes, device):
    pairs, _ = quantized_by_kernel(x, format, axes, device)
    for axis, found in zip(axes, pairs, strict=True):
        wanted = gemmsmith.quantize(x.swapaxes(axis, -1), format)
        for ours, theirs in ((found.get(name), getattr(wanted, name)) for name in wanted._arrays):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert (ours.dtype, ours.strides) == (theirs.dtype, theirs.strides)
                np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}"))


@pytest.mark.parametrize(
    ("target", "format", "axes", "dtype"),
    [
        ("sm_90a", "e4m3_1x128", (-1,), ml_dtypes.bfloat16),
        ("sm_90a", "e5m2_128x128", (-2,), np.float32),
        ("sm_80", "mxfp6", (-1,), np.float64),
        ("gfx942", "e4m3fnuz_1x128", (-1, -2), ml_dtypes.bfloat16),
        ("gfx950", "mxfp8", (-2,), np.float16),
        ("gfx1100", "mxfp4", (-1,), np.float32),
        ("gfx1201", "e5m2fnuz_1x128", (-1,), np.float32),
        ("gfx90a", "e3m2", (-1,), np.float32),
        ("sm_90a", "e4m3fnuz_1x128", (-1,), np.float32),
        ("sm_90a", "e5m2fnuz_128x128", (-1,), np.float32),
        ("gfx942", "u4_1x64", (-1,), np.float32),
        ("sm_90a", "e4m3_row", (-1,), np.float32),
        ("sm_90a", "u4_1x32", (-1, -2), np.float16),
        ("sm_90a", "nvfp4", (-1,), ml_dtypes.bfloat16),
        ("gfx942", "i4_1x256", (-2,), np.float32),
        ("gfx1201", "u8_row", (-2,), ml_dtypes.bfloat16),
        ("gfx950", "i8_1x128", (-1,), np.float32),
    ],
)
def test_each_kind_of_format_on_each_kind_of_target(target, format, axes, dtype):
    x = awkward((40, 136), dtype, finite=not QUANTIZED[format].scaling)
    assert_same_bits(x, format, axes, device_named(target))


@pytest.mark.parametrize("target", ["sm_90a", CUDA])
def test_any_strides_and_batches(target):
    x = awkward((2, 3, 9, 70))
    for view in (x[:, :2, :, 1:-2], x[..., ::-1, ::2], x[0].swapaxes(-1, -2)):
        assert_same_bits(view, "e4m3_1x128", (-1,), device_named(target))


def test_a_format_with_no_scales_reports_what_it_cannot_hold():
    x, device = awkward((8, 16)), device_named("sm_90a")
    for values, is_held in ((x, False), (np.nan_to_num(x), True)):
        assert quantized_by_kernel(values, "e2m1", (-1,), device)[1] is is_held


@pytest.mark.gpu
@pytest.mark.parametrize("format", {each: name for name, each in QUANTIZED.items()}.values())
def test_every_format_on_the_gpu(format):
    x, device = awkward((1004, 1100), finite=not QUANTIZED[format].scaling), device_named("cuda:sm_90a")
    assert_same_bits(x, format, (-1,), device)
    assert_same_bits(x.astype(ml_dtypes.bfloat16), format, (-2, -1)[: 1 + takes_one_pass(QUANTIZED[format])], device)


@pytest.mark.parametrize("format", ["e4m3_1x128", "u4_row", "nvfp4"])
@pytest.mark.parametrize(
    ("library", "place"),
    [("jax", "cpu"), *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in ("torch", "cupy", "jax"))],
)
def test_the_public_call_takes_each_library_and_both_axes(format, library, place):
    module, x = pytest.importorskip(library), awkward((2, 40, 136))
    if library == "jax":
        given = module.device_put(x, module.devices(place)[0])
    else:
        given = module.asarray(x, **{"device": "cuda"} if library == "torch" else {})
    for axis, found in zip((-1, -2), gemmsmith.quantize(given, format, axis=(-1, -2)), strict=True):
        wanted = gemmsmith.quantize(x, format, axis=axis)
        assert (found.axis, found.shape) == (axis, x.shape)
        for name in (name for name in wanted._arrays if getattr(wanted, name) is not None):
            ours, theirs = getattr(found, name), getattr(wanted, name)
            assert (type(ours), ours.device) == (type(given), given.device)
            bits = f"{'u' * (theirs.itemsize == 1)}int{8 * theirs.itemsize}"
            assert (
                ours.view(getattr(module, bits) if library == "torch" else bits).tolist() == theirs.view(bits).tolist()
            )


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [("e4m3_1x128", "e4m3_128x128"), ("mxfp8", "mxfp4")])
def test_cupy_multiplies_fp8_that_it_holds_as_bytes(formats):
    cupy, x = pytest.importorskip("cupy"), np.random.default_rng(0).standard_normal((256, 256), np.float32)
    results = []
    for array in (x, cupy.asarray(x)):
        a, b = (gemmsmith.quantize(array, format) for format in formats)
        results.append(gemmsmith.matmul(a, b.T, out_dtype="f32", device="cuda"))
    np.testing.assert_allclose(results[1].get(), results[0], atol=0.01)


@pytest.mark.parametrize("axis", [(-1, 1), (0, 2)])
def test_each_axis_is_named_once(axis):
    with pytest.raises(gemmsmith.Error, match="axis="):
        gemmsmith.quantize(np.ones((4, 4), np.float32), "mxfp8", axis=axis)
