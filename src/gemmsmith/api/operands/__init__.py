"""Operands that are more than one plain array: block-scaled, sub-byte and 2:4 sparse ones.

A wrapper checks that its arrays fit together, once, when it is made. Pickles from release 0.1.0 find the classes here.
"""

from gemmsmith.api.operands.quantized import Quantized, quantized_type
from gemmsmith.api.operands.sparse import Sparse

__all__ = ["Quantized", "Sparse", "quantized_type"]
