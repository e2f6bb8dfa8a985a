"""The back end's fused loss, judged by the same function run eagerly."""

import pytest
import torch
from support.models import relative_error
from support.operators import profiled
from torch.nn import functional

from gemmsmith.torch.compiler.backend import backend, take_over

FUSED = "gemmsmith::linear_cross_entropy"


def without_inductor(module, inputs):
    return take_over(module, inputs, torch._dynamo.lookup_backend("aot_eager"))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operands(tokens=4, features=8, classes=8):
    torch.manual_seed(0)
    shapes = (2, tokens, features), (classes, features), classes
    target = torch.randint(classes, (2, tokens))
    target[0, 1] = -100
    return [torch.randn(shape, requires_grad=True) for shape in shapes], target


def returning_logits(x, weight, bias, target):
    logits = functional.linear(x * 2, weight, bias)
    shifted = functional.pad(target, (0, 1), value=-100)[..., 1:].contiguous()
    return functional.cross_entropy(logits.float().view(-1, len(weight)), shifted.view(-1)), logits


def capped(x, weight, bias, target):
    logits = 3 * torch.tanh((x @ weight.T + bias) / 2)
    return functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none"), logits


def loss_alone(x, weight, bias, target):
    logits = functional.linear(x, weight, bias).view(-1, len(weight))
    return (functional.cross_entropy(logits, target.view(-1), reduction="sum"),)


def results_and_gradients(function, leaves, target, differentiated):
    results = function(*leaves, target)
    total = sum(each.float().square().sum() for each in results[:differentiated])
    return *results, *torch.autograd.grad(total, leaves)


@pytest.mark.parametrize("function", [returning_logits, capped, loss_alone])
def test_the_head_and_its_loss_are_fused_and_returned_logits_keep_their_gradient(function):
    leaves, target = operands()
    compiled = torch.compile(function, backend=without_inductor, fullgraph=True)
    for differentiated in (1, 2):
        actual, expected = (
            results_and_gradients(each, leaves, target, differentiated) for each in (compiled, function)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    with profiled() as operators:
        compiled(*leaves, target)[-1].add_(1)
    assert operators[FUSED] == 1


def test_two_heads_under_autocast_with_open_sizes_and_without_gradients():
    def function(x, weight, bias, target):
        with torch.autocast("cpu", torch.bfloat16):
            return *returning_logits(x, weight, bias, target), *returning_logits(x, weight.flip(0), bias, target)

    leaves, target = operands()
    compiled = torch.compile(function, backend=without_inductor, fullgraph=True, dynamic=True)
    results = [results_and_gradients(each, leaves, target, 4) for each in (compiled, function)]
    with torch.no_grad():
        results = [(*known, *each(*leaves, target)) for known, each in zip(results, (compiled, function), strict=True)]
        with profiled() as operators:
            compiled(*leaves, target)
    assert operators[FUSED] == 2
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) < 2**-6


def with_z_loss(logits, target):
    return functional.cross_entropy(logits, target) + logits.logsumexp(-1).mean(), logits


def returning_uncapped(logits, target):
    return functional.cross_entropy(logits.tanh(), target), logits


def writing_between(logits, target):
    target = target.clone()
    logits[:, 0] = 5
    return (functional.cross_entropy(logits, target),)


@pytest.mark.parametrize(
    "tail",
    [
        with_z_loss,
        returning_uncapped,
        writing_between,
        lambda logits, target: (functional.cross_entropy(2 / logits, target),),
        lambda logits, target: (functional.cross_entropy(logits.mul(other=2), target),),
        lambda logits, target: (functional.cross_entropy(logits.bfloat16().float(), target),),
        lambda logits, target: (functional.cross_entropy(logits, target, torch.arange(8.0)),),
        lambda logits, target: (functional.cross_entropy(logits.view(-1, 4), target.repeat(2) % 4),),
    ],
)
def test_any_other_loss_is_left_as_it_was_written(tail):
    def function(x, weight, bias, target):
        return tail(functional.linear(x.flatten(0, 1), weight, bias), target.flatten())

    def rewritten(module, inputs):
        take_over(module, inputs, lambda *_: None)
        assert any(node.target is functional.cross_entropy for node in module.graph.nodes)
        return lambda *_: [torch.ones(())] * 2

    leaves, target = operands()
    torch.compile(function, backend=rewritten, fullgraph=True)(*leaves, target)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_runs_the_loss_on_a_gpu(mode):
    leaves, target = operands(2048, 64, 50257)
    leaves, target = [(each.detach() / 4).cuda().bfloat16().requires_grad_() for each in leaves], target.cuda()
    compiled = torch.compile(returning_logits, backend=backend, fullgraph=True, mode=mode)
    with profiled() as operators:
        results_and_gradients(compiled, leaves, target, 1)
    assert operators[FUSED]
    for differentiated in (1, 2, 1):
        expected = results_and_gradients(returning_logits, [each.float() for each in leaves], target, differentiated)
        actual = results_and_gradients(compiled, leaves, target, differentiated)
        assert all(relative_error(*both) < 2**-7 for both in zip(actual, expected, strict=True))
