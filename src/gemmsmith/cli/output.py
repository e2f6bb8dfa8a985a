"""What every command shares. It imports nothing of the generator, so that a command loads only what it uses."""

import json
from typing import Annotated, Any

import typer
from typer import Option

JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
TargetFlag = Annotated[str | None, Option("--target", help="By default the GPU that is present, else gfx942.")]
DeviceFlag = Annotated[str | None, Option("--device", help="cuda, cuda:N, hip, hip:N or emulator.")]


def finish(as_json: bool, record: dict[str, Any], text: str, *, passed: bool = True) -> None:
    """Print a command's result in the form that was asked for, and exit with status 1 if a check failed."""
    print(json.dumps(record, indent=2) if as_json else text)
    if not passed:
        raise typer.Exit(1)
