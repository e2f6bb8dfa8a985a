"""`gemmsmith convert`: Tensile's logic files to a tuned library, and back."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.cli.output import JsonFlag, finish
from gemmsmith.errors import InvalidInput
from gemmsmith.selection import is_library
from gemmsmith.tuning.build.convert import entries_to_export, export_library, import_logic


def convert(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Logic files, or one tuned library.")],
    output: Annotated[Path, Option("-o", "--output", help="The library to add to, or the folder for logic files.")],
    target: Annotated[str | None, Option(help="Import for this chip, or export only its entries.")] = None,
    as_json: JsonFlag = False,
    hipblaslt: Annotated[bool, Option("--hipblaslt", help="Export kernels too, for hipBLASLt's build.")] = False,
    cu_count: Annotated[
        int | None, Option(min=1, max=1023, help="With --hipblaslt: file the logic under cards of this size.")
    ] = None,
) -> None:
    """Import Tensile logic files into a tuned library, or export a tuned library as logic files.

    Example: gemmsmith convert aquavanjaram_*.yaml -o mi300.json
    """
    if cu_count and not hipblaslt:
        raise InvalidInput("--cu-count goes with --hipblaslt; add that, or drop it")
    if hipblaslt:
        from gemmsmith.tuning.hipblaslt.export import export_to_hipblaslt  # It brings the generator.

        if len(files) != 1 or not is_library(files[0]):
            raise InvalidInput(
                "--hipblaslt exports one tuned library; make it with `gemmsmith tune`, and name it alone"
            )
        export = export_to_hipblaslt(entries_to_export(files[0], target), output, cu_count)
        finish(as_json, export.record(), export.text())
    elif not any(map(is_library, files)):
        outcome = import_logic(files, output, target)
        finish(as_json, outcome.record(), outcome.text(output))
    elif len(files) == 1:
        logic = export_library(files[0], output, target)
        finish(as_json, logic.record(), logic.text())
    else:
        raise InvalidInput("a tuned library is exported by itself; name it alone, or only logic files")
