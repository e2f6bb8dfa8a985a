"""The meaning of signals, tile copies and asynchronous multiplies."""

import functools

import numpy as np

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import DeviceError
from gemmsmith.ir.asynchronous import SWIZZLE_BYTES
from gemmsmith.ir.core import Op, Value
from gemmsmith.ir.interpreter.matrix import accumulated, bit_fields, decoded, expanded, positions
from gemmsmith.ir.interpreter.memory import global_places
from gemmsmith.ir.interpreter.state import GRANULE, NO_SIGNAL, Blocking, Descriptor, SignalState, Wave, runs
from gemmsmith.problem.dtypes import Array
from gemmsmith.targets import Layout


@runs("commit")
def _commit(w: Wave, op: Op) -> None:
    w.committed[op.attrs["queue"]].append(w.started.pop(op.attrs["queue"], []))
    w.values[op.results[0]] = np.zeros(1, np.int32)


@runs("wait")
def _wait(w: Wave, op: Op) -> Blocking:
    yield "its turn", lambda: True
    batches = w.committed[op.attrs["queue"]]
    while len(batches) > op.attrs["pending"]:
        for complete in batches.pop(0):
            complete()


def _hold(w: Wave, queue: str, places: Array, granules: Array) -> Array:
    """Read shared memory now, and keep others from writing it until the read is waited for."""
    w.group.readers[granules] += 1
    w.started[queue].append(lambda: np.subtract.at(w.group.readers, granules, 1))
    w.check_announced(granules, may_be_blank=queue != "multiply")
    data: Array = w.group.shared[places]
    return data


@runs("signal_init")
def _signal_init(w: Wave, op: Op) -> None:
    for address in w.shared_places(op.args[0], op, 8, w.enabled())[:, 0].tolist():
        w.group.signals[address] = SignalState(op.attrs["arrivals"], op.attrs["arrivals"])


@runs("signal_arrive")
def _signal_arrive(w: Wave, op: Op) -> None:
    base, mask, expect_bytes, *rank = op.args
    for lane in np.flatnonzero(w.enabled(w[mask])):
        group = w.group.cluster[w.per_lane(rank[0])[lane]] if rank else w.group
        group.signal(int(w.per_lane(base)[lane]) + op.attrs["offset"]).count(1, w.number(expect_bytes))


@runs("signal_after_copies")
def _signal_after_copies(w: Wave, op: Op) -> None:
    address = w.number(op.args[0]) + op.attrs["offset"]
    for land in w.started.pop("copy", []):
        land(address)  # type: ignore[call-arg]  # Only copies take a signal.
    w.group.signal(address).count(int(w.enabled().sum()))


@runs("signal_wait")
def _signal_wait(w: Wave, op: Op) -> Blocking:
    address, parity = w.number(op.args[0]) + op.attrs["offset"], w.number(op.args[1])
    signal = w.group.signal(address)
    yield f"the signal at {address}", lambda: signal.phases % 2 != parity
    w.seen[address] = signal.phases


@runs("send")
def _send(w: Wave, op: Op) -> None:
    base, value, rank, signal = op.args
    places = w.shared_places(base, op, 4 * value.type.words, w.enabled())
    w.group.cluster[w.number(rank)].write(
        places, w.bytes(value)[w.enabled()], w.number(signal) + op.attrs["signal_offset"]
    )


