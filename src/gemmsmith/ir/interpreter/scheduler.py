"""Control flow within a wave, and taking turns between waves."""

import random
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from gemmsmith.errors import DeviceError
from gemmsmith.ir.core import Block, Kernel, Op, Value, Var, walk
from gemmsmith.ir.interpreter import arithmetic, asynchronous, matrix, memory, pairs
from gemmsmith.ir.interpreter.state import RULES, Blocking, Condition, Group, Meeting, Wave
from gemmsmith.ir.interpreter.visibility import GlobalMemory, WatchedMemory

RULE_MODULES = (arithmetic, asynchronous, matrix, memory, pairs)  # Importing them fills RULES.
RESIDENT_CLUSTERS = 4


def interpret(
    kernel: Kernel,
    arguments: Mapping[str, Any],
    *,
    groups: int,
    memory: GlobalMemory,
    needs_alignment: bool = True,
    resident: int | None = None,
    seed: int | None = None,
) -> None:
    """Run `groups` work-groups, `resident` clusters at a time; with a `seed`, in shuffled order."""
    signature, chance = kernel.signature, random.Random(seed or 0)
    waves = signature.threads // kernel.lanes
    clusters = list(range(groups // signature.cluster))
    if seed is not None:
        chance.shuffle(clusters)
    watched = WatchedMemory(memory, communicates=any(map(_hears_from_others, walk(kernel.body))))
    invariants: dict[Value, Op] = {}
    body = _without_invariants(kernel.body, invariants)
    first_values = dict[int, dict[Value, Any]]()

    def started(group: Group, index: int) -> Wave:
        wave = Wave(group, index, kernel.lanes, arguments, watched, needs_alignment, dict(first_values.get(index, {})))
        if index not in first_values:
            for op in invariants.values():
                RULES[op.name](wave, op)
            first_values[index] = dict(wave.values)
        return wave

    def cluster_of_waves(number: int) -> list[Wave]:
        cluster, everyone = list[Group](), Meeting(waves * signature.cluster)
        for rank in range(signature.cluster):
            cluster.append(Group(number * signature.cluster + rank, signature.shared_bytes, waves, cluster, everyone))
        return [started(group, index) for group in cluster for index in range(waves)]

    with np.errstate(all="ignore"):
        _take_turns(body, map(cluster_of_waves, clusters), resident or RESIDENT_CLUSTERS, chance)


def _without_invariants(block: Block, invariants: dict[Value, Op]) -> Block:
    """Set aside what is the same in every work-group and every pass, so that it is computed once."""
    kept = []
    for op in block:
        if op.name in arithmetic.STATELESS and all(arg.const is not None or arg in invariants for arg in op.args):
            invariants[op.results[0]] = op
        else:
            inner = [_without_invariants(each, invariants) for each in op.blocks]
            attrs = {"polls_with": _polling_variables(op)} if op.name == "loop" else op.attrs
            kept.append(Op(op.name, op.args, op.results, attrs, inner) if inner else op)
    return kept


def _take_turns(body: Block, clusters: Iterator[list[Wave]], resident: int, chance: random.Random) -> None:
    """A cluster starts when an earlier one has ended."""

    def admitted(count: int) -> list[tuple[Wave, Blocking, str, Condition]]:
        return [(w, _whole(w, body), "", lambda: True) for cluster in islice(clusters, count) for w in cluster]

    blocked = admitted(resident)
    while blocked:
        chance.shuffle(blocked)
        index = next((index for index, entry in enumerate(blocked) if entry[3]()), None)
        if index is None:
            wave, _, what, _ = blocked[0]
            raise DeviceError(
                f"deadlock: wave {wave.index} of work-group {wave.group.number} waits for {what} for ever"
            )
        wave, steps, _, _ = blocked.pop(index)
        if step := next(steps, None):
            blocked.append((wave, steps, *step))
        elif not wave.group.cluster_meeting.members:
            blocked += admitted(1)


def _whole(w: Wave, body: Block) -> Blocking:
    yield from _block(w, body)
    if any(batch for batches in w.committed.values() for batch in batches):
        raise DeviceError("a wave ends with asynchronous work that it never waited for")
    w.group.meeting.leave()
    w.group.cluster_meeting.leave()


def _block(w: Wave, block: Block) -> Generator[tuple[str, Condition], None, str]:
    """Return "break" or "exit" if it was left early."""
    for op in block:
        left = ""
        if op.name == "if" and op.args[0].uniform:
            left = yield from _block(w, op.blocks[0 if w.number(op.args[0]) else 1])
        elif op.name == "if":
            before, test = w.active, w[op.args[0]]
            for inner, lanes in zip(op.blocks, (w.enabled(test), w.enabled(~test)), strict=True):
                if lanes.any():
                    w.active = None if lanes.all() else lanes
                    yield from _block(w, inner)
            w.active = before
        elif op.name == "loop":
            left = yield from _loop(w, op)
        elif op.name == "exit" or op.name == "break":
            left = op.name if op.name == "exit" or w.number(op.args[0]) else ""
        elif blocking := RULES[op.name](w, op):
            yield from blocking
        if left:
            return left
    return ""


def _loop(w: Wave, op: Op) -> Generator[tuple[str, Condition], None, str]:
    """A pass that changes nothing is polling, and would repeat until another wave changes global memory."""
    variables, state = op.attrs["polls_with"], None
    while not (left := (yield from _block(w, op.blocks[0]))):
        if variables is not None:
            before, state = state, (w.memory.changes, [w.values[var].tobytes() for var in variables if var in w.values])
            if state == before:
                yield "a change in global memory", w.memory.next_change()
    return left.replace("break", "")


def _polling_variables(loop: Op) -> list[Value] | None:
    """Return what a loop carries from pass to pass, if others can reach it only through global memory."""
    ops = walk(loop.blocks[0])
    meets_waves = any(op.name.endswith(("barrier", "shared", "signal_wait")) for op in ops)
    if meets_waves or not any(map(_hears_from_others, ops)):
        return None
    return [result for op in ops for result in op.results if isinstance(result, Var)]


def _hears_from_others(op: Op) -> bool:
    return op.name == "atomic" or op.attrs.get("cache") == "coherent"
