"""Launching kernels that are no product, such as a quantiser, on a GPU's arrays or on the host's."""

from collections.abc import Collection, Mapping

from gemmsmith.api.arrays.libraries import Library
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.runtime.device import Addresses, Device, Executable, Scalars


class BoundKernels:
    """The launches for arrays with these spans, which the kernels know by name. It holds no array."""

    def __init__(
        self, run: Executable, device: Device, library: Library, spans: Mapping[str, Span], written: Collection[str]
    ) -> None:
        self.run, self.device, self._spans, self._written = run, device, spans, written
        self.place = next(iter(spans.values())).place
        self.stream = None if self.place == HOST else library.stream(self.place)

    def run_host_arrays(self, addresses: Addresses, scalars: Scalars, stream: int) -> None:
        arrays = {name: self._spans[name].at(address) for name, address in addresses.items()}
        with self.device.holding(arrays, [name for name in arrays if name in self._written]) as held:
            self.run(held, scalars, stream)

    def launch(self, addresses: Addresses) -> None:
        """Queue them on the library's current stream. On host arrays, wait for them too."""
        if self.stream:
            self.run(addresses, {}, self.stream())
        else:
            self.run_host_arrays(addresses, {}, 0)
