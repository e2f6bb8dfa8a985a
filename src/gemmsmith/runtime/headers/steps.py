"""The C that loads kernels and launches them. Numbers are constants, or terms that were defined before."""

import math
import re
import struct
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gemmsmith.arithmetic import round_up
from gemmsmith.backends import CompiledKernel
from gemmsmith.errors import InvalidInput
from gemmsmith.ir import Param
from gemmsmith.kernels import Launch, Launches, Ref, TensorMap
from gemmsmith.kernels.description import COUNTERS, WORKSPACE, WORKSPACE_ALIGN
from gemmsmith.problem import ProblemType
from gemmsmith.runtime.headers import templates
from gemmsmith.runtime.headers.terms import spelled
from gemmsmith.runtime.hip.clusters import CLUSTER_DIMENSION
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.symbolic import Term
from gemmsmith.targets import Target

C_TYPES = {"i32": "int32_t", "i64": "int64_t", "f32": "float", "f64": "double"}
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # The bytes are only moved.
_WORDS_PER_LINE = 6


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,199}", name, re.ASCII):
        raise InvalidInput(f"{name!r:.40} cannot name C functions; use a letter, then letters, digits and underscores")


def indented(parts: Iterable[str]) -> str:
    return textwrap.indent("\n".join(parts), "    ")


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(spelled, values))


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else str(number).replace("inf", "INFINITY").replace("nan", "NAN")


def field(param: str) -> str:
    return param.replace(".", "_")


def scratch_offset(launches: Launches) -> int:
    """The caller's workspace holds the counters, and then the scratch."""
    return round_up(launches.counter_bytes, WORKSPACE_ALIGN)


def numbers_read(problem_type: ProblemType, kernels: Iterable[CompiledKernel]) -> dict[str, str]:
    """Give the type of each argument, such as alpha, that comes from the caller as it is."""
    names = scalar_arguments(problem_type, dict.fromkeys(problem_type.epilogue.scalars, 1))
    return {param.name: param.type for kernel in kernels for param in kernel.signature.params if param.name in names}


class Modules:
    """The kernels that a header holds, each once. C knows them by their index."""

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.dialect = templates.HIP if target.vendor == "amd" else templates.CUDA
        self.kernels: list[CompiledKernel] = []
        self._indices: dict[bytes, int] = {}

    def index(self, kernel: CompiledKernel) -> int:
        if self._indices.setdefault(kernel.binary, len(self.kernels)) == len(self.kernels):
            self.kernels.append(kernel)
        return self._indices[kernel.binary]

    def images(self) -> str:
        return "\n\n".join(self._image(index) for index in range(len(self.kernels)))

    def _image(self, index: int) -> str:
        """Spell a kernel's binary as 64-bit words, which keeps the image aligned."""
        binary = self.kernels[index].binary
        words = [f"{word:#x}u," for (word,) in struct.iter_unpack("<Q", binary.ljust(round_up(len(binary), 8), b"\0"))]
        lines = ("".join(words[start : start + _WORDS_PER_LINE]) for start in range(0, len(words), _WORDS_PER_LINE))
        return f"static const uint64_t {self.name}_image_{index}[] = {{\n{indented(lines)}\n}};"

    def loads(self) -> Iterator[str]:
        for index, kernel in enumerate(self.kernels):
            image, signature = f"{self.name}_image_{index}", kernel.signature
            yield self.dialect.load.substitute(
                index=index, image=image, symbol=signature.name, shared=signature.shared_bytes
            )


class Steps:
    """One product's launches. Every descriptor is encoded first, so that a failure there launches nothing."""

    def __init__(
        self, modules: Modules, problem_type: ProblemType, kernels: Mapping[str, CompiledKernel], scratch: int
    ) -> None:
        self.modules, self.problem_type, self.kernels, self.scratch = modules, problem_type, kernels, scratch
        self.numbers = numbers_read(problem_type, kernels.values())

    def text(self, steps: Sequence[Launch]) -> Iterator[str]:
        for position, step in enumerate(steps):
            for slot, param in enumerate(self.kernels[step.role].signature.params):
                if isinstance(argument := step.arguments.get(param.name), TensorMap):
                    yield self._tensor_map(f"{position}_{slot}", argument)
        stop_on_failure = f"if (status != {self.modules.dialect.words['success']}) return status;"
        for position, step in enumerate(steps):
            guard = f"if ({spelled(step.groups)}) " if isinstance(step.groups, Term) else ""
            yield f"{guard}{{ /* {step.role} */\n{indented([*self._step(position, step), stop_on_failure])}\n}}"

    def _address(self, reference: Ref) -> str:
        offsets = (reference.offset, *[self.scratch] * (reference.name == WORKSPACE))
        base = f"(uintptr_t)arguments->{WORKSPACE if reference.name == COUNTERS else reference.name}"
        return " + ".join([base, *(f"(uintptr_t){text}" for text in map(spelled, offsets) if text != "0")])

    def _step(self, position: int, step: Launch) -> Iterator[str]:
        signature, pointers, copies = self.kernels[step.role].signature, [], []
        for slot, param in enumerate(signature.params):
            if isinstance(step.arguments.get(param.name), TensorMap):
                pointers.append(f"map_{position}_{slot}")
            else:
                c_type = C_TYPES[param.type]
                yield f"{c_type} p{slot} = ({c_type})({self._value(step, param)}); /* {param.name} */"
                pointers.append(f"&p{slot}")
                copies.append(f"memcpy(block + {param.offset}, &p{slot}, {param.size});")
        cluster = templates.CLUSTER.substitute(cluster=signature.cluster) if signature.cluster > 1 else ""
        dialect = self.modules.dialect
        launch = dialect.cluster_launch if signature.cluster > 1 and dialect.cluster_launch else dialect.launch
        yield launch.substitute(
            cluster=signature.cluster,
            cluster_attribute=CLUSTER_DIMENSION,
            index=self.modules.index(self.kernels[step.role]),
            groups=f"(unsigned){spelled(step.groups)}",
            threads=signature.threads,
            shared=signature.shared_bytes,
            pointers=listed(pointers),
            attributes=cluster + templates.DEPENDENT_LAUNCH * signature.dependent_launch,
            block_bytes=signature.param_bytes,
            copies="\n".join(copies),
        )

    def _value(self, step: Launch, param: Param) -> str:
        if param.name in self.numbers:
            return f"arguments->{field(param.name)}"
        if isinstance(argument := step.arguments[param.name], Ref):
            return self._address(argument)
        sums_an_operand = step.role in self.problem_type.epilogue.program.operand_sums
        if param.name == "k" and "alpha" in self.numbers and not sums_an_operand:  # A and B are then never read.
            is_zero = " && ".join(f"arguments->{field(part)} == 0" for part in self.numbers if part.startswith("alpha"))
            return f"{is_zero} ? 0 : {spelled(argument)}"
        return spelled(argument)

    def _tensor_map(self, slot: str, description: TensorMap) -> str:
        def cast(values: Iterable[int], c_type: str) -> str:
            return ", ".join(f"({c_type}){spelled(value)}" for value in values)

        return templates.TENSOR_MAP.substitute(
            slot=slot,
            base=self._address(description.base),
            element=_ELEMENTS[description.element_bytes],
            rank=len(description.extents),
            extents=cast(description.extents, "cuuint64_t"),
            strides=cast(description.strides, "cuuint64_t"),
            box=cast(description.box, "cuuint32_t"),
            steps=listed([1] * len(description.extents)),
            promotion=spelled(description.promotion_bytes),
            swizzle=f"{description.swizzle_bytes}B" if description.swizzle_bytes > 16 else "NONE",
        )
