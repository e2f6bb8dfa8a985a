"""A header for a whole library. It takes sizes and strides at run time, and selects among the library's solutions."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gemmsmith.backends.amdgpu.registers.occupancy import groups_per_unit
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import MAIN, Launch, Ref, TensorMap, program_name
from gemmsmith.kernels.description import WORKSPACE, WORKSPACE_ALIGN
from gemmsmith.problem import ProblemType
from gemmsmith.problem.operand_types import operand_label
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.records import to_record
from gemmsmith.runtime.clearing import CLEAR_COUNTERS, clearing_kernel
from gemmsmith.runtime.headers import templates
from gemmsmith.runtime.headers.calls import MAX_STRIDE, PACKED, UnknownCall, stride_fields
from gemmsmith.runtime.headers.steps import Modules, Steps, check_name, field, indented, listed
from gemmsmith.runtime.headers.terms import HELPERS, spelled, statements
from gemmsmith.runtime.prepared import kernel_sources
from gemmsmith.selection import Entry
from gemmsmith.selection.library.entries import family
from gemmsmith.selection.library.lookup import is_usable
from gemmsmith.selection.library.ranges import ranges
from gemmsmith.solution import Solution, geometry
from gemmsmith.solution.schedule import schedule
from gemmsmith.targets import AmdTarget, Target

_SIZES = ("m", "n", "k", "batch")
_Program = tuple[ProblemType, Solution]


def product_of(problem_type: ProblemType) -> ProblemType:
    """Give what the caller names. Alignment and the batch choose among its solutions."""
    return replace(family(problem_type), batching=problem_type.batching.replace("single", "strided"))  # type: ignore[arg-type]


def _label(product: ProblemType) -> str:
    """Name a product by what it computes, so that the name keeps its meaning when the library gains others."""
    words = [
        operand_label(product, side) if product.scales(side) else product.tensors[side].dtype.name for side in "ab"
    ]
    words += [product.d.dtype.name, product.layout]
    words += [product.pieces] if product.pieces else []
    words += [name for name in product.tensors if name not in ("a", "b", "d")]
    words += [step for step in product.epilogue.step_names if step not in product.tensors]
    words += [*product.epilogue.scalars, *[product.batching] * (product.batching != "strided")]
    return re.sub(r"\W", "_", "_".join(words), flags=re.ASCII).upper()


def _settings(product: ProblemType) -> list[str]:
    """List the options that no tensor or step shows, such as "multiply_a: bf16"."""
    fields = {name: value for name, value in to_record(product).items() if name != "batching"}
    return [f"{name}: {value}" for name, value in fields.items() if isinstance(value, str | bool)]


def _pointers(product: ProblemType) -> list[str]:
    return [*product.tensors, *["offsets"] * bool(product.ragged_axis)]


def _values(steps: Iterable[Launch]) -> Iterator[Any]:
    for step in steps:
        yield step.groups
        for argument in step.arguments.values():
            if isinstance(argument, TensorMap):
                yield from (argument.base.offset, *argument.extents, *argument.strides, *argument.box)
                yield argument.promotion_bytes
            else:
                yield argument.offset if isinstance(argument, Ref) else argument


class ServingHeader:
    """`left_out` says why each entry that it does not serve is missing."""

    def __init__(self, entries: Iterable[Entry], target: Target, name: str) -> None:
        check_name(name)
        self.name, self.target, self.modules = name, target, Modules(name, target)
        self.left_out: dict[Entry, str] = {}
        self._functions: dict[_Program, str] = {}
        self._products: dict[ProblemType, list[Entry]] = {}
        self._numbers: dict[ProblemType, dict[str, str]] = {}
        self._main_kernels: dict[int, None] = {}
        for entry in entries:
            try:
                self._add(entry)
            except Unsupported as refusal:
                self.left_out[entry] = str(refusal)
        if not self._products:
            raise Unsupported(
                f"no entry can go into a C launcher: {next(iter(self.left_out.values()), 'there is none')}"
            )

    def _add(self, entry: Entry) -> None:
        problem_type, product = entry.problem.type, product_of(entry.problem.type)
        if problem_type.batching == "list" or problem_type.contraction or problem_type.run_time:
            raise Unsupported("lists of products, tensor contractions and kernels for hipBLASLt have none")
        if not is_usable(entry.solution, entry.problem, self.target, {}):
            raise Unsupported("a solution that adds atomically, or that requires some alpha or beta, is never selected")
        if (problem_type, entry.solution) not in self._functions:
            self._functions[problem_type, entry.solution] = self._function(entry)
        self._products.setdefault(product, []).append(entry)

    def _function(self, entry: Entry) -> str:
        g = geometry(entry.problem.type, entry.solution, self.target)
        kernels = {role: source.compile() for role, source in kernel_sources(g).items()}
        if schedule(entry.problem, g, 1).counters:
            kernels[CLEAR_COUNTERS] = clearing_kernel(self.target)
        main = self.modules.index(kernels[MAIN])
        plan = UnknownCall(entry.problem.type).planned(g, kernels, f"kernels->resident[{main}]")
        steps = Steps(self.modules, entry.problem.type, kernels, plan.scratch_offset)
        self._main_kernels[main] = None
        self._numbers.setdefault(product_of(entry.problem.type), {}).update(steps.numbers)
        values = (plan.serves, plan.scratch_offset, plan.workspace_bytes, *_values(plan.steps))
        return templates.SOLUTION.substitute(
            self.modules.dialect.words,
            name=self.name,
            label=program_name(g),
            number=len(self._functions),
            terms=indented(statements(values, self.name, self.modules.dialect.words["unsupported"])),
            serves=spelled(plan.serves),
            bytes=spelled(plan.workspace_bytes),
            launches=indented([*self._null_checks(entry.problem.type), *steps.text(plan.steps)]),
        )

    def _null_checks(self, problem_type: ProblemType) -> Iterator[str]:
        for name in _pointers(problem_type):
            is_used = (
                "arguments->k && " if name in problem_type.tensors and "k" in problem_type.tensors[name].axes else ""
            )
            yield f"if ({is_used}!arguments->{name}) return {self.modules.dialect.words['invalid']};"

    def constants(self) -> dict[ProblemType, str]:
        """Give each product's name in C. Products that differ in something that the name leaves out are numbered."""
        names: dict[ProblemType, str] = {}
        labels = [_label(product) for product in self._products]
        for position, (product, label) in enumerate(zip(self._products, labels, strict=True)):
            turn = labels[: position + 1].count(label)
            names[product] = f"{self.name}_{label}" + f"_{turn}" * (labels.count(label) > 1)
        return names

    def text(self) -> str:
        constants = self.constants()
        numbers = {program: index for index, program in enumerate(self._functions)}
        rows = [
            f"{{{constants[product]}, {numbers[entry.problem.type, entry.solution]}, "
            f"{listed((least, most, sizes.n, sizes.k, sizes.batch))}}},"
            for product, entries in self._products.items()
            for least, most, sizes, entry in ranges(entries, self.target)
        ]
        defaults = {**self._defaults(self._products), "batch": 1}
        if len(constants) == 1:
            defaults["product"] = 1
        return templates.SERVING.substitute(
            self.modules.dialect.words,
            name=self.name,
            target=self.target.id,
            constants="\n".join(self._definitions()),
            count=len(self.modules.kernels),
            further_fields=f"\n    int resident[{len(self.modules.kernels)}];",
            fields=indented(self._fields()),
            images=self.modules.images(),
            defaults=indented(f"arguments.{key} = {value};" for key, value in defaults.items() if value),
            loads="\n".join(self._loads()),
            helpers=HELPERS.substitute(name=self.name),
            functions="\n\n".join(self._functions.values()),
            solutions=listed(f"{self.name}_solution_{number}" for number in numbers.values()),
            rows=indented(rows),
            checks=indented(self._checks()),
            align=WORKSPACE_ALIGN,
        )

    def _defaults(self, products: Iterable[ProblemType]) -> dict[str, int]:
        """Give the fields that these products read, beyond the sizes."""
        found: dict[str, int] = {}
        for product in products:
            found |= dict.fromkeys(_pointers(product), 0) | dict.fromkeys(stride_fields(product), PACKED)
            found |= {field(name): int(name == "alpha") for name in self._numbers[product]}
        return found

    def _definitions(self) -> Iterator[str]:
        yield f"#define {self.name}_PACKED ({PACKED})"
        for number, (product, constant) in enumerate(self.constants().items(), start=1):
            tensors = [
                f"{name}: {'addresses of ' * product.is_indirect(name)}{'bytes of packed ' * tensor.dtype.is_sub_byte}"
                f"{tensor.dtype}{''.join(f'[{axis}]' for axis in tensor.axes)}"
                for name, tensor in product.tensors.items()
            ]
            groups = [f"offsets: int32_t[batch], where each group ends along {product.ragged_axis}"]
            steps = [f"activations: {listed(each.name for each in product.epilogue.activations)}"]
            parts = [*tensors, *groups * bool(product.ragged_axis), *map(field, self._numbers[product])]
            parts += _settings(product)
            text = re.sub(r"[*/?\\]", " ", "; ".join(parts + steps * bool(product.epilogue.activations)))
            yield "\n/* " + "\n * ".join(textwrap.wrap(text, 112)) + f" */\n#define {constant} {number}"

    def _fields(self) -> Iterator[str]:
        yield "int product; /* One of those above. Fields that it does not read must keep their defaults. */"
        yield f"int64_t {listed(_SIZES)};"
        written = {name for product in self._products for name in product.outputs}
        for name in dict.fromkeys(name for product in self._products for name in _pointers(product)):
            yield f"{'' if name in written else 'const '}void *{name};"
        for name in dict.fromkeys(name for product in self._products for name in stride_fields(product)):
            yield f"int64_t {name};"
        for name in sorted({name for numbers in self._numbers.values() for name in numbers}):
            yield f"{'int32_t' if name in ('activation', 'seed') else 'double'} {field(name)};"
        yield f"void *{WORKSPACE}; /* In any state, aligned to {WORKSPACE_ALIGN} bytes. */"
        yield "size_t workspace_bytes;"

    def _loads(self) -> Iterator[str]:
        yield "    int units = 0, each = 0;"
        yield self.modules.dialect.words["count_units"]
        yield indented([*self.modules.loads(), *map(self._resident, self._main_kernels)])

    def _resident(self, index: int) -> str:
        kernel, resident = self.modules.kernels[index], self.modules.dialect.resident
        if isinstance(self.target, AmdTarget):
            return resident.substitute(index=index, each=groups_per_unit(kernel, self.target))
        signature = kernel.signature
        attributes = textwrap.indent(templates.CLUSTER.substitute(cluster=signature.cluster), "    ")
        return (templates.RESIDENT_CLUSTERS if signature.cluster > 1 else resident).substitute(
            index=index,
            threads=signature.threads,
            shared=signature.shared_bytes,
            cluster=signature.cluster,
            attributes=attributes,
        )

    def _checks(self) -> Iterator[str]:
        words, everything = self.modules.dialect.words, self._defaults(self._products)

        def refusal(conditions: Sequence[str]) -> Iterator[str]:
            return (f"if ({condition}) return {words['invalid']};" for condition in conditions)

        yield from refusal([f"{size} < 0 || {size} > {MAX_SIZE}" for size in _SIZES])
        yield "switch (arguments->product) {"
        for product, constant in self.constants().items():
            own = self._defaults([product])
            faults = [f"arguments->{key} != {value}" for key, value in everything.items() if key not in own]
            faults += [
                f"arguments->{key} < {PACKED} || arguments->{key} > {MAX_STRIDE}" for key in stride_fields(product)
            ]
            faults += list(self._number_faults(product))
            is_elementwise = all(sorted(product.tensors[name].axes) == ["m", "n"] for name in product.outputs)
            empty = f"if (!m || !n || !batch) return {words['success' if is_elementwise else 'unsupported']};"
            yield f"case {constant}:\n{indented([*refusal(faults), empty, 'break;'])}"
        yield f"default:\n    return {words['invalid']};\n}}"

    def _number_faults(self, product: ProblemType) -> Iterator[str]:
        for name, kind in self._numbers[product].items():
            value = f"arguments->{field(name)}"
            if name == "activation":
                yield f"{value} < 0 || {value} >= {len(product.epilogue.activations)}"
            elif name != "seed" and kind == "i32":
                yield f"!({value} >= INT32_MIN && {value} <= INT32_MAX) || {value} != (int32_t){value}"
