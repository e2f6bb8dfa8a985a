"""The fast path: one pass over the arguments, and one lookup.

A key holds everything that lowering reads, so two calls with equal keys are served or refused alike.
Left out are the high bits of addresses and the exact values of the numbers, such as alpha, and the
routine checks those on every call. Arguments that cannot be keyed take the slow path, which refuses them.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.arithmetic import is_whole, traced
from gemmsmith.api.arrays.registry import READERS, find_library, is_traced_by_jax
from gemmsmith.api.dispatch.families import Families
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.encoded import Encoded, parts_of
from gemmsmith.api.epilogue.arguments import flattened
from gemmsmith.api.epilogue.routine import routine_type
from gemmsmith.api.epilogue.shortcut import fused_shortcut
from gemmsmith.api.lowering import with_arrays
from gemmsmith.api.options import NUMBERS, ROLES, SCALES, Arguments, Shortcut, given
from gemmsmith.api.prepacked import with_readable_orders
from gemmsmith.errors import Error, Unsupported
from gemmsmith.forking import fork_safe_lock
from gemmsmith.memo import Memo

SHORTCUTS_TRIED = 4
_UNKEYABLE = (Error, LookupError, TypeError, AttributeError, RuntimeError, OverflowError)
_CONVERTED = (*SCALES, "offsets")  # What `with_arrays` may replace.
_NUMBER_TYPES = frozenset(
    {int, float, complex, bool, *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number))}
)


def key_of(arguments: Arguments, addresses: dict[str, int]) -> tuple[Any, ...]:
    """Fill `addresses` on the way."""
    key: list[object] = [*arguments]
    for name, value in arguments.items():
        if value is None or type(value) is str:
            key.append(value)
        elif name in ROLES:
            addresses[ROLES[name]], facts = READERS[type(value)](value)
            key.append(facts)
        elif name in NUMBERS:
            key.append(_kind_of_number(value))
        elif name == "activation":  # A function is traced each time, since what it closes over may have changed.
            key.append(traced(value))
        else:
            key.append(_frozen(value))
    return tuple(key)


def _kind_of_number(value: Any) -> object:
    if type(value) in _NUMBER_TYPES:
        zero = value == 0 and repr(value)  # The two zeros are equal, but an epilogue can tell them apart.
        return type(value), zero, value == 1, is_whole(value)
    return tuple(map(_kind_of_number, value)) if isinstance(value, list | tuple) else _frozen(value)


def _frozen(value: Any) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Mapping):
        return dict, *((name, _frozen(item)) for name, item in value.items())
    return type(value), value


def _unwrapping(inner: Shortcut, names: frozenset[str]) -> Shortcut:
    """Return a shortcut for wrapped operands that come apart into these names."""

    def attempt(a: Any, b: Any, options: Any) -> Any:
        parts = parts_of(a, b)
        return inner(parts["a"], parts["b"], options | parts) if parts.keys() == names else None

    return attempt


class Routines:
    """The routines of the last `limit` kinds of call. Callers try `shortcuts` themselves, to save a call."""

    def __init__(self, limit: int) -> None:
        self.limit, self._lock, self._families = limit, fork_safe_lock(), Families(limit)
        self.known = Memo[Hashable, Routine](limit)
        self.shortcuts = Memo[Hashable, list[Shortcut]](limit)

    def forget_sizes(self) -> None:
        """Drop the routines, but keep what makes them quickly."""
        with self._lock:
            self.known.clear()
            self.shortcuts.clear()

    def clear(self) -> None:
        self._families.known.clear()
        self.forget_sizes()

    def call(self, arguments: Arguments, operands: Sequence[str], passed: Mapping[str, Any], label: Hashable) -> Any:
        """A kind of call that comes a second time gets a shortcut under `label`, which takes what was `passed`."""
        addresses: dict[str, int] = {}
        parts, whole = None, arguments
        if "epilogue" in arguments or "epilogue_args" in arguments:
            arguments = flattened(arguments)
        if isinstance(arguments["a"], Encoded) or isinstance(arguments["b"], Encoded):
            arguments = with_readable_orders(arguments)
            if "subscripts" in operands and any(isinstance(arguments[side], Encoded) for side in "ab"):
                raise Unsupported("einsum takes plain arrays; use matmul, or dequantize or decompress the operand")
            arguments = arguments | (parts := parts_of(arguments["a"], arguments["b"]))
        try:
            routine = self.known.get((operands, key := key_of(arguments, addresses)))
        except _UNKEYABLE:
            routine, key = None, ()
        if routine is None:
            if key and arguments.get("offsets") is None:  # Then `find` would convert nothing.
                return self._new(arguments, operands, key).launch(arguments, addresses)
            if not key and any(map(is_traced_by_jax, arguments.values())):
                from gemmsmith.api.jax.gradients import traced_product

                return traced_product(whole, operands)
            routine, arguments, addresses = self._find_flat(arguments, operands)
            return routine.launch(arguments, addresses)
        result = routine.launch(arguments, addresses)
        if routine.shortcuts_left > 0 and routine.library.name == "PyTorch":
            self._add_shortcut(routine, arguments, passed, label, parts)
        return result

    def _add_shortcut(
        self,
        routine: Routine,
        arguments: Arguments,
        passed: Mapping[str, Any],
        label: Hashable,
        parts: Arguments | None,
    ) -> None:
        from gemmsmith.api.dispatch.torch_shortcut import shortcut

        with self._lock:
            routine.shortcuts_left -= 1
            beside = {name: part for name, part in (parts or {}).items() if name not in ("a", "b")}
            make = functools.partial(shortcut, routine, arguments)
            options = {**passed, **beside}
            fused = arguments.get("epilogue")
            if made := fused_shortcut(fused, options, make) if fused else make(options):
                made = _unwrapping(made, frozenset(parts)) if parts else made
                self.shortcuts[label] = [made, *self.shortcuts.get(label, ())][:SHORTCUTS_TRIED]

    def find(self, arguments: Arguments, operands: Sequence[str]) -> tuple[Routine, Arguments, dict[str, int]]:
        """Find the routine by the slow path, and return it with the arguments as it takes them, and their addresses."""
        return self._find_flat(flattened(arguments), operands)

    def _find_flat(self, arguments: Arguments, operands: Sequence[str]) -> tuple[Routine, Arguments, dict[str, int]]:
        """Flattening them again would reorder the arguments, and file the routine where `call` never looks."""
        arguments = with_readable_orders(dict(arguments))
        arguments |= parts_of(arguments["a"], arguments["b"])
        if not arguments.keys().isdisjoint(_CONVERTED):
            arguments = with_arrays(arguments)
        for name, value in arguments.items():
            if value is not None and type(value) not in READERS and name in ROLES:
                find_library(value)  # The first array of its kind has no reader yet.
        addresses: dict[str, int] = {}
        try:
            routine = self.known.get((operands, key := key_of(arguments, addresses)))
        except _UNKEYABLE:
            routine = self.build(arguments, operands, None)
            spans = routine.lowered.spans
            addresses = {ROLES[name]: span.address for name, span in spans.items() if arguments.get(name) is not None}
        return routine or self._new(arguments, operands, key), arguments, addresses

    def _new(self, arguments: Arguments, operands: Sequence[str], key: tuple[Any, ...]) -> Routine:
        self.known[operands, key] = routine = self.build(arguments, operands, key)
        return routine

    def build(self, arguments: Arguments, operands: Sequence[str], key: tuple[Any, ...] | None) -> Routine:
        if key:
            return self._families.routine(arguments, operands, key)
        return routine_type(arguments)(given(arguments, operands))
