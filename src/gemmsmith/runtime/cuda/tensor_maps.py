"""Having the driver encode descriptors for the copy engine."""

import ctypes
import itertools
import struct

from gemmsmith.ir.core import PARAM_BYTES
from gemmsmith.memo import Memo
from gemmsmith.runtime.arguments import MapNumbers
from gemmsmith.runtime.cuda.driver import failure, raw

MAP_BYTES = PARAM_BYTES["tensor_map"]
REMEMBERED_MAPS = 2**14
_ELEMENT_CODES = {1: 0, 2: 1, 4: 2, 8: 4}  # CU_TENSOR_MAP_DATA_TYPE_UINT8, 16, 32 and 64: the bytes are only moved.
_SWIZZLE_CODES = {16: 0, 32: 1, 64: 2, 128: 3}
_PROMOTION_CODES = {128: 2, 256: 3}
_MAX_RANK = 5
# The extents, the strides and the box, each with room for the greatest rank.
_WRITERS = {
    rank: struct.Struct(f"<{rank}Q{8 * (_MAX_RANK - rank)}x{rank - 1}Q{8 * (_MAX_RANK - rank + 1)}x{rank}I").pack_into
    for rank in range(1, _MAX_RANK + 1)
}


class TensorMaps:
    """The driver's choices inside a descriptor may depend on the address, so it encodes one for each.

    Weights stay where they are, and an allocator hands out the same few addresses again, so those are `known`.
    """

    def __init__(self) -> None:
        self.known = Memo[int, bytes](REMEMBERED_MAPS)  # By a description's label plus the address.
        self._labels = Memo[MapNumbers, int](REMEMBERED_MAPS)
        self._unused_labels = itertools.count(0, 2**64)
        self._room = ctypes.create_string_buffer(2 * MAP_BYTES)
        self._result = (ctypes.c_char * MAP_BYTES).from_buffer(self._room, -ctypes.addressof(self._room) % MAP_BYTES)
        self._sizes = (ctypes.c_uint64 * (3 * _MAX_RANK))()
        parts = [ctypes.byref(self._sizes, 8 * _MAX_RANK * index) for index in range(3)]
        self._arrays = *parts, (ctypes.c_uint32 * _MAX_RANK)(*[1] * _MAX_RANK)
        self._encode = raw("cuTensorMapEncodeTiled", may_block=False)

    def label(self, numbers: MapNumbers) -> int:
        """Give a number that stands for the description, and is quicker to look up. None is used for two."""
        if (label := self._labels.get(numbers)) is None:
            label = self._labels[numbers] = next(self._unused_labels)
        return label

    def encode(self, name: str, numbers: MapNumbers, label: int, base: int) -> bytes:
        """The caller holds the device's lock."""
        element_bytes, swizzle_bytes, extents, strides, box, promotion_bytes, offset = numbers
        _WRITERS[rank := len(extents)](self._sizes, 0, *extents, *strides, *box)
        element = _ELEMENT_CODES[element_bytes]
        swizzle = _SWIZZLE_CODES[swizzle_bytes]
        address = base + offset
        promotion = _PROMOTION_CODES[promotion_bytes]
        if status := self._encode(
            self._result, element, rank, ctypes.c_void_p(address), *self._arrays, 0, swizzle, promotion, 0
        ):
            raise failure(status, f"describing {name} to the copy engine")
        self.known[label + base] = encoded = self._result.raw
        return encoded
