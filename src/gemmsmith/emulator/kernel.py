"""A program decoded for its chip, with every check that needs no run."""

from dataclasses import dataclass, replace

from gemmsmith.emulator import hazards
from gemmsmith.emulator.banks import with_banks
from gemmsmith.emulator.chips import Chip, chip_named
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import Decoder
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.gcn3 import in_gfx9_terms
from gemmsmith.emulator.instructions import semantics_of
from gemmsmith.emulator.parser import Instruction, Program
from gemmsmith.emulator.registers import ACCUMULATORS, BANK, BANKED, SCALARS, VCC, Register, first_name
from gemmsmith.emulator.steps import Step

_THREAD_ID_REGISTERS = 3
_USER_REGISTERS = 32
_REQUIRED_MODES = {"float_round_mode_32": 0, "float_round_mode_16_64": 0, "float_denorm_mode_16_64": 3}


@dataclass(frozen=True)
class Kernel:
    chip: Chip
    lanes: int
    descriptor: dict[str, int]
    steps: list[Step]
    labels: dict[str, int]
    vector_registers: int
    first_vector: int  # Where v0 is.


def _allocation(chip: Chip, descriptor: dict[str, int], first_vector: int) -> int:
    """Return the registers that the descriptor asks for."""
    total = descriptor["next_free_vgpr"]
    vectors = min(total, descriptor.get("accum_offset", total))
    accumulators = {0: 0, 1: total}.get(chip.cdna, total - vectors)
    if total > {0: 1024 if chip.generation == 12.5 else 256, 1: 256}.get(chip.cdna, 512):
        raise Fault("bad descriptor", f"the chip does not have {total} vector registers for a wave")
    scalars = min(VCC, descriptor.get("next_free_sgpr", 0)) if chip.generation <= 9 else VCC  # Later waves get all.
    files: tuple[tuple[str, int, int], ...] = (
        ("s", 0, scalars),
        ("s", VCC, SCALARS - VCC),
        ("v", ACCUMULATORS, min(accumulators, BANK)),
    )
    files += (("v", first_vector, vectors if first_vector else min(vectors, BANK)),)
    return sum(Register(file, first, max(size, 0)).bits for file, first, size in files)


def _check_alignment(chip: Chip, inst: Instruction) -> None:
    for operand in inst.operands:
        if isinstance(operand, Register) and operand.size > 1:
            if operand.first < BANK < operand.first + operand.size:
                raise Fault("bad operand", f"the registers from {first_name(operand.bits)} run past v{BANK - 1}")
            align = (2 if operand.size == 2 else 4) if operand.file == "s" else 1 + chip.even_tuples
            if operand.first % align and not inst.opcode.endswith("tr_b6"):
                detail = f"the registers from {first_name(operand.bits)} must start at a multiple of {align}"
                raise Fault("truncated field", detail)


def _paired(first: Step, second: Step) -> Step:
    """Both halves of a dual-issue pair read before either writes."""
    if not all(half.opcode.startswith("v_dual_") and half.writes >> SCALARS for half in (first, second)):
        raise Fault("bad operand", "only two v_dual_ instructions with vector results can be joined by ::")
    run_first, run_second, number = first.run, second.run, first.writes.bit_length() - 1

    def run(c: Cohort) -> None:
        row = c.row(number)
        old = row.copy()
        run_first(c)
        new, row[...] = row.copy(), old
        run_second(c)
        row[...] = new

    first.run, first.reads, first.writes = run, first.reads | second.reads, first.writes | second.writes
    return first


def _step(inst: Instruction, chip: Chip, lanes: int, flushes: bool) -> Step:
    if chip.generation == 8:
        inst = in_gfx9_terms(inst)
    opcode, semantics = semantics_of(inst.opcode)
    _check_alignment(chip, inst)
    decoder = Decoder(inst, opcode, chip, lanes, flushes)
    step = decoder.finish(semantics(decoder))
    step.reach = hazards.reach(chip, step)
    return _paired(step, _step(inst.partner, chip, lanes, flushes)) if inst.partner else step


def decode(program: Program) -> Kernel:
    (name, *features), descriptor = program.target.split(":"), program.descriptor
    chip = chip_named(name)
    if program.is_hand_written:
        chip = replace(chip, forwards_masks=True, forgives_addresses=True, replays="xnack+" in features)
    elif chip.has_xnack and "xnack-" not in features:  # With neither sign, it must run both ways.
        chip = replace(chip, replays=True)
    if chip.generation == 12.5 and program.is_after_llvm_22:
        chip = replace(chip, quick_narrow_wmma=True)
    lanes = 32 if descriptor.get("wavefront_size32", chip.generation > 9) else 64
    if (lanes == 32 and chip.generation <= 9) or (lanes == 64 and chip.generation == 12.5):
        raise Fault("bad descriptor", f"{name} has no waves of {lanes}")
    for name, value in _REQUIRED_MODES.items():
        if descriptor.get(name, value) != value:
            raise Fault("unsupported", f"the emulator has only .amdhsa_{name} {value}")
    is_banked = chip.generation == 12.5 and (
        descriptor["next_free_vgpr"] > BANK or any(inst.opcode == "s_set_vgpr_msb" for inst in program.instructions)
    )
    first_vector = BANKED if is_banked else 0
    preloaded = descriptor.get("user_sgpr_kernarg_preload_length", 0)
    if (count := max(descriptor.get("user_sgpr_count", 0), preloaded)) > _USER_REGISTERS:
        raise Fault("bad descriptor", f"a wave starts with at most {_USER_REGISTERS} user registers, not {count}")
    allocation = _allocation(chip, descriptor, first_vector)
    flushes = descriptor.get("float_denorm_mode_32", 0) != 3
    steps, used = [], 0
    for inst in with_banks(program) if is_banked else program.instructions:
        try:
            place = inst.line, inst.following  # A macro puts several instructions on one line.
            key = (place, inst.operands, inst.partner and inst.partner.operands) if is_banked else place
            if key not in program.decoded:
                program.decoded[key] = _step(inst, chip, lanes, flushes)
            steps.append(step := program.decoded[key])
            used |= step.reads | step.writes
            if beyond := used & ~allocation:
                raise Fault("register beyond the descriptor", f"the descriptor does not allocate {first_name(beyond)}")
            if step.label and step.label not in program.labels:
                raise Fault("unknown label", step.label)
        except Fault as fault:
            fault.line = inst.line
            raise
    vector_registers = max(first_vector + _THREAD_ID_REGISTERS, used.bit_length() - SCALARS)
    return Kernel(chip, lanes, descriptor, steps, program.labels, vector_registers, first_vector)
