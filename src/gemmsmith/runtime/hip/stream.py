"""A HIP stream of our own, on which work is timed with events."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack

from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime.hip.library import CONSTANTS, Hip


class HipStream:
    """All that it makes is destroyed with `stack`."""

    def __init__(self, hip: Hip, stack: ExitStack) -> None:
        self._hip, self._stack = hip, stack
        self.handle = self._made("hipStreamCreate", "hipStreamDestroy")
        self._events = [self._made("hipEventCreate", "hipEventDestroy") for _ in range(2)]

    def _made(self, create: str, destroy: str, *arguments: object) -> int:
        handle = self._hip.handle(create, *arguments)
        self._stack.callback(self._hip.clean_up, destroy, handle)
        return handle

    def fill(self, address: int, byte: int, size: int) -> None:
        self._hip.call("hipMemsetAsync", address, byte, size, self.handle)

    def read(self, array: Array, address: int) -> None:
        self._hip.call("hipStreamSynchronize", self.handle)
        self._hip.call("hipMemcpy", array.ctypes.data, address, array.nbytes, CONSTANTS["hipMemcpyDeviceToHost"])

    def timer(self, queue: Callable[[], None]) -> Callable[[], float]:
        hip, stream = self._hip, self.handle
        start, end = self._events
        graph = ctypes.c_void_p()
        hip.call("hipStreamBeginCapture", stream, CONSTANTS["hipStreamCaptureModeThreadLocal"])
        try:
            queue()
        finally:
            hip.call("hipStreamEndCapture", stream, ctypes.byref(graph))
            self._stack.callback(hip.clean_up, "hipGraphDestroy", graph.value or 0)
        instance = self._made("hipGraphInstantiate", "hipGraphExecDestroy", graph, None, None, 0)

        def replay() -> float:
            hip.call("hipEventRecord", start, stream)
            hip.call("hipGraphLaunch", instance, stream)
            hip.call("hipEventRecord", end, stream)
            hip.call("hipEventSynchronize", end)
            return 1e3 * float(hip.get(ctypes.c_float, "hipEventElapsedTime", start, end))

        return replay
