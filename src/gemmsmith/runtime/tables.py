"""Compiling and binding the small kernels round a layer's products, which take dense arrays by name."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from gemmsmith import ir
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import Argument, Launch, Launches, Ref
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.runtime.cache import cached_source
from gemmsmith.runtime.device import Device, Executable, KernelSource
from gemmsmith.targets import Target


@functools.lru_cache(maxsize=256)
def source_of(write: Callable[..., None], target: Target, *form: Hashable) -> KernelSource:
    key = f"{target.id} {write.__name__} {form!r}"

    def build() -> ir.Kernel:
        with ir.building(write.__name__, target, AUXILIARY_THREADS) as builder:
            if target.dependent_launch:
                ir.await_earlier_kernels()
            write(*form)
        return builder.finish()

    return cached_source(key, target, build)


def check_count(count: int) -> None:
    """Refuse a count that a kernel's 32-bit index cannot reach."""
    if count > MAX_SIZE:
        raise Unsupported(f"{count} rows or vectors are more than one launch can count; pass fewer tokens at a time")


def bound(
    device: Device,
    kernels: Mapping[str, KernelSource],
    groups: int,
    numbers: Mapping[str, int],
    tables: Sequence[str],
    settings: Mapping[str, float] | None = None,
) -> Executable:
    """Launch each kernel on that many work-groups. `numbers` are counts, and `settings` any other values."""
    check_count(max(numbers.values()))
    arguments: dict[str, Argument] = {**numbers, **(settings or {}), **{name: Ref(name) for name in tables}}
    steps = tuple(Launch(role, groups, arguments) for role in kernels if groups)
    return device.bind(kernels, Launches(steps, 0, 0))
