"""`weights=` and `precision="fp8"`. Each is judged by stock PyTorch on the same rounded values."""

import copy
import pickle

import pytest
import torch
from support.models import relative_error, step, tiny
from torch import nn

import gemmsmith
import gemmsmith.torch as gt
from gemmsmith.errors import Error

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
BLOCKS, SQUARES = "e4m3_1x128", "e4m3_128x128"


def rounded(x, format, axis=-1):
    return gemmsmith.dequantize(gemmsmith.quantize(x, format, axis=axis))


def frozen_pair(format, device="cpu", dtype=torch.bfloat16, **options):
    """A stock layer that holds the rounded weight, and ours."""
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(128, 16)).to(device, dtype)
    stock[0].weight.requires_grad_(False)
    ours = gt.swap(copy.deepcopy(stock), weights=format, **options)
    stock[0].weight.copy_(rounded(stock[0].weight, format))
    return stock, ours, torch.randn(2, 8, 128, device=device, dtype=dtype, requires_grad=True)


def with_gradients(model, x):
    y = model(x).mul_(1)  # Autograd refuses this on a view.
    trained = [x, *(each for each in model.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y, trained, torch.ones_like(y).tril())


def assert_near(actual, expected, tolerance):
    assert all(relative_error(*both) < tolerance for both in zip(actual, expected, strict=True))


@devices
@pytest.mark.parametrize(
    ("format", "dtype"), [("i4_1x128", torch.bfloat16), ("u4_1x128", torch.float32), ("nvfp4", torch.bfloat16)], ids=str
)
def test_a_quantised_layer_has_gradients_for_its_input_and_bias(format, dtype, device):
    stock, ours, x = frozen_pair(format, device, dtype)
    assert_near(with_gradients(ours, x), with_gradients(stock, x), 2**-7)
    assert sum(each.nbytes for each in ours.buffers()) < 0.6 * stock[0].weight.numel()


def test_linear_takes_a_quantised_weight_and_compiles():
    stock, _, x = frozen_pair("i4_1x128")
    weight = gemmsmith.quantize(stock[0].weight, "i4_1x128")
    compiled = torch.compile(lambda x: gt.matmul(x, weight.T) + stock[0].bias, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(x), stock(x)) < 2**-7


@devices
def test_quantised_state_survives_saving_casting_and_moving(device):
    stock, ours, x = frozen_pair("i4_1x128", device)
    expected, other = ours(x), gt.swap(nn.Sequential(nn.Linear(128, 16)).to(x).eval(), weights="i4_1x128")
    assert ours.state_dict()["0.weight"].equal(
        frozen_pair("i4_1x128")[1].to(device).cpu().state_dict()["0.weight"].to(device)
    )
    other.load_state_dict(ours.state_dict())
    assert other(x).equal(expected)
    assert pickle.loads(pickle.dumps(ours)).float().cpu().to(device).bfloat16()(x).equal(expected)
    stock[0].weight.neg_()
    other.load_state_dict(stock.state_dict())
    assert relative_error(other(x), stock(x)) < 0.15
    with pytest.raises(RuntimeError, match="its shape is"):
        other.load_state_dict(nn.Sequential(nn.Linear(256, 16)).state_dict())


@pytest.mark.parametrize("is_swapped_first", [False, True])
def test_lora_trains_over_quantised_weights(is_swapped_first):
    peft = pytest.importorskip("peft")
    stock, ours, inputs = tiny("gpt2" if is_swapped_first else "llama")
    names = "c_fc" if is_swapped_first else "up_proj"

    def adapted(model, is_transposed):
        torch.manual_seed(1)
        settings = peft.LoraConfig(r=8, target_modules=[names], init_lora_weights=False, fan_in_fan_out=is_transposed)
        return peft.get_peft_model(model, settings)

    if is_swapped_first:
        ours = adapted(gt.swap(ours.requires_grad_(False), weights="i8_row"), False)
    else:
        ours = gt.swap(adapted(ours, False), weights="i8_row")
    assert any(each.dtype == torch.int8 for each in ours.buffers())
    assert_near(step(ours, inputs), step(adapted(stock, is_swapped_first), inputs), 0.05)
    with pytest.raises(RuntimeError, match="shape"):
        ours.merge_and_unload()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "i4_1x128"}, "has none"),
        ({"weights": "int4"}, "unknown format"),
        ({"precision": "fp4"}, "did you mean 'fp8'"),
        ({"precision": "fp8", "weights": "i4_1x128"}, SQUARES),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_changes(options, message):
    model = nn.Sequential(nn.Linear(128, 16))
    with pytest.raises(Error, match=message):
        gt.swap(model, **options)
    assert type(model[0]) is nn.Linear


@devices
@pytest.mark.parametrize("is_compiled", [False, True])
def test_all_three_fp8_products_are_of_block_scaled_values(is_compiled, device):
    torch.manual_seed(0)
    layer = gt.swap(nn.Linear(128, 16, device=device), precision="fp8")
    x, dy = torch.randn(2, 8, 128, device=device, requires_grad=True), torch.randn(16, 16, device=device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    y = (torch.compile(layer, fullgraph=True, backend=backend) if is_compiled else layer)(x)
    actual = y.view(16, 16), *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy.view_as(y))
    rows, weight = x.view(16, 128), rounded(layer.weight, SQUARES)
    expected = (
        rounded(rows, BLOCKS) @ weight.T + layer.bias,
        (rounded(dy, BLOCKS) @ weight).view_as(x),
        rounded(dy, BLOCKS, -2).T @ rounded(rows, SQUARES, -2),
        dy.sum(0),
    )
    assert_near(actual, expected, 1e-3)  # Rounding to fp8 itself moves them by 3e-2.


@devices
def test_fp8_serves_from_weights_that_are_stored_so(device):
    stock, ours, x = frozen_pair(SQUARES, device, torch.float32, precision="fp8")
    x = rounded(x, BLOCKS).requires_grad_()
    assert_near(with_gradients(ours, x), with_gradients(stock, x), 1e-3)


def test_no_block_is_fused_through_an_fp8_layer():
    stock, ours, _ = tiny("gpt2")
    x, block = torch.randn(16, 16), gt.swap(ours, precision="fp8").transformer.h[0].mlp
    assert 0.01 < relative_error(block(x), stock.transformer.h[0].mlp(x)) < 0.15
