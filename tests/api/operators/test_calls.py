"""Code that calls the public products and quantisers compiles as one graph, and tracers see those calls."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith
from gemmsmith.errors import Error

backends = pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(*shape, device="cpu", seed=0):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).to(device, torch.bfloat16)


def writing(a, b):
    amax, total = a.new_zeros(1, dtype=torch.float32), a[:, :16].clone()
    first = gemmsmith.matmul(a + 1, b, alpha=0.5, amax_out=amax, out_dtype=torch.float32)
    gemmsmith.matmul(a, b, c=total, beta=2, out=total)
    return first, amax + 1, total + 1


def other_products(a, b):
    ends = torch.tensor([3, a.shape[0]], device=a.device)
    return (
        gemmsmith.einsum("mk,kn", a, b),
        gemmsmith.grouped_matmul(a, torch.stack([b, -b]), ends),
        gemmsmith.matmul_list([a, a[:2]], [b, b]),
    )


def quantised(a, b):
    x, w = gemmsmith.quantize(a, "e4m3_1x128"), gemmsmith.quantize(b.T, "e4m3_128x128")
    rebuilt = gemmsmith.Quantized(w.data, w.scales * 2, w.format)
    return gemmsmith.matmul(x, rebuilt.T), gemmsmith.dequantize(x), x.scales + 1


def low_bit_and_sparse(a, b):
    sparse = gemmsmith.compress(b * (torch.arange(len(b), device=b.device) % 2)[:, None], axis=-2)
    return gemmsmith.matmul(a, gemmsmith.quantize(b.T, "u4_1x128").T), gemmsmith.decompress(sparse)


def swiglu(acc):
    gate, up = np.split(acc, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def with_epilogues(a, b):
    def residual(acc, *, h, factor):
        return acc + h, np.sum(acc * acc, axis=-1) * factor

    total = torch.empty_like(a[:, :16], memory_format=torch.contiguous_format)
    _, squares = gemmsmith.matmul(
        a, b, epilogue=residual, epilogue_args={"h": a[:, :16], "factor": 0.5}, out=(total, None)
    )
    wide = b.repeat(1, 16)
    q = gemmsmith.matmul(a, wide, epilogue=lambda acc: gemmsmith.quantize(swiglu(acc), "e4m3_1x128"))
    return total, squares, q.scales, gemmsmith.dequantize(q)


@backends
@pytest.mark.parametrize("function", [writing, with_epilogues, other_products, quantised, low_bit_and_sparse])
def test_calls_compile_as_one_graph_that_serves_any_number_of_rows(function, device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for rows in (24, 40):
        a, b = whole(rows, 128, device=device), whole(128, 16, device=device, seed=1)
        torch._dynamo.mark_dynamic(a, 0)
        torch.testing.assert_close(compiled(a, b), function(a, b), rtol=0, atol=0)
    assert counter.frame_count == 1


def leaky(slope):
    return lambda x: np.where(x > 0, x, slope * x)


def test_a_function_is_not_mistaken_for_another_with_the_same_code():
    def passed(a, b, activation):
        return gemmsmith.matmul(a, b, activation=activation)

    def made_inside(a, b, slope):
        return gemmsmith.matmul(a, b, activation=leaky(slope))

    a, b = whole(24, 128), whole(128, 16, seed=1)
    for function, argument in ((passed, leaky), (made_inside, float)):
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        for slope in (0.5, 0.25):
            expected = torch.nn.functional.leaky_relu(a @ b, slope)
            torch.testing.assert_close(compiled(a, b, argument(slope)), expected, rtol=0, atol=0)


def test_a_plan_in_a_graph_sees_what_the_graph_wrote_to_its_arrays():
    a, b, bias = whole(24, 128), whole(128, 16, seed=1), whole(16)
    plan = gemmsmith.plan(a, b, bias=bias)
    compiled = torch.compile(lambda a, b: (bias.add_(1), plan(a, b))[1], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(a, b), a @ b + bias, rtol=0, atol=0)


def test_a_tracer_knows_the_type_that_a_plan_took_from_its_out():
    a, out = torch.ones(16, 16, dtype=torch.float16), torch.empty(16, 16)
    plan = gemmsmith.plan(a, a, out=out, target="sm_80", device="emulator", solution={"tile_m": 16, "tile_n": 16})
    with torch._subclasses.FakeTensorMode() as mode:
        assert plan(mode.from_tensor(a), mode.from_tensor(a)).dtype == torch.float32


def test_numpy_arrays_break_the_graph_and_the_generator_is_not_traced():
    a, b = whole(24, 128).float().numpy(), whole(128, 16).float().numpy()
    counter = CompileCounterWithBackend("eager")
    np.testing.assert_array_equal(torch.compile(lambda: gemmsmith.matmul(a, b), backend=counter)(), a @ b)
    assert counter.op_count == 0


def test_tracers_and_modes_see_a_call_that_has_run_before():
    a, b = whole(24, 128), whole(128, 16, seed=1)
    for _ in range(3):
        writing(a, b)
    torch.testing.assert_close(make_fx(writing)(a, b)(-a, b), writing(-a, b), rtol=0, atol=0)
    with FlopCounterMode(display=False) as counter:
        del counter.flop_registry[torch.ops.gemmsmith.product_out]  # As if the counter were older than the operator.
        writing(a, b)
    assert counter.get_total_flops() == 2 * (2 * 24 * 128 * 16)


def test_gradients_and_tangents_are_refused_rather_than_dropped():
    a, b = whole(24, 128), whole(128, 16)
    with forward_ad.dual_level(), pytest.raises(Error, match="has a tangent"):
        gemmsmith.matmul(forward_ad.make_dual(a, a), b)
    with pytest.raises(Exception, match="requires a gradient"):
        torch.compile(gemmsmith.matmul, backend="eager", fullgraph=True)(a.requires_grad_(), b)
