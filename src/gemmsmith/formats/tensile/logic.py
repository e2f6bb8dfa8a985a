"""A library-logic file: one problem type on one chip, its solutions, and the sizes at which each won."""

import difflib
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.formats.tensile.adjustments import EMULATED_NOTE, HAND_WRITTEN, HAND_WRITTEN_NOTE
from gemmsmith.formats.tensile.architectures import architecture_in, target_for
from gemmsmith.formats.tensile.document import Map, line_of, shown
from gemmsmith.formats.tensile.problem_type import KEYS, LITE_KEYS, TensileType, read_type
from gemmsmith.formats.tensile.size import IndexedSize, Size
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.solution.tensile.names import checked_value, subsumed_names
from gemmsmith.solution.tensile.policy import OLDER_NAMES, overridden_names
from gemmsmith.solution.tensile.table import NAMES
from gemmsmith.targets import Target

OUR_KEY = "Gemmsmith"  # What an exported file holds that Tensile has no name for.

_WITHOUT_TABLES = ("FreeSize", "Prediction", "EmbeddingSimilarity")  # A model chooses among their solutions.
_LITE_TYPES = ("Equality", "GridBased", "Range", *_WITHOUT_TABLES)
_DISTANCES = ("Euclidean", "Manhattan", "Ratio", "JSD", "Random")
_COLUMNS = {2: "m", 3: "n", 0: "batch", 1: "k"}
# What Tensile works out from the parameters, and works out again when it loads the file.
_DERIVED = re.compile(
    r"_.*|[a-z].*|.*(Metadata|MXS[AB]|Name(Min)?)|Assigned.*|L[SV][CP][AB]|Lds(Num|Offset|Bytes|Align).*|Num(?!ElementsPerB"
    r"|LoadsCoal).*|MI(Input|Output|Reg|WaveTile[AB]).*|MatrixInst(B[MN]?|[KMN])|(MacroTile|ThreadTile|SubGroup)[AB]|"
    r"(ThreadTile|SubGroup)[01]|Packed.*|Guarantee.*|Loop(Iters|Unroll)|LocalWriteUseSgpr[AB]|Enable.*|No(Lds|Tail).*|"
    r"Solution.*|ProblemType|Valid|CUCount|GlobalWriteVectorWidth|InternalSupportParams|WorkspaceCheck|ULSGRO.*|Kernel|"
    r"LocalSplitUReuseLDS|StoreSwapAddr|UseDotInstruction|Ideals|Fp16Alt.*|CUOccupancy|MathClocks.*|NonDTLTailLoop.*|"
    r"MfmaInitCVgprs|UseGeneralizedNLCOne.*|ForceUnrollSubIter|Use.*32XEmulation|CustomKernel|" + OUR_KEY
)
# The same in a problem type. Each new tensor, such as MXSB, brings its own.
_DERIVED_OF_TYPE = re.compile(r"(Index|Indices|NumIndic|TLU|Tensor[01]|Tile[AB01]|TileMXS).*")
_OLD_SPELLINGS = ("SuppresssNoLoadLoop",)  # Tensile's own.

_CHOSEN = ("DirectToVgprSparseMetadata", "LdsPadMetadata", "LdsPadMXSA", "LdsPadMXSB")  # Even so.


@dataclass(frozen=True, kw_only=True)
class Logic:
    path: Path
    architecture: str | None
    library_type: str
    type: TensileType
    entry: Map  # The problem type as the file has it.
    solutions: dict[int, Map]  # By SolutionIndex.
    table: list[tuple[Size, int]]
    parameter_names: frozenset[str]
    notes: tuple[str, ...]

    @property
    def subsumed(self) -> list[str]:
        moves = any(entry.get("TDMInst") for entry in self.solutions.values())
        overridden = {name for entry in self.solutions.values() for name in overridden_names(entry)}
        return sorted({*subsumed_names(dict.fromkeys(self.parameter_names) | {"TDMInst": moves}), *overridden})

    def target(self) -> Target:
        if not self.architecture:
            raise Unsupported("the file names no chip; name one with --target")
        return target_for(self.architecture)

    def parameters(self, index: int) -> dict[str, Any]:
        """Raise `Unsupported` for a value that has no counterpart."""
        entry = self.solutions[index]
        try:
            return {
                name: checked_value(name, value)
                for name, value in entry.items()
                if name in self.parameter_names and value not in (None, "")
            }
        except InvalidInput as error:
            raise Unsupported(str(error)) from error


