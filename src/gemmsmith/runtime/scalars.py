"""The numbers that may change from call to call, such as alpha, as kernels take them."""

from collections.abc import Mapping

from gemmsmith.problem import ProblemType


def scalar_arguments(problem_type: ProblemType, scalars: Mapping[str, complex]) -> dict[str, float]:
    """Return the scalars as kernels take them. With alpha at zero K counts as zero, so that A and B are never read."""
    convert = round if problem_type.compute_type.kind == "int" else float
    indices = ("activation", "seed", *(problem_type.run_time.arguments if problem_type.run_time else ()))
    arguments: dict[str, float] = {name: int(scalars.get(name, 0).real) for name in indices}
    for name in problem_type.epilogue.scalars:
        arguments |= {name: convert(scalars[name].real), f"{name}.imag": float(scalars[name].imag)}
    return {**arguments, "k": 0} if problem_type.epilogue.alpha and scalars["alpha"] == 0 else arguments
