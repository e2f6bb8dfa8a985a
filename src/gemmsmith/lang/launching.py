"""From a Python function to a launch: describe the arguments, trace, compile, and run on a device."""

import functools
import inspect
import numbers
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith import emulator, ir
from gemmsmith.backends import compile_kernel
from gemmsmith.errors import DeviceError, InvalidInput, Unsupported
from gemmsmith.forking import fork_safe_lock
from gemmsmith.kernels import MAIN, Launch, Launches, Ref
from gemmsmith.lang.arguments import Arguments, Kind
from gemmsmith.lang.control import GROUPS_ACROSS
from gemmsmith.lang.debugging import CAPACITY, MAX_DUMP_BYTES, Dump, Report
from gemmsmith.lang.matrix import Matrix
from gemmsmith.lang.tracing import MARK, Line, Trace, counts, tracing
from gemmsmith.lang.values import Scalar
from gemmsmith.problem import Tensor
from gemmsmith.runtime import Device
from gemmsmith.runtime.device import KernelSource
from gemmsmith.targets import Target

_LAUNCH_OPTIONS = ("groups", "target", "device", "dump_bytes")


@dataclass(frozen=True)
class _Variant:
    """A kernel for one target, one set of argument types and one set of constants."""

    source: KernelSource
    trace: Trace


class Kernel:
    """Positional parameters are matrices and numbers. Keyword-only ones are constants, compiled in."""

    def __init__(self, function: Callable[..., None], waves: tuple[int, int]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._definition = Line(function.__code__.co_filename, function.__code__.co_firstlineno)
        self._name = "lang_" + re.sub(r"\W", "_", function.__name__, flags=re.ASCII)
        self._waves = waves
        self._variants = dict[object, _Variant]()
        self._lock = fork_safe_lock()
        for name, parameter in self._signature.parameters.items():
            if name in _LAUNCH_OPTIONS or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise self._definition.blamed(
                    InvalidInput, f"rename `{parameter}`: a kernel takes neither * and ** nor {_LAUNCH_OPTIONS}"
                )

    def __call__(self, *arguments: object, **constants: object) -> None:
        raise InvalidInput(f"a kernel is not called; use {self._function.__name__}.launch(..., groups=(rows, columns))")

    def launch(
        self,
        *arguments: Any,
        groups: tuple[int, int],
        target: str | None = None,
        device: str | None = None,
        dump_bytes: int = 2**22,
        **constants: Any,
    ) -> list[Dump]:
        """Run rows x columns work-groups, and return what they dumped. Devices are chosen as `matmul` does."""
        rows, columns = _grid(groups)
        if not isinstance(dump_bytes, int) or not 0 <= dump_bytes <= MAX_DUMP_BYTES:
            raise InvalidInput(f"dump_bytes={dump_bytes!r} must be a whole number from 0 to {MAX_DUMP_BYTES}")
        try:
            bound = self._signature.bind(*arguments, **constants)
        except TypeError as error:
            raise InvalidInput(f"{self._function.__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        given = Arguments(dict(zip(self._signature.parameters, bound.args, strict=False)), target, device)

        def run(variant: _Variant) -> list[Dump]:
            threads = self._threads(given.device.target)
            report = Report(variant.trace.sites, dump_bytes, threads, columns)
            extra = report.arrays if variant.trace.sites else {}
            values = {**given.values, **{name: Ref(name) for name in extra}}
            step = Launch(MAIN, rows * columns, {**values, GROUPS_ACROSS: columns, CAPACITY: report.capacity})
            if step.groups:
                given.run(
                    given.device.bind({MAIN: variant.source}, Launches((step,), 0, 0)), variant.trace.written, extra
                )
            return report.read()

        try:
            return run(self._variant(given.device, given.kinds, bound.kwargs))
        except DeviceError as error:
            if isinstance(error.__cause__, emulator.Fault):
                self._blame(error, run, self._variant(given.device, given.kinds, bound.kwargs, marks_lines=True))
            raise

    def _blame(self, error: DeviceError, run: Callable[[_Variant], object], marked: _Variant) -> None:
        """Scheduling mixes the code of statements, so run again with each kept apart, and see which one faults."""
        try:
            run(marked)
        except DeviceError as again:
            if isinstance(fault := again.__cause__, emulator.Fault):
                assembly = marked.source.compile().source.splitlines()

                def origin(number: int) -> Line:
                    marks = re.findall(rf"// {MARK} (\d+)", "\n".join(assembly[:number]))
                    return marked.trace.marks[int(marks[-1])] if marks else self._definition

                detail = re.sub(r"(?<=line )\d+", lambda found: str(origin(int(found[0])).number), fault.detail)
                raise origin(fault.line).blamed(DeviceError, f"{fault.kind}: {detail}") from error
        raise self._definition.blamed(DeviceError, error) from error

    def _threads(self, target: Target) -> int:
        return self._waves[0] * self._waves[1] * target.lanes

    def _variant(
        self, device: Device, kinds: Mapping[str, Kind], constants: Mapping[str, Any], *, marks_lines: bool = False
    ) -> _Variant:
        key = (device.target, *kinds.values(), *((type(value), value) for value in constants.values()), marks_lines)
        try:
            hash(key)
        except TypeError as error:
            raise InvalidInput(f"constants must be hashable, such as strings, numbers and tuples: {error}") from None
        with self._lock:
            if key not in self._variants:
                self._variants[key] = self._traced(device.target, kinds, constants, Trace(self._waves, marks_lines))
            variant = self._variants[key]
        try:
            device.resident_groups(variant.source)
        except Unsupported as error:
            raise self._definition.blamed(Unsupported, error) from None
        return variant

    def _traced(
        self, target: Target, kinds: Mapping[str, Kind], constants: Mapping[str, Any], trace: Trace
    ) -> _Variant:
        threads = self._threads(target)
        with tracing(trace, self._definition), ir.building(self._name, target, threads) as builder:
            if threads > target.max_threads:
                raise Unsupported(f"{target.name} runs at most {target.max_threads // target.lanes} waves; use fewer")
            ir.wave_id()  # It takes every lane to find, so it is found here, and goes again if nothing uses it.
            arguments = [
                Matrix(name, kind) if isinstance(kind, Tensor) else Scalar(ir.param(name, kind))
                for name, kind in kinds.items()
            ]
            if self._function(*arguments, **constants) is not None:
                raise InvalidInput("a kernel returns nothing; write its result with `lang.store`")
        built = builder.finish()
        compiled = functools.cache(lambda: compile_kernel(built, target))
        return _Variant(KernelSource(uuid.uuid4().hex, lambda: built, compiled), trace)


def _grid(groups: object) -> tuple[int, int]:
    is_pair = isinstance(groups, tuple | list) and len(groups) == 2
    if not (is_pair and all(isinstance(count, numbers.Integral) and int(count) >= 0 for count in groups)):  # type: ignore[attr-defined]
        raise InvalidInput(f"groups={groups!r} must be two whole numbers: (rows, columns) of work-groups")
    rows, columns = map(int, groups)  # type: ignore[call-overload]
    if rows * columns >= 2**31:
        raise InvalidInput(f"groups={groups!r} is too many; keep their product under 2**31")
    return rows, columns


def kernel(*, waves: tuple[int, int] = (1, 1)) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function a kernel whose work-groups have rows x columns `waves`."""
    rows, columns = counts(waves, 2, "waves")
    return lambda function: Kernel(function, (rows, columns))
