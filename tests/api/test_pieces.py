"""f32 and c64 from 16-bit pieces."""

import numpy as np
import pytest

import gemmsmith
from gemmsmith.cli import main
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import TF32
from gemmsmith.selection import ranked
from gemmsmith.targets import target_named

GPU = pytest.param({"device": "cuda"}, marks=pytest.mark.gpu, id="gpu")
WORST = {"bf16x3": 3 * 2.0**-16, "bf16x6": 2.0**-21, "f16x3": 2.0**-20}  # Over the sum of the products' magnitudes.


def emulated(target):
    return {"target": target, "device": "emulator"}


def normal(*shape, dtype=np.float32):
    chance = np.random.default_rng(sum(shape))
    values = chance.standard_normal(shape) + 1j * chance.standard_normal(shape)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def assert_close(found, a, b, scheme, then=lambda product: product):
    a, b = (each.astype(np.result_type(each, np.float64)) for each in (a, b))
    assert (abs(found - then(a @ b)) <= WORST[scheme] * 2 ** (a.dtype.kind == "c") * (abs(a) @ abs(b) + 1e-300)).all()


@pytest.mark.parametrize(
    ("scheme", "dtype", "target", "orders"),
    [
        ("f16x3", np.float32, "sm_90a", "CF"),
        ("f16x3", np.complex64, "gfx942", "FC"),
        ("bf16x6", np.float32, "gfx1201", "FF"),
        ("bf16x3", np.complex64, "sm_80", "CC"),
    ],
)
def test_each_scheme_keeps_its_bits(scheme, dtype, target, orders):
    a, b = (
        np.asarray(normal(*shape, dtype=dtype), order=order)
        for shape, order in zip([(37, 75), (75, 21)], orders, strict=True)
    )
    assert_close(gemmsmith.matmul(a, b, precision=scheme, **emulated(target)), a, b, scheme)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("scheme", WORST)
def test_each_scheme_on_the_gpu(scheme, dtype):
    for a, b in (
        (normal(2, 517, 3001, dtype=dtype), normal(2, 3001, 259, dtype=dtype)),
        (
            normal(20000, 5, dtype=dtype).T,
            normal(3, 20000, dtype=dtype).T,
        ),
    ):
        assert_close(gemmsmith.matmul(a, b, precision=scheme, device="cuda"), a, b, scheme)


@pytest.mark.parametrize("where", [emulated("gfx950"), GPU])
def test_rows_and_columns_of_any_magnitude(where):
    powers = np.array([-120, -60, 0, 17, 60, 125])
    a, b = normal(6, 40) * 2.0 ** powers[:, None], normal(40, 6) * 2.0 ** -powers.clip(-110, 110)
    a, b = a.astype(np.float32), b.astype(np.float32)
    found = gemmsmith.matmul(a, b, precision="f16x3", **where)
    for row, column in zip(*np.nonzero(abs(powers[:, None] - powers.clip(-110, 110)) < 100), strict=True):
        assert_close(found[row, column], a[row], b[:, column], "f16x3")


@pytest.mark.parametrize("where", [emulated("gfx942"), GPU])
@pytest.mark.parametrize("scheme", ["f16x3", "bf16x6"])
def test_infinities_and_nans_give_what_the_native_product_gives(scheme, where):
    a, b = normal(8, 16), normal(16, 8)
    a[0, 0], a[1, 1], a[2, 2], a[3, 3], a[3, 4], a[4, 5] = np.inf, -np.inf, np.nan, np.inf, np.inf, 1e-30
    b[0, :3], b[1, 0], b[5, 7], b[6, 6] = (0, 1, 1e-30), np.inf, -np.inf, np.finfo(np.float32).max
    a[:, 6] = 0.5
    with np.errstate(all="ignore"):
        wanted = (a[:, :, None].astype(np.float64) * b).sum(1)
    found = gemmsmith.matmul(a, b, precision=scheme, **where)
    assert {np.inf, -np.inf} < set(wanted.flat)
    np.testing.assert_array_equal(*(np.where(np.isfinite(each), 0, each) for each in (found, wanted)))


