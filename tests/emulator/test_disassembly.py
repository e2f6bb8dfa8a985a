"""What the assembler encoded does what the text says: the code object, disassembled, gives the same bits."""

import shutil
import subprocess

import pytest
from emulator.generated_products import generated

from gemmsmith import emulator

OBJDUMP = shutil.which("llvm-objdump-22")
pytestmark = pytest.mark.skipif(not OBJDUMP, reason="needs Debian's llvm-22")


def disassembled(path, name, target):
    def dump(*options):
        return subprocess.run([OBJDUMP, *options, path], capture_output=True, text=True, check=True).stdout

    code, descriptor = dump("-d", "--symbolize-operands"), dump("-D", f"--disassemble-symbols={name}.kd")
    # The disassembler leaves the count of user registers out. It is bits 1 to 5 of the descriptor's byte 52.
    fourth_row = dump("-s", "-j", ".rodata").splitlines()[-1].split()
    descriptor += f".amdhsa_user_sgpr_count {bytes.fromhex(fourth_row[2])[0] >> 1 & 31}"
    return f'.amdgcn_target "amdgcn-amd-amdhsa--{target}"\n{code}\n{descriptor}'


@pytest.mark.parametrize(
    "target", ["gfx900", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250"]
)
def test_the_code_object_gives_the_same_result_as_the_text(target, tmp_path):
    case = generated(target, 40, 24, 88, tile_m=32, tile_n=32, tile_k=32)
    (path := tmp_path / "kernel.hsaco").write_bytes(case.compiled.binary)
    result = case.expected[0][1]
    blank = result.copy()
    assert not case.mistakes()
    from_text = result.tobytes()
    result[...] = blank
    assert not case.mistakes(emulator.parse(disassembled(path, case.compiled.signature.name, target)))
    assert result.tobytes() == from_text != blank.tobytes()
