"""Products under JAX's transformations, judged by `jax.numpy`. The values are small integers, so sums are exact."""

import functools

import numpy as np
import pytest
from api.conftest import QUICK_TO_COMPILE
from api.values import small
from numpy.testing import assert_allclose, assert_array_equal

import gemmsmith

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield {"target": "gfx942", "solution": QUICK_TO_COMPILE} if request.param == "cpu" else {}


def arrays(*shapes):
    return [jnp.asarray(small(*shape), jnp.float16) for shape in shapes]


def assert_same(found, expected, rtol=0):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert_allclose(np.float32(one), np.float32(other), rtol=rtol, atol=rtol * np.abs(np.float32(other)).max())


def gradients(function, *given):
    def loss(*given):
        leaves = jax.tree.leaves(function(*given))
        return sum((each * (jnp.arange(each.size) % 3 - 1).reshape(each.shape)).sum(dtype="f4") for each in leaves)

    return jax.jit(jax.grad(loss, range(len(given))))(*given)


def test_jit_orders_products_among_other_work_and_takes_constants(where):
    a, b, bias = arrays((16, 32), (32, 32), (32,))

    def chain(product, a):
        for _ in range(6):
            a = jnp.sign(product(a + 1, b))
        return a + product(b[:16], b)

    where["solution"] = {**where.get("solution", {}), "split_k": 2}
    ours = functools.partial(gemmsmith.matmul, bias=bias, scale_a=2.0, **where)
    compiled = jax.jit(functools.partial(chain, ours))
    for x in (a, -a, a):
        assert_same(compiled(x), chain(lambda x, y: 2 * x @ y + bias, x))


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        (((16, 32), (32, 32), (32,)), (0, None, None)),
        (((16, 2, 32), (2, 32, 32), (2, 32)), (1, 0, 0)),
        (((16, 32), (32, 32), (2, 32)), (None, None, 0)),
    ],
)
def test_vmap_matches(where, shapes, axes):
    ours = jax.vmap(lambda a, b, bias: gemmsmith.matmul(a, b, bias=bias, **where), axes)
    given = arrays(*shapes)
    assert_same(ours(*given), jax.vmap(lambda a, b, bias: a @ b + bias, axes)(*given))
    assert ("scan" in str(jax.make_jaxpr(ours)(*given))) == (axes[:2] == (None, None))


def test_grad_goes_through_the_epilogue_and_broadcasts(where):
    def ours(a, b, bias):
        return gemmsmith.matmul(a, b, bias=bias, alpha=2, activation="relu", **where)

    given = arrays((2, 8, 32), (1, 32, 32), (32,))
    assert_same(gradients(ours, *given), gradients(lambda a, b, bias: jax.nn.relu(2 * a @ b + bias), *given))


def test_second_derivatives_of_an_einsum(where):
    def penalty(einsum, a, b):
        return jax.grad(lambda a: (einsum("mk,nk->mn", a, b) ** 2).sum())(a)

    given = [jnp.sign(each) / 4 for each in arrays((16, 32), (32, 32))]
    ours = functools.partial(penalty, functools.partial(gemmsmith.einsum, **where))
    assert_same(gradients(ours, *given), gradients(functools.partial(penalty, jnp.einsum), *given), 2e-3)


def test_groups_have_gradients_and_zero_the_rows_past_them(where):
    def expected(a, b, bias):
        return jnp.concatenate([a[:5] @ b[0] + bias[0], a[5:13] @ b[1] + bias[1], jnp.zeros((3, 32), a.dtype)])

    def ours(a, b, bias):
        return gemmsmith.grouped_matmul(a, b, [5, 13], bias=bias, **where)

    given = arrays((16, 32), (2, 32, 32), (2, 32))
    assert_same(jax.jit(ours)(*given), expected(*given))
    assert_same(gradients(ours, *given), gradients(expected, *given))


