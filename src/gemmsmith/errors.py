"""Every failure that gemmsmith raises. A message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of all gemmsmith failures."""


class InvalidInput(Error, ValueError):
    """The request contradicts itself or names something that does not exist."""


class Unsupported(Error):
    """The request makes sense, but this solution or target cannot serve it."""


class ToolError(Error):
    """An assembler, a package or a folder that the work needs is missing or failed."""


class MissingExtra(ToolError, ImportError):
    """An optional package that this part of gemmsmith needs is not installed."""


class DeviceError(Error):
    """The driver refused a call, or the emulator caught a kernel misbehaving."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InvalidInput:
    """Return the error for a misspelt name: unknown type 'bf61'; did you mean 'bf16'?"""
    choices = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.0)
    hint = f"; did you mean {choices[nearest[0]]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(choices.values())}" if len(choices) <= 24 else ""
    return InvalidInput(f"unknown {kind} {name!r}{hint}{listing}")
