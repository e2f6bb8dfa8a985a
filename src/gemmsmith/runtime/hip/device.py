"""One AMD GPU."""

import ctypes
import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from gemmsmith.backends import CompiledKernel
from gemmsmith.backends.amdgpu.registers.occupancy import groups_per_unit
from gemmsmith.errors import DeviceError
from gemmsmith.forking import fork_safe_lock
from gemmsmith.kernels import Launches
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime.arguments import Binder, numbers_of
from gemmsmith.runtime.device import Executable, KernelSource
from gemmsmith.runtime.gpu import Stream, staged
from gemmsmith.runtime.hip.executable import HipBinder
from gemmsmith.runtime.hip.library import CONSTANTS, PROPERTIES, PROPERTIES_BYTES, Hip, runtime
from gemmsmith.runtime.hip.stream import HipStream
from gemmsmith.runtime.hip.workspace import HipMemory
from gemmsmith.runtime.workspace import Workspaces
from gemmsmith.targets import TARGETS, AmdTarget, Target


def open_hip(index: int, target: Target | None = None) -> "HipDevice":
    """Open a card. With no `target` it gets its own, in the form that runs whether or not xnack and sramecc are on."""
    hip = runtime()
    if index >= (count := hip.get(ctypes.c_int, "hipGetDeviceCount")):
        raise DeviceError(f"there is no hip:{index}, since HIP sees {count} GPUs; `rocminfo` lists them")
    card = _card(hip, index)
    processor, *features = card.architecture.split(":")
    if processor not in TARGETS:
        known = ", ".join(name for name, each in TARGETS.items() if each.vendor == "amd")
        raise DeviceError(f"{card.name} is a {processor}, which is not a target; use device='emulator', or a {known}")
    target = target or TARGETS[processor]
    if not (isinstance(target, AmdTarget) and target.name == processor and set(target.features) <= set(features)):
        raise DeviceError(f"{card.name} is a {card.architecture}; use target='{processor}', or device='emulator'")
    return _device(card, target)


class _Card:
    """What every target on one GPU shares."""

    def __init__(self, hip: Hip, index: int) -> None:
        block = ctypes.create_string_buffer(PROPERTIES_BYTES)
        hip.call("hipGetDevicePropertiesR0600", block, index)
        found = {name: struct.unpack_from(code, block, offset)[0] for name, (offset, code) in PROPERTIES.items()}
        self.name, self.architecture = (found[key].split(b"\0")[0].decode() for key in ("name", "gcnArchName"))
        self.hip, self.index, self.units = hip, index, int(found["multiProcessorCount"])
        self.lock = fork_safe_lock()  # A call's launches share a workspace, so calls must not interleave.


class HipDevice:
    is_emulated = False

    def __init__(self, card: _Card, target: AmdTarget) -> None:
        self.hip, self.index, self.lock = card.hip, card.index, card.lock
        self.name, model, self._amd = f"hip:{card.index}", target.chip, target
        self.target: Target = target
        chiplets = max(1, round(model.chiplets * card.units / model.compute_units))  # A partition has fewer.
        self.chip = replace(model, name=card.name, compute_units=card.units, chiplets=min(chiplets, model.chiplets))
        self.workspaces = Workspaces(HipMemory(self.hip, self.current), self.lock)
        self._functions: dict[str, tuple[int, CompiledKernel]] = {}  # HIP may read a module's image at any time.

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self.hip.get(ctypes.c_int, "hipGetDevice")
        if before != self.index:
            self.hip.call("hipSetDevice", self.index)
        try:
            yield
        finally:
            if before != self.index:
                self.hip.call("hipSetDevice", before)

    def function(self, source: KernelSource) -> tuple[int, CompiledKernel]:
        if source.key not in self._functions:
            kernel = source.compile()
            with self.current(), self.hip.outside_capture():
                module = self.hip.handle("hipModuleLoadData", kernel.binary)
                function = self.hip.handle("hipModuleGetFunction", module, kernel.signature.name.encode())
            self._functions.setdefault(source.key, (function, kernel))
        return self._functions[source.key]

    def resident_groups(self, kernel: KernelSource) -> int:
        return groups_per_unit(self.function(kernel)[1], self._amd) * self.chip.compute_units

    def binder(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Binder:
        return HipBinder(self, kernels, launches)

    def bind(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Executable:
        binder = self.binder(kernels, launches)
        return binder.bind(numbers_of(launches, binder))

    @contextmanager
    def allocation(self, size: int) -> Iterator[int]:
        with self.current():
            address = self.hip.handle("hipMalloc", max(size, 1))
            try:
                yield address
            finally:
                self.hip.clean_up("hipFree", address)

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.current():
            self.hip.call("hipMemcpy", address, host_address, size, CONSTANTS["hipMemcpyHostToDevice"])

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.current():
            self.hip.call("hipMemcpy", host_address, address, size, CONSTANTS["hipMemcpyDeviceToHost"])

    def synchronize(self) -> None:
        with self.current():
            self.hip.call("hipDeviceSynchronize")

    def holding(self, arrays: Mapping[str, Array], written: Sequence[str]) -> AbstractContextManager[dict[str, int]]:
        return staged(self, arrays, written)

    def zero(self, address: int, size: int, stream: int) -> None:
        with self.current():
            self.hip.call("hipMemsetAsync", address, 0, size, stream)

    def write(self, address: int, data: Array) -> None:
        dense = data.copy()
        self.upload(address, dense.ctypes.data, dense.nbytes)
        self.synchronize()

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        with self.current(), ExitStack() as stack:
            stream = HipStream(self.hip, stack)
            with self.workspaces.owning(stream.handle):
                yield stream


_card, _device = functools.cache(_Card), functools.cache(HipDevice)
