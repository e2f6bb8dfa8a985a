"""The shape rules of `numpy.matmul` and of grouped products, and how batch axes map onto one launch.

Every tensor ends as a `Placed`: a stride for each batch axis of the result, and one for each of its own axes.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gemmsmith.api.arrays.spans import Span
from gemmsmith.errors import InvalidInput
from gemmsmith.problem import Strides

MATRICES = ("out", "c", "gate", "aux", "aux_out")
_VECTOR_AXES = {"scale_a": "m", "scale_b": "n"}  # Others may run along either.


@dataclass(frozen=True)
class Placed:
    axes: str
    strides: Strides
    batch: tuple[int, ...]  # Strides along the batch axes, 0 where it is broadcast.


@dataclass(frozen=True, kw_only=True)
class Shapes:
    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    result: tuple[int, ...]
    dropped: str = ""  # The axes that the result lacks because an operand is 1-D.
    ragged: str = ""

    @staticmethod
    def of_matmul(a: tuple[int, ...], b: tuple[int, ...]) -> "Shapes":
        if not a or not b:
            raise InvalidInput(f"a has shape {a} and b {b}, but each needs at least one axis; scale by alpha instead")
        dropped = "m" * (len(a) == 1) + "n" * (len(b) == 1)
        (m, k), (depth, n) = (1, *a)[-2:], (*b, 1) if len(b) == 1 else b[-2:]
        _check_depth(a, b, k, depth)
        if (batch := common_shape(a[:-2], b[:-2])) is None:
            raise InvalidInput(f"the batch axes of a {a} and b {b} do not broadcast; make them equal, or 1")
        own = (size for axis, size in (("m", m), ("n", n)) if axis not in dropped)
        return Shapes(m=m, n=n, k=k, batch=batch, result=(*batch, *own), dropped=dropped)

    @staticmethod
    def of_groups(a: tuple[int, ...], b: tuple[int, ...], offsets: tuple[int, ...]) -> "Shapes":
        if len(a) != 2 or len(b) not in (2, 3):
            raise InvalidInput(
                f"a has shape {a} and b {b}; a grouped product takes (rows, K) and (G, K, N), "
                "or for a weight gradient (M, rows) and (rows, N)"
            )
        if len(offsets) != 1 or (len(b) == 3 and offsets != b[:1]):
            wanted = f"({b[0]},)" if len(b) == 3 else "(G,)"
            raise InvalidInput(f"offsets has shape {offsets}; give the running end of each group, as shape {wanted}")
        _check_depth(a, b, a[1], b[-2])
        result = (a[0], b[-1]) if len(b) == 3 else (*offsets, a[0], b[-1])
        return Shapes(m=a[0], n=b[-1], k=a[1], batch=offsets, result=result, ragged="m" if len(b) == 3 else "k")

    def place(self, name: str, span: Span) -> Placed:
        if (side := name.partition(".")[0]) in ("a", "b"):
            span = span.with_axis(int(side == "a")) if len(span.shape) == 1 else span
            if side == "a":
                return self.along("mk", "mk", span)
            return self.along("nk" if span.dtype.is_sub_byte or name != side else "kn", "kn", span)
        if name == "amax_out":
            check_single(name, span)
            return Placed("", Strides(), (0,) * len(self.batch))
        if name == "bias_gradient_out":
            return self._bias_gradient(span)
        if name in MATRICES:
            exact = name not in ("c", "gate")
            if span.shape != self.result and (exact or not broadcasts(span.shape, self.result)):
                raise InvalidInput(f"{name} has shape {span.shape}; it must {'be' if exact else 'fit'} {self.result}")
            return self.along("mn", "mn", self._with_dropped_axes(span))
        return self._vector(name, span)

    def _with_dropped_axes(self, span: Span) -> Span:
        for axis in reversed(self.dropped):
            span = span.with_axis(int(axis == "m"))
        return span

    def along(self, axes: str, last_two: str, span: Span) -> Placed:
        steps = (*(0,) * (len(self.batch) + 2 - len(span.shape)), *span.steps)
        own = {axis: step for axis, step in zip(last_two, steps[-2:], strict=True) if axis in axes}
        return Placed(axes, Strides(**own), steps[:-2])

    def _vector(self, name: str, span: Span) -> Placed:
        allowed = _VECTOR_AXES.get(name, "nm")
        sizes = {"m": self.m, "n": self.n}
        shape = span.shape
        if self.ragged == "m" and shape == (*self.batch, self.n) and shape != (self.m, 1):
            span = span.with_axis(1)
        span = self._with_dropped_axes(span)
        lengths = dict(zip("nm", reversed(span.shape), strict=False))
        varying = "".join(axis for axis, length in lengths.items() if length != 1)
        per_group_rows = self.ragged == "m" and "m" in varying and span.size != self.m
        fits = broadcasts(span.shape, (*self.batch, self.m, self.n)) and not per_group_rows
        if not fits or varying not in ("", *allowed):
            forms = {"n": f"({self.n},) for each column", "m": f"({self.m}, 1) for each row"}
            raise InvalidInput(
                f"{name} has shape {shape}, but the result has {self.result}; "
                f"give one number, or {' or '.join(forms[axis] for axis in allowed)}"
            )
        # A vector stays one when its axis has length 1, so that the arithmetic does not change with M.
        single = [axis for axis in allowed if axis in lengths and sizes[axis] == 1 and axis != self.ragged]
        return self.along(varying or "".join(single[:1]), "mn", span)

    def _bias_gradient(self, span: Span) -> Placed:
        rows = (self.m, 1) if self.ragged == "m" else (*self.batch, self.m, 1)
        if span.shape == (*self.batch, self.n):
            span = span.with_axis(1)
        if span.shape not in ((*self.batch, 1, self.n), rows):
            raise InvalidInput(
                f"bias_gradient_out has shape {span.shape}; it must be {(*self.batch, self.n)} or {rows}"
            )
        return self.along("m" if span.shape == rows else "n", "mn", span)


def check_single(name: str, span: Span) -> None:
    if span.size != 1:
        raise InvalidInput(f"{name} has shape {span.shape}; it must hold one element")


def _check_depth(a: tuple[int, ...], b: tuple[int, ...], k: int, depth: int) -> None:
    if k != depth:
        remedy = "transpose b" if len(b) > 1 and b[-1] == k else "make them equal"
        raise InvalidInput(f"cannot multiply shapes {a} and {b}: K is {k} in a but {depth} in b; {remedy}")


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Give the shape to which they all broadcast, if any. Unlike NumPy's function, it only compares the sizes."""
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    common = tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]
    return common if all(broadcasts(shape, common) for shape in shapes) else None


def broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, full) for size, full in pairs)


@dataclass(frozen=True)
class Axis:
    """A batch axis, or several that are evenly spaced in every tensor."""

    size: int
    strides: dict[str, int]

    def continues(self, inner: "Axis") -> bool:
        return all(stride == inner.strides[role] * inner.size for role, stride in self.strides.items())


@dataclass(frozen=True)
class Batches:
    """A launch has `m` rows and `count` batches. It is repeated along `outer`, which one stride cannot reach."""

    m: int
    count: int
    strides: dict[str, Strides]
    outer: tuple[Axis, ...]

    def shifts(self) -> Iterator[dict[str, int]]:
        """Yield how far each tensor moves, for each launch."""
        for index in itertools.product(*(range(axis.size) for axis in self.outer)):
            steps = list(zip(index, self.outer, strict=True))
            yield {role: sum(i * axis.strides[role] for i, axis in steps) for role in self.strides}


def batches(shapes: Shapes, placed: Mapping[str, Placed], *, may_stack: bool = True) -> Batches:
    """(8, 5, K) @ (K, N) on dense arrays becomes one product of 40 rows, which fills its tiles far better."""
    axes: list[Axis] = []
    for position, size in enumerate(shapes.batch):
        axis = Axis(size, {role: tensor.batch[position] for role, tensor in placed.items()})
        if size != 1:
            axes.append(Axis(axes.pop().size * size, axis.strides) if axes and axes[-1].continues(axis) else axis)
    rows = Axis(shapes.m, {role: tensor.strides.m for role, tensor in placed.items()})
    if may_stack and axes and not shapes.ragged and "bias_gradient" not in placed:
        shared = all("m" in placed[role].axes or not stride for role, stride in axes[-1].strides.items())
        if shared and (rows.size == 1 or axes[-1].continues(rows)):
            merged = axes.pop()
            rows = Axis(merged.size * rows.size, merged.strides if rows.size == 1 else rows.strides)
    inner = min(axes, key=lambda axis: (axis.size > 0, -axis.size), default=Axis(1, dict.fromkeys(placed, 0)))
    strides = {
        role: replace(tensor.strides, m=rows.strides[role], batch=inner.strides[role])
        for role, tensor in placed.items()
    }
    return Batches(rows.size, inner.size, strides, tuple(axis for axis in axes if axis is not inner and inner.size))
