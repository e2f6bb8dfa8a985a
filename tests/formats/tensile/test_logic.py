from dataclasses import replace

import numpy as np
import pytest
from formats.tensile.tensile_files import SAMPLES, command, logic, solution, write

import gemmsmith
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile import read_file
from gemmsmith.formats.tensile.document import load
from gemmsmith.formats.tensile.libraries import imported
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, C64, E4M3, E4M3FNUZ, E5M2FNUZ, F32, I8, TF32
from gemmsmith.selection import Entry, ranked, read_library, update_library
from gemmsmith.targets import target_named
from gemmsmith.tuning.build.convert import export_library, import_logic

TABLE = [[[40, 24, 1, 64], [1, 9.5]], [[512, 256, 2, 128, 512, 512, 128, 128], [0, 0]]]


def rows(path):
    return [(size.m, size.n, size.batch, size.k, index) for size, index in read_file(path).table]


@pytest.mark.parametrize("tail", [(), ("DeviceEfficiency", "GridBased"), ("CUEfficiency", None, "Manhattan")])
def test_tables_of_sizes(tmp_path, tail):
    assert rows(logic(tmp_path, TABLE, tail)) == [(40, 24, 1, 64, 1), (512, 256, 2, 128, 0)]


def test_a_range_gives_its_corners_and_middle(tmp_path):
    path = logic(tmp_path, [[[16, 64, 8, 8, 1, 1, 100, -1], [1, 0]]], ("DeviceEfficiency", "Range"))
    assert rows(path) == [(16, 8, 1, 100, 1), (32, 8, 1, 100, 1), (64, 8, 1, 100, 1)]


def test_the_map_form(tmp_path):
    library = {"indexOrder": [2, 3, 0, 1], "table": [[[4, 5, 6], [0, 1.0]]], "distance": "Ratio"}
    fields = {"ArchitectureName": "gfx90a", "ProblemType": {"DataType": 0}, "Solutions": [solution(0)]}
    path = write(tmp_path / "map.yaml", {**fields, "LibraryType": "Matching", "Library": library})
    assert (rows(path), read_file(path).target().name) == ([(4, 5, 1, 6, 0)], "gfx90a")


def test_type_numbers_depend_on_the_dialect(tmp_path):
    document = load(path := logic(tmp_path, TABLE, DataType=11, DestDataType=4))
    assert imported(read_file(path)).problem_types[0].a.dtype is E4M3FNUZ
    path.write_text(path.read_text().replace("  Activation: false\n", "").replace("- Equality\n", ""))
    assert len(load(path)) == len(document) - 1
    assert imported(read_file(path)).problem_types[0].a.dtype is E5M2FNUZ


def test_unknown_names_are_listed_and_slips_refused(tmp_path):
    assert "BrandNew" in read_file(logic(tmp_path, None, solutions=[solution(0, BrandNew=2)])).notes[0]
    with pytest.raises(InvalidInput, match=r"line \d+: .*did you mean 'GlobalSplitU'"):
        read_file(logic(tmp_path, None, solutions=[solution(0, GlobalSplitV=2)]))
    with pytest.raises(Unsupported, match="'FusedExchange', which is not known"):
        imported(read_file(logic(tmp_path, None, FusedExchange=True)))


def test_a_hand_written_kernels_parameters_still_serve(tmp_path):
    ours = imported(read_file(logic(tmp_path, None, solutions=[solution(1, CustomKernelName="Custom_1")])))
    assert ours.solution(1, ours.problem_types[0]).solution.tile_m == 32
    assert "hand-written" in ours.logic.notes[0]


def test_a_bad_row_leaves_the_library_alone(tmp_path):
    import_logic([logic(tmp_path, TABLE)], library := tmp_path / "library.json")
    before = library.read_bytes()
    with pytest.raises(InvalidInput, match=r"logic.yaml, line \d+: row 2 of the size table"):
        import_logic([logic(tmp_path, [TABLE[0], [[1, 1, 1, 1], [7, 0]]])], library)
    assert library.read_bytes() == before


def test_imported_winners_drive_matmul(tmp_path, capsys):
    path = logic(tmp_path, TABLE, UseBias=1, Activation=True, ActivationType="all")
    assert command(capsys, "convert", path, "-o", tmp_path / "amd.json")[1]["imported"] == 2
    x, w = np.ones((24, 64), np.float16), np.ones((40, 64), np.float16)
    gemmsmith.use_library(tmp_path / "amd.json")
    try:
        plan = gemmsmith.plan(x, w.T, target="gfx942")  # Row-major, so Tensile's M is our N.
    finally:
        gemmsmith.use_library()
    assert (plan.solution.tile_m, plan.solution.tile_n, plan.solution.tile_k) == (16, 32, 48)
    np.testing.assert_array_equal(plan(x, w.T), x @ w.T)


def test_an_exported_library_reads_back_the_same(tmp_path):
    fused = Epilogue(bias=Tensor(F32, "n"), activations=(Activation("gelu"),))
    problems = [
        ("gfx942", dense_problem(16, 4096, 1024, BF16, epilogue=fused)),
        ("gfx942", dense_problem(100, 36, 52, TF32, layout="crc", batch=3)),
        ("gfx90a", dense_problem(64, 64, 64, I8, layout="rcc")),
        ("gfx1100", dense_problem(64, 64, 64, C64)),
        ("sm_90a", dense_problem(4096, 2048, 1024, E4M3, out_dtype=BF16)),
    ]
    entries = [
        Entry(
            target=name,
            device="Card" * (n % 2),
            problem=replace(problem, k=problem.k * (n + 1)),
            solution=solution,
            basis=("modelled", "measured")[n % 2],
            microseconds=12.5,
        )
        for name, problem in problems
        for n, solution in enumerate(ranked(problem, target_named(name))[:6])
    ]
    update_library(tmp_path / "ours.json", entries)
    files = export_library(tmp_path / "ours.json", tmp_path / "logic").files
    import_logic(files, tmp_path / "again.json")
    assert set(read_library(tmp_path / "again.json")) == set(entries)

    files[0].write_text(files[0].read_text().replace("UseBeta: false", "UseBeta: true"))
    with pytest.raises(InvalidInput, match="UseBeta no longer agrees"):
        import_logic(files[:1], tmp_path / "edited.json")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("logic/*.yaml")), ids=lambda path: path.stem)
def test_upstream_solutions_keep_their_tiles(path):
    ours = imported(read_file(path))
    for index, theirs in ours.logic.solutions.items():
        g = ours.solution(index, ours.problem_types[0])
        found = (g.solution.tile_m, g.solution.tile_n, g.solution.tile_k, g.threads)
        assert found == tuple(theirs[name] for name in ("MacroTile0", "MacroTile1", "DepthU", "NumThreads"))
