"""Binding the decoding kernel by itself, for low-bit weights that are wanted as a plain matrix."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from gemmsmith.kernels import Argument, Launch, Launches, Ref
from gemmsmith.kernels.auxiliary.decode import build_decoder, decoding_blocks
from gemmsmith.kernels.description import tensor_arguments
from gemmsmith.problem import Problem, Strides
from gemmsmith.runtime.cache import cached_source
from gemmsmith.runtime.device import Device, Executable

_ROLE = "decode"


def bind_decoder(problem: Problem, strides: Mapping[str, Strides], device: Device) -> Executable:
    """The result writes the problem's B, transposed, over its A, whose rows are padded to whole vectors."""
    target = device.target
    key = f"{target.id} {_ROLE} {problem.type!r}"
    source = cached_source(key, target, functools.partial(build_decoder, problem.type, target))
    arguments: dict[str, Argument] = {**problem.sizes}
    for name, steps in strides.items():
        arguments |= tensor_arguments(name, Ref(name), steps)
    arguments |= tensor_arguments("packed", Ref("a"), replace(strides["a"], n=strides["a"].m))
    step = Launch(_ROLE, decoding_blocks("b").groups(problem.sizes) * problem.batch, arguments)
    return device.bind({_ROLE: source}, Launches((step,) if step.groups else (), 0, 0))
