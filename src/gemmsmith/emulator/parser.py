"""Assembly text, as a compiler or `llvm-objdump --symbolize-operands` prints it, to instructions and a descriptor."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.registers import ACCUMULATORS, EXEC, NAMED, TTMP, VCC, Register

Operand = Register | int | float | str

_TOKEN = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^\s,])+")
_REGISTER = re.compile(r"(s|v|a|acc|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])(?:\.([lh]))?")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]+|0|[1-9]\d*)")
_FLOAT = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")
_WRAPPED = re.compile(r"(neg|abs|sext|lit|lit64)\((.*)\)")
_MODIFIER = re.compile(r"(\w+)(?::(.*)|\((.*)\))?")
_LABEL = re.compile(r"(?:[0-9a-f]+ )?<?([\w.$]+)>?:\s*(.*)")
_ENCODING = re.compile(r"(?:_e32|_e64)?(?:_dpp|_sdwa)?$")
_METADATA = re.compile(r"^[ \t]*\.amdgpu_metadata\b.*?(?:\.end_amdgpu_metadata|\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|(?://|;)[^\n]*", re.DOTALL)
_CLUSTER = re.compile(r"\.cluster_dims[\"']?\s*:([-\s\d,\[\]]*)")
_WIDEST_OPERAND = 32  # On gfx1250 an operand may run on into the next bank.
_DATA = re.compile(r"\.(inst|byte|short|word|long|int|quad|fill|zero|space)\b")
_LONGEST_STATEMENT, _LONGEST_WORD = 1000, 200
_BANNER = re.compile(r"Disassembly of section|.*file format elf64-amdgpu|\.\.\.$")


class Instruction(NamedTuple):
    line: int
    opcode: str
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]
    partner: "Instruction | None" = None  # The second half of a dual-issue pair.
    following: int | None = None  # The address of the next instruction, if this one was disassembled.


@dataclass(frozen=True, eq=False)
class Program:
    target: str
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]
    cluster: int | None = None  # The work-groups in a cluster, if the metadata fixes that.
    is_after_llvm_22: bool = False  # Later versions spell the target as amdgpu12.50-, not amdgcn-.
    is_hand_written: bool = False  # It is held to what AMD's own kernels rely on, not to LLVM's more cautious rules.
    code: bytes = field(default=b"", repr=False)  # If disassembled. A kernel may read it, to prefetch it.
    entry: int = 0  # The instruction at which a wave starts.
    decoded: dict[Any, Any] = field(default_factory=dict, repr=False)  # Steps, once it has been launched.

    def without(self, line: int) -> "Program":
        """Return the same program, less the instruction on `line`."""
        index = [inst.line for inst in self.instructions].index(line)
        labels = {name: place - (place > index) for name, place in self.labels.items()}
        return replace(self, instructions=self.instructions[:index] + self.instructions[index + 1 :], labels=labels)


@lru_cache(maxsize=8192)
def _operand(text: str) -> Operand | None:
    if match := _REGISTER.fullmatch(text):
        first = int(match[2] or match[3])
        size = int(match[4] or first) - first + 1
        file, base, count = {"s": ("s", 0, VCC), "t": ("s", TTMP, 16), "v": ("v", 0, 256)}.get(
            text[0], ("v", ACCUMULATORS, 256)
        )
        if size < 1 or first >= count or first + size > count + _WIDEST_OPERAND * (text[0] == "v"):
            raise Fault("bad operand", f"there is no register {text}")
        return Register(file, base + first, size, "lh".index(match[5]) if match[5] else None)
    if text in ("vcc", "exec"):
        return Register("s", VCC if text == "vcc" else EXEC, 2)
    if text.removeprefix("src_") in NAMED:
        return Register("s", NAMED[text.removeprefix("src_")])
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if match := _WRAPPED.fullmatch(text):
        return _changed(match[2], {"neg": "-", "abs": "|", "sext": "x"}.get(match[1], ""))
    if text[0] in "-|":
        return _changed(text[1:] if text[0] == "-" else text.strip("|"), text[0])
    return text if text == "off" else None


def _changed(text: str, change: str) -> Operand:
    inner = _operand(text) if text else None
    if isinstance(inner, Register):
        return inner._replace(changes=inner.changes + change)
    if isinstance(inner, float):
        return {"-": -inner, "|": abs(inner)}.get(change, inner)
    if isinstance(inner, int) and not change:
        return inner
    raise Fault("bad operand", f"cannot read {change}{text}")


def read_instruction(line: int, text: str) -> Instruction:
    text, _, second = text.partition("::")
    opcode, *tokens = _TOKEN.findall(text) or [text]
    operands, modifiers = list[Operand](), dict[str, str]()
    for token in tokens:
        if len(token) > _LONGEST_WORD:
            raise Fault("bad operand", f"cannot read {token[:20]}..., which has over {_LONGEST_WORD} characters")
        if token in ("|", "&"):
            continue
        if "branch" in opcode:
            operands.append(token)
        elif (operand := _operand(token)) is not None:
            operands.append(operand)
        elif match := _MODIFIER.fullmatch(token):
            modifiers[match[1]] = match[2] or match[3] or ""
        else:
            raise Fault("bad operand", f"cannot read {token}")
    if "::" in second:
        raise Fault("bad operand", "dual issue joins two instructions, no more")
    partner = read_instruction(line, second) if second else None
    return Instruction(line, _ENCODING.sub("", opcode, count=1), tuple(operands), modifiers, partner)


def _blank(match: re.Match[str]) -> str:
    if match[0].startswith("/*") and not match[0].endswith("*/"):
        raise Fault("bad text", "this /* has no */", match.string.count("\n", 0, match.start()) + 1)
    return "\n" * match[0].count("\n")


def _statement(program: Program, line: int, text: str) -> None:
    if match := _LABEL.match(text):
        if match[1] in program.labels:
            raise Fault("bad text", f"the label {match[1]} is defined twice")
        program.labels[match[1]], text = len(program.instructions), match[2]
    if match := re.fullmatch(r"\.amdhsa_(\w+)\s+(.*)", text):
        if match[1] == "kernel" and "next_free_vgpr" in program.descriptor:
            raise Fault("several kernels", "the emulator takes one kernel at a time; put each in its own file")
        if match[1] not in ("kernel", "inst_pref_size"):  # The second may be an expression, and changes no result.
            if len(match[2]) > _LONGEST_WORD or not _INTEGER.fullmatch(match[2]) or not 0 <= int(match[2], 0) < 2**32:
                raise Fault("bad descriptor", f".amdhsa_{match[1]} must be a plain number of up to 32 bits")
            program.descriptor[match[1]] = int(match[2], 0)
    elif re.match(r"\.(macro|rept|irp|if|include)", text):
        raise Fault("unsupported", f"{text.split()[0]} is not expanded; give the assembler's own listing instead")
    elif text and not text.startswith("."):
        if len(text) > _LONGEST_STATEMENT or not text.isascii():
            raise Fault("bad text", f"an instruction must be ASCII, and at most {_LONGEST_STATEMENT} characters long")
        program.instructions.append(read_instruction(line, text))


def _cluster(source: str) -> int | None:
    if not (match := _CLUSTER.search(source)):
        return None
    sizes = re.findall(r"\d+", match[1])
    if sizes[1:] != ["1", "1"] or len(sizes[0]) > 2:
        line = source.count("\n", 0, match.start()) + 1
        raise Fault("unsupported", "the grid has one dimension, so .cluster_dims must be [n, 1, 1]", line)
    return int(sizes[0])


def without_comments(source: str) -> str:
    """Blank the comments and the metadata, and keep every line in its place."""
    return _METADATA.sub(_blank, _COMMENT.sub(_blank, source.removeprefix("\ufeff")))


def parse(source: str) -> Program:
    source = _COMMENT.sub(_blank, source.removeprefix("\ufeff"))
    program = Program("", [], {}, {}, _cluster(source))
    source = _METADATA.sub(_blank, source)
    data_line = 0  # Of raw data in the current section.
    for line, raw in enumerate(source.split("\n"), 1):
        if not (text := raw.strip()) or _BANNER.match(text):
            continue
        if match := re.match(r"\.amdgcn_target.*(gfx[\w:+-]+)", text):
            program = replace(program, target=match[1], is_after_llvm_22='"amdgpu' in text)
        count = len(program.instructions)
        try:
            _statement(program, line, text)
        except Fault as fault:
            fault.line = line
            raise
        if data_line and len(program.instructions) > count:
            raise Fault("unsupported", "the emulator cannot run raw data; write it as instructions", data_line)
        if text[0] == ".":
            data_line = line if _DATA.match(text) else 0 if text.startswith((".section", ".text")) else data_line
    if "next_free_vgpr" not in program.descriptor or not program.instructions:
        raise Fault("no kernel", "the text needs instructions and an .amdhsa_kernel descriptor")
    return program
