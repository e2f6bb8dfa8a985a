"""Matrix products compiled by Triton and by clang: kernels that owe nothing to our generator."""

import struct
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gemmsmith import emulator

TYPES = {
    "fp16": (np.float16, "fp32"),
    "bf16": (ml_dtypes.bfloat16, "fp32"),
    "i8": (np.int8, "i32"),
    "fp32": (np.float32, "fp32"),
    "fp64": (np.float64, "fp64"),
    "fp8e4b8": (ml_dtypes.float8_e4m3fnuz, "fp32"),
    "fp8e5b16": (ml_dtypes.float8_e5m2fnuz, "fp32"),
    "fp8e4nv": (ml_dtypes.float8_e4m3fn, "fp32"),
    "fp8e5": (ml_dtypes.float8_e5m2, "fp32"),
}
RESULTS = {"fp32": np.float32, "i32": np.int32, "fp64": np.float64}
MX_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
NATIVE_TYPES = {
    "gfx908": "fp16 bf16 i8 fp32",
    "gfx90a": "fp16 bf16 i8 fp32 fp64",
    "gfx942": "fp16 bf16 i8 fp32 fp64 fp8e4b8 fp8e5b16",
    "gfx950": "fp16 bf16 i8 fp32 fp64 fp8e4nv fp8e5",
    "gfx1100": "fp16 bf16 i8 fp32",
    "gfx1151": "fp16",
    "gfx1201": "fp16 bf16 i8 fp32 fp8e4nv fp8e5",
    "gfx1250": "fp16 bf16 i8 fp32 fp8e4nv",
}


@dataclass(frozen=True)
class Case:
    """A kernel, its arguments (arrays and 32-bit integers), and what argument `result` must hold afterwards."""

    text: str
    arguments: tuple
    result: int
    expected: np.ndarray
    threads: int
    groups: int = 1
    dynamic_lds: int = 0
    cluster: int | None = None

    def run(self, program=None, **options):
        memory, packed = emulator.Memory(), b""
        arguments = [value.copy() if isinstance(value, np.ndarray) else value for value in self.arguments]
        for value in arguments:
            field = struct.pack("<Q", memory.map(value)) if isinstance(value, np.ndarray) else struct.pack("<i", value)
            packed += bytes(-len(packed) % len(field)) + field
        program = program or emulator.parse(self.text)
        sizes = {
            "groups": self.groups,
            "threads": self.threads,
            "dynamic_lds": self.dynamic_lds,
            "cluster": self.cluster,
        }
        emulator.launch(program, packed, memory=memory, **sizes, **options)
        return arguments[self.result]


