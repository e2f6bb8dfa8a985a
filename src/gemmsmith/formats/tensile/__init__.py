"""Tensile's and TensileLite's files: benchmark configs, library logic and the results CSV."""

from pathlib import Path

from gemmsmith.collector import paused_collector
from gemmsmith.errors import InvalidInput
from gemmsmith.formats.tensile.config import Config, Search, is_config, read_config
from gemmsmith.formats.tensile.document import load
from gemmsmith.formats.tensile.logic import Logic, read_logic


def read_file(path: Path) -> Config | Logic:
    with paused_collector():
        if (document := load(path)) is None:
            raise InvalidInput(f"{path} is empty; name a Tensile config or a logic file")
        return read_config(document) if is_config(document) else read_logic(path, document)


__all__ = ["Config", "Logic", "Search", "read_file"]
