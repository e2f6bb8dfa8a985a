"""A pass is replayed from its second run on, so every case here runs more than once."""

import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional

import gemmsmith
import gemmsmith.torch as gt
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.quantization import reordered
from gemmsmith.torch.replay import Launcher, replayed

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def whole(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).float().requires_grad_()


def step(function, inputs, seed):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, seed)


def mlp(*inputs):
    return gt.mlp(*inputs, activation="relu")


def stock_mlp(x, w1, b1, w2, b2):
    return functional.linear(functional.linear(x, w1, b1).relu(), w2, b2)


@devices
def test_a_repeated_step_looks_nothing_up_and_uses_its_own_tensors(device, monkeypatch):
    runs = []
    for _ in range(3):
        inputs = [whole(*shape, device=device) for shape in ((2, 8, 16), (16, 16), (16,), (16, 16), (16,))]
        seed = whole(2, 8, 16, device=device).detach()
        runs.append((step(mlp, inputs, seed), step(stock_mlp, inputs, seed)))
        monkeypatch.setattr(ROUTINES, "find", None)
        monkeypatch.setattr(gemmsmith, "matmul", None)
    for actual, expected in runs:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@devices
def test_shared_shifted_and_copied_tensors_are_not_mistaken_for_others(device):
    def square():
        return whole(16, 16, device=device)

    tied, shifted = square(), whole(257, device=device)[1:].view(16, 16)
    cases = [(tied, tied), (square(), square()), (tied, tied), (shifted, square()), (square().T, square())]
    for inputs in cases * 2:
        for seed in (square().detach(), whole(16, device=device).detach().expand(16, 16)):
            actual, expected = (step(linear, inputs, seed) for linear in (gt.linear, functional.linear))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_second_derivative_reaches_x_through_autocast():
    def penalty(linear, x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            y = linear(x, weight)
        (first,) = torch.autograd.grad(y.float().square().sum(), weight, create_graph=True)
        return torch.autograd.grad(first.sum(), (x, weight))

    inputs = torch.eye(8).roll(1, 0).requires_grad_(), whole(8, 8)
    torch.testing.assert_close(penalty(gt.linear, *inputs), penalty(functional.linear, *inputs), rtol=0, atol=0)


def test_weights_that_a_call_decodes_are_not_mistaken_for_a_later_tensor(monkeypatch):
    """As a caching allocator does, this one hands a block out again as soon as its tensor has died."""
    block, owners = torch.zeros(8 * 32, dtype=torch.float16), []

    def allocate(shape):
        if owners and owners[-1]() is not None:
            return torch.zeros(shape, dtype=torch.float16)
        owners.append(weakref.ref(tensor := block.view(shape)))
        return tensor

    monkeypatch.setattr(reordered, "decoded", lambda q, _: allocate(q.shape).copy_(gemmsmith.dequantize(q)))
    monkeypatch.setattr(Launcher, "empty", lambda self, like, shape, dtype=None: allocate(shape))

    def run(on, dy, data, scales):
        hidden = on.matmul(dy, gemmsmith.Quantized(data, scales, "i4_1x32"))
        return [on.matmul(dy, hidden, out=on.empty(dy, (8, 32)))]

    for _ in range(2):
        dy, weights = whole(8, 8).detach().half(), whole(8, 32).detach().half()
        weights[:, 0] = 7  # Every scale is then 1.
        q = gemmsmith.quantize(weights, "i4_1x32")
        [found] = replayed(run, (dy, q.data, q.scales))
        torch.testing.assert_close(found.float(), dy.float() @ dy.float() @ weights.float(), rtol=0, atol=0)


def test_an_epilogue_with_a_zero_has_a_shortcut_that_tells_the_two_zeros_apart(monkeypatch):
    a = whole(8, 8).detach()

    def check(sign):
        found = gemmsmith.matmul(a, a.t(), epilogue=_signed, epilogue_args={"sign": sign})
        torch.testing.assert_close(found, torch.copysign(a @ a.t(), torch.tensor(sign)), rtol=0, atol=0)

    for sign in (0.0, 0.0, -0.0, -0.0):
        check(sign)
    monkeypatch.setattr(ROUTINES, "call", None)
    for sign in (0.0, -0.0):
        check(sign)


def _signed(acc, *, sign):
    return np.copysign(acc, sign)
