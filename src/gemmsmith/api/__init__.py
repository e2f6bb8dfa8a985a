"""The Python interface.

The first call of a kind goes `operands` (take wrappers apart), `libraries` (read the arrays), `lowering` (state
the problem), `routine` (select, compile and bind). Later ones find that routine by the key that `keys` builds.
For `einsum`, the problem comes from `einsum_subscripts` (parse), `einsum_indices` and `einsum_lowering`.
"""

from gemmsmith.api.functions import einsum, grouped_matmul, matmul, use_library
from gemmsmith.api.lists import matmul_list
from gemmsmith.api.operands import Quantized, Sparse
from gemmsmith.api.plans import Plan, plan
from gemmsmith.api.quantization import dequantize, quantize
from gemmsmith.api.sparsity import compress, decompress

__all__ = [
    "Plan",
    "Quantized",
    "Sparse",
    "compress",
    "decompress",
    "dequantize",
    "einsum",
    "grouped_matmul",
    "matmul",
    "matmul_list",
    "plan",
    "quantize",
    "use_library",
]
