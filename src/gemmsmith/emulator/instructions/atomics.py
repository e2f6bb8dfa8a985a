"""What each atomic operation computes, under every spelling of its name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.emulator.decoder import BF16, F16, F32, F64, TYPES, U8
from gemmsmith.emulator.memory import Array


class Atomic(NamedTuple):
    dtype: Any
    size: int
    compute: Callable[[Array, Array], Any]
    operands: int = 1

    def apply(self, old: Array, operand: Array) -> Array:
        """Apply it on rows of bytes."""
        new = self.compute(old.view(self.dtype), np.ascontiguousarray(operand).view(self.dtype))
        return np.ascontiguousarray(new, self.dtype).view(U8)


_INTEGER: dict[str, Callable[[Array, Array], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "swap": lambda old, new: new,
    "cmpswap": lambda old, pair: np.where(old == pair[:, 1:], pair[:, :1], old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _spellings() -> dict[str, Atomic]:
    atomics = {"pk_add_f16": Atomic(F16, 4, np.add), "pk_add_bf16": Atomic(BF16, 4, np.add)}
    for bits, wide, dtype in ((32, "", F32), (64, "_x2", F64)):
        for name, compute in _INTEGER.items():
            for kind in "bui":
                atomic = Atomic(TYPES[f"{kind}{bits}"], bits // 8, compute, 1 + (name == "cmpswap"))
                atomics[f"{name}_{kind}{bits}"] = atomic
                if name in ("min", "max") or kind == "u":
                    atomics[f"{'s' if kind == 'i' else 'u'}{name}{wide}" if name[0] == "m" else name + wide] = atomic
        for name, function in {"add": np.add, "min": np.fmin, "max": np.fmax}.items():
            atomics[f"{name}_f{bits}"] = atomics[f"f{name}{wide}"] = Atomic(dtype, bits // 8, function)
    return atomics


ATOMICS = _spellings()
