"""Assembly as a careless editor leaves it: seeded damage to real kernels, and instructions made up at random."""

import random
import re
from itertools import groupby

from emulator.snippets import finding, words

from gemmsmith.emulator.decoder import OPCODES

REGISTERS = "v0 v1 v1.h v255 a3 s0 s4 s105 m0 null vcc vcc_lo exec exec_lo scc ttmp9 -v1 |v1| -|s4| sext(v1) off"
TUPLES = "v[2:3] v[4:7] v[8:15] v[16:31] v[2:4] v[254:257] v[3:1] a[0:3] s[0:1] s[4:7] s[8:15] s[2:3] ttmp[4:7] v[]"
CONSTANTS = f"0 1 -1 -3 64 0xffff 0xffffffff -0x80000000 0x1ffffffffffffffff 1.0 -0.5 1.0e999 08 0x {'9' * 5000}"
MODIFIERS = (
    "offen lds clamp offset:4 offset:-1 offset: offset:x offset0:1 op_sel:[1,1,1] op_sel:[9] op_sel_hi:[0] neg_lo:[1,7]"
    " neg_hi:[1] mul:3 div:2 cbsz:1 abid:1 blgp:3 index_key:1 byte_sel:2 bitop3:0x96 quad_perm:[1,0] row_shl:1"
    " row_bcast:15 row_mirror dst_sel:BYTE_1 src0_sel:WORD_1 src1_sel:BYTE_0 th:TH_ATOMIC_RETURN glc sc0 scale_offset"
    " vmcnt(0) lgkmcnt(99) hwreg(HW_REG_MODE) offset:swizzle(SWAP,x) offset:swizzle(SWAP,99) sendmsg(X)"
)
NOISE = (
    f':: : , [ ] ( ) /* // ; " . \t \0 \f ٣ é \ufeff .amdhsa_kernel .amdgpu_metadata label: {"-" * 3000}v1 {"[" * 3000}'
)
WORDS = [word for kind in (REGISTERS, TUPLES, CONSTANTS, MODIFIERS, NOISE) for word in kind.split(" ")]
TARGETS = ("gfx900", "gfx908", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250")
FAMILIES = [list(family) for _, family in groupby(sorted(OPCODES), key=lambda opcode: opcode[:9])]
SIZES = ("4x4x1", "4x4x4", "16x16x4", "16x16x16", "16x16x32", "16x16x128", "32x32x2", "32x32x64", "32x16x128")


def damaged(text, seed):
    """One to three edits, each to a line or a word of one."""
    rng, lines = random.Random(seed), text.split("\n")
    for _ in range(rng.randint(1, 3)):
        directives = [index for index, line in enumerate(lines) if line.lstrip().startswith(".amd")]
        index = rng.choice(directives) if directives and rng.random() < 0.15 else rng.randrange(len(lines))
        line, other = lines[index], rng.choice(lines)
        word, edit = rng.choice(re.findall(r"[^\s,]+", line) or [""]), rng.randrange(8)
        new = rng.choice(WORDS if edit < 2 else [*other.replace(",", "").split(), ""])
        lines[index] = (
            line.replace(word, new, 1),
            f"{line.partition('//')[0]} {new}",
            line.replace(word, new, 1),
            re.sub(r"\d+", lambda number: str(rng.choice((0, int(number[0][:9]) + 1, 2**31, 2**40))), line, count=2),
            line[: rng.randrange(len(line) + 1)],
            "",
            other,
            f"{line}\n{line}",
        )[edit]
    return "\n".join(lines)


def _opcode(rng):
    if rng.random() < 0.8:
        return rng.choice(rng.choice(FAMILIES))
    kind = rng.choice(("mfma", "mfma_scale", "smfmac", "wmma", "wmma_scale", "wmma_scale16", "swmmac"))
    inputs = rng.choice(("f16", "f32", "f64", "xf32", "i8", "iu4", "fp8_bf8", "f8f6f4", "f4"))
    return f"v_{kind}_{rng.choice(('f32', 'i32', 'f16', 'f64', 'bf16f32'))}_{rng.choice(SIZES)}_{inputs}"


def made_up(seed):
    """Runs a known opcode on odd operands, and mends what the reports name, so that most get past the decoder.

    Returns the last report, or None.
    """
    rng, odd = random.Random(seed), f"{REGISTERS} {TUPLES} {CONSTANTS}".split()
    opcode, target, operands = _opcode(rng), rng.choice(TARGETS), rng.choices(odd, k=rng.randrange(4))
    tail = " ".join(rng.sample(MODIFIERS.split(), rng.choice((0, 0, 1, 2))))
    for _ in range(12):
        fault = finding(f"{opcode} {', '.join(operands)} {tail}", words(), target=target)
        if wrong := re.search(r"operand (\d) of .* be (\d+) (s|v)", str(fault)):
            first = rng.choice((0, 4))
            operands[min(int(wrong[1]), len(operands)) - 1] = f"{wrong[3]}[{first}:{first + int(wrong[2]) - 1}]"
        elif "needs more than" in str(fault):
            operands.append(rng.choice(odd))
        else:
            break
    return fault
