"""The quantising kernel, and its launch for one matrix's sizes and strides."""

import functools
from collections.abc import Mapping

from gemmsmith.arithmetic import round_up, smaller
from gemmsmith.kernels import Argument, Launch, Launches, Ref
from gemmsmith.kernels.description import WORKSPACE, tensor_arguments
from gemmsmith.kernels.quantize.kernel import MAX_PEAKS, NOT_FINITE, build_quantizer, covered, tiles
from gemmsmith.problem import Strides
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.quantization import Quantization
from gemmsmith.runtime.cache import cached_source
from gemmsmith.runtime.device import KernelSource
from gemmsmith.targets import Target


@functools.lru_cache(maxsize=256)
def quantizer_source(quantization: Quantization, target: Target, role: str) -> KernelSource:
    key = f"{target.id} {role} {quantization!r}"
    return cached_source(key, target, functools.partial(build_quantizer, quantization, target, role))


def quantizer_kernels(quantization: Quantization, target: Target) -> dict[str, KernelSource]:
    roles = ("peaks", "quantize") if quantization.has_global_scale else ("quantize",)
    return {role: quantizer_source(quantization, target, role) for role in roles}


def quantizer_launches(
    quantization: Quantization, sizes: Mapping[str, int], strides: Mapping[str, Strides], target: Target
) -> Launches:
    """`strides` has every tensor that the kernel names. The launch takes their addresses under the same names."""
    arguments: dict[str, Argument] = {**sizes, NOT_FINITE: Ref(NOT_FINITE), "peaks": Ref(WORKSPACE)}
    for name, own in strides.items():
        arguments |= tensor_arguments(name, Ref(name), own)
    count = tiles(quantization, target).groups(covered(quantization, sizes))
    groups = {"quantize": count * sizes["batch"]}
    if quantization.has_global_scale:
        arguments["peak_count"] = peak_count = round_up(smaller(count, MAX_PEAKS), 4)
        groups = {"peaks": peak_count * sizes["batch"], **groups}
    steps = tuple(Launch(role, own, arguments) for role, own in groups.items() if groups["quantize"])
    return Launches(steps, groups.get("peaks", 0) * F32.bytes, 0)
