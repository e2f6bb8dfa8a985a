"""A launch's arguments, apart from its addresses, as a tuple of numbers and the layout that gives them their places.

Launches that differ only in their sizes share a layout. A formula can then give their numbers directly.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gemmsmith.ir import Signature
from gemmsmith.kernels import Launch, Launches, Ref, TensorMap
from gemmsmith.runtime.device import PARAM_FORMATS, Executable, Scalars

MapNumbers = tuple[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int, int]
# The work-groups, the plain arguments, each pointer's offset from its tensor, and the descriptors.
StepNumbers = tuple[int, tuple[Any, ...], tuple[int, ...], tuple[MapNumbers, ...]]
Numbers = tuple[int, int, tuple[StepNumbers, ...]]  # The bytes of scratch and of counters, and the launches.

write_pointer = struct.Struct("<Q").pack_into


def _map_numbers(each: TensorMap) -> MapNumbers:
    shape = each.extents, each.strides, each.box
    return each.element_bytes, each.swizzle_bytes, *shape, each.promotion_bytes, each.base.offset


class ArgumentLayout:
    """Where one kernel's arguments lie in a buffer, if they begin at `start`."""

    def __init__(self, signature: Signature, launch: Launch, start: int = 0) -> None:
        self.role, self.signature = launch.role, signature
        self.pointers: list[tuple[str, int]] = []  # The tensor's name, and the place.
        self.maps: list[tuple[str, int]] = []
        self._plain: dict[str, tuple[int, Callable[..., None], int]] = {}  # The index, the writer and the place.
        self._params = sorted(signature.params, key=lambda param: param.offset)
        codes, end = [f"<{start}x"], 0
        for param in self._params:
            argument, place = launch.arguments.get(param.name), start + param.offset
            if isinstance(argument, TensorMap):
                self.maps.append((argument.base.name, place))
            elif isinstance(argument, Ref):
                self.pointers.append((argument.name, place))
            else:
                self._plain[param.name] = len(self._plain), struct.Struct(PARAM_FORMATS[param.type]).pack_into, place
                codes.append(f"{param.offset - end}x{PARAM_FORMATS[param.type][1:]}")
                end = param.offset + param.size
        self.pack = struct.Struct("".join(codes) + f"{signature.param_bytes - end}x").pack

    def numbers(self, launch: Launch) -> StepNumbers:
        """An argument that the launch lacks is one of the scalars, which each call writes."""
        arguments = [launch.arguments.get(param.name, 0) for param in self._params]
        return (
            launch.groups,
            tuple(each for each in arguments if not isinstance(each, Ref | TensorMap)),
            tuple(each.offset for each in arguments if isinstance(each, Ref)),
            tuple(_map_numbers(each) for each in arguments if isinstance(each, TensorMap)),
        )

    def write_scalars(self, buffer: bytearray, plain: Sequence[Any], scalars: Scalars, before: Scalars) -> None:
        """An argument that only the scalars `before` overrode, such as K, gets its own value back."""
        for name in (*scalars, *before):
            if found := self._plain.get(name):
                index, write, place = found
                write(buffer, place, scalars.get(name, plain[index]))


class Binder(Protocol):
    """Loaded kernels and the layouts of their launches."""

    @property
    def layouts(self) -> Sequence[ArgumentLayout]: ...

    def bind(self, numbers: Numbers) -> Executable: ...


def numbers_of(launches: Launches, binder: Binder) -> Numbers:
    steps = tuple(layout.numbers(step) for layout, step in zip(binder.layouts, launches.steps, strict=True))
    return launches.workspace_bytes, launches.counter_bytes, steps
