"""The quantising kernel on a GPU's runtime, which is the stand-in."""

import numpy as np
from api.values import small
from numpy.testing import assert_array_equal

import gemmsmith
from gemmsmith.api.arrays.libraries import NUMPY
from gemmsmith.api.quantization import on_device
from gemmsmith.problem.operand_types import QUANTIZED
from gemmsmith.runtime import open_device


def test_quantizing_a_new_size_takes_a_formula_and_gives_the_hosts_bits(stand_in, monkeypatch):
    device, format = open_device(None, "hip"), "e4m3_1x128"
    for rows in (5, 9, 37):
        x = small(rows, 256) * np.arange(1, rows + 1, dtype="f2")[:, None]
        quantizer = on_device.Quantizer(x, NUMPY.span("x", x), NUMPY, QUANTIZED[format], [-1], device)
        [found], _ = quantizer.quantized(x, x.ctypes.data)
        expected = gemmsmith.quantize(x, format)
        assert_array_equal(found["data"].view("u1"), expected.data.view("u1"))
        assert_array_equal(found["scales"], expected.scales)
        monkeypatch.setattr(on_device, "_work", None)
