"""Seeded random calls of einsum against NumPy, many more than the tests make.

python benchmarks/sweep_einsum.py 0 400                  # Those seeds, on every emulated target in turn.
python benchmarks/sweep_einsum.py 0 400 cuda
"""

import random
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import gemmsmith
from gemmsmith.errors import Unsupported

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from api.einsum.draws import SPLITS, convolution_call, numpy_call, window_call

TARGETS = ("gfx942", "sm_90a", "gfx950", "gfx1100", "sm_80", "gfx1201", "gfx90a", "gfx908")
DTYPES = (np.float16, np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.complex64)
REORDERINGS = ({}, {"reorder": "a"}, {"reorder": "b"}, {"reorder": "ab"}, {"reorder": "ab"})


def outcome(seed, device):
    chance = random.Random(seed)
    dtype, solution = chance.choice(DTYPES), chance.choice([{}, chance.choice(SPLITS)])
    draw = chance.choice([numpy_call, numpy_call, window_call, convolution_call])
    call = draw(seed, dtype)
    solution = solution | chance.choice(REORDERINGS if draw is convolution_call else [{}])
    where = {"device": device} | ({"target": TARGETS[seed % len(TARGETS)]} if device == "emulator" else {})
    about = (
        f"seed {seed}: {call.subscripts!r} on {call.a.shape} and {call.b.shape}, {dtype.__name__}, {where}, {solution}"
    )
    try:
        result = gemmsmith.einsum(call.subscripts, call.a, call.b, **call.options, **where, solution=solution)
    except gemmsmith.Error as error:
        print(f"{about}: {error}", flush=True)
        return "refused" if solution and isinstance(error, Unsupported) else "wrong"
    if not np.array_equal(result, call.expected):
        print(f"{about}: wrong", flush=True)
        return "wrong"
    return "right"


def main(first, last, device="emulator"):
    outcomes = Counter(outcome(seed, device) for seed in range(int(first), int(last)))
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