def small_integers(seed, *shape):
    """Exact in every type, and their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float64)


def _triton(name, target, signature, constants, language="triton", **options):
    from triton import compile as compile_kernel
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    hints = {
        (index,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * kind.startswith("*")
        for index, (argument, kind) in enumerate(signature.items())
        if argument != "rows"
    }
    lanes, kernel = (
        64 if target.startswith("gfx9") else 32,
        getattr(import_module(f"emulator.{language}_kernels"), name),
    )
    source = (ASTSource if language == "triton" else GluonASTSource)(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants, hints
    )
    with warnings.catch_warnings(action="ignore"), knobs.amd.scope(), knobs.compilation.scope():
        knobs.compilation.disable_line_info = True
        knobs.amd.use_expert_scheduling = False  # A gfx1250 mode that moves more hazards to software.
        built = compile_kernel(source, target=GPUTarget("hip", target, lanes), options={"num_warps": 4, **options})
    return {"text": built.asm["amdgcn"], "threads": 4 * lanes, "dynamic_lds": built.metadata.shared}


@cache
def triton_product(target, name, shape=0):
    """`shape` asks for the 16x16 or the 32x32 MFMA."""
    (dtype, result), tile = TYPES[name], 32 if name == "fp32" and not target.startswith("gfx9") else 64
    signature = {"a": f"*{name}", "b": f"*{name}", "c": f"*{result}", "K": "i32"}
    kernel = _triton("plain", target, signature, {"T": tile}, matrix_instr_nonkdim=shape)
    a, b = small_integers(1, tile, 4 * tile), small_integers(2, 4 * tile, tile)
    arguments = (a.astype(dtype), b.astype(dtype), np.zeros((tile, tile), RESULTS[result]), 4 * tile)
    return Case(arguments=arguments, result=2, expected=a @ b, **kernel)


@cache
def triton_described_product(target):
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "K": "i32", "rows": "i32"}
    a, b = small_integers(1, 53, 208), small_integers(2, 208, 64)
    arguments = (a.astype(np.float16), b.astype(np.float16), np.zeros((53, 64), np.float32), 208, 53)
    return Case(arguments=arguments, result=2, expected=a @ b, **_triton("described", target, signature, {"T": 64}))


def _mx_operand(seed, name, depth=384, block=32, scale_name="e8m0"):
    values, choices = small_integers(seed, 64, depth), [0.25, 0.5, 1, 2, 4] + [0.75, 1.5] * (scale_name == "e4m3")
    scales = np.random.default_rng(seed).choice(choices, (64, depth // block))
    codes = values.astype(MX_TYPES[name]).view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes
    return codes, scales.astype(MX_TYPES[scale_name]), values * scales.repeat(block, axis=1)


@cache
def triton_scaled_product(target, a_name, b_name, shape=0):
    signature = {"a": "*u8", "b": "*u8", "c": "*fp32", "a_scales": "*u8", "b_scales": "*u8", "K": "i32"}
    kernel = _triton("scaled", target, signature, {"T": 64, "A": a_name, "B": b_name}, matrix_instr_nonkdim=shape)
    (a, a_scales, a_values), (b, b_scales, b_values) = _mx_operand(1, a_name), _mx_operand(2, b_name)
    arguments = (a, b, np.zeros((64, 64), np.float32), a_scales, b_scales, 384)
    return Case(arguments=arguments, result=2, expected=a_values @ b_values.T, **kernel)


@cache
def gluon_product(name, copy, cluster):
    """Two clusters. The work-groups of one split the tile's rows, and if there are four, its columns too."""
    constants = {"T": 64, "SPLIT": ((1, 0), (0, 1))[: cluster // 2], "COPY": copy}
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "K": "i32"}
    kernel = _triton(name, "gfx1250", signature, constants, "gluon", num_ctas=cluster)
    a, b = small_integers(1, 128, 192), small_integers(2, 192, 64)
    arguments = (a.astype(np.float16), b.astype(np.float16), np.zeros((128, 64), np.float32), 192)
    return Case(arguments=arguments, result=2, expected=a @ b, groups=2 * cluster, cluster=cluster, **kernel)


@cache
def gluon_scaled_product(rows, block, scale_name):
    scale = {"e8m0": "*u8", "e4m3": "*fp8e4nv"}[scale_name]
    signature = {"a": "*u8", "b": "*u8", "c": "*fp32", "a_scales": scale, "b_scales": scale}
    kernel = _triton("scaled", "gfx1250", signature, {"T": 64, "ROWS": rows, "BLOCK": block}, "gluon")
    (a, a_scales, a_values), (b, b_scales, b_values) = (_mx_operand(n, "e2m1", 256, block, scale_name) for n in (1, 2))
    arguments = (a, b, np.zeros((64, 64), np.float32), a_scales, b_scales)
    return Case(arguments=arguments, result=2, expected=a_values @ b_values.T, **kernel)


@cache
def gluon_copy(index_type):
    """A gather by row numbers of that type; with none, a tile of five dimensions."""
    signature = {"source": "*fp16", "result": "*fp16"} | ({"rows": f"*{index_type}"} if index_type else {})
    kernel = _triton("gathered" if index_type else "five_dimensions", "gfx1250", signature, {}, "gluon")
    if index_type:
        source, rows = np.arange(1, 1281, dtype=np.float16).reshape(40, 32), np.random.default_rng(0).permutation(44)
        expected, extra = np.pad(source, ((0, 4), (0, 0)))[rows[:16]], [rows[:16].astype(f"int{index_type[1:]}")]
    else:
        source, extra = np.arange(1, 2881, dtype=np.uint16).view(np.float16).reshape(3, 4, 3, 5, 16), []
        expected = np.pad(source, (0, 8))[1:3, 1:5, :2, 2:6, 8:24]
    return Case(arguments=(source, np.ones(expected.shape, np.float16), *extra), result=1, expected=expected, **kernel)


def clang(source, target, *flags):
    """OpenCL C to assembly text."""
    language = ["-x", "cl", "-cl-std=CL2.0", "-cl-no-stdinc", "-nogpulib", "-O2"]
    machine = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", "-mllvm", "-amdgpu-internalize-symbols"]
    command = [
        Path(pytest.importorskip("ziglang").__file__).with_name("zig"),
        "clang",
        *language,
        *machine,
        *flags,
        "-S",
        "-",
        "-o",
        "-",
    ]
    done = subprocess.run(command, input=PREAMBLE + source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


PREAMBLE = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef unsigned int uint;
typedef half half2 __attribute__((ext_vector_type(2)));
#define THREAD __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define BARRIER() do { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local"); __builtin_amdgcn_s_barrier(); \\
                       __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local"); } while (0)
"""
_TILED = """
KERNEL(256) product(__global const IN *a, __global const IN *b, __global OUT *c, int steps) {
    __local IN x[16][17], y[16][17];
    int row = THREAD / 16, column = THREAD % 16, depth = 16 * steps;
    OUT sum = 0;
    for (int k = 0; k < depth; k += 16) {
        x[row][column] = a[(16 * GROUP + row) * depth + k + column];
        y[row][column] = b[row * depth + k + column];
        BARRIER();
        for (int i = 0; i < 16; i++) sum = STEP(x[row][i], y[column][i], sum);
        BARRIER();
    }
    c[256 * GROUP + THREAD] = sum;
}
"""
CLANG_FORMS = {  # Storage, the values in it, the result, and one step.
    "f32": ("float", np.float32, 1, "float", np.float32, "(a) * (b) + (c)"),
    "f64": ("double", np.float64, 1, "double", np.float64, "(a) * (b) + (c)"),
    "f16": ("half", np.float16, 1, "float", np.float32, "(float)(a) * (float)(b) + (c)"),
    "i8": ("char", np.int8, 1, "int", np.int32, "(a) * (b) + (c)"),
    "dot2": ("half2", np.float16, 2, "float", np.float32, "__builtin_amdgcn_fdot2(a, b, c, 0)"),
    "dot4": ("int", np.int8, 4, "int", np.int32, "__builtin_amdgcn_sdot4(a, b, c, 0)"),
}
CLANG_TYPES = {"gfx900": "f32 f64 f16 i8", "gfx906": "f32 dot2 dot4", "gfx1030": "f32 f64 f16 dot2 dot4"}


@cache
def clang_product(target, name):
    storage, dtype, count, result, result_type, step = CLANG_FORMS[name]
    defines = f"#define IN {storage}\n#define OUT {result}\n#define STEP(a, b, c) ({step})\n"
    a, b = small_integers(1, 32, 48 * count), small_integers(2, 16, 48 * count)
    arguments = (a.astype(dtype), b.astype(dtype), np.zeros((32, 16), result_type), 3)
    return Case(clang(defines + _TILED, target), arguments, 2, a @ b.T, threads=256, groups=2)


def _listed(build, types):
    return [(build, target, name) for target, names in types.items() for name in names.split()]


PRODUCTS = [
    *_listed(triton_product, NATIVE_TYPES),
    *_listed(clang_product, CLANG_TYPES),
    *(
        (triton_product, target, name, 16)
        for target, name in (("gfx908", "bf16"), ("gfx942", "i8"), ("gfx950", "fp16"))
    ),
    *(
        (triton_scaled_product, target, *names)
        for target in ("gfx950", "gfx1250")
        for names in (("e4m3", "e4m3"), ("e2m1", "e2m1"), ("e5m2", "e2m1"))
    ),
    (triton_scaled_product, "gfx950", "e4m3", "e2m1", 16),
    (triton_described_product, "gfx1250"),
    (gluon_product, "staged", "plain", 2),
    (gluon_product, "staged", "synchronised", 4),
    (gluon_product, "staged", "signalled", 1),
    (gluon_product, "copied_by_lanes", "plain", 2),
    (gluon_product, "copied_by_lanes", "signalled", 1),
    (gluon_scaled_product, 16, 16, "e4m3"),
    (gluon_scaled_product, 32, 32, "e8m0"),
    *((gluon_copy, index_type) for index_type in ("", "i16", "i32")),
]


def product_name(product):
    return "-".join([product[0].__name__.removesuffix("_product"), *map(str, product[1:])])
