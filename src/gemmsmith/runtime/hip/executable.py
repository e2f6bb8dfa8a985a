"""Launches as HIP takes them: one block of arguments, laid out as the code object declares."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gemmsmith.errors import Unsupported
from gemmsmith.ir import Signature
from gemmsmith.kernels import Launches
from gemmsmith.kernels.description import WORKSPACE
from gemmsmith.runtime.arguments import ArgumentLayout, Numbers, StepNumbers, write_pointer
from gemmsmith.runtime.device import Addresses, Executable, KernelSource, Scalars
from gemmsmith.runtime.hip.clusters import ClusterLaunch
from gemmsmith.runtime.hip.library import CONSTANTS, Hip

if TYPE_CHECKING:
    from gemmsmith.runtime.hip.device import HipDevice

# A launch's buffer starts with the list that HIP calls `extra`, and the size to which that points.
_EXTRA = struct.Struct("<6Q")
_MARKS = [CONSTANTS[f"HIP_LAUNCH_PARAM_{name}"] for name in ("BUFFER_POINTER", "BUFFER_SIZE", "END")]


def check_launch(groups: int, signature: Signature) -> None:
    """Refuse what HIP cannot launch."""
    if (threads := groups * signature.threads) >= 2**32:
        raise Unsupported(f"HIP launches fewer than 2**32 threads, not {threads}; split the batch")


class _Step:
    def __init__(self, hip: Hip, function: int, layout: ArgumentLayout, numbers: StepNumbers) -> None:
        (groups, self._plain, self._offsets, _), signature = numbers, layout.signature
        check_launch(groups, signature)
        self._layout, self._buffer = layout, bytearray(layout.pack(*self._plain))
        extra = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        block, (pointer, size, end) = extra + _EXTRA.size, _MARKS
        _EXTRA.pack_into(self._buffer, 0, pointer, block, size, block - 8, end, signature.param_bytes)
        shape = function, groups, 1, 1, signature.threads, 1, 1, 0  # Its shared memory is all static.
        self.launch: Callable[[int], None] = (
            ClusterLaunch(hip, function, groups, signature, block)
            if signature.cluster > 1
            else lambda stream: hip.call("hipModuleLaunchKernel", *shape, stream, None, extra)
        )
        self._scalars: Scalars = {}

    def write(self, addresses: Addresses, scalars: Scalars) -> None:
        for (name, place), offset in zip(self._layout.pointers, self._offsets, strict=True):
            write_pointer(self._buffer, place, addresses.get(name, 0) + offset)
        if scalars != self._scalars:
            before, self._scalars = self._scalars, {**self._scalars, **scalars, "": 0}  # Equal to none, if this fails.
            self._layout.write_scalars(self._buffer, self._plain, scalars, before)
            self._scalars = dict(scalars)


class HipBinder:
    def __init__(self, device: "HipDevice", kernels: Mapping[str, KernelSource], launches: Launches) -> None:
        loaded = {role: device.function(source) for role, source in kernels.items()}
        self._device = device
        self._functions = [loaded[launch.role][0] for launch in launches.steps]
        self.layouts = [ArgumentLayout(loaded[each.role][1].signature, each, _EXTRA.size) for each in launches.steps]

    def bind(self, numbers: Numbers) -> Executable:
        device, (scratch_bytes, counter_bytes, own) = self._device, numbers
        steps = [_Step(device.hip, *each) for each in zip(self._functions, self.layouts, own, strict=True)]

        def launch(addresses: Addresses, scalars: Scalars, stream: int) -> None:
            with device.lock, device.current():
                holding = None
                if counter_bytes or (scratch_bytes and WORKSPACE not in addresses):
                    holding = device.workspaces.of(stream)
                    addresses = holding.completed(addresses, counter_bytes, scratch_bytes)
                for step in steps:
                    step.write(addresses, scalars)
                    step.launch(stream)
                if holding and holding.is_for_one_call:
                    holding.release()

        return launch
