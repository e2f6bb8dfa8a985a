"""Which values can live in another's registers, so that no move is needed.

Four cases cover what kernels do: an `extract` is a view of its source, loads that a `concat` joins lie side
by side from the start, its other parts are computed in place, and so is a value that is at once assigned.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from gemmsmith.ir import PRED, Block, Op, Value, Var, walk
from gemmsmith.targets import MatrixInstruction

_NOT_COMPUTED = frozenset({"extract", "concat", "thread_id", "group_id", "atomic", "window", "param", "load_uniform"})
_WORD_BY_WORD = frozenset({"add", "sub", "select", "fadd", "fsub", "fmul", "fma"})


@dataclass
class Sharing:
    views: set[Value] = field(default_factory=set)
    homes: dict[Value, tuple[Value, int]] = field(default_factory=dict)  # The value that holds it, and at which word.
    uses: Counter[Value] = field(default_factory=Counter)
    multiplied_by: dict[Value, MatrixInstruction] = field(default_factory=dict)  # For each accumulator.
    from_zero: set[Op] = field(default_factory=set)  # Assignments of zero, and the matrix multiplies that come next.


def find_sharing(body: Block) -> Sharing:
    ops = walk(body)
    sharing = Sharing(uses=Counter(arg for op in ops for arg in op.args))
    sharing.multiplied_by = {op.args[0]: op.attrs["instruction"] for op in ops if op.name == "multiply"}
    _find_views(body, ops, sharing)
    for block in (body, *(inner for op in ops for inner in op.blocks)):
        _find_homes(block, sharing)
        _find_fresh_sums(block, sharing)
    return sharing


def _find_views(body: Block, ops: list[Op], sharing: Sharing) -> None:
    """A view of a variable is safe if nothing writes the variable before the view's last use."""
    position = {op: index for index, op in enumerate(ops)}
    defined: dict[Value, int] = {}
    last_use: dict[Value, float] = {}
    writes: dict[Value, list[int]] = defaultdict(list)

    def visit(block: Block, loops: tuple[tuple[int, int], ...]) -> None:
        for op in block:
            here = position[op]
            for arg in op.args:
                until: float = here
                for start, end in loops:  # What comes from outside a loop is needed until that loop ends.
                    if start > defined.get(arg, -1):
                        until = end + 0.5
                        break
                if until > last_use.get(arg, -1):
                    last_use[arg] = until
            for result in op.results:
                defined.setdefault(result, here)
                if type(result) is Var:
                    writes[result].append(here)
            if op.blocks:
                around = (*loops, (here, here + sum(1 for _ in walk(op.blocks[0])))) if op.name == "loop" else loops
                for inner in op.blocks:
                    visit(inner, around)

    visit(body, ())
    for op in reversed(ops):
        if op.name == "extract":
            source, view = op.args[0], op.results[0]
            later = writes[source][bisect_right(writes[source], position[op]) :][:1] if source in writes else []
            # The last use may itself write the variable, if it reads and writes the same words.
            is_whole = view.type.words <= 2 and op.attrs["word"] == 0
            if not later or later[0] > last_use[view] or (later[0] == last_use[view] and is_whole):
                sharing.views.add(view)
                last_use[source] = max(last_use[source], last_use[view])

    makers = {op.results[0]: op for op in ops if op.name in ("extract", "load", "load_shared")}
    holders: dict[tuple[Value, ...], Value] = {}
    for op in (op for op in ops if op.name == "concat"):
        sources, joined = _whole_sources(op, makers, sharing), op.results[0]
        # A write may be made by the operation just before the assignment.
        rewritten = (at for source in sources for at in writes.get(source, ()) if at > position[op])
        if not sources or min(rewritten, default=math.inf) <= last_use.get(joined, 0) + 1:
            continue
        if sources not in holders and not any(source in sharing.homes for source in sources):
            holders[sources] = Value(joined.type, uniform=False)
            starts = accumulate((source.type.words for source in sources), initial=0)
            sharing.homes |= {source: (holders[sources], word) for source, word in zip(sources, starts, strict=False)}
        if sources in holders:
            sharing.homes[joined] = holders[sources], 0


def _whole_sources(concat: Op, makers: dict[Value, Op], sharing: Sharing) -> tuple[Value, ...]:
    """Return the loaded values or variables that it joins, if it takes views of every word of each, in order."""
    if not sharing.views.issuperset(concat.args):
        return ()
    cuts = [makers[part] for part in concat.args]
    taken = [(cut.args[0], cut.attrs["word"] + word) for cut in cuts for word in range(cut.results[0].type.words)]
    sources = tuple(dict.fromkeys(cut.args[0] for cut in cuts))
    for source in sources:
        is_plain = (
            not source.accumulator if isinstance(source, Var) else source in makers and source not in sharing.views
        )
        if not is_plain or source.uniform or source.type.words % 2:
            return ()
    whole = [(source, word) for source in sources for word in range(source.type.words)]
    return sources if taken == whole else ()


def _can_overwrite(op: Op, assignment: Op) -> bool:
    """Say whether `op` may write the variable directly.

    One that takes several instructions might yet need to read it.
    """
    var, value = assignment.results[0], assignment.args[0]
    if var.type is PRED or not value.type.words:
        return False
    if op.name in ("load", "load_shared"):
        return assignment.attrs["word"] == 0 and value.type is var.type
    aligned = assignment.attrs["word"] % 2 == 0
    return value.type.words == 1 or (value.type.words == 2 and aligned and op.name in _WORD_BY_WORD)


def _find_homes(block: Block, sharing: Sharing) -> None:
    computed: set[Value] = set()
    previous: Op | None = None
    for op in block:
        if op.name == "concat" and not op.results[0].uniform and op.results[0] not in sharing.homes:
            word = 0
            for part in op.args:
                aligned = word % 2 == 0 or part.type.words == 1
                if part in computed and aligned and not part.uniform and part not in sharing.homes:
                    sharing.homes[part] = op.results[0], word
                word += part.type.words
        elif op.name == "assign" and previous and previous.results and previous.results[0] is op.args[0]:
            value, var = op.args[0], op.results[0]
            same_file = value.uniform == var.uniform and isinstance(var, Var) and not var.accumulator
            if value in computed and sharing.uses[value] == 1 and same_file and _can_overwrite(previous, op):
                sharing.homes[value] = var, op.attrs["word"]
        is_fetched = op.name == "extract" and isinstance(op.args[0], Var) and op.args[0].accumulator
        if is_fetched or op.name not in _NOT_COMPUTED:
            computed.update(result for result in op.results if not isinstance(result, Var))
        previous = op


def _find_fresh_sums(block: Block, sharing: Sharing) -> None:
    """A dense matrix instruction can take zero as its addend, and then its sum need not be cleared first."""
    cleared: dict[Value, Op] = {}
    for op in block:
        if op.blocks or op.name == "break":
            cleared.clear()
        instruction = op.attrs["instruction"] if op.name == "multiply" and op.args[0] in cleared else None
        if instruction and instruction.d.threads > 1 and not instruction.is_sparse:
            sharing.from_zero |= {cleared[op.args[0]], op}
        for value in (*op.args, *op.results) if cleared else ():
            cleared.pop(value, None)
        is_zero = op.name == "assign" and op.args[0].const == 0 and op.args[0].type is op.results[0].type
        if is_zero and op.results[0] in sharing.multiplied_by:
            cleared[op.results[0]] = op
