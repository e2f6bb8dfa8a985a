"""Spreads a hot loop's loads, LDS traffic and scalar work between its multiplies.

1. Each global load moves up to just after the instruction that frees its registers, so that it has a
   whole pass in which to arrive.
2. Arithmetic that prepares a factor is placed shortly before the multiply that takes it.
3. Arithmetic that takes a multiply's result, to scale it, follows far enough behind not to wait for it.
4. Everything else keeps its order. Each such step has a range of gaps between multiplies that its registers
   allow, and takes its place on the straightest line through those ranges, like a string pulled taut.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from gemmsmith.arithmetic import ceil_div
from gemmsmith.backends.amdgpu.machine import Inst, Program, Reg, Unit
from gemmsmith.backends.amdgpu.timing import LDS_LATENCY

FACTOR_LEAD = 2  # Multiplies between preparing a factor and using it, which covers the wait states.
RESULT_LAG = 12  # Instructions between a multiply and the use of its result, likewise.
_BOUNDARIES = (Unit.LABEL, Unit.BRANCH)
_SCC, _MEMORY = Reg("s", 1), Reg("s", 1)  # Stand-ins that keep scalar work, and global accesses, in their order.


class Step:
    """One instruction, or those from switching lanes off to switching them on again."""

    def __init__(self, code: list[Inst]) -> None:
        self.code, units = code, {inst.unit for inst in code}
        self.unit = code[0].unit if len(code) == 1 else max(units, default=Unit.COMMENT)
        self.is_multiply = any(inst.multiply for inst in code)
        self.reads = {ref.reg for inst in code for ref in inst.read}
        self.writes = {ref.reg for inst in code for ref in inst.written}
        self.writes |= {_SCC} if Unit.SALU in units else set()
        self.writes |= set() if units <= {Unit.SALU, Unit.VALU, Unit.DOT, Unit.MATRIX, Unit.LDS} else {_MEMORY}


def schedule_loops(program: Program, ahead: float) -> Program:
    """Nothing moves ahead of more than this fraction of a block's multiplies, since that keeps registers alive."""
    code, labels = list(program.code), program.label_positions()
    for loop in (loop for loop in program.loops if loop.hot):
        start = labels[loop.head]
        for index in range(start + 1, labels[loop.end]):
            if code[index].unit in _BOUNDARIES:
                steps = _steps(code[start + 1 : index])
                # Lanes may be off at either end of the block, and nothing may move in there.
                first, stop = int(code[start].masked), len(steps) - code[index].masked
                steps[first:stop] = _scheduled(steps[first:stop], ahead)
                code[start + 1 : index] = [inst for step in steps for inst in step.code]
                start = index
    return replace(program, code=code)


def _scheduled(steps: list[Step], ahead: float) -> list[Step]:
    if not any(step.is_multiply for step in steps) or any(s.is_multiply and len(s.code) > 1 for s in steps):
        return steps
    steps = _with_early_loads(steps)
    feeders = _feeders(steps)
    return _interleaved(steps, feeders, _followers(steps, set(feeders)), ahead) or _interleaved(steps, [], [], ahead)


def _steps(code: list[Inst]) -> list[Step]:
    runs: list[list[Inst]] = []
    for inst in code:
        if not (inst.masked and runs):
            runs.append([])
        runs[-1].append(inst)
    return [Step(run) for run in runs]


def _with_early_loads(steps: list[Step]) -> list[Step]:
    """A load takes along the arithmetic that makes its address."""
    needs: dict[Step, set[Step]] = {}
    writer: dict[Reg, Step] = {}
    readers: dict[Reg, list[Step]] = defaultdict(list)
    position = {step: index for index, step in enumerate(steps)}
    anchor: dict[Step, int] = {}  # The last step that stays put and must come before it.
    loads_after: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        needs[step] = {writer[reg] for reg in step.reads | step.writes if reg in writer}
        needs[step].update(reader for reg in step.writes for reader in readers.pop(reg, ()))
        writer.update(dict.fromkeys(step.writes, step))
        for reg in step.reads:
            readers[reg].append(step)
        moves = step.unit in (Unit.LOAD, Unit.SALU, Unit.VALU) and not step.is_multiply
        anchor[step] = max((anchor[other] for other in needs[step]), default=-1) if moves else position[step]
        if step.unit is Unit.LOAD:
            loads_after[anchor[step]].append(step)
    ordered: dict[Step, None] = {}
    for index in range(-1, len(steps)):
        for wanted in (*steps[max(index, 0) : index + 1], *loads_after[index]):
            missing, search = set(), [wanted]
            while search:
                if (step := search.pop()) not in ordered and step not in missing:
                    missing.add(step)
                    search += needs[step]
            ordered.update(dict.fromkeys(sorted(missing, key=position.__getitem__)))
    return list(ordered)


def _feeders(steps: list[Step]) -> list[Step]:
    """Return the arithmetic whose results go into later multiplies as factors."""
    factors: set[Reg] = set()
    found = []
    for step in reversed(steps):
        if step.is_multiply:
            factors |= step.reads - step.writes
        elif step.unit is Unit.VALU and len(step.code) == 1 and step.writes <= factors:
            factors |= {reg for reg in step.reads if reg.file == "v"}
            found.append(step)
    return found[::-1]


def _followers(steps: list[Step], feeders: set[Step]) -> list[Step]:
    """Return the arithmetic that takes earlier multiplies' results, and that which prepares its other operands."""
    arithmetic = {s for s in steps if s.unit is Unit.VALU and len(s.code) == 1 and not s.is_multiply} - feeders
    results: set[Reg] = set()
    found = set()
    for step in steps:
        if step in arithmetic and step.reads & results:
            found.add(step)
        if step.is_multiply or step in found:
            results |= step.writes
    operands: set[Reg] = set()
    for step in reversed(steps):
        if step in found or (step in arithmetic and step.writes <= operands):
            found.add(step)
            operands |= {reg for reg in step.reads if reg.file == "v"}
    return [step for step in steps if step in found]


