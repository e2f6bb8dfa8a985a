"""From the IR to source text, and from that to a binary, for each vendor."""

from gemmsmith.backends import amdgpu, ptx
from gemmsmith.backends.compiled import CompiledKernel
from gemmsmith.ir import Kernel
from gemmsmith.targets import AmdTarget, Target


def compile_kernel(kernel: Kernel, target: Target) -> CompiledKernel:
    return (
        amdgpu.compile_kernel(kernel, target) if isinstance(target, AmdTarget) else ptx.compile_kernel(kernel, target)
    )


def suffixes(target: Target) -> tuple[str, str]:
    """Return the suffixes of the source file and of the binary."""
    return (".s", ".hsaco") if isinstance(target, AmdTarget) else (".ptx", ".cubin")


__all__ = ["CompiledKernel", "compile_kernel", "suffixes"]
