"""The algorithms that cuBLASLt's heuristic offers for a plain product, as peers. PyTorch runs only the first.

cuBLASLt counts in columns, so a row-major D = A B is to it the transposed product of B and A.
The numbers are those of `cublasLt.h` and `library_types.h`.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from gemmsmith.errors import DeviceError
from gemmsmith.tuning.bench.graphs import Side, Tensors

MOST_ALGORITHMS = 16
WORKSPACE_BYTES = 128 << 20
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND = 3, 4  # Attributes of a product,
_BATCH_COUNT, _BATCH_STRIDE = 5, 6  # of a matrix,
_MOST_WORKSPACE = 1  # and of the heuristic's preferences.
_F32, _F64, _C64, _C128 = 0, 1, 4, 5
_IN_F32, _IN_F64, _IN_TF32 = 68, 70, 77
TYPES = {  # Those of the elements, of the arithmetic, and of alpha and beta.
    "bf16": (14, _IN_F32, _F32),
    "f16": (2, _IN_F32, _F32),
    "tf32": (_F32, _IN_TF32, _F32),
    "f32": (_F32, _IN_F32, _F32),
    "f64": (_F64, _IN_F64, _F64),
    "c64": (_C64, _IN_F32, _C64),
    "c128": (_C128, _IN_F64, _C128),
}


class _Suggestion(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise DeviceError(f"cublasLt{name} failed with status {status}")


def _created(kind: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(f"{kind}Create", byref(handle), *arguments)
    return handle


def _set(kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _context(device: int) -> tuple[c_void_p, Any]:
    """Return a handle, and a workspace."""
    return _created(""), torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=torch.device("cuda", device))


def _is_row_major(matrix: Any) -> bool:
    return bool(matrix.is_contiguous())


def _layout(matrix: Any, element: int) -> c_void_p:
    """Its contiguous axis runs down cuBLASLt's columns."""
    columns, rows = (matrix if _is_row_major(matrix) else matrix.mT).shape[-2:]
    layout = _created("MatrixLayout", element, c_uint64(rows), c_uint64(columns), c_int64(rows))
    if matrix.ndim == 3:
        _set("MatrixLayout", layout, _BATCH_COUNT, c_int(len(matrix)))
        _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.stride(0)))
    return layout


def algorithms(dtype: str, example: Tensors) -> list[Side]:
    """Each writes "a" @ "b" into the row-major "d", for dense tensors like these."""
    element, arithmetic, scalar = TYPES[dtype]
    handle, workspace = _context(torch.cuda.current_device())
    product = _created("MatmulDesc", arithmetic, scalar)
    for attribute, name in ((_TRANSPOSE_FIRST, "b"), (_TRANSPOSE_SECOND, "a")):
        _set("MatmulDesc", product, attribute, c_int(not _is_row_major(example[name])))
    b, a, d = (_layout(example[name], element) for name in "bad")
    preferences = _created("MatmulPreference")
    _set("MatmulPreference", preferences, _MOST_WORKSPACE, c_uint64(WORKSPACE_BYTES))
    found, count = (_Suggestion * MOST_ALGORITHMS)(), c_int()
    _call("MatmulAlgoGetHeuristic", handle, product, b, a, d, d, preferences, MOST_ALGORITHMS, found, byref(count))
    number = (ctypes.c_double if scalar in (_F64, _C128) else ctypes.c_float) * 2
    one, zero = number(1, 0), number(0, 0)

    def multiply(suggestion: _Suggestion, t: Tensors) -> None:
        b_at, a_at, d_at, scratch = (c_void_p(each.data_ptr()) for each in (t["b"], t["a"], t["d"], workspace))
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        matrices = b_at, b, a_at, a, zero, d_at, d, d_at, d
        _call("Matmul", handle, product, one, *matrices, byref(suggestion), scratch, c_size_t(WORKSPACE_BYTES), stream)

    return [functools.partial(multiply, suggestion) for suggestion in found[: count.value]]
