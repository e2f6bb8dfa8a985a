"""What each kernel says of itself: its code, the workspace that it needs, and its launches.

Nothing here depends on an address. A `Ref` names a tensor or a part of the workspace, and the
runtime fills it in, so one list of launches serves every call with the same sizes and strides.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gemmsmith.arithmetic import round_up, where
from gemmsmith.errors import Unsupported
from gemmsmith.ir import Param
from gemmsmith.kernels.references import Argument, Ref
from gemmsmith.problem import Problem, Strides, Tensor
from gemmsmith.problem.tensor import NEAR_BYTES, packed_strides, tile_reach
from gemmsmith.solution.schedule import Schedule

WORKSPACE, COUNTERS = "workspace", "counters"
WORKSPACE_ALIGN = 256
CACHE_LINE_BYTES = 128
AUXILIARY_THREADS = 256


@dataclass(frozen=True)
class Launch:
    role: str
    groups: int
    arguments: dict[str, Argument]  # A kernel takes those that its signature names.


@dataclass(frozen=True)
class Launches:
    steps: tuple[Launch, ...]
    workspace_bytes: int  # Holds nothing between calls.
    counter_bytes: int  # Zero before the first call, and left so by each.


Placed = tuple[Ref, Strides]  # Where a tensor starts, and how it lies.


def tensor_arguments(name: str, base: Ref, strides: Strides) -> dict[str, Argument]:
    steps = {f"{name}.{axis}": strides.along(axis) for axis in ("m", "n", "k", "batch")}
    return {name: base, **steps, f"{name}.batched": where(strides.batch, 1, 0)}


@dataclass
class Call:
    """One problem's sizes and strides, and what its kernels have put in the workspace so far."""

    problem: Problem
    strides: Mapping[str, Strides]
    schedule: Schedule
    arguments: dict[str, Argument]  # Those that any of the kernels may take.
    placed: dict[str, Placed]  # Where the main kernel finds each tensor.
    asked: Problem  # As the caller stated it. `problem` may be the product of its pieces, or of its copies.
    asked_arguments: dict[str, Argument]  # Its sizes and tensors.
    asked_strides: Mapping[str, Strides]
    workspace_bytes: int = 0

    def place(self, name: str, placed: Placed) -> None:
        """Have every kernel but those that read `asked_arguments` find a tensor in the workspace."""
        self.placed[name] = placed
        self.arguments |= tensor_arguments(name, *placed)

    def sizes_of_copy(self, side: str) -> dict[str, int]:
        """Give the sizes of an operand's copy in the workspace. One that all batches share is copied once."""
        problem_type = self.problem.type
        own = (strides for name, strides in self.strides.items() if problem_type.operand_of(name) == side)
        # A contraction's batch has more strides than this one.
        has_batches = problem_type.contraction or any(strides.batch for strides in own)
        return {**self.problem.sizes, "batch": self.problem.batches_of(side) if has_batches else 1}

    def reserve(self, size: int) -> Ref:
        start = round_up(self.workspace_bytes, WORKSPACE_ALIGN)
        self.workspace_bytes = where(size, start + size, self.workspace_bytes)
        return Ref(WORKSPACE, start)

    def reserve_tensor(self, tensor: Tensor, sizes: dict[str, int], *, near: bool) -> Placed:
        """Its rows are whole cache lines. With `near`, offsets within a tile must fit 32 bits."""
        strides = packed_strides(tensor, sizes, pad_to=CACHE_LINE_BYTES)
        if near and tile_reach(tensor.axes, sizes, strides) >= NEAR_BYTES:
            raise Unsupported(
                "rows this long cannot be staged in the workspace; use a solution that does not pack them"
            )
        slow, batch = tensor.axes[0], sizes["batch"]
        return self.reserve(where(batch > 1, strides.batch, strides.along(slow) * sizes[slow]) * batch), strides


class KernelDescription:
    """One kernel of a solution. Built folders know it by its role, and its arguments by their names."""

    role: str
    threads = AUXILIARY_THREADS
    cluster = 1
    occupancy = 1
    preloads_arguments = False
    layout: tuple[Param, ...] | None = None  # A declared argument block. By default it holds just what is read.

    def write(self) -> None:
        """Emit the kernel's IR."""
        raise NotImplementedError

    def reserve(self, call: Call) -> None:
        """Take the workspace that this kernel fills. Every kernel has done so before any states its launches."""

    def launches(self, call: Call) -> Iterator[Launch]:
        raise NotImplementedError
