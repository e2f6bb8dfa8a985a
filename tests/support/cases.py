"""Seeded random products: any type, layout, alignment, epilogue, batching and way of dividing K.

A family is one compiled kernel. Its cases differ in everything that the kernel takes at run time, since
compiling costs far more than running.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from support.arrays import placed, poison_outputs, run_guarded
from support.encodings import ENCODED_TYPES, LOW_BIT_TYPES, random_encoding, with_dequantizing

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Activation, Epilogue, Problem, ProblemType, Tensor
from gemmsmith.problem.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    F16,
    F32,
    F64,
    I8,
    I32,
    TF32,
    quantize,
)  # fmt: skip
from gemmsmith.problem.epilogue.activations import FORMULAS
from gemmsmith.problem.reference import Expected, widen
from gemmsmith.runtime.host import HostCall, matrix_axes, mistakes
from gemmsmith.runtime.host_encoded import fill_encoded, is_coded
from gemmsmith.runtime.prepared import prepare_first, prepare_solution
from gemmsmith.selection import ranked

FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)


def _types(a, b, outputs, **options):
    return {"a": a, "b": b, "outputs": outputs, **options}


def _multiplied(dtype, **options):
    return {"multiply_a": dtype, "multiply_b": dtype, **options}


TYPES = {
    "bf16": _types(BF16, BF16, (BF16, F32, F16, E4M3)),
    "f16": _types(F16, F16, (F16, F32, E5M2FNUZ, I8)),
    "f16 sums": _types(F16, F16, (F16, F32), accumulate=F16),
    "f32": _types(F32, F32, (F32, BF16)),
    "tf32": _types(F32, F32, (F32,), **_multiplied(TF32)),
    "f64": _types(F64, F64, (F64,)),
    "i8": _types(I8, I8, (I32, I8)),
    "i8 scaled": _types(I8, I8, (I8, F16, BF16, I32, F32), compute=F32),
    "c64": _types(C64, C64, (C64,)),
    "c64 conjugate a": _types(C64, C64, (C64,), conjugate_a=True),
    "c128 conjugate b": _types(C128, C128, (C128,), conjugate_b=True),
    "c128 conjugate both": _types(C128, C128, (C128,), conjugate_a=True, conjugate_b=True),
    "e4m3": _types(E4M3, E4M3, (BF16, E4M3, F32, E5M2)),
    "e4m3 fast": _types(E4M3, E4M3, (BF16, F32), fast_accumulate=True),
    "e5m2 x e4m3": _types(E5M2, E4M3, (E5M2, F16)),
    "e4m3fnuz x e5m2fnuz": _types(E4M3FNUZ, E5M2FNUZ, (E4M3FNUZ, F32, E5M2FNUZ)),
    "e4m3 x f16": _types(E4M3, F16, (F16,), multiply_a=F16),
    "f16 x e4m3fnuz": _types(F16, E4M3FNUZ, (F16,), multiply_a=E4M3FNUZ),
    "f32 as bf16": _types(F32, F32, (F32, BF16), **_multiplied(BF16)),
    "f16 cut to bf16": _types(F16, F16, (F16,), **_multiplied(BF16, input_rounding="truncate")),
    "f16 rounded to bf16": _types(F16, F16, (F32,), **_multiplied(BF16, input_rounding="ties_to_zero")),
}
TRACED = (
    Activation.of(lambda x: np.where((x > 1) | (x < -2), x * x - 3, -x)),
    Activation.of(lambda x: np.log(1 + abs(x)) / np.sqrt(x**2 + 1) + np.exp(-abs(x))),
)
PIECEWISE = {Activation(name) for name in ("none", "abs", "relu", "leakyrelu", "clippedrelu", "clamp", "drelu")}
PIECEWISE |= {TRACED[0]}
SPLITS = {
    "whole": {},
    "teams": {"local_split": 2},
    "two kernels": {"split_k": 3},
    "single kernel": {"split_k": 3, "split_algorithm": "MultipleBufferSingleKernel"},
    "atomic": {"split_k": 3, "split_algorithm": "SingleBuffer"},
    "stream-k 1": {"stream_k": 1},
    "stream-k 2": {"stream_k": 2},
    "stream-k 3": {"stream_k": 3},
    "stream-k atomic": {"stream_k": 2, "stream_k_atomic": True},
}


class Chance(random.Random):
    def one_in(self, odds):
        return self.random() * odds < 1

    def pick(self, *options):
        return self.choice(options)


def random_epilogue(chance, d, compute):
    odds = chance.pick(2, 4, 8)
    extra_types = (compute,) if compute.kind != "float" else (compute, d.dtype, F16, BF16)
    output_types = [dtype for dtype in extra_types if dtype.kind == compute.kind]

    def tensor(*axes, types=extra_types):
        return Tensor(chance.choice(types), chance.choice(axes)) if chance.one_in(odds) else None

    matrix, scale = (d.axes, d.axes, d.axes[::-1]), (compute,)
    steps = {
        "alpha": chance.one_in(2),
        "scale_a": tensor("", "m", types=scale),
        "scale_b": tensor("", "n", types=scale),
        "alpha_vector": tensor("m", "n", types=scale),
        "c": tensor(*matrix),
        "bias": tensor("m", "n"),
        "scale_d": tensor("", types=scale),
        "gate": tensor(*matrix),
        "aux": tensor(*matrix, types=output_types),
        "stochastic_rounding": d.dtype.is_fp8 and chance.one_in(3),
        "bias_source": chance.choice("ddab"),
    }
    steps["scale_c"] = steps["c"] and tensor("", types=scale)
    kept = {"a": "m", "b": "n", "d": "mn"}[steps["bias_source"]]
    steps["bias_gradient"] = tensor(*kept, types=output_types) if chance.one_in(2) else None
    if compute.kind == "float":
        steps["amax"] = tensor("", types=(F32,))
    if compute.kind != "complex" and chance.one_in(2):
        backward = bool(steps["aux"]) and chance.one_in(2)
        choices = [*map(Activation, FORMULAS), *TRACED]
        choices = [each for each in choices if each.is_gradient == backward]
        choices = [each for each in choices if compute.kind == "float" or each in PIECEWISE]
        steps["activations"] = tuple(chance.sample(choices, min(len(choices), chance.pick(1, 1, 1, 3))))
    return Epilogue(**steps)


def random_type(chance, types, *, epilogue=None, batching=None, aligned=None):
    """Returns the type, and the number that each size must be a multiple of."""
    options = dict((TYPES | ENCODED_TYPES | LOW_BIT_TYPES)[types])
    a, b, d = options.pop("a"), options.pop("b"), chance.choice(options.pop("outputs"))
    a_axes, b_axes, d_axes = chance.pick("mk", "km"), chance.pick("kn", "nk"), chance.pick("mn", "nm")
    batchings = [*["single"] * 3, "strided", "strided", "pointers", "ragged_m", *["ragged_k"] * (types in TYPES)]
    batching = batching or chance.choice(batchings)
    if types not in TYPES:
        options |= random_encoding(chance, options.pop("scalings", ("", "")), options.get("sparse"), batching)
        options = with_dequantizing(a, b, options) if types in LOW_BIT_TYPES else options
        a_axes = "mk" if a.is_sub_byte or aligned or not chance.one_in(3) else a_axes
        b_axes = "nk" if b.is_sub_byte or aligned or not chance.one_in(3) else b_axes
    problem_type = ProblemType(
        a=Tensor(a, a_axes), b=Tensor(b, b_axes), d=Tensor(d, d_axes), batching=batching, **options
    )
    epilogue = epilogue or random_epilogue(chance, problem_type.d, problem_type.compute_type)
    if problem_type.is_encoded and epilogue.bias_source != "d":
        epilogue = replace(epilogue, bias_source="d")
    problem_type = replace(problem_type, epilogue=epilogue)
    aligned = chance.one_in(2) if aligned is None else aligned
    multiples = {axis: chance.pick(16, 16, 8, 1) if aligned else chance.pick(1, 1, 2, 4, 16) for axis in "mnk"}
    if problem_type.is_encoded:
        multiples["k"] = chance.pick(128, 64, 32) if aligned else math.lcm(multiples["k"], problem_type.k_multiple)

    def in_memory(name, tensor):
        axis = tensor.fastest
        lengths = [problem_type.stored_sizes(name, {axis: i * multiples[axis]})[axis] for i in range(1, 260) if axis]
        tensor = replace(tensor, whole=math.gcd(16, *(length * tensor.dtype.bytes for length in lengths)))
        if aligned:
            return tensor
        backwards = bool(tensor.axes) and chance.one_in(12)
        return replace(
            tensor,
            align=max(tensor.dtype.bytes, chance.pick(1, 1, 4, 8, 16)),
            strided=bool(tensor.axes) and chance.one_in(10) and not tensor.dtype.is_sub_byte,
            far=backwards or chance.one_in(25),
            backwards=backwards,
        )

    return problem_type.with_tensors(
        {name: in_memory(name, t) for name, t in problem_type.tensors.items()}
    ).within_groups(), multiples


def random_parameters(chance, problem_type, device, split=None):
    """Some of a solution's parameters. Selection fills in the rest."""
    counted_on_host = not problem_type.ragged_axis
    split = split or chance.choice(
        [name for name in [*SPLITS, "whole", "whole"] if counted_on_host or "stream" not in name]
    )
    fixed = dict(SPLITS[split])
    can_copy = device.target.copy_engine and problem_type.batching in ("single", "strided", "ragged_m")
    can_copy = (
        can_copy
        and problem_type.acc_type in (F32, I32)
        and problem_type.factor_types[0] is not F32
        and not problem_type.contraction
    )
    fixed["loop"] = "copy_engine" if can_copy and not chance.one_in(4) else "cooperative"
    if "split_k" in fixed:
        fixed["split_contiguous"] = chance.one_in(2)
        fixed["split_slices_last"] = problem_type.batching != "ragged_m" and chance.one_in(3)
    if chance.one_in(3):
        fixed |= {
            "chiplets": chance.pick(2, 3, 8),
            "chiplet_group": chance.pick(0, 0, 5),
            "serpentine": chance.one_in(2),
        }
    if fixed["loop"] == "copy_engine" and device.target.copy_engine == "tma":
        if fixed.pop("local_split", 0):
            fixed["cluster_k"] = chance.pick(2, 4)
        if device.is_emulated:
            fixed |= {"tile_m": 64, "tile_n": 64}
        if chance.one_in(4):
            fixed["store"] = chance.pick("direct", "remap")
        return fixed
    if fixed["loop"] == "copy_engine":
        moves = {"engine_operands": chance.pick("a", "b"), "engine_separate_waves": True, "engine_split": True}
        fixed |= {name: value for name, value in moves.items() if chance.one_in(5)}
        return fixed | {"tile_m": chance.pick(32, 64), "tile_n": chance.pick(32, 64)}
    sides = (32, 32, 64) if device.is_emulated else (16, 32, 64, 64, 128)
    fixed |= {"tile_m": chance.choice(sides), "tile_n": chance.choice(sides)}
    if "local_split" in fixed:
        fixed["local_split"] = chance.pick(2, 4)
    elif chance.one_in(8):
        fixed["local_split"] = 2
    is_shallow = device.is_emulated or problem_type.factor_types[0].bits == 8 or not chance.one_in(3)
    if is_shallow and not problem_type.is_encoded:  # Deep tiles compile slowly.
        fixed["tile_k"] = max(64 // problem_type.factor_types[0].bytes * fixed.get("local_split", chance.pick(1, 2)), 8)
    if "stream_k" not in fixed:
        fixed["persistent"] = chance.one_in(3)
    optional = {
        "prefetch_global": chance.pick(0, 1),
        "prefetch_local": 0,
        "stagger": chance.pick(2, 4, 32),
        "store": "remap",
        "instruction": None,
        "buffer_load": False,
        "buffer_store": False,
    }
    fixed |= {name: value for name, value in optional.items() if chance.one_in(8)}
    if fixed.get("persistent", True) and fixed.get("prefetch_global", 2) and chance.one_in(2):
        fixed["prefetch_across_tiles"] = True
    if problem_type.batching in ("single", "strided", "ragged_m") and chance.one_in(8):
        fixed[chance.pick("pack_a", "pack_b")] = True
    return fixed


def random_array(chance, problem, name):
    """Poisoned, and with no more alignment than its tensor promises."""
    problem_type, sizes = problem.type, problem.stored_sizes(name)
    tensor, axes, is_output = (
        problem_type.tensors[name],
        matrix_axes(name, problem_type.sparse),
        name in problem_type.outputs,
    )
    shape = (sizes["batch"], *(sizes[axis] if axis in tensor.axes else 1 for axis in axes))
    step, steps = tensor.dtype.bytes * (chance.pick(2, 3) if tensor.strided else 1), {}
    for axis in reversed(tensor.axes):
        flips = tensor.backwards and (tensor.strided or axis != tensor.fastest)
        steps[axis] = step * (chance.pick(-1, -1, 1 if is_output else 0) if flips else 1)
        step *= max(sizes[axis], 1)
        step += -step % tensor.align + tensor.align * chance.pick(0, 0, 1, 5)
    step += -step % tensor.align
    batch_step = 0 if not is_output and chance.one_in(5) else step
    return placed(tensor.dtype, shape, (batch_step, *(steps.get(axis, 0) for axis in axes)), tensor.align)


def random_call(chance, problem, *, integers):
    problem_type, numbers = problem.type, np.random.default_rng(chance.getrandbits(32))
    arrays = {name: random_array(chance, problem, name) for name in problem_type.tensors}
    for name, tensor in problem_type.tensors.items():
        if (side := problem_type.operand_of(name)) and (name != side or is_coded(problem_type, side)):
            fill_encoded(arrays[name], problem_type, name, numbers, integers=integers)
        elif name not in problem_type.outputs:
            shape = (tensor.dtype.parts, *arrays[name].shape)
            if integers or tensor.dtype.kind == "int":
                most = 127 if name in ("a", "b") and not integers else 3
                parts = numbers.integers(-most, most + 1, shape).astype(np.float64)
            else:
                parts = numbers.standard_normal(shape)
            if tensor.axes == "":
                parts[parts == 0] = 2
            arrays[name][...] = quantize(parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0], tensor.dtype)
    if problem_type.epilogue.c == problem_type.d and chance.one_in(3):
        arrays["d"][...] = arrays["c"]
        arrays["c"] = arrays["d"]
    whole = integers or problem_type.compute_type.kind == "int"
    turn = 1 - 2j if problem_type.compute_type.kind == "complex" else 1
    scalars = {
        "alpha": turn * (0 if chance.one_in(12) else chance.pick(1, 2, -1) if whole else chance.uniform(-0.4, 0.4)),
        "beta": turn * (0 if chance.one_in(6) else chance.pick(1, -2) if whole else chance.uniform(-2, 2)),
        "activation_a": chance.pick(-1, 2) if whole else chance.uniform(-1, 1),
        "activation_b": chance.pick(3, 40) if whole else chance.uniform(1, 4),
        "activation": chance.randrange(len(problem_type.epilogue.activations) or 1),
        "seed": chance.getrandbits(31),
    }
    offsets = None
    if problem_type.ragged_axis:
        total = problem.sizes[problem_type.ragged_axis]
        cuts = [chance.pick(0, total, *(chance.randint(0, total) for _ in range(4))) for _ in range(problem.batch - 1)]
        offsets = np.int32([*sorted(cuts), total])
    return HostCall(problem, arrays, scalars, offsets)


