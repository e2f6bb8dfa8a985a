"""The calls with which a kernel that leaves its epilogue's choices to run time is checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gemmsmith.problem import ProblemType, Strides
from gemmsmith.runtime import Device, Prepared
from gemmsmith.runtime.device import Addresses, Scalars
from gemmsmith.runtime.host import HostCall
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.solution import Solution


@dataclass(frozen=True)
class Variant:
    """One setting of a kernel's run-time choices. The default is the epilogue as its problem type states it."""

    arguments: tuple[tuple[str, int], ...] = ()
    null: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "".join([*(f", {name} {value}" for name, value in self.arguments), *(f", no {n}" for n in self.null)])

    def settled(self, general: ProblemType) -> ProblemType:
        """Give the plain type of what the kernel then computes."""
        if not general.run_time:
            return general
        epilogue = general.run_time.settled(general.epilogue, dict(self.arguments), self.null)
        return replace(general, epilogue=epilogue, run_time=None)

    def prepare(self, general: ProblemType, call: HostCall, device: Device, solution: Solution) -> Prepared:
        """Prepares the general kernel for a call of the settled type."""
        if not general.run_time:
            return prepare_solution(call.problem, device, solution, call.strides)
        strides: Mapping[str, Strides] = {**dict.fromkeys(self.null, Strides()), **call.strides}
        prepared = prepare_solution(replace(call.problem, type=general), device, solution, strides)
        chosen = {**dict.fromkeys(general.run_time.arguments, 0), **dict(self.arguments)}

        def run(addresses: Addresses, scalars: Scalars, stream: int) -> None:
            prepared.run({**addresses, **dict.fromkeys(self.null, 0)}, {**scalars, **chosen}, stream)

        return replace(prepared, run=run)


def other_variants(general: ProblemType) -> Iterator[Variant]:
    """Yield every other form of each tensor, and then each half of the optional ones as null, and all of them."""
    if not (choices := general.run_time):
        return
    forms = (form for name, tensor in general.epilogue.inputs.items() for form in choices.forms(name, tensor))
    yield from dict.fromkeys(Variant(tuple(form.arguments.items())) for form in forms if any(form.arguments.values()))
    optional = choices.optional
    yield from (Variant(null=null) for null in dict.fromkeys((optional[::2], optional[1::2], optional)) if null)
