"""Instructions for global memory and LDS.

A window is a buffer descriptor of 2 GiB, or of no bytes when it is closed, and a lane is masked off by
giving it an offset beyond that. So no bound depends on the scalar offset, which chips treat differently.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from gemmsmith.backends.amdgpu.machine import M0, Inst, Ref, Source, Unit, is_literal, new, preloaded_words
from gemmsmith.backends.amdgpu.select.arithmetic import integer, long_sum
from gemmsmith.backends.amdgpu.select.emitter import ALL_ONES, Emitter, selects
from gemmsmith.errors import Unsupported
from gemmsmith.ir import WINDOW, Op, Value

WINDOW_BYTES = 0x80000000
OUT_OF_RANGE = 0xBF000000  # The bits of -0.5, which an instruction can name without a literal.
MAX_LDS_OFFSET = 0xFFFF
HALF_WAVE = 32

_LOADS = {1: "ubyte", 2: "ushort", 4: "dword", 8: "dwordx2", 16: "dwordx4"}
_STORES = {**_LOADS, 1: "byte", 2: "short"}


class Address(NamedTuple):
    family: str  # "buffer" or "global".
    operands: tuple[Source, ...]
    offset: int
    lanes: Source | None = None  # The mask to run under, where the address cannot carry it.


@selects("param")
def _param(e: Emitter, op: Op) -> None:
    value = op.results[0]
    offset = next(param.offset for param in e.kernel.signature.params if param.name == op.attrs["param"])
    if offset // 4 + value.type.words > preloaded_words(e.kernel, e.target):
        _scalar_load(e, value, e.arguments, offset).note = op.attrs["param"]
    else:
        first = e.arguments.size + offset // 4
        e.places[value] = e.preloaded.setdefault(first, new("s", value.type.words, fixed=first))


@selects("load_uniform")
def _load_uniform(e: Emitter, op: Op) -> None:
    _scalar_load(e, op.results[0], e.in_scalar(e.source(op.args[0])), 0)


def _scalar_load(e: Emitter, value: Value, address: Source, offset: int) -> Inst:
    e.places[value] = result = new("s", value.type.words)
    return e.emit(f"s_load_{_LOADS[4 * result.size]}", Unit.SCALAR_LOAD, (result,), (address, offset))


@selects("window")
def _window(e: Emitter, op: Op) -> None:
    (base, is_open), descriptor = op.args, e.place(op.results[0])
    size = WINDOW_BYTES >> (64 - e.dialect.buffer_size_bit)  # As it shows in the third word.
    if is_open.const is None:
        e.test(is_open)
        e.salu("s_cselect_b32", descriptor.part(2), size, 0)
    else:
        e.move(descriptor.part(2), [size * is_open.const])
    e.salu("s_mov_b64", descriptor.part(0, 2), e.source(base))
    e.move(descriptor.part(3), [e.dialect.buffer_format_word])


def _vector(e: Emitter, value: Value) -> Ref:
    source = e.source(value)
    if isinstance(source, Ref) and source.reg.file == "s":
        return e.remember("vector", (value,), lambda: e.in_vector(source))
    return e.in_vector(source, value.type.words)


def address_of(e: Emitter, op: Op, *, immediate: bool = True) -> Address:
    (base, lane_offset, wave_offset, mask), offset = op.args[:4], op.attrs["offset"]
    if base.type is not WINDOW:
        excess = offset & ~e.dialect.max_global_offset

        def further() -> Ref:
            long_sum(e, "add", pointer := new("v", 2), e.words(base), [excess & ALL_ONES, (excess >> 32) & ALL_ONES])
            return pointer

        pointer = e.remember(("further", excess), (base,), further) if excess else _vector(e, base)
        return Address("global", (pointer,), offset - excess, None if mask.const else e.source(mask))

    def masked() -> Ref:
        e.valu("v_cndmask_b32", result := new("v"), OUT_OF_RANGE, e.source(lane_offset), e.source(mask))
        return result

    excess = offset & ~e.dialect.max_buffer_offset if immediate else offset
    vector = _vector(e, lane_offset) if mask.const else e.remember("masked", (lane_offset, mask), masked)
    return Address("buffer", (vector, e.place(base), _scalar_offset(e, wave_offset, excess)), offset - excess)


def _scalar_offset(e: Emitter, value: Value, addend: int) -> Source:
    if value.const is None and addend:
        return e.remember(("sum", addend), (value,), lambda: integer(e, "add", new("s"), e.source(value), addend))
    if value.const is None:
        return e.in_scalar(e.source(value))
    total = int(value.const + addend) & ALL_ONES
    if e.dialect.constant_scalar_offset and not is_literal(total):
        return total
    return e.constant("s", total) if total else "null"


def in_its_lanes(e: Emitter, address: Address) -> AbstractContextManager[object]:
    return nullcontext() if address.lanes is None else e.only_in(address.lanes)


def access(
    e: Emitter, address: Address, name: str, size: int, bits: str, *, result: Ref | None = None, data: Ref | None = None
) -> Inst:
    inst = e.emit(f"{address.family}_{name}", Unit.LOAD if result else Unit.STORE, (result,) if result else ())
    written = (data,) if data else ()
    inst.offset, inst.size, inst.modifiers = address.offset, size, bits
    no_base = () if e.dialect.flat_addresses else ("off",)
    inst.uses = (*written, *address.operands) if address.family == "buffer" else (*address.operands, *written, *no_base)
    if result and data and address.family == "buffer":  # The old value comes back in place of the new.
        inst.defs, inst.tied = (), (result,)
    return inst


def _load_transposed(e: Emitter, op: Op) -> None:
    """It has no buffer form, so the address is a scalar base plus each lane's offset."""
    read, operands = op.attrs["transposing"], (_vector(e, op.args[1]), e.in_scalar(e.source(op.args[0])))
    inst = e.emit(read.mnemonic, Unit.LOAD, (e.place(op.results[0]),), operands)
    inst.size, inst.modifiers = read.size, e.dialect.load_bits.get(op.attrs["cache"], "")


