"""PyTorch's tensors, on the CPU or a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.api.arrays.libraries import LOW_BITS, Facts, Library, Scratch, element_type
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.errors import DeviceError, InvalidInput
from gemmsmith.problem.dtypes import Array, DType
from gemmsmith.runtime import Device
from gemmsmith.runtime.memory import out_of_memory

_is_grad_enabled = torch.is_grad_enabled
_SIGNS_OF_FULL = ("out of memory", "can't allocate memory")


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


def _refused(what: str, error: RuntimeError) -> DeviceError:
    """Inductor's allocator and the CPU's raise plain RuntimeErrors when memory runs out."""
    is_full = isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_FULL)
    return (out_of_memory if is_full else DeviceError)(f"cannot allocate {what}: {error}")


class Torch(Library):
    name = "PyTorch"
    has_strides_in_elements = True
    plain_types = (torch.Tensor, torch.nn.Parameter)

    def read(self, array: Any) -> tuple[int, Facts]:
        address = array.data_ptr()
        return address, (
            array.shape,
            array.stride(),
            array.dtype,
            array.device,
            array.is_conj(),
            array.is_neg(),
            array.requires_grad and _is_grad_enabled(),
            address & LOW_BITS if address else None,
        )

    def span(self, name: str, array: Any) -> Span:
        if array.device.type not in ("cpu", "cuda"):
            raise InvalidInput(f"{name} is on the {array.device.type} device; move it to the CPU or a GPU")
        try:
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
        except RuntimeError:
            address = 0
        if array.layout != torch.strided or array.is_nested or (not address and array.numel()):
            raise InvalidInput(
                f"{name} has no plain memory (it is sparse, nested or being traced); "
                "pass a dense tensor, or use gemmsmith.torch under torch.compile"
            )
        if array.requires_grad and _is_grad_enabled():
            raise InvalidInput(
                f"{name} requires a gradient, which this call does not record; "
                f"use gemmsmith.torch.matmul, torch.no_grad() or {name}.detach()"
            )
        if array.is_neg():
            raise InvalidInput(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        dtype = element_type(name, array.dtype)
        vendor = "hip" if torch.version.hip else "cuda"
        return Span(
            dtype=dtype,
            shape=shape,
            strides=tuple(stride * dtype.bytes for stride in strides),
            address=address,
            place=f"{vendor}:{array.device.index}" if array.is_cuda else HOST,
            is_conjugate=array.is_conj(),
        )

    def allocator(self, span: Span, like: Any) -> Callable[[], tuple[Any, int]]:
        dtype, device, shape = _torch_type(span.dtype), like.device, span.shape
        strides = tuple([stride // dtype.itemsize for stride in span.strides])
        # Inductor's allocator takes half the time, but knows only the current device.
        quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) if like.is_cuda else None
        index, current = device.index, torch._C._cuda_getDevice if quick else int

        def allocate() -> tuple[Any, int]:
            try:
                if quick and current() == index:
                    tensor = quick(shape, strides, dtype)
                else:
                    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            except RuntimeError as error:
                raise _refused(f"a result of shape {shape}", error) from error
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, place: str) -> Scratch | None:
        """During a capture, PyTorch serves it from the graph's pool."""
        if place == HOST:
            return None
        index = int(place.partition(":")[2])
        quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        current, byte = torch._C._cuda_getDevice, torch.uint8

        def borrow(size: int) -> tuple[Any, int]:
            try:
                if quick and current() == index:
                    tensor = quick((size,), (1,), byte)
                else:
                    tensor = torch.empty(size, dtype=byte, device=torch.device("cuda", index))
            except RuntimeError as error:
                raise _refused(f"{size} bytes of workspace, which GEMMSMITH_WORKSPACE_MIB limits", error) from error
            return tensor, tensor.data_ptr()

        return borrow

    def stream(self, place: str) -> Callable[[], int]:
        # torch.cuda.current_stream() builds an object, which takes ten times as long. Inductor's code calls this too.
        return functools.partial(torch._C._cuda_getCurrentRawStream, int(place.partition(":")[2]))

    def finished(self, written: Sequence[Any], device: Device) -> None:
        torch.autograd.graph.increment_version(written)  # So that autograd notices if it had saved the old values.

    def from_host(self, values: Array, like: Any) -> Any:
        tensor = torch.from_numpy(values)
        if not values.ndim:  # A fill can be captured in a graph.
            return torch.full((), values.item(), dtype=tensor.dtype, device=like.device)
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InvalidInput(
                "a list cannot be copied to the GPU during graph capture; use grouped_matmul with offsets on the GPU"
            )
        return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor

    def as_offsets(self, array: Any) -> Any:
        if array.dtype == torch.int64:
            array = array.clamp(-1, 2**31 - 1).to(torch.int32)
        return array.contiguous()


TORCH = Torch()
