"""The printed PTX itself is run and checked, by a machine that knows only the PTX ISA.

A new PTX form needs a row in `PRODUCTS` or `OPERATIONS` that prints it. `benchmarks/printer_mutations.py` measures how
many slips in the printer these tests catch.
"""

import re
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import ptx_machine
import pytest
from support.printed import PrintedDevice, run_printed

from gemmsmith import emulator, ir
from gemmsmith.ir import F32, F64, I32, I64, Pointer
from gemmsmith.ir.fold import binary, mulhi, permute, unary
from gemmsmith.ir.interpreter import interpret
from gemmsmith.ir.pairs import pair_add, pair_multiply, repeated_half
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem, dtypes
from gemmsmith.problem.dtypes import BF16, E4M3, E5M2, F16, I8, TF32
from gemmsmith.runtime import prepare
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.targets import target_named
from gemmsmith.targets.target import multiply_add

HOPPER = target_named("sm_90a")
ALONE = {"cluster_m": 1, "cluster_n": 1, "cluster_k": 1, "split_k": 1, "stream_k": 0, "swap": False, "ping_pong": False}
RING = {**ALONE, "loop": "copy_engine", "tile_m": 64, "tile_n": 64, "tile_k": 64, "stages": 2}
BYTES = {**RING, "tile_k": 128}
WEIGHTS = {**BYTES, "tile_m": 16, "swap": True, "pack_b": False}
WARPS = {**RING, "tile_m": 32, "tile_n": 32, "workers_m": 1, "workers_n": 2}
THREADS = {"loop": "cooperative", "tile_m": 32, "tile_n": 32, "tile_k": 32, "split_k": 1}
IN_ONE_KERNEL = {"split_k": 3, "split_algorithm": "MultipleBufferSingleKernel"}
WITH_C = Epilogue(alpha=True, c=Tensor(BF16, "mn"), bias=Tensor(BF16, "n"), activations=(Activation("relu"),))
PEAK = Epilogue(amax=Tensor(dtypes.F32, ""), bias_gradient=Tensor(dtypes.F32, "n"))
SCALED = {"scaling": ("1x128", "128x128")}

PRODUCTS = {
    "bulk stores": (dense_problem(72, 192, 200, BF16, epilogue=WITH_C), {**RING, "store": "bulk", "grid": 1}),
    "transposed": (dense_problem(64, 128, 136, F16, layout="crr"), {**RING, "tile_n": 128}),
    "multicast": (dense_problem(128, 128, 200, BF16, layout="rrr"), {**RING, "tile_n": 128, "cluster_m": 2}),
    "ping-pong": (dense_problem(64, 192, 136, BF16), {**RING, "ping_pong": True, "grid": 1, "evict_first": "ad"}),
    "registers moved": (dense_problem(128, 64, 64, BF16), {**RING, "tile_m": 128, "tile_n": 256, "workers_m": 2}),
    "sums across a cluster": (dense_problem(16, 64, 256, BF16), {**RING, "tile_m": 16, "swap": True, "cluster_k": 2}),
    "slices that meet": (dense_problem(64, 64, 192, BF16), {**RING, **IN_ONE_KERNEL, "store": "remap"}),
    "groups": (dense_problem(90, 64, 72, BF16, batch=2, batching="ragged_m"), RING),
    "block scales": (dense_problem(72, 64, 400, E4M3, dtype_b=E5M2, **SCALED), BYTES),
    "int8": (dense_problem(64, 64, 144, I8), BYTES),
    "sparse, in short lines": (dense_problem(64, 64, 192, BF16, sparse="a"), RING),
    "sparse fp8": (dense_problem(64, 64, 256, E4M3, sparse="a", out_dtype=F16), BYTES),
    "weights from registers": (dense_problem(16, 64, 384, BF16, dtype_b=dtypes.I4, scaling=("", "1x128")), WEIGHTS),
    "f16 weights": (dense_problem(16, 64, 128, F16, dtype_b=dtypes.U4, scaling=("", "1x128")), WEIGHTS),
    "warps on sm_120": (dense_problem(32, 32, 200, BF16), {**WARPS, "target": target_named("sm_120")}),
    "threads": (dense_problem(40, 24, 104, F16, layout="rrr", epilogue=PEAK), THREADS),
    "unaligned": (dense_problem(19, 21, 67, I8), {**THREADS, "store": "remap"}),
    "tf32, with atomics": (
        dense_problem(24, 24, 72, TF32),
        {**THREADS, "split_k": 2, "split_algorithm": "SingleBuffer"},
    ),
    "f64": (dense_problem(24, 24, 40, dtypes.F64), {**THREADS, "tile_k": 16}),
    "f16 sums": (dense_problem(9, 12, 12, F16, accumulate=F16), {**THREADS, "tile_k": 8}),
    "multiply-adds": (dense_problem(9, 12, 12, dtypes.F32), {**THREADS, "tile_k": 8, "instruction": None}),
}


def skip_if_unknown(opcodes):
    if opcodes:
        pytest.skip(f"no fault, but the values are unchecked until tests/ptx_machine learns {sorted(opcodes)}")


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_text_gives_the_product(name):
    problem, fixed = PRODUCTS[name][0], dict(PRODUCTS[name][1])
    device = PrintedDevice(fixed.pop("target", HOPPER))
    found = check(prepare(problem, device, fixed=fixed), sample_call(problem, integers=True))
    skip_if_unknown(device.unknown)
    assert found == []


