"""What the back end expects to gain."""

from dataclasses import replace

from gemmsmith.torch.compiler.profit import BLOCK_HOST_TIME, Work, gain

GATED = Work(
    rows=4096,
    weights=[(14336, 4096), (14336, 4096), (4096, 14336)],
    trains=True,
    saved_elements=4 * 14336,
    host_time=BLOCK_HOST_TIME[True],
)


def test_a_long_block_is_taken_for_the_passes_that_it_saves_where_our_products_are_measured():
    assert gain(GATED, "sm_90a") > 0
    assert gain(replace(GATED, saved_elements=0), "sm_90a") < 0
    assert gain(GATED, "gfx942") < 0


def test_a_small_product_is_taken_only_where_a_graph_hides_the_host():
    small = Work(rows=1, weights=[(1024, 1024)], trains=False, saved_elements=0, host_time=BLOCK_HOST_TIME[False])
    assert gain(small, "sm_90a") < 0 < gain(replace(small, host_time=0), "sm_90a")
