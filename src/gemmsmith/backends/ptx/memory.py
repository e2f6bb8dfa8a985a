"""PTX for loads, stores, atomics and barriers."""

from collections.abc import Sequence

from gemmsmith.backends.ptx.writer import Writer, lowers, vector
from gemmsmith.ir import F32, F64, I32, I64, WINDOW, Op

_SHAPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_WIDE_SHAPES = {8: "b64", 16: "v2.b64"}
# Not `.nc` for constant data: ptxas moves such loads freely, past the wait for an earlier kernel too.
_CACHE = {"": "global", "constant": "global", "streaming": "global.cs", "coherent": "relaxed.gpu.global"}


def data(registers: Sequence[str]) -> str:
    return vector(registers) if len(registers) > 1 else registers[0]


def global_operand(w: Writer, op: Op) -> tuple[str, str]:
    """Return the address of an operation whose first arguments are a `Pointer`, and its guard."""
    base, *offsets, mask = op.args[:4]
    address, immediate = w.registers(base)[0], op.attrs["offset"]
    for offset in offsets:
        if offset.const is None:
            address = w.compute("d", "mad.wide.u32", w.name(offset), "1", address)
        else:
            immediate += offset.const
    guards = [guard for guard in (w.guard(mask), w.registers(base)[1] if base.type is WINDOW else "") if guard]
    return f"[{address}+{immediate}]", w.compute("p", "and.pred", *guards) if len(guards) == 2 else "".join(guards)


@lowers("window")
def _window(w: Writer, op: Op) -> None:
    base, is_open = op.args
    guard = w.guard(is_open) and w.compute("p", "mov.pred", w.name(is_open))
    w.names[op.results[0]] = [w.compute("d", "mov.b64", w.name(base)), guard]


@lowers("load")
def _load(w: Writer, op: Op) -> None:
    (address, guard), registers = global_operand(w, op), w.registers(op.results[0])
    for register in registers if guard else ():
        w.emit("mov.b32", register, "0")
    w.emit(f"ld.{_CACHE[op.attrs['cache']]}.{_SHAPES[op.attrs['size']]}", data(registers), address, guard=guard)


@lowers("load_uniform")
def _load_uniform(w: Writer, op: Op) -> None:
    result = op.results[0]
    w.emit(f"ld.global.b{32 * result.type.words}", w.name(result), f"[{w.name(op.args[0])}]")


@lowers("store")
def _store(w: Writer, op: Op) -> None:
    (address, guard), registers = global_operand(w, op), w.word_registers(op.args[4])
    w.emit(f"st.{_CACHE[op.attrs['cache']]}.{_SHAPES[op.attrs['size']]}", address, data(registers), guard=guard)


@lowers("prefetch")
def _prefetch(w: Writer, op: Op) -> None:
    address, guard = global_operand(w, op)
    w.emit("prefetch.global.L2", address, guard=guard)


@lowers("atomic")
def _atomic(w: Writer, op: Op) -> None:
    (address, guard), result = global_operand(w, op), op.results[0]
    type = {I32: "u32", I64: "u64", F32: "f32", F64: "f64"}[result.type]
    opcode = (
        f"cas.b{32 * result.type.words}" if op.attrs["operation"] == "swap_if" else f"{op.attrs['operation']}.{type}"
    )
    w.emit(f"atom.relaxed.gpu.global.{opcode}", w.name(result), address, *map(w.name, op.args[:3:-1]), guard=guard)


@lowers("release", "acquire")
def _fence(w: Writer, op: Op) -> None:
    # One lane does the atomic, so the wave meets between it and the other lanes' fences.
    steps = ["fence.acq_rel.gpu", "bar.warp.sync -1"]
    for step in steps if op.name == "release" else reversed(steps):
        w.emit(step)


@lowers("load_shared")
def _load_shared(w: Writer, op: Op) -> None:
    address = w.shared(op.args[0], op.attrs["offset"])
    shapes = _WIDE_SHAPES if w.has_wide_registers(op.results[0]) else _SHAPES
    w.emit(f"ld.shared.{shapes[op.attrs['size']]}", data(w.registers(op.results[0])), f"[{address}]")


@lowers("store_shared")
def _store_shared(w: Writer, op: Op) -> None:
    address = w.shared(op.args[0], op.attrs["offset"])
    w.emit(f"st.shared.{_SHAPES[op.attrs['size']]}", f"[{address}]", data(w.word_registers(op.args[1])))


@lowers("load_matrices", "store_matrices")
def _matrices(w: Writer, op: Op) -> None:
    address = f"[{w.shared(op.args[0], op.attrs['offset'])}]"
    registers = w.registers(op.results[0]) if op.results else w.word_registers(op.args[1])
    form = f"matrix.sync.aligned.m8n8.x{len(registers)}{'.trans' * op.attrs['transpose']}.shared.b16"
    w.emit(*(("ld" + form, vector(registers), address) if op.results else ("st" + form, address, vector(registers))))


@lowers("barrier", "wave_barrier")
def _barrier(w: Writer, op: Op) -> None:
    w.emit("bar.sync 0" if op.name == "barrier" else "bar.warp.sync -1")
