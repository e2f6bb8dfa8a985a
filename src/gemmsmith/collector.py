"""Pausing Python's cycle collector."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # Those in progress that found the collector running.


@contextmanager
def paused_collector() -> Iterator[None]:
    """Pause collections, which take a fifth to half of the time of work that makes many objects and no garbage."""
    pause = object()
    if was_enabled := gc.isenabled():
        _pauses.add(pause)
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
