"""Which values of several words PTX keeps in 64-bit registers.

`ptxas` gives each operand of an f64 `mma` an aligned run of registers. If a double crosses a loop's back edge as two
words, or is read from shared memory as two, it often fails to put them there, and moves them in every pass: up to 250
moves for 32 multiplies, against none. But a vector whose doubles go to different runs costs it fewer moves as words.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gemmsmith.ir import Block, Op, Value
from gemmsmith.ir.core import walk

_MOVES = ("extract", "concat", "assign")

Double = tuple[Value, int]  # A value, and the word of it at which the double starts.


def held_as_doubles(body: Block) -> set[Value]:
    """Return the variables and shared reads that feed f64 multiplies whole, and are otherwise only moved."""
    ops = walk(body)
    operands = {arg for op in ops if _multiplies_doubles(op) for arg in op.args}
    if not operands:
        return set()
    writers, unfit = defaultdict[Value, list[Op]](list), set[Value]()
    for op in ops:
        for result in op.results:
            writers[result].append(op)
        if op.name not in _MOVES and not _multiplies_doubles(op):
            unfit.update(op.args)
        if not _writes_whole_doubles(op):
            unfit.update(op.results)
    runs = _runs_reached(operands, writers)
    unfit.update(value for (value, _), own in runs.items() if own != runs.get((value, 0)))
    return {value for value, _ in runs if writers[value] and value.type.words % 2 == 0} - unfit


def _runs_reached(operands: set[Value], writers: Mapping[Value, Sequence[Op]]) -> dict[Double, set[Value]]:
    """Return, for each double that is moved into an operand, those of its operands that hold more than one."""
    runs = defaultdict[Double, set[Value]](set)
    for operand in operands:
        pending, seen = [(operand, word) for word in range(0, operand.type.words, 2)], set[Double]()
        while pending:
            if (double := pending.pop()) in seen:
                continue
            seen.add(double)
            runs[double] |= {operand} if operand.type.words > 2 else set()
            value, word = double
            pending += [source for op in writers[value] for source in _sources(op, word)]
    return runs


def _sources(op: Op, word: int) -> Iterator[Double]:
    """Yield the place from which `op` moves this word of its result, if it does."""
    if op.name not in _MOVES:
        return
    if op.name != "concat":
        word += op.attrs["word"] if op.name == "extract" else -op.attrs["word"]
    for part in op.args:
        if 0 <= word < part.type.words:
            yield part, word
        word -= part.type.words


def _multiplies_doubles(op: Op) -> bool:
    return op.name == "multiply" and op.attrs["instruction"].acc_type.bits == 64


def _writes_whole_doubles(op: Op) -> bool:
    if op.name == "assign":
        return op.attrs["word"] % 2 == 0 and op.args[0].type.words % 2 == 0
    return op.name in ("declare", "load_shared") or _multiplies_doubles(op)
