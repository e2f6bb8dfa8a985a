import numpy as np
import pytest
from api.values import poisoned, product, small
from numpy.testing import assert_array_equal

import gemmsmith
from gemmsmith.api.arrays import dlpack


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrapped", [Foreign, Legacy])
def test_any_exporter_is_read_and_written_in_place(wrapped):
    a, b, d = small(9, 24)[1:], small(16, 24).T, poisoned(8, 16)
    gemmsmith.matmul(wrapped(a), wrapped(b), out=wrapped(d), target="gfx942")
    assert_array_equal(d, product(a, b))
    d.flags.writeable = False
    with pytest.raises(gemmsmith.Error, match=r"read-?only"):
        gemmsmith.matmul(wrapped(a), wrapped(b), out=wrapped(d), target="gfx942")
    with pytest.raises(gemmsmith.Error, match="pass out="):
        gemmsmith.matmul(wrapped(a), wrapped(b), target="gfx942")


@pytest.mark.gpu
def test_cupy_runs_in_order_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    b = cupy.ones((512, 4096), cupy.float16).T
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for value in (1, 2, 4):
            a = cupy.zeros((8192, 4096), cupy.float16)
            for _ in range(64):  # Still running when the product is queued.
                a += value / 64
            d = gemmsmith.matmul(a, b)
            assert isinstance(d, cupy.ndarray)
            assert bool((d == 4096 * value).all())


@pytest.mark.gpu
def test_cupy_views_scales_and_groups():
    cupy = pytest.importorskip("cupy")
    a, w = small(40, 64), small(2, 64, 64)
    x, weights, d = cupy.asarray(a), cupy.asarray(w), cupy.zeros((19, 64), cupy.float16)
    assert gemmsmith.matmul(x[3::2], weights[1].T, scale_a=2.0, out=d) is d
    assert_array_equal(d.get(), 2 * product(a[3::2], w[1].T))
    y = gemmsmith.grouped_matmul(x, weights, cupy.asarray([7, 40]))
    assert_array_equal(y.get(), np.concatenate([product(a[:7], w[0]), product(a[7:], w[1])]))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_results_are_new_arrays_and_ready(platform):
    jax = pytest.importorskip("jax")
    device, jnp = jax.devices(platform)[0], jax.numpy
    size = 4096 if platform == "gpu" else 32
    ones = jnp.ones((size, size), jnp.bfloat16, device=device)
    results = [gemmsmith.matmul(ones @ ones * (value / size), ones, scale_b=0.5) for value in (2, 4)]
    for value, d in zip((1, 2), results, strict=True):
        assert isinstance(d, jax.Array)
        assert (d.dtype, d.device) == (jnp.bfloat16, device)
        assert bool((d == value * size).all())
    assert not jnp.zeros((size, size), jnp.bfloat16, device=device).any()
    with pytest.raises(gemmsmith.Error, match="read-only"):
        gemmsmith.matmul(ones, ones, out=results[0])


def test_a_negative_stride_that_was_divided_as_unsigned_is_read_backwards():
    class Unsigned(Foreign):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__()
            dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor")).strides[0] %= 2**63
            return capsule

    a, b, d = small(8, 24)[::-1], small(16, 24)[::-1].T, poisoned(8, 16)
    gemmsmith.matmul(Unsigned(a), Unsigned(b), out=Unsigned(d), target="gfx942")
    assert_array_equal(d, product(a, b))