def read_logic(path: Path, document: Any) -> Logic:
    top = document if isinstance(document, Map) else _from_list(path, document)
    library, place = _size_table(top) if top is document else (top.section("Library"), [7])
    entry, named = top.section("ProblemType"), top.get("LibraryType")
    library_type = (library.get("distance") or "Euclidean") if named in ("Matching", None) else named
    if library_type not in (*_LITE_TYPES, *_DISTANCES):
        raise top.error(unknown("library type", shown(library_type).strip("'"), (*_LITE_TYPES, *_DISTANCES)))
    if not entry:
        raise top.error("this is neither a Tensile config nor a logic file: it has no problem type")
    tensile_type = read_type(entry, "classic" if LITE_KEYS.isdisjoint(entry) else "lite")
    tensile_type = replace(
        tensile_type, options=tensile_type.options | {key: True for key in top if str(key).startswith("Fp16AltImpl")}
    )
    stated = [key for key in entry if not _DERIVED_OF_TYPE.fullmatch(str(key))]
    if strange := [key for key in _strangers(entry, {*KEYS, OUR_KEY}, stated) if entry[key]]:
        tensile_type = replace(
            tensile_type,
            refusal=tensile_type.refusal or f"the problem type sets {shown(strange[0])}, which is not known",
        )
    solutions = _indexed(top)
    names, unknown_names = _parameter_names(solutions.values())
    chip = top.get("ArchitectureName")
    chips = [chip.get("Architecture") if isinstance(chip, Map) else chip, top.get("ScheduleName")]
    return Logic(
        path=path,
        architecture=next(filter(None, map(architecture_in, chips)), None),
        library_type=library_type,
        type=tensile_type,
        entry=entry,
        solutions=solutions,
        table=[]
        if tensile_type.refusal or library_type in _WITHOUT_TABLES
        else list(_rows(library, library_type, tensile_type, solutions, place)),
        parameter_names=frozenset(names),
        notes=tuple(_notes(solutions.values(), unknown_names)),
    )


def _size_table(top: Map) -> tuple[Map, list[int]]:
    """Return the map form's `Library`, and where its table is among the keys and values of each map on the way."""
    library = top.section("Library")
    if "table" in library:
        return library, [2 * list(top).index("Library") + 1, 2 * list(library).index("table") + 1]
    if "ExactLogic" not in top:
        return library, []
    library.update(indexOrder=top.get("IndexOrder"), table=top["ExactLogic"])  # TensileLite keeps them at the top.
    return library, [2 * list(top).index("ExactLogic") + 1]


def _notes(solutions: Collection[Map], unknown_names: list[str]) -> Iterator[str]:
    if unknown_names:
        yield f"unknown names in solutions, taken to be derived and not applied: {', '.join(unknown_names)}"
    kernels = filter(None, (entry.get(key) for entry in solutions for key in HAND_WRITTEN))
    if any(not (isinstance(kernel, Map) and kernel.get("generated")) for kernel in kernels):
        yield HAND_WRITTEN_NOTE
    if any(entry.get("UseF32XEmulation") for entry in solutions):
        yield EMULATED_NOTE


def _from_list(path: Path, items: Any) -> Map:
    """Return the usual form, under the keys of the other."""
    if not isinstance(items, list) or len(items) < 9 or not isinstance(items[0], Map):
        raise InvalidInput(
            f"{path}, line 1: this is neither a Tensile config, which is a map with BenchmarkProblems, "
            "nor a whole logic file, which is a list of at least nine items"
        )
    top, library = Map(path, items[0].line), Map(path, items[0].line)
    top.update(ScheduleName=items[1], ArchitectureName=items[2], ProblemType=items[4], Solutions=items[5])
    library.update(indexOrder=items[6], table=items[7])
    top["Library"] = library
    for word in items[11:14]:
        if word in ("Fp16AltImpl", "Fp16AltImplRound"):
            top[word] = True
        elif isinstance(word, Map):
            top["DefaultSolution"] = word
        elif word:
            top.setdefault("LibraryType", word)
    return top


def _indexed(top: Map) -> dict[int, Map]:
    """Return the solutions by SolutionIndex. Merged files repeat those, and are then numbered by position."""
    entries, shared = top.maps("Solutions"), top.section("DefaultSolution")
    for entry in entries:
        stated = set(entry)
        for newer, older in OLDER_NAMES.items():  # Either spelling of a setting overrides the default's other one.
            stated.update(older if newer in entry else [newer] if entry.keys() & older else [])
        entry.update({name: value for name, value in shared.items() if name not in stated})
    numbers = [entry.integer("SolutionIndex", position) for position, entry in enumerate(entries)]
    return dict(zip(numbers, entries, strict=True) if len(set(numbers)) == len(numbers) else enumerate(entries))


