"""How a tile is dealt among threads: the part of the geometry that all main loops share.

Along M, a 128-row tile on two workers with a 16-row instruction has four repeats. With a vector
width of 2, row = repeat % 2 + 2 * (row in the instruction + 16 * (worker + 2 * (repeat // 2))).
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

from gemmsmith.problem import DType, Problem, ProblemType, Tensor
from gemmsmith.problem.dtypes import F16, F32, stored_as
from gemmsmith.problem.piece_schemes import Scheme
from gemmsmith.problem.problem_type import BLOCK_PARTS
from gemmsmith.solution.epilogue.geometry import EpilogueGeometry
from gemmsmith.solution.epilogue.layouts import with_pairs_first
from gemmsmith.solution.folding import folded
from gemmsmith.solution.instructions import lane_instructions_for, matrix_instructions
from gemmsmith.solution.operands.decoding import decoded_once
from gemmsmith.solution.operands.matrices import with_packed
from gemmsmith.solution.operands.pieces import problem_of_pieces, scheme_for
from gemmsmith.solution.operands.plan import AXIS_OF, OperandPlan, Source, Transform
from gemmsmith.solution.operands.reordering import Reordering
from gemmsmith.solution.operands.scales import ScalePlan, scale_plan
from gemmsmith.solution.operands.units import density
from gemmsmith.solution.parameters import LoopName, Solution
from gemmsmith.solution.refusals import Refusal, Refused
from gemmsmith.solution.requirements import known_multiple, with_known_multiples
from gemmsmith.targets import Digit, Layout, MatrixInstruction, Target
from gemmsmith.targets.layout import Digits, divide
from gemmsmith.targets.target import multiply_add

UNPACKABLE_BATCHINGS = ("pointers", "ragged_k", "list")


@cache
def _as_complex(real: MatrixInstruction) -> MatrixInstruction:
    """A lane that holds two rows at two depths can treat them as one complex number:

        | x.re  -x.im |  @  | y.re |  =  | (x y).re |
        | x.im   x.re |     | y.im |     | (x y).im |

    Both factors then lie in registers just as they were read. The cycles are those of one of the four products.
    """

    def halved(layout: Layout, axes: str) -> Layout:
        digits = (replace(d, size=d.size // 2) if d.axis in axes and d.size > 1 else d for d in layout.register)
        return replace(layout, register=tuple(digits))

    a, b, d = halved(real.a, "mk"), halved(real.b, "k"), halved(real.d, "m")
    return replace(real, m=real.m // 2, k=real.k // 2, a=a, b=b, d=d, cycles=real.cycles // 4)


@dataclass(frozen=True)
class Tiling(EpilogueGeometry):
    loop: ClassVar[LoopName]
    problem_type: ProblemType  # As the caller has it. `kernel_type` is what the main kernel sees.
    solution: Solution
    target: Target
    sums_whole_matrix: bool = False  # Its kernels are those that release 0.1.0 built for a bias gradient.
    pieces_of: ProblemType | None = None  # The caller's product, where `problem_type` is that of its 16-bit pieces.
    reordering: Reordering | None = None  # Set where `problem_type` is what that leaves of the caller's contraction.

    @property
    def asked_type(self) -> ProblemType:
        """The type that `geometry` was given."""
        return self.reordering.asked_type if self.reordering else self.pieces_of or self.problem_type

    @property
    def scheme(self) -> Scheme | None:
        return scheme_for(self.asked_type, self.solution.emulate_tf32)

    def multiplied(self, problem: Problem) -> Problem:
        """Return the product that the main loop makes for this one of the caller's."""
        if self.reordering:
            return self.reordering.problem(problem)
        return problem_of_pieces(problem, self.scheme) if self.scheme and not problem.type.promotes_sums else problem

    @cached_property
    def instruction(self) -> MatrixInstruction:
        """As the tile sees it: its shape and layouts count the problem's elements, real or complex."""
        issued = self.issued_instruction
        return _as_complex(issued) if self.pairs_parts else issued

    @cached_property
    def pairs_parts(self) -> bool:
        """Whether one real instruction makes a whole complex product, as `_as_complex` describes."""
        held = [digit.axis for digit in self.issued_instruction.a.register if digit.size > 1]
        return self.problem_type.acc_type.kind == "complex" and held == ["m", "k"]

    @property
    def multiplies_from_shared(self) -> bool:
        """Whether the loop wants an instruction that reads shared memory itself."""
        return False

    @property
    def multiplied_as(self) -> ProblemType:
        """The caller's product, in the form that this loop gives it."""
        return self.problem_type

    def decodes_once(self, side: str) -> bool:
        """Say whether an auxiliary kernel dequantises this operand into the workspace."""
        return bool(self.solution.of("pack", side)) and self.multiplied_as.dequantizes(side)

    @cached_property
    def decodes(self) -> list[str]:
        """The operands that the main loop dequantises."""
        return [side for side in "ab" if self.kernel_type.dequantizes(side)]

    @cached_property
    def issued_instruction(self) -> MatrixInstruction:
        problem_type, solution = self.multiplied_as, self.solution
        reads_shared = self.multiplies_from_shared
        if solution.instruction is None and not reads_shared:
            return self._dot_product() or multiply_add(problem_type.acc_type.real, self.target.lanes)
        available = matrix_instructions(problem_type, self.target, swap=solution.swap, reads_shared=reads_shared)
        available += () if reads_shared else lane_instructions_for(problem_type, self.target)
        wanted = solution.instruction or (0, 0, 0, 0)
        nearest = min(
            available, key=lambda i: sum(abs(x - y) for x, y in zip(i.shape, wanted, strict=True)), default=None
        )
        if nearest is None or nearest.shape != wanted:
            remedy = (
                f"the nearest is {list(nearest.shape)}" if nearest else "use the cooperative loop, instruction=None"
            )
            if problem_type.sparse and self.target.sparse_instructions and not self._is_first(problem_type.sparse):
                remedy += f", and a sparse one needs swap={not solution.swap}"
            dtype = problem_type.factor_types[0]
            text = f"{self.target.name} has no {dtype} instruction {list(wanted)} for this loop; {remedy}"
            raise Refused(Refusal(text, ["instruction", "loop"]))
        return nearest

    def _dot_product(self) -> MatrixInstruction | None:
        """Return the target's instruction, if it has one, for as many K values as are interleaved."""
        shape = (1, 1, self.solution.k_interleave, 1)
        return next(
            (each for each in lane_instructions_for(self.problem_type, self.target) if each.shape == shape), None
        )

    @property
    def instruction_sides(self) -> str:
        """The operands in the order that the instruction takes them."""
        return "ba" if self.solution.swap else "ab"

    def _is_first(self, side: str) -> bool:
        return side == self.instruction_sides[0]

    def multiplied_type(self, side: str) -> DType:
        """Return the type in which the instruction takes this operand."""
        if self.problem_type.acc_type.kind == "complex":
            return self.problem_type.acc_type
        return self.instruction.a_type if self._is_first(side) else self.instruction.b_type

    @cached_property
    def kernel_type(self) -> ProblemType:
        problem_type = decoded_once(self.multiplied_as, filter(self.decodes_once, "ab"))
        copied = (side for side in "ab" if self.solution.of("pack", side) and not self.decodes_once(side))
        if not (packed := {side: self._packed(side) for side in copied}):
            return with_known_multiples(problem_type, self.solution)
        a, b = (self.multiplied_type(side) for side in "ab")
        tensors = {"a": problem_type.a, "b": problem_type.b, **packed}
        if problem_type.gathered in packed:  # Packing gathers it.
            problem_type = replace(problem_type, gathered="")
        problem_type = replace(problem_type, a=tensors["a"], b=tensors["b"], multiply_a=a, multiply_b=b)
        for side in packed:
            if problem_type.contraction:
                problem_type = replace(problem_type, contraction=with_packed(problem_type.contraction, side))
        return with_known_multiples(problem_type, self.solution)

    @cached_property
    def operands(self) -> dict[str, OperandPlan]:
        """The plan of each tensor that is streamed along K."""
        names = filter(self.kernel_type.operand_of, self.kernel_type.tensors)
        return {name: self._routed(self._planned(name)) for name in names}

    def _planned(self, name: str) -> OperandPlan:
        """Return all of a plan that is the same in every loop."""
        kernel_type, solution = self.kernel_type, self.solution
        side, tensor = kernel_type.operand_of(name), kernel_type.tensors[name]
        is_values = name == side
        is_packed = is_values and solution.of("pack", side)
        source: Source = "packed" if is_packed else "contraction" if kernel_type.contraction else "dense"
        source = "shuffled" if kernel_type.shuffle(name) else source
        return OperandPlan(
            name=name,
            side=side,
            tensor=tensor,
            density=density(kernel_type, name),
            source="gathered" if name == kernel_type.gathered else source,
            transforms=self._transforms(side) if is_values else frozenset(),
            shared_type=self.multiplied_type(side) if is_values and side not in self.decodes else tensor.dtype,
            scales=self.scales.get(name),
            sharers=solution.cluster_n if side == "a" else solution.cluster_m,
        )

    def _transforms(self, side: str) -> frozenset[Transform]:
        if side in self.decodes:
            return frozenset({"decode"})
        stored = self.kernel_type.tensors[side].dtype
        multiplied = self.multiplied_type(side)
        factor = self.kernel_type.factor_types["ab".index(side)]
        needed: dict[Transform, bool] = {
            "convert": not stored is stored_as(factor) is stored_as(multiplied),
            "unpack": stored.is_sub_byte and not multiplied.is_sub_byte,
            "expand": side == self.kernel_type.sparse and not self.instruction.is_sparse,
        }
        return frozenset(name for name, is_needed in needed.items() if is_needed)

    def _routed(self, plan: OperandPlan) -> OperandPlan:
        """Return the plan with this loop's transport."""
        raise NotImplementedError

    @cached_property
    def scales(self) -> dict[str, ScalePlan]:
        """By the name of their tensor. Zero points lie as their scales do."""
        found = {
            side + part: scale_plan(self.kernel_type, side, axis, self.solution.tile(axis))
            for side, axis in AXIS_OF.items()
            for part in BLOCK_PARTS
        }
        return {name: plan for name, plan in found.items() if plan and name in self.kernel_type.tensors}

    def has_edge(self, axis: str) -> bool:
        """Say whether a tile may reach past the end of this axis."""
        extent = self.solution.tile(axis) * (1 if axis == "k" else int(self.solution.of("cluster", axis)))
        return known_multiple(self.solution, axis) % extent != 0

    def _packed(self, side: str) -> Tensor:
        """Rows are padded to whole cache lines. Only 16-bit operands may stay contiguous along the tile."""
        source, dtype = self.problem_type.tensors[side], self.multiplied_type(side)
        if dtype.bits > 16 and any(map(self.multiplied_as.dequantizes, "ab")):
            text = f"pack_{side} needs an instruction that multiplies 16-bit types beside low-bit weights; drop it"
            raise Refused(Refusal(text, [f"pack_{side}", "instruction"]))
        keeps_order = dtype.bits == 16 and self.solution.of("k_major", side) is not True
        keeps_order &= source.fastest != self.problem_type.ragged_axis  # A group could start in the middle of a vector.
        keeps_order &= not (side == "b" and self.gathers_pairs)  # So could the second half.
        axes = source.axes if keeps_order else AXIS_OF[side] + "k"
        return Tensor(stored_as(dtype), axes, whole=dtype.bytes)

    def span(self, axis: str) -> int:
        """Return the instruction's extent along the tile's `axis`."""
        blocks = self.solution.blocks_m if axis == "m" else self.instruction.blocks // self.solution.blocks_m
        return self._block_span(axis) * blocks

    def _block_span(self, axis: str) -> int:
        return self.instruction.m if (axis == "m") != self.solution.swap else self.instruction.n

    def repeats(self, axis: str) -> int:
        return self.solution.tile(axis) // (self.span(axis) * int(self.solution.of("workers", axis)))

    def vector_width(self, axis: str) -> int:
        return 1

    def neighbouring_repeats(self, axis: str) -> int:
        """Return how many of a worker's vectors of instruction tiles lie side by side, before the next worker's."""
        return 1

    @cached_property
    def instructions_per_step(self) -> int:
        """Instructions along K that one batch of reads feeds."""
        return 1

    @property
    def uses_accumulator_registers(self) -> bool:
        return False

    @property
    def team_threads(self) -> int:
        return self.instruction.d.threads * self.solution.workers_m * self.solution.workers_n

    @property
    def tile_threads(self) -> int:
        """The threads that work on one tile."""
        return self.team_threads * self.solution.local_split

    def _placed(self, layout: Layout, axes: str) -> Layout:
        """Return an instruction's layout on the tile's axes, followed by the digits for repeats and workers."""
        layout = layout.renamed({"m": "n", "n": "m"}) if self.solution.swap else layout
        if self.instruction.blocks > 1:  # Blocks that differ only along an axis that an operand lacks hold copies.
            along_m, along_n = ((axis if axis in axes else "", self._block_span(axis)) for axis in "mn")
            layout = folded(layout, "b", self.solution.blocks_m, along_m, along_n)
        repeats = list[Digit]()
        workers = list[Digit]()
        is_alone = self.instruction.d.threads == 1
        for axis in "mn":
            width, count = self.vector_width(axis), int(self.solution.of("workers", axis))
            span, run = self.span(axis) * width, self.neighbouring_repeats(axis)
            workers.append(Digit(axis if axis in axes else "", count, span * run))
            if axis in axes:
                # A packed multiply-add keeps its own pair together, and the vector is made of pairs.
                layout = layout if is_alone else layout.stretched(axis, width)
                repeats += [
                    Digit(axis, width, self.span(axis) if is_alone else 1),
                    Digit(axis, run, span),
                    Digit(axis, self.repeats(axis) // (width * run), span * run * count),
                ]
        return Layout((*layout.register, *repeats), (*layout.thread, *self._numbered(*workers)))

    def _numbered(self, along_m: Digit, along_n: Digit) -> Digits:
        """Neighbouring workers lie along D's contiguous axis, which matters when a worker is one thread."""
        rows = self.solution.lanes_m
        sides = [(along_m, rows), (along_n, self.target.lanes // max(rows, 1))]
        (fast, across), (slow, down) = sides if self.problem_type.d.fastest == "m" else sides[::-1]
        if not rows:
            return fast, slow
        # NVIDIA serves a 16-byte read in half the passes if lanes i and i ^ 1, or i and i ^ 2, want the same bytes.
        pair = min(down, 2)
        return (
            Digit(slow.axis, pair, slow.step),
            Digit(fast.axis, across, fast.step),
            Digit(slow.axis, down // pair, slow.step * pair),
            Digit(fast.axis, fast.size // across, fast.step * across),
            Digit(slow.axis, slow.size // down, slow.step * down),
        )

    @cached_property
    def accumulator(self) -> Layout:
        """Instruction tile (i, j) is the `i + j * repeats("m")`-th run of registers."""
        layout = self._placed(self.instruction.d, "mn")
        return replace(layout, thread=(*layout.thread, Digit("", self.solution.local_split)))

    def factor(self, side: str) -> Layout:
        """Return one instruction's depth of an operand, for one team."""
        return self._placed(self.instruction.a if self._is_first(side) else self.instruction.b, AXIS_OF[side])

    @property
    def accumulator_words(self) -> int:
        return self.accumulator.registers * max(1, self.problem_type.acc_type.bits // 32)

    @property
    def teams(self) -> int:
        """Those that hold partial sums of one tile and exchange them through shared memory."""
        return self.solution.local_split * self.solution.cluster_k

    @cached_property
    def share(self) -> tuple[Layout, Digits] | None:
        """The registers that each team keeps after the exchange, and the digits that place its share.

        None when they do not deal evenly; the first team then keeps them all.
        """
        registers, digits = self.accumulator.registers, self.accumulator.register
        if self.pair_step and self.teams > 1:
            digits = with_pairs_first(digits, self.pair_step)
        parts = None if registers % self.teams else divide(digits, registers // self.teams)
        return parts and (replace(self.accumulator, register=parts[0]), parts[1])

    @property
    def result(self) -> Layout:
        """What a thread hands to the epilogue."""
        return self.share[0] if self.share else self.accumulator

    @property
    def adds_into_d(self) -> bool:
        """Whether atomic slices can add straight into D, rather than into a workspace."""
        problem_type = self.problem_type
        return (
            self.solution.is_atomic
            and problem_type.epilogue.is_linear
            and problem_type.d.dtype is problem_type.compute_type is problem_type.acc_type
        )

    @property
    def has_finishing_kernel(self) -> bool:
        solution = self.solution
        return (solution.split_k > 1 or solution.is_atomic) and not solution.meets_in_kernel and not self.adds_into_d

    @property
    def partial_type(self) -> DType:
        """The type in which partial sums cross memory."""
        return F32 if self.problem_type.acc_type is F16 else self.problem_type.acc_type
