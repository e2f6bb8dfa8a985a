"""A new size takes a table and formulas, and gives just what lowering, selecting and planning it afresh would."""

import functools
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import gemmsmith
from gemmsmith.api.dispatch import routine as routines
from gemmsmith.api.dispatch.keys import Routines
from gemmsmith.api.epilogue import arguments as epilogue_arguments
from gemmsmith.api.epilogue.tracing import trace
from gemmsmith.api.options import given
from gemmsmith.runtime import open_device, prepare, products
from gemmsmith.runtime.arguments import ArgumentLayout, numbers_of
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.selection.standard_sizes import standard_batch, standard_depth, standard_rows

N, K = 512, 1024
MEMORY = aligned_bytes(2**26, 0)


def array(*shape, dtype=bfloat16, at=0):
    return MEMORY[at * 2**23 :].view(dtype)[: np.prod(shape)].reshape(shape)


def blocks(rows, format, at):
    scales = array(rows if format.endswith("1x128") else rows // 128, K // 128, dtype="f4", at=at + 1)
    return gemmsmith.Quantized(array(rows, K, dtype=float8_e4m3fn, at=at), scales, format)


def swiglu(acc):
    gate, up = np.split(acc, 2, axis=-1)
    return acc, gemmsmith.quantize(gate / (1 + np.exp(-gate)) * up, "e4m3_1x128")


def loss(acc, *, target, h):
    total = acc + h
    return np.logaddexp.reduce(total, axis=-1) - np.take_along_axis(total, target[:, None], axis=-1)[:, 0]


def rotary(acc, *, cos):
    x, y = np.split(acc.reshape(*acc.shape[:-1], -1, 64), 2, axis=-1)
    return np.concatenate([x * cos[:, None] - y, y + x], axis=-1).reshape(acc.shape)


def fused(function, a, **passed):
    return {"a": a, "b": W, "epilogue": function, "epilogue_args": passed}


W = array(N, K, at=1).T
INT4 = gemmsmith.Quantized(array(N, K // 2, dtype="u1", at=1), array(N, K // 128, at=2), "i4_1x128")
KINDS = {
    "linear": lambda t: {"a": array(1, t, K), "b": W, "bias": array(N, at=2)},
    "decode": lambda t: {"a": array(t, 1, K), "b": W},
    "prompts": lambda t: {"a": array(3, t, K), "b": W, "activation": "gelu", "aux_out": array(3, t, N, at=2)},
    "weight gradient": lambda t: {"a": array(t, N).T, "b": array(t, K, at=1), "out": array(N, K, at=2)},
    "fp8": lambda t: {"a": blocks(t, "e4m3_1x128", 2), "b": blocks(N, "e4m3_128x128", 4).T},
    "int4": lambda t: {"a": array(t, K), "b": INT4.T},
    "swiglu": lambda t: fused(swiglu, array(2, t, K)),
    "loss": lambda t: fused(loss, array(t, K), target=array(t, dtype="i8", at=2), h=array(t, N, at=3)),
    "rotary": lambda t: fused(rotary, array(t, K), cos=array(t, 32, at=2)),
    "batch": lambda t: {"a": array(t, 2, K), "b": array(t, 2, K, at=1).mT},
    "groups": lambda t: {"a": array(t, K), "b": array(4, K, N, at=1), "offsets": array(4, dtype="i4", at=2)},
    "einsum": lambda t: {"a": array(t, K), "b": W, "subscripts": "tk,kn->tn", "sizes": None},
}


class Unloaded:
    """What a GPU does on the host, with kernels that are never assembled."""

    def __init__(self, target):
        emulated = open_device(target, "emulator")
        self.name, self.target, self.chip, self.is_emulated = "a GPU", emulated.target, emulated.chip, False
        self._signatures = {}

    def resident_groups(self, kernel):
        return self.chip.compute_units

    def binder(self, kernels, launches):
        for source in kernels.values():
            self._signatures[source.key] = self._signatures.get(source.key) or source.build().signature
        steps = launches.steps
        return SimpleNamespace(layouts=[ArgumentLayout(self._signatures[kernels[s.role].key], s) for s in steps])

    def bind(self, kernels, launches):
        return None


@pytest.fixture
def find(monkeypatch):
    monkeypatch.setattr(products, "Gpu", Unloaded)
    monkeypatch.setattr(routines, "device_for", functools.cache(lambda place, target, device: Unloaded(target)))
    known = Routines(limit=64)

    def find(kind, tokens, target):
        arguments = KINDS[kind](tokens)
        operands = tuple(name for name in ("a", "b", "offsets", "subscripts", "sizes") if name in arguments)
        routine, arguments, _ = known.find({**arguments, "target": target}, operands)
        return routine, given(arguments, operands)

    return find


@pytest.mark.parametrize(("kind", "target"), [*((kind, "sm_90a") for kind in KINDS), ("linear", "gfx942")])
def test_formulas_give_what_planning_afresh_would(find, kind, target):
    for tokens in (580, 584, 577, 1, 2, 640, 601, 3, 600):
        routine, arguments = find(kind, tokens, target)
        fresh, (numbers, binder) = type(routine)(arguments), routine.product.numbers(routine.dimensions)
        prepared = prepare(fresh.lowered.problem, fresh.device, fresh.lowered.batches.strides)
        assert numbers == numbers_of(prepared.launches, fresh.device.binder(prepared.kernels, prepared.launches))
        assert [each.signature.name for each in binder.layouts] == [
            each.signature.name for each in fresh.device.binder(prepared.kernels, prepared.launches).layouts
        ]
        assert routine.lowered == fresh.lowered
        if function := KINDS[kind](tokens).get("epilogue"):
            keywords = dict(routine.fused.parameters)
            assert routine.fused.trace == trace(function, routine.fused.product, keywords)
            assert routine.fused.product.m == tokens
        assert (routine.to_allocate, routine._neighbours) == (fresh.to_allocate, fresh._neighbours)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_size_in_a_known_range_lowers_selects_and_plans_nothing(find, kind, monkeypatch):
    for tokens in range(577, 582):  # Each remainder of four can be a type of its own.
        routine, _ = find(kind, tokens, "sm_90a")
        routine.product.numbers(routine.dimensions)
    for module, name in (
        (routines, "lower"),
        (routines, "lower_einsum"),
        (epilogue_arguments, "trace"),
        (products, "prepare"),
        (products, "launches"),
    ):
        monkeypatch.setattr(module, name, None)
    for tokens in range(582, 586):
        routine, _ = find(kind, tokens, "sm_90a")
        assert routine.product.numbers(routine.dimensions)
        assert "lowered" not in vars(routine)


def test_an_epilogue_that_reads_the_count_of_rows_is_traced_for_each():
    def shifted(acc):
        return acc[:40] + len(acc)

    options = {"epilogue": shifted, "target": "gfx942", "solution": {"tile_m": 16, "tile_n": 16, "tile_k": 32}}
    for rows in (3, 4, 5):
        assert (gemmsmith.matmul(np.ones((rows, 8), "f2"), np.ones((8, 8), "f2"), **options) == 8 + rows).all()
    with pytest.raises(gemmsmith.Error, match="does not line up"):
        gemmsmith.matmul(np.ones((41, 8), "f2"), np.ones((8, 8), "f2"), **options)


def random_view(draw, shape, at):
    """Mostly dense, and otherwise padded, turned, reversed or broadcast."""
    way, (*batch, rows, columns) = draw.choice("dddddddddptrb"), shape
    if way == "t":
        return array(*batch, columns, rows, at=at).mT
    view = array(*batch, rows, columns + (way == "p") * draw.choice([1, 8]), at=at)[..., :columns]
    return view[..., ::-1, :] if way == "r" else np.broadcast_to(view[..., :1, :], shape) if way == "b" else view


def outcome(make):
    try:
        routine = make()
    except gemmsmith.Error as error:
        return str(error)
    spans = {name: replace(span, address=span.address % 16) for name, span in routine.lowered.spans.items()}
    return (
        replace(routine.lowered, spans=spans),
        routine.product,
        routine.dimensions,
        routine.to_allocate,
        routine._neighbours,
    )


@pytest.mark.parametrize(("count", "seed"), [(150, 0)])
def test_random_shapes_and_strides_of_one_family_are_lowered_or_refused_as_afresh(count, seed):
    draw, known, assembled = random.Random(seed), Routines(limit=1), 0
    for _ in range(count):
        m, n, k = (draw.choice([0, 1, 3, *range(8, 200, 8), 1032]) for _ in range(3))
        first, second = draw.choice([(1, 1), (2, 1), (3, 1), (5, 1), (2, 2), (2, 3)])
        shapes = (first, m, k), (second, k, n), (first, m, n)
        arguments = {name: random_view(draw, shapes[at], at) for at, name in enumerate(("a", "b", "out"))}
        arguments |= {"bias": array(draw.choice([n, n, n, 1, 8]), at=3), "target": "gfx942"}
        found = outcome(lambda: known.find(arguments, ("a", "b"))[0])  # noqa: B023
        assert found == outcome(functools.partial(routines.Routine, arguments))
        assembled += any("_lower" in vars(routine) for routine in known.known.values())
    assert assembled > count // 15


def test_a_family_still_refuses_what_does_not_fit():
    known = Routines(limit=64)
    for tokens in (5, 6, 7):
        known.find({"a": array(tokens, K), "b": W, "out": array(tokens, N, at=2), "target": "gfx942"}, ("a", "b"))
    with pytest.raises(gemmsmith.Error, match=r"out has shape \(8, 512\); it must be \(9, 512\)"):
        known.find({"a": array(9, K), "b": W, "out": array(8, N, at=2), "target": "gfx942"}, ("a", "b"))
    with pytest.raises(gemmsmith.Error, match="out overlaps a"):
        known.call({"a": array(9, K), "b": W, "out": array(9, N), "target": "gfx942"}, ("a", "b"), {}, ())


def test_standard_sizes_round_up_to_themselves():
    for standard in (standard_rows, standard_depth, standard_batch):
        sizes = [*range(3000), 8191, 8193, 10**6, 2**31 - 2**16]
        assert all(size <= standard(size) == standard(standard(size)) <= max(size + 15, 1.25 * size) for size in sizes)
    assert len({standard_rows(m) for m in range(1, 8193)}) == 149
