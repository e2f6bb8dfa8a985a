"""The orders along K in which `prepack` may leave an operand. Each permutes the elements within a short block.

A kernel decodes two 16-bit values at once, from codes that lie 16 bits apart in a word. So both orders put
neighbours of K into the two halves of one word. For 4-bit codes, lowest bits first, the words hold these k:

    pairs    0 2 4 6 1 3 5 7                                     for a lane that takes a run of K
    quads    0 8 16 24 1 9 17 25,  2 10 18 26 3 11 19 27, ...    for four lanes that take two of every eight each

"moderate quads" is the second, for 4-bit floats whose scales all lie in `MODERATE_SCALES`, or below it in blocks of
zeros. A kernel can then fold into each scale the power of two that decoding would otherwise multiply by.
"""

import functools

from gemmsmith.problem.dtypes import E4M3, E8M0

MODERATE = "moderate quads"
LANES_OF_ORDER = {"pairs": 1, "quads": 4, MODERATE: 4}  # The words in a block.
MODERATE_SCALES = {E8M0: range(127 - 100, 127 + 17), E4M3: range(0x08, 0x7F)}  # Codes: 2^-100 to 2^16, or any normal.


def order_block(order: str, bits: int) -> int:
    """Return how many elements the order permutes among themselves. The plain order, "", moves none."""
    return LANES_OF_ORDER[order] * 32 // bits if order else 1


@functools.cache
def stored_depths(order: str, bits: int) -> tuple[int, ...]:
    """Return, for each place in a block, the k of the element that lies there."""
    if not order:
        return (0,)
    lanes, pairs = LANES_OF_ORDER[order], 16 // bits
    return tuple(2 * (pair * lanes + lane) + half for lane in range(lanes) for half in (0, 1) for pair in range(pairs))


def place_of(k: int, order: str, bits: int) -> int:
    """Return where the element at depth `k` of a row is stored, counted in elements."""
    block, within = divmod(k, order_block(order, bits))
    return block * order_block(order, bits) + stored_depths(order, bits).index(within)
