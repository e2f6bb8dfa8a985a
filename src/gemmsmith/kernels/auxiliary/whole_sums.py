"""How to launch the bias gradient of a folder that release 0.1.0 built.

Its main kernel writes the values to be summed as a whole matrix in the workspace, and its second kernel sums that.
"""

from collections.abc import Iterable
from dataclasses import replace

from gemmsmith.ir import Signature
from gemmsmith.kernels.description import Call, tensor_arguments
from gemmsmith.problem import ProblemType, Tensor
from gemmsmith.solution import Geometry

UNREDUCED = "unreduced"
RESULTS = 16  # For each work-group of the second kernel.


def as_compiled(g: Geometry, signatures: Iterable[Signature]) -> Geometry:
    """Return the geometry with which to launch kernels of these signatures."""
    is_old = any(param.name == UNREDUCED for signature in signatures for param in signature.params)
    return replace(g, sums_whole_matrix=True) if is_old else g


def reserve_whole_matrix(call: Call, kernel_type: ProblemType) -> None:
    dtype = kernel_type.compute_type
    is_ragged = kernel_type.d.fastest == kernel_type.ragged_axis
    tensor = Tensor(dtype, kernel_type.d.axes, dtype.bytes if is_ragged else 16, dtype.bytes)
    sizes = {**call.problem.sizes, "batch": call.problem.batches_of("d")}
    call.arguments |= tensor_arguments(UNREDUCED, *call.reserve_tensor(tensor, sizes, near=True))
