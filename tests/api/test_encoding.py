"""quantize and compress, and their inverses, against ml_dtypes, PyTorch and Triton. No kernel runs here."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from api.values import two_of_four, varied
from numpy.testing import assert_array_equal

import gemmsmith
from gemmsmith import Quantized, Sparse, compress, decompress, dequantize, quantize
from gemmsmith.api.arrays import math as array_math

# The element type of each format, and the exponent of its largest normal value, from the OCP specification.
MX = {
    "mxfp8": (ml_dtypes.float8_e4m3fn, 8),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 15),
    "mxfp6": (ml_dtypes.float6_e2m3fn, 2),
    "mxfp6_e3m2": (ml_dtypes.float6_e3m2fn, 4),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 2),
}
FORMATS = [*MX, "e4m3_1x128", "e5m2_128x128", "e4m3fnuz_128x128", "e3m2"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def packed(elements):
    """Through one long integer for each row."""
    bits = ml_dtypes.finfo(elements.dtype).bits
    rows = (sum(code << bits * at for at, code in enumerate(row)) for row in elements.view(np.uint8).tolist())
    return np.uint8([list(row.to_bytes(elements.shape[1] * bits // 8, "little")) for row in rows])


def raw(array):
    if isinstance(array, torch.Tensor):
        return array.cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).numpy().tobytes()
    return array.tobytes()


@pytest.mark.parametrize("format", MX)
def test_mx_follows_the_specification(format):
    (element, top), x = MX[format], varied(6, 100)
    x[0] *= 2.0**-135
    x[1] *= 2.0**115
    x[2, :32] = 0
    exponents = np.array([[math.frexp(abs(row[at : at + 32]).max())[1] - 1 for at in range(0, 100, 32)] for row in x])
    exponents = np.maximum(exponents - top, -127)
    exponents[2, 0] = -127
    scales, largest = np.repeat(2.0**exponents, 32, 1)[:, :100], float(ml_dtypes.finfo(element).max)
    elements = np.clip(x / scales, -largest, largest).astype(np.float32).astype(element)
    q = quantize(x, format)
    assert_array_equal(q.scales.view(np.uint8), exponents + 127)
    assert_array_equal(q.data.view(np.uint8), packed(elements))
    assert_array_equal(dequantize(q), (elements.astype(np.float64) * scales).astype(np.float32))


@pytest.mark.parametrize(("format", "like"), [("e2m1", "mxfp4"), ("e2m3", "mxfp6"), ("e3m2", "mxfp6_e3m2")])
def test_every_code_and_tie_rounds_as_in_ml_dtypes(format, like):
    element = MX[like][0]
    values = np.sort(np.arange(2 ** ml_dtypes.finfo(element).bits, dtype=np.uint8).view(element).astype(np.float32))
    ties = (values + np.roll(values, 1)) / 2
    x = np.stack([values, ties, np.nextafter(ties, np.float32(99)), np.nextafter(ties, np.float32(-99)), 9 * values])
    q = quantize(x, format)
    assert_array_equal(q.data, packed(x.astype(element)))
    assert raw(dequantize(q)) == raw(x.astype(element).astype(np.float32))


def test_triton_reads_our_mxfp4_and_we_read_its():
    mxfp = pytest.importorskip("triton.tools.mxfp")
    x = torch.from_numpy(varied(8, 96))
    q, scales = quantize(x, "mxfp4"), mxfp.MXScaleTensor(size=(8, 3))
    scales.data = q.scales.view(torch.uint8)
    factors = scales.to(torch.float32).repeat_interleave(32, 1)
    assert torch.equal(mxfp.MXFP4Tensor(data=x / factors).to_packed_tensor(dim=1), q.data)
    theirs = mxfp.MXFP4Tensor(size=(8, 96)).random()
    ours = Quantized(theirs.to_packed_tensor(dim=1).view(torch.float4_e2m1fn_x2), scales.data, "mxfp4")
    assert torch.equal(dequantize(ours), theirs.to(torch.float32) * factors)


@pytest.mark.parametrize("rows", [1, 128])
def test_fp8_blocks_reach_the_largest_value(rows):
    x = varied(131, 300)
    q = quantize(x, f"e4m3_{rows}x128")
    assert q.scales.shape == (-(-131 // rows), 3)
    for (i, j), scale in np.ndenumerate(q.scales):
        block = np.s_[i * rows : (i + 1) * rows, j * 128 : (j + 1) * 128]
        assert scale == abs(x[block]).max() / np.float32(448)
        elements = torch.from_numpy(x[block] / scale).to(torch.float8_e4m3fn).float().numpy()
        assert_array_equal(q.data[block].astype(np.float32), elements)
        assert_array_equal(dequantize(q)[block], elements * scale)


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_scales_of_single_rows_are_contiguous_along_the_rows(library):
    scales = np.asarray(quantize(library(varied(3, 7, 256)), "e4m3_1x128").scales)
    assert scales.strides == (28, 4, 96)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "e5m2_1x128"])
def test_a_value_that_is_not_finite_spoils_only_its_block(format):
    x, depth = np.ones((3, 256), np.float32), 32 if "mx" in format else 128
    x[0, 1], x[1, 255], x[2] = np.inf, np.nan, 0
    wanted = x.copy()
    wanted[0, :depth] = wanted[1, -depth:] = np.nan
    np.testing.assert_allclose(dequantize(quantize(x, format)), wanted, rtol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_pytorch_gives_the_bits_of_numpy(format, device):
    x = varied(2, 140, 130).astype(ml_dtypes.bfloat16).astype(np.float32)
    x[0, :, 0] *= 2.0**-120
    tensor = torch.from_numpy(x).to(device).requires_grad_()
    ours, theirs = quantize(x, format, axis=-2), quantize(tensor, format, axis=1)
    assert (theirs.data.device.type, theirs.shape, theirs.axis) == (device, x.shape, -2)
    assert raw(ours.data) == raw(theirs.data)
    assert ours.scales is None or raw(ours.scales) == raw(theirs.scales)
    assert raw(dequantize(ours)) == raw(dequantize(theirs))
    assert raw(quantize(tensor[1].bfloat16(), format, axis=0).data) == raw(ours.data[1])


@pytest.mark.parametrize("limit", [1, 300 * 136 * 2])
def test_a_large_array_is_encoded_in_pieces_to_the_same_result(monkeypatch, limit):
    x = two_of_four(varied(2, 3, 300, 136))

    def encodings():
        made = [dequantize(quantize(x, format)) for format in ("mxfp6", "e4m3_128x128", "e4m3_1x128")]
        return [*map(raw, made), raw(decompress(compress(x)))]

    whole = encodings()
    monkeypatch.setattr(array_math, "PIECE_ELEMENTS", limit)
    assert encodings() == whole
    x[1, 2, 290, 132:] = 1
    with pytest.raises(gemmsmith.Error, match=r"x\[1, 2, 290, 132:136\]"):
        compress(x)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_empty_arrays(shape, zeros):
    for format in FORMATS:
        assert dequantize(quantize(zeros(shape), format)).shape == shape
    assert decompress(compress(zeros(shape))).shape == shape


def test_metadata_names_the_places_low_bits_first():
    sparse = compress(np.float16([[0, 5, 0, 6, 7, 8, 0, 0, 0, 0, 9, 0, -0.0, -0.0, -0.0, np.nan]]))
    assert_array_equal(sparse.values, [[5, 6, 7, 8, 0, 9, 0, np.nan]])
    assert sparse.metadata.tolist() == [[0b01_00_11_01, 0b11_00_10_00]]


@pytest.mark.parametrize("layout", [np.int64(0), 1])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fnuz, np.int8, np.float32])
def test_every_pattern_survives_compression(dtype, layout):
    patterns = [[-128 * (n >> place & 1) for place in range(4)] for n in range(16) if n.bit_count() <= 2]
    x = np.float32([first + second for first in patterns for second in patterns] * 2).reshape(-1, 16).astype(dtype)
    sparse = compress(x, metadata_layout=layout)
    assert sparse.metadata.strides[1 - layout] == 1
    assert raw(decompress(sparse)) == raw(x)
    assert raw(decompress(compress(x.T, axis=0, metadata_layout=layout))) == raw(x.T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_pytorch_compresses_as_numpy_does(dtype, device):
    x = two_of_four(np.random.default_rng(0).integers(-3, 4, (2, 5, 24)).astype(np.float32))
    tensor = torch.from_numpy(x).to(device).to(dtype)
    sparse = compress(tensor)
    assert raw(sparse.metadata) == raw(compress(x).metadata)
    assert (sparse.values.dtype, sparse.metadata.device.type) == (dtype, device)
    assert_array_equal(decompress(sparse.mT).float().cpu(), x.swapaxes(1, 2))
    with pytest.raises(gemmsmith.Error, match=r"x\[0, 0:4\] holds 1, 1, 1, 1"):
        compress(torch.ones(2, 8, device=device).to(dtype))


def bytes_of(*shape, value=0x44):
    return np.full(shape, value, np.uint8)


def with_one(array, at, value):
    array[at] = value
    return array


ONES = np.ones((4, 64), np.float32)
MISTAKES = {
    r"x\[2, 8:12\] holds 1, 0, 2.5, -3": lambda: compress(with_one(0 * ONES, np.s_[2, 8:12], [1, 0, 2.5, -3])),
    r"x\[4:8, 3\] holds": lambda: compress(with_one(0 * ONES.T, np.s_[4:7, 3], 1), axis=0),
    r"K is 12, .* multiple of 8": lambda: compress(0 * ONES[:, :12]),
    r"x holds uint8, which cannot be sparse": lambda: compress(bytes_of(4, 8, value=0)),
    r"values holds complex128, which cannot be sparse": lambda: Sparse(ONES.astype(complex), bytes_of(4, 16)),
    r"e4m3 is a plain type": lambda: quantize(ONES, "e4m3"),
    r"metadata_layout=2": lambda: compress(0 * ONES, metadata_layout=2),
    r"metadata\[3, 5\] is 0x46, .*\(2, 1\)": lambda: Sparse(ONES, with_one(bytes_of(4, 16), (3, 5), 0x46)),
    r"metadata\[0, 0\] is 0xf4, .*\(3, 3\)": lambda: Sparse(ONES, torch.from_numpy(bytes_of(4, 16, value=0xF4))),
    r"metadata has shape \(16, 4\), .* needs \(4, 16\); pass its transpose": lambda: Sparse(ONES, bytes_of(16, 4)),
    r"metadata must be uint8, not int16": lambda: Sparse(ONES, np.zeros((4, 8), np.int16)),
    r"scales has shape \(4, 2\), .*\(4, 128\).* needs \(4, 4\)": lambda: Quantized(
        bytes_of(4, 64), bytes_of(4, 2), "mxfp4"
    ),
    r"scales of mxfp4 must be .* not float32": lambda: Quantized(bytes_of(4, 16), ONES[:, :1], "mxfp4"),
    r"data of mxfp8 must be float8_e4m3fn, not float32": lambda: Quantized(ONES, bytes_of(4, 2), "mxfp8"),
    r"mxfp4 has scales": lambda: Quantized(bytes_of(4, 16), None, "mxfp4"),
    r"e2m1 has no scales": lambda: Quantized(bytes_of(4, 16), bytes_of(4, 1), "e2m1"),
    r"16 bytes along K": lambda: Quantized(bytes_of(4, 16), bytes_of(4, 1), "mxfp6"),
    r"did you mean 'mxfp4'": lambda: quantize(ONES, "mxpf4"),
    r"K is 62, but mxfp6 needs a multiple of 4": lambda: quantize(ONES[:, :62], "mxfp6"),
    r"x\[1, 7\] is not finite": lambda: quantize(with_one(ONES.copy(), (1, 7), np.inf), "e2m1"),
    r"x holds i8": lambda: quantize(ONES.astype(np.int8), "mxfp4"),
    r"x is a list": lambda: quantize([[1.0]], "mxfp4"),
    r"shape \(64,\), but must be a matrix": lambda: quantize(ONES[0], "mxfp4"),
    r"axis=0 must be one of the last two": lambda: quantize(ONES[None], "mxfp4", axis=0),
    r"use \.mT": lambda: quantize(ONES[None], "mxfp4").T,
    r"pass a gemmsmith.Quantized": lambda: dequantize(ONES),
    r"differ in their library": lambda: decompress(Sparse(ONES, torch.from_numpy(bytes_of(4, 16)))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_with_its_place_or_value(message):
    with pytest.raises(gemmsmith.Error, match=message):
        MISTAKES[message]()


def test_a_bare_integer_type_is_answered_with_its_own_formats():
    with pytest.raises(gemmsmith.Error, match="Choose from: i4_1x32, i4_1x64, i4_1x128"):
        gemmsmith.quantize(np.ones((2, 32), np.float16), "int4")
