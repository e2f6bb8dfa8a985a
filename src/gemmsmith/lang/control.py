"""Loops, conditions, barriers and hints, and where a thread is."""

import dis
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from gemmsmith import ir
from gemmsmith.errors import InvalidInput
from gemmsmith.ir import I32, PRED
from gemmsmith.lang.tracing import current, expect, statement, users_line
from gemmsmith.lang.values import Scalar, single

MAX_PRIORITY = 3
GROUPS_ACROSS = "groups.across"


def range(start: Scalar | int, stop: Scalar | int | None = None, step: int = 1) -> Iterator[Scalar]:
    """Loop on the device. The body runs once in Python, so only variables change from pass to pass."""
    trace, frame = current(), inspect.currentframe()
    statement(whole_wave="a loop")
    if expect(step, int, "a loop's step") < 1:
        raise InvalidInput(f"a loop's step must be positive, not {step}; count up and subtract")
    bounds = (0, start) if stop is None else (start, stop)
    first, limit = (single(bound, I32, "a loop's bound", uniform=True) for bound in bounds)
    assert frame
    caller = frame.f_back
    assert caller
    before = {name: caller.f_locals[name] for name in _read_before_written(caller) if name in caller.f_locals}
    trace.open_loops.append(users_line())
    for index in ir.counted(limit, start=first, step=step, hot=not trace.marks_lines):
        yield Scalar(index)
    trace.open_loops.pop()
    for name, value in before.items():
        if caller.f_locals.get(name) is not value:
            raise InvalidInput(
                f"`{name}` is given a new value in this loop, which the next pass would not see; "
                f"make it a `lang.variable` before the loop, and change it with `{name}.set(...)`"
            )


def _read_before_written(frame: FrameType) -> list[str]:
    """Return the local names that the body of the `for` statement at which `frame` stands begins by reading."""
    following = [each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    first_use: dict[str, str] = {}
    for each in following if following[0].opname == "FOR_ITER" else ():
        if each.offset >= following[0].argval:
            break
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        for use, name in zip(re.findall("(LOAD|STORE)_(?:FAST|DEREF)", each.opname), names, strict=False):
            first_use.setdefault(name, use)
    return [name for name, use in first_use.items() if use == "LOAD"]


@contextmanager
def when(condition: Scalar | bool) -> Iterator[None]:
    """Run the block in the threads where `condition` holds."""
    trace, test = current(), single(condition, PRED, "the condition")
    trace.divergence += not test.uniform
    with ir.when(test):
        yield
    trace.divergence -= not test.uniform


def barrier() -> None:
    """All waves of the work-group meet, and then see what the others wrote to shared memory."""
    statement(whole_wave="a barrier")
    ir.barrier()


def set_priority(level: int) -> None:
    """Set how much an AMD compute unit prefers this wave, from 0 to 3. NVIDIA has no such control."""
    statement(whole_wave="a wave's priority")
    if not 0 <= expect(level, int, "a priority") <= MAX_PRIORITY:
        raise InvalidInput(f"priority {level} is out of range; use 0 to {MAX_PRIORITY}")
    ir.set_priority(level)


def scheduling_fence() -> None:
    """The AMD scheduler moves nothing across this point. On NVIDIA the order is up to `ptxas`."""
    statement()
    ir.scheduling_fence()


def group_id() -> tuple[Scalar, Scalar]:
    """Return this work-group's row and column among the `groups` of the launch."""
    current()
    number, across = ir.group_id(), ir.param(GROUPS_ACROSS)
    return Scalar(number // across), Scalar(number % across)


def wave_id() -> tuple[Scalar, Scalar]:
    """Return this wave's row and column among the kernel's `waves`."""
    across = current().waves[1]
    return Scalar(ir.wave_id() // across), Scalar(ir.wave_id() % across)


def thread_id() -> Scalar:
    """Return this thread's number in its work-group. A wave has 32 or 64, by target."""
    current()
    return Scalar(ir.thread_id())
