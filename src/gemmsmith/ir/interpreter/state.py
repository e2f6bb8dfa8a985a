"""The machine that the interpreter models: waves, work-groups and their shared memory.

A value is an array over the lanes, or of length one if it is the same in all. A value of several words
has a row of int32 for each.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmsmith.errors import DeviceError
from gemmsmith.ir.core import F32, F64, I32, I64, PRED, TOKEN, Op, Type, Value
from gemmsmith.ir.interpreter.visibility import WatchedMemory
from gemmsmith.problem.dtypes import Array

NUMPY_TYPES: dict[Type, Any] = {PRED: np.bool_, I32: np.int32, I64: np.int64, F32: np.float32, F64: np.float64}
GRANULE = 16  # Bytes of shared memory that are tracked together.
NO_SIGNAL, NEVER_WRITTEN = -1, -2
_ALL_LANES = np.ones(1, bool)

Condition = Callable[[], bool]
Blocking = Iterator[tuple[str, Condition]]  # What a wave waits for, and whether it has come.


@dataclass(frozen=True)
class Descriptor:
    """A copy-engine descriptor. Dimensions come fastest first, and strides are in bytes."""

    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    def __post_init__(self) -> None:
        """Check the limits of `cuTensorMapEncodeTiled`."""
        aligned = not any(size % 16 for size in (self.address, *self.strides[1:], self.box[0] * self.strides[0]))
        in_range = all(0 <= stride < 2**40 for stride in self.strides) and min(self.extents) > 0
        if not (aligned and in_range and max(self.box) <= 256):
            raise DeviceError(f"the copy engine would refuse {self}")


@dataclass
class Meeting:
    """A barrier. Waves that have ended no longer count."""

    members: int
    arrived: int = 0
    passed: int = 0

    def _release(self) -> None:
        if self.arrived and self.arrived == self.members:
            self.arrived, self.passed = 0, self.passed + 1

    def arrive(self) -> Condition:
        before = self.passed
        self.arrived += 1
        self._release()
        return lambda: self.passed > before

    def leave(self) -> None:
        self.members -= 1
        self._release()


@dataclass
class SignalState:
    arrivals: int
    missing: int
    bytes_due: int = 0
    phases: int = 0

    def count(self, arrived: int = 0, bytes_due: int = 0) -> None:
        self.missing, self.bytes_due = self.missing - arrived, self.bytes_due + bytes_due
        if self.missing < 0:
            raise DeviceError("a signal got more arrivals than its phase expects")
        if self.missing == self.bytes_due == 0:
            self.missing, self.phases = self.arrivals, self.phases + 1


class Group:
    def __init__(self, number: int, shared_bytes: int, waves: int, cluster: list["Group"], everyone: Meeting) -> None:
        granules = -(-shared_bytes // GRANULE)
        self.number, self.cluster = number, cluster
        self.meeting = Meeting(waves)
        self.cluster_meeting = everyone
        self.shared = np.full(granules * GRANULE, 0xFF, np.uint8)
        self.signals: dict[int, SignalState] = {}
        self.filled_by = np.full((2, granules), NEVER_WRITTEN)  # The signal, and its phase, that announces a granule.
        self.readers = np.zeros(granules, int)  # Asynchronous reads in flight.

    def signal(self, address: int) -> SignalState:
        if not self.meeting.members:
            raise DeviceError(f"work-group {self.number} ended before a peer's last signal reached it")
        if address not in self.signals:
            raise DeviceError(f"the signal at {address} of work-group {self.number} is used before it is initialised")
        return self.signals[address]

    def write(self, places: Array, data: Array, signal: int = NO_SIGNAL) -> None:
        granules = places // GRANULE
        if self.readers[granules].any():
            raise DeviceError(f"shared memory at {places.min()} is overwritten while it is still being read")
        self.shared[places] = data
        self.filled_by[0, granules] = signal
        if signal >= 0:
            self.filled_by[1, granules] = self.signal(signal).phases
            self.signal(signal).count(bytes_due=-data.size)


@dataclass
class Wave:
    group: Group
    index: int
    lanes: int
    arguments: Mapping[str, Any]
    memory: WatchedMemory
    needs_alignment: bool
    values: dict[Value, Any] = field(default_factory=dict)
    active: Array | None = None
    seen: dict[int, int] = field(default_factory=dict)  # For each signal, the phases it has waited out.
    started: dict[str, list[Callable[[], None]]] = field(default_factory=lambda: defaultdict(list))
    committed: dict[str, list[list[Callable[[], None]]]] = field(default_factory=lambda: defaultdict(list))
    busy: dict[Value, int] = field(default_factory=dict)  # Accumulators of multiplies in flight.

    def __getitem__(self, value: Value) -> Any:
        if self.busy and self.busy.get(value):
            raise DeviceError("an accumulator is read before its multiply was waited for")
        try:
            return self.values[value]
        except KeyError:
            if value.const is None:
                raise DeviceError("a variable is read before it is written") from None
        self.values[value] = filled(value.type, value.const)
        return self.values[value]

    def number(self, value: Value) -> int:
        return int(self[value][0 if self.active is None or len(self[value]) == 1 else self.active.argmax()])

    def spread(self, contents: Array) -> Array:
        """Return the value with an entry for every lane. This is several times faster than `numpy.broadcast_to`."""
        return contents if contents.shape[-1] == self.lanes else contents.repeat(self.lanes, -1)

    def enabled(self, mask: Array = _ALL_LANES) -> Array:
        return self.spread(mask if self.active is None else self.active & mask)

    def per_lane(self, value: Value) -> Array:
        return self.spread(self[value])

    def bytes(self, value: Value) -> Array:
        """[lane, byte]."""
        return np.ascontiguousarray(self.per_lane(value).T).view(np.uint8).reshape(self.lanes, -1)

    def set(self, value: Value, contents: Array) -> None:
        if self.active is not None and value in self.values and not value.uniform:
            contents = np.where(self.active, contents, self.values[value])
        self.values[value] = contents

    def set_bytes(self, value: Value, lanes: Any, data: Array) -> None:
        full = np.zeros((self.lanes, 4 * value.type.words), np.uint8)
        full[lanes, : data.shape[1]] = data
        self.set(value, from_words(full.view(np.int32).T, value.type))

    def shared_places(self, base: Value, op: Op, size: int, lanes: Any, offset: str = "offset") -> Array:
        buffer, starts = op.attrs["buffer"], self.per_lane(base)[lanes] + op.attrs[offset]
        if step := op.attrs.get("lane_step"):
            starts = starts + step * np.arange(self.lanes)[lanes]
        if ((starts < buffer.offset) | (starts + size > buffer.offset + buffer.size) | (starts % size != 0)).any():
            raise DeviceError(f"a {size}-byte access is misaligned, or outside shared buffer {buffer.name!r}")
        places: Array = starts[:, None] + np.arange(size)
        return places

    def check_announced(self, granules: Array, *, may_be_blank: bool = True) -> None:
        """What a signal announces may be read only after waiting out that very phase."""
        signals, phases = self.group.filled_by[:, granules].reshape(2, -1)
        for signal in set(signals.tolist()) - {NO_SIGNAL, NEVER_WRITTEN if may_be_blank else NO_SIGNAL}:
            if (phases[signals == signal] != self.seen.get(signal, 0) - 1).any():
                place = granules.min() * GRANULE
                raise DeviceError(f"a stage at {place} is read before it is full, or after it was refilled")

    def read_shared(self, places: Array) -> Array:
        if self.group.signals:
            self.check_announced(places[..., 0] // GRANULE)
        data: Array = self.group.shared[places]
        return data


def filled(type: Type, number: Any) -> Array:
    if type in NUMPY_TYPES or type is TOKEN:
        return np.full(1, number, NUMPY_TYPES.get(type, np.int32))
    return np.full((type.words, 1), number, np.int32)


def as_words(contents: Array) -> Array:
    return (
        contents if contents.ndim == 2 else np.ascontiguousarray(contents).view(np.int32).reshape(len(contents), -1).T
    )


def from_words(rows: Array, type: Type) -> Array:
    return np.ascontiguousarray(rows.T).view(NUMPY_TYPES[type])[:, 0] if type in NUMPY_TYPES else rows


Rule = Callable[[Wave, Op], Blocking | None]
RULES: dict[str, Rule] = {}


def runs(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
