"""Scratch memory for split and packed products.

Calls on one stream run in order, so they share one block. A graph may be replayed on any stream, beside
any other graph, so each capture gets blocks of its own, which are freed after the graph is.
"""

import ctypes

from cuda.bindings import driver as cu

from gemmsmith.runtime.cuda.driver import call, failure, outside_capture, raw
from gemmsmith.runtime.workspace import MAX_STREAMS, Block, grown

_POINTER = ctypes.c_void_p


class GraphLife:
    """Says when a graph and all its instances are gone.

    The driver reports that from a thread of its own, where Python must not run, so its callback is C's `sem_post`.
    """

    def __init__(self, graph: object) -> None:
        self._libc, self._semaphore = ctypes.CDLL(None), (ctypes.c_uint64 * 8)()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._semaphore))  # A graph may outlive the interpreter's objects.
        self._libc.sem_init(self._semaphore, 0, 0)
        token, no_sync, move = _POINTER(), 1, 1
        create = raw("cuUserObjectCreate", _POINTER, _POINTER, _POINTER, ctypes.c_uint, ctypes.c_uint)
        if status := create(
            ctypes.byref(token), self._semaphore, ctypes.cast(self._libc.sem_post, _POINTER), 1, no_sync
        ):
            raise failure(status, "cuUserObjectCreate")
        call("cuGraphRetainUserObject", graph, cu.CUuserObject(token.value), 1, move)

    def has_ended(self) -> bool:
        """True once."""
        if ended := self._libc.sem_trywait(self._semaphore) == 0:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._semaphore))
        return bool(ended)


class Workspaces:
    """The caller holds the device's lock, with its context current."""

    def __init__(self) -> None:
        self._of_streams: dict[int, Block] = {}
        self._of_captures: dict[tuple[int, int], Block] = {}
        self._in_graphs: list[tuple[GraphLife, tuple[int, int], Block]] = []
        self._side_stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._is_capturing = raw("cuStreamIsCapturing", _POINTER, _POINTER)
        self._stream_id = raw("cuStreamGetId", _POINTER, _POINTER)
        self._answer = ctypes.c_uint64()
        self._answer_address = ctypes.addressof(self._answer)

    def block(self, stream: int, counter_bytes: int, scratch_bytes: int) -> Block:
        self._answer.value = 0
        if status := self._is_capturing(stream, self._answer_address):
            raise failure(status, "cuStreamIsCapturing")
        if self._answer.value:
            return self._for_capture(stream, counter_bytes, scratch_bytes)
        self._stream_id(stream, self._answer_address)  # Unlike its handle, a stream's id is never used again.
        identity = self._answer.value
        block = self._of_streams.get(identity)
        if block and block.holds(counter_bytes, scratch_bytes):
            return block
        with outside_capture():
            if block:
                call("cuMemFreeAsync", self._of_streams.pop(identity).counters, stream)
            elif len(self._of_streams) == MAX_STREAMS:
                call("cuCtxSynchronize")
                call("cuMemFreeAsync", self._of_streams.pop(next(iter(self._of_streams))).counters, stream)
            self._of_streams[identity] = block = self._allocate(stream, counter_bytes, scratch_bytes, block)
        return block

    def _for_capture(self, stream: int, counter_bytes: int, scratch_bytes: int) -> Block:
        _, capture, graph, *_ = call("cuStreamGetCaptureInfo", stream)
        key = int(capture), stream
        block = self._of_captures.get(key)
        if block and block.holds(counter_bytes, scratch_bytes):
            return block
        with outside_capture():
            for entry in [entry for entry in self._in_graphs if entry[0].has_ended()]:
                self._in_graphs.remove(entry)
                self._of_captures.pop(entry[1], None)
                call("cuMemFreeAsync", entry[2].counters, self._side_stream)
            self._of_captures[key] = block = self._allocate(self._side_stream, counter_bytes, scratch_bytes, block)
            call("cuStreamSynchronize", self._side_stream)
            self._in_graphs.append((GraphLife(graph), key, block))
        return block

    @staticmethod
    def _allocate(stream: object, counter_bytes: int, scratch_bytes: int, outgrown: Block | None) -> Block:
        counter_bytes, scratch_bytes = grown(counter_bytes, scratch_bytes, outgrown)
        address = call("cuMemAllocAsync", counter_bytes + scratch_bytes, stream)
        call("cuMemsetD8Async", address, 0, counter_bytes, stream)
        return Block(int(address), counter_bytes, scratch_bytes)
