"""What a fused cross-entropy does for each token, before and after the product that makes its exponentials.

`torch/softmax_passes.py` has the formulas. Every kernel takes "tokens", and these dense tables with an entry for each:

    targets         int64, as the user gave them. One that equals "ignored" does not count.
    classes         The same, clamped into range.
    picked          The target's capped logit.
    offsets, sums   o and S.
    losses          0 for a token that does not count, and NaN for one whose target is out of range.
    factors         1 / S, or 0 for a token that does not count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import I32, I64, Operand, Pointer, Value
from gemmsmith.ir.functions import divide, exp, log1p, tanh
from gemmsmith.kernels.description import AUXILIARY_THREADS as THREADS
from gemmsmith.kernels.epilogue.partial_sums import LOADS_IN_FLIGHT
from gemmsmith.kernels.tables import entry
from gemmsmith.problem import DType

MOST_LOSS = 60  # 1 / S times an activation and a token's share of the mean must stay a normal number.
_TARGET_BYTES = 8
_FAN_IN = 16  # The threads' sums are added in two rounds of this many.


@dataclass(frozen=True)
class LossForm:
    """What the kernels are compiled for."""

    wide: DType  # Of every table of numbers.
    stored: DType | None  # Of the matrix, if there is one.
    has_bias: bool
    is_capped: bool
    is_smoothed: bool


@dataclass(frozen=True)
class _Token:
    """One thread's entries of the tables."""

    index: Value
    wide: DType

    @staticmethod
    def of_thread(wide: DType) -> "_Token":
        return _Token(ir.group_id() * THREADS + ir.thread_id(), wide)

    @property
    def exists(self) -> Value:
        return self.index < ir.param("tokens")

    def load(self, table: str, position: Operand | None = None) -> Value:
        pointer = entry(table, self.index if position is None else position, self.exists, self.wide.bytes)
        return ir.unpack(ir.load(pointer, self.wide.bytes), 0, self.wide)

    def store(self, table: str, number: Value) -> None:
        ir.store(entry(table, self.index, self.exists, self.wide.bytes), number, self.wide.bytes)

    def label(self, table: str) -> Value:
        return ir.load(entry(table, self.index, self.exists, _TARGET_BYTES), _TARGET_BYTES)


def _are_equal(first: Value, second: Value) -> Value:
    return ir.extract(first, 0).eq(ir.extract(second, 0)) & ir.extract(first, 1).eq(ir.extract(second, 1))


def pick_logits(form: LossForm) -> None:
    """Take each token's logit from the diagonal of "squares", which are "block" tokens wide, and add its "biases"."""
    token, block = _Token.of_thread(form.wide), ir.param("block")
    logit = token.load("squares", token.index * block + token.index % block)
    if form.has_bias:
        logit = logit + token.load("biases")
    if form.is_capped:
        cap = ir.param("cap", logit.type)
        logit = cap * tanh(divide(logit, cap))
    token.store("picked", logit)
    token.store("offsets", logit)


def find_overflow(wide: DType) -> None:
    """Set the one entry of "ends" to the number of tokens if some S is too large or NaN, and otherwise to 0."""
    count = _total(wide, I32, lambda token: ir.select(token.load("sums") < math.exp(MOST_LOSS), 0, 1))
    ir.store(entry("ends", 0, ir.thread_id().eq(0)), ir.select(count > 0, ir.param("tokens"), 0), 4)


def finish_tokens(form: LossForm) -> None:
    """Write each token's loss and factor, and correct its target's element of "matrix", whose rows are "pitch" apart.

    "own_weight" times S is added to that element. With smoothing, "mean_weight" times "logit_sums" joins the logit.
    """
    token, type = _Token.of_thread(form.wide), ir.register_type(form.wide)
    picked, offset, total = map(token.load, ("picked", "offsets", "sums"))
    target, own_class = token.label("targets"), token.label("classes")
    mean = picked
    if form.is_smoothed:
        mean = picked * ir.param("target_weight", type) + token.load("logit_sums") * ir.param("mean_weight", type)
    loss = ir.select(_are_equal(target, own_class), log1p(total - 1.0) + (offset - mean), math.nan)
    is_ignored = _are_equal(target, ir.param("ignored", I64))
    token.store("losses", ir.select(is_ignored, 0.0, loss))
    token.store("factors", ir.select(is_ignored, 0.0, ir.unary("frcp", total)))
    if not form.stored:
        return
    own = ir.fma(total, ir.param("own_weight", type), exp(picked - offset))
    if form.is_capped:
        squashed = divide(picked, ir.param("cap", type))
        own = own * ir.fma(-squashed, squashed, 1.0)
    place = ir.widen(token.index) * ir.widen(ir.param("pitch")) + ir.widen(ir.extract(own_class, 0))
    pointer = Pointer(ir.param("matrix", I64) + place * form.stored.bytes, mask=token.exists)
    ir.store(pointer, ir.pack([own], form.stored), form.stored.bytes)


def average_losses(wide: DType) -> None:
    """Write the mean of the losses that count to "mean", and each such token's share of it to "share"."""
    ignored = ir.param("ignored", I64)
    count = _total(wide, I32, lambda token: ir.select(_are_equal(token.label("targets"), ignored), 0, 1))
    total = _total(wide, ir.register_type(wide), lambda token: token.load("losses"))
    share = ir.unary("frcp", ir.convert(ir.maximum(count, 1), total.type))
    for name, number in {"mean": ir.select(count > 0, total * share, math.nan), "share": share}.items():
        ir.store(entry(name, 0, ir.thread_id().eq(0)), number, wide.bytes)


def _total(wide: DType, type: ir.Type, term: Callable[[_Token], Value]) -> Value:
    """Sum a term over all tokens, in one work-group and always in the same order. Every thread gets the result."""
    thread = ir.thread_id()
    own = ir.variable(ir.constant(0, type), uniform=False)
    for first in ir.counted(ir.param("tokens"), step=THREADS * LOADS_IN_FLIGHT):
        tokens = [_Token(first + ahead * THREADS + thread, wide) for ahead in range(LOADS_IN_FLIGHT)]
        terms = [ir.select(token.exists, term(token), 0) for token in tokens]
        own.set(own + sum(terms[1:], terms[0]))
    total, size = ir.snapshot(own), 4 * type.words
    for stride in (1, _FAN_IN):
        buffer = ir.shared(f"{type.name} sums, {stride} apart", THREADS * size)
        ir.store_shared(buffer, thread * size, total, size)
        ir.barrier()
        start = thread // _FAN_IN * _FAN_IN if stride == 1 else 0
        places = ((start + index * stride) * size for index in range(_FAN_IN))
        parts = [ir.extract(ir.load_shared(buffer, place, size), 0, type) for place in places]
        total = sum(parts[1:], parts[0])
    return total
