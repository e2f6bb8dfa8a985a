"""Scratch memory for split and packed products.

Calls on one stream run in order, so they share one block. A graph may be replayed on any stream, so each
capture gets blocks of its own, which stay until the process ends. Our own graphs are replayed only where they
were captured, so they share that stream's blocks.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from gemmsmith.runtime.hip.library import CONSTANTS, Hip
from gemmsmith.runtime.workspace import MAX_STREAMS, Block, grown


class Workspaces:
    """hipFree waits for all queued work, so a block may be given up while launches still need it."""

    def __init__(self, hip: Hip, lock: AbstractContextManager[object]) -> None:
        self._hip, self._lock = hip, lock
        self._of_streams: dict[tuple[int, int], Block] = {}  # By stream, and thread for the per-thread stream.
        self._of_captures: dict[tuple[int, int], Block] = {}  # By stream and capture.
        self._owned: dict[int, list[Block]] = {}  # The largest last.

    def block(self, stream: int, counter_bytes: int, scratch_bytes: int) -> Block:
        """The caller holds the lock, with the device current."""
        capture, owned = self._capture(stream), self._owned.get(stream)
        thread = threading.get_ident() if stream == CONSTANTS["hipStreamPerThread"] else 0
        blocks, key = (
            (self._of_streams, (stream, thread)) if capture is None else (self._of_captures, (stream, capture))
        )
        old = blocks.get(key)
        if old and old.holds(counter_bytes, scratch_bytes):
            return old
        if owned is not None:
            if not (owned and owned[-1].holds(counter_bytes, scratch_bytes)):
                owned.append(self._allocate(counter_bytes, scratch_bytes, *owned[-1:]))
            block = owned[-1]
        else:
            if capture is None:
                self._make_room(key)
            block = self._allocate(counter_bytes, scratch_bytes, old)
        self._hip.call("hipMemsetAsync", block.counters, 0, block.counter_bytes, stream)
        blocks[key] = block
        return block

    def _capture(self, stream: int) -> int | None:
        status, capture = ctypes.c_int(CONSTANTS["hipStreamCaptureStatusNone"]), ctypes.c_ulonglong()
        if stream:  # The null stream is never captured.
            self._hip.call("hipStreamGetCaptureInfo", stream, ctypes.byref(status), ctypes.byref(capture))
        return None if status.value == CONSTANTS["hipStreamCaptureStatusNone"] else capture.value

    def _make_room(self, key: tuple[int, int]) -> None:
        others = [other for other in self._of_streams if other[0] not in self._owned]
        if key in others or len(others) >= MAX_STREAMS:
            with self._hip.outside_capture():
                self._hip.call("hipFree", self._of_streams.pop(key if key in others else others[0]).counters)

    def _allocate(self, counter_bytes: int, scratch_bytes: int, outgrown: Block | None = None) -> Block:
        counter_bytes, scratch_bytes = grown(counter_bytes, scratch_bytes, outgrown)
        with self._hip.outside_capture():
            return Block(self._hip.handle("hipMalloc", counter_bytes + scratch_bytes), counter_bytes, scratch_bytes)

    @contextmanager
    def owning(self, stream: int) -> Iterator[None]:
        """For a new stream of ours, whose graphs end with it. A stream that is gone may have had the same handle."""
        with self._lock:
            self._owned[stream] = list(filter(None, [self._of_streams.pop((stream, 0), None)]))
        try:
            yield
        finally:
            with self._lock:
                self._of_streams.pop((stream, 0), None)
                self._of_captures = {key: block for key, block in self._of_captures.items() if key[0] != stream}
                for block in self._owned.pop(stream):
                    self._hip.clean_up("hipFree", block.counters)
