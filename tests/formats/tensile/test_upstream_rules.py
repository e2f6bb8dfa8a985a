"""Files that Tensile accepts because of a rule of its own, or that only some of its versions write."""

import pytest
from formats.tensile.tensile_files import HALF, SMALL_TILE, command, config, first_job, logic, solution, write

from gemmsmith.cli import main
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.hipblaslt.custom_kernel import read_custom_kernel
from gemmsmith.formats.tensile import read_file
from gemmsmith.solution.tensile.names import fixed_fields
from gemmsmith.targets import target_named
from gemmsmith.tuning.build.plan import plan_file

TALL = {"MatrixInstruction": [[16, 16, 16, 1, 1, 2, 1, 2, 1]], "DepthU": [32]}


@pytest.mark.parametrize(
    ("fork", "fields"),
    [
        ({"VectorWidth": [4]}, {"vector_width_m": 1}),
        ({"VectorWidth": [2], "VectorWidthB": [2]}, {"vector_width_m": 2, "vector_width_n": 1}),
        ({"DepthU": [-16]}, {"tile_k": 32}),
        ({"WorkGroupMapping": [0]}, {"mapping": 8}),
        ({"StreamK": [3], "GlobalSplitU": [4]}, {"stream_k": 3, "split_k": 1}),
        ({"DirectToLds": [1], "GlobalReadVectorWidth": [8]}, {"direct_to_shared_a": True, "load_width_a": 2}),
        ({"DirectToLdsA": [1], "DirectToVgprA": [1]}, {"direct_to_shared_a": False, "direct_to_registers_a": True}),
        ({"MatrixInstruction": [[]], "DepthU": [8], "LocalReadVectorWidth": [16]}, {"local_read_width": 0}),
        ({"ReplacementKernel": [1]}, {"tile_m": 64}),
        ({"UseSubtileImpl": [True], "CompactLoopStore": [True]}, {"tile_m": 64}),
        ({"TileProcessingStrategy": ["StreamK"], "PersistentXCCMapping": [4]}, {"stream_k": 3, "chiplets": 4}),
        ({"TileProcessingStrategy": ["DataParallel"]}, {"stream_k": 0, "persistent": True}),
        ({"TileProcessingStrategy": ["None"], "PersistentXCCMapping": [4]}, {"persistent": False, "chiplets": 1}),
    ],
)
def test_a_candidate_becomes_what_tensile_makes_of_it(tmp_path, fork, fields):
    found = first_job(config(tmp_path, fork=TALL | fork)).solution
    assert {name: getattr(found, name) for name in fields} == fields


def test_what_tensile_rejects_is_rejected(tmp_path):
    refusal = first_job(config(tmp_path, fork=TALL | {"VectorWidth": [4], "SourceSwap": [1]}))
    assert "vector_width_m=4 must divide" in str(refusal)
    with pytest.raises(Unsupported, match="disagree"):
        fixed_fields({"TileProcessingStrategy": "StreamK", "StreamK": 0})


def test_keys_that_tensile_does_not_look_at_are_noted(tmp_path):
    common = [{"ProblemSizes": [{"Exact": [8, 8, 1, 8]}]}, *({name: values} for name, values in SMALL_TILE.items())]
    final = [{"ProblemSizes": [{"Exact": [33, 17, 2, 40]}]}]
    search = {"BenchmarkCommonParameters": common, "BenchmarkFinalParameters": final, "OptNoLoadLoop": 0}
    plan = plan_file(write(tmp_path / "c.yaml", {"BenchmarkProblems": [[HALF | {"B2BGemm": False}, search]]}), None)
    assert [size.m for size in next(plan.sections[0].outcomes).sizes] == [33]
    assert plan.notes == ["ignored, as in Tensile, because of where they stand: OptNoLoadLoop, ProblemSizes"]


def test_a_convolution_with_exact_sizes_is_built_but_not_tuned(tmp_path, capsys):
    path = config(tmp_path, {"OperationType": "ConvolutionForward"}, {"DepthU": [8]}, [{"Exact": [49, 8, 2, 16]}])
    assert first_job(path).problem_type.contraction
    assert "a size of our own" in plan_file(path, None).notes[0]
    assert main(["tune", str(path), "--dry-run"]) == 2
    assert "give Conv sizes" in capsys.readouterr().err


def test_a_current_logic_file_keeps_its_stream_k(tmp_path, capsys):
    policy = {"TileProcessingStrategy": "StreamK", "WorkAssignment": "Hybrid", "PersistentXCCMapping": 4}
    policy |= {"WorkGroupMapping": 0, "WorkGroupMappingXCC": 16, "WorkGroupMappingXCCGroup": -1, "GlobalSplitU": 0}
    path = logic(tmp_path, None, (None, "Prediction"), [solution(0, **policy)], "gfx950", Index01MXSB=1, TLUGate=True)
    found = first_job(path).solution
    assert (found.stream_k, found.chiplets, found.chiplet_group) == (3, 4, 0)
    status, report = command(capsys, "build", path, "-o", tmp_path / "out", "--check")
    assert (status, report["checked"]) == (0, 1)
    assert {"WorkAssignment", "WorkGroupMappingXCC"} <= set(report["subsumed"])


def test_a_solution_overrides_the_default_in_either_spelling(tmp_path):
    document = {"ArchitectureName": "gfx942", "ProblemType": HALF, "LibraryType": "FreeSize"}
    document |= {"DefaultSolution": {"StreamK": 0}, "Solutions": [solution(0, TileProcessingStrategy="StreamK")]}
    assert first_job(write(tmp_path / "logic.yaml", document)).solution.stream_k == 3


