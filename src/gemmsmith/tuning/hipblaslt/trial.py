"""One made-up call of a TensileLite kernel, launched in the emulator as hipBLASLt would, and checked."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmsmith import emulator
from gemmsmith.collector import paused_collector
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.hipblaslt.custom_kernel import CustomKernel
from gemmsmith.formats.hipblaslt.invocation import Product, group_table, grouped_launch, single_launch
from gemmsmith.formats.hipblaslt.numbers import ACTIVATIONS, TYPE_NUMBERS
from gemmsmith.formats.tensile.our_types import types_of
from gemmsmith.formats.tensile.problem_type import OUR_ACTIVATION, activation_named
from gemmsmith.problem import Activation, Epilogue, Problem, Tensor
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.runtime.host import POISON, HostCall, mistakes, sample_call
from gemmsmith.solution.tensile.predicates import MULTIPLES

NULLABLE = ("scale_a", "scale_b", "scale_c", "scale_d", "alpha_vector", "bias")
_COUNTER_BYTES = 2**20


def ragged_sizes(kernel: CustomKernel) -> dict[str, int]:
    """Give a whole tile and part of another, and chunks enough for the main loop and a tail, as far as it allows."""
    wanted = {"m": kernel.tile["m"] + 19, "n": kernel.tile["n"] + 5, "k": kernel.tile["k"] * (3 + kernel.split) + 13}
    multiples = kernel.multiples if kernel.states_multiples else {"m": 8, "n": 2, "k": kernel.tile["k"]}
    return {axis: size + (-size % multiples[axis]) for axis, size in wanted.items()}


def problem_for(
    kernel: CustomKernel,
    sizes: Mapping[str, int],
    *,
    batch: int = 1,
    activation: str | None = None,
    null: Collection[str] = (),
    bias_type: str | None = None,
    direction: int = 0,
) -> Problem:
    """Make the problem of one call, with everything settled that the kernel leaves to run time."""
    theirs = kernel.type
    for feature, is_used in {
        "is sparse or block-scaled": theirs.sparse or theirs.blocks,
        "computes a gradient": theirs.options["Gradient"],
        "takes arrays of pointers": not theirs.options["StridedBatched"],
        "rounds stochastically": theirs.options["StochasticRounding"],
        "is not a batched product": not (theirs.indices.is_product and theirs.indices.outputs == 3),
        "is complex": theirs.types["ComputeDataType"] in "CZ",
    }.items():
        if is_used:
            raise Unsupported(f"{kernel.name} {feature}, and the emulator does not pack the arguments for that")
    for axis, size in sizes.items():
        if size % kernel.multiples[axis]:
            multiple = kernel.multiples[axis]
            raise InvalidInput(f"-{axis} {size} breaks the kernel's {MULTIPLES[axis]}; use a multiple of {multiple}")
    name = activation_named(activation or ("relu" if len(theirs.activations) > 1 else theirs.activation))
    if name not in (theirs.activations or ("none",)):
        raise InvalidInput(f"this kernel has no {name}; it has {', '.join(theirs.activations) or 'no activation'}")
    general = types_of(theirs, kernel.target, [bias_type or theirs.bias_types[0]], [direction])[0]
    activations = () if name == "none" else (Activation(OUR_ACTIVATION[name]),)
    absent: dict[str, Any] = dict.fromkeys(null)
    epilogue = replace(general.epilogue, activations=activations, **absent)
    settled = replace(general, epilogue=epilogue, batching="strided")
    return Problem(settled, sizes["m"], sizes["n"], sizes["k"], batch).densely_packed()


@dataclass(frozen=True)
class Trial:
    """The memory of one call. A grouped kernel gets each matrix of the batch as a member of its group."""

    kernel: CustomKernel
    call: HostCall
    memory: emulator.Memory
    addresses: dict[str, int]
    workspace: Array

    @staticmethod
    def of(kernel: CustomKernel, call: HostCall) -> "Trial":
        problem, memory = call.problem, emulator.Memory()
        partial_bytes = problem.m * problem.n * problem.batch * max(4, problem.type.acc_type.bytes)
        spare_bytes = _COUNTER_BYTES * (kernel.reduces_itself or kernel.type.options["OutputAmaxD"])
        workspace = aligned_bytes(kernel.split * partial_bytes * (kernel.split > 1) + spare_bytes, POISON)
        arrays = {**call.arrays, "workspace": workspace, "counters": aligned_bytes(_COUNTER_BYTES, 0)}
        return Trial(kernel, call, memory, {name: memory.map(array) for name, array in arrays.items()}, workspace)

    @property
    def leaves_partial_sums(self) -> bool:
        """Whether hipBLASLt would finish the product with a kernel of its own."""
        return self.kernel.split > 1 and not self.kernel.reduces_itself

    def product(self) -> Product:
        problem, strides = self.call.problem, {}
        for name, array in self.call.arrays.items():
            strides[name] = (max(array.strides[1:]) // array.itemsize, self.call.strides[name].batch // array.itemsize)
        epilogue = problem.type.epilogue
        ours = epilogue.activations[0].name if epilogue.activations else "none"
        vector = epilogue.bias or epilogue.alpha_vector
        return Product(
            **problem.sizes,
            addresses=self.addresses,
            strides=strides,
            scalars={name: complex(value).real for name, value in self.call.scalars.items()},
            bias_type=TYPE_NUMBERS[epilogue.bias.dtype] if epilogue.bias else 0,
            bias_direction=int(vector is not None and vector.axes == "n"),
            activation=[OUR_ACTIVATION[name] for name in ACTIVATIONS].index(ours),
        )

    def launch(self) -> tuple[bytes, tuple[int, int, int]]:
        whole = self.product()
        if not self.kernel.type.options["GroupedGemm"]:
            return single_launch(self.kernel, whole)
        if self.kernel.split > 1:
            raise Unsupported("the emulator does not lay out the workspace of a split group; use GlobalSplitU=1")
        steps = {name: strides.batch for name, strides in self.call.strides.items()}
        members = [
            replace(whole, batch=1, addresses={n: at + index * steps.get(n, 0) for n, at in self.addresses.items()})
            for index in range(whole.batch)
        ]
        table = np.frombuffer(group_table(self.kernel, members).ljust(4096, b"\0"), np.uint8)
        return grouped_launch(self.kernel, members, self.memory.map(table))

    def mistakes(self) -> list[str]:
        """Say what is wrong with D, or with the sum of the parts that were left for the finishing kernel."""
        if not self.leaves_partial_sums:
            return mistakes(self.call.expected())
        problem, sums = self.call.problem, self.call.problem.type.acc_type
        shape = (self.kernel.split, problem.batch, problem.n, problem.m)
        parts = self.workspace.view(sums.numpy)[: np.prod(shape)].reshape(shape)
        plain = replace(problem.type, d=Tensor(sums, "nm"), epilogue=Epilogue(alpha=True), compute=None, run_time=None)
        arrays = {"a": self.call.arrays["a"], "b": self.call.arrays["b"], "d": parts.sum(0, sums.numpy).swapaxes(1, 2)}
        alpha = int(self.call.scalars["alpha"] != 0)  # With none, nothing is multiplied.
        return mistakes(HostCall(replace(problem, type=plain), arrays, {"alpha": alpha}).expected())


def try_kernel(
    kernel: CustomKernel,
    program: emulator.Program,
    problem: Problem,
    *,
    seed: int = 0,
    inspector: emulator.Inspector | None = None,
    max_instructions: int | None = None,
) -> tuple[list[emulator.Fault], bool]:
    """Return every finding, with any wrong result last, and whether the result is right."""
    call = sample_call(problem, seed)
    # The host gives one scale to a whole batch.
    shared = {name: array[:1] for name, array in call.arrays.items() if name in NULLABLE and name != "bias"}
    trial = Trial.of(kernel, replace(call, arrays=call.arrays | shared))
    arguments, grid = trial.launch()
    findings: list[emulator.Fault] = []
    try:
        with paused_collector():
            emulator.launch(
                program,
                arguments,
                groups=grid,
                threads=kernel.threads,
                memory=trial.memory,
                seed=seed,
                inspector=inspector,
                max_instructions=max_instructions,
                findings=findings,
            )
    except emulator.Fault as fault:
        return [*findings, fault], False
    wrong = [emulator.Fault("wrong result", mistake) for mistake in trial.mistakes()]
    return findings + wrong, not wrong