def test_only_rows_are_zeroed_past_the_groups_whatever_the_results_shapes(where):
    def function(acc):
        return acc[None], (acc + 1).sum(0)

    a, b = arrays((32, 32), (2, 32, 32))
    ours = jax.jit(lambda a, b: gemmsmith.grouped_matmul(a, b, [5, 13], epilogue=function, **where))
    written = jnp.concatenate([a[:5] @ b[0], a[5:13] @ b[1]])
    assert_same(ours(a, b), (jnp.pad(written, ((0, 19), (0, 0)))[None], (written + 1).sum(0, dtype="f4")))
    with pytest.raises(gemmsmith.Error, match="reduction over the rows of groups"):
        gradients(ours, a, b)


@pytest.mark.parametrize("beta", [1, 0])
def test_c_is_read_under_grad_as_the_kernel_reads_it(where, beta):
    """With as many groups as rows, c has the shape of a bias for each group."""
    a, b, c = arrays((2, 32), (2, 32, 32), (2, 32))
    given = c if beta else c * jnp.nan
    found, _ = jax.vjp(lambda a: gemmsmith.grouped_matmul(a, b, [2, 2], c=given, beta=beta, **where), a)
    assert_same(found, a @ b[0] + beta * c)


@pytest.mark.parametrize("shape", [(1, 16, 1), (1, 1, 32)])
def test_a_bias_that_groups_share_adds_no_axis_under_grad(where, shape):
    def value(a, b, bias):
        return jax.vjp(lambda a: gemmsmith.grouped_matmul(a, b, [5, 13], bias=bias, **where), a)[0]

    assert jax.eval_shape(value, *arrays((16, 32), (2, 32, 32), shape)).shape == (16, 32)


def test_an_epilogue_with_two_results_runs_and_has_gradients(where):
    def gated(acc, *, h):
        gate, up = np.split(acc, 2, axis=-1)
        return np.tanh(gate / 16) * up + h, np.sum(acc, axis=-1)

    def ours(a, b, h):
        return gemmsmith.matmul(a, b, epilogue=gated, epilogue_args={"h": h}, **where)

    def expected(a, b, h):
        acc = (a @ b).astype("f4")
        return (jnp.tanh(acc[:, :16] / 16) * acc[:, 16:] + h).astype(a.dtype), acc.sum(-1)

    given = arrays((16, 32), (32, 32), (16, 16))
    assert_same(jax.jit(ours)(*given), expected(*given), 2e-3)
    assert_same(gradients(ours, *given), gradients(expected, *given), 2e-3)


def test_a_quantized_weight_is_a_tree_of_arrays(where):
    where.pop("solution", None)
    x, weight = small(16, 128), gemmsmith.quantize(small(32, 128), "i8_row")
    on_device = gemmsmith.Quantized(jnp.asarray(weight.data), jnp.asarray(weight.scales), weight.format)
    found = jax.jit(lambda x, weight: gemmsmith.matmul(x, weight.T, out_dtype="f32", **where))(x, on_device)
    assert_allclose(found, np.float32(x) @ np.float32(gemmsmith.dequantize(weight)).T, atol=0.05)
    assert_array_equal(jax.tree.map(lambda each: each[None], on_device).shape, (1, 32, 128))
    jax.make_jaxpr(lambda: on_device.T.data)()
    assert_array_equal(on_device.T.data, weight.data.T)  # Nothing of that trace was kept.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gemmsmith.matmul(a, a[:3]), "K is 8 in a but 3 in b"),
        (lambda a: gemmsmith.matmul(a, a, out=a), "read-only"),
        (lambda a: gemmsmith.matmul(a, a, alpha=a[0, 0]), "use scale_a"),
        (lambda a: gemmsmith.plan(a, a), "matmul, grouped_matmul or einsum"),
        (jax.grad(lambda a: gemmsmith.matmul(a.astype(jnp.float8_e4m3fn), a, precision="f16").sum()), "of one type"),
    ],
)
def test_mistakes_are_refused_while_tracing(call, message):
    with pytest.raises(gemmsmith.Error, match=message):
        jax.jit(call)(*arrays((8, 8)))
