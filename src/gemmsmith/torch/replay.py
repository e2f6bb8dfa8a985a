"""Repeating a pass from addresses alone.

A training step can be bound by the host, and most of a layer's time there goes into views and argument
checks whose outcome never changes. So the first run of a pass notes its allocations and launches, and a
later run on tensors of the same kind does only those. A pass that also runs something of PyTorch's, such as
a copy, shows that by using memory that the notes do not know, and is always run in full.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.dispatch.bound import BoundKernels
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.operands import Quantized
from gemmsmith.api.quantization.blocks import quantizer_for, wrapped
from gemmsmith.problem import dtype_named
from gemmsmith.runtime.device import Scalars
from gemmsmith.torch.modes import precision

Tensors = Sequence[Tensor | None]
_tapes: dict[Hashable, Any] = ROUTINES.shortcuts  # Dropped with the routines, such as when a library is loaded.


class Launcher:
    """What a pass allocates and multiplies with."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Allocate an output of `matmul`."""
        return like.new_empty(shape, dtype=dtype)

    def matmul(self, a: Any, b: Any, **options: Any) -> Any:
        return gemmsmith.matmul(a, b, **{"precision": self.precision, **options})

    def quantize(self, x: Tensor, format: str, *axes: int) -> tuple[Quantized, ...]:
        return gemmsmith.quantize(x, format, axis=axes)

    def grouped_matmul(self, a: Tensor, b: Any, offsets: Tensor, **options: Any) -> Any:
        return gemmsmith.grouped_matmul(a, b, offsets, precision=self.precision, **options)

    def launch(self, kernels: BoundKernels, tensors: dict[str, Tensor]) -> None:
        kernels.launch({name: tensor.data_ptr() for name, tensor in tensors.items()})


class _Launch(NamedTuple):
    routine: Routine | BoundKernels
    scalars: Scalars
    addresses: dict[str, int]


class _Recorder(Launcher):
    def __init__(self, precision: str | None) -> None:
        super().__init__(precision)
        self.made: list[Tensor] = []
        self.operands: list[object] = []  # Kept alive too, so that an address names one tensor.
        self.launches: list[_Launch] = []
        self.is_complete = True

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        self.made.append(super().empty(like, shape, dtype))
        return self.made[-1]

    def matmul(self, a: Any, b: Any, **options: Any) -> Any:
        return self._product({"a": a, "b": b}, options)

    def quantize(self, x: Tensor, format: str, *axes: int) -> tuple[Quantized, ...]:
        if not (quantizer := quantizer_for(x, format, axes)):
            found = super().quantize(x, format, *axes)
            if not (quantizer := quantizer_for(x, format, axes)):  # No one kernel does it, so the pass is not replayed.
                self.is_complete = False
                return found
        made = quantizer.launch(addresses := {"x": x.data_ptr()})
        self.made += made.values()
        self.launches.append(_Launch(quantizer.kernels, {}, addresses))
        self.operands.append(x)
        return tuple(wrapped(quantizer.views(made), format, quantizer.axes))

    def grouped_matmul(self, a: Tensor, b: Any, offsets: Tensor, **options: Any) -> Any:
        return self._product({"a": a, "b": b, "offsets": offsets}, options)

    def launch(self, kernels: BoundKernels, tensors: dict[str, Tensor]) -> None:
        super().launch(kernels, tensors)
        self.launches.append(_Launch(kernels, {}, {name: tensor.data_ptr() for name, tensor in tensors.items()}))
        self.operands.append(tensors)

    def _product(self, operands: dict[str, Any], options: dict[str, Any]) -> Any:
        given = {**operands, "precision": self.precision, **options}
        routine, arguments, addresses = ROUTINES.find(given, tuple(operands))
        result = routine.launch(arguments, addresses)  # It adds the results' addresses.
        if options.get("out") is None:
            self.made += result if isinstance(result, tuple) else (result,)
        self.launches.append(_Launch(routine, routine.scalars(arguments), dict(addresses)))
        self.operands += given, arguments  # The latter hold what the call made on its way, such as decoded weights.
        return result

    def tape(self, inputs: Tensors, results: Tensors) -> "_Tape | None":
        known = [tensor.data_ptr() for tensor in (*inputs, *self.made) if tensor is not None]
        returned = [tensor.data_ptr() for tensor in results if tensor is not None]
        used = {address for launch in self.launches for address in launch.addresses.values()}
        is_closed = all(known) and len(set(known)) == len(known) and used.union(returned) <= set(known)
        return _Tape(self, known, results) if is_closed and self.is_complete and self.launches else None


class _Tape:
    """Tensors are numbered: the inputs that are present, and then those that the pass makes."""

    def __init__(self, recorder: _Recorder, known: list[int], results: Tensors) -> None:
        first = recorder.launches[0].routine
        place, inputs = first.place, len(known) - len(recorder.made)
        shapes = {tensor.data_ptr(): tuple(tensor.shape) for tensor in (*recorder.made, *results) if tensor is not None}
        self.stream = first.stream or int
        self.allocators = [
            TORCH.allocator(Span.dense(dtype_named(tensor.dtype), shapes[tensor.data_ptr()], place), tensor)
            for tensor in recorder.made
        ]
        self.launches = [
            (
                routine.run_host_arrays if place == HOST else routine.run,
                scalars,
                [(role, known.index(address)) for role, address in addresses.items()],
            )
            for routine, scalars, addresses in recorder.launches
        ]
        self.results = [None if tensor is None else known.index(tensor.data_ptr()) - inputs for tensor in results]

    def __call__(self, addresses: list[int]) -> list[Tensor | None]:
        made, stream = [], self.stream()
        for allocate in self.allocators:
            tensor, address = allocate()
            made.append(tensor)
            addresses.append(address)
        for run, scalars, slots in self.launches:
            run({role: addresses[slot] for role, slot in slots}, scalars, stream)
        return [None if index is None else made[index] for index in self.results]


def replayed(run: Callable[..., list[Any]], inputs: Tensors, *settings: Hashable) -> list[Any]:
    """Call `run(launcher, *inputs, *settings)`, which never looks at the inputs' values.

    It gives new dense tensors. Its launches may also write inputs that autograd does not watch.
    """
    multiplied_as = precision(inputs[0])
    key, addresses = [run, multiplied_as, *settings], []
    try:
        for tensor in inputs:
            if tensor is None:
                key.append(None)
            else:
                address, facts = TORCH.read(tensor)
                addresses.append(address)
                key.append(facts)
    except RuntimeError:  # It has no plain memory, which `matmul` explains.
        return run(Launcher(multiplied_as), *inputs, *settings)
    tape = _tapes.get(label := tuple(key), False)
    if tape:
        return tape(addresses)  # type: ignore[no-any-return]
    if tape is None:
        return run(Launcher(multiplied_as), *inputs, *settings)
    results = run(recorder := _Recorder(multiplied_as), *inputs, *settings)
    _tapes[label] = recorder.tape(inputs, results)
    return results