def wrong_outputs(prepared, call, *, integers, runs=1):
    """With small integers and no step that rounds, outputs must equal the reference once that is rounded too."""
    problem_type, expected = call.problem.type, call.expected()
    device = prepared.device
    if (
        integers
        and (device.is_emulated or not device.target.name.startswith("gfx11"))  # Its WMMA is inexact even then.
        and set(problem_type.epilogue.activations) <= PIECEWISE
        and not problem_type.epilogue.stochastic_rounding
    ):
        for index, (name, actual, result) in enumerate(expected):
            if np.abs(result.value).max(initial=0) < 2**20:  # Terms and partial sums then stay under 2^24.
                rounded = quantize(np.asarray(result.value), problem_type.outputs[name].dtype)
                expected[index] = (name, actual, Expected(widen(rounded), 0))
    found, d = [], call.arrays["d"]
    c = d.copy() if call.arrays.get("c") is d else None
    for _ in range(runs):  # A race may spare one run, and the second meets the workspace as the first left it.
        poison_outputs(call)
        if c is not None:
            d[...] = c
        found += run_guarded(prepared, call) + mistakes(expected)
    return found


def first_buildable(draw, seed, device):
    for attempt in range(8):
        try:
            return draw(f"{seed} {attempt}", device)
        except Unsupported as error:
            refusal = error
    raise refusal


