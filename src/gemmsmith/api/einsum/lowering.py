"""From the arguments of `einsum` to a problem: a matrix product where it is one, and otherwise a contraction."""

import math
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gemmsmith.api.arithmetic import result_type, type_of_call
from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import Span
from gemmsmith.api.einsum.axes import Memory, dealt, interleave
from gemmsmith.api.einsum.indices import Indexing, Window
from gemmsmith.api.einsum.subscripts import parse
from gemmsmith.api.epilogue.arguments import Fused
from gemmsmith.api.epilogue.lowering import fused_spans
from gemmsmith.api.lowering import Lowered, read_spans
from gemmsmith.api.options import OUTPUTS, ROLES, Arguments
from gemmsmith.api.shapes import MATRICES, Axis, Batches, broadcasts, check_single
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import Problem, Strides, Tensor
from gemmsmith.problem.contraction import MAX_INDICES, Bound, Contraction, Extents, Padding
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.indexed import IndexStrides, coalescing_order, describe_indexed, joins
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.tensor import describe, packed_strides

_NOT_FOR_EINSUM = {
    "bias_gradient_out": "sum the gradient with an einsum of its own",
    "batch_invariant": "the order of its sum follows the strides; use matmul",
}
_SIZE_NAMES = {"m": "a's free", "n": "b's free", "k": "the summed", "batch": "the batch"}


def lower_einsum(arguments: Arguments) -> Lowered:
    subscripts = parse(arguments["subscripts"])
    for name in (name for name in _NOT_FOR_EINSUM if arguments.get(name, False) is not False):
        raise Unsupported(f"einsum takes no {name}; {_NOT_FOR_EINSUM[name]}")
    spans = read_spans(arguments)
    indexing, a, b = Indexing(subscripts, spans, arguments["sizes"]), spans["a"], spans["b"]
    fused = fused_spans(arguments, spans) if "epilogue" in arguments else {}
    if not fused:
        dtype = result_type(a.dtype, b.dtype, spans["out"].dtype if "out" in spans else None, arguments)
        spans.setdefault("out", Span.dense(dtype, indexing.result_shape, a.place))
    for name in (name for name in spans if name not in ("a", "b", *fused)):
        _check_shape(name, spans[name], indexing.result_shape)
    aligned = {name: _with_axes_of(each.span, indexing.result_shape) for name, each in fused.items()}
    named = {"out": Span.dense(F32, indexing.result_shape, a.place), **spans, **aligned}
    arrays = _Arrays.of(indexing, named)
    sliding = "".join(side for side in "ab" if indexing.slides_along_rows(side, spans[side]))
    if sliding and not arrays.is_product:  # Only the axes that are named as windows stay folded in a copy.
        arrays = _Arrays.of(indexing, named, sliding)
    if fused and arguments["epilogue"].trace.function.is_positional:
        arrays = arrays.with_own_axes(arguments["epilogue"], {ROLES[name]: each.axes for name, each in fused.items()})
    elif fused:
        arrays = replace(arrays, axes={ROLES[name]: "mn" for name in fused if name in OUTPUTS})
    contraction, extents, tensors, strides = arrays.as_product() if arrays.is_product else arrays.as_contraction()
    sizes = arrays.sizes
    problem_type = type_of_call(tensors, "strided" if sizes["batch"] > 1 else "single", arguments)
    problem_type = replace(
        problem_type,
        contraction=contraction,
        conjugate_a=problem_type.conjugate_a ^ a.is_conjugate,
        conjugate_b=problem_type.conjugate_b ^ b.is_conjugate,
    )
    problem = Problem(problem_type, sizes["m"], sizes["n"], sizes["k"], sizes["batch"], extents)
    if arrays.is_product and fused:  # Only now are the widths of its tensors known.
        own = {}
        for role in tensors:
            own[role], strides[role] = arrays.described(role, problem_type.stored_sizes(role, sizes))
        problem = replace(problem, type=problem_type.with_tensors(own)).within_parts(strides)
    return Lowered(
        problem=problem,
        batches=Batches(sizes["m"], sizes["batch"], strides, outer=()),
        spans=spans,
        library=library_of("a", arguments["a"]),
    )


