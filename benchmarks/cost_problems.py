"""The problems on which the warp-specialised cost model is fitted and judged.

Short ones are plain products of any size. Long ones are what a training step launches: large products in the three
layouts, with the epilogues of layers, and groups of rows. They run on a throttled card, where other kernels win.
"""

import functools
import random
from dataclasses import replace

import ml_dtypes
import numpy as np

import gemmsmith
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.tuning.bench.suites import suite_rows

LONG_FLOPS = (2**34, 2**40)  # From about 30 microseconds to 1.6 ms.
MOST_BYTES = 1_500_000_000  # Of a long problem's tensors.
LINEAR_LAYERS = (  # Tokens, outputs and inputs.
    *((4096, outputs, 4096) for outputs in (1024, 4096, 14336, 128256)),
    (4096, 4096, 14336),
    (50432, 3072, 768),
    (50432, 768, 3072),
    (50432, 768, 768),
    (8192, 50304, 768),
)
WIDTHS = (768, 1024, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 9216, 11008, 14336, 28672)


def random_problems(seed, count):
    """M from 1 to 16384, and N and K from 256 to 16384 in multiples of 64, each uniform in its logarithm."""
    chance, problems = random.Random(seed), []
    while len(problems) < count:
        m, n, k = round(2 ** chance.uniform(0, 14)), *(64 * round(2 ** chance.uniform(2, 8)) for _ in "nk")
        if m * n * k <= 2**38:
            problems.append(dense_problem(m, n, k, BF16))
    return problems


def middling_problems(seed, count):
    """Products of a few rounds of tiles, where the fit of tiles to SMs decides. One in four is a weight gradient."""
    chance, problems = random.Random(f"middling {seed}"), []
    while len(problems) < count:
        m, n, k = round(2 ** chance.uniform(7, 13)), *(64 * round(2 ** chance.uniform(2.5, 8)) for _ in "nk")
        if len(problems) % 4 == 3:
            problem = dense_problem(m + -m % 64, n, k * chance.choice((1, 4)), BF16, layout="crr")
        else:
            problem = dense_problem(m, n, k, BF16)
        if 2**32 <= problem.flops <= 2**38 and m * n <= 2**23:
            problems.append(problem)
    return problems


def _zeros(*shape, dtype=ml_dtypes.bfloat16):
    return np.zeros(shape, dtype)


def _planned(a, b, **options):
    """Return the problem of a public call, whose sizes are then changed."""
    return gemmsmith.plan(a, b, target="sm_90a", device="emulator", **options)._prepared.problem


@functools.cache
def layer_products():
    """By name, a small problem of each kind that a layer launches."""
    from gemmsmith.torch.experts.gates import NAMED_GATES, gate_backward, gate_forward
    from gemmsmith.torch.gating import gated_gradients, gated_halves

    x, experts, silu = _zeros(256, 256), _zeros(2, 256, 256), {"activation": "silu"}
    groups = {"offsets": np.array([100, 256], np.int32)}
    gathered, gate = {**groups, "rows": np.arange(256, dtype=np.int32)}, {"gate": NAMED_GATES["silu", "halves"]}
    through = {"z": _zeros(256, 512), "weights": _zeros(256, 1, dtype=np.float32), "of_bias": None, "gives": "zhw"}

    def fused(function, **arguments):
        return {"epilogue": function, "epilogue_args": arguments, "out_dtype": x.dtype}

    return {
        "forward": dense_problem(256, 256, 256, BF16),
        "input gradient": dense_problem(256, 256, 256, BF16, layout="rrr"),
        "weight gradient": dense_problem(256, 256, 256, BF16, layout="crr"),
        "residual": dense_problem(256, 256, 256, BF16, epilogue=Epilogue(c=Tensor(BF16, "mn"))),
        "gelu": _planned(x, x.T, bias=x[0], activation="gelu_tanh", aux_out=x.copy()),
        "gelu gradient": _planned(x, x, activation="dgelu_tanh", aux=x),
        "swiglu": _planned(x, x.T, b_second=x.T, **fused(gated_halves, keeps=True, **silu)),
        "swiglu gradient": _planned(x, x, **fused(gated_gradients, gate=x, up=x, **silu)),
        "fp8": dense_problem(256, 256, 256, E4M3, out_dtype=BF16, scaling=("1x128", "128x128")),
        "experts down": _planned(x, experts.transpose(0, 2, 1), **groups),
        "experts input gradient": _planned(x, experts, **groups),
        "experts up": _planned(x, experts.transpose(0, 2, 1), **gathered, **fused(gate_forward, keeps=True, **gate)),
        "experts up, serving": _planned(
            x, experts.transpose(0, 2, 1), **gathered, **fused(gate_forward, keeps=False, **gate)
        ),
        "experts gate gradient": _planned(x, experts, **gathered, **fused(gate_backward, **gate, **through)),
        "experts down gradient": _planned(x.T, x, **gathered, rows_of="a"),
        "experts up gradient": _planned(x.T, x, **gathered, rows_of="b"),
    }