def _swizzled(addresses: Array, line_bytes: int) -> Array:
    swizzled: Array = addresses ^ (addresses // SWIZZLE_BYTES % (line_bytes // 16) * 16)
    return swizzled


def _box(w: Wave, op: Op, position: list[Value]) -> tuple[Array, Array, Array]:
    """Return, for each element of a box, whether it is inside the tensor, its address, and its shared bytes."""
    descriptor: Descriptor = w[op.args[0]]
    size = descriptor.strides[0]
    start = w.number(op.args[1]) + op.attrs["offset"]
    buffer = op.attrs["buffer"]
    indices = np.indices(descriptor.box[::-1]).reshape(len(position), -1)[::-1]
    indices = indices + np.array([w.number(value) for value in position])[:, None]
    if w.number(position[0]) * size % 16:  # An H100 stops with an illegal instruction.
        raise DeviceError(f"a box starts {w.number(position[0]) * size} bytes into its row, not at a multiple of 16")
    extents = np.array(descriptor.extents)
    if op.name == "store_tile":  # Seen on an H100: the last 16 bytes of a row are written whole, even past its end.
        extents[0] = round_up(descriptor.extents[0], GRANULE // size)
    inside = ((indices >= 0) & (indices < extents[:, None])).all(axis=0)
    line_bytes = descriptor.box[0] * size
    if start % (8 * line_bytes) or not buffer.offset <= start <= buffer.offset + buffer.size - len(inside) * size:
        raise DeviceError(f"a box is misaligned, or outside shared buffer {buffer.name!r}")
    places = _swizzled(start + np.arange(len(inside)) * size, line_bytes)[:, None] + np.arange(size)
    return inside, descriptor.address + np.array(descriptor.strides) @ indices[:, inside], places


@runs("copy_tile")
def _copy_tile(w: Wave, op: Op) -> None:
    position = list(op.args[3 : 3 + op.attrs["rank"]])
    receivers = op.args[3 + op.attrs["rank"] :]
    inside, addresses, places = _box(w, op, position)
    data = np.zeros(places.shape, np.uint8)
    data[inside] = w.memory.read(addresses, places.shape[1], w.group.number)
    groups = (
        [g for rank, g in enumerate(w.group.cluster) if (w.number(receivers[0]) >> rank) & 1]
        if receivers
        else [w.group]
    )
    for group in groups * int(w.enabled().sum()):
        group.write(places, data, w.number(op.args[2]) + op.attrs["signal_offset"])


@runs("copy_line")
def _copy_line(w: Wave, op: Op) -> None:
    address, start, signal = map(w.number, op.args)
    start = start + op.attrs["offset"]
    signal = signal + op.attrs["signal_offset"]
    size = op.attrs["size"]
    if (address | start | size) % GRANULE:
        raise DeviceError(f"a line of {size} bytes is not copied between multiples of {GRANULE}")
    data = w.memory.read(address + np.arange(0, size, GRANULE), GRANULE, w.group.number)
    w.group.signal(signal).count(bytes_due=size)
    w.group.write(start + np.arange(size).reshape(data.shape), data, signal)


@runs("store_tile")
def _store_tile(w: Wave, op: Op) -> None:
    inside, addresses, places = _box(w, op, list(op.args[2:]))
    data = _hold(w, "store", places, np.unique(places // GRANULE))[inside]
    w.started["store"].append(lambda: w.memory.write(addresses, data, w.group.number))


@runs("copy_to_shared")
def _copy_to_shared(w: Wave, op: Op) -> None:
    size, (lanes, addresses) = op.attrs["size"], global_places(w, op, op.attrs["size"])
    data = np.zeros((w.lanes, size), np.uint8)
    places = w.shared_places(op.args[4], op, size, w.enabled(), "shared_offset")
    data[lanes] = w.memory.read(addresses, size, w.group.number)
    data = data[w.enabled()]
    w.group.write(places, np.full_like(data, 0xFF))

    def land(signal: int = NO_SIGNAL) -> None:
        if signal != NO_SIGNAL:
            w.group.signal(signal).count(bytes_due=data.size)
        w.group.write(places, data, signal)

    w.started["copy"].append(land)


@functools.lru_cache(maxsize=1024)
def _matrix_places(
    start: int, k_major: bool, box_bytes: int, line_bytes: int, rows: range, depth: int, size: int
) -> tuple[Array, Array]:
    """Return the bytes of each row of an operand, and the granules that hold them."""
    row, k = np.array(rows)[:, None], np.arange(depth)
    if k_major:
        offsets = row * line_bytes + k * size
    else:
        offsets = row * size // line_bytes * box_bytes + k * line_bytes + row * size % line_bytes
    places = (_swizzled(start + offsets, line_bytes)[..., None] + np.arange(size)).reshape(len(rows), -1)
    return places, np.unique(places // GRANULE)


def _factor(w: Wave, op: Op, which: int, rows: range, depth: int) -> Array:
    """Rows that were not copied may hold anything, so they count as NaN."""
    instruction, (offset, *lines) = op.attrs["instruction"], op.attrs["operands"][which]
    dtype = instruction.b_type if which else instruction.a_type
    factor = np.full((len(rows), depth), np.nan)
    if filled := range(rows.start, min(rows.stop, w.number(op.args[3 + which]))):
        places = _matrix_places(w.number(op.args[1 + which]) + offset, *lines, filled, depth, dtype.bytes)
        factor[: len(filled)] = decoded(_hold(w, "multiply", *places), dtype)
    return factor


def _register_factor(w: Wave, op: Op) -> Array:
    """Return this wave's rows of an A that lies in registers."""
    instruction = op.attrs["instruction"]
    rows, depths = positions(instruction.a, "mk", 0, w.lanes)
    factor = np.empty((rows.max() + 1, instruction.k))
    factor[rows, depths] = decoded(w.bytes(op.args[1]), instruction.a_type)
    return factor


def _expanded(w: Wave, op: Op, layout: Layout, kept: Array) -> Array:
    """Return this wave's rows of a sparse factor, with its zeros."""
    sets = layout.renamed({"": "set"}).origin("set", np.arange(w.lanes))
    lanes = np.broadcast_to(sets == op.attrs["index_set"], w.lanes)
    rows, depths = (each[lanes] for each in positions(layout, "mk", 0, w.lanes))
    places = np.empty(kept.shape, np.uint8)
    places[rows, depths] = bit_fields(w.bytes(op.args[5])[lanes], 2)
    if (places[:, ::2] == places[:, 1::2]).any():
        raise DeviceError("sparse metadata puts two values in one place, which the PTX ISA leaves undefined")
    return expanded(kept, places)


@runs("multiply_async")
def _multiply_async(w: Wave, op: Op) -> None:
    instruction, acc = op.attrs["instruction"], op.results[0]
    rows, columns = positions(instruction.d, "mn", w.index * w.lanes % instruction.d.threads, w.lanes)
    stored_depth = instruction.k // (2 if instruction.indices else 1)
    is_shared = op.attrs["operands"][0] is not None
    a = _factor(w, op, 0, range(rows.min(), rows.max() + 1), stored_depth) if is_shared else _register_factor(w, op)
    a = _expanded(w, op, instruction.indices, a) if instruction.indices else a
    b = _factor(w, op, 1, range(instruction.n), instruction.k)
    in_flight = w.busy.pop(acc, 0)
    before = w.bytes(acc) * np.uint8(not op.attrs["overwrite"])
    after = accumulated(instruction, before, (a @ b.T)[rows - rows.min(), columns])
    w.set_bytes(acc, slice(None), np.hstack([after, before[:, after.shape[1] :]]))
    w.busy[acc] = in_flight + 1
    w.started["multiply"].append(lambda: w.busy.update({acc: w.busy[acc] - 1}))
