"""What only gfx1250 needs: several banks of vector registers."""

import re
import subprocess

import pytest

from gemmsmith.backends.amdgpu.assembler import llvm_tool
from gemmsmith.kernels import MAIN
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E2M1, F32
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.host import check, sample_call

ONE_WAVE = {"loop": "cooperative", "workers_m": 1, "workers_n": 1}


def compiled(problem, **fixed):
    prepared = prepare(problem, open_device("gfx1250", "emulator"), fixed={**ONE_WAVE, **fixed})
    assert not check(prepared, sample_call(problem))
    return prepared.kernels[MAIN].compile()


def high_registers(text):
    return re.findall(r"/\*(v\[?[\d:]+\]?)\*/", text)


@pytest.mark.parametrize("buffers", [True, False])
def test_a_wave_can_have_more_than_256_registers(buffers):
    """LLVM follows the mode through the text too, and says which register each field then means."""
    problem = dense_problem(130, 120, 70, BF16, out_dtype=F32, epilogue=Epilogue(c=Tensor(F32, "mn")))
    kernel = compiled(problem, tile_m=128, tile_n=112, tile_k=32, buffer_load=buffers, buffer_store=buffers)
    assert kernel.registers > 512
    command = [*llvm_tool("clang"), "-cc1as", "-triple", "amdgcn-amd-amdhsa", "-target-cpu", "gfx1250", "-filetype", "asm"]
    reprinted = subprocess.run([*command, "-"], input=kernel.source, capture_output=True, text=True, check=True).stdout
    assert high_registers(reprinted) == high_registers(kernel.source) != []


def test_scales_stay_in_the_first_bank():
    kernel = compiled(dense_problem(100, 90, 300, E2M1, scaling="mx"), tile_m=96, tile_n=96, tile_k=128)
    multiplies = [line for line in kernel.source.splitlines() if "v_wmma_scale" in line]
    assert kernel.registers > 256
    assert multiplies and not any(high_registers("".join(line.split(",")[4:])) for line in multiplies)
