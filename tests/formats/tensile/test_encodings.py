"""Block scales, packed types, sparsity and the Tensor Data Mover, under Tensile's names."""

import pytest
from formats.tensile.tensile_files import HALF, config, first_job

from gemmsmith.cli.options import ProblemFlags
from gemmsmith.errors import Unsupported
from gemmsmith.formats.tensile import read_file
from gemmsmith.formats.tensile.document import load
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16, E2M1, E3M2, E4M3, E8M0, F16
from gemmsmith.runtime import open_device
from gemmsmith.selection import Entry, ranked, read_library, update_library
from gemmsmith.solution import Solution
from gemmsmith.solution.tensile.names import fixed_fields, subsumed_names
from gemmsmith.targets import target_named
from gemmsmith.tuning.build.checks import check_job
from gemmsmith.tuning.build.convert import export_library, import_logic

MX = {**HALF, "DataType": "F8F4", "DestDataType": "s", "MXBlockA": 32, "MXBlockB": 32}
DEEP_TILE = {"MatrixInstruction": [[16, 16, 128, 1, 1, 1, 1, 2, 1]], "DepthU": [128]}
SPARSE_TILE = {"MatrixInstruction": [[16, 16, 32, 1, 1, 1, 1, 2, 1]], "DepthU": [32]}
SHUFFLED_TILE = {"MatrixInstruction": [[16, 16, 16, 1, 1, 1, 1, 2, 1]], "DepthU": [64], "GlobalReadVectorWidthA": [8]}
GFX1250 = target_named("gfx1250")


def on(chip):
    return {"GlobalParameters": {"Architecture": chip, "DataInitTypeB": 1}}


def test_scales_are_indexed_like_their_operand_unless_they_are_moved(tmp_path):
    plain = first_job(config(tmp_path, MX, DEEP_TILE, **on("gfx950"))).problem_type
    assert (plain.factor_types, plain.scales_b.tensor.dtype, plain.scales_b.depth) == ((E4M3, E2M1), E8M0, 32)
    assert (plain.scales_a.tensor.axes, plain.scales_b.tensor.axes, plain.scales_a.interleave) == ("mk", "nk", 1)
    moved = first_job(config(tmp_path, MX, {**DEEP_TILE, "TDMInst": [3]}, **on("gfx1250")))
    assert (moved.solution.loop, moved.solution.stagger, moved.problem_type.scales_a.interleave) == (
        "copy_engine",
        0,
        4,
    )
    with pytest.raises(Unsupported, match="in the order NoSwizzle"):
        fixed_fields({"MXScaleFormat": "InMemorySwizzle"}, GFX1250, plain)


def test_tensiles_swizzles_are_shuffled_tensors(tmp_path):
    fork = {**DEEP_TILE, "MXScaleFormat": ["HostPreSwizzle"]}
    found = first_job(config(tmp_path, {**MX, "SwizzleTensorA": True}, fork, **on("gfx950"))).problem_type
    assert [name for name in found.tensors if found.shuffle(name)] == ["a", "a_scales", "b_scales"]


def test_the_mover_takes_the_place_of_an_operands_loads():
    asked = {"TDMInst": 2, "TDMSplit": True, "GlobalReadVectorWidth": 8, "ClusterDim": [2, 1]}
    assert fixed_fields(asked, GFX1250) == {
        "loop": "copy_engine", "engine_operands": "b", "engine_split": True, "load_width_a": 8,
        "cluster_m": 2, "cluster_n": 1,
    }  # fmt: skip
    assert subsumed_names(asked) == ["GlobalReadVectorWidth"]
    assert fixed_fields({"TDMInst": 0, "TDMSplit": True}, GFX1250) == {"loop": "cooperative"}


def test_k_is_rounded_up_to_whole_bytes_and_the_file_says_so(tmp_path):
    file = read_file(config(tmp_path, MX, DEEP_TILE, [{"Exact": [8, 8, 1, 63]}]))
    assert [size.k for size in file.searches[0].sizes] == [64]
    assert "rounded up" in file.notes[0]


