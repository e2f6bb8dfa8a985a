"""The multiply on registers: dense, block-scaled or sparse."""

from gemmsmith.errors import InvalidInput
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import F32, Value, Var, words
from gemmsmith.ir.fold import constant, extract, variable
from gemmsmith.ir.packing import Bytes, gather
from gemmsmith.targets import MatrixInstruction


def multiply(
    instruction: MatrixInstruction,
    acc: Var,
    a: Value,
    b: Value,
    *,
    scales: tuple[Bytes, Bytes] | None = None,
    indices: Bytes | None = None,
    may_shorten: bool = False,
) -> None:
    """acc += a @ b.

    A scaled instruction takes the `scales` of A and B, and a sparse one the `indices` of A's kept values. Each names
    the first of the lane's bytes, and the others follow it. The operation's `starts` are their offsets within a word.

    An instruction with a short accumulator starts from zero, and its product is added in f32, unless `may_shorten`.
    """
    if instruction.short_accumulator and not may_shorten:
        product = variable(constant(0, acc.type), uniform=False)
        multiply(instruction, product, a, b, scales=scales, indices=indices, may_shorten=True)
        for word in range(acc.type.words):
            acc.set(extract(acc, word, F32) + extract(product, word, F32), word)
        return
    scales_or_indices, sizes = [*(scales or ()), *([indices] if indices else ())], instruction.scale_or_index_bytes
    if (scales is not None, indices is not None) != (instruction.is_scaled, instruction.is_sparse):
        takes = "scales" if instruction.is_scaled else "indices" if instruction.is_sparse else "only two factors"
        raise InvalidInput(f"{instruction.mnemonic or 'a multiply-add'} takes {takes}; pass exactly those")
    placed = [_in_its_words(given, size) for given, size in zip(scales_or_indices, sizes, strict=True)]
    args = (acc, a, b, *[given.value for given in placed])
    starts = [given.offset for given in placed]
    current().emit("multiply", args, (acc,), pure=True, instruction=instruction, starts=starts)


def _in_its_words(first: Bytes, size: int) -> Bytes:
    """Just the words that hold `size` bytes, which then start at a multiple of their size."""
    value, offset = first
    if offset % min(size, 4):
        return Bytes(gather([Bytes(value, offset + byte) for byte in range(size)], 1), 0)
    return Bytes(extract(value, offset // 4, words(max(size // 4, 1))), offset % 4)
