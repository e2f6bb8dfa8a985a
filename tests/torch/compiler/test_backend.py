"""The back end. Inductor's C++ takes long to build, so on the CPU cases stop at AOTAutograd, after our rewriting."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from support.models import relative_error, step, tiny
from support.operators import profiled
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gemmsmith.torch.compiler.backend import backend, take_over

STOCK_PRODUCTS = {"aten::mm", "aten::addmm"}


def without_inductor(module, inputs):
    return take_over(module, inputs, torch._dynamo.lookup_backend("aot_eager"))


def declared():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    return EntryPoint("gemmsmith", project["entry-points"]["torch_dynamo_backends"]["gemmsmith"], "").load()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y, inputs, torch.ones_like(y).tril())


def block(x, w1, b1, w2, b2):
    return x + functional.dropout(functional.gelu(x @ w1.T + b1) @ w2 + b2, 0.0)


BLOCK = (2, 4, 8), (8, 8), 8, (8, 8), 8


def test_the_entry_point_hands_inductor_its_options_and_a_graph_with_the_whole_block_taken_over(monkeypatch):
    def compile_fx(module, inputs, config_patches, **_):
        assert config_patches == {"triton.cudagraphs": True}
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    inputs, compiled = leaves(*BLOCK), torch.compile(block, backend=declared(), fullgraph=True, mode="reduce-overhead")
    with_gradients(compiled, inputs)
    with profiled() as operators:
        actual = with_gradients(compiled, inputs)
    torch.testing.assert_close(actual, with_gradients(block, inputs), rtol=1e-4, atol=1e-4)
    assert operators["gemmsmith::layers_with_residual"] == operators["gemmsmith::layers_with_residual_backward"] == 1
    assert not operators.keys() & STOCK_PRODUCTS


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_runs_the_block_on_a_gpu(mode, monkeypatch):
    monkeypatch.setattr("gemmsmith.torch.compiler.profit.BLOCK_HOST_TIME", (0, 0))  # So that a small one is taken.
    inputs = [
        (each.detach() / 8).cuda().bfloat16().requires_grad_()
        for each in leaves((4096, 64), (64, 64), 64, (64, 64), 64)
    ]
    compiled = torch.compile(block, backend=backend, fullgraph=True, mode=mode)
    with profiled() as operators:
        with_gradients(compiled, inputs)
    assert operators["gemmsmith::layers_with_residual_backward"]
    expected = with_gradients(block, [each.double() for each in inputs])
    for _ in range(3):
        y, gradients = with_gradients(compiled, inputs)
        assert all(
            relative_error(*both) < 2**-7 for both in zip((y, *gradients), (expected[0], *expected[1]), strict=True)
        )


def under_autocast(*inputs):
    x, w1, b1, w2, b2 = inputs
    with torch.autocast("cpu", torch.bfloat16):
        return x + functional.linear(functional.linear(x, w1, b1).relu(), w2, b2)


def overwriting_its_input(x, w1, b1, w2, b2):
    x = x * 1
    z = functional.linear(x, w1.detach(), b1)
    x.mul_(2)
    return functional.linear(z.relu(), w2, b2) + x @ w1


@pytest.mark.parametrize(
    "function", [under_autocast, overwriting_its_input, lambda *each: checkpoint(block, *each, use_reentrant=False)]
)
def test_modes_side_effects_and_regions_keep_their_meaning(function):
    inputs = [each.detach().round().clamp(-1, 1).requires_grad_() for each in leaves(*BLOCK)]
    compiled = torch.compile(function, backend=without_inductor, fullgraph=True, dynamic=function is under_autocast)
    actual = with_gradients(compiled, inputs)
    torch.testing.assert_close(actual, with_gradients(function, inputs), rtol=1e-4, atol=1e-4)
    with profiled() as operators:
        with_gradients(compiled, inputs)
    assert not operators.keys() & STOCK_PRODUCTS


def test_a_large_product_on_the_cpu_stays_with_pytorch():
    with profiled() as operators:
        torch.compile(functional.linear, backend=without_inductor)(torch.ones(512, 512), torch.ones(512, 512))
    assert operators["aten::mm"]


def test_a_model_needs_no_swap():
    stock, ours, inputs = tiny("gpt2")
    compiled = torch.compile(ours, backend=without_inductor, fullgraph=True)
    assert all(relative_error(*both) < 1e-5 for both in zip(step(compiled, inputs), step(stock, inputs), strict=True))
    with profiled() as operators:
        step(compiled, inputs)
    assert not operators.keys() & STOCK_PRODUCTS