def _with_axes_of(span: Span, result: tuple[int, ...]) -> Span:
    """An epilogue's array always has rows and columns, which a result of fewer than two axes lacks."""
    first = len(span.shape) - len(result)
    return replace(span, shape=span.shape[first:], strides=span.strides[first:])


def _check_shape(name: str, span: Span, result: tuple[int, ...]) -> None:
    if name == "amax_out":
        check_single(name, span)
    elif name in OUTPUTS or name == "aux":
        if span.shape != result:
            raise InvalidInput(f"{name} has shape {span.shape}; it must be {result}")
    elif not broadcasts(span.shape, result):
        raise InvalidInput(f"{name} has shape {span.shape}; it must broadcast to the result's, {result}")


_Described = tuple[Contraction | None, Extents | None, dict[str, Tensor], dict[str, Strides]]


@dataclass(frozen=True)
class _Arrays:
    """By their roles in the kernel."""

    spans: dict[str, Span]
    starts: dict[str, int]  # Bytes from an operand's address to where all indices are 0.
    windows: dict[str, Window]
    groups: dict[str, list[Axis]]  # The indices of M, N, K and the batch.
    interleave: int
    axes: Mapping[str, str] = field(default_factory=dict)  # Where the strides do not decide them.

    @staticmethod
    def of(indexing: Indexing, named: Mapping[str, Span], sliding: str = "") -> "_Arrays":
        """In the `sliding` operands, an axis that is read more than once is a window even if it has no padding."""
        spans, starts = {ROLES[name]: span for name, span in named.items()}, {}
        steps = {role: indexing.result_steps(span) for role, span in spans.items()}
        for side in "ab":
            steps[side], starts[side] = indexing.operand_steps(side, spans[side])
        found = (
            window for side in "ab" for window in indexing.windows(side, spans[side], with_overlaps=side in sliding)
        )
        windows = {f"window {number}": window for number, window in enumerate(found)}
        starts |= {window.side: 0 for window in windows.values() if not window.meets_array}  # Any address will do.
        steps |= {name: window.steps for name, window in windows.items()}
        kept, summed = list[Axis](), list[Axis]()
        for index, size in indexing.sizes.items():
            (kept if index in indexing.result else summed).append(
                Axis(size, {role: own.get(index, 0) for role, own in steps.items()})
            )
        if 0 in indexing.sizes.values():  # Neither operand is read.
            nothing, starts, windows = [Axis(0, dict.fromkeys(steps, 0))], {}, {}
            kept, summed = (nothing, []) if 0 in indexing.result_shape else (kept, nothing)
        memory = Memory({role: spans[role].dtype.bytes for role in "abd"}, {n: w.side for n, w in windows.items()})
        groups = dealt(kept, summed, memory)
        arrays = _Arrays(spans, starts, windows, groups, interleave(groups["k"], memory))
        for axis, size in arrays.sizes.items():
            if size > MAX_SIZE:
                raise Unsupported(
                    f"{_SIZE_NAMES[axis]} indices take {size} values together, more than {MAX_SIZE}; "
                    "contract a part at a time"
                )
        return arrays

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: math.prod(index.size for index in indices) for axis, indices in self.groups.items()}

    @property
    def is_product(self) -> bool:
        is_shifted = any(self.starts.values())
        return not (self.windows or is_shifted) and all(len(indices) <= 1 for indices in self.groups.values())

    def with_own_axes(self, fused: Fused, axes: Mapping[str, str]) -> "_Arrays":
        """For an epilogue that tells rows from columns. Its columns must then be the kernel's, and so for its rows."""
        product, program, d = fused.product, fused.trace.function, self.spans["d"]
        counts_rows = ("input", "row") in program.steps or any(each.kept == "n" for each in program.reductions)
        wanted = {"n": (product.n, -1), **({"m": (product.m, -2)} if counts_rows else {})}
        for axis, (size, position) in wanted.items():
            found = [(index.size, index.strides["d"]) for index in self.groups[axis]]
            is_own = found == ([] if size == 1 else [(size, d.steps[position])])
            if not (self.is_product and (is_own or 0 in self.sizes.values())):
                raise Unsupported(
                    "this epilogue pairs, reduces or numbers columns or rows, so the contraction must be one matrix "
                    "product whose last index is b's only free one; exchange a and b, or reshape them and use matmul"
                )
        return replace(self, axes=axes)

    def _axes(self, role: str) -> str:
        if role in self.axes:
            return self.axes[role]
        if role in ("a", "b"):
            return "mk" if role == "a" else "kn"
        is_matrix = role in map(ROLES.get, MATRICES)
        return "".join(axis for axis in "mn" if is_matrix or any(index.strides[role] for index in self.groups[axis]))

    def described(self, role: str, sizes: Mapping[str, int]) -> tuple[Tensor, Strides]:
        """One tensor of a matrix product, which has these sizes."""
        axes, span = self._axes(role), self.spans[role]
        strides = Strides(**{axis: each[0].strides[role] for axis, each in self.groups.items() if each})
        if role in self.axes and sizes["n"] > self.sizes["n"] == 1:  # Both its columns come from the product's one.
            strides = replace(strides, n=span.strides[-1])
        if any(sizes[axis] == 0 for axis in axes):  # Libraries give an empty array any address and strides at all.
            strides, span = packed_strides(Tensor(span.dtype, axes), {**sizes, "batch": 1}), replace(span, address=0)
        return describe(span.dtype, axes, sizes, strides, span.address), strides

    def as_product(self) -> _Described:
        found = {role: self.described(role, self.sizes) for role in self.spans}
        return (
            None,
            None,
            {role: each[0] for role, each in found.items()},
            {role: each[1] for role, each in found.items()},
        )

    def as_contraction(self) -> _Described:
        if (count := sum(map(len, self.groups.values()))) > MAX_INDICES:
            raise Unsupported(f"{count} indices remain after merging, over {MAX_INDICES}; pass contiguous arrays")
        unused = iter(string.ascii_lowercase)
        lettered = {axis: {next(unused): index for index in indices} for axis, indices in self.groups.items()}
        indices = {letter: index for group in lettered.values() for letter, index in group.items()}

        def steps(role: str) -> dict[str, int]:
            return {letter: index.strides[role] for letter, index in indices.items() if index.strides[role]}

        def in_memory_order(role: str, lacking: str) -> str:
            own = (letter for letter in indices if letter not in lettered[lacking])
            return "".join(sorted(own, key=lambda letter: abs(indices[letter].strides[role]) or math.inf, reverse=True))

        m, n, k, batch = map("".join, lettered.values())
        a, b, d = map(in_memory_order, "abd", "nmk")
        padded = tuple(
            Padding(window.side, "".join(steps(name)), is_axis=window.is_alone and window.meets_array)
            for name, window in self.windows.items()
        )
        bounds = (Bound((*steps(name).values(),), each.start, each.length) for name, each in self.windows.items())
        contraction = Contraction(a=a, b=b, d=d, m=m, n=n, k=k, batch=batch, padded=padded, interleave=self.interleave)
        extents = Extents(tuple((letter, index.size) for letter, index in indices.items()), tuple(bounds))
        extents.check(contraction, self.sizes)
        strides = {role: IndexStrides.of(contraction, steps(role), self.starts.get(role, 0)) for role in self.spans}
        tensors = {
            role: Tensor(span.dtype, coalescing_order(contraction, extents, self._axes(role), strides[role]))
            for role, span in self.spans.items()
        }
        joined = (
            entry for role in tensors for entry in joins(contraction, extents, role, tensors[role], strides[role])
        )
        contraction = replace(contraction, joined=tuple(joined))
        for role, span in self.spans.items():
            tensors[role] = describe_indexed(contraction, extents, role, tensors[role], strides[role], span.address)
        return contraction, extents, tensors, dict(strides)