SPECIAL = [0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, -0.7, 1 + 2**-8 + 2**-9, 1e-3, 447, 500, 7e4, 3e9, -3e9, np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 7, 31, -8, 255, 0x3C7E40C1, 0x12345678, -0x12345678, 2**24 + 3, 2**31 - 1, -(2**31), 5, 9, -3]
NUMPY_TYPES = {F32: np.float32, F64: np.float64, I32: np.int32, I64: np.int64}


def compared(name, a, b):
    return ir.select(binary(name, a, b), 1, 0)


def summed_as_words(a, b):
    """A double that is written a word at a time stays in two registers, which a multiply must write back to."""
    total = ir.variable(ir.words(2), uniform=False)
    for word in range(2):
        total.set(ir.extract(a, word), word)
    ir.multiply(multiply_add(dtypes.F64, HOPPER.lanes), total, b, ir.constant(2.0, F64))
    return [ir.extract(total, 0, F64)]


OPERATIONS = {
    "sums as words": summed_as_words,
    "floats": lambda a, b: [
        *(binary(name, a, b) for name in ("add", "sub", "mul", "min", "max")),
        *(compared(name, a, b) for name in ("lt", "le", "eq", "ne")),
        *(unary(name, a) for name in ("fneg", "fabs", "frint")),
        ir.fma(a, b, a),
        ir.select(a < b, a, 0.3),
        ir.select(ir.snapshot(ir.variable(a < b)), a, b),
        ir.constant(0.3, a.type),
        ir.convert(a, I32),
        ir.convert(a, F64 if a.type is F32 else F32),
    ],
    "functions": lambda a, b: [unary(name, a) for name in ("frcp", "fexp2", "flog2", "fsqrt")],
    "narrow floats": lambda a, b: [ir.pack([a, b, b, b], dtype) for dtype in (F16, BF16, E4M3, E5M2)],
    "pairs": lambda a, b: [
        ir.unpack(function(ir.pack([a, b], dtype), repeated_half(ir.pack([a, b], dtype), 1), dtype), half, dtype)
        for function, dtype, half in product((pair_add, pair_multiply), (F16, BF16), (0, 1))
    ],
    "integers": lambda a, b: [
        *(binary(name, a, b) for name in ("add", "sub", "mul", "min", "max", "and", "or", "xor")),
        *(binary(name, a, b & 31) for name in ("shl", "shr", "sar")),
        *(compared(name, a, b) for name in ("lt", "le", "eq", "ne")),
        *(ir.unpack(a, index, dtype) for dtype in (F16, E4M3, E5M2) for index in range(4 // dtype.bytes)),
        mulhi(a, b),
        ir.widen(a) * ir.widen(b),
        ir.convert(a, F32),
        permute(a, b, (5, 0, 7, 2)),
        ir.first_lane(b),
        ir.exchange_lanes(b, 5),
    ],
}
OPERATION_CASES = [
    ("floats", F32),
    ("floats", F64),
    ("sums as words", F64),
    ("functions", F32),
    ("narrow floats", F32),
    ("pairs", F32),
    ("integers", I32),
]


@pytest.mark.parametrize(("name", "type"), OPERATION_CASES)
def test_each_operation_means_what_it_does_in_the_ir(name, type):
    """Each lane has one pair of special values. The IR's interpreter is the other judge."""
    pairs = np.meshgrid(*[np.array(INTEGERS if type is I32 else SPECIAL, NUMPY_TYPES[type])] * 2)
    threads, size = 320, 4 * type.words
    inputs = [np.resize(each, threads) for each in (pairs[1], pairs[0])]
    with ir.building("operations", HOPPER, threads) as builder:

        def place(array, step):
            return Pointer(ir.window(ir.param(array, I64)), ir.thread_id() * step)

        results = OPERATIONS[name](*(ir.extract(ir.load(place(array, size), size), 0, type) for array in "ab"))
        for index, result in enumerate(results):
            ir.store(place("out", 8) + 8 * threads * index, result, 4 * result.type.words)
    kernel = builder.finish()

    def outputs(run):
        memory, out = emulator.Memory(), np.zeros((len(results), threads), np.uint64)
        addresses = dict(zip(("a", "b", "out"), map(memory.map, (*inputs, out)), strict=True))
        skip_if_unknown(run(addresses, groups=1, memory=memory))
        return [row.view(NUMPY_TYPES.get(each.type, np.int32)) for row, each in zip(out, results, strict=True)]

    printed, meant = outputs(partial(run_printed, kernel, HOPPER)), outputs(partial(interpret, kernel))
    for index, (actual, expected) in enumerate(zip(printed, meant, strict=True)):
        tolerance = 3e-7 if name == "functions" else 0  # They are approximate.
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=f"result {index}")
        if name == "pairs":  # A product that is written as a multiply-add must keep the sign of a zero.
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def test_arithmetic_that_the_machine_does_not_know_is_named_and_no_fault():
    program = ptx_machine.parse("brev.b32 %r1, %tid.x;\nret;")
    launch = partial(ptx_machine.launch, blocks=1, threads=32, cluster=1, shared_bytes=0, memory=None)
    assert launch(program, []) == {"brev.b32"}


def test_the_machine_imports_nothing_of_the_generator():
    sources = [path.read_text() for path in Path(ptx_machine.__file__).parent.glob("*.py")]
    assert sources
    assert not any(re.search(r"(from|import) (gemmsmith|support)", source) for source in sources)
