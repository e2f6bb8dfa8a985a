"""`moe`, against a plain loop in float64."""

import functools

import pytest
import torch
from support.experts import assert_matches, gpt_oss_gate, layer_inputs, looped, swiglu, value_and_gradients
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith
from gemmsmith.errors import InvalidInput
from gemmsmith.torch import moe
from gemmsmith.torch.experts.gate_tracing import UNFUSABLE, traced_gate
from gemmsmith.torch.experts.tables import routed
from gemmsmith.torch.replay import Launcher

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"cpu": (12, 32, 16, 4, 2), "cuda": (700, 256, 128, 12, 4)}  # Tokens, d, n, experts and k.
BF16 = torch.bfloat16


def inputs_on(device, dtype=BF16, **options):
    return layer_inputs(*SIZES[device], dtype, device, **options)


def assert_as_looped(inputs, dtype=BF16, layer=moe, reference=looped, frozen=()):
    found = value_and_gradients(layer, inputs, frozen=frozen)
    assert_matches(found, value_and_gradients(reference, inputs, torch.float64, frozen), dtype)
    return found


def with_exact_preactivation(inputs):
    """A clamp's gradient jumps at its limit, so the kept pre-activation must not be rounded across it."""
    for name, step in (("x", 1), ("gate_up", 1 / 8), ("gate_up_bias", 1 / 8)):
        inputs[name] = (inputs[name] / step).round() * step
    return inputs


ROUTINGS = {
    "repeated indices": lambda index: index[:, :1].expand_as(index),
    "empty experts": lambda index: index // 2 * 2,
    "one takes everything": lambda index: torch.ones_like(index),
    "some skipped": lambda index: torch.where(index == 0, -1, torch.where(index == 1, 2**32 + 2, index)),
    "all skipped": lambda index: index + 1000,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_values_and_gradients(device, routing):
    inputs = inputs_on(device)
    assert_as_looped(inputs | {"top_k_index": ROUTINGS[routing](inputs["top_k_index"])})


@pytest.mark.parametrize("device", DEVICES)
def test_the_router_alone_is_trained(device):
    assert_as_looped(inputs_on(device), frozen=("x", "gate_up", "down"))


@pytest.mark.parametrize("device", DEVICES)
def test_no_tokens(device):
    found = assert_as_looped(layer_inputs(0, *SIZES[device][1:], BF16, device))
    assert found["y"].shape == (0, SIZES[device][1])


@pytest.mark.parametrize("device", DEVICES)
def test_the_gate_biases_and_stored_order_of_gpt_oss(device):
    inputs = with_exact_preactivation(inputs_on(device, torch.float16, biased=True))
    inputs |= {name: inputs[name].mT.contiguous().mT for name in ("gate_up", "down")}
    inputs |= {"top_k_index": inputs["top_k_index"].int() - 1, "top_k_weights": inputs["top_k_weights"].float()}
    assert traced_gate(gpt_oss_gate, 32, 16) != UNFUSABLE
    found = assert_as_looped(inputs | {"activation": gpt_oss_gate}, torch.float16)
    assert found["gate_up"].stride() == inputs["gate_up"].stride()


@pytest.mark.parametrize("device", DEVICES)
def test_alternating_columns_with_frozen_experts(device):
    layer = functools.partial(moe, activation="gelu_tanh", alternating=True)
    gate = functools.partial(looped, activation=lambda z: functional.gelu(z[:, ::2], approximate="tanh") * z[:, 1::2])
    assert_as_looped(inputs_on(device), layer=layer, reference=gate, frozen=("gate_up", "down"))


def every_rule(z):
    gate, up = z.view(len(z), 2, -1).unbind(1)
    return (1 - gate.tanh()) * (-up.abs()).exp() / (2 + gate.square()) - functional.gelu(up).clamp_min(-1) + up.relu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("gate", "is_whole", "is_fused"),
    [
        (every_rule, False, True),
        (lambda z: functional.silu(z) ** 2, True, True),
        (lambda z: swiglu(z).softmax(-1), False, False),
    ],
)
def test_a_users_gate_function(device, gate, is_whole, is_fused):
    width = SIZES[device][2]
    columns = width if is_whole else 2 * width
    assert (traced_gate(gate, columns, width) != UNFUSABLE) == is_fused
    inputs = inputs_on(device, torch.float16, columns=columns) | {"activation": gate}
    inputs["top_k_index"][0] = 99
    assert_as_looped(inputs, torch.float16, frozen=("down",))


def test_functions_that_have_no_steps():
    learned = torch.ones(4)
    for gate in (
        lambda z: swiglu(z) * learned,
        lambda z: z[:, :4] * z[:, 1::2],
        lambda z: z[:, 1:5].sigmoid(),
        lambda z: swiglu(z.flip(0)),
        lambda z: swiglu(z).detach() * 2,
        lambda z: swiglu(z).mul_(2),
        lambda z: swiglu(z) * z.max().item(),
    ):
        assert traced_gate(gate, 8, 4) == UNFUSABLE


@pytest.mark.parametrize(
    ("device", "format", "tokens"),
    [
        ("cpu", "mxfp4", 6),
        *(
            pytest.param("cuda", format, tokens, marks=pytest.mark.gpu)
            for format in ("mxfp4", "u4_1x128", "nvfp4", "e4m3_128x128")
            for tokens in (6, 700)
        ),
    ],
)
def test_frozen_quantized_experts(device, format, tokens):
    inputs = layer_inputs(tokens, *((64, 32, 3, 2) if device == "cpu" else SIZES[device][1:]), BF16, device)
    quantized = {name: gemmsmith.quantize(inputs[name], format) for name in ("gate_up", "down")}
    plain = {name: gemmsmith.dequantize(each) for name, each in quantized.items()}
    quantized["down"] = gemmsmith.prepack(quantized["down"])
    expected = value_and_gradients(looped, inputs | plain, torch.float64, frozen=tuple(plain))
    assert_matches(value_and_gradients(moe, inputs | quantized), expected, BF16)


