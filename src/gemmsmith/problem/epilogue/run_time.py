"""What a kernel leaves until run time about its epilogue's tensors, so that one kernel serves many calls.

    RunTimeChoices(optional=("bias",), other_types=(("bias", F16),), turning=("bias",))

With `bias=Tensor(F32, "m")`, that kernel skips a null bias, reads f16 if the argument "bias.type" is 1, and runs the
bias along N if the argument "turned" is 1. With both at 0 it is the kernel that the problem type states.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import DType
from gemmsmith.problem.epilogue.options import Epilogue
from gemmsmith.problem.tensor import MAX_ALIGN, Tensor

TURNED = "turned"
# The value with which each step changes nothing. Adding +0.0 would lose the sign of a zero. A gate has none.
NEUTRAL = {"scale_a": 1.0, "scale_b": 1.0, "scale_c": 1.0, "scale_d": 1.0, "alpha_vector": 1.0, "bias": -0.0}
MAY_BE_NULL = (*NEUTRAL, "gate", "aux")


def type_argument(name: str) -> str:
    return f"{name}.type"


class Form(NamedTuple):
    """One of the things that a tensor may be, and the arguments that say so."""

    tensor: Tensor
    arguments: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class RunTimeChoices:
    optional: tuple[str, ...] = ()  # A null address skips the step.
    other_types: tuple[tuple[str, DType], ...] = ()  # An input's name, and a further type that it may have.
    turning: tuple[str, ...] = ()  # Vectors that may run along the other axis, all together.

    @staticmethod
    def covering(epilogues: Sequence[Epilogue]) -> "RunTimeChoices":
        """Give the choices with which the first of these can stand for them all, and for any with fewer steps."""
        stated = epilogues[0].inputs
        found = [(name, each.inputs[name]) for each in epilogues for name in stated]
        steps = [name for name in stated if name != "aux"] + ["aux"] * ("aux" in epilogues[0].outputs)
        return RunTimeChoices(
            optional=tuple(name for name in steps if name in MAY_BE_NULL),
            other_types=tuple(dict.fromkeys((name, t.dtype) for name, t in found if t.dtype is not stated[name].dtype)),
            turning=tuple(dict.fromkeys(name for name, t in found if t.axes != stated[name].axes)),
        )

    def check(self, epilogue: Epilogue, *, by_pointers: bool) -> None:
        """A name that the epilogue lacks is passed over, since parts of the generator take steps out of it."""
        inputs = epilogue.inputs
        for name in epilogue.tensors.keys() & self.optional:
            if name not in MAY_BE_NULL or (name == "aux" and name in inputs):
                raise InvalidInput(f"{name} cannot be optional here; only scales, a bias, a gate and an aux output can")
            if by_pointers and len(epilogue.tensors[name].axes) == 2:
                raise InvalidInput(f"{name} is an array of pointers, which cannot be optional; use strided batches")
        for name in epilogue.tensors.keys() & {*self.turning, *dict(self.other_types)}:
            if name not in inputs or (name in self.turning and len(inputs[name].axes) != 1):
                raise InvalidInput(f"{name} is no input of this epilogue whose type or direction could change")

    @property
    def names(self) -> set[str]:
        return {*self.optional, *self.turning, *dict(self.other_types)}

    @property
    def arguments(self) -> tuple[str, ...]:
        typed = dict.fromkeys(type_argument(name) for name, _ in self.other_types)
        return (*typed, *(TURNED,) * bool(self.turning))

    def types_of(self, name: str, tensor: Tensor) -> list[DType]:
        """List them in the order of the argument that picks one."""
        return [tensor.dtype, *(dtype for own, dtype in self.other_types if own == name)]

    def forms(self, name: str, tensor: Tensor) -> Iterator[Form]:
        """Yield the stated form first. The others promise only the alignment of one element."""
        types = self.types_of(name, tensor)
        for index, dtype in enumerate(types):
            arguments = {type_argument(name): index} if len(types) > 1 else {}
            whole = min(MAX_ALIGN, tensor.whole_elements * dtype.bytes)
            own = replace(tensor, dtype=dtype, align=dtype.bytes, whole=whole) if index else tensor
            if name not in self.turning:
                yield Form(own, arguments)
                continue
            yield Form(own, {**arguments, TURNED: 0})
            turned = replace(own, axes="n" if own.axes == "m" else "m", align=dtype.bytes, whole=dtype.bytes)
            yield Form(turned, {**arguments, TURNED: 1})

    def settled(self, epilogue: Epilogue, arguments: Mapping[str, int], null: Collection[str] = ()) -> Epilogue:
        """Give the plain epilogue that a call with these arguments and null addresses computes."""
        steps: dict[str, Any] = dict.fromkeys(null)
        for name in (epilogue.tensors.keys() & self.names).difference(null):
            forms = self.forms(name, epilogue.tensors[name])
            steps[name] = next(
                form.tensor for form in forms if all(arguments.get(key, 0) == n for key, n in form.arguments.items())
            )
        return replace(epilogue, **steps)
