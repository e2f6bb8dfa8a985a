import functools

import pytest
import torch
from torch.nn import functional

import gemmsmith.torch as gt
from gemmsmith.errors import Error
from gemmsmith.torch import passes

STOCK = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
MLP_SHAPES = (2, 2, 4), (6, 4), (6,), (2, 6), (2,)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, stock, inputs):
    actual, expected = ours(*inputs), stock(*inputs)
    torch.testing.assert_close(actual, expected)
    wanted, seed = [each for each in inputs if each.requires_grad], torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(actual, wanted, seed), torch.autograd.grad(expected, wanted, seed))


def stock_mlp(x, w1, b1, w2, b2, activation="silu"):
    return functional.linear(STOCK[activation](functional.linear(x, w1, b1)), w2, b2)


@devices
def test_linear_passes_gradcheck(device):
    assert torch.autograd.gradcheck(gt.linear, leaves((2, 2), (2, 2), (2,), device=device))


def test_matmul_passes_gradcheck():
    assert torch.autograd.gradcheck(gt.matmul, leaves((2, 2), (2, 2)))


def test_mlp_passes_gradgradcheck():
    mlp, inputs = functools.partial(gt.mlp, activation="silu"), leaves(*MLP_SHAPES)
    assert torch.autograd.gradgradcheck(mlp, inputs, fast_mode=True)


@pytest.mark.parametrize("activation", STOCK)
def test_fused_activations_match_pytorch(activation):
    inputs = leaves(*MLP_SHAPES)
    ours, stock = (functools.partial(each, activation=activation) for each in (gt.mlp, stock_mlp))
    assert_same_with_gradients(ours, stock, inputs)
    one_layer = functools.partial(gt.linear, activation=activation)
    assert_same_with_gradients(one_layer, lambda *each: STOCK[activation](functional.linear(*each)), inputs[:3])


@pytest.mark.parametrize("trained", range(5))
def test_any_one_input_may_be_all_that_trains(trained):
    inputs = [each.requires_grad_(index == trained) for index, each in enumerate(leaves(*MLP_SHAPES))]
    assert_same_with_gradients(functools.partial(gt.mlp, activation="silu"), stock_mlp, inputs)


@pytest.mark.parametrize(
    "shapes", [((4,), (2, 4)), ((0, 4), (2, 4)), ((2, 0), (2, 0)), ((2, 4), (19, 4)), ((2, 1, 2, 4), (2, 4))], ids=str
)
def test_linear_takes_every_shape_that_pytorch_does(shapes):
    assert_same_with_gradients(gt.linear, functional.linear, leaves(*shapes, shapes[1][:1]))


@pytest.mark.parametrize(
    "shapes",
    [((4,), (4,)), ((4,), (3, 4, 2)), ((3, 2, 4), (4,)), ((3, 2, 4), (4, 2)), ((2, 1, 2, 4), (3, 4, 2))],
    ids=str,
)
def test_matmul_broadcasts_as_pytorch_does(shapes):
    assert_same_with_gradients(gt.matmul, torch.matmul, leaves(*shapes))


def test_complex_gradients_are_conjugated():
    x, weight, bias = leaves((2, 4), (2, 4), (2,), dtype=torch.complex64)
    assert_same_with_gradients(gt.linear, functional.linear, (x, weight, bias))
    assert_same_with_gradients(lambda a, b: gt.matmul(a, b.T), lambda a, b: a @ b.T, (x, weight))


def test_a_second_derivative_counts_a_tied_weight_once_for_each_use():
    def penalty(linear, x, weight):
        return torch.autograd.grad(linear(linear(x, weight), weight).square().sum(), weight, create_graph=True)[0]

    ours, stock = (functools.partial(penalty, linear) for linear in (gt.linear, functional.linear))
    assert_same_with_gradients(ours, stock, leaves((2, 4), (4, 4)))


def test_the_result_may_be_changed_in_place():
    inputs = leaves((2, 2, 4), (2, 4))
    assert_same_with_gradients(lambda *x: gt.linear(*x).relu_(), lambda *x: functional.linear(*x).relu_(), inputs)


@devices
def test_the_operators_pass_opcheck(device):
    x, w1, b1, w2, b2 = leaves(*MLP_SHAPES, device=device)
    torch.library.opcheck(torch.ops.gemmsmith.matmul, (x, w1.detach().T.requires_grad_()))
    torch.library.opcheck(torch.ops.gemmsmith.layers, (x, w1, b1, None, None, None, True))
    torch.library.opcheck(torch.ops.gemmsmith.layers, (x, w1, b1, w2, b2, "silu", True))
    inputs = [each.detach() for each in (x, w1, b1)]
    arguments = torch.ones(2, 2, 6).to(x.detach()), [*inputs, None, None], [], None, [True] * 3 + [False] * 2
    torch.library.opcheck(torch.ops.gemmsmith.layers_backward, arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: gt.linear(x, w, x), r"shape \(2,\)"),
        (lambda x, w: gt.linear(x, w[0]), r"\(out, in\)"),
        (lambda x, w: gt.linear(x, w.T), "4"),
        (lambda x, w: gt.linear(x, w.bfloat16()), "convert"),
        (lambda x, w: gt.linear(x, w.to("meta")), "meta"),
        (lambda x, w: gt.linear(x.to("meta"), w), "one device"),
        (lambda x, w: gt.linear(x.to("meta"), w.T.to("meta")), "cannot take 4 features"),
        (lambda x, w: gt.linear(x.numpy(), w), "must be a tensor"),
        (lambda x, w: gt.linear(x, w, activation="glu"), "did you mean 'gelu'"),
        (lambda x, w: gt.matmul(x.to(torch.int8), w.T.to(torch.int8)), "gemmsmith.matmul"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(call, message):
    with pytest.raises(Error, match=message):
        call(torch.ones(3, 4), torch.ones(2, 4))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_linear_adds_a_residual_last(activation):
    def stock(x, weight, bias, residual):
        return STOCK.get(activation, torch.clone)(functional.linear(x, weight, bias)) + residual

    def ours(x, weight, bias, residual):
        return gt.linear(x, weight, bias, activation=activation, residual=residual)

    assert_same_with_gradients(ours, stock, leaves(*MLP_SHAPES[:3], (2, 2, 6)))


def test_a_transposed_weights_gradient_is_written_in_its_own_order():
    x, weight, bias = leaves((2, 2, 4), (4, 6), (6,))
    assert_same_with_gradients(lambda x, w, b: gt.linear(x, w.T, b), lambda x, w, b: x @ w + b, (x, weight, bias))
    assert torch.autograd.grad(gt.linear(x, weight.T, bias).sum(), weight)[0].is_contiguous()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("product", [gt.linear, lambda x, weight: gt.matmul(x, weight.T)])
def test_a_frozen_layer_does_not_keep_its_input(product, create_graph):
    x, weight = leaves((2, 2, 4), (6, 4))
    y = product(overwritten := x * 1, weight.detach())
    overwritten.zero_()
    (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=create_graph)
    torch.testing.assert_close(gradient, 2 * x @ weight.T @ weight)


def test_a_tall_layers_bias_gradient_is_summed_apart(monkeypatch):
    monkeypatch.setattr(passes, "MOST_SUMMED_ROWS", 3)
    for _ in range(2):  # The second pass is replayed, but for that sum.
        inputs = leaves((5, 4), *MLP_SHAPES[1:])
        assert_same_with_gradients(functools.partial(gt.mlp, activation="silu"), stock_mlp, inputs)
