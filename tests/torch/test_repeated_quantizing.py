"""Quantisers that are remembered and replayed. The host's tensors take a GPU's way here, through the interpreter."""

import pytest
import torch
from support.devices import device_named
from torch.fx.experimental.proxy_tensor import make_fx

import gemmsmith
import gemmsmith.torch as gt
from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.dispatch import bound
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.operators import calls
from gemmsmith.api.quantization import blocks, on_device
from gemmsmith.torch.fp8 import fp8_linear

BLOCKS, SQUARES = "e4m3_1x128", "e4m3_128x128"


@pytest.fixture
def use_kernels(monkeypatch):
    """Gives the switch, so that a test can first get its answers from PyTorch's arithmetic."""
    ROUTINES.forget_sizes()

    def switch():
        ROUTINES.forget_sizes()
        monkeypatch.setattr(blocks, "_kernel_device", lambda *_: device_named("sm_90a"))

    yield switch
    ROUTINES.forget_sizes()


def arrays(x, format, axis):
    found = gemmsmith.quantize(x, format, axis=axis)
    return [part for each in (found if type(axis) is tuple else [found]) for part in (each.data, each.scales)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0)


def kinds():
    """Each differs from the first in one respect: shape, strides, type or alignment."""
    shifted = torch.randn(513)[1:].view(4, 128)
    return torch.randn(4, 128), torch.randn(5, 128), torch.randn(4, 256)[:, :128], torch.randn(4, 128).half(), shifted


def test_each_kind_of_tensor_has_its_own_quantizer(use_kernels, monkeypatch):
    rounds = [[(x, arrays(x, BLOCKS, -1)) for x in kinds()] for _ in range(2)]
    use_kernels()
    for cases in rounds:
        for x, expected in cases:
            assert bool(blocks.quantizer_for(x, BLOCKS, -1)) == (cases is rounds[1])
            assert_same(arrays(x, BLOCKS, -1), expected)
        monkeypatch.setattr(on_device, "_plan", None)
    x = torch.randn(4, 128)
    others = [(x.to("meta"), BLOCKS, -1), (x._neg_view(), BLOCKS, -1), (x.to_sparse(), BLOCKS, -1)]
    for other in (*others, (x, SQUARES, -1), (x, BLOCKS, -2), (x, BLOCKS, -1.0), (x, BLOCKS, (-1,))):
        assert blocks.quantizer_for(*other) is None


def test_a_format_with_no_scales_is_checked_every_time(use_kernels):
    use_kernels()
    gemmsmith.quantize(torch.ones(2, 16), "e2m1")
    with pytest.raises(gemmsmith.Error, match="not finite"):
        gemmsmith.quantize(torch.full((2, 16), torch.nan), "e2m1")


def test_a_remembered_quantizer_asks_for_the_stream_at_each_call(use_kernels, monkeypatch):
    streams, used = iter(range(1, 4)), []
    use_kernels()
    monkeypatch.setattr(bound, "HOST", None)
    monkeypatch.setattr(TORCH, "stream", lambda place: streams.__next__)
    monkeypatch.setattr(on_device, "_plan", on_device._plan.__wrapped__)  # Without its cache.
    monkeypatch.setattr(on_device, "_at_each", lambda *_: lambda addresses, scalars, stream: used.append(stream))
    for _ in range(3):
        gemmsmith.quantize(torch.ones(4, 128), BLOCKS)
    assert used == [1, 2, 3]


@pytest.mark.parametrize(
    ("format", "axis"), [(BLOCKS, -1), (SQUARES, -2), (BLOCKS, (-2, -1)), ("u4_1x128", -1)], ids=str
)
def test_a_graph_repeats_its_quantizer_with_the_strides_that_it_promised(format, axis, use_kernels, monkeypatch):
    graph = make_fx(lambda x: arrays(x, format, axis))(torch.randn(5, 136))
    cases = [(x, graph(x)) for x in [*torch.randn(3, 5, 136), torch.randn(5, 144)[:, :136]]]
    use_kernels()
    for position, (x, expected) in enumerate(cases):
        with monkeypatch.context() as patch:
            if position == 2:
                patch.setattr(calls, "_outcome", None)
            assert_same(actual := graph(x), expected)
        assert [each.stride() for each in actual] == [each.stride() for each in expected]


@pytest.mark.parametrize("is_column_major", [False, True])
def test_a_repeated_fp8_step_looks_nothing_up_and_uses_its_own_tensors(is_column_major, use_kernels, monkeypatch):
    def step(x, weight, bias, dy):
        y = fp8_linear(x, weight, bias).add_(1)  # Autograd refuses this on a view.
        return y, *torch.autograd.grad(y, (x, weight, bias), dy)

    def inputs():
        weight = torch.randn(128, 16).t() if is_column_major else torch.randn(16, 128)
        trained = torch.randn(2, 8, 128), weight, torch.randn(16)
        return *(each.requires_grad_() for each in trained), torch.randn(2, 8, 16)

    cases = [(given, step(*given)) for given in (inputs(), inputs())]
    use_kernels()
    for given, expected in cases:
        assert_same(actual := step(*given), expected)
        assert [each.stride() for each in actual] == [each.stride() for each in expected]
        monkeypatch.setattr(ROUTINES, "find", None)
        monkeypatch.setattr(gemmsmith, "matmul", None)


def test_a_gradient_that_must_be_copied_is_not_replayed(use_kernels):
    x, weight = torch.randn(2, 8, 128, requires_grad=True), torch.randn(16, 128)
    y = fp8_linear(x, weight)
    cases = [(dy, torch.autograd.grad(y, x, dy, retain_graph=True)) for dy in torch.randn(2, 8, 2, 16).transpose(1, 2)]
    use_kernels()
    for dy, expected in cases:
        assert_same(torch.autograd.grad(y, x, dy, retain_graph=True), expected)


def test_frozen_fp8_weights_are_replayed_too(use_kernels, monkeypatch):
    layer = gt.swap(
        torch.nn.Sequential(torch.nn.Linear(128, 16)).requires_grad_(False), weights=SQUARES, precision="fp8"
    )
    cases = [(x, layer(x)) for x in torch.randn(2, 2, 8, 128)]
    use_kernels()
    for x, expected in cases:
        assert_same([layer(x)], [expected])
        monkeypatch.setattr(gemmsmith, "quantize", None)
        monkeypatch.setattr(ROUTINES, "find", None)
