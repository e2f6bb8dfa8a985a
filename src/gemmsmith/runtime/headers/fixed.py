"""A header for one product.

Sizes, strides and the grid are written in as constants. Addresses and numbers such as alpha are the caller's.
"""

from collections.abc import Iterator, Mapping

from gemmsmith.errors import Unsupported
from gemmsmith.kernels.description import WORKSPACE, WORKSPACE_ALIGN
from gemmsmith.runtime.clearing import CLEAR_COUNTERS, clearing_kernel, clearing_launch
from gemmsmith.runtime.headers import templates
from gemmsmith.runtime.headers.steps import (
    C_TYPES,
    Modules,
    Steps,
    check_name,
    field,
    indented,
    listed,
    literal,
    scratch_offset,
)
from gemmsmith.runtime.hip.executable import check_launch
from gemmsmith.runtime.host import sample_scalars
from gemmsmith.runtime.prepared import Prepared
from gemmsmith.runtime.scalars import scalar_arguments


def launcher_header(prepared: Prepared, name: str, scalars: Mapping[str, complex] | None = None) -> str:
    """Return the header for a product of dense tensors.

    Every identifier starts with `name`, and `scalars` are the defaults.
    """
    check_name(name)
    if prepared.problem.type.batching == "list":
        raise Unsupported("a list of products has no C launcher; generate one for each product, or use groups")
    if prepared.problem.type.contraction:
        raise Unsupported("a tensor contraction has no C launcher; launch it as NAME.json describes")
    return _Header(prepared, name, {**sample_scalars(), **(scalars or {})}).text()


class _Header:
    def __init__(self, prepared: Prepared, name: str, scalars: Mapping[str, complex]) -> None:
        self.name, self.problem, self.launches = name, prepared.problem, prepared.launches
        self.problem_type, self.target = self.problem.type, prepared.device.target
        kernels = {role: source.compile() for role, source in prepared.kernels.items()}
        if self.launches.counter_bytes:
            kernels[CLEAR_COUNTERS] = clearing_kernel(self.target)
        self.modules = Modules(name, self.target)
        self.defaults = scalar_arguments(self.problem_type, scalars)
        for kernel in kernels.values():
            self.modules.index(kernel)
        self.steps = Steps(self.modules, self.problem_type, kernels, scratch_offset(self.launches))
        self.workspace_bytes = self.steps.scratch + self.launches.workspace_bytes

    def text(self) -> str:
        sizes = {**self.problem.sizes, "workspace_bytes": self.workspace_bytes}
        defaults = (f"arguments.{field(key)} = {literal(self.defaults[key])};" for key in self.steps.numbers)
        return templates.FIXED.substitute(
            self.modules.dialect.words,
            name=self.name,
            target=self.target.id,
            summary=f"d = {self.problem.m} x {self.problem.n}, summed over {self.problem.k}, in "
            + (" then ".join(step.role for step in self.launches.steps) or "no launch"),
            constants="\n".join(f"#define {self.name}_{key.upper()} {size}" for key, size in sizes.items()),
            count=len(self.modules.kernels),
            further_fields="",
            fields=indented(self._fields()),
            images=self.modules.images(),
            defaults=indented(defaults),
            loads=indented(self.modules.loads()),
            launches=indented(self._launches()),
        )

    def _pointers(self) -> Iterator[tuple[str, int, bool, str]]:
        """Yield each one's name, alignment, whether it may be null, and what it points to."""
        for name, tensor in self.problem_type.tensors.items():
            sizes, strides = self.problem.stored_sizes(name), self.problem.dense_strides(name)
            axes = (
                *(["batch"] if self.problem_type.has_batches(name) and not self.problem_type.is_indirect(name) else []),
                *tensor.axes,
            )
            steps = listed(f"{axis} {sizes[axis]} by {strides.along(axis) // tensor.dtype.bytes}" for axis in axes)
            stored = f"bytes of packed {tensor.dtype}" if tensor.dtype.is_sub_byte else tensor.dtype
            what = f"{stored} ({steps or 'one number'}), aligned to {tensor.align} bytes"
            is_empty = not all(sizes[axis] for axis in (*tensor.axes, "batch"))
            if self.problem_type.is_indirect(name):
                yield name, 8, is_empty, f"{self.problem.batch} addresses, each of {what}"
            else:
                yield name, tensor.align, is_empty, what
        if self.problem_type.ragged_axis:
            yield "offsets", 4, False, f"int32_t: the running end along {self.problem_type.ragged_axis} of each group"
        what = f"{self.name}_WORKSPACE_BYTES of anything, aligned to {WORKSPACE_ALIGN} bytes"
        yield WORKSPACE, WORKSPACE_ALIGN, not self.workspace_bytes, what

    def _fields(self) -> Iterator[str]:
        for name, _, _, what in self._pointers():
            is_written = name == WORKSPACE or name in self.problem_type.outputs
            yield f"{'' if is_written else 'const '}void *{name}; /* {what} */"
        for name in sorted(self.steps.numbers):
            yield f"{C_TYPES[self.steps.numbers[name]]} {field(name)};"

    def _launches(self) -> Iterator[str]:
        invalid = self.modules.dialect.words["invalid"]
        for name, align, may_be_null, _ in self._pointers():
            is_null = "" if may_be_null else f"!arguments->{name} || "
            yield f"if ({is_null}(uintptr_t)arguments->{name} % {align}) return {invalid};"
        steps = self.launches.steps
        if self.launches.counter_bytes:
            steps = (clearing_launch(self.launches.counter_bytes), *steps)
        for step in steps if self.target.vendor == "amd" else ():
            check_launch(step.groups, self.steps.kernels[step.role].signature)
        yield from self.steps.text(steps)
