"""A product as one of XLA's operations. XLA allocates its results and scratch, and calls back with its stream."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gemmsmith.api.arrays.dlpack import span_of
from gemmsmith.api.arrays.libraries import LOW_BITS, element_type
from gemmsmith.api.arrays.outlines import Outline
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.encoded import parts_of, turned_shape
from gemmsmith.api.epilogue.arguments import flattened
from gemmsmith.api.epilogue.routine import FusedRoutine, routine_type
from gemmsmith.api.epilogue.tracing import Result
from gemmsmith.api.jax.calls import Arrays, Call
from gemmsmith.api.options import ROLES, Arguments
from gemmsmith.arithmetic import round_up
from gemmsmith.kernels.description import WORKSPACE, WORKSPACE_ALIGN


def _default_place() -> str:
    """Give the device that the computation will most likely run on. Any other is planned for when it comes up."""
    device = jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform == "cpu":
        return HOST
    return f"{'hip' if 'rocm' in device.client.platform_version.lower() else 'cuda'}:{device.local_hardware_id}"


class Operation:
    """It holds no traced array, since XLA keeps its callback for as long as the compiled program."""

    def __init__(self, call: Call, arguments: Arguments) -> None:
        self.names = [name for name in arguments if name in ROLES]
        self._options = {name: value for name, value in arguments.items() if name not in ROLES}
        self._spans = {}
        for name in self.names:
            span = Span.dense(element_type(name, arguments[name].dtype), arguments[name].shape, HOST)
            if name in call.turned:
                span = replace(span, shape=turned_shape(span.shape), strides=turned_shape(span.strides))
            self._spans[name] = span
        self._routine = functools.cache(self._planned)
        self.likely = self._routine(_default_place(), (0,) * len(self.names))
        made = self.likely.to_allocate.items()
        self.results = {name: jax.ShapeDtypeStruct(span.shape, span.dtype.numpy) for name, span in made}
        self.scalars = self.likely.scalars(self._options)

    def _planned(self, place: str, low_bits: tuple[int, ...]) -> Routine:
        outlines = {
            name: Outline(replace(span, place=place, address=address))
            for (name, span), address in zip(self._spans.items(), low_bits, strict=True)
        }
        return routine_type(self._options)(self._options | outlines)

    def run(self, context: Any, outputs: list[Any], *inputs: Any) -> None:
        *made, scratch = [span_of("a result", buffer.__dlpack__()) for buffer in outputs]
        given = [span_of(name, buffer.__dlpack__()).address for name, buffer in zip(self.names, inputs, strict=True)]
        routine = self._routine(scratch.place, tuple(address & LOW_BITS for address in given))
        roles = map(ROLES.__getitem__, (*self.names, *routine.to_allocate))
        addresses = dict(zip(roles, (*given, *(span.address for span in made)), strict=True))
        if scratch.place == HOST:
            routine.run_host_arrays(addresses, self.scalars, 0)
            return
        if routine.prepared.launches.workspace_bytes + WORKSPACE_ALIGN <= scratch.size:
            addresses[WORKSPACE] = round_up(scratch.address, WORKSPACE_ALIGN)
        routine.run(addresses, self.scalars, context.stream)


def operation(call: Call, arrays: Arrays) -> tuple[Operation, Arguments]:
    """Check and lower the call. It also gives its arguments in their flat form."""
    arguments = flattened(call.arguments(arrays))
    arguments |= parts_of(arguments["a"], arguments["b"])
    return Operation(call, arguments), arguments


def launch(call: Call, arrays: Arrays) -> Any:
    planned, arguments = operation(call, arrays)
    routine = planned.likely
    routine.run  # noqa: B018  (It compiles, so that refusals come while tracing.)
    launches = routine.prepared.launches
    scratch_bytes = 1 if routine.place == HOST else launches.workspace_bytes + WORKSPACE_ALIGN
    *made, _ = buffer_callback(
        planned.run,
        [*planned.results.values(), jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)],
        # XLA may then replay it with no Python. Counters belong to a captured graph, which XLA copies and updates.
        command_buffer_compatible=not launches.counter_bytes,
    )(*(arguments[name] for name in planned.names))
    results = routine.result(dict(zip(routine.to_allocate, made, strict=True)))
    return zeroed_past_groups(results, routine, arguments.get("offsets"))


def zeroed_past_groups(results: Any, routine: Routine, offsets: Any) -> Any:
    """Zero the rows past the last offset. No group writes them, and in JAX no value may be undefined."""
    if routine.product.type.ragged_axis != "m":
        return results
    is_written = jnp.arange(routine.dimensions[0]) < jnp.max(offsets, initial=0)
    if not isinstance(routine, FusedRoutine):
        return _filled(results, is_written, 0, 0)
    trace = routine.fused.trace
    pairs = zip(results if trace.is_tuple else [results], trace.results, strict=True)
    zeroed = tuple(_zeroed(array, result, is_written) for array, result in pairs)
    return zeroed if trace.is_tuple else zeroed[0]


def _zeroed(array: Any, result: Result, is_written: Any) -> Any:
    """Zero the unwritten rows of one of an epilogue's results, if it has rows."""
    if "m" not in result.axes:
        return array
    axis = result.placement.rows[-1] or 0  # A single row has no axis of its own, and any will do.
    if not result.format:
        return _filled(array, is_written, axis, 0)
    data = _filled(array.data, is_written, axis, 0)
    return replace(array, data=data, scales=_filled(array.scales, is_written, axis, 1))  # An MX scale cannot be 0.


def _filled(array: Any, is_written: Any, axis: int, value: int) -> Any:
    """Put `value` wherever `is_written`, which runs along this axis, is false."""
    shape = [-1 if each == axis else 1 for each in range(array.ndim)]
    return jnp.where(is_written.reshape(shape), array, jnp.full((), value, array.dtype))
