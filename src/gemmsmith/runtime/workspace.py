"""The device memory that launches use and callers never see: scratch, arrival counters and small constants.

Calls on one stream run in order, so they share one `Holding`. A graph may be replayed on any stream, beside any
other graph, so each capture has its own, which is freed when the graph is. Counters are zeroed once, since every
kernel leaves them at zero. Nothing here is captured, and nothing waits for the whole device, which would break
another thread's capture.

A caller whose array library has an allocator brings its own scratch, under `WORKSPACE`.
"""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from gemmsmith.arithmetic import round_up
from gemmsmith.kernels.description import COUNTERS, WORKSPACE
from gemmsmith.runtime.device import Addresses
from gemmsmith.runtime.graphs import when_graph_ends

GRAINS = {COUNTERS: 2**16, WORKSPACE: 2**21}
# Nothing says when a stream is destroyed, or when its work is done. So only this many keep their memory, and calls
# on any further one allocate and free their own. PyTorch deals out 32 streams of each priority.
MAX_STREAMS = 256
MAX_CONSTANTS = 1024  # For each stream.


class Driver(Protocol):
    """What workspaces need of a vendor."""

    def capture(self, stream: int) -> int | None:
        """Identify the capture that the stream is in, if any."""

    def identity(self, stream: int) -> Hashable:
        """Give a value that is equal only for streams whose work runs in order."""

    def allocate(self, size: int, contents: bytes) -> int:
        """Allocate memory that starts with `contents`, and is ready for every stream."""

    def free(self, address: int, stream: int | None) -> None:
        """Free memory after the work that is queued on `stream`. With None, no work uses it."""

    def attach(self, stream: int, function: int, argument: int) -> None:
        """Have the graph that the stream is being captured into call a C function as it ends."""


class Block(NamedTuple):
    address: int
    size: int


class Holding:
    """The memory of one stream, or of graphs if `stream` is None. Graphs go on using whatever they were given."""

    def __init__(self, driver: Driver, stream: int | None, *, is_for_one_call: bool = False) -> None:
        self._driver, self._stream, self.is_for_one_call = driver, stream, is_for_one_call
        self._blocks = dict.fromkeys(GRAINS, Block(0, 0))
        self._constants: OrderedDict[bytes, int] = OrderedDict()
        self._outgrown: list[int] = []
        self.kept: list[object] = []  # Arrays that must live as long.

    def completed(self, addresses: Addresses, counter_bytes: int, scratch_bytes: int) -> Addresses:
        """Add the counters to a call's addresses, and the scratch unless it has brought its own."""
        whole = {**addresses, COUNTERS: self._block(COUNTERS, counter_bytes)}
        if WORKSPACE not in whole:
            whole[WORKSPACE] = self._block(WORKSPACE, scratch_bytes)
        return whole

    def _block(self, name: str, size: int) -> int:
        old = self._blocks[name]
        if size <= old.size:
            return old.address
        if old.size and self._stream is None:  # Doubling bounds the sum of those that are outgrown.
            self._outgrown.append(old.address)
            size = max(size, 2 * old.size)
        elif old.size:
            self._driver.free(old.address, self._stream)
        self._blocks[name] = Block(0, 0)  # In case there is no room for the new one.
        size = round_up(size, GRAINS[name])
        self._blocks[name] = Block(self._driver.allocate(size, bytes(size if name == COUNTERS else 0)), size)
        return self._blocks[name].address

    def constant(self, contents: bytes) -> int:
        """Give the address of a copy of `contents`."""
        if contents not in self._constants:
            if self._stream is not None and len(self._constants) == MAX_CONSTANTS:
                self._driver.free(self._constants.popitem(last=False)[1], self._stream)
            self._constants[contents] = self._driver.allocate(max(len(contents), 1), contents)
        self._constants.move_to_end(contents)
        return self._constants[contents]

    def release(self) -> None:
        for address in (*(block.address for block in self._blocks.values()), *self._constants.values()):
            if address:
                self._driver.free(address, self._stream)
        for address in self._outgrown:
            self._driver.free(address, None)
        self.kept.clear()


class Workspaces:
    """The holdings of one device."""

    def __init__(self, driver: Driver, lock: AbstractContextManager[object]) -> None:
        self._driver, self._lock = driver, lock
        self._of_streams: dict[Hashable, Holding] = {}
        self._of_captures: dict[tuple[int, int], Holding] = {}  # Streams that join one capture may run side by side.
        self._owned: dict[int, Holding] = {}

    def of(self, stream: int) -> Holding:
        """The caller holds the lock, with the device current, and releases a holding that `is_for_one_call`."""
        if self._owned and stream in self._owned:
            return self._owned[stream]
        if (capture := self._driver.capture(stream)) is not None:
            return self._of_captures.get((capture, stream)) or self._for_capture(capture, stream)
        if holding := self._of_streams.get(identity := self._driver.identity(stream)):
            return holding
        holding = Holding(self._driver, stream, is_for_one_call=len(self._of_streams) >= MAX_STREAMS)
        if not holding.is_for_one_call:
            self._of_streams[identity] = holding
        return holding

    def _for_capture(self, capture: int, stream: int) -> Holding:
        def release() -> None:
            with self._lock:
                self._of_captures.pop((capture, stream)).release()

        when_graph_ends(functools.partial(self._driver.attach, stream), release)
        return self._of_captures.setdefault((capture, stream), Holding(self._driver, None))

    @contextmanager
    def owning(self, stream: int) -> Iterator[None]:
        """Hold memory for a stream of ours, which replays only its own graphs, and is idle when this ends.

        They all share.
        """
        self._owned[stream] = Holding(self._driver, None)
        try:
            yield
        finally:
            with self._lock:
                self._owned.pop(stream).release()
