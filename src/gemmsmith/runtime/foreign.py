"""Kernels that were written elsewhere, as assembly or as code objects, made ready for the emulator.

Plain assembly goes straight to the emulator's parser. Anything with macros, symbols, raw words or computed jumps is
assembled and disassembled by LLVM. To keep the user's lines, each one is first given a label:

    gemmsmith.line.7: V_MAGIC_DIV 2, v0, s4, s5, s6

The labels' addresses then say from which line each instruction came.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import yaml

from gemmsmith import emulator
from gemmsmith.backends.amdgpu.assembler import assemble, link, object_file
from gemmsmith.backends.amdgpu.disassembler import disassemble
from gemmsmith.collector import paused_collector
from gemmsmith.emulator.code_object import MAGIC
from gemmsmith.emulator.parser import without_comments
from gemmsmith.errors import InvalidInput, ToolError, unknown
from gemmsmith.targets import AmdTarget, target_named

MAX_FILE_BYTES = 2**30  # A library's code object holds thousands of kernels.
_BUNDLES = (b"CCOB", b"__CLANG_OFFLOAD_BUNDLE__")
_LABEL = "gemmsmith.line."
_NEEDS_LLVM = re.compile(r"^\s*(?:\.(?:macro|set|equ|rept|irpc?|if\w*|long)\b|s_(?:get|set|swap)_?pc|\w+\s*=)", re.M)
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_METADATA = re.compile(r"^[ \t]*\.amdgpu_metadata\b(.*?)^[ \t]*\.end_amdgpu_metadata", re.M | re.S)
_TARGET = re.compile(r"^\s*\.amdgcn_target.*?(gfx[\w:+-]+)", re.M)
_OPENS = re.compile(r"\s*\.(?:macro|rept|irpc?|amdhsa_kernel)\b")
_CLOSES = re.compile(r"\s*\.(?:endm|endmacro|endr|end_amdhsa_kernel)\b")
_CONDITION = re.compile(r"\s*\.(?:if|else|endif)")
_ASSEMBLER_ERROR = re.compile(r"(?:\.s:(\d+):\d+: )?error: (.*)")
_INSTANTIATION = re.compile(r"\.s:(\d+):\d+: note: while in macro")


@dataclass(frozen=True)
class ForeignKernel:
    """`program` makes what the emulator runs, and raises `emulator.Fault` for code that it cannot."""

    name: str
    target: AmdTarget
    metadata: dict[str, Any]  # The whole document that describes it.
    program: Callable[[], emulator.Program]
    lines_are_addresses: bool = False


def read_foreign(path: Path, section: str, name: str | None = None) -> ForeignKernel | None:
    """Return None unless the kernel's metadata has this `section`. `name` picks a kernel of a code object."""
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_FILE_BYTES + 1))
        if content.startswith(_BUNDLES):
            raise InvalidInput("it is an offload bundle; take the code object out with clang-offload-bundler")
        if section.encode() not in content:
            return None
        if len(content) > MAX_FILE_BYTES:
            raise InvalidInput(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if content.startswith(MAGIC):
            kernel = from_code_object(content, name)
        else:
            kernel = from_assembly(content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n"))
        if name not in (None, kernel.name):
            raise unknown("kernel", name, [kernel.name])
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except InvalidInput as error:
        raise InvalidInput(f"cannot use {path}: {error}") from error
    return kernel if section in kernel.metadata else None


def check_assembles(text: str, target: AmdTarget) -> None:
    _assembled(assemble, text, target)


def from_assembly(text: str) -> ForeignKernel:
    block, target_id = _METADATA.search(text), _TARGET.search(text)
    if not (block and target_id):
        raise InvalidInput("it lacks .amdgcn_target or an .amdgpu_metadata block")
    try:
        metadata = yaml.load("\n" * text.count("\n", 0, block.start()) + block[1], _YAML)
    except yaml.YAMLError as error:
        raise InvalidInput(f"its metadata is not valid YAML: {' '.join(str(error).split())}") from error
    target, names = _amd_target(target_id[1]), _names_in(metadata)
    if len(names) != 1:
        raise InvalidInput(f"its metadata lists {len(names)} kernels; put each in its own file")

    def program() -> emulator.Program:
        with paused_collector():
            code = without_comments(text)
            if _NEEDS_LLVM.search(code):
                return _through_llvm(code, target)
            check_assembles(text, target)
            return emulator.parse(text)

    return ForeignKernel(names[0], target, metadata, program)


def from_code_object(content: bytes, name: str | None) -> ForeignKernel:
    """Reports on it give an instruction's address where they would give its line."""
    try:
        code_object = emulator.CodeObject(content)
        documents = [msgpack.unpackb(note) for note in code_object.metadata_notes()]
        target, names = _amd_target(code_object.target), code_object.kernels
    except (emulator.Fault, ValueError) as error:
        raise InvalidInput(str(error)) from error
    if name is None and len(names) != 1:
        raise InvalidInput(f"it holds {len(names)} kernels; name one with --kernel")
    if name is not None and name not in names:
        raise unknown("kernel", name, names)
    chosen = name or names[0]
    if (metadata := next((each for each in documents if chosen in _names_in(each)), None)) is None:
        raise InvalidInput(f"it has no metadata for {chosen}")
    return ForeignKernel(chosen, target, metadata, lambda: _listed(content, chosen, lambda address: address), True)


def _amd_target(name: str) -> AmdTarget:
    target = target_named(name)
    assert isinstance(target, AmdTarget)
    return target


def _names_in(metadata: Any) -> list[str]:
    kernels = metadata.get("amdhsa.kernels") if isinstance(metadata, dict) else None
    if not (isinstance(kernels, list) and all(isinstance(kernel, dict) for kernel in kernels)):
        raise InvalidInput("its metadata has no list of amdhsa.kernels")
    return [str(kernel.get(".name")) for kernel in kernels]


def _assembled(step: Callable[[str, AmdTarget], bytes], text: str, target: AmdTarget) -> bytes:
    """Turn the assembler's first error into a report on the user's line."""
    try:
        return step(text, target)
    except ToolError as error:
        if not (report := _ASSEMBLER_ERROR.search(str(error))):
            raise
        line = report[1] or next(iter(_INSTANTIATION.findall(str(error))), 0)
        raise emulator.Fault("refused by the assembler", report[2], int(line)) from error


def _labelled(code: str) -> Iterator[str]:
    """Yield each line, with a label wherever one would be defined just once."""
    depth = 0
    for number, line in enumerate(code.split("\n"), 1):
        opens = bool(_OPENS.match(line))
        is_plain = line.strip() and not depth and not _CONDITION.match(line)
        yield f"{_LABEL}{number}: {line}" if is_plain else line
        depth += opens - bool(_CLOSES.match(line))


def _through_llvm(code: str, target: AmdTarget) -> emulator.Program:
    unlinked = _assembled(object_file, "\n".join(_labelled(code)), target)
    relocatable = emulator.CodeObject(unlinked)
    if len(relocatable.kernels) != 1:
        raise emulator.Fault("no kernel", "the text needs one .amdhsa_kernel descriptor, and a label of its name")
    name = relocatable.kernels[0]
    entry = relocatable.symbols[name]
    starts = sorted(
        (symbol.address - entry.address, int(label.removeprefix(_LABEL)))
        for label, symbol in relocatable.symbols.items()
        if label.startswith(_LABEL) and symbol.section == entry.section
    )
    offsets = [offset for offset, _ in starts]
    linked = link(unlinked, "--discard-all")  # The disassembler would search all those labels for each branch.
    first = emulator.CodeObject(linked).symbols[name].address
    return _listed(linked, name, lambda address: starts[bisect_right(offsets, address - first) - 1][1])


def _listed(content: bytes, name: str, line_of: Callable[[int], int]) -> emulator.Program:
    code_object = emulator.CodeObject(content)
    descriptor = code_object.descriptor(name)
    lanes = 32 if descriptor["wavefront_size32"] else 64
    listing = disassemble(content, code_object.target.partition(":")[0], code_object.extent(name), lanes)
    return emulator.parse_listing(listing, code_object.target, descriptor, line_of)
