"""What users write with `epilogue=`. Each function is its own reference."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.epilogues import BF16, Case

import gemmsmith
from gemmsmith.api.epilogue.identity import Changeable, identity_of
from gemmsmith.errors import Unsupported
from gemmsmith.problem.epilogue.elementwise import ARITHMETIC, TESTS

HOPPER = {"target": "sm_90a", "device": "emulator"}
SMALL = {"target": "sm_80", "device": "emulator", "solution": {"tile_m": 16, "tile_n": 32, "tile_k": 16}}


def whole(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def swiglu(acc):
    gate, up = np.split(acc, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def swiglu_gradient(acc, *, saved):
    gate, up = np.split(saved, 2, axis=-1)
    sigmoid = 1 / (1 + np.exp(-gate))
    return [np.concatenate([acc * up * sigmoid * (1 + gate * (1 - sigmoid)), acc * gate * sigmoid], axis=-1)]


def rope(acc, *, cos, sin):
    """As transformers writes it."""
    q = acc.reshape(len(acc), -1, 128)
    return [q * cos[:, None] + np.concatenate([-q[..., 64:], q[..., :64]], axis=-1) * sin[:, None]]


def alternating_rope(acc, *, angle):
    even, odd = np.unstack(acc.reshape(len(acc), -1, 32, 2), axis=-1) if hasattr(np, "unstack") else pytest.skip()
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    return [np.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(acc.shape)]


def residual(acc, *, h, weight):
    total = acc + h
    return total * weight, np.sum(total * total, axis=-1)


def loss(acc, *, target):
    return np.logaddexp.reduce(acc, axis=-1) - np.take_along_axis(acc, target[:, None], axis=-1)[:, 0]


LAYERS = {
    "swiglu and its input": (272, lambda acc: (swiglu(acc), acc), {}, {}),
    "swiglu's gradient": (136, swiglu_gradient, {"saved": whole(19, 272)}, {}),
    "rope": (256, rope, {"cos": whole(19, 128), "sin": whole(19, 128, seed=1)}, {}),
    "alternating rope": (192, alternating_rope, {"angle": whole(19, 32, dtype="f4") * 100}, {}),
    "residual": (136, residual, {"h": whole(19, 136), "weight": whole(136)}, {}),
    "quantised swiglu": (288, lambda acc: [swiglu(acc)], {}, {0: "e4m3_1x128"}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_the_bulk_stores(name):
    n, function, arguments, formats = LAYERS[name]
    case = Case(whole(19, 64), whole(n, 64).T, function, arguments, {"alpha": 1 / 16}, formats=formats)
    solution = {"store": "bulk", "tile_m": 64, "tile_n": 256 if formats else 128, "cluster_m": 2, "swap": False}
    assert case.mistakes(case.run(solution=solution, **HOPPER)) == []


@pytest.mark.parametrize("format", ["e4m3_1x128", "mxfp4"])
def test_blocks_have_the_bits_that_quantize_gives(format):
    a, b = whole(5, 16, dtype="f2"), whole(16, 166, dtype="f2")
    a[1, 0], a[2] = np.inf, 0
    fused = gemmsmith.matmul(a, b, epilogue=lambda acc: gemmsmith.quantize(acc * 3, format), target="gfx942")
    with np.errstate(invalid="ignore"):
        apart = gemmsmith.quantize(a.astype("f4") @ b.astype("f4") * 3, format)
    assert_array_equal(gemmsmith.dequantize(fused), gemmsmith.dequantize(apart))
    assert_array_equal(fused.scales.astype("f4"), apart.scales.astype("f4"))
    assert fused.scales.strides == apart.scales.strides


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f8", 1e-12)])
def test_every_elementwise_function_is_numpy_s(dtype, tolerance):
    names = [name for name in (*ARITHMETIC, *TESTS) if isinstance(getattr(np, name, None), np.ufunc)]
    x = np.array([[0, -0.0, 1e-6, -0.3, 0.5, 1, -1, 2.5, -3, 7.25, 40, -math.inf, math.inf, math.nan]], dtype)
    y = np.array([[2, 0.5, -1.5, 3, 0, 1, -2, 2.5, 3, -0.25, 2, 1, 1, 1]], dtype)
    for chosen in (names[: len(names) // 2], names[len(names) // 2 :]):

        def function(acc, *, x, y, chosen=tuple(chosen)):
            return [getattr(np, name)(*(x, y)[: getattr(np, name).nin]) for name in chosen]

        options = {"epilogue": function, "epilogue_args": {"x": x, "y": y}, "target": "sm_80", "device": "emulator"}
        results = gemmsmith.matmul(
            np.ones((1, 1), dtype), np.ones_like(x), solution={"tile_m": 16, "tile_n": 16}, **options
        )
        with np.errstate(all="ignore"):
            for name, result, exact in zip(chosen, results, function(None, x=wide(x), y=wide(y)), strict=True):
                assert_allclose(result, exact, rtol=tolerance, atol=tolerance * ("log" in name) / 1e6, err_msg=name)


def test_reductions_keep_infinities_and_leave_padding_out():
    h = np.zeros((5, 37), "f4")
    h[0], h[1, 3], h[2, 36], h[3, :20] = -np.inf, np.inf, np.nan, -np.inf

    def function(acc, *, h):
        x = acc + h - 1000
        return np.logaddexp.reduce(x, axis=1), x.max(1), np.min(-x, axis=0), np.mean(1 / (acc * acc + 1), 0)

    a, b = whole(5, 16), whole(16, 37)
    with np.errstate(invalid="ignore"):
        wanted = function(wide(a) @ wide(b), h=h)
    for result, exact in zip(
        gemmsmith.matmul(a, b, epilogue=function, epilogue_args={"h": h}, **SMALL), wanted, strict=True
    ):
        assert result.dtype == np.float32
        assert_allclose(result, exact, rtol=1e-6)


@pytest.mark.parametrize("options", [{"epilogue": lambda acc: acc.sum(0)}, {"bias_gradient_out": np.zeros(512, "f4")}])
def test_a_sum_writes_no_whole_matrix(options):
    plan = gemmsmith.plan(whole(512, 64), whole(64, 512), solution={"split_k": 1}, **options, **HOPPER)
    assert 0 < plan.workspace_bytes <= 512 * 512 * 4 // 16


def test_a_plan_takes_new_arrays_numbers_and_outputs():
    def function(acc, *, h, scale, negate):
        total = acc * (-scale if negate else scale) + h
        return total.max(-1), total

    a, b, h = whole(7, 16), whole(16, 9), whole(7, 9, dtype="f4")
    arguments = {"h": np.zeros_like(h), "scale": 1.0, "negate": True}
    plan = gemmsmith.plan(a, b, epilogue=function, epilogue_args=arguments, out_dtype="f32", **SMALL)
    assert_array_equal(plan(a, b)[1], -wide(a) @ wide(b))
    wanted = function(wide(a) @ wide(b), h=h.copy(), scale=3, negate=True)
    peaks, total = plan(a, b, epilogue_args={"h": h, "scale": 3}, out=(None, h))  # In place.
    assert total is h
    assert_array_equal(total, wanted[1])
    assert_array_equal(peaks, wanted[0])


@pytest.mark.parametrize(
    ("left", "right"), [((16,), (16, 6)), ((5, 16), (16,)), ((2, 3, 1, 16), (3, 16, 6)), ((0, 16), (16, 6))]
)
def test_shapes_are_numpy_s(left, right):
    def function(acc):
        return acc * 2, acc.sum(-1)

    a, b = whole(*left), whole(*right)
    for result, exact in zip(
        gemmsmith.matmul(a, b, epilogue=function, **SMALL), function(wide(a) @ wide(b)), strict=True
    ):
        assert_array_equal(wide(result), exact, strict=True)


def test_einsum_takes_a_function():
    a, b, h = whole(2, 5, 16), whole(12, 16), whole(12, 1, 2)
    plain, turned = (np.einsum(f"bsk,nk->{order}", wide(a), wide(b)) for order in ("bsn", "nsb"))
    gated = gemmsmith.einsum("bsk,nk->bsn", a, b, epilogue=swiglu, out_dtype="f32", **SMALL)
    assert_allclose(gated, swiglu(plain), rtol=1e-5, atol=1e-9)
    options = {"epilogue": lambda acc, *, h: (acc + h, abs(acc)), "epilogue_args": {"h": h}, **SMALL}
    results = gemmsmith.einsum("bsk,nk->nsb", a, b, **options)
    assert_array_equal(wide(np.array(results)), [turned + h, abs(turned)])
    with pytest.raises(Unsupported, match="one matrix product"):
        gemmsmith.einsum("bsk,nk->nsb", a, b, epilogue=swiglu, **SMALL)


def test_the_weight_gradient_of_groups_takes_a_function():
    a, b = whole(6, 20), whole(20, 10)
    _, squares = gemmsmith.grouped_matmul(a, b, [7, 20], epilogue=lambda acc: (acc, (acc * acc).sum(-2)), **SMALL)
    parts = [wide(a[:, cut]) @ wide(b[cut]) for cut in (slice(7), slice(7, 20))]
    assert_array_equal(squares, np.square(parts).sum(-2))


def test_a_function_is_traced_again_when_what_it_sees_has_changed():
    a, b, factor, settings = whole(3, 16), whole(16, 4), 2, {"shift": 0}
    for factor in (2, 3):
        result = gemmsmith.matmul(a, b, epilogue=lambda acc: acc * factor, **SMALL)  # noqa: B023
        assert_array_equal(result, wide(a) @ wide(b) * factor)
    for settings["shift"] in (0, 1):
        result = gemmsmith.matmul(a, b, epilogue=lambda acc: acc + settings["shift"], **SMALL)
        assert_array_equal(result, wide(a) @ wide(b) + settings["shift"])
    assert identity_of(swiglu) == identity_of(swiglu)
    with pytest.raises(Changeable):
        identity_of(lambda acc: acc + settings["shift"])


def test_a_function_is_traced_again_when_an_attribute_of_its_helper_has_changed():
    def helper():
        pass

    a, b = whole(3, 16), whole(16, 4)
    for helper.factor in (2, 3):
        result = gemmsmith.matmul(a, b, epilogue=lambda acc: acc * helper.factor, **SMALL)
        assert_array_equal(result, wide(a) @ wide(b) * helper.factor)


@pytest.mark.parametrize("function", [lambda acc: acc * np.random.uniform(), lambda acc, own=np.random: own.normal()])
def test_a_function_that_draws_a_random_number_is_traced_on_every_call(function):
    with pytest.raises(Changeable):
        identity_of(function)


def test_a_function_is_traced_again_when_a_module_that_it_imports_has_changed(monkeypatch):
    def function(acc):
        from model_settings import FACTOR

        return acc * FACTOR

    a, b = whole(3, 16), whole(16, 4)
    for factor in (2, 3):
        monkeypatch.setitem(sys.modules, "model_settings", SimpleNamespace(FACTOR=factor))
        assert_array_equal(gemmsmith.matmul(a, b, epilogue=function, **SMALL), wide(a) @ wide(b) * factor)


def test_a_value_that_is_rounded_and_then_stored_in_f64_stays_rounded():
    def function(acc):
        return (acc + 2.0**-16).astype(np.float16).astype(np.float64)

    a, b = whole(3, 16), whole(16, 4)
    assert_array_equal(gemmsmith.matmul(a, b, epilogue=function, **SMALL), function(wide(a) @ wide(b)))


def test_halves_of_b_may_differ_in_a_stride_that_is_never_used():
    a, gate, up = whole(3, 16), whole(1, 16).T, whole(16, 1, seed=1)
    result = gemmsmith.matmul(a, gate, b_second=up, epilogue=lambda acc: acc[:, :1] - acc[:, 1:], **SMALL)
    assert_array_equal(result, wide(a) @ (wide(gate) - wide(up)))


def test_a_bad_index_that_the_host_cannot_see_gives_nan():
    a, b, target = whole(4, 16), whole(16, 9), np.array([8, 9, -(2**40), -9])

    def function(acc, *, target):
        return loss(acc, target=target + 0)

    result = gemmsmith.matmul(a, b, epilogue=function, epilogue_args={"target": target}, **SMALL)
    assert np.isnan(result[1:3]).all()
    assert_allclose(result[::3], loss((wide(a) @ wide(b))[::3], target=target[::3]), rtol=1e-5, atol=1e-5)


def test_types_may_be_spelt_as_in_numpy_and_numbers_be_of_any_type():
    def function(acc, *, factor):
        return (acc * factor).astype("i8").astype("f2")

    a, factor = np.ones((4, 4), "f4"), BF16(50.25)
    found = gemmsmith.matmul(
        a, a, epilogue=function, epilogue_args={"factor": factor}, target="sm_80", device="emulator"
    )
    assert (found.dtype, found.tolist()) == (np.float16, [[201] * 4] * 4)


@pytest.mark.parametrize(("target", "dtype"), [("gfx1201", "f2"), ("sm_80", "f4")])
def test_a_block_of_128_pairs_finds_a_tile(target, dtype):
    def function(acc):
        return gemmsmith.quantize(acc[:, :140] - acc[:, 140:], "e4m3_1x128")

    a, b = whole(3, 8, dtype=dtype), whole(8, 280, dtype=dtype)
    fused = gemmsmith.matmul(a, b, epilogue=function, target=target, device="emulator")
    assert_array_equal(gemmsmith.dequantize(fused), gemmsmith.dequantize(function((a @ b).astype("f4"))))


def test_a_plan_takes_one_array_for_a_lone_reduction():
    a, b, out = whole(7, 16), whole(16, 9), np.zeros(7, "f4")
    plan = gemmsmith.plan(a, b, epilogue=lambda acc: acc.max(-1), **SMALL)
    assert plan(a, b, out=out) is out
    assert_array_equal(out, (wide(a) @ wide(b)).max(-1))


def test_a_number_keeps_the_sign_of_its_zero():
    def signed(acc, *, sign):
        return np.copysign(acc, sign)

    a, b = whole(7, 16), whole(16, 9)
    for sign in (0.0, -0.0):
        found = gemmsmith.matmul(a, b, epilogue=signed, epilogue_args={"sign": sign}, **SMALL)
        assert_array_equal(wide(found), signed(wide(a) @ wide(b), sign=sign))


def test_a_plan_keeps_the_types_of_the_outputs_that_it_was_made_with():
    a, b, outs = whole(7, 16), whole(16, 9), (np.zeros((7, 9), "f4"), np.zeros(7, "f2"))
    plan = gemmsmith.plan(a, b, epilogue=lambda acc: (acc + 257, acc.max(-1)), out=outs, **SMALL)
    for total, peaks in (plan(a, b), plan(a, b, out=(None, outs[1]))):
        assert (total.dtype, peaks.dtype) == (np.float32, np.float16)
        assert_array_equal(total, wide(a) @ wide(b) + 257)


def test_an_input_knows_its_type():
    def function(acc, *, h, keep):
        return np.where(np.ones_like(keep) & keep, acc, h).astype(h[None].dtype)

    a, b, arguments = whole(7, 16), whole(16, 9), {"h": whole(9, dtype="f2"), "keep": whole(7, 9) > 0}
    found = gemmsmith.matmul(a, b, epilogue=function, epilogue_args=arguments, **SMALL)
    assert_array_equal(found, function(wide(a) @ wide(b), **arguments), strict=True)


def masks(acc):
    m, n = acc.shape[-2:]
    distance = np.arange(n) - np.arange(m)[:, None]
    causal = np.where(distance <= n - m, acc, -np.inf)
    window = acc + np.where(abs(distance) < 4, -0.5 * abs(distance), -np.inf)
    padded = acc * (np.arange(n) < 11) * (np.arange(m) > 2)[:, None] + np.indices((m, n))[0]
    return causal, window, padded, np.tril(acc, 1) - np.triu(acc, -2), acc * np.eye(m, n), causal.max(-1)


@pytest.mark.parametrize(
    ("function", "m"), [(masks, 19), (masks, 1), (lambda acc: masks(acc[..., ::2] - acc[..., 1::2])[:2], 19)]
)
def test_masks_made_of_positions_are_fused(function, m):
    a, b = whole(2, m, 16), whole(16, 40)
    found = gemmsmith.matmul(a, b, epilogue=function, out_dtype="f32", **SMALL)
    for result, exact in zip(found, function(wide(a) @ wide(b)), strict=True):
        assert_array_equal(result, exact)