@pytest.mark.parametrize(
    ("chip", "kind", "fork"),
    [
        ("gfx950", MX, DEEP_TILE),
        ("gfx1250", {**HALF, "DataType": "B6", "DestDataType": "s"}, {**DEEP_TILE, "TDMInst": [3]}),
        ("gfx942", {**HALF, "Sparse": 1, "TransposeA": False}, {**SPARSE_TILE, "DirectToVgprSparseMetadata": [1]}),
        ("gfx942", {**HALF, "SwizzleTensorA": True}, {**SHUFFLED_TILE, "DirectToVgprA": [True]}),
        ("gfx950", {**MX, "SwizzleTensorB": True}, {**DEEP_TILE, "MXScaleFormat": ["HostPreSwizzle"]}),
        ("gfx942", {**HALF, "Sparse": 2, "MetadataLayout": 1}, SPARSE_TILE),
    ],
)
def test_checks_use_the_files_leading_dimensions(tmp_path, chip, kind, fork):
    job = first_job(config(tmp_path, kind, fork, [{"Exact": [33, 17, 2, 168, 37, 35, 176, 192]}], **on(chip)))
    verdict = check_job(job, open_device(chip, "emulator"), 0)
    assert (verdict.runs, verdict.mistakes, verdict.skipped) == (2, [], "")


def test_an_exported_library_reads_back_the_same(tmp_path):
    problems = [
        ("gfx950", dense_problem(64, 128, 256, E4M3, dtype_b=E2M1, scaling="mx")),
        ("gfx1250", dense_problem(64, 128, 256, E3M2, layout="rcc")),
        ("gfx942", dense_problem(64, 128, 256, BF16, shuffled_b=True)),
        ("gfx1250", dense_problem(512, 512, 256, BF16)),
        ("gfx942", dense_problem(64, 128, 256, F16, sparse="a", metadata_layout=1)),
    ]
    entries = [
        Entry(target=name, problem=problem, solution=ranked(problem, target_named(name))[0], basis="modelled")
        for name, problem in problems
    ]
    update_library(tmp_path / "ours.json", entries)
    files = export_library(tmp_path / "ours.json", tmp_path / "logic").files
    import_logic(files, tmp_path / "again.json")
    assert set(read_library(tmp_path / "again.json")) == set(entries)
    types = [load(path)[4] for path in files]
    assert [(kind["DataTypeA"], kind["MXBlockA"]) for kind in types if "MXBlockA" in kind] == [(21, 32)]
    solutions = [solution for path in files for solution in load(path)[5]]
    assert [each["MXScaleFormat"] for each in solutions if "MXScaleFormat" in each] == ["NoSwizzle"]
    assert [kind["Sparse"] for kind in types if "Sparse" in kind] == [2]  # Row-major, so Tensile's B is our A.


@pytest.mark.parametrize("weights", ["i4_1x128", "u8_row", "i8_1x32", "e4m3_row", "nvfp4"])
def test_weights_that_tensile_cannot_name_are_left_out_of_an_export(tmp_path, weights):
    solution = Solution(tile_m=32, tile_n=32, tile_k=32, instruction=(16, 16, 16, 1), workers_m=2)
    low_bit, plain = (
        Entry(target="gfx942", problem=ProblemFlags(dtype_b=name).problem(), solution=solution, basis="modelled")
        for name in (weights, None)
    )
    update_library(library := tmp_path / "ours.json", [low_bit])
    with pytest.raises(Unsupported, match="nothing can be exported"):
        export_library(library, tmp_path / "logic")
    update_library(library, [plain])
    export = export_library(library, tmp_path / "logic")
    assert "1 left out: Tensile has no type" in export.text()
    import_logic(export.files, tmp_path / "again.json")
    assert list(read_library(tmp_path / "again.json")) == [plain]
