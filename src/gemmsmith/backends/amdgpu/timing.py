"""Rough costs in cycles, for placing instructions and for the model. None is measured; no result depends on them."""

from gemmsmith.backends.amdgpu.machine import MARKERS, Inst, Unit
from gemmsmith.targets import AmdTarget

LDS_LATENCY = 128
MEMORY_LATENCY = 800
MEMORY_BYTES_PER_CYCLE = 64  # Into one compute unit.


def issue_cycles(inst: Inst, target: AmdTarget) -> int:
    """Return the cycles for which an instruction keeps its own wave from issuing another."""
    if inst.unit in MARKERS:
        return 0
    if inst.unit is Unit.NOP and inst.uses and isinstance(inst.uses[0], int):
        return target.vector_issue_cycles * (inst.uses[0] + 1)
    return target.vector_issue_cycles * (4 if inst.unit is Unit.TRANSCENDENTAL else 1)
