"""One kind of call, ready to launch. All that is left to do depends on addresses, or on numbers such as alpha."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gemmsmith import settings
from gemmsmith.api.arithmetic import kernel_scalars, wrapped
from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import HOST, check_apart
from gemmsmith.api.dispatch.devices import check_emulated_work, device_for
from gemmsmith.api.dispatch.memory import Constant, with_constants, with_scratch
from gemmsmith.api.dispatch.watching import NEEDS
from gemmsmith.api.einsum.lowering import lower_einsum
from gemmsmith.api.lowering import Lowered, check_groups, lower
from gemmsmith.api.options import NUMBERS, OUTPUTS, ROLES, Arguments
from gemmsmith.errors import InvalidInput
from gemmsmith.kernels import Ref
from gemmsmith.problem.epilogue.function import SECOND_HALF
from gemmsmith.runtime import Executable, Prepared
from gemmsmith.runtime.device import Addresses, Scalars
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.products import dimensions, product_for
from gemmsmith.solution import Solution
from gemmsmith.solution.tensile.names import fixed_fields

_SEED_STEP = 0x9E3779B9  # Between the launches of one call, so that each draws its own noise.


class Routine:
    """It holds no array, so it keeps no memory alive. Nothing is selected or compiled until it is needed."""

    _lower: Callable[[], Lowered]

    def __init__(self, arguments: Arguments) -> None:
        self._describe(arguments)
        self._equip(arguments)

    @classmethod
    def described(cls, arguments: Arguments) -> "Routine":
        """Make one that cannot run, from outlines of arrays."""
        routine = object.__new__(cls)
        routine._describe(arguments)
        return routine

    @classmethod
    def assembled(cls, attributes: dict[str, Any], lower: Callable[[], Lowered], arguments: Arguments) -> "Routine":
        """Make one from the attributes that `described` would give it."""
        routine = object.__new__(cls)
        routine.__dict__, routine._lower = attributes, lower
        routine._equip(arguments)
        return routine

    @functools.cached_property
    def lowered(self) -> Lowered:
        """Only an assembled routine starts without it, so the way to its first launch must not need it."""
        return self._lower()

    def _describe(self, arguments: Arguments) -> None:
        """Set the attributes that are plain data. `families` runs this on sizes that vary, so it makes no closure."""
        self.lowered = lowered = lower_einsum(arguments) if "subscripts" in arguments else lower(arguments)
        self.place = lowered.place
        self.asked_device = arguments.get("device")
        self.device = device_for(lowered.place, arguments.get("target"), self.asked_device)
        if not isinstance(solution := arguments.get("solution"), Solution | Mapping | None):
            raise InvalidInput(
                f"solution must be a Solution or a mapping such as {{'DepthU': 64}}, not {solution!r:.40}"
            )
        self.fixed = fixed_fields(solution, self.device.target, lowered.problem.type)
        self.written = tuple(name for name in OUTPUTS if name in arguments)
        self.product = product_for(lowered.problem.type, self.device, self.fixed)
        self.dimensions = dimensions(lowered.problem, lowered.batches.strides)
        self.constants: Mapping[str, Constant] = {}  # By role. A plan sets them before the first call.
        self.shortcuts_left = 4  # Autograd's modes each need their own, but an alpha that keeps changing must not.
        self.to_allocate = {"out": lowered.spans["out"]} if "out" in lowered.spans.keys() - arguments.keys() else {}
        self._repeats = math.prod(axis.size for axis in lowered.batches.outer)
        self._neighbours = self._distances(arguments)
        self._index = {name: value for name, value in arguments.items() if name == "activation_index"}
        self._numbers = tuple(name for name in NUMBERS if name in arguments)
        self._of_gather = lowered.gather.scalars if lowered.gather else {}
        self._last: tuple[list[Any], Scalars] = [], kernel_scalars(lowered.problem.type, arguments) | self._of_gather

    def _equip(self, arguments: Arguments) -> None:
        """Get the array library's functions."""
        self.library = library = library_of("a", arguments["a"])
        self._equip_allocators(arguments["a"])
        self.stream = None if self.place == HOST else library.stream(self.place)
        self.finished = library.finished if self.written or library.must_finish else None

    def _equip_allocators(self, like: Any) -> None:
        self.allocate = self.library.allocator(self.to_allocate["out"], like) if self.to_allocate else None

    def result(self, arrays: Arguments) -> Any:
        """Give what the call returns, from its arrays by argument."""
        return arrays["out"]

    def _distances(self, arguments: Arguments) -> list[tuple[str, str, str, str, int, int]]:
        """List, for each output and other array, the differences of address between which their bytes meet."""
        reach = {name: span.reach for name, span in self.lowered.spans.items() if span.size and name in arguments}
        return [
            (output, other, ROLES[output], ROLES[other], reach[other][0] - high, reach[other][1] - low)
            for output, (low, high) in reach.items()
            for other in reach
            if output in OUTPUTS and other != output
        ]

    @functools.cached_property
    def prepared(self) -> Prepared:
        return self.product.prepared(self.lowered.problem, self.lowered.batches.strides)

    @functools.cached_property
    def run(self) -> Executable:
        """Every launch of a call."""
        if NEEDS.get() is None:
            return self._bound()
        bound = functools.cache(self._bound)

        def run_unless_watched(addresses: Addresses, scalars: Scalars, stream: int) -> None:
            if (needs := NEEDS.get()) is None:
                bound()(addresses, scalars, stream)
            else:
                needs.append((self.product, self.dimensions))
                self._zero_outputs(addresses, stream)

        return run_unless_watched

    def _zero_outputs(self, addresses: Addresses, stream: int) -> None:
        """Code that goes on from a skipped product must not meet a NaN. A view with gaps in it is left as it is."""
        for name, span in self.lowered.spans.items():
            if name in OUTPUTS and span.reach == (0, size := span.size * span.dtype.bytes):
                self.device.zero(addresses[ROLES[name]], size, stream)

    def _bound(self) -> Executable:
        if self.device.is_emulated:
            check_emulated_work([self.lowered.problem], self.device, self.asked_device, self._repeats)
        if self._repeats == 1 and (found := self.product.bound(self.dimensions)):
            run, scratch_bytes = found
        else:
            run = self._repeated() if self._repeats > 1 else self.prepared.run
            scratch_bytes = self.prepared.launches.workspace_bytes
        run = with_scratch(run, scratch_bytes, self.library, self.place)
        if self.constants and self.stream and isinstance(self.device, Gpu):
            run = with_constants(run, self.constants, self.device)
        path = settings.record_file()
        is_recordable = not (self.product.type.contraction or self.product.type.gathered)
        return self._recorded(run, path) if path and is_recordable else run

    def _recorded(self, run: Executable, path: Path) -> Executable:
        """A record cannot hold a contraction's strides or an index of rows, so those are left out."""
        from gemmsmith.formats.workloads.recording import call_counter

        count = call_counter(path, self.lowered.problem)

        def recorded(addresses: Addresses, scalars: Scalars, stream: int) -> None:
            for _ in range(self._repeats):
                count()
            run(addresses, scalars, stream)

        return recorded

    def _repeated(self) -> Executable:
        prepared, batches = self.prepared, self.lowered.batches
        # An output that spans batches covers all the launches too, so only the first clears it.
        shared = [Ref(name) for name in prepared.problem.type.epilogue.across_batches]
        again = prepared.rebound(
            tuple(step for step in prepared.launches.steps if step.arguments.get("cleared") not in shared)
        )

        def run(addresses: Addresses, scalars: Scalars, stream: int) -> None:
            for index, shift in enumerate(batches.shifts()):
                moved = {
                    role: address + shift["b" if role == SECOND_HALF else role] for role, address in addresses.items()
                }
                seed = wrapped(int(scalars["seed"]) + index * _SEED_STEP)
                (again if index else prepared.run)(moved, {**scalars, "seed": seed}, stream)

        return run

    def scalars(self, arguments: Arguments) -> Scalars:
        numbers, scalars = self._last
        current = [tuple(value) if type(value := arguments[name]) is list else value for name in self._numbers]
        if current != numbers:
            given = dict(zip(self._numbers, current, strict=True))
            scalars = kernel_scalars(self.product.type, {**self._index, **given}) | self._of_gather
            self._last = current, scalars
        return scalars

    def check_overlap(self, addresses: Mapping[str, int]) -> None:
        for output, other, first, second, low, high in self._neighbours:
            if low < addresses[first] - addresses[second] < high:
                check_apart(output, other, self.lowered.spans, (addresses[first], addresses[second]))

    def launch(self, arguments: Arguments, addresses: dict[str, int]) -> Any:
        scalars = self.scalars(arguments) if self._numbers else self._last[1]
        if self._neighbours:
            self.check_overlap(addresses)
        run = self.run
        if self.allocate:
            result, addresses["d"] = self.allocate()
        else:
            result = arguments["out"]
        if self.stream:
            run(addresses, scalars, self.stream())
        else:
            self.run_host_arrays(addresses, scalars, 0)
        if self.finished:
            self.finished([arguments[name] for name in self.written], self.device)
        return result

    def run_host_arrays(self, addresses: Addresses, scalars: Scalars, stream: int) -> None:
        if "offsets" in addresses:
            check_groups(self.lowered, addresses)
        arrays = {ROLES[name]: span.at(addresses[ROLES[name]]) for name, span in self.lowered.spans.items()}
        with self.device.holding(arrays, list(self.lowered.problem.type.outputs)) as held:
            self.run(held, scalars, stream)
