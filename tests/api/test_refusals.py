import sys

import numpy as np
import pytest
from api.values import poisoned, product, small
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import gemmsmith

EMULATED = {"target": "gfx942"}
F32 = np.float32


def read_only(array):
    array.flags.writeable = False
    return array


REFUSED = [
    ({"b": small(16, 24)}, "K is 24 in a but 16 in b; transpose b"),
    ({"a": small()}, "at least one axis"),
    ({"a": small(2, 8, 24), "b": small(3, 24, 16)}, "do not broadcast"),
    ({"a": [[1.0]]}, "a is a list"),
    ({"b": None}, "b is a NoneType"),
    ({"a": small(8, 24, dtype=np.int64)}, "a holds int64"),
    ({"a": small(8, 24, dtype=">f2")}, "a holds >f2"),
    ({"a": small(8, 24, dtype=F32)}, "precision="),
    ({"a": np.ma.masked_array(small(8, 24))}, "masked"),
    ({"a": np.zeros(385, np.uint8)[1:].view(np.float16).reshape(8, 24)}, "not aligned"),
    ({"bias": small(8)}, r"\(16,\) for each column or \(8, 1\) for each row"),
    ({"bias": small(8, 16)}, "bias has shape"),
    ({"bias": small(16, dtype=np.complex64)}, "bias is c64"),
    ({"bias": "yes"}, "bias is a str"),
    ({"scale_a": small(16, dtype=F32)}, r"scale_a has shape .* \(8, 1\)"),
    ({"scale_b": small(8, 1, dtype=F32)}, "scale_b has shape"),
    ({"c": small(16, 8), "beta": 1}, "c has shape"),
    ({"beta": 1}, "pass c"),
    ({"alpha": 1j}, "complex"),
    ({"alpha": 1e300}, "does not fit in f32"),
    ({"alpha": small(1)}, "must be a number"),
    ({"out": poisoned(8, 17)}, r"must be \(8, 16\)"),
    ({"out": read_only(poisoned(8, 16))}, "read-only"),
    ({"out": as_strided(poisoned(64), (8, 16), (4, 2))}, "share memory"),
    ({"out_dtype": "f32"}, "out holds f16"),
    ({"out_dtype": "bf61"}, "did you mean 'bf16'"),
    ({"activation": "gleu"}, "did you mean 'gelu'"),
    ({"activation": 3}, "a name, a function"),
    ({"activation": lambda x: x if x > 0 else 0}, "cannot branch"),
    ({"activation": ["relu", "gelu"]}, "activation_index"),
    ({"activation": "relu", "activation_args": [1]}, "takes 0"),
    ({"activation": "dgelu"}, "pass aux"),
    ({"aux": small(8, 16)}, "aux_out"),
    ({"amax_out": poisoned(2, dtype=F32)}, "one element"),
    ({"bias_gradient_out": poisoned(8)}, "bias_gradient_out has shape"),
    ({"bias_gradient_of": "a"}, "pass bias_gradient_out"),
    ({"precision": "tf32"}, "for f32 operands"),
    ({"input_rounding": "truncate"}, "bf16"),
    ({"fast_accumulate": True}, "for fp8"),
    ({"stochastic_rounding": True}, "for fp8"),
    ({"seed": 1}, "stochastic"),
    ({"batch_invariant": "no"}, "batch_invariant"),
    ({"activaton": "relu"}, "did you mean 'activation'"),
    ({"offsets": [8]}, "unknown argument 'offsets'"),
    ({"target": "gfx943"}, "did you mean 'gfx942'"),
    ({"target": "sm_100"}, "runs the kernels of sm_80"),
    ({"device": "emulater"}, "did you mean 'emulator'"),
    ({"solution": {"DepthUU": 64}}, "did you mean 'DepthU'"),
    ({"solution": "fast"}, "solution"),
    ({"solution": {"tile_m": 1024, "tile_n": 1024, "tile_k": 1024}}, "tile"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_bad_input_is_refused_before_anything_is_written(changes, message):
    arguments = {"a": small(8, 24), "b": small(24, 16), "out": poisoned(8, 16), **EMULATED}
    gemmsmith.matmul(**arguments)  # A remembered call must not let the bad one through.
    arguments |= {"out": poisoned(8, 16), **changes}
    for _ in range(2):
        with pytest.raises(gemmsmith.Error, match=message):
            gemmsmith.matmul(**arguments)
    assert np.isnan(arguments["out"]).all()


def test_overlap_is_judged_on_every_call_and_exactly():
    memory, b = small(17, 32), small(16, 16)
    left, right = memory[:16, :16], memory[:16, 16:]
    assert_array_equal(gemmsmith.matmul(left, b, out=right, **EMULATED), product(left, b))
    before = memory.copy()
    with pytest.raises(gemmsmith.Error, match="out overlaps a"):
        gemmsmith.matmul(left, b, out=memory[:16, 8:24], **EMULATED)
    with pytest.raises(gemmsmith.Error, match="out overlaps c"):
        gemmsmith.matmul(b, b, c=memory[1:, :16], beta=1, out=left, **EMULATED)
    with pytest.raises(gemmsmith.Error, match="out overlaps c"):
        gemmsmith.matmul(b, b, c=left.T, beta=1, out=left, **EMULATED)
    with pytest.raises(gemmsmith.Error, match="out overlaps aux_out"):
        gemmsmith.matmul(b, b, out=left, aux_out=left, **EMULATED)
    with pytest.raises(gemmsmith.Error, match=r"out\[0\] overlaps a\[1\]"):
        gemmsmith.matmul_list([b, left], b, out=[left, right], **EMULATED)
    assert_array_equal(memory, before)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([5, 3], "never fall"), ([4, 9], "from 0 to 8"), ([8], r"shape \(2,\)"), (np.float32([4, 8]), "integers")],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(gemmsmith.Error, match=message):
        gemmsmith.grouped_matmul(small(8, 16), small(2, 16, 16), offsets, **EMULATED)


def test_a_list_names_the_product_at_fault():
    a, b = small(8, 16), small(16, 16)
    with pytest.raises(gemmsmith.Error, match="product 1: cannot multiply"):
        gemmsmith.matmul_list([a, a.T], [b, b], **EMULATED)
    with pytest.raises(gemmsmith.Error, match="product 1 differs"):
        gemmsmith.matmul_list([a, a.astype(F32)], [b, b.astype(F32)], **EMULATED)
    with pytest.raises(gemmsmith.Error, match="each of the 2 products"):
        gemmsmith.matmul_list([a, a], [b], **EMULATED)


def test_a_missing_extra_or_gpu_says_what_to_do(monkeypatch):
    a = small(16, 16)
    with pytest.raises(gemmsmith.Error, match=r"no NVIDIA driver|no GPU with that number|no NVIDIA GPU|`cuda` extra"):
        gemmsmith.matmul(a, a, device="cuda:99")
    monkeypatch.setitem(sys.modules, "gemmsmith.runtime.cuda", None)
    with pytest.raises(gemmsmith.Error, match="`cuda` extra"):
        gemmsmith.matmul(a, a, device="cuda:98")


def test_the_emulator_declines_long_work_but_plans_it():
    a = np.zeros((4096, 4096), np.float16)
    with pytest.raises(gemmsmith.Error, match="device='emulator'"):
        gemmsmith.matmul(a, a, **EMULATED)
    plan = gemmsmith.plan(a, a, **EMULATED)
    with pytest.raises(gemmsmith.Error, match="device='emulator'"):
        plan(a, a)


def test_libraries_in_a_list_are_refused():
    with pytest.raises(gemmsmith.Error, match="each path as an argument"):
        gemmsmith.use_library(["tuned.json"])