def _interleaved(steps: list[Step], feeders: list[Step], followers: list[Step], ahead: float) -> list[Step]:
    """Gap i lies before multiply i, and ends with its feeders and followers. Empty if the rest finds no room."""
    multiplies = [step for step in steps if step.is_multiply]
    total = len(multiplies)
    placed = {step: index for index, step in enumerate(multiplies)}
    placed |= _feeder_gaps(feeders, *_bounds(steps, feeders, placed, total), total)
    earliest, latest = _bounds(steps, followers, placed, total)
    if any(low > high for low, high in zip(earliest, latest, strict=True)):
        return []
    placed |= _follower_gaps(followers, earliest, latest, total)
    others = [step for step in steps if step not in placed]
    earliest, latest = _bounds(steps, others, placed, total)
    if any(low > high for low, high in zip(earliest, latest, strict=True)):
        return []
    passed = dict(zip(steps, accumulate(step.is_multiply for step in steps), strict=True))
    instruction = multiplies[0].code[0].multiply
    assert instruction
    lead, wanted = min(ceil_div(LDS_LATENCY, instruction.cycles), total // 4), total
    for index in reversed(range(len(others))):
        step = others[index]
        earliest[index] = min(max(earliest[index], passed[step] - round(ahead * total)), latest[index])
        wanted = min(wanted, latest[index] - (lead if step.unit is Unit.LDS and step.writes else 0))
        latest[index] = max(wanted, earliest[index])
    # Before a barrier all LDS traffic must finish, so the line leaves it that much room.
    pause = min(lead * len(others) / total, len(others) / 12)
    widths = [0 if step.unit is Unit.COMMENT else 1 + pause * (step.unit is Unit.WAIT) for step in others]
    gaps = accumulate(_taut(list(accumulate(widths)), earliest, latest, total), max)
    order = {step: (gap, 0) for step, gap in zip(others, gaps, strict=True)}
    order |= {step: (gap, 1 + step.is_multiply) for step, gap in placed.items()}
    return sorted(steps, key=order.__getitem__)


def _feeder_gaps(feeders: list[Step], earliest: list[int], latest: list[int], total: int) -> dict[Step, int]:
    """Place the feeders as late as their lead allows, with few in any one gap."""
    most, gaps = ceil_div(len(feeders), total) + 1, []
    slot = most * total
    for low, high in zip(reversed(earliest), reversed(latest), strict=True):
        slot = min(slot - 1, most * (high - FACTOR_LEAD + 1) - 1)
        gaps.append(max(slot // most if slot >= most else high - 1, low))  # The first few can have little lead.
    return dict(zip(feeders, accumulate(reversed(gaps), max), strict=True))


def _follower_gaps(followers: list[Step], earliest: list[int], latest: list[int], total: int) -> dict[Step, int]:
    """Place the followers as early as their lag allows, and evenly spread."""
    most, gaps, slot = ceil_div(len(followers), total), [], -1
    lag = ceil_div(RESULT_LAG, most + 1)
    for low, high in zip(earliest, latest, strict=True):
        slot = max(slot + 1, most * (low + lag))
        gaps.append(min(slot // most, high))
    return dict(zip(followers, gaps, strict=True))


def _bounds(steps: list[Step], free: list[Step], placed: Mapping[Step, int], total: int) -> tuple[list[int], list[int]]:
    """Return the first and last gap for each of the `free` steps, if they stay in order.

    What must come after a step of the last gap gets one more.
    """

    def nearest(sequence: Sequence[Step], limit: Mapping[Step, int], start: int) -> dict[Step, int]:
        read: dict[Reg, int] = {}
        written: dict[Reg, int] = {}
        found = {}
        for step in sequence:
            if step in limit:
                for table, regs in ((read, step.reads), (written, step.writes)):
                    table.update({reg: max(limit[step], table.get(reg, start)) for reg in regs})
            else:
                clashes = [read.get(reg, start) for reg in step.writes]
                found[step] = max([start, *clashes, *(written.get(reg, start) for reg in step.reads | step.writes)])
        return found

    if not free:
        return [], []
    after = nearest(steps, {step: gap + 1 for step, gap in placed.items()}, 0)
    before = nearest(steps[::-1], {step: -gap for step, gap in placed.items()}, -total - 1)
    earliest = list(accumulate((after[step] for step in free), max))
    latest = list(accumulate((-before[step] for step in reversed(free)), min))[::-1]
    return earliest, [min(high, max(low, total)) for low, high in zip(earliest, latest, strict=True)]


def _taut(along: list[float], low: list[int], high: list[int], end: int) -> list[int]:
    """Rising gaps, each within its bounds, that follow a straight line wherever they can."""
    gaps, x = [0] * len(low), [*along, max(along, default=0) + 1, -1]  # The last is x[-1], before the first step.
    spans = [(-1, 0, len(low), end)]
    while spans:
        left, start, right, stop = spans.pop()
        worst, pin, slope = 0.5, None, (stop - start) / max(x[right] - x[left], 1)
        for index in range(left + 1, right):
            ideal = start + slope * (x[index] - x[left])
            allowed = min(max(ideal, low[index]), high[index])
            gaps[index] = round(allowed)
            if abs(allowed - ideal) > worst:
                worst, pin = abs(allowed - ideal), index
        if pin is not None:
            spans += [(left, start, pin, gaps[pin]), (pin, gaps[pin], right, stop)]
    return gaps