def layer_problem(name, m, n, k, groups=1):
    return replace(layer_products()[name], m=m, n=n, k=k, batch=groups).densely_packed()


def expert_problems(rows, width, hidden, groups):
    """By name, the products of one layer of experts."""
    sizes = {
        "experts up": (rows, 2 * hidden, width),
        "experts up, serving": (rows, 2 * hidden, width),
        "experts down": (rows, width, hidden),
        "experts gate gradient": (rows, hidden, width),
        "experts input gradient": (rows, width, 2 * hidden),
        "experts down gradient": (width, hidden, rows),
        "experts up gradient": (2 * hidden, width, rows),
    }
    return {name: layer_problem(name, *each, groups) for name, each in sizes.items()}


def _drawn_layer(chance):
    """The three plain products come three times as often as each other kind."""
    kinds = [name for name in layer_products() if not name.startswith("experts")]
    name = chance.choice([*kinds, *kinds[:3] * 2])
    tokens = chance.choice([2 ** chance.randint(10, 15), 64 * round(2 ** chance.uniform(4, 9.5))])
    outputs, inputs = chance.choice(WIDTHS), chance.choice(WIDTHS)
    return layer_problem(name, *((outputs, inputs, tokens) if name == "weight gradient" else (tokens, outputs, inputs)))


def _drawn_experts(chance):
    groups, width = 2 ** chance.randint(3, 8), chance.choice((1024, 1536, 2048, 2880, 4096, 7168))
    rows, hidden = groups * 64 * round(2 ** chance.uniform(0, 5.5)), chance.choice((256, 512, 768, 1024, 1408, 2048))
    return chance.choice([*expert_problems(rows, width, hidden, groups).values()])


def long_problems(seed, count):
    """Two in five are products of a layer of experts."""
    chance, problems = random.Random(seed), []
    while len(problems) < count:
        problem = _drawn_layer(chance) if len(problems) % 5 % 3 else _drawn_experts(chance)
        size = sum(tensor_bytes(problem, name) for name in problem.type.tensors)
        if LONG_FLOPS[0] <= problem.flops <= LONG_FLOPS[1] and size <= MOST_BYTES:
            problems.append(problem)
    return problems


def known_problems():
    """The suites' rows, and the products of Llama-8B's, ViT-B's and Qwen3-30B's layers."""
    known = [row.problem for row in suite_rows(["dense", "layouts", "fused", "fp8", "batched", "grouped"])]
    for tokens, outputs, inputs in LINEAR_LAYERS:
        known += [
            layer_problem("forward", tokens, outputs, inputs),
            layer_problem("input gradient", tokens, inputs, outputs),
            layer_problem("weight gradient", outputs, inputs, tokens),
        ]
    known += [layer_problem("swiglu", 4096, 28672, 4096), layer_problem("swiglu gradient", 4096, 14336, 4096)]
    known += [layer_problem(name, 4096, 4096, k) for name in ("residual", "fp8") for k in (4096, 14336)]
    for sizes in ((65536, 2048, 768, 128), (196608, 1536, 256, 128), (32768, 4096, 1024, 16)):
        known += expert_problems(*sizes).values()
    return list(dict.fromkeys(known))
