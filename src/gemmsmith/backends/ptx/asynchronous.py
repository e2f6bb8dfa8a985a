"""PTX for the copy engine, `wgmma`, `mbarrier` and clusters."""

from collections.abc import Sequence

from gemmsmith.backends.ptx.memory import data, global_operand
from gemmsmith.backends.ptx.writer import Writer, lowers, vector
from gemmsmith.ir import Op, Value
from gemmsmith.targets.nvidia import MOST_PRODUCER_REGISTERS

_COMMIT = {
    "multiply": "wgmma.commit_group.sync.aligned",
    "store": "cp.async.bulk.commit_group",
    "copy": "cp.async.commit_group",
}
_WAIT = {
    "multiply": "wgmma.wait_group.sync.aligned",
    "store": "cp.async.bulk.wait_group.read",
    "copy": "cp.async.wait_group",
}
_SWIZZLE_MODES = {128: 1, 64: 2}  # Of a matrix descriptor, by the bytes in a line.


@lowers("commit")
def _commit(w: Writer, op: Op) -> None:
    w.emit(_COMMIT[op.attrs["queue"]])


@lowers("wait")
def _wait(w: Writer, op: Op) -> None:
    if queue := op.attrs["queue"]:
        w.emit(_WAIT[queue], str(op.attrs["pending"]))
    if queue == "store":  # Only the lane that started the store has waited.
        w.emit("bar.warp.sync -1")


def _in_cluster(w: Writer, base: Value, offset: int, rank: Value) -> str:
    local = w.compute("r", "add.u32", "%shared", w.name(base))
    return f"[{w.compute('r', 'mapa.shared::cluster.u32', local, w.name(rank))}+{offset}]"


@lowers("signal_init")
def _signal_init(w: Writer, op: Op) -> None:
    w.emit("mbarrier.init.shared::cta.b64", f"[{w.shared(op.args[0], op.attrs['offset'])}]", str(op.attrs["arrivals"]))


@lowers("signal_arrive")
def _signal_arrive(w: Writer, op: Op) -> None:
    base, mask, expect_bytes, *rank = op.args
    offset = op.attrs["offset"]
    expected = [] if expect_bytes.const == 0 else [w.name(expect_bytes)]
    address = _in_cluster(w, base, offset, rank[0]) if rank else f"[{w.shared(base, offset)}]"
    opcode = f"mbarrier.arrive{'.expect_tx' * len(expected)}.shared::{'cluster' if rank else 'cta'}.b64"
    w.emit(opcode, "_", address, *expected, guard=w.guard(mask))


@lowers("signal_after_copies")
def _signal_after_copies(w: Writer, op: Op) -> None:
    w.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", f"[{w.shared(op.args[0], op.attrs['offset'])}]")


@lowers("signal_wait")
def _signal_wait(w: Writer, op: Op) -> None:
    address, again = w.shared(op.args[0], op.attrs["offset"]), w.new_label()
    scope = ".acquire.cluster" * op.attrs["across_cluster"]
    w.place(again)
    done = w.compute("p", f"mbarrier.try_wait.parity{scope}.shared::cta.b64", f"[{address}]", w.name(op.args[1]))
    w.emit("bra", again, guard="!" + done)


@lowers("fence_before_copies")
def _fence_before_copies(w: Writer, op: Op) -> None:
    w.emit("fence.proxy.async.shared::cta")


@lowers("cluster_barrier")
def _cluster_barrier(w: Writer, op: Op) -> None:
    w.emit("fence.mbarrier_init.release.cluster")
    w.emit("bar.warp.sync -1")
    w.emit("barrier.cluster.arrive.relaxed.aligned")
    w.emit("barrier.cluster.wait.aligned")


@lowers("send")
def _send(w: Writer, op: Op) -> None:
    base, value, rank, signal = op.args
    registers = w.word_registers(value)
    w.emit(
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{f'.v{len(registers)}' * (len(registers) > 1)}.b32",
        _in_cluster(w, base, op.attrs["offset"], rank),
        data(registers),
        _in_cluster(w, signal, op.attrs["signal_offset"], rank),
    )


def _box(w: Writer, descriptor: Value, position: Sequence[Value]) -> str:
    return f"[{w.name(descriptor)}, {vector([w.word_registers(value)[0] for value in position])}]"


def _destination(w: Writer) -> str:
    """Return the state space of a bulk copy. For a cluster's, sm_120 would call a slow routine of the driver."""
    return "shared::cluster" if w.target.max_cluster > 1 else "shared::cta"


def _policy(w: Writer, op: Op) -> list[str]:
    eviction = op.attrs["eviction"]
    return [] if eviction == "normal" else [w.compute("d", f"createpolicy.fractional.L2::evict_{eviction}.b64")]