@pytest.mark.parametrize("where", [emulated("gfx942"), GPU])
def test_pieces_take_epilogues_batches_groups_and_splits(where):
    a, b, bias, c = normal(2, 20, 300), normal(300, 24), normal(24), normal(2, 20, 24)
    options = {"precision": "f16x3", **where}
    for solution in (None, {"split_k": 2, "split_algorithm": "SingleBuffer"}):
        found = gemmsmith.matmul(a, b, alpha=0.5, bias=bias, c=c, beta=1, solution=solution, **options)
        assert_close(found, a, b, "f16x3", lambda product: product / 2 + bias + c)
    sums = gemmsmith.matmul(a[0], b, epilogue=lambda acc: np.sum(acc[:, :12] * acc[:, 12:], axis=-1), **options)
    exact = a[0].astype(np.float64) @ b
    np.testing.assert_allclose(sums, (exact[:, :12] * exact[:, 12:]).sum(-1), atol=0.01)
    weights = normal(3, 300, 8)
    found = gemmsmith.grouped_matmul(a[1], weights, [7, 7, 20], **options)
    assert_close(found[:7], a[1, :7], weights[0], "f16x3")
    assert_close(found[7:], a[1, 7:], weights[2], "f16x3")


def test_tf32_is_made_of_pieces_only_where_there_is_no_instruction(monkeypatch):
    a, b = normal(32, 64), normal(64, 32)
    plans = {name: gemmsmith.plan(a, b, precision="tf32", **emulated(name)) for name in ("gfx950", "gfx942")}
    assert {name: each.solution.emulate_tf32 for name, each in plans.items()} == {"gfx950": True, "gfx942": False}
    assert_close(plans["gfx950"](a, b), a, b, "bf16x3")
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "0")
    assert not gemmsmith.plan(a, b[:, :8], precision="tf32", **emulated("gfx950")).solution.emulate_tf32


def test_tf32_multiplies_in_f32_where_pieces_would_not_serve():
    def gated(acc):
        return acc[:, :16] * acc[:, 16:]

    a, b = normal(8, 32), normal(32, 16)
    options = {"precision": "tf32", **emulated("gfx950")}
    assert not gemmsmith.plan(a, b, solution={"pack_b": True}, **options).solution.emulate_tf32
    assert not gemmsmith.plan(a, b, batch_invariant=True, **options).solution.emulate_tf32
    found = gemmsmith.matmul(a, b, b_second=-b, epilogue=gated, **options)  # As `gated_mlp` passes its two weights.
    np.testing.assert_allclose(found, -((a @ b) ** 2), atol=1e-3)


def test_the_command_line_checks_pieces():
    sizes = ["-m", "33", "-n", "17", "-k", "70", "--dtype", "c64", "--alpha", "2j", "--target", "gfx90a"]
    assert main(["run", *sizes, "--precision", "f16x3", "--device", "emulator"]) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: gemmsmith.matmul(x.astype("f2"), x.astype("f2"), precision="f16x3"), "two f32 or two c64"),
        (lambda x: gemmsmith.matmul(x.astype("f8"), x.astype("f8"), precision="bf16x6"), "two f32 or two c64"),
        (lambda x: gemmsmith.matmul(x, x, solution={"emulate_tf32": True}), "for a tf32 product"),
        (lambda x: gemmsmith.matmul(x, x, precision="f16x3", solution={"pack_b": True}), "packed as they are cut"),
        (lambda x: gemmsmith.matmul_list([x], [x], precision="f16x3"), "batching cannot be made"),
    ],
)
def test_what_cannot_be_made_of_pieces_is_refused(call, cause):
    with pytest.raises(gemmsmith.Error, match=cause):
        call(normal(8, 8))


def test_tf32_is_multiplied_in_f32_where_its_pieces_would_be_too_deep():
    best, *_ = ranked(dense_problem(1, 1, 2**30, TF32), target_named("gfx950"), fixed={"tile_m": 16, "tile_n": 16})
    assert not best.emulate_tf32


def test_pieces_that_outgrow_the_workspace_say_what_limit_would_do(monkeypatch):
    a, options = np.ones((256, 256), np.complex64), {"precision": "bf16x6", "target": "sm_90a", "device": "emulator"}
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "1")
    with pytest.raises(gemmsmith.Error, match=r"set GEMMSMITH_WORKSPACE_MIB=[56], or split the product"):
        gemmsmith.plan(a, a, **options)
