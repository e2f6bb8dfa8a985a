"""`gated_mlp` and `linear_cross_entropy`, against PyTorch's own functions in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import gemmsmith.torch
from gemmsmith.errors import InvalidInput
from gemmsmith.torch import cross_entropy
from gemmsmith.torch.passes import ACTIVATIONS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def drawn(device, dtype, *shapes):
    chance = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=chance) * shape[-1] ** -0.25 for shape in shapes)
    return [each.to(device, dtype).requires_grad_() for each in values]


def assert_alike(ours, stock, inputs, tolerance):
    """The results and every gradient, each relative to its largest value."""
    wide = [each.detach().double().requires_grad_(each.requires_grad) for each in inputs]
    results = ours(*inputs), stock(*wide)
    weights = torch.linspace(0.5, 2, results[0].numel(), device=inputs[0].device).view(results[0].shape)
    found, wanted = (
        (result, *torch.autograd.grad((result * weights).sum(), [each for each in given if each.requires_grad]))
        for result, given in zip(results, (inputs, wide), strict=True)
    )
    for each, exact in zip(found, wanted, strict=True):
        assert each.shape == exact.shape
        assert (each - exact).abs().max() <= tolerance * exact.abs().max()
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("activation", "is_one_weight"), [("silu", False), ("gelu_tanh", True)])
def test_gated_mlp(device, activation, is_one_weight):
    def weights(first, second):
        return first.chunk(2) if is_one_weight else (first, second)

    def ours(x, first, second, down, residual):
        with torch.autocast(device, torch.bfloat16):
            return gemmsmith.torch.gated_mlp(x, *weights(first, second), down, activation, residual=residual)

    def stock(x, first, second, down, residual):
        gate, up = weights(first, second)
        return (ACTIVATIONS[activation].function(x @ gate.T) * (x @ up.T)) @ down.T + residual

    inputs = drawn(device, torch.float32, (2, 3, 16), (24 * (1 + is_one_weight), 16), (24, 16), (16, 24), (2, 3, 16))
    inputs[2].requires_grad_(not is_one_weight)
    for _ in range(1 if is_one_weight else 2):  # The second is replayed.
        assert {each.dtype for each in assert_alike(ours, stock, inputs, ROUNDING[torch.bfloat16])} == {torch.float32}


def test_a_gated_mlp_with_no_hidden_units_gives_its_residual():
    x, residual = drawn("cpu", torch.float32, (2, 8), (2, 8))
    y = gemmsmith.torch.gated_mlp(x, torch.ones(0, 8), torch.ones(0, 8), torch.ones(8, 0), residual=residual)
    assert torch.equal(y, residual)
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.parametrize("shapes", [((), (4, 8), (8, 4)), ((2, 8), (8,), (8, 4)), ((2, 8), (4, 8), (4,))])
def test_a_gated_mlp_names_the_shapes_that_it_takes(shapes):
    x, gate, down = map(torch.ones, shapes)
    with pytest.raises(InvalidInput, match="must have shapes"):
        gemmsmith.torch.gated_mlp(x, gate, gate, down)


def stock_loss(x, weight, bias, target, soft_cap=None, **options):
    logits = functional.linear(x, weight, bias).flatten(0, -2)
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    loss = functional.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "scale", "options"),
    [
        (torch.bfloat16, 1, {}),
        (torch.bfloat16, 200, {"reduction": "none"}),  # Losses of hundreds, whose exponentials would overflow.
        (torch.float32, 1, {"label_smoothing": 0.1, "reduction": "sum"}),
        (torch.float64, 4, {"soft_cap": 2.0}),
        (torch.float16, 4, {"label_smoothing": 0.2, "soft_cap": 3.0}),
    ],
    ids=str,
)
def test_linear_cross_entropy_in_three_chunks(device, dtype, scale, options, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_STEP", 4)
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 0)
    x, weight, bias = drawn(device, dtype, (2, 6, 4), (21, 4), (21,))
    target = torch.tensor([[3, 20, -100, 0, 7, 7], [-100, 1, 19, 4, 2, 11]], device=device)

    def ours(x, weight, bias):
        loss = gemmsmith.torch.linear_cross_entropy(x, weight, target, bias, **options)
        return loss.mul_(1)  # Autograd refuses this on a view.

    inputs = [(x.detach() * scale).requires_grad_(), weight, bias]
    loss, *_ = assert_alike(ours, lambda *given: stock_loss(*given, target, **options), inputs, ROUNDING[dtype])
    assert loss.dtype is torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_a_repeated_loss_follows_its_new_values(device):
    """There are more tokens than a work-group has threads, and the last call has losses that overflow at first."""
    x, weight, bias = drawn(device, torch.bfloat16, (1, 320, 8), (24, 8), (24,))
    for seed, scale in enumerate((1, 2, 200)):
        target = torch.randint(24, (1, 320), generator=torch.Generator().manual_seed(seed)).to(device)
        ours = partial(gemmsmith.torch.linear_cross_entropy, target=target, ignore_index=seed)
        stock = partial(stock_loss, target=target, ignore_index=seed)
        inputs = [(x.detach() * scale).requires_grad_(), weight, bias]
        assert_alike(lambda x, weight, bias, ours=ours: ours(x, weight, bias=bias), stock, inputs, ROUNDING[x.dtype])


@pytest.mark.parametrize("device", DEVICES)
def test_a_mean_over_no_token_is_nan_and_has_no_gradient(device):
    x, weight = drawn(device, torch.float64, (3, 8), (5, 8))
    loss = gemmsmith.torch.linear_cross_entropy(x, weight, torch.full((3,), -100, device=device))
    assert loss.isnan()
    assert not any(each.any() for each in torch.autograd.grad(loss, (x, weight)))


def test_what_the_loss_keeps_does_not_grow_with_the_logits():
    def kept_bytes(tokens):
        sizes, target = [], torch.empty(tokens, dtype=torch.long, device="meta")
        x, weight = (torch.empty(rows, 64, device="meta", requires_grad=True) for rows in (tokens, 2**17))
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), lambda each: each):
            gemmsmith.torch.linear_cross_entropy(x, weight, target)
        return sum(sizes)

    assert 0 < kept_bytes(2**16) - kept_bytes(2**15) < 2**15 * 1024  # A token's logits would be half a mebibyte.


@pytest.mark.parametrize(("classes", "depth"), [(128256, 2048), (50304, 768)])
def test_no_chunk_holds_half_of_the_logits(classes, depth):
    weight = torch.empty(classes, depth, dtype=torch.bfloat16, device="meta")
    first = cross_entropy._first_rows(8192, weight, "mean")
    assert (first, cross_entropy._later_chunks(first, 8192, weight)) == (1536, [slice(1536, 5120), slice(5120, 8192)])


def test_both_layers_compile_as_one_graph():
    def model(x, gate, up, down, head):
        return gemmsmith.torch.linear_cross_entropy(gemmsmith.torch.gated_mlp(x, gate, up, down), head, target)

    def stock(x, gate, up, down, head):
        return stock_loss((functional.silu(x @ gate.T) * (x @ up.T)) @ down.T, head, None, target)

    target, inputs = (
        torch.tensor([3, 20, -100, 0]),
        drawn("cpu", torch.bfloat16, (4, 16), (24, 16), (24, 16), (16, 24), (21, 16)),
    )
    assert_alike(torch.compile(model, backend="aot_eager", fullgraph=True), stock, inputs, 2 * ROUNDING[torch.bfloat16])


def test_a_target_out_of_range_is_refused_on_the_cpu():
    with pytest.raises(InvalidInput, match="target holds 5, but the classes run from 0 to 4"):
        gemmsmith.torch.linear_cross_entropy(torch.ones(2, 8), torch.ones(5, 8), torch.tensor([1, 5]))


@pytest.mark.gpu
def test_a_target_out_of_range_gives_nan_on_a_gpu():
    x, weight, target = torch.ones(2, 8).cuda(), torch.ones(5, 8).cuda(), torch.tensor([1, 2**40]).cuda()
    assert gemmsmith.torch.linear_cross_entropy(x, weight, target, reduction="none").isnan().tolist() == [False, True]
