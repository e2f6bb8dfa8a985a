"""Quantised and prepacked weights in the layers, judged by PyTorch on the same values."""

import pytest
import torch
from torch.nn import functional

import gemmsmith
import gemmsmith.torch as gt
from gemmsmith.errors import InvalidInput


def whole(*shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def frozen(weight, format):
    """Return it in that format, or with none shuffled, and the tensor that it stands for."""
    if not format:
        return gemmsmith.prepack(weight, "gfx942"), weight
    quantized = gemmsmith.quantize(weight, format)
    return quantized, gemmsmith.dequantize(quantized).bfloat16()


def test_linear_takes_plain_weights_that_are_prepacked():
    def step(linear, weight):
        y = linear(x, weight)
        return y, *torch.autograd.grad(y.sum(), x)

    x, (weight, values) = whole(2, 2, 32).requires_grad_(), frozen(whole(32, 32), None)
    torch.testing.assert_close(step(gt.linear, weight), step(functional.linear, values), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["u4_1x128", None])
def test_torch_func_goes_through_a_layer_and_leaves_its_weight_usable(format):
    x, (weight, values) = whole(4, 32), frozen(whole(32, 32), format)
    found = torch.func.grad(lambda x: gt.matmul(x, weight.T).sum())(x)
    torch.testing.assert_close(found, values.float().sum(0).expand(4, 32).bfloat16())
    assert weight.T.data.data_ptr() == weight.data.data_ptr()


def test_functions_that_train_their_weights_name_a_frozen_one():
    x, (weight, values) = whole(4, 32), frozen(whole(32, 32), None)
    with pytest.raises(InvalidInput, match="weight2 is quantised or prepacked"):
        gt.mlp(x, values, None, weight, None, activation="relu")
    with pytest.raises(InvalidInput, match="prepack its transpose"):
        gt.linear(x, weight.T)
