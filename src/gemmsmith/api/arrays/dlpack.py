"""JAX's and other arrays, read in place through DLPack.

Their libraries keep their streams to themselves. So the export makes the default stream wait for each input, and the
call waits for the kernel before the library may see the result.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmsmith.api.arrays.cupy_arrays import Cupy
from gemmsmith.api.arrays.libraries import LOW_BITS, Facts, Library, element_type
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.errors import DeviceError, InvalidInput
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime import Device
from gemmsmith.runtime.memory import out_of_memory

# From dlpack.h, version 1.1.
_PLACES = {1: HOST, 2: "cuda", 3: HOST, 10: "hip", 13: "cuda"}  # 3 is pinned memory, and 13 managed.
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FP8_TYPES = {
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_READ_ONLY = 1
_DEFAULT_STREAMS = {"cuda": 1, "hip": 0}  # As the array API standard numbers them.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _in_bytes(stride: int, element_bytes: int) -> int:
    """Addresses wrap at 64 bits, which undoes CuPy's unsigned division of a negative stride (cupy/cupy#10172)."""
    return ctypes.c_int64(stride * element_bytes).value


def span_of(name: str, capsule: object) -> Span:
    """The capsule is only looked at, so it frees itself. The array keeps the memory alive."""
    label = _capsule_name(capsule)
    pointer, flags = _capsule_pointer(capsule, label), 0
    if label == b"dltensor_versioned":
        tensor, flags = (versioned := _Versioned.from_address(pointer)).tensor, versioned.flags
    else:
        tensor = _Tensor.from_address(pointer)
    family = _TYPE_FAMILIES.get(tensor.code, f"DLPack type {tensor.code}/")
    dtype = element_type(name, _FP8_TYPES.get(tensor.code, f"{family}{tensor.bits}"))
    place = _PLACES[tensor.device_type]
    span = Span.dense(
        dtype, tuple(tensor.shape[: tensor.ndim]), HOST if place == HOST else f"{place}:{tensor.device_id}"
    )
    strides = tuple(_in_bytes(step, dtype.bytes) for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return replace(
        span,
        address=(tensor.data or 0) + tensor.byte_offset,
        strides=strides or span.strides,
        is_writable=not flags & _READ_ONLY,
    )


class Exported(Library):
    """A library that follows the array API standard."""

    must_finish = True

    def __init__(self, name: str) -> None:
        self.name = name

    def export_stream(self, place: str) -> int | None:
        return _DEFAULT_STREAMS.get(place)

    def span(self, name: str, array: Any) -> Span:
        try:
            if not (place := _PLACES.get(int(array.__dlpack_device__()[0]))):
                raise BufferError("it is neither on the CPU nor on an NVIDIA or AMD GPU")
            try:
                capsule = array.__dlpack__(stream=self.export_stream(place), max_version=(1, 1))
            except TypeError:  # The standard's way to find a library from before DLPack 1.0.
                capsule = array.__dlpack__(stream=self.export_stream(place))
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInput(
                f"{self.name} cannot share the memory of {name} ({error!s:.200}); "
                "pass a plain array on one device; inside jax.jit, use matmul, grouped_matmul or einsum"
            ) from error
        return span_of(name, capsule)

    def read(self, array: Any) -> tuple[int, Facts]:
        span = self.span("an array", array)
        facts = span.shape, span.strides, span.dtype, span.place, span.is_writable, span.address & LOW_BITS
        return span.address, facts

    def maker(self, like: Any) -> Callable[..., Any]:
        """Give a function that calls one of the library's array makers, on the device of `like`."""
        if not hasattr(like, "__array_namespace__"):
            raise InvalidInput(f"gemmsmith cannot make {self.name} arrays; pass out=, and arrays for every scale")
        namespace, device = like.__array_namespace__(), like.device
        return lambda function, *args, **options: getattr(namespace, function)(*args, **options, device=device)

    def allocator(self, span: Span, like: Any) -> Callable[[], tuple[Any, int]]:
        make = self.maker(like)

        def allocate() -> tuple[Any, int]:
            try:
                array = make("empty", span.shape, dtype=span.dtype.numpy)
            except (RuntimeError, MemoryError, TypeError, ValueError) as error:
                is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
                raise (out_of_memory if is_full else DeviceError)(
                    f"{self.name} cannot allocate {span.dtype} {span.shape}: {error}"
                ) from error
            made = self.span("the result", array)
            if span.size and (made.dtype, made.steps, made.address & LOW_BITS) != (span.dtype, span.steps, 0):
                raise InvalidInput(f"{self.name} does not make plain {span.dtype} arrays here; set another out_dtype")
            return array, made.address

        return allocate

    def finished(self, written: Sequence[Any], device: Device) -> None:
        with device.holding({}, ()):  # Leaving it waits for the device.
            pass

    def from_host(self, values: Array, like: Any) -> Any:
        return self.maker(like)("asarray", values)

    def as_offsets(self, array: Any) -> Any:
        if str(array.dtype) != "int64" and self.span("offsets", array).steps in ((4,), (0,) * (array.size <= 1)):
            return array
        return array.clip(-1, 2**31 - 1).astype("int32") if "int" in str(array.dtype) else array


class Jax(Exported):
    """Arrays that have their values. A call on traced ones goes to `api.jax`."""

    def __init__(self) -> None:
        from gemmsmith.api.jax.trees import register

        super().__init__("JAX")
        register()

    def maker(self, like: Any) -> Callable[..., Any]:
        make, at_once = super().maker(like), sys.modules["jax"].ensure_compile_time_eval

        def make_now(*args: Any, **options: Any) -> Any:
            with at_once():  # A traced function may multiply two constants.
                return make(*args, **options)

        return make_now

    def span(self, name: str, array: Any) -> Span:
        return replace(super().span(name, array), is_writable=False)


def library_for(kind: type) -> Library:
    package = kind.__module__.partition(".")[0]
    return _library("jax" if package == "jaxlib" else package)


@functools.cache
def _library(package: str) -> Library:
    return Cupy() if package == "cupy" else Jax() if package == "jax" else Exported(package)