@selects("load")
def _load(e: Emitter, op: Op) -> None:
    if "transposing" in op.attrs:
        _load_transposed(e, op)
        return
    address, result, size = address_of(e, op), e.place(op.results[0]), op.attrs["size"]
    if address.lanes is not None:
        if any(isinstance(x, Ref) and x.reg is result.reg for x in address.operands):
            address = address._replace(operands=(e.copy("v", e.words(op.args[0])),))
        e.move(result, [0] * result.size)
    with in_its_lanes(e, address):
        access(e, address, f"load_{_LOADS[size]}", size, e.dialect.load_bits.get(op.attrs["cache"], ""), result=result)


@selects("store")
def _store(e: Emitter, op: Op) -> None:
    data, address, size = _vector(e, op.args[4]), address_of(e, op), op.attrs["size"]
    with in_its_lanes(e, address):
        access(e, address, f"store_{_STORES[size]}", size, e.dialect.store_bits.get(op.attrs["cache"], ""), data=data)


@selects("copy_to_shared")
def _copy_to_shared(e: Emitter, op: Op) -> None:
    """Lane i lands at M0 + i * size. An immediate would be added to both addresses, so there is none."""
    size, base = op.attrs["size"], op.args[4]
    if size not in e.target.direct_to_shared_bytes or op.args[0].type is not WINDOW:
        sizes = " or ".join(map(str, e.target.direct_to_shared_bytes))
        able = f"only {sizes} bytes a lane, through a window," if sizes else "nothing"
        raise Unsupported(f"{e.target.name} copies {able} straight to shared memory; load into registers instead")
    address = address_of(e, op, immediate=False)
    first = e.source(base) if base.uniform else e.remember("first", (base,), lambda: e.copy("s", e.words(base)))
    if isinstance(first, int):
        e.salu("s_mov_b32", M0, first + op.attrs["shared_offset"])
    else:
        e.salu("s_add_u32", M0, first, op.attrs["shared_offset"] & ALL_ONES)
    bits = e.dialect.load_bits.get(op.attrs["cache"], "")
    inst = access(e, address, f"load_{_LOADS[size]}", size, f"{bits} lds".strip())
    inst.unit, inst.implied = Unit.COPY, (M0,)
    if e.dialect.lds_limit_in_m0:
        e.salu("s_mov_b32", M0, ALL_ONES)


