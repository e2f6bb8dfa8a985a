"""Where AMD hardware does not wait for a result by itself.

Distances are wait states: each instruction in between is one. They are what LLVM 22's hazard recogniser
inserts for each pair, and tests/backends/amdgpu/test_hazard_tables.py asks it again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemmsmith.targets.target import MatrixInstruction


class AfterMatrix(NamedTuple):
    """From a matrix instruction to the next one that touches its result."""

    read: int  # By vector arithmetic, or as a factor.
    stored: int  # By a memory or LDS instruction.
    overwritten: int
    overlapped: int  # As part of another accumulator.
    accumulated: int = 0  # As the same accumulator, by the same instruction.


@dataclass(frozen=True, kw_only=True)
class Hazards:
    counts_wait_states: bool = False  # The distances apply. RDNA has none.
    # By the kind of factor ("narrow", "f32" or "f64") and the passes of four cycles.
    after_matrix: Mapping[tuple[str, int], AfterMatrix] = field(default_factory=dict)
    # From vector arithmetic that writes a register, to what reads it.
    vector_to_matrix: int = 0
    vector_to_lane_read: int = 0
    vector_to_accumulator_write: int = 0
    vector_to_memory_across_f64: int = 0  # If an f64 matrix instruction lies in between.
    scalar_result_to_memory: int = 0
    scalar_result_to_vector: int = 0
    transcendental_to_vector: int = 0
    dot_to_other: int = 0  # Anything but the same instruction adding to it.
    accumulator_write_to_read: int = 0
    accumulator_move_to_memory: int = 0
    wide_store_to_overwrite: int = 0
    m0_to_copy: int = 0
    # These are settled by an instruction that waits, not by distance.
    waits_for_transcendentals: bool = False
    waits_for_scalar_writes: bool = False  # To registers that vector arithmetic has read before.
    waits_between_halves: bool = False  # A wave of 64 runs as two halves, between which results are not forwarded.
    guards_scalar_reads: bool = False  # An access may read its scalar registers after a later instruction wrote them.
    coexecutes: bool = False  # Vector arithmetic runs beside matrix and transcendental instructions, unchecked.

    def after(self, instruction: MatrixInstruction) -> AfterMatrix:
        kind = instruction.a_type.name if instruction.a_type.name in ("f32", "f64") else "narrow"
        return self.after_matrix[kind, instruction.cycles // 4]

    @staticmethod
    def beside_matrix(instruction: MatrixInstruction) -> int:
        """Return the vector instructions that may run before this one has finished, where the target `coexecutes`."""
        return 0 if instruction.a_type.bits == 32 else instruction.cycles // (4 if instruction.is_sparse else 2)


def _in_passes(kind: str, read: int, overlapped: int, two_pass_again: int = 0) -> dict[tuple[str, int], AfterMatrix]:
    """Distances that are the passes plus a constant."""
    return {
        (kind, n): AfterMatrix(n + read, n + read, n + read, n + overlapped, two_pass_again * (n == 2))
        for n in (2, 4, 8, 16)
    }


_F64_SMALL, _F64_LARGE = AfterMatrix(6, 9, 6, 4, 4), AfterMatrix(11, 18, 11, 9)

GCN5 = Hazards(counts_wait_states=True, scalar_result_to_memory=5, wide_store_to_overwrite=1, m0_to_copy=1)
GCN3 = replace(GCN5, m0_to_copy=0)
CDNA1 = replace(
    GCN5,
    after_matrix={(kind, n): AfterMatrix(n + 2, n + 2, n - 1, 2) for kind in ("narrow", "f32") for n in (2, 8, 16)},
    vector_to_matrix=2,
    vector_to_accumulator_write=2,
    accumulator_write_to_read=3,
    accumulator_move_to_memory=2,
)
CDNA2 = replace(
    GCN5,
    after_matrix={
        **_in_passes("narrow", 3, 0),
        **_in_passes("f32", 3, 0),
        ("f64", 4): _F64_SMALL,
        ("f64", 8): _F64_LARGE,
    },
    vector_to_matrix=2,
    vector_to_memory_across_f64=2,
    dot_to_other=3,
)
CDNA3 = replace(
    CDNA2,
    after_matrix={**CDNA2.after_matrix, **_in_passes("narrow", 3, 1, 2), **_in_passes("f32", 2, 0, 2)},
    vector_to_lane_read=1,
    vector_to_memory_across_f64=0,
    scalar_result_to_vector=2,
    transcendental_to_vector=1,
    wide_store_to_overwrite=2,
)
CDNA4 = replace(
    CDNA3,
    after_matrix={
        **_in_passes("narrow", 4, 2),
        ("narrow", 2): AfterMatrix(5, 5, 5, 4, 2),
        **_in_passes("f32", 2, 0, 2),
        ("f64", 8): _F64_SMALL,
        ("f64", 16): AfterMatrix(19, 18, 11, 17),
    },
)
NONE = Hazards()
RDNA1 = Hazards(guards_scalar_reads=True)
RDNA3 = Hazards(waits_for_transcendentals=True)
RDNA4 = Hazards(waits_for_scalar_writes=True)
CDNA5 = Hazards(coexecutes=True)