@dataclass
class Family:
    chance: Chance
    device: object
    problem_type: ProblemType
    multiples: dict
    solution: object

    @staticmethod
    def seeded(seed, device, *, types=None, split=None, fixed=None, **traits):
        """Raises `Unsupported` if the parameters that were drawn cannot be built together."""
        chance = Chance(seed)
        types = types or chance.choice([*TYPES, *["bf16", "f16", "e4m3"] * 3])
        if split and "stream" in split:
            traits.setdefault("batching", chance.pick("single", "strided", "pointers"))
        problem_type, multiples = random_type(chance, types, **traits)
        typical = Problem(problem_type, 256, 256, 256)
        solutions = ranked(
            typical, device.target, device.chip, fixed or random_parameters(chance, problem_type, device, split)
        )
        solutions = chance.sample(solutions, min(4, len(solutions)))
        return Family(chance, device, problem_type, multiples, prepare_first(typical, device, solutions).solution)

    @staticmethod
    def first_buildable(seed, device, **traits):
        return first_buildable(partial(Family.seeded, **traits), seed, device)

    def _size(self, axis, most):
        chance, tile, multiple = self.chance, self.solution.tile(axis), self.multiples[axis]
        near_edge = tile * chance.randint(1, max(1, most // tile)) + chance.pick(-1, 0, 0, 1)
        size = chance.pick(near_edge, chance.randint(1, 17), *(chance.randint(1, most) for _ in range(3)))
        return 0 if axis == "k" and chance.one_in(30) else size + -size % multiple

    def _run_time_parameters(self):
        chance, solution = self.chance, self.solution
        changes = {"mapping": chance.pick(1, 2, 3, 8, -1, -2, -5)}
        if solution.split_k > 1:
            changes["split_k"] = chance.pick(2, 3) if self.device.is_emulated else chance.pick(2, 3, 5, 9, 16)
        if solution.takes_many_tiles:
            changes["grid"] = solution.cluster * chance.pick(
                1, 2, 3, 5, *(() if self.device.is_emulated else (0, 0, 17))
            )
        if solution.tile_rows:
            changes["tile_rows"] = 8 * chance.randint(1, solution.tile_m // 8)
        if solution.stream_k > 1:
            changes["stream_k_rounds"] = chance.pick(0, 1, 2)
        return replace(solution, **changes)

    def failures(self, *, integers, small=False, runs=1):
        """Run one more case. A `small` one reaches only just past one tile."""
        chance, solution = self.chance, self._run_time_parameters()
        side, depth = chance.pick(150, 150, 520), 700
        if self.device.is_emulated:
            side, depth = 0 if small else 70, min(3 * solution.tile_k, 400 if self.problem_type.is_encoded else 300)
        batch = 1 if self.problem_type.batching == "single" else chance.randint(1, 2 if self.device.is_emulated else 4)
        batch += bool(self.problem_type.ragged_axis)
        m, n = (self._size(axis, max(side, solution.tile(axis) * solution.of("cluster", axis) + 6)) for axis in "mn")
        problem = Problem(self.problem_type, m, n, self._size("k", depth), batch)
        call = random_call(chance, problem, integers=integers)
        prepared = prepare_solution(problem, self.device, solution, call.strides)
        found = wrong_outputs(prepared, call, integers=integers, runs=runs)
        return [f"{line} for {problem.sizes} with {call.scalars}" for line in found]
