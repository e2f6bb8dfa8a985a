"""Contractions whose operands are first copied with K contiguous."""

import numpy as np
import pytest
from api.values import small

import gemmsmith
from gemmsmith.errors import Unsupported

HOPPER, MI300 = ({"target": target, "device": "emulator"} for target in ("sm_90a", "gfx942"))
GPU = pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)
TILE = {"tile_m": 64, "tile_n": 64}


def reordered(sides, subscripts, a, b, where, **options):
    return gemmsmith.einsum(subscripts, a, b, solution={"reorder": sides, **TILE}, **where, **options)


def windows(image, pad, taps=3):
    """Return a channels-first image with the axes n, c, h, w, r and s."""
    padded = np.pad(image.astype("f4"), ((0, 0), (0, 0), (pad, pad), (pad, pad)))
    return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))


@pytest.mark.parametrize("where", [HOPPER, MI300, GPU])
def test_a_channels_first_convolution_whose_channels_fill_no_vector(where):
    image, taps, bias = small(2, 11, 9, 6), small(10, 11, 3, 3), small(10, 1, 1)
    subscripts = "n c (2*h-r+1) (w+s-1), k c r s -> n k h w"
    found = reordered("ab", subscripts, image, taps, where, sizes={"h": 5, "w": 6}, bias=bias, out_dtype="f32")
    wanted = np.einsum("nchwrs,kcrs->nkhw", windows(image, 1)[:, :, ::2, :, ::-1], taps) + bias
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("where", [HOPPER, GPU])
def test_windows_with_no_padding_stay_folded_and_skip_what_they_never_read(where, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_WORKSPACE_MIB", "1")
    image, taps = small(1, 8, 200, 400), small(8, 3, 3, 8).transpose(0, 3, 1, 2)  # The image is over the limit.
    subscripts = "n c (2*h+2*r+190) (w+s+1), k c r s -> n k h w"
    found = reordered("a", subscripts, image, taps, where, sizes={"h": 3, "w": 7}, out_dtype="f32")
    np.testing.assert_array_equal(found, np.einsum("nchwrs,kcrs->nkhw", windows(image[:, :, 190::2, 1:10], 0), taps))


@pytest.mark.parametrize("where", [HOPPER, GPU])
@pytest.mark.parametrize(("sides", "dtype"), [("a", "f2"), ("b", "f2"), ("ab", "f8")])
def test_operands_that_are_contiguous_along_different_summed_indices(sides, dtype, where):
    a, b = small(2, 3, 8, 5, 16).astype(dtype), small(2, 4, 16, 3, 8).astype(dtype)
    found = reordered(sides, "xaebf,xdfce->xabcd", a, b, where)
    np.testing.assert_array_equal(found, np.einsum("xaebf,xdfce->xabcd", a.astype("f8"), b))


@pytest.mark.parametrize("where", [MI300, GPU])
@pytest.mark.parametrize("dtype", ["i1", "c8"])
def test_blocks_past_the_first_with_negative_strides(dtype, where):
    a, b = small(3, 150, 25).astype(dtype)[:, ::-1], small(7, 3, 150).astype(dtype)
    found = reordered("ab", "lkm,nlk->mn", a, b, where)
    np.testing.assert_array_equal(found, np.einsum("lkm,nlk->mn", a.astype("c16"), b))


@pytest.mark.parametrize(
    ("sides", "subscripts", "a", "b", "sizes", "message"),
    [
        ("a", "ikl,ljk->ij", (4, 3, 5), (5, 4, 3), {}, "multiple of 8 values, not 5; use reorder=ab"),
        ("ab", "(i+r-1) i c, r c -> i", (4, 4, 8), (3, 8), {}, "no axis of its own"),
        ("ab", "(i+r-1) j, r -> i j", (4, 4), (3,), {"i": 4}, "in no window of A"),
        ("a", "ik,kj->ij", (4, 8), (8, 4), {}, "is for a contraction"),
    ],
)
def test_refusals(sides, subscripts, a, b, sizes, message):
    with pytest.raises(Unsupported, match=message):
        reordered(sides, subscripts, small(*a), small(*b), HOPPER, sizes=sizes)
