"""Seeded calls of einsum, and NumPy's answers. Values are small integers, so sums are exact in any order."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SIZES = (1, 2, 2, 3, 3, 4, 5, 8, 8, 16, 17, 24)
MOST_POINTS = 60_000
SPLITS = (
    {"split_k": 3},
    {"split_k": 2, "split_contiguous": False},
    {"split_k": 3, "split_algorithm": "MultipleBufferSingleKernel"},
    {"split_k": 2, "split_algorithm": "SingleBuffer"},
    {"stream_k": 1, "grid": 3},
    {"stream_k": 3, "grid": 5},
    {"stream_k": 2, "stream_k_atomic": True, "grid": 3},
    {"local_split": 2},
)


@dataclass(frozen=True)
class Call:
    subscripts: str
    a: np.ndarray
    b: np.ndarray
    options: dict
    expected: np.ndarray


def array(chance, shape, dtype, *, written=False):
    """Dense, or with its axes shuffled, padded, stepped, reversed or broadcast. NaN lies between its elements."""
    values = np.random.default_rng(chance.getrandbits(32)).integers(-3, 4, (2, *shape))
    values = np.asarray(values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)
    if chance.random() < 0.4 or not shape:
        return values
    order = chance.sample(range(len(shape)), len(shape))
    steps = chance.choices([1, 1, 1, 1, 1, 2, -1], k=len(shape))
    lengths = [abs(step) * size + chance.choice([0, 0, 0, 1, 8]) for size, step in zip(shape, steps, strict=True)]
    parent = np.full([lengths[axis] for axis in order], 99 if np.dtype(dtype).kind == "i" else np.nan, dtype)
    view = parent.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)][tuple(map(slice, shape))]
    view[...] = values
    if not written and chance.random() < 0.15:
        return np.broadcast_to(view[tuple(slice(chance.choice([1, None, None])) for _ in shape)], shape)
    return view


def wide(values):
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _sizes(chance, letters, choices):
    while np.prod([*(sizes := {letter: chance.choice(choices) for letter in letters}).values()]) > MOST_POINTS:
        pass
    return sizes


def numpy_call(seed, dtype=np.float16):
    """Anything that numpy.einsum takes for two operands."""
    chance = random.Random(seed)
    letters = chance.sample("abcijkmnAZ", chance.randint(1, 6))
    unnamed = ["0", "1"][: chance.choice([0, 0, 0, 1, 2])]
    sizes = _sizes(chance, letters + unnamed, SIZES + (0,) * (chance.random() < 0.15))
    terms, operands = [], []
    for _ in "ab":
        own = chance.sample(letters, chance.randint(len(letters) // 2, min(len(letters), 4)))
        for letter in own[:1] * (chance.random() < 0.2):
            own.insert(chance.randint(0, len(own)), letter)
        at, spread = chance.randint(0, len(own)), unnamed[chance.choice([0, 0, 1]) :]
        thin = {letter for letter in sizes if chance.random() < 0.1}
        operands.append(array(chance, [1 if i in thin else sizes[i] for i in own[:at] + spread + own[at:]], dtype))
        terms.append([*own[:at], *["..."] * bool(unnamed), *own[at:]])
    tokens = [*terms[0], ",", *terms[1]]
    if chance.random() < 0.8:
        used = [letter for letter in letters if letter in tokens]
        result = chance.sample(used, max(0, len(used) - chance.choice([0, 1, 1, 2, 2, 3]))) + ["..."] * bool(unnamed)
        tokens += ["->", *chance.sample(result, len(result))]
    subscripts = chance.choice(["", "", " "]).join(tokens)
    total = np.asarray(np.einsum(subscripts, *map(wide, operands)))
    return _with_epilogue(chance, subscripts, *operands, {}, total)


def window_call(seed, dtype=np.float16):
    """With sums for subscripts. NumPy is given each operand written out in full, with an axis for each index."""
    chance = random.Random(seed)
    letters = chance.sample("abchrsw", chance.randint(2, 5))
    sizes, operands = _sizes(chance, letters, SIZES), []
    for side in "ab":
        axes = [_axis(chance, letters, sizes, is_sum=chance.random() < 0.4) for _ in range(chance.randint(0, 2))]
        axes.insert(chance.randint(0, len(axes)), _axis(chance, letters, sizes, is_sum=side == "a"))
        operands.append(_operand(chance, axes, sizes, dtype))
    used = sorted({*operands[0].indices, *operands[1].indices})
    result = "".join(chance.sample(used, chance.randint(len(used) // 2, len(used))))
    return _windowed(chance, *operands, result, {letter: sizes[letter] for letter in used})


def convolution_call(seed, dtype=np.float16):
    """With up to two windows, perhaps groups, and any order of the axes and of the operands."""
    chance = random.Random(seed)
    windows = ["hr", "ws"][: chance.choice([0, 1, 2, 2])]
    plain = {
        "c": "ab",
        "k": "bd",
        **dict(chance.sample([("e", "ab"), ("g", "abd"), ("n", "ad")], chance.randint(1, 2))),
    }
    holders = plain | {position: "d" for position, _ in windows} | {tap: "b" for _, tap in windows}
    sizes = _sizes(chance, list(holders), SIZES)
    operands = []
    for side in "ab":
        axes = [_axis(chance, [letter], sizes, is_sum=False) for letter in holders if side in holders[letter]]
        axes += [_sum(chance, letters, sizes) for letters in windows if side == "a"]
        operands.append(_operand(chance, chance.sample(axes, len(axes)), sizes, dtype))
    kept = [letter for letter in holders if "d" in holders[letter]]
    return _windowed(chance, *chance.sample(operands, 2), "".join(chance.sample(kept, len(kept))), sizes)


class _Operand(NamedTuple):
    term: str
    values: np.ndarray
    indices: str
    written_out: np.ndarray  # With an axis for each of those.


def _operand(chance, axes, sizes, dtype):
    values = array(chance, [length for _, _, _, length in axes], dtype)
    own = sorted({letter for _, steps, _, _ in axes for letter in steps})
    grid = dict(zip(own, np.indices([sizes[letter] for letter in own]), strict=True))
    places = [start + sum(step * grid[i] for i, step in steps.items()) for _, steps, start, _ in axes]
    picks = [np.clip(place, -1, axis[3]) + 1 for place, axis in zip(places, axes, strict=True)]
    return _Operand(
        "".join(text for text, _, _, _ in axes), values, "".join(own), np.pad(wide(values), 1)[tuple(picks)]
    )


def _windowed(chance, a, b, result, sizes):
    total = np.asarray(np.einsum(f"{a.indices},{b.indices}->{result}", a.written_out, b.written_out))
    return _with_epilogue(chance, f"{a.term},{b.term}->{result}", a.values, b.values, {"sizes": sizes}, total)


def _axis(chance, letters, sizes, *, is_sum):
    if not is_sum:
        letter = chance.choice(letters)
        return letter, {letter: 1}, 0, sizes[letter]
    return _sum(chance, chance.sample(letters, chance.randint(1, 2)), sizes)


def _sum(chance, letters, sizes):
    steps = {letter: chance.choice([1, 1, 2, 3, -1, -2]) for letter in letters}
    low, high = (sum(end(0, step * (sizes[i] - 1)) for i, step in steps.items()) for end in (min, max))
    start = -low - chance.choice([0, 1, 2])
    length = max(0, start + high + 1 - chance.choice([-1, 0, 1, 2]))
    return f"({''.join(f'{step:+}*{i}' for i, step in steps.items())}{start:+})", steps, start, length


def _with_epilogue(chance, subscripts, a, b, options, total):
    dtype = {"c": a.dtype, "i": np.int32}.get(a.dtype.kind, np.float64 if a.dtype == np.float64 else np.float32)
    options = {**options, "out_dtype": dtype}

    def broadcast():
        shape = [chance.choice([size, 1]) for size in total.shape[chance.randint(0, total.ndim) // 2 :]]
        return array(chance, shape, dtype)

    if chance.random() < 0.3:
        options["alpha"] = chance.choice([2, -1, 0])
        total = total * options["alpha"]
    if chance.random() < 0.3:
        options |= {"c": chance.choice([broadcast(), array(chance, total.shape, dtype)]), "beta": 2}
        total = total + 2 * options["c"]
    if chance.random() < 0.3:
        options["bias"] = broadcast()
        total = total + options["bias"]
    if chance.random() < 0.2 and a.dtype.kind != "c":
        options["activation"], total = "relu", np.maximum(total, 0)
    if chance.random() < 0.4:
        options["out"] = array(chance, total.shape, dtype, written=True)
    return Call(subscripts, a, b, options, np.asarray(total))
