"""A repeated call on PyTorch tensors, without building its key.

Reading a tensor's shape, strides, type, device and flags takes eight trips from Python. The guard that
`torch.compile` uses compares all of them, for every tensor of a call, in one. A shortcut only ever
launches or declines: whatever it does not recognise goes the general way, and is served or refused there.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from gemmsmith.api.arrays.libraries import LOW_BITS
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.epilogue.routine import FusedRoutine
from gemmsmith.api.options import OUTPUTS, ROLES, Arguments, Shortcut
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.solution import Solution

_IMMUTABLE = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, Solution)
_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)  # It is private, so a release may lack it.


def shortcut(routine: Routine, arguments: Arguments, passed: Mapping[str, Any]) -> Shortcut | None:
    """Make a shortcut for calls like this one, which supply a, b and the names in `passed`, and change nothing else."""
    arrays = [name for name, value in arguments.items() if name in ROLES and value is not None]
    supplied, kept = [name for name in arrays if name in passed], [n for n in arrays[2:] if n not in passed]
    settings = [(name, value) for name, value in passed.items() if name not in arrays]
    names = ["a", "b", *supplied, *kept]
    examples = [arguments[name] for name in names]
    if not (
        _Guards
        and all(type(value) in _IMMUTABLE for _, value in settings)
        and all(arguments[name] is passed[name] for name in supplied)
        and all(type(tensor) in routine.library.plain_types for tensor in examples)
        and len(set(map(id, examples))) == len(examples)  # The guard declines a tensor that comes twice.
        and math.gcd(MAX_ALIGN, *map(torch.Tensor.data_ptr, examples)) == MAX_ALIGN
        and all(map(torch.Tensor.data_ptr, examples))
    ):
        return None
    matches = _Guards(
        *examples,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in examples],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in examples],
    ).check
    requires_grad = any(tensor.requires_grad for tensor in examples)
    is_grad_enabled = torch.is_grad_enabled
    constants, roles = [arguments[name] for name in kept], [ROLES[name] for name in names]
    written = [position for position, name in enumerate(names) if name in OUTPUTS]
    scalars = routine.scalars(arguments)
    allocate, check_overlap = routine.allocate, routine.check_overlap
    run, stream = (routine.run, routine.stream) if routine.stream else (routine.run_host_arrays, int)
    data_ptr, gcd, mark_written = torch.Tensor.data_ptr, math.gcd, torch._C._increment_version
    fused = routine if isinstance(routine, FusedRoutine) else None
    last: tuple[list[int], dict[str, int]] = [], {}

    def attempt(a: Any, b: Any, options: Any) -> Any:
        nonlocal last
        tensors = [a, b]
        for name in supplied:
            tensors.append(options[name])
        tensors += constants
        if not matches(*tensors) or (requires_grad and is_grad_enabled()):
            return None
        for name, value in settings:
            if (now := options[name]) is not value and (type(now) is not type(value) or now != value):
                return None
        pointers, (before, addresses) = [*map(data_ptr, tensors)], last
        if pointers != before:
            if gcd(MAX_ALIGN, *pointers) != MAX_ALIGN or 0 in pointers:
                return None
            addresses = dict(zip(roles, pointers))  # noqa: B905  (A keyword argument costs 0.2 us.)
            if written:
                check_overlap(addresses)
            last = pointers, addresses
        if allocate:
            result, address = allocate()
            run({**addresses, "d": address}, scalars, stream())
        elif fused:
            fused.allocate_results(results := dict(options), addresses := dict(addresses))
            run(addresses, scalars, stream())
            result = fused.result(results)
        else:
            result = options["out"]
            run(addresses, scalars, stream())
        for position in written:
            mark_written((tensors[position],))
        return result

    # The two commonest calls are the same steps unrolled, which saves a quarter of their time in Python.
    def attempt_bare(a: Any, b: Any, options: Any) -> Any:
        if not matches(a, b) or (requires_grad and is_grad_enabled()):
            return None
        first, second = a.data_ptr(), b.data_ptr()
        if (first | second) & LOW_BITS or not (first and second):
            return None
        result, address = allocate()  # type: ignore[misc]
        run({"a": first, "b": second, "d": address}, scalars, stream())
        return result

    def attempt_same_memory(a: Any, b: Any, options: Any) -> Any:
        out, (before, addresses) = options["out"], last
        if not matches(a, b, out) or (requires_grad and is_grad_enabled()):
            return None
        if [data_ptr(a), data_ptr(b), data_ptr(out)] != before:
            return attempt(a, b, options)
        run(addresses, scalars, stream())
        mark_written((out,))
        return out

    unrolled = {("a", "b"): attempt_bare, ("a", "b", "out"): attempt_same_memory}
    return attempt if settings or fused else unrolled.get(tuple(names), attempt)
