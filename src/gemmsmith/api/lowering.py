"""From the arguments of a call to the problem that it states, refusing whatever does not fit together."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gemmsmith.api.arithmetic import result_type, type_of_call
from gemmsmith.api.arrays.libraries import Library, unreadable
from gemmsmith.api.arrays.registry import find_library, library_of
from gemmsmith.api.arrays.spans import HOST, Span, check_writable
from gemmsmith.api.encoded import K_AXIS, stored_array
from gemmsmith.api.epilogue.lowering import Aligned, fused_spans
from gemmsmith.api.options import FUSED_ARRAYS, GLOBAL_SCALES, OUTPUTS, PARTS, ROLES, SCALES, Arguments
from gemmsmith.api.rows import Gather, as_index, clamped_to_i32, gathered_shapes, gathered_side
from gemmsmith.api.shapes import Batches, Placed, Shapes, batches
from gemmsmith.arithmetic import alignment
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import Problem, Strides, Tensor
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import BOOL, E8M0, F32, I32, I64, U8
from gemmsmith.problem.epilogue.function import SECOND_HALF
from gemmsmith.problem.operand_types import QUANTIZED
from gemmsmith.problem.problem_type import Batching
from gemmsmith.problem.tensor import MAX_ALIGN, describe, packed_strides


@dataclass(frozen=True, kw_only=True)
class Lowered:
    problem: Problem
    batches: Batches
    spans: dict[str, Span]  # By argument name. "out" is there even if the call is to allocate it.
    library: Library
    gather: Gather | None = None

    @property
    def place(self) -> str:
        return self.spans["a"].place


def with_arrays(arguments: Arguments) -> Arguments:
    """Scales that are numbers become arrays beside A, and offsets become 32-bit."""
    a, changes = stored_array(arguments["a"]), {}
    library = library_of("a", a)
    for name in SCALES:
        if isinstance(value := arguments.get(name), numbers.Real):
            is_double = library.span("a", a).dtype.real.bits == 64
            changes[name] = library.from_host(np.array(value, np.float64 if is_double else np.float32), a)
    offsets = arguments.get("offsets")
    if isinstance(offsets, list | tuple) and all(isinstance(end, numbers.Integral) for end in offsets):
        changes["offsets"] = library.from_host(clamped_to_i32(offsets), a)
    elif owner := find_library(offsets):
        changes["offsets"] = owner.as_offsets(offsets)
    if "rows" in arguments:
        changes["rows"] = as_index(arguments["rows"], library, a)
    return {**arguments, **changes}


def read_spans(arguments: Arguments) -> dict[str, Span]:
    library = library_of("a", arguments["a"])
    fused, spans = arguments.get("epilogue"), {}
    for name in filter(ROLES.__contains__, arguments):
        label = fused.label(name) if fused else name
        spans[name] = span = library_of(label, arguments[name]).span(label, arguments[name])
        is_fused = name in FUSED_ARRAYS or (fused and name == "out")  # The epilogue says which types it takes.
        if name in ("a", "b") and f"{name}.format" in arguments:
            spans[name] = replace(span, dtype=QUANTIZED[arguments[f"{name}.format"]].dtype)
        elif name.endswith(".scales") and span.dtype is U8:
            spans[name] = replace(span, dtype=SCALINGS[QUANTIZED[arguments[f"{name[0]}.format"]].scaling].dtype)
        elif span.dtype in (U8, E8M0, I64, BOOL) and name not in (*PARTS, "offsets", "rows") and not is_fused:
            raise unreadable(name, span.dtype.numpy)
        if span.place != spans["a"].place:
            raise InvalidInput(f"a is on {spans['a'].place} but {label} is on {span.place}; move them to one device")
        if (other := library_of(name, arguments[name])) is not library:
            raise InvalidInput(f"a is from {library.name} but {label} is from {other.name}; use one library in a call")
        if span.size and any(step % span.dtype.bytes for step in (span.address, *span.steps)):
            raise InvalidInput(f"the elements of {label} are not aligned to their own size; pass a copy")
        if span.is_conjugate and name not in ("a", "b"):
            raise InvalidInput(f"{label} is a lazily conjugated view; pass {label}.resolve_conj()")
        if name in OUTPUTS:
            check_writable(label, span)
    return spans


def lower(arguments: Arguments) -> Lowered:
    spans = read_spans(arguments)
    a, b, offsets = spans["a"], spans["b"], spans.get("offsets")
    if offsets and offsets.dtype is not I32:
        raise InvalidInput(f"offsets holds {offsets.dtype}; pass integers, best int32")
    if "a.metadata" in spans and "b.metadata" in spans:
        raise Unsupported("only one operand can be sparse; pass gemmsmith.decompress of the other")
    for name, role in GLOBAL_SCALES.items():
        if name in spans and role in spans:
            raise Unsupported(f"the global scale of {name[0]} takes the place of {role}; pass yours as alpha_vector")
    whole = _logical_shape("a", spans), _logical_shape("b", spans)
    if side := gathered_side(arguments):
        whole = gathered_shapes(*whole, side, spans["rows"].shape)
    shapes = Shapes.of_groups(*whole, offsets.shape) if offsets else Shapes.of_matmul(*whole)
    gather = Gather.of(side, spans) if side else None
    fused = fused_spans(arguments, spans) if "epilogue" in arguments else {}
    if not fused:
        dtype = result_type(a.dtype, b.dtype, spans["out"].dtype if "out" in spans else None, arguments)
        spans.setdefault("out", Span.dense(dtype, shapes.result, a.place))
    elif "out" not in fused:  # D is not stored, but gives the tiles their order.
        fused["out"] = Aligned(Span.dense(F32, (1, 1), a.place), "mn")
    plain = {name: span for name, span in spans.items() if name not in ("offsets", "rows", SECOND_HALF, *fused)}
    by_role = {ROLES[name]: span for name, span in plain.items()} | {ROLES[name]: x.span for name, x in fused.items()}
    placed = {ROLES[name]: shapes.place(GLOBAL_SCALES.get(name, name), span) for name, span in plain.items()}
    placed |= {ROLES[name]: shapes.along(each.axes, "mn", each.span) for name, each in fused.items()}
    if "bias_gradient" in placed and shapes.m == shapes.n == 1 and arguments.get("bias_gradient_of") == "b":
        placed["bias_gradient"] = replace(placed["bias_gradient"], axes="n")
    has_row_blocks = "a.scales" in spans and SCALINGS[QUANTIZED[arguments["a.format"]].scaling].rows > 1
    numbers_rows = bool(fused) and ("input", "row") in arguments["epilogue"].trace.function.steps
    stored = {role: each for role, each in placed.items() if role != "d" or "out" in spans}
    split = batches(shapes, stored, may_stack=not (has_row_blocks or numbers_rows))
    sizes = {"m": split.m, "n": shapes.n, "k": shapes.k, "batch": split.count}
    batching: Batching = "strided" if split.count > 1 else "single"
    if shapes.ragged:
        batching = "ragged_m" if shapes.ragged == "m" else "ragged_k"
    problem_type = type_of_call(
        {role: Tensor(by_role[role].dtype, placed[role].axes) for role in placed}, batching, arguments
    )
    tensors = {}
    for role in stored:
        span = (
            replace(b, address=math.gcd(b.address, spans.get(SECOND_HALF, b).address)) if role == "b" else by_role[role]
        )
        tensors[role], split.strides[role] = _described(
            role, span, placed[role], problem_type.stored_sizes(role, sizes), split
        )
    if gather:
        own = {**sizes, shapes.ragged: gather.count, "batch": 1}
        tensor, split.strides[side] = _described(side, by_role[side], placed[side], own, split)
        tensors[side] = gather.described(tensor, shapes.ragged, split.strides[side], own)
    problem_type = problem_type.with_tensors(tensors)
    problem_type = replace(
        problem_type,
        gathered=side,
        conjugate_a=problem_type.conjugate_a ^ a.is_conjugate,
        conjugate_b=problem_type.conjugate_b ^ b.is_conjugate,
    )
    if problem_type.batch_invariant:
        problem_type = problem_type.with_tensors(_for_any_rows(tensors, by_role))
    problem = Problem(problem_type.within_groups(), split.m, shapes.n, shapes.k, split.count)
    problem = problem.within_parts(split.strides)
    return Lowered(problem=problem, batches=split, spans=spans, library=library_of("a", arguments["a"]), gather=gather)


def _logical_shape(side: str, spans: Mapping[str, Span]) -> tuple[int, ...]:
    shape, dtype = list(spans[side].shape), spans[side].dtype
    if dtype.is_sub_byte:
        shape[K_AXIS[side]] = shape[K_AXIS[side]] * 8 // dtype.bits
    if f"{side}.metadata" in spans:
        shape[K_AXIS[side]] *= 2
    if side == "b" and (second := spans.get(SECOND_HALF)):
        layouts = [(half.dtype, half.shape, half.steps, half.is_conjugate) for half in (spans["b"], second)]
        if layouts[0] != layouts[1]:
            raise InvalidInput("the two halves of b must have the same type, shape and strides; make both contiguous")
        shape[-1] *= 2
    return tuple(shape)


def _described(role: str, span: Span, placed: Placed, sizes: dict[str, int], split: Batches) -> tuple[Tensor, Strides]:
    strides = split.strides[role]
    address = alignment(MAX_ALIGN, span.address, *(axis.strides[role] for axis in split.outer))
    if not span.size:  # Libraries give an empty array any address and strides at all.
        strides = packed_strides(Tensor(span.dtype, placed.axes), {**sizes, "batch": 1})
        address = 0
    return describe(span.dtype, placed.axes, sizes, strides, address), strides


def _for_any_rows(tensors: Mapping[str, Tensor], spans: Mapping[str, Span]) -> dict[str, Tensor]:
    """Drop the alignment that comes and goes with M or with the first row, since it would sway selection."""
    loose = {}
    for role, tensor in tensors.items():
        if "m" in tensor.axes and role in PARTS.values():  # With one row or block, even their order is lost.
            loose[role] = replace(tensor, axes="km", align=tensor.dtype.bytes, whole=tensor.dtype.bytes, strided=True)
        elif "m" in tensor.axes:
            whole = tensor.dtype.bytes if tensor.fastest == "m" else tensor.whole
            steps = (step for step in spans[role].strides if step != tensor.dtype.bytes)  # Even that of a single row.
            loose[role] = replace(tensor, whole=whole, align=alignment(whole, tensor.align, *steps))
    return loose


def check_groups(lowered: Lowered, addresses: Mapping[str, int]) -> None:
    """Refuse bad offsets and rows, where the host can read them. On a device, kernels clamp them instead."""
    assert lowered.place == HOST
    ends, problem = lowered.spans["offsets"].at(addresses["offsets"]), lowered.problem
    rows = problem.sizes[problem.type.ragged_axis]
    if (np.diff(ends, prepend=0, append=rows) < 0).any():
        raise InvalidInput(
            f"offsets must be running ends that never fall and lie from 0 to {rows}, as numpy.cumsum(counts) gives"
        )
    if lowered.gather:
        lowered.gather.check(lowered.spans["rows"].at(addresses["rows"]), ends.tolist())
