"""The three ways in which a contraction's operand reaches wgmma."""

import numpy as np
import pytest
from api.values import small

import gemmsmith

PLACES = [{"target": "sm_90a", "device": "emulator"}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)]


def windows(image, step=1):
    """With the axes n, h, w, c, r and s, padded by 1."""
    padded = np.pad(image.astype("f4"), ((0, 0), (1, 1), (1, 1), (0, 0)))
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::step, ::step]


def on_wgmma(subscripts, a, b, where, sizes=None, **fixed):
    options = {
        "out_dtype": "f32",
        "solution": {"loop": "copy_engine", "reorder": "", **fixed},
        **({"sizes": sizes} if sizes else {}),
    }
    return gemmsmith.einsum(subscripts, a, b, **options, **where)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_strided_convolution_with_its_filter_mirrored(is_packed, where):
    image, taps = small(2, 13, 12, 16), small(24, 3, 3, 16)
    subscripts = "n (2*h-r+1) (2*w-s+1) c, k r s c -> n h w k"
    found = on_wgmma(subscripts, image, taps, where, {"h": 7, "w": 6}, pack_a=is_packed)
    wanted = np.einsum("nhwcrs,krsc->nhwk", windows(image, 2)[..., ::-1, ::-1], taps)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("where", PLACES)
def test_a_filters_gradient_gathers_along_k(where):
    image, gradient = small(2, 7, 6, 16), small(2, 7, 6, 24)
    subscripts = "n (h+r-1) (w+s-1) c, n h w k -> k r s c"
    found = on_wgmma(subscripts, image, gradient, where, {"r": 3, "s": 3}, pack_a=False, pack_b=False, split_k=2)
    np.testing.assert_array_equal(found, np.einsum("nhwcrs,nhwk->krsc", windows(image), gradient))


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    ("subscripts", "a", "b", "fixed"),
    [
        ("bqhd,bkhd->bhqk", (2, 40, 3, 16), (1, 24, 3, 16), {"pack_a": False, "pack_b": False}),
        ("xaebf,xdfce->xabcd", (2, 3, 16, 5, 16), (2, 4, 16, 6, 16), {"pack_a": True}),
    ],
)
def test_batches_of_several_strides_and_packed_operands(subscripts, a, b, fixed, where):
    a, b = small(*a), small(*b)
    found = on_wgmma(subscripts, a, b, where, **fixed)
    np.testing.assert_array_equal(found, np.einsum(subscripts, a.astype("f4"), b.astype("f4")))


def test_a_channels_first_image_cannot_be_gathered():
    image, taps = small(2, 16, 7, 6), small(8, 16, 3, 3)
    with pytest.raises(gemmsmith.Error, match="pack_a=True"):
        on_wgmma("n c (h+r-1) (w+s-1), k c r s -> n k h w", image, taps, PLACES[0], {"h": 7, "w": 6}, pack_a=False)


@pytest.mark.parametrize("where", PLACES)
def test_a_padding_with_no_index_left_is_never_read(where):
    a, b = small(1, 64) + 1, small(64, 8)
    assert not on_wgmma("(i+1)k,kj->ij", a, b, where, {"i": 1}).any()
