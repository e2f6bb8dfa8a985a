"""Finding the device for a `target` and `device` that the user may or may not have named."""

import functools
import re
from contextlib import suppress

from gemmsmith.errors import DeviceError, InvalidInput, unknown
from gemmsmith.runtime.device import Device
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.targets import Target, target_named

DEFAULT_EMULATED_TARGET = "gfx942"
_VENDORS = {"cuda": "nvidia", "hip": "amd"}


@functools.cache
def open_device(target: str | None = None, device: str | None = None) -> Device:
    """Return the device that is named.

    With none, the first GPU of either vendor if it runs `target`, or else the emulator.
    """
    wanted = target_named(target) if target is not None else None
    if device == "emulator":
        return EmulatedDevice(wanted or target_named(DEFAULT_EMULATED_TARGET))
    kinds = [kind for kind, vendor in _VENDORS.items() if wanted is None or wanted.vendor == vendor]
    if device is None:
        for kind in kinds:
            with suppress(DeviceError):
                return _open_gpu(kind, 0, wanted)
        return open_device(target, "emulator")
    if not (named := re.fullmatch(r"(cuda|hip)(?::([0-9]{1,3}))?", str(device))):
        raise unknown("device", device, ("cuda", "cuda:0", "hip", "hip:0", "emulator"))
    if named[1] not in kinds:
        raise InvalidInput(f"{device} cannot run {target}; use device='{kinds[0]}' or 'emulator', or another target")
    return _open_gpu(named[1], int(named[2] or 0), wanted)


def _open_gpu(kind: str, index: int, target: Target | None) -> Device:
    if kind == "hip":
        from gemmsmith.runtime.hip import open_hip

        return open_hip(index, target)
    try:
        from gemmsmith.runtime.cuda import open_cuda
    except ImportError as error:
        raise DeviceError("an NVIDIA GPU needs the cuda-bindings package; install gemmsmith's `cuda` extra") from error
    return open_cuda(index, target)
