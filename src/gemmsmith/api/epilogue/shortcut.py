"""A repeated call with an epilogue function, without looking for its trace.

Its options are put in the flat form by the names that the earlier call had. An ordinary shortcut then checks the
arrays and numbers, so all that is checked here is what steers the trace: the function, and its other keywords.
"""

from collections.abc import Callable, Mapping
from typing import Any

from gemmsmith.api.epilogue.arguments import Fused, argument_of
from gemmsmith.api.epilogue.identity import Changeable, identity_of
from gemmsmith.api.options import Arguments, Shortcut


def fused_shortcut(fused: Fused, example: Arguments, make: Callable[[Arguments], Shortcut | None]) -> Shortcut | None:
    """Return a shortcut for options like the `example`, round the one that `make` gives for their flat form."""
    keywords = example.get("epilogue_args") or {}
    labels, count = frozenset(keywords), len(fused.trace.results)
    inputs = [(label, name) for label, name in fused.names.items() if label in labels]
    outputs = [argument_of(result) for result in fused.trace.results]
    steering = [label for label in keywords if label not in fused.names]
    if not dict(fused.parameters).keys().isdisjoint(steering):  # No guard would see its shape, which may count.
        return None
    # The two zeros compare as equal, and only their identities tell them apart.
    steering += [label for label, value in keywords.items() if type(value) is float and not value]
    try:
        identities = [identity_of(each) for each in (example.get("epilogue"), *map(keywords.get, steering))]
    except Changeable:
        return None

    def flatten(options: Mapping[str, Any]) -> Arguments | None:
        flat = dict(options)
        function, keywords, out = flat.pop("epilogue", None), flat.pop("epilogue_args", {}), flat.pop("out", None)
        out = out if type(out) is tuple else (None,) * count if out is None else (out,)
        if type(keywords) is not dict or keywords.keys() != labels or len(out) != count:
            return None
        try:
            if [identity_of(each) for each in (function, *map(keywords.get, steering))] != identities:
                return None
        except Changeable:
            return None
        for label, name in inputs:
            flat[name] = keywords[label]
        flat.update(zip(outputs, out))  # noqa: B905  (A keyword argument costs 0.2 us.)
        return flat

    if (first := flatten(example)) is None or not (inner := make(first)):
        return None

    def attempt(a: Any, b: Any, options: Any) -> Any:
        flat = flatten(options)
        return None if flat is None else inner(a, b, flat)

    return attempt