@selects("commit")
def _commit(e: Emitter, op: Op) -> None:
    e.emit("", Unit.COMMIT)


@selects("wait")
def _wait(e: Emitter, op: Op) -> None:
    if op.attrs["queue"]:
        e.wait(batches=op.attrs["pending"])


def _lds_access(e: Emitter, op: Op, name: str, defs: tuple[Ref, ...], data: tuple[Ref, ...]) -> None:
    base, offset = op.args[0], op.attrs["offset"]
    if excess := offset & ~MAX_LDS_OFFSET:
        addend = excess & ALL_ONES
        address = e.remember(("lds", excess), (base,), lambda: integer(e, "add", new("v"), e.source(base), addend))
    else:
        address = _vector(e, base)
    inst = e.emit(name, Unit.LDS, defs, (address, *data))
    inst.offset, inst.size = offset - excess, op.attrs["size"]
    inst.implied = (M0,) if e.dialect.lds_limit_in_m0 else ()


@selects("load_shared")
def _load_shared(e: Emitter, op: Op) -> None:
    size, transposing = op.attrs["size"], op.attrs.get("transposing")
    name = transposing.mnemonic if transposing else f"ds_read_{'u' if size < 4 else 'b'}{8 * size}"
    _lds_access(e, op, name, (e.place(op.results[0]),), ())


@selects("store_shared")
def _store_shared(e: Emitter, op: Op) -> None:
    _lds_access(e, op, f"ds_write_b{8 * op.attrs['size']}", (), (_vector(e, op.args[1]),))


@selects("exchange_lanes")
def _exchange_lanes(e: Emitter, op: Op) -> None:
    mask, result, words = op.attrs["mask"], e.place(op.results[0]), e.words(op.args[0])
    if mask & HALF_WAVE and e.target.crosses_halves != "ds_bpermute_b32":
        mask = mask ^ HALF_WAVE
        words = [_from_other_half(e, e.in_vector(word)) for word in words]
    if not mask:
        e.move(result, words)
        return
    other = integer(e, "xor", new("v"), e.thread_id, mask)  # Bits above the lane number are ignored.
    address = integer(e, "shl", new("v"), other, 2)
    for index, word in enumerate(words):
        e.emit("ds_bpermute_b32", Unit.LDS, (result.part(index),), (address, e.in_vector(word))).size = 4


def _from_other_half(e: Emitter, word: Ref) -> Ref:
    """Exchange the halves of a wave of 64, on a chip whose LDS crossbar serves each half by itself."""
    if e.target.crosses_halves == "v_permlane64_b32":
        e.emit("v_permlane64_b32", Unit.VALU, (swapped := new("v"),), (word,))
        return swapped
    swapped = e.copy("v", [0])
    for lane in range(2 * HALF_WAVE):
        e.emit("v_readlane_b32", Unit.VALU, (value := new("s"),), (word, lane))
        e.emit("v_writelane_b32", Unit.VALU, (swapped,), (value, lane ^ HALF_WAVE)).implied = (swapped,)
    return swapped


@selects("barrier")
def _barrier(e: Emitter, op: Op) -> None:
    e.wait(lds=0)
    for opcode in e.dialect.barrier:
        e.emit(opcode, Unit.BARRIER)


@selects("wave_barrier", "prefetch")
def _nothing(e: Emitter, op: Op) -> None:
    """A wave's LDS operations run in order, and there is no prefetch instruction."""
