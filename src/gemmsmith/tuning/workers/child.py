"""A process that runs functions for us, so that a kernel which hangs or faults costs only that process.

It is a plain subprocess, fed pickles through its pipes: `multiprocessing` would import the user's main
script again, and cannot start from a Dask worker. It exits as soon as its parent's end of the pipe closes.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from gemmsmith.errors import DeviceError, Error

T = TypeVar("T")


class Crash(Error):
    """The function hung, faulted or failed unexpectedly. The next call gets a new process."""


class Moved(Error):
    """The process that held a problem's inputs is gone, through no fault of a kernel. They must be loaded again."""


class Stopped(Error):
    """The run is over, so the call says nothing about what it ran."""


def _environment() -> dict[str, str]:
    """Leave built folders out. Their kernels may be another release's, and are not what is to be timed or stored."""
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GEMMSMITH_LIBRARY": ""}


class Child:
    """Takes one call at a time. `close` may come from any thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def call(self, function: Callable[..., T], *args: Any, timeout: float) -> T:
        process, expired = self._running(), threading.Event()
        assert process.stdin is not None
        assert process.stdout is not None

        def expire() -> None:
            expired.set()
            process.kill()

        alarm = threading.Timer(timeout, expire)
        alarm.start()
        try:
            process.stdin.write(pickle.dumps((function, args)))
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            self._end()
            if self._is_closed:
                raise Stopped("the run was stopped") from error
            cause = f"hung for {timeout:.0f} s" if expired.is_set() else f"died with status {process.returncode}"
            raise Crash(f"the worker process {cause}") from error
        finally:
            alarm.cancel()
        if isinstance(failure, Crash) or expired.is_set():
            self._end()  # After a fault, a CUDA context refuses every further call.
        if failure:
            raise failure
        value: T = result
        return value

    def _running(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise Stopped("the run was stopped")
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=_environment(),
                    start_new_session=True,  # Ctrl-C is the parent's to handle, or it would pass for a crash.
                )
            return self._process

    def _end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
            process.wait()

    def close(self) -> None:
        self._is_closed = True
        self._end()


def serve() -> None:
    requests, replies = queue.SimpleQueue[Any](), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests), daemon=True).start()
    while True:
        function, args = requests.get()
        reply: tuple[Error | None, Any]
        try:
            reply = None, function(*args)
        except DeviceError as error:
            reply = Crash(str(error)), None
        except Error as error:
            reply = error, None
        except Exception as error:
            reply = Crash(f"{type(error).__name__}: {error}"), None
        try:
            replies.write(pickle.dumps(reply))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    """Listen in a thread of its own, so that even a hung process follows its parent out."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    except EOFError:
        os._exit(0)
    except Exception as error:
        print(f"gemmsmith worker: cannot read a request: {error}", file=sys.stderr)
        os._exit(1)
