"""The main kernel, and what each main loop puts into it. The functions of a row take that loop's geometry."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from gemmsmith.kernels.auxiliary.whole_sums import reserve_whole_matrix
from gemmsmith.kernels.cooperative.loop import cooperative_gemm
from gemmsmith.kernels.description import Call, KernelDescription, Launch, Placed, tensor_arguments
from gemmsmith.kernels.operands.pairs import check_reach_of_copy, second_halves
from gemmsmith.kernels.references import Argument
from gemmsmith.kernels.specialized.loop import specialized_gemm
from gemmsmith.kernels.specialized.tensor_maps import ring_arguments
from gemmsmith.kernels.specialized.warps import multiply_in_warps
from gemmsmith.kernels.specialized.wide import multiply_wide
from gemmsmith.solution import Geometry
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.schedule import slot_bytes

MAIN = "gemm"


@dataclass(frozen=True)
class LoopKernel:
    write: Callable[[Any], None]
    own_arguments: Callable[[Call, Any, Mapping[str, Placed]], dict[str, Argument]] = lambda *given: {}


LOOPS: dict[LoopName, LoopKernel] = {
    "cooperative": LoopKernel(cooperative_gemm),
    "tdm": LoopKernel(cooperative_gemm),
    "specialized": LoopKernel(specialized_gemm, ring_arguments),
    "specialized warps": LoopKernel(partial(specialized_gemm, multiply=multiply_in_warps), ring_arguments),
    "specialized wide": LoopKernel(partial(specialized_gemm, multiply=multiply_wide), ring_arguments),
}


class Gemm(KernelDescription):
    role = MAIN

    def __init__(self, g: Geometry) -> None:
        self.g, self.loop, self.threads = g, LOOPS[g.loop], g.threads
        self.cluster, self.occupancy = g.solution.cluster, g.solution.occupancy
        self.preloads_arguments = g.solution.preload_arguments

    def write(self) -> None:
        self.loop.write(self.g)

    def reserve(self, call: Call) -> None:
        if self.g.sums_whole_matrix:
            reserve_whole_matrix(call, self.g.kernel_type)
        call.arguments["partials"] = call.reserve(call.schedule.slots * slot_bytes(self.g))

    def launches(self, call: Call) -> Iterator[Launch]:
        arguments = dict(call.arguments)
        call.asked.check_parts(call.asked_strides)
        check_reach_of_copy(call, self.g)
        placed = call.placed | second_halves(call, self.g)
        for name, place in placed.items():
            arguments |= tensor_arguments(name, *place)
        arguments |= self.loop.own_arguments(call, self.g, placed)
        yield Launch(MAIN, call.schedule.workers * self.cluster, arguments)
