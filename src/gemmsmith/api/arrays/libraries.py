"""What a call needs of an array library, and NumPy's answer."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.errors import InvalidInput
from gemmsmith.problem import DType, dtype_named
from gemmsmith.problem.dtypes import DTYPES, Array
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.runtime import Device
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.runtime.memory import out_of_memory

Facts = tuple[Hashable, ...]  # They start with the shape and the strides.
Reader = Callable[[Any], tuple[int, Facts]]
Scratch = Callable[[int], tuple[Any, int]]  # From a size to the owner of that much memory, or None, and its address.
LOW_BITS = MAX_ALIGN - 1


class Library:
    """NumPy's arrays."""

    name = "NumPy"
    must_finish = False
    has_strides_in_elements = False  # In its facts.
    plain_types: tuple[type, ...] = (np.ndarray,)

    def read(self, array: Any) -> tuple[int, Facts]:
        """Return the address, and all else that `span` depends on or refuses for. Every call pays for this."""
        address = array.ctypes.data
        return address, (array.shape, array.strides, array.dtype, array.flags.writeable, address & LOW_BITS)

    def plain_facts(self, array: Any) -> Facts | None:
        """Return the facts that `read` gives, or None for a subclass or an array that has no plain memory."""
        try:
            return self.read(array)[1] if type(array) in self.plain_types else None
        except RuntimeError:
            return None

    def span(self, name: str, array: Any) -> Span:
        if isinstance(array, np.ma.MaskedArray):
            raise InvalidInput(f"{name} is a masked array, whose mask a kernel cannot see; pass {name}.filled(0)")
        return Span(
            dtype=element_type(name, array.dtype),
            shape=array.shape,
            strides=array.strides,
            address=array.ctypes.data,
            place=HOST,
            is_writable=array.flags.writeable,
        )

    def allocator(self, span: Span, like: Any) -> Callable[[], tuple[Any, int]]:
        """Make dense, aligned arrays on the device of `like`, and give each with its address."""

        def allocate() -> tuple[Any, int]:
            try:
                block = aligned_bytes(span.size * span.dtype.bytes, 0)
            except (MemoryError, ValueError) as error:
                raise out_of_memory(
                    f"a result of shape {span.shape} does not fit in memory; use smaller sizes"
                ) from error
            return block.view(span.dtype.numpy).reshape(span.shape), block.ctypes.data

        return allocate

    def holding_type(self, dtype: DType) -> DType:
        """Give the type of this library's arrays for the elements or scales of a `Quantized`."""
        return dtype

    def scratch(self, place: str) -> Scratch | None:
        """Give the library's allocator for work on its current stream, if it has one."""
        return None

    def stream(self, place: str) -> Callable[[], int]:
        """Give the stream on which to launch."""
        return lambda: 0

    def finished(self, written: Sequence[Any], device: Device) -> None:
        """Called after the launches, if the caller supplied outputs or `must_finish` is set."""

    def from_host(self, values: Array, like: Any) -> Any:
        """Return a small array on the device of `like`."""
        return values

    def as_offsets(self, array: Any) -> Any:
        """Return the array as contiguous 32-bit integers.

        One that is so already, or holds no integers, stays as it is.
        """
        if array.dtype.kind not in "iu" or (array.dtype == np.int32 and array.flags.c_contiguous):
            return array
        return np.ascontiguousarray(array.astype(np.int64).clip(-1, 2**31 - 1), np.int32)


NUMPY = Library()


def element_type(name: str, dtype: object) -> DType:
    try:
        found = dtype_named(dtype)
    except InvalidInput:
        raise unreadable(name, dtype) from None
    if found.is_sub_byte:  # NumPy gives each of these a byte of its own.
        raise InvalidInput(f"{name} holds {dtype} unpacked; pass gemmsmith.quantize({name}.astype('f4'), '{found}')")
    return found


def unreadable(name: str, dtype: object) -> InvalidInput:
    choices = ", ".join(dict.fromkeys(known.numpy.name for known in DTYPES.values()))
    return InvalidInput(
        f"{name} holds {dtype}, which no kernel reads; convert it to one of {choices}, "
        "or wrap a quantized operand in gemmsmith.Quantized"
    )
