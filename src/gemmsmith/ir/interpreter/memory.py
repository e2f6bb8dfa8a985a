"""The meaning of loads, stores, atomics and lane exchanges."""

import numpy as np

from gemmsmith.errors import DeviceError
from gemmsmith.ir.core import I32, WINDOW, Op
from gemmsmith.ir.interpreter.state import NUMPY_TYPES, Blocking, Wave, filled, runs
from gemmsmith.problem.dtypes import Array


@runs("param")
def _param(w: Wave, op: Op) -> None:
    result, argument = op.results[0], w.arguments[op.attrs["param"]]
    w.values[result] = argument if op.attrs["kind"] == "tensor_map" else filled(result.type, argument)


@runs("thread_id", "group_id", "elect")
def _position(w: Wave, op: Op) -> None:
    lanes = np.arange(w.lanes, dtype=np.int32)
    found = {"thread_id": lanes + w.index * w.lanes, "group_id": filled(I32, w.group.number), "elect": lanes == 0}
    w.values[op.results[0]] = found[op.name]


@runs("first_lane", "exchange_lanes")
def _other_lane(w: Wave, op: Op) -> None:
    if w.active is not None:
        raise DeviceError("lanes exchange values while some of them are switched off")
    sources = [0] if op.name == "first_lane" else np.arange(w.lanes) ^ op.attrs["mask"]
    w.values[op.results[0]] = w.per_lane(op.args[0])[sources]


@runs("window")
def _window(w: Wave, op: Op) -> None:
    w.values[op.results[0]] = tuple(w[arg] for arg in op.args)


def global_places(w: Wave, op: Op, size: int) -> tuple[Array, Array]:
    """Return the lanes that reach memory, and their addresses."""
    base, lane_offset, wave_offset, mask = (w[arg] for arg in op.args[:4])
    base, is_open = base if op.args[0].type is WINDOW else (base, True)
    lanes = w.enabled(mask & is_open)
    offsets = w.spread(np.minimum(lane_offset, wave_offset))[lanes]
    addresses = w.spread(base + lane_offset + wave_offset + op.attrs["offset"])[lanes]
    if (offsets < 0).any() or (w.needs_alignment and (addresses % size).any()):
        raise DeviceError(f"a {size}-byte access to global memory is misaligned, or has a negative offset")
    return lanes, addresses


def _dealt(w: Wave, op: Op, vectors: Array) -> Array:
    """Return the bytes that each lane receives, which a transposing read takes from other lanes' vectors."""
    if not (read := op.attrs.get("transposing")):
        return vectors
    if len(vectors) < w.lanes:
        raise DeviceError("a transposing read needs every lane to be on")
    lane, element = np.ogrid[: w.lanes, : read.width]
    elements = vectors.reshape(w.lanes, read.width, read.element_bytes)
    dealt: Array = elements[read.source_lane(lane, element), lane % read.width]
    return dealt.reshape(w.lanes, read.size)


@runs("load")
def _load(w: Wave, op: Op) -> None:
    lanes, addresses = global_places(w, op, op.attrs["size"])
    data = w.memory.read(addresses, op.attrs["size"], w.group.number, coherent=_is_coherent(op))
    w.set_bytes(op.results[0], lanes, _dealt(w, op, data))


@runs("load_uniform")
def _load_uniform(w: Wave, op: Op) -> None:
    type = op.results[0].type
    w.values[op.results[0]] = w.memory.read(w[op.args[0]][:1], 4 * type.words, w.group.number).view(NUMPY_TYPES[type])[
        0
    ]


@runs("store")
def _store(w: Wave, op: Op) -> None:
    lanes, addresses = global_places(w, op, op.attrs["size"])
    data = w.bytes(op.args[4])[lanes, : op.attrs["size"]]
    w.memory.write(addresses, data, w.group.number, coherent=_is_coherent(op))


@runs("atomic")
def _atomic(w: Wave, op: Op) -> Blocking:
    yield "its turn", lambda: True
    result, operation = op.results[0], op.attrs["operation"]
    dtype = np.dtype(np.uint32 if operation == "max" else NUMPY_TYPES[result.type])
    lanes, addresses = global_places(w, op, dtype.itemsize)
    value, *expected = (w.bytes(arg)[lanes].view(dtype) for arg in op.args[4:])
    old = np.empty_like(value)
    for turn in [slice(None)] if len(set(addresses.tolist())) == len(addresses) else np.arange(len(addresses))[:, None]:
        old[turn] = w.memory.read(addresses[turn], dtype.itemsize, w.group.number, coherent=True).view(dtype)
        if operation == "swap_if":
            new = np.where(old[turn] == expected[0][turn], value[turn], old[turn])
        else:
            new = (np.maximum if operation == "max" else np.add)(old[turn], value[turn])
        changes = bool((new != old[turn]).any())
        w.memory.write(addresses[turn], new.view(np.uint8), w.group.number, coherent=True, changes=changes)
    w.set_bytes(result, lanes, old.view(np.uint8))


@runs("load_shared")
def _load_shared(w: Wave, op: Op) -> None:
    lanes = w.enabled()
    data = w.read_shared(w.shared_places(op.args[0], op, op.attrs["size"], lanes))
    w.set_bytes(op.results[0], lanes, _dealt(w, op, data))


@runs("store_shared")
def _store_shared(w: Wave, op: Op) -> None:
    lanes, size = w.enabled(), op.attrs["size"]
    w.group.write(w.shared_places(op.args[0], op, size, lanes), w.bytes(op.args[1])[lanes, :size])


@runs("load_matrices", "store_matrices")
def _matrices(w: Wave, op: Op) -> None:
    count = (op.results or op.args[1:])[0].type.words
    rows = w.shared_places(op.args[0], op, 16, slice(8 * count)).reshape(count, 8, 8, 2)
    places = (rows.swapaxes(1, 2) if op.attrs["transpose"] else rows).reshape(count, 32, 4).swapaxes(0, 1)
    if op.results:
        w.set_bytes(op.results[0], slice(None), w.read_shared(places).reshape(32, -1))
    else:
        w.group.write(places.reshape(32, -1), w.bytes(op.args[1]))


@runs("barrier", "cluster_barrier")
def _barrier(w: Wave, op: Op) -> Blocking:
    yield "a barrier", (w.group.meeting if op.name == "barrier" else w.group.cluster_meeting).arrive()


@runs("release", "acquire")
def _fence(w: Wave, op: Op) -> None:
    (w.memory.release if op.name == "release" else w.memory.acquire)(w.group.number)


@runs(
    "wave_barrier", "prefetch", "prefetch_tile", "section", "priority", "scheduling_fence",
    "set_registers", "await_earlier_kernels", "begin_multiplies", "fence_before_copies",
)  # fmt: skip
def _nothing(w: Wave, op: Op) -> None:
    """Hints, and orderings that one wave at a time on one memory already has."""


def _is_coherent(op: Op) -> bool:
    return op.attrs["cache"] == "coherent" or "sc1" in op.attrs["cache"]
