"""One product's kernels as files: a source and a binary for each, and NAME.json, which says how to launch them.

In the JSON a launch's argument is a number, {"name": tensor, "offset": bytes} for an address, or a
copy-engine descriptor, which has a "base". Those that are missing come from "scalars".
"""

import json
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gemmsmith.backends import CompiledKernel, suffixes
from gemmsmith.errors import Error, InvalidInput, ToolError
from gemmsmith.ir import Signature
from gemmsmith.kernels import MAIN, Argument, Launch, Launches, Ref, TensorMap, program_name
from gemmsmith.problem import Problem
from gemmsmith.problem.records import from_record, to_record
from gemmsmith.runtime.device import KernelSource, packed_arguments
from gemmsmith.runtime.host import sample_scalars
from gemmsmith.runtime.prepared import Prepared
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.targets import Target, target_named

FORMAT = "gemmsmith-launch"
VERSION = 1
MAX_FILE_BYTES = 64 * 2**20
MAX_ARGUMENT_BYTES = 2**16


def write_bundle(
    folder: Path, prepared: Prepared, scalars: Mapping[str, complex] | None = None, name: str | None = None
) -> list[Path]:
    """The main source comes first and NAME.json last. Nothing is replaced until every file has been written."""
    return write_files(folder, bundle_files(prepared, scalars, name or program_name(prepared.geometry)))


def bundle_files(prepared: Prepared, scalars: Mapping[str, complex] | None, name: str) -> dict[str, bytes]:
    target = prepared.device.target
    files: dict[str, bytes] = {}
    kernels, signatures = {}, {}
    for role in sorted(prepared.kernels, key=lambda role: role != MAIN):
        kernel = prepared.kernels[role].compile()
        stem = name if role == MAIN else f"{name}_{role}"
        source, binary = (stem + suffix for suffix in suffixes(target))
        files |= {source: kernel.source.encode(), binary: kernel.binary}
        signatures[role] = kernel.signature
        kernels[role] = {"source": source, "binary": binary, "signature": to_record(kernel.signature)}
    problem, launches = prepared.problem, prepared.launches
    description = {
        "format": FORMAT,
        "version": VERSION,
        "target": target.id,
        "problem": to_record(problem),
        "solution": to_record(prepared.solution),
        "scalars": _scalar_record(problem, {**sample_scalars(), **(scalars or {})}),
        "workspace_bytes": launches.workspace_bytes,
        "counter_bytes": launches.counter_bytes,
        "kernels": kernels,
        "launches": [_launch_record(step, signatures[step.role]) for step in launches.steps],
    }
    files[f"{name}.json"] = (json.dumps(description, indent=1) + "\n").encode()
    return files


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            for name, content in files.items():
                Path(drafts, name).write_bytes(content)
            return [Path(drafts, name).replace(folder / name) for name in files]
    except OSError as error:
        raise ToolError(f"cannot write to {folder}: {error.strerror}; choose another folder") from error


def _scalar_record(problem: Problem, scalars: Mapping[str, complex]) -> dict[str, float]:
    return {name: value for name, value in scalar_arguments(problem.type, scalars).items() if name != "k"}


def _launch_record(step: Launch, signature: Signature) -> dict[str, Any]:
    names = [param.name for param in signature.params if param.name in step.arguments]
    return {"kernel": step.role, "groups": step.groups, "arguments": {n: to_record(step.arguments[n]) for n in names}}


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """The sources as they now are on disk, edited or not."""

    target: Target
    problem: Problem
    scalars: dict[str, complex]
    files: dict[str, Path]
    named_role: str  # Of the file that was asked for.
    kernels: dict[str, KernelSource]
    launches: Launches


def read_bundle(source: Path) -> Bundle:
    """`source` is NAME.json, or any of the sources that it lists."""
    _read(source)
    stems = [source.stem.rsplit("_", cuts)[0] for cuts in range(3)]  # A companion is NAME_finish or NAME_pack_a.
    path = next((path for stem in stems if (path := source.with_name(f"{stem}.json")).exists()), None)
    if path is None:
        raise InvalidInput(f"{source.stem}.json is not beside {source}; copy the one that `gemmsmith generate` wrote")
    try:
        record = json.loads(_read(path))
        if record["format"] != FORMAT or record["version"] > VERSION:
            raise InvalidInput("it has a format that this release cannot read")
        if source != path and source.suffix not in suffixes(target_named(record["target"]))[:1]:
            raise InvalidInput(f"{source.name} is not a kernel's source")
        return _bundle(record, path, source)
    except (
        Error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
        struct.error,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(f"cannot use {path}: {cause}; write it again with `gemmsmith generate`") from error


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInput(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, which no kernel is; name another file")
    return content


def _bundle(record: dict[str, Any], path: Path, asked: Path) -> Bundle:
    target = target_named(record["target"])
    problem = from_record(Problem, record["problem"])
    files = {role: path.with_name(facts["source"]) for role, facts in record["kernels"].items()}
    if asked.stem == path.stem and asked != path:  # A copy of the pair under a new name runs the copy.
        files[MAIN] = asked
    elif asked not in (path, *files.values()):
        raise InvalidInput(f"it does not list {asked.name}, and there is no {asked.stem}.json")
    signatures = {role: from_record(Signature, facts["signature"]) for role, facts in record["kernels"].items()}
    if any(signature.param_bytes > MAX_ARGUMENT_BYTES for signature in signatures.values()):
        raise InvalidInput(f"a kernel's arguments take over {MAX_ARGUMENT_BYTES} bytes")
    steps = tuple(
        Launch(step["kernel"], _count(step["groups"]), {n: _argument(v) for n, v in step["arguments"].items()})
        for step in record["launches"]
    )
    numbers = record["scalars"]
    scalars = {name: complex(value, numbers.get(f"{name}.imag", 0)) for name, value in numbers.items()}
    scalars = {name: value if value.imag else value.real for name, value in scalars.items()}
    for step in steps if target.vendor == "amd" else ():  # Every parameter has a value that fits it.
        values = {name: 0 if isinstance(value, Ref) else value for name, value in step.arguments.items()}
        packed_arguments(signatures[step.role], {**values, **scalar_arguments(problem.type, scalars)})  # type: ignore[dict-item]
    return Bundle(
        target=target,
        problem=problem,
        scalars=scalars,
        files=files,
        named_role=next((role for role, file in files.items() if file == asked), MAIN),
        kernels={role: _edited(files[role], signature) for role, signature in signatures.items()},
        launches=Launches(steps, _count(record["workspace_bytes"]), _count(record["counter_bytes"])),
    )


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**40:
        raise InvalidInput(f"{value!r:.40} is not a count")
    return value


def _argument(record: Any) -> Argument:
    if not isinstance(record, dict):
        return record  # type: ignore[no-any-return]
    return from_record(TensorMap, record) if "base" in record else from_record(Ref, record)


def _edited(path: Path, signature: Signature) -> KernelSource:
    try:
        kernel = CompiledKernel(signature=signature, source=_read(path).decode("utf-8-sig"), binary=b"", registers=0)
    except UnicodeDecodeError:
        raise InvalidInput(f"{path.name} is not UTF-8 text") from None

    def build() -> NoReturn:
        raise InvalidInput(f"{path} is assembly text, which the IR interpreter cannot run")

    return KernelSource(str(path), build, lambda: kernel)
