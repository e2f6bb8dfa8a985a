"""A routine whose epilogue is a function, which may have several results, or none that is a matrix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.api.arrays.spans import Span, check_separate
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.epilogue.arguments import Fused, argument_of
from gemmsmith.api.epilogue.arrays import at_line
from gemmsmith.api.epilogue.tracing import Result
from gemmsmith.api.options import ROLES, Arguments
from gemmsmith.api.quantization import scale_layout
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import F32, U8
from gemmsmith.problem.epilogue.function import INPUT_NAMES
from gemmsmith.runtime.device import Addresses, Scalars


class FusedRoutine(Routine):
    def _describe(self, arguments: Arguments) -> None:
        self.fused: Fused = arguments["epilogue"]
        super()._describe(arguments)
        spans, results = self.lowered.spans, self.fused.trace.results
        names = [name for result in results for name in (argument_of(result), result.scales) if name]
        made = {name: spans[name] for name in names if name not in arguments}
        scales = [result.scales for result in results if result.scales in made]
        # The shapes of the scales that have their rows side by side.
        self._turned = {name: made[name].shape for name in scales if made[name].dtype is F32}
        self.to_allocate = {name: self._stored(name, span) for name, span in made.items()}

    def _stored(self, name: str, span: Span) -> Span:
        if name in self._turned:
            return Span.dense(span.dtype, scale_layout.stored_shape(span.shape), span.place)
        return replace(span, dtype=U8) if span.dtype.is_sub_byte else span

    def _equip_allocators(self, like: Any) -> None:
        self.allocate = None
        self._allocators = {name: self.library.allocator(span, like) for name, span in self.to_allocate.items()}

    def launch(self, arguments: Arguments, addresses: dict[str, int]) -> Any:
        arrays = {"out": None, **arguments}
        self.allocate_results(arrays, addresses)
        super().launch(arrays, addresses)
        return self.result(arrays)

    def allocate_results(self, arrays: Arguments, addresses: dict[str, int]) -> None:
        """Add the results that the call did not pass to its `arrays` and `addresses`."""
        for name, allocate in self._allocators.items():
            arrays[name], addresses[ROLES[name]] = allocate()

    def result(self, arrays: Arguments) -> Any:
        results = tuple(self._result_of(result, arrays) for result in self.fused.trace.results)
        return results if self.fused.trace.is_tuple else results[0]

    def _result_of(self, result: Result, arrays: Arguments) -> Any:
        if not result.format:
            return arrays[argument_of(result)]
        from gemmsmith.api.operands import Quantized  # Its module calls `matmul`.

        scales = arrays[result.scales]
        if result.scales in self._turned:
            scales = scale_layout.view_of(scales, self._turned[result.scales])
        return Quantized(arrays[argument_of(result)], scales, result.format)

    def check_overlap(self, addresses: Mapping[str, int]) -> None:
        """A result may be the very same matrix as an input, if each of its elements is made from that one's."""
        for output, other, first, second, low, high in self._neighbours:
            if not low < addresses[first] - addresses[second] < high:
                continue
            spans, program = self.lowered.spans, self.product.type.epilogue.program
            layouts = {(span.dtype.bits, span.shape, span.steps) for span in (spans[output], spans[other])}
            is_in_place = (
                other in (*INPUT_NAMES, "c")
                and first in program.sinks
                and (len(layouts), addresses[first]) == (1, addresses[second])
                and program.columns_of(first) == program.columns_of(second)
            )
            if not is_in_place:
                views = (spans[name].at(addresses[ROLES[name]]) for name in (output, other))
                check_separate(self.fused.label(output), next(views), self.fused.label(other), next(views))

    def run_host_arrays(self, addresses: Addresses, scalars: Scalars, stream: int) -> None:
        for name, length, line in self.fused.trace.picks:
            indices = self.lowered.spans[name].at(addresses[name])
            if (is_outside := (indices < -length) | (indices >= length)).any():
                at = np.argwhere(is_outside)[0].tolist()
                text = f"{self.fused.label(name)}{at} is {indices[tuple(at)]}, out of range for an axis of {length}"
                raise at_line(line, text, InvalidInput)
        super().run_host_arrays(addresses, scalars, stream)


def routine_type(arguments: Arguments) -> type[Routine]:
    return FusedRoutine if "epilogue" in arguments else Routine
