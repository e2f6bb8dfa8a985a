"""The shared memory of the warp-specialised loop's epilogue: the boxes that it stores, and those that it reads.

Whatever they take, the ring of stages cannot have. So each box is as wide, and each queue as deep, as costs no stage.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gemmsmith.problem import Tensor
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.tiling import Tiling

MAX_STAGES = 16
FEW_STAGES, AMPLE_STAGES = 4, 5
STORE_ROWS = 16  # What one wave holds of an instruction tile, and stores with one bulk copy.
STORE_BUFFERS = 2
MOST_WIDE_OUTPUTS = 2
INPUT_ROW_BYTES = 64  # Of the boxes in which the epilogue's matrices are staged,
INPUT_DEPTHS = (4, 3, 2)  # and how many of those a wave may have room for.
REMAP_BYTES = 2560  # For each wave.


@dataclass(frozen=True)
class StoreGeometry(Tiling):
    """The part of `SpecializedGeometry` that follows from the epilogue."""

    if TYPE_CHECKING:

        @cached_property
        def gathered(self) -> str: ...
        @property
        def consumer_waves(self) -> int: ...
        def _stages_beside(self, epilogue_bytes: int) -> int: ...

    @property
    def bulk_outputs(self) -> list[str]:
        is_final = not (self.has_finishing_kernel or self.solution.is_atomic)
        outputs, sinks = self.kernel_type.outputs, self.kernel_type.epilogue.program.sinks
        matrices = [name for name, tensor in outputs.items() if len(tensor.axes) == 2 and name in sinks]
        matrices = [name for name in matrices if name not in self._unsettled]
        return matrices if self.solution.store == "bulk" and is_final else []

    @property
    def _unsettled(self) -> set[str]:
        """The tensors that a call may leave null or change, for which no descriptor or buffer can be made."""
        return self.kernel_type.run_time.names if self.kernel_type.run_time else set()

    @property
    def store_axes(self) -> str:
        """The axes along which a box of results has its rows and its columns."""
        return "nm" if self.solution.swap else "mn"

    @property
    def transposes_boxes(self) -> bool:
        """Whether a wave's rows lie along D's contiguous axis. `stmatrix` then writes each box transposed."""
        return self.solution.store == "bulk" and self.kernel_type.d.fastest == self.store_axes[0]

    @property
    def store_span(self) -> int:
        """The places that a wave holds side by side: those of one instruction tile."""
        return self.instruction.n // 2 if 0 < self.pair_step < self.instruction.n else self.instruction.n

    @cached_property
    def store_columns(self) -> int:
        """The columns of the widest box of results. Wide boxes store faster, but must not cost a stage."""
        widest = LINE_BYTES * 8 // max(map(self.place_bits, self.bulk_outputs))
        if self.solution.tile_rows:  # Which width would cost a stage depends on the launch.
            return widest if self.consumer_waves <= 8 else widest // 2
        program = self.kernel_type.epilogue.program
        outputs = sum(program.columns_of(name).parts for name in self.bulk_outputs)
        if outputs > MOST_WIDE_OUTPUTS and self._stageable_inputs and self.gathered:
            widest //= 2  # Each box waits in registers until it is whole, and a gathering producer has none to spare.
        runs = [pairs for name in self.bulk_outputs if (pairs := program.columns_of(name).pairs) > 1]
        even = math.gcd(widest, self.store_span, *runs)
        if runs:
            return even
        inputs = len(self._stageable_inputs) * self.consumer_waves * INPUT_DEPTHS[-1] * STORE_ROWS * INPUT_ROW_BYTES
        least = even if even >= widest // 4 else widest // 2  # Rows of less than a sector are never worth a stage.
        most = self._stages_beside(self._patches(least) + inputs)
        wanted = self.solution.stages or min(max(most, FEW_STAGES), AMPLE_STAGES)
        widths = [columns for columns in (widest, widest // 2) if columns <= self.store_span]
        return next(
            (columns for columns in widths if self._stages_beside(self._patches(columns) + inputs) >= wanted), even
        )

    @property
    def box_columns(self) -> list[int]:
        """The boxes in which an instruction tile is stored, side by side: 176 places are 64, 64, 32 and 16."""
        whole, rest = divmod(self.store_span, self.store_columns)
        if self.transposes_boxes:  # Places are then the lines of a box, of which there may be any number.
            return [self.store_columns] * whole + [rest] * bool(rest)
        return [self.store_columns] * whole + [columns for columns in (128, 64, 32, 16, 8, 4) if rest & columns]

    def place_bits(self, name: str) -> int:
        """Return what each place takes of a box of this output. Alternating columns share their boxes."""
        is_alternating = self.kernel_type.epilogue.program.columns_of(name).pairs == 1
        return self.kernel_type.outputs[name].dtype.bits * (2 if is_alternating else 1)

    def _box_bytes(self, columns: int) -> int:
        return STORE_ROWS * columns * max(map(self.place_bits, self.bulk_outputs)) // 8

    @property
    def store_buffer_bytes(self) -> int:
        return self._box_bytes(self.store_columns)

    @property
    def widest_box_words(self) -> int:
        """A thread's share of a box, once it is rounded, if neighbouring 16-bit results share a register.

        Selection needs this before any kernel is built. The kernel counts its own boxes, and may then hold fewer.
        """
        outputs = self.kernel_type.outputs
        bits = max(self.place_bits(name) * max(1, 16 // outputs[name].dtype.bits) for name in self.bulk_outputs)
        return STORE_ROWS * self.store_columns * bits // 32 // self.target.lanes

    def _patches(self, columns: int) -> int:
        return self.consumer_waves * STORE_BUFFERS * self._box_bytes(columns)

    @property
    def staging_bytes(self) -> int:
        if self.bulk_outputs:
            return self._patches(self.store_columns)
        return self.consumer_waves * REMAP_BYTES if self.solution.store == "remap" else 0

    def input_columns(self, name: str) -> int:
        """Return the columns of each box in which a staged input arrives."""
        return math.gcd(INPUT_ROW_BYTES // self.kernel_type.tensors[name].dtype.bytes, *self.box_columns)

    def input_box_bytes(self, name: str) -> int:
        return STORE_ROWS * self.input_columns(name) * self.kernel_type.tensors[name].dtype.bytes

    @property
    def batch_columns(self) -> int:
        """The places that the epilogue works on at a time, if not a whole box. Fewer take fewer registers."""
        is_heavy = self.kernel_type.epilogue.function or self.kernel_type.epilogue.program.reductions
        return min((self.input_columns(name) for name, _ in self.staged_inputs), default=32 if is_heavy else 0)

    @property
    def _stageable_inputs(self) -> list[tuple[str, int]]:
        """Each tensor and part whose runs of eight places are vectors, and lie as a matrix load deals them."""
        program, found = self.kernel_type.epilogue.program, list[tuple[str, int]]()
        for name, tensor in program.inputs.items() if self.pair_step % 8 == 0 and not self.transposes_boxes else ():
            columns, is_plain = program.columns_of(name), tensor == Tensor(tensor.dtype, self.kernel_type.d.axes)
            is_plain &= not self.kernel_type.contraction
            has_policy = name == "c" and self.solution.cache_c  # Copies take none.
            if (
                tensor.dtype.bits in (16, 32)
                and is_plain
                and max(columns.pairs, 0) % 8 == 0
                and not has_policy
                and name not in self._unsettled
            ):
                found += [(name, part) for part in range(columns.parts)]
        return found

    @cached_property
    def staged_inputs(self) -> list[tuple[str, int]]:
        """The epilogue's matrices that are staged in shared memory: aligned ones of 16 or 32 bits, if 4 stages fit."""
        names = self._stageable_inputs if self.bulk_outputs else []
        if any(self.input_box_bytes(name) < STORE_ROWS * 32 for name, _ in names):
            return []
        stages = self._stages_beside(self.staging_bytes + self._input_bytes(names, INPUT_DEPTHS[-1])) if names else 0
        return names if stages >= max(FEW_STAGES, self.solution.stages) else []

    def _input_bytes(self, inputs: list[tuple[str, int]], depth: int) -> int:
        return self.consumer_waves * depth * sum(self.input_box_bytes(name) for name, _ in inputs)

    @cached_property
    def input_depth(self) -> int:
        """The boxes of each staged input that are on their way at once: as many as cost no stage."""

        def stages(depth: int) -> int:
            return self._stages_beside(self.staging_bytes + self._input_bytes(self.staged_inputs, depth))

        return max(INPUT_DEPTHS, key=lambda depth: min(stages(depth), self.solution.stages or MAX_STAGES))

    @property
    def all_input_buffer_bytes(self) -> int:
        return self._input_bytes(self.staged_inputs, self.input_depth) if self.staged_inputs else 0

    @property
    def result_words(self) -> int:
        """The registers that a thread's rounded results would take, for all bulk stores, on the same estimate."""
        outputs, program = self.kernel_type.outputs, self.kernel_type.epilogue.program
        bits = sum(program.columns_of(name).parts * max(outputs[name].dtype.bits, 16) for name in self.bulk_outputs)
        return self.places.registers * bits // 32