@lowers("copy_tile")
def _copy_tile(w: Writer, op: Op) -> None:
    descriptor, base, signal, *rest = op.args
    position, policy = rest[: op.attrs["rank"]], _policy(w, op)
    receivers = [w.compute("h", "cvt.u16.u32", w.name(mask)) for mask in rest[len(position) :]]
    w.emit(
        f"cp.async.bulk.tensor.{len(position)}d.{_destination(w)}.global.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * len(receivers)}{'.L2::cache_hint' * len(policy)}",
        f"[{w.shared(base, op.attrs['offset'])}]",
        _box(w, descriptor, position),
        f"[{w.shared(signal, op.attrs['signal_offset'])}]",
        *receivers,
        *policy,
    )


@lowers("copy_line")
def _copy_line(w: Writer, op: Op) -> None:
    address, base, signal_base = op.args
    size = str(op.attrs["size"])
    leader = w.temporary("p")
    destination, signal = w.shared(base, op.attrs["offset"]), w.shared(signal_base, op.attrs["signal_offset"])
    w.emit("elect.sync", f"_|{leader}", "-1")
    w.emit("mbarrier.expect_tx.relaxed.cta.shared::cta.b64", f"[{signal}]", size, guard=leader)
    opcode = f"cp.async.bulk.{_destination(w)}.global.mbarrier::complete_tx::bytes"
    w.emit(opcode, f"[{destination}]", f"[{w.name(address)}]", size, f"[{signal}]", guard=leader)


@lowers("prefetch_tile")
def _prefetch_tile(w: Writer, op: Op) -> None:
    descriptor, *position = op.args
    if position:
        w.emit(f"cp.async.bulk.prefetch.tensor.{len(position)}d.L2.global", _box(w, descriptor, position))
    else:
        w.emit("prefetch.tensormap", f"[{w.name(descriptor)}]")


@lowers("store_tile")
def _store_tile(w: Writer, op: Op) -> None:
    descriptor, base, *position = op.args
    policy, leader = _policy(w, op), w.temporary("p")
    w.emit("fence.proxy.async.shared::cta")
    w.emit("bar.warp.sync -1")
    w.emit("elect.sync", f"_|{leader}", "-1")
    opcode = f"cp.async.bulk.tensor.{len(position)}d.global.shared::cta.bulk_group{'.L2::cache_hint' * len(policy)}"
    w.emit(opcode, _box(w, descriptor, position), f"[{w.shared(base, op.attrs['offset'])}]", *policy, guard=leader)


@lowers("copy_to_shared")
def _copy_to_shared(w: Writer, op: Op) -> None:
    (address, guard), size = global_operand(w, op), op.attrs["size"]
    read = [w.compute("r", "selp.u32", str(size), "0", guard)] if guard else []
    destination = f"[{w.shared(op.args[4], op.attrs['shared_offset'])}]"
    w.emit(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global", destination, address, str(size), *read)


@lowers("begin_multiplies")
def _begin_multiplies(w: Writer, op: Op) -> None:
    w.emit("wgmma.fence.sync.aligned")


def _matrix_descriptor(w: Writer, base: Value, offset: int, k_major: bool, box_bytes: int, line_bytes: int) -> str:
    address = w.compute("r", "and.b32", w.compute("r", "add.u32", "%shared", w.name(base)), "0x3FFFF")
    leading = 1 if k_major else box_bytes >> 4
    low = w.compute("r", "add.u32", w.compute("r", "shr.u32", address, "4"), str((offset >> 4) + (leading << 16)))
    stride = (8 * line_bytes) >> 4  # From one group of 8 lines to the next, in units of 16 bytes.
    high = stride | (_SWIZZLE_MODES[line_bytes] << 30)
    return w.compute("d", "mov.b64", vector([low, hex(high)]))


@lowers("multiply_async")
def _multiply_async(w: Writer, op: Op) -> None:
    instruction, acc = op.attrs["instruction"], op.args[0]
    sources, places = op.args[1:3], op.attrs["operands"]
    factors = [
        _matrix_descriptor(w, source, *place) if place else vector(w.word_registers(source))
        for source, place in zip(sources, places, strict=True)
    ]
    signs = ["1", "1"] if instruction.a_type.kind == "float" else []
    in_shared = [place for place in places if place]
    transposes = [str(int(not k_major)) for _, k_major, *_ in in_shared] if instruction.a_type.bits == 16 else []
    keep = str(int(not op.attrs["overwrite"]))
    sparsity = [w.word_registers(op.args[5])[0], str(op.attrs["index_set"])] if instruction.indices else []
    results = vector(w.registers(acc)[: instruction.d.registers])
    w.emit(instruction.mnemonic, results, *factors, *sparsity, keep, *signs, *transposes)


@lowers("set_registers")
def _set_registers(w: Writer, op: Op) -> None:
    count = op.attrs["count"]
    w.emit(f"setmaxnreg.{'dec' if count <= MOST_PRODUCER_REGISTERS else 'inc'}.sync.aligned.u32", str(count))


@lowers("await_earlier_kernels")
def _await_earlier_kernels(w: Writer, op: Op) -> None:
    w.emit("griddepcontrol.wait")
    w.emit("griddepcontrol.launch_dependents")
