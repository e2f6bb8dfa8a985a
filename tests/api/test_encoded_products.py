"""Block-scaled, sub-byte and sparse operands through matmul, plan, grouped_matmul and matmul_list."""

import ml_dtypes
import numpy as np
import pytest
import torch
from api.values import small, two_of_four, varied
from numpy.testing import assert_array_equal

import gemmsmith
from gemmsmith import Quantized, Sparse, compress, decompress, dequantize, matmul, quantize
from gemmsmith.api.encoded import parts_of
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.lowering import lower
from gemmsmith.cli.options import ProblemFlags

_CHANCE = np.random.default_rng(1)
PAIRS = [
    ("mxfp8", "mxfp4"),
    ("mxfp6_e3m2", "mxfp6"),
    ("e4m3_1x128", "e4m3_128x128"),
    ("sparse", "dense"),
    ("dense", "sparse"),
]


@pytest.fixture(params=["gfx950", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cuda":
        return {"device": "cuda", "out_dtype": "f32"}
    return {"target": request.param, "out_dtype": "f32", "solution": {"tile_m": 32, "tile_n": 32}}


def operand(format, *shape):
    """Of small integers, with scales of 1, 2 and 4, so that every sum is exact."""
    if format in ("dense", "sparse"):
        return small(*shape) if format == "dense" else compress(two_of_four(small(*shape)))
    values = small(*shape, dtype=np.float32)
    scales = quantize(values, format).scales
    scales[...] = 2.0 ** _CHANCE.integers(0, 3, scales.shape)
    element = {"mxfp4": "e2m1", "mxfp6": "e2m3", "mxfp6_e3m2": "e3m2"}.get(format)
    data = quantize(values, element).data if element else values.astype(ml_dtypes.float8_e4m3fn)
    return Quantized(data, scales, format)


def plain(x):
    decoded = dequantize(x) if isinstance(x, Quantized) else decompress(x) if isinstance(x, Sparse) else x
    return decoded.double().cpu().numpy() if isinstance(decoded, torch.Tensor) else decoded.astype(np.float64)


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_ragged_product_with_an_epilogue(where, first, second):
    x, w, bias, c = operand(first, 37, 296), operand(second, 133, 296), small(133), small(37, 133)
    d = matmul(x, w.T, alpha=2, c=c, beta=-1, bias=bias, activation="relu", **where)
    assert_array_equal(d, np.maximum(2 * plain(x) @ plain(w).T - c + bias, 0))


@pytest.mark.parametrize(("first", "second"), PAIRS[::2])
def test_groups(where, first, second):
    x, w, ends = operand(first, 45, 256), operand(second, 3, 24, 256), [7, 7, 45]
    d = gemmsmith.grouped_matmul(x, w.mT, ends, **where)
    assert_array_equal(d, np.concatenate([plain(x)[:7] @ plain(w)[0].T, plain(x)[7:] @ plain(w)[2].T]))


@pytest.mark.parametrize(
    ("first", "second", "rows", "weights"),
    [
        ("mxfp4", "mxfp4", (3, 5), (3, 8)),
        ("e4m3_1x128", "e4m3_128x128", (3, 5), (8,)),
        ("e4m3_128x128", "e4m3_1x128", (3, 1), (8,)),  # Stacked into one matrix, these would share a scale.
        ("sparse", "dense", (2, 1, 5), (3, 8)),
    ],
)
def test_batches_broadcast(where, first, second, rows, weights):
    x, w = operand(first, *rows, 256), operand(second, *weights, 256)
    assert_array_equal(matmul(x, w.mT, **where), plain(x) @ plain(w).mT)


def test_scales_may_have_any_strides_and_be_bytes(where):
    x, w = operand("mxfp8", 9, 128), operand("mxfp4", 8, 128)
    x = Quantized(x.data, np.repeat(x.scales.view(np.uint8), 3, 1)[::-1, ::3], "mxfp8")
    w = Quantized(w.data.T, np.ascontiguousarray(w.scales.T), "mxfp4", axis=0)
    assert_array_equal(matmul(x, w, **where), plain(x) @ plain(w))


def test_only_the_weights_may_be_quantized(where):
    x, w = small(9, 96, dtype=ml_dtypes.bfloat16), operand("mxfp4", 8, 96)
    assert_array_equal(matmul(x, w.T, precision="bf16", **where), plain(x) @ plain(w).T)


def test_a_plan_takes_each_call_s_own_scales(where):
    w = operand("e4m3_128x128", 8, 256).T
    plan = gemmsmith.plan(operand("e4m3_1x128", 15, 256), w, **where)
    for x in (operand("e4m3_1x128", 15, 256) for _ in range(2)):
        assert_array_equal(plan(x, w), plain(x) @ plain(w))


def test_a_plan_refuses_an_operand_that_has_lost_its_scales():
    x, w = operand("mxfp8", 4, 32), operand("mxfp4", 4, 32).T
    plan = gemmsmith.plan(x, w, target="gfx950")
    for a, b, side in ((x.data, w, "a"), (x, Quantized(w.data, None, "e2m1", axis=-2), "b")):
        with pytest.raises(gemmsmith.Error, match=f"made with {side}.scales"):
            plan(a, b)


@pytest.mark.parametrize("sizes", [[(9, 8, 64), (3, 20, 160)], [(9, 8, 64)] * 2])
def test_a_list(where, sizes):
    xs, ws = [operand("mxfp8", m, k) for m, _, k in sizes], [operand("mxfp4", n, k).T for _, n, k in sizes]
    for d, x, w in zip(gemmsmith.matmul_list(xs, ws, **where), xs, ws, strict=True):
        assert_array_equal(d, plain(x) @ plain(w))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_repeated_calls_on_tensors_tell_their_operands_apart(device):
    """The formats have the same shapes, so their shortcuts are tried for each other."""
    ROUTINES.clear()
    options = {"out_dtype": torch.float32, **({"target": "gfx950"} if device == "cpu" else {})}
    for format in ["mxfp6"] * 3 + ["mxfp6_e3m2", None, None, None, "mxfp6"]:
        x, w = (torch.from_numpy(small(rows, 64)).to(device) * 2**shift for rows, shift in ((16, 1), (8, 3)))
        a, b = (quantize(x, format), quantize(w, format)) if format else (x, w)
        assert_array_equal(matmul(a, b.T, **options).cpu(), plain(x) @ plain(w).T)
    of_products = [
        found for found in ROUTINES.shortcuts.values() if isinstance(found, list)
    ]  # Quantisers are there too.
    assert [len(found) for found in of_products] == [2]


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [*PAIRS, ("e4m3_1x128", "e4m3_1x128")])
def test_a_layer_on_the_gpu(first, second):
    def encoded(format, *shape):
        values = varied(*shape)
        tensor = torch.from_numpy(two_of_four(values) if format == "sparse" else values).cuda().bfloat16()
        return tensor if format == "dense" else compress(tensor) if format == "sparse" else quantize(tensor, format)

    x, w = encoded(first, 2, 300, 1024), encoded(second, 520, 1024)
    d = x @ w.T
    assert d.dtype == torch.bfloat16
    assert (abs(plain(d) - plain(x) @ plain(w).T) <= 2**-8 * (abs(plain(x)) @ abs(plain(w)).T)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["cupy", "jax.numpy"])
def test_wrappers_hold_arrays_of_other_libraries(module):
    to_gpu = pytest.importorskip(module).asarray
    x, w = operand("mxfp4", 9, 64), operand("sparse", 8, 64)
    a = Quantized(to_gpu(x.data), to_gpu(x.scales.view(np.uint8)), "mxfp4")
    d = matmul(a, Sparse(to_gpu(w.values), to_gpu(w.metadata)).T, precision="f16", out_dtype="f32")
    assert d.tolist() == (plain(x) @ plain(w).T).tolist()


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_call_states_the_problem_that_the_command_line_does(first, second):
    """So a library that was tuned from flags or a table has exact entries for it."""
    types = [name.replace("sparse", "f16").replace("dense", "f16") for name in (first, second)]
    sparse = "a" if first == "sparse" else "b" if second == "sparse" else None
    flags = ProblemFlags(m=37, n=136, k=512, dtype=types[0], dtype_b=types[1], sparse=sparse)
    assert lower(parts_of(operand(first, 37, 512), operand(second, 136, 512).T)).problem == flags.problem()


@pytest.mark.parametrize(("first", "second"), [("e4m3_1x128", "e4m3_128x128"), ("sparse", "dense")])
def test_batch_invariant_rows_keep_their_solution(where, first, second):
    w, solutions = operand(second, 24, 128).T, set()
    for x in (operand(first, rows, 128) for rows in (1, 37)):
        plan = gemmsmith.plan(x, w, batch_invariant=True, **where)
        assert_array_equal(plan(x, w), plain(x) @ plain(w))
        solutions.add((plan.solution, lower(parts_of(x, w) | {"batch_invariant": True}).problem.type))
    assert len(solutions) == 1


def test_the_operator_multiplies_too():
    x, w = small(4, 32), operand("sparse", 8, 32)
    assert_array_equal(x @ w.T, plain(x) @ plain(w).T)


X, W, S = operand("mxfp4", 4, 64), operand("mxfp4", 8, 64), operand("sparse", 4, 64)
MISTAKES = {
    r"b of shape \(8, 64\) is encoded along axis -1": lambda: matmul(X, W),
    r"K is 64 in a but 32 in b": lambda: matmul(X, operand("mxfp4", 8, 32).T),
    r"only one operand can be sparse": lambda: matmul(S, S.T),
    r"a holds f32 but b holds e2m1; .*precision=": lambda: matmul(small(4, 64).astype("f4"), W.T),
    r"a holds uint8.*Quantized": lambda: matmul(X.data, W.data.T),
    r"a holds float4_e2m1fn unpacked": lambda: matmul(np.ones((4, 64), ml_dtypes.float4_e2m1fn), W.T),
    r"K must be contiguous": lambda: matmul(Quantized(np.asfortranarray(X.data), X.scales, "mxfp4"), W.T),
    r"d cannot have the type e2m1": lambda: matmul(X, W.T, out_dtype="e2m1"),
    r"fast_accumulate is for fp8 products, not e2m1": lambda: matmul(
        operand("mxfp8", 4, 64), W.T, fast_accumulate=True
    ),
    r"e2m1 and i8 cannot be multiplied .*; convert": lambda: matmul(X, np.ones((64, 4), np.int8), precision="f16"),
    r"einsum takes plain arrays": lambda: gemmsmith.einsum("mk,kn->mn", X, W.T),
    r"groups along K": lambda: gemmsmith.grouped_matmul(X, W.T, [32, 64]),
    r"out overlaps a.scales": lambda: matmul(
        x := operand("e4m3_1x128", 4, 128), operand("e4m3_1x128", 1, 128).T, out=x.scales
    ),
    r"a.scales is from PyTorch": lambda: matmul(Quantized(X.data, torch.zeros(4, 2, dtype=torch.uint8), "mxfp4"), W.T),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused(message):
    with pytest.raises(gemmsmith.Error, match=message):
        MISTAKES[message]()
