"""Low-bit weights as a plain 16-bit matrix, with the values that a product would multiply by."""

from dataclasses import replace
from typing import Any

from gemmsmith.api.arrays.libraries import LOW_BITS
from gemmsmith.api.arrays.math import converted, readable, type_in
from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.api.lowering import Lowered, lower, read_spans
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.options import ROLES
from gemmsmith.api.quantization.blocks import dequantize
from gemmsmith.api.quantization.weights import unsorted
from gemmsmith.arithmetic import round_up
from gemmsmith.kernels.auxiliary.decode import RUN
from gemmsmith.memo import Memo
from gemmsmith.problem import DType
from gemmsmith.runtime import Device, Executable
from gemmsmith.runtime.decoder import bind_decoder

_bound = Memo[object, tuple[Lowered, Executable | None]](limit=1024)


def decoded(weights: Quantized, dtype: DType) -> Any:
    """Weights on a GPU are decoded by a kernel, and others by their library."""
    xp, _, span = readable("data", weights.data)
    if (
        span.place != HOST
        and (result := decoded_by_kernel(weights, dtype, device_for(span.place, None, None))) is not None
    ):
        return result
    if quantized_type(weights.format).dtype.kind == "int" and weights.scales.itemsize == 2:
        weights = replace(weights, scales=converted(weights.scales, type_in(xp, dtype)))
    return converted(dequantize(weights), type_in(xp, dtype))


def decoded_by_kernel(weights: Quantized, dtype: DType, device: Device) -> Any:
    """Decode the weights, or return None for 6 bits, no scales, or a batch that repeats one matrix."""
    by_rows = weights if weights.axis == -1 else weights.mT
    library, (*rows, k) = library_of("data", weights.data), by_rows.shape
    place = library.span("data", weights.data).place
    padded, _ = library.allocator(Span.dense(dtype, (*rows, round_up(k, RUN)), place), weights.data)()
    # As the product of the result and the weights, all of their arrays are checked and described.
    arguments = {"a": padded[..., :k], **by_rows.mT._parts}
    spans = read_spans(arguments)
    key = (
        device,
        weights.format,
        weights.order,
        *((n, replace(s, address=s.address & LOW_BITS)) for n, s in spans.items()),
    )
    if (known := _bound.get(key)) is None:
        lowered = lower(arguments)
        is_served = lowered.problem.type.dequantizes("b") and lowered.problem.m == rows[-1]
        run = bind_decoder(lowered.problem, lowered.batches.strides, device) if is_served else None
        known = _bound[key] = lowered, run
    lowered, run = known
    if run is None:
        return None

    def launch(addresses: dict[str, int], stream: int) -> None:
        for shift in lowered.batches.shifts():
            run({role: address + shift[role] for role, address in addresses.items()}, {}, stream)

    if place == HOST:
        arrays = {ROLES[name]: span.at(span.address) for name, span in spans.items()}
        with device.holding({**arrays, "a": padded}, ["a"]) as held:
            launch(held, 0)
    else:
        launch({ROLES[name]: span.address for name, span in spans.items()}, library.stream(place)())
    result = arguments["a"]
    if weights.permutation is not None:
        result = unsorted(result, weights.permutation, readable("data", weights.data)[0])
    return result.swapaxes(weights.axis, -1)