def test_a_list_may_end_in_its_default_solution(tmp_path):
    path = logic(tmp_path, None, ("DeviceEfficiency", "Equality", {"StreamK": 3}))
    assert first_job(path).solution.stream_k == 3


def test_the_map_form_may_keep_its_table_at_the_top(tmp_path):
    document = {
        "ArchitectureName": "gfx942",
        "ProblemType": HALF,
        "Solutions": [solution(0)],
        "LibraryType": "Equality",
    }
    document |= {"LibraryType": "Equality", "IndexOrder": [2, 3, 0, 1], "ExactLogic": [[[64, 32, 2, 16], [0, 0.0]]]}
    ((size, index),) = read_file(write(tmp_path / "logic.yaml", document)).table
    assert (size.m, size.n, size.batch, size.k, index) == (64, 32, 2, 16, 0)
    document["ExactLogic"].append("damaged")
    path = write(tmp_path / "logic.yaml", document)
    line = path.read_text().splitlines().index("- damaged") + 1
    with pytest.raises(InvalidInput, match=f"line {line}: row 2 of the size table"):
        read_file(path)


def test_a_custom_kernel_is_found_in_the_map_form(tmp_path):
    name = "Custom_MT16x16x48"
    document = {"ProblemType": HALF, "DefaultSolution": {"StaggerU": 8}, "Solutions": [solution(0, KernelNameMin=name)]}
    metadata = {"custom.config": {"InternalSupportParams": {"KernArgsVersion": 2}}, "amdhsa.kernels": [{".name": name}]}
    path = write(tmp_path / "logic.yaml", document)
    assert read_custom_kernel(path, name, metadata, target_named("gfx942"), {}, path).parameters["StaggerU"] == 8
    document["DefaultSolution"] |= {"StreamK": 3, "GlobalSplitU": 0}
    with pytest.raises(Unsupported, match="is a Stream-K kernel"):
        read_custom_kernel(path, name, metadata, target_named("gfx942"), {}, write(path, document))


def test_what_every_new_logic_file_states_refuses_nothing(tmp_path):
    described = solution(0, CustomKernel={"generated": True})
    path = logic(tmp_path, None, solutions=[described], Int4EncodingA="Signed", isMixMode=True)
    assert first_job(path).solution.tile_m == 16
    assert not read_file(path).notes


def test_a_top_level_key_that_starts_with_a_dot_may_hold_an_anchor(tmp_path):
    path = config(tmp_path, **{".Half": HALF})
    assert "*id001" in path.read_text()
    assert first_job(path).solution.tile_m == 32


def test_a_config_that_skips_the_usual_chips_gets_one_that_it_leaves(tmp_path):
    marks = [f"skip-gfx{chip}" for chip in (908, "90a", 942, 950, 1100, 1200, 1201, 1250)]
    assert first_job(config(tmp_path, TestParameters={"marks": marks})).target.name == "gfx1151"


def test_a_global_order_of_scales_is_said_not_to_apply(tmp_path):
    kind = HALF | {"DataType": "F8", "DestDataType": "S", "MXBlockA": 32, "MXBlockB": 32}
    (note,) = read_file(config(tmp_path, kind, GlobalParameters={"MXScaleFormat": 1})).notes
    assert "MXScaleFormat among the ForkParameters" in note


@pytest.mark.parametrize(
    ("numbers", "row", "position"), [((1, 0), 0, 0), ((0, 0), 1, 1), ((5, 6), 1, 1), ((5, 6), 6, 1)]
)
def test_a_row_names_a_solution_by_its_position(tmp_path, numbers, row, position):
    solutions = [solution(place, SolutionIndex=number, SuppresssNoLoadLoop=0) for place, number in enumerate(numbers)]
    file = read_file(logic(tmp_path, [[[64, 64, 1, 64], [row, 1.0]]], solutions=solutions))
    assert file.parameters(file.table[0][1])["MIWaveTile"] == (position + 1, 1)


def test_files_for_the_early_steppings_of_gfx942_build_for_it(tmp_path):
    assert first_job(logic(tmp_path, None, chip="gfx941")).target.name == "gfx942"


def test_emulated_xf32_keeps_its_tile(tmp_path):
    emulated = solution(1, MIBlock=[32, 32, 16, 1, 1, 1], UseF32XEmulation=True)
    path = logic(tmp_path, None, solutions=[emulated], chip="gfx950", DataType=0, F32XdlMathOp=10)
    found = first_job(path).solution
    assert (found.tile_m, found.tile_n, found.tile_k, found.instruction) == (64, 32, 48, (32, 32, 16, 1))
    assert found.emulate_tf32
    assert "emulates xf32" in read_file(path).notes[0]


def test_a_check_runs_at_the_strides_that_a_solution_asserts(tmp_path, capsys):
    asserted = {"AssertStrideAEqual": [{1: 1}], "AssertStrideCEqual": [{1: 0}]}
    path = config(tmp_path, HALF | {"UseInitialStridesAB": True}, SMALL_TILE | asserted)
    status, report = command(capsys, "build", path, "-o", tmp_path / "out", "--check")
    assert (status, report["checked"], report["failed"]) == (0, 1, 0)


def test_pack_batch_dims_implies_a_shared_operand(tmp_path, capsys):
    path = config(tmp_path, fork=SMALL_TILE | {"PackBatchDims": [1]})
    status, report = command(capsys, "build", path, "-o", tmp_path / "out", "--check")
    assert (status, report["checked"]) == (0, 1)


def test_constant_strides_do_not_reach_a_convolutions_own_indices(tmp_path):
    kind = {"OperationType": "ConvolutionBackwardData", "SetConstStrideB": [[2, 0]]}
    job = first_job(config(tmp_path, kind, {"DepthU": [8]}, []))
    assert 0 not in job.sizes[0].element_strides(job.problem_type, "b")
