"""Structured control flow, and where a thread is.

for i in counted(chunks, hot=True):       # The body runs once in Python, and `chunks` times on the device.
    with when(i < limit):
        ...
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from gemmsmith.errors import InvalidInput
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import I32, I64, PRED, Block, Op, Operand, Type, Value
from gemmsmith.ir.fold import as_value, snapshot, variable


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run the block in the lanes where `condition` holds."""
    builder, test = current(), as_value(condition)
    with builder.nested() as block:
        yield
    builder.scope.block.append(Op("if", (test,), blocks=(block, [])))


@contextmanager
def otherwise() -> Iterator[None]:
    """Open the else of the `when` just closed."""
    builder = current()
    last = builder.scope.block[-1] if builder.scope.block else None
    if last is None or last.name != "if" or last.blocks[1]:
        raise InvalidInput("`otherwise` must follow a `when` directly")
    with builder.nested() as block:
        yield
    last.blocks[1].extend(block)


@contextmanager
def loop(hot: bool = False) -> Iterator[None]:
    """Repeat until a `break_if`. Invariants leave a hot loop, and the back end schedules it."""
    builder = current()
    builder.epoch += 1
    block: Block
    with builder.nested(hot) as block:
        yield
    builder.scope.block.append(Op("loop", attrs={"hot": hot}, blocks=(block,)))


def break_if(condition: Value) -> None:
    if not condition.uniform:
        raise InvalidInput("all lanes of a wave must leave a loop together; give it a uniform condition")
    current().emit("break", (condition,))


def counted(stop: Operand, *, start: Operand = 0, step: Operand = 1, hot: bool = False) -> Iterator[Value]:
    """Loop over a `range` at run time."""
    limit, index = snapshot(as_value(stop)), variable(start, uniform=True)
    with when(as_value(start) < limit), loop(hot):
        yield snapshot(index)
        index.set(index + step)
        break_if(index >= limit)


@contextmanager
def role(waves: range, registers: int | None = None) -> Iterator[None]:
    """Give these waves a job of their own, with that many registers, after which they end."""
    with when((wave_id() >= waves.start) & (wave_id() < waves.stop)):
        if registers:
            current().emit("set_registers", count=registers)
        yield
        current().emit("exit")


def section(title: str) -> None:
    """Name the code that follows, for whoever reads the generated source."""
    current().emit("section", title=title)


def forget_subexpressions() -> None:
    """Recompute from here on what this block has computed so far, so that its registers are free again."""
    builder = current()
    builder.scope.known.clear()


def set_priority(level: int) -> None:
    current().emit("priority", level=level)


def scheduling_fence() -> None:
    """The scheduler moves nothing across this point."""
    current().emit("scheduling_fence")


def param(name: str, type: Type = I32) -> Value:
    """Return a kernel argument. Only those that are used become part of the signature."""
    if derive := current().derived.get(name):
        return derive()
    return current().pure("param", type, (), True, param=name, kind=type.name)


def derive_params(derived: Mapping[str, Callable[[], Value]]) -> None:
    """From here on these arguments are computed, for a kernel whose argument block someone else has laid out."""
    current().derived = derived


def trap() -> None:
    """Abort the launch, which the runtime then reports. Only the AMD back end has this."""
    current().emit("trap")


def tensor_map(name: str) -> Value:
    """Return the address of a copy-engine descriptor that is passed by value."""
    return current().pure("param", I64, (), True, param=name, kind="tensor_map")


def thread_id() -> Value:
    return current().pure("thread_id", I32, (), False)


def lane_id() -> Value:
    return thread_id() % current().target.lanes


def wave_id() -> Value:
    return first_lane(thread_id() // current().target.lanes)


def group_id() -> Value:
    """Return the work-group's number in a one-dimensional grid. A cluster is a run of consecutive numbers."""
    return current().pure("group_id", I32, (), True)


def group_yz() -> Value:
    """Return the work-group's y and z in the halves of a word, for a grid that someone else chose.

    Only gfx12 has this.
    """
    return current().pure("group_yz", I32, (), True)


def first_lane(value: Value) -> Value:
    """Lane 0's `value`, for all lanes."""
    return snapshot(value) if value.uniform else current().pure("first_lane", value.type, (value,), True)


def exchange_lanes(value: Value, mask: int) -> Value:
    """Return the `value` of the lane whose number is this one's xor `mask`."""
    result = current().fresh(value.type)
    current().emit("exchange_lanes", (value,), (result,), pure=True, mask=mask)
    return result


def elect() -> Value:
    """True in exactly one lane of the wave, the same one each time."""
    result = current().fresh(PRED)
    current().emit("elect", (), (result,), pure=True)
    return result