def _strangers(entry: Map, known: Collection[str], among: Collection[Any] | None = None) -> list[Any]:
    """Each version of Tensile stores further names. One that is nearly a known name that is absent is a misspelling."""
    strangers = [key for key in (entry if among is None else among) if key not in known]
    absent = [name for name in known if name not in entry]
    for key in strangers[:200]:
        near = difflib.get_close_matches(str(key), absent, n=1, cutoff=0.8) if key not in _OLD_SPELLINGS else []
        if near and abs(len(near[0]) - len(str(key))) <= 1 and _differences(near[0], str(key)) <= 2:
            raise entry.error(f"unknown name {shown(key)}; did you mean {near[0]!r}?", key)
    return strangers


def _differences(known: str, found: str) -> int:
    """Letters dropped or added. A name with an operand's letter after it is a newer form, not a slip."""
    if found[:-1] == known and found[-1] in "AB":
        return len(found)
    return sum(line[0] != " " for line in difflib.ndiff(known, found))


def _parameter_names(solutions: Collection[Map]) -> tuple[set[str], list[str]]:
    seen: set[Any] = set()
    strangers: list[Any] = []
    for entry in solutions:
        if new := entry.keys() - seen:
            seen |= new
            if len(strangers) < 200:
                strangers += _strangers(entry, NAMES, [key for key in new if not _DERIVED.fullmatch(str(key))])
    names = {name for name in seen if name in NAMES and (name in _CHOSEN or not _DERIVED.fullmatch(name))}
    return names.difference(HAND_WRITTEN), sorted(
        str(key) if str(key).isidentifier() else shown(key) for key in strangers[:200]
    )


def _rows(
    library: Map, library_type: str, tensile_type: TensileType, solutions: Collection[int], place: list[int]
) -> Iterator[tuple[Size, int]]:
    labels = library.listed("indexOrder")
    order = [_COLUMNS[label] for label in labels] if _is_permutation(labels) else ["m", "n", "batch", "k"]
    m, n, k, batch = (order.index(axis) for axis in ("m", "n", "k", "batch"))
    has_ranges = library_type == "Range"
    indices, multiple = tensile_type.indices, tensile_type.k_multiple
    is_product, count = indices.is_product, indices.count
    numbers = _row_numbering(library, solutions)
    for number, row in enumerate(library.listed("table")):
        try:
            key, (index, *_) = row
            for point in _points(key) if has_ranges else (key,):
                sizes = (point[m], point[n], point[k], point[batch]) if is_product and count == 4 else point[:count]
                if list(map(type, sizes)) != [int] * count or min(sizes) < 0 or max(sizes) > MAX_SIZE:
                    raise ValueError
                if is_product:
                    yield Size(sizes[0], sizes[1], round_up(sizes[2], multiple), *sizes[3:]), numbers[index]
                else:
                    yield IndexedSize.made(indices, sizes, tensile_type.constant_strides), numbers[index]
        except (ValueError, TypeError, LookupError, InvalidInput):
            library.line = line_of(library.path, [*place, number])
            raise library.error(
                f"row {number + 1} of the size table is {shown(row)}; "
                f"a row is [[{'M, N, batch, K' if is_product else 'the size of each index'}], "
                "[the index of one of the file's solutions, speed]]"
            ) from None


def _row_numbering(library: Map, solutions: Collection[int]) -> dict[int, int]:
    """Return the solution that each number in the table stands for.

    Tensile takes a number for a position in the list, whatever the SolutionIndex there. If a number lies past the
    list's end, someone has removed solutions, and only their SolutionIndex can be meant.
    """
    by_position = dict(enumerate(solutions))
    with suppress(TypeError, LookupError):  # `_rows` names a damaged row.
        if any(row[1][0] not in by_position for row in library.listed("table")):
            return {index: index for index in solutions}
    return by_position


def _is_permutation(labels: list[Any]) -> bool:
    return len(labels) == 4 and all(label in labels for label in _COLUMNS)


def _points(bounds: list[int]) -> Iterator[tuple[int, ...]]:
    """A library holds sizes, so a range is its least corner, its middle and its greatest. An open end is the other."""
    lows = [max(low, 1) for low in bounds[0:8:2]]
    highs = [high if low <= high < 2**30 else low for low, high in zip(lows, bounds[1:8:2], strict=True)]
    middle = (math.isqrt(low * high) for low, high in zip(lows, highs, strict=True))
    yield from dict.fromkeys((tuple(lows), tuple(middle), tuple(highs)))
