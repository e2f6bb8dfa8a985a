"""The arrays of a check, at the strides that the file gives, with poison between their elements."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gemmsmith.errors import Unsupported
from gemmsmith.formats.tensile.size import IndexedSize, Size
from gemmsmith.problem import DType, ProblemType
from gemmsmith.problem.dtypes import Array, quantize
from gemmsmith.problem.encoding import regrouped
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.runtime.host import POISON, HostCall, matrix_axes, sample_call
from gemmsmith.runtime.host_contraction import sample_contraction

_MATRICES = ("a", "b", "c", "d", "gate")
_MAX_SPAN_BYTES = 2**32


def sample_as_stated(
    problem_type: ProblemType, size: Size, needs: Mapping[str, float], seed: int, scalars: Mapping[str, complex]
) -> HostCall:
    """`needs` holds the strides that the solution requires, by subject."""
    if isinstance(size, IndexedSize):
        return _sample_indexed(problem_type, size, seed, scalars)
    call = sample_call(size.problem(problem_type), seed, integers=False, **scalars)
    arrays = dict(call.arrays)
    for name in arrays.keys() & _MATRICES:
        if problem_type.shuffle(name):  # As in Tensile, it is dense whatever its leading dimension.
            continue
        axes = enumerate((*problem_type.tensors[name].axes[::-1], "batch"))
        fixed = [(f"{name}.{at}", int(needs[key])) for at, axis in axes if (key := f"{name}.{axis}") in needs]
        own = replace(size, strides=(*size.strides, *fixed))
        if any(key.startswith(f"{name}.") for key, _ in own.strides):
            arrays[name] = _laid_out(arrays[name], problem_type, name, own, dict(fixed))
    if "bias" in arrays and ("bias.2", 0) in size.strides:
        arrays["bias"] = arrays["bias"][:1]
    return replace(call, arrays=arrays)


def _sample_indexed(
    problem_type: ProblemType, size: IndexedSize, seed: int, scalars: Mapping[str, complex]
) -> HostCall:
    strides = {name: size.index_strides(problem_type, name) for name in "abcd" if name in problem_type.tensors}
    for name in strides:
        step, *_, span = size.element_strides(problem_type, name)
        _check_strides(problem_type, name, step, span * problem_type.tensors[name].dtype.bytes)
    return sample_contraction(size.problem(problem_type), seed, strides=strides, integers=False, **scalars)


def _check_strides(problem_type: ProblemType, name: str, step: int, span_bytes: int) -> None:
    if step != 1 and not problem_type.tensors[name].strided:
        raise Unsupported(f"the first stride of {name.upper()} is {step}, which needs UseInitialStrides")
    if span_bytes > _MAX_SPAN_BYTES:
        raise Unsupported(f"the strides of {name.upper()} span more than the 4 GiB that a check allocates")


def _laid_out(dense: Array, problem_type: ProblemType, name: str, size: Size, fixed: Mapping[str, int]) -> Array:
    """The file counts logical elements, of which a packed or sparse operand stores fewer along K.

    A leading dimension in `fixed` is kept even if it is too small. The matrix is then broadcast, or transposed.
    """
    tensor = problem_type.tensors[name]
    step, leading, batch = size.element_strides(problem_type, name)
    if (required := fixed.get(f"{name}.1", leading)) < leading:
        leading = required
        if tensor.strided and f"{name}.0" not in fixed:
            step = max(1, leading * getattr(size, tensor.axes[0]))
        batch = fixed.get(f"{name}.2", max(batch, step * getattr(size, tensor.fastest)))
    if name in ("c", "d"):
        batch = max(batch, leading * getattr(size, tensor.axes[0]))
    if "k" in tensor.axes:
        batch = problem_type.stored_sizes(name, {"k": batch})["k"]
        leading = problem_type.stored_sizes(name, {"k": leading})["k"] if tensor.fastest == "k" else leading
    along = dict(zip(tensor.axes, (leading, step), strict=True))
    strides = [stride * dense.itemsize for stride in (batch, *(along[axis] for axis in matrix_axes(name)))]
    reach = sum(stride * max(0, length - 1) for stride, length in zip(strides, dense.shape, strict=True))
    _check_strides(problem_type, name, step, reach)
    array: Array = np.ndarray(dense.shape, dense.dtype, aligned_bytes(reach + dense.itemsize, POISON), strides=strides)
    array[...] = dense
    return array


def fill(array: Array, name: str, dtype: DType, value: float) -> None:
    """Unless the type has nothing like the value. Packed values repeat along K."""
    if not np.isfinite(value) and (dtype.kind == "int" or dtype.is_sub_byte):
        return
    if not dtype.is_sub_byte:
        array[...] = quantize(np.array(value), dtype)
        return
    k_last = array if name == "a" else array.swapaxes(-1, -2)
    period = regrouped(quantize(np.full(8, value), dtype).view(np.uint8), dtype.bits, 8)
    k_last[...] = np.resize(period, k_last.shape[-1])
