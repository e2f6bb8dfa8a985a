import numpy as np

_CHANCE = np.random.default_rng(0)


def small(*shape, dtype=np.float16):
    """Integers whose sums are exact in any order."""
    values = _CHANCE.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        return (values + 1j * _CHANCE.integers(-3, 4, shape)).astype(dtype)
    return values.astype(np.float32).astype(dtype)


def poisoned(*shape, dtype=np.float16):
    return np.full(shape, np.nan, dtype)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def splitting(where, split):
    """The options of `where`, with these further parameters."""
    return {**where, "solution": {**where.get("solution", {}), **(split or {})}}


def product(a, b):
    return np.matmul(wide(a), wide(b))


def varied(*shape):
    """Normal values whose size changes from row to row, and every 32 columns."""
    sizes = 2.0 ** _CHANCE.integers(-3, 4, (*shape[:-1], shape[-1] // 32 + 1))
    return (_CHANCE.standard_normal(shape) * sizes.repeat(32, -1)[..., : shape[-1]]).astype(np.float32)


def two_of_four(array):
    """With two zeros at random places in each four along the last axis."""
    places = _CHANCE.random((array.size // 4, 4)).argsort(-1).reshape(array.shape)
    return np.where(places < 2, array, np.zeros_like(array))