def test_plain_experts_that_are_prepacked():
    inputs = inputs_on("cpu")
    packed = {"gate_up": gemmsmith.prepack(inputs["gate_up"], "gfx942")}
    expected = value_and_gradients(looped, inputs, torch.float64, frozen=tuple(packed))
    assert_matches(value_and_gradients(moe, inputs | packed), expected, BF16)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_autocast_gives_gradients_in_the_types_of_the_parameters(device):
    inputs = {name: each.float() if each.is_floating_point() else each for name, each in inputs_on(device).items()}
    found = assert_as_looped(inputs, layer=torch.autocast(device, BF16)(moe))
    assert found["y"].dtype == BF16
    assert found["gate_up"].dtype == found["x"].dtype == torch.float32


@pytest.mark.parametrize("device", DEVICES)
def test_it_keeps_only_its_inputs_and_the_preactivation(device):
    inputs, saved = inputs_on(device), []
    for each in inputs.values():
        each.requires_grad_(each.is_floating_point())
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        moe(**inputs)
    tokens, _, n, _, k = SIZES[device]
    given = {each.data_ptr() for each in inputs.values()}
    assert [each.shape for each in saved if each.data_ptr() not in given] == [(tokens * k, 2 * n)]


@pytest.mark.parametrize(
    ("device", "activation"), [("cpu", swiglu), pytest.param("cuda", "silu", marks=pytest.mark.gpu)]
)
def test_it_compiles_whole_with_leading_axes(device, activation):
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True, dynamic=True)

    def layer(x, top_k_index, top_k_weights, **rest):
        x, index, weights = (each.unflatten(0, (2, -1)) for each in (x, top_k_index, top_k_weights))
        return compiled(x, rest["gate_up"], rest["down"], index, weights, activation).flatten(0, 1)

    assert_as_looped(inputs_on(device), layer=layer)


def test_its_flops_are_counted():
    tokens, d, n, _, k = SIZES["cpu"]
    with FlopCounterMode(display=False) as counter:
        value_and_gradients(moe, {name: each.to("meta") for name, each in inputs_on("cpu").items()})
    assert counter.get_total_flops() == 3 * 6 * tokens * k * n * d


def test_second_derivatives():
    def curvature(layer, dtype):
        inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs_on("cpu").items()}
        x = inputs["x"].requires_grad_()
        (slope,) = torch.autograd.grad(layer(**inputs).sum(), x, create_graph=True)
        return {"x": torch.autograd.grad(slope.sum(), x)[0]}

    assert_matches(curvature(moe, torch.float16), curvature(looped, torch.float64), torch.float16)


@pytest.mark.gpu
def test_a_graph_repeats_the_bits_and_follows_new_routing():
    inputs, stream, graph = inputs_on("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    leaves = [each.requires_grad_() for each in inputs.values() if each.is_floating_point()]

    def step():
        y = moe(**inputs)
        return y.detach(), *torch.autograd.grad(y.square().sum(), leaves)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        inputs["top_k_index"].add_(5).remainder_(SIZES["cuda"][3] + 1)
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize(
    ("device", "choices", "experts"),
    [
        ("cpu", 150, 300),
        *(pytest.param("cuda", *sizes, marks=pytest.mark.gpu) for sizes in ((6, 2), (3 * 2**17 + 3, 513))),
    ],
)
def test_routing_is_a_stable_sort(device, choices, experts):
    index = torch.randint(-1, experts + 2, (choices // 3, 3), generator=torch.Generator().manual_seed(0)).to(device)
    weights = torch.rand(index.shape, device=device)
    tables = routed(Launcher(None), index, experts, weights)
    keys, order = torch.where(index < 0, experts, index).flatten().sort(stable=True)
    order = order[keys < experts]
    positions = torch.full((choices,), -1, device=device).index_put((order,), torch.arange(len(order), device=device))
    assert tables.offsets.tolist() == torch.bincount(keys, minlength=experts)[:experts].cumsum(0).tolist()
    assert torch.equal(tables.positions.long(), positions)
    assert torch.equal(tables.tokens[: len(order)].long(), order // 3)
    assert torch.equal(tables.weights[: len(order)], weights.flatten()[order])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :8], r"x has shape \(12, 8\), but gate_up"),
        ("x", lambda x: x.half(), "x is torch.float16 but gate_up is torch.bfloat16"),
        ("down", lambda w: w[..., :8], "gate_up has shape .* needs 16 rows"),
        ("gate_up", lambda w: w.to(torch.float8_e4m3fn), "gate_up is torch.float8_e4m3fn.*Quantized"),
        ("down", lambda w: w[:3], "the same E experts"),
        ("down", lambda w: w.to("meta"), "down is on meta"),
        ("down", lambda w: None, "down must be a tensor"),
        ("top_k_index", lambda index: index.float(), "top_k_index must be a tensor of int32 or int64"),
        ("top_k_index", lambda index: index[:5], "top_k_index has shape"),
        ("top_k_weights", lambda weights: weights[:, :1], "top_k_weights has shape"),
        ("down_bias", lambda bias: bias[0], r"down_bias has shape \(32,\); it must be \(4, 32\)"),
        ("activation", lambda _: "swish", "activation"),
    ],
)
def test_arrays_that_disagree_are_refused_by_name(name, change, message):
    inputs = inputs_on("cpu", biased=True)
    with pytest.raises(InvalidInput, match=message):
        moe(**inputs | {name: change(inputs.get(name))})
