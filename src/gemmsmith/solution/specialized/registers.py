"""How the producer and the consumers of the warp-specialised loop divide a work-group's registers.

Three warpgroups start with 168 registers a thread. If the producer's threads keep 40, the two consumers can have 232.
The margins here and in the checks estimate what addresses and the epilogue take. ptxas has the last word.
"""

from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.targets.nvidia import MOST_PRODUCER_REGISTERS

if TYPE_CHECKING:
    from gemmsmith.solution.specialized.geometry import SpecializedGeometry

WARPGROUP_WAVES = 4
REGISTER_STEP = 8  # A thread's registers are a multiple of this.
LEAST_PRODUCER_REGISTERS, USUAL_PRODUCER_REGISTERS = 24, 40
MOST_CONSUMER_REGISTERS = 240
LOOP_WORDS = 28  # What a consumer's main loop needs besides its sums, when it also stores.
AMPLE_WORDS = 64  # With this many to spare beside the sums, no registers need to move.
# What an epilogue wants beside the sums: with no inputs, with those of the fixed options, and with a function's.
PLAIN_MARGIN, OPTIONS_MARGIN, FUNCTION_MARGIN = 28, 44, 76


class RegisterSplit(NamedTuple):
    """The registers of each role's threads."""

    producer: int
    consumer: int


def register_split(g: "SpecializedGeometry") -> RegisterSplit | None:
    """Return each role's registers, or None where the even share that the threads start with will do."""
    even = g.even_registers
    for_holding = LOOP_WORDS + g.result_words if g.solution.store_in_loop else 0
    if even > g.target.registers or g.consumer_words + max(AMPLE_WORDS, for_holding) <= even:
        return None
    usual = _leaving(g, USUAL_PRODUCER_REGISTERS)
    if side := g.gathered:  # Each of the producer's threads keeps several rows' addresses.
        has_more = g.supplied or g.kernel_type.contraction or g.kernel_type.tensors[side].far
        return _leaving(g, MOST_PRODUCER_REGISTERS) if has_more or g.boxes(side).lines > 128 else usual
    epilogue = g.kernel_type.epilogue
    margin = PLAIN_MARGIN if not epilogue.inputs else FUNCTION_MARGIN if epilogue.function else OPTIONS_MARGIN
    is_tight = g.consumer_words + max(margin, for_holding) > usual.consumer
    return _leaving(g, LEAST_PRODUCER_REGISTERS) if is_tight and not g.supplies_groups else usual


def _leaving(g: "SpecializedGeometry", for_producer: int) -> RegisterSplit:
    """Return the split in which the consumers share all that the producer does not keep."""
    consumers = g.consumer_waves // WARPGROUP_WAVES
    share = (g.even_registers * (consumers + 1) - for_producer) // consumers
    return RegisterSplit(for_producer, min(MOST_CONSUMER_REGISTERS, share // REGISTER_STEP * REGISTER_STEP))
