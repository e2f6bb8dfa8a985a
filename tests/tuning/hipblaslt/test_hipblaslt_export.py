"""`convert --hipblaslt`, judged by the emulator's own packing of hipBLASLt's arguments."""

import json
import random
import struct
from dataclasses import replace

import pytest
import yaml
from support.hipblaslt_calls import main_loop_length, random_call, random_launch

from gemmsmith import emulator
from gemmsmith.backends import compile_kernel
from gemmsmith.cli import main
from gemmsmith.errors import Unsupported
from gemmsmith.formats.hipblaslt.custom_kernel import CONFIG, read_custom_kernel
from gemmsmith.formats.hipblaslt.invocation import single_launch, tiles_of
from gemmsmith.kernels import MAIN, build_kernel
from gemmsmith.problem import Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, C64, E4M3, E4M3FNUZ, F16, F32, F64, I8
from gemmsmith.problem.records import from_record
from gemmsmith.runtime.foreign import read_foreign
from gemmsmith.runtime.host import sample_call
from gemmsmith.selection import Entry, Library, update_library
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import target_named
from gemmsmith.tuning.hipblaslt.export import KERNEL_FOLDER, export_to_hipblaslt
from gemmsmith.tuning.hipblaslt.trial import Trial, problem_for, ragged_sizes

SMALL = Solution(tile_m=32, tile_n=32, tile_k=32, instruction=(16, 16, 16, 1), workers_m=2)
SQUARED = {"function": {"steps": [["input", "acc"], ["mul", 0, 0]], "outputs": [{"name": "d", "parts": [1]}]}}
VECTORS = Epilogue(scale_a=Tensor(F32, "m"), scale_b=Tensor(F32, "n"))
CASES = {
    "bf16": ("gfx942", dense_problem(65, 33, 99, BF16), {"stagger": 4, "stagger_stride": 64}),
    "f16 with aux": (
        "gfx90a",
        dense_problem(64, 32, 96, F16, layout="ccc", epilogue=Epilogue(aux=Tensor(F16, "nm"))),
        {"local_split": 2},
    ),
    "fp8": ("gfx942", dense_problem(64, 32, 96, E4M3FNUZ, out_dtype=E4M3FNUZ), {"instruction": (16, 16, 32, 1)}),
    "fp8 by rows": (
        "gfx950",
        dense_problem(64, 32, 96, E4M3, out_dtype=BF16, epilogue=VECTORS),
        {"instruction": (16, 16, 32, 1)},
    ),
    "int8": ("gfx942", dense_problem(61, 32, 96, I8, layout="rrr"), {"instruction": (16, 16, 32, 1)}),
    "f64": ("gfx942", dense_problem(33, 35, 37, F64, batch=2), {"instruction": (16, 16, 4, 1), "tile_k": 8}),
    "wave32": ("gfx1201", dense_problem(64, 32, 96, F16), {}),
}


def entry(case, basis="measured", **changes):
    target, problem, own = CASES[case]
    return Entry(target=target, problem=problem, solution=replace(SMALL, **own | changes), basis=basis)


class Exported:
    def __init__(self, folder, entry):
        export_to_hipblaslt(Library([entry]), folder)
        (self.path,), (self.logic,) = (folder / KERNEL_FOLDER).iterdir(), folder.glob("*.yaml")
        self.foreign = read_foreign(self.path, CONFIG)
        self.program = emulator.parse(self.path.read_text())

    def kernel(self, **asked):
        foreign = self.foreign
        return read_custom_kernel(self.path, foreign.name, foreign.metadata, foreign.target, asked, self.logic)

    def run(self, trial, arguments, grid):
        emulator.launch(self.program, arguments, groups=grid, threads=trial.kernel.threads, memory=trial.memory, seed=1)
        return trial.mistakes()

    def trial(self, asked=None, **options):
        kernel = self.kernel(**asked or {})
        return Trial.of(kernel, sample_call(problem_for(kernel, ragged_sizes(kernel), **options)))


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("export"), entry("bf16"))


@pytest.mark.parametrize("case", CASES)
def test_random_calls_are_right(case, tmp_path):
    exported, chance = Exported(tmp_path, entry(case)), random.Random(case)
    for _ in range(6):
        kernel = exported.kernel(**random_launch(chance, exported.kernel()))
        trial = Trial.of(kernel, random_call(chance, kernel, kernel.type.activations))
        assert not exported.run(trial, *trial.launch()), (trial.call.problem, kernel.parameters)


@pytest.mark.parametrize(
    ("name", "number"),
    [("none", 0), ("gelu", 3), ("relu", 5), ("sigmoid", 6), ("silu", 10), ("silu", 11), ("clamp", 12), ("clamp", 13)],
)
def test_an_activation_is_known_by_its_number_in_any_release(bf16, name, number):
    trial = bf16.trial(activation=name)
    assert not bf16.run(trial, *single_launch(trial.kernel, replace(trial.product(), activation=number)))


def test_the_stagger_changes_where_a_work_group_starts_reading(bf16):
    def reads(**asked):
        trial, seen = bf16.trial(asked), []
        first = trial.addresses["a"]
        trial.memory.observer = lambda kind, groups, at, size: seen.extend((at[groups == 3] - first).tolist())
        assert not bf16.run(trial, *trial.launch())
        return [offset for offset in seen if 0 <= offset < trial.call.arrays["a"].nbytes]

    plain, staggered = reads(StaggerU=0), reads(StaggerU=2, StaggerUStride=64, StaggerUMapping=4)
    assert staggered[0] - plain[0] == 64
    assert sorted(staggered) == sorted(plain)


@pytest.mark.parametrize(("mapping", "second"), [(1, (32, 0)), (2, (0, 32)), (-1, (0, 32)), (-2, (32, 0))])
def test_the_mapping_says_which_tile_comes_second(bf16, mapping, second):
    trial, stores = bf16.trial({"WorkGroupMapping": mapping}), []
    trial.memory.observer = lambda kind, groups, at, size: stores.extend(at[groups == 1].tolist() * (kind == "write"))
    assert not bf16.run(trial, *trial.launch())
    assert divmod((min(stores) - trial.addresses["d"]) // 2, trial.call.problem.m)[::-1] == second


def test_gfx12_also_takes_the_grid_of_three_dimensions_that_earlier_releases_launch(tmp_path):
    exported = Exported(tmp_path, entry("wave32"))
    trial = exported.trial({"GlobalSplitU": 2}, batch=3)
    grid, block = tiles_of(trial.kernel, trial.product()), bytearray(trial.launch()[0])
    struct.pack_into("<I", block, 12, grid[0])
    assert not exported.run(trial, bytes(block), grid)


@pytest.mark.parametrize(("offset", "word"), [(0, 1 | (3 << 30)), (64, 2**26), (80, 2**31)])
def test_an_array_of_pointers_or_a_tile_past_2_gib_traps_rather_than_go_wrong(bf16, offset, word):
    trial = bf16.trial()
    block, grid = trial.launch()
    with pytest.raises(emulator.Fault, match="s_trap"):
        bf16.run(trial, block[:offset] + struct.pack("<I", word) + block[offset + 4 :], grid)


def test_the_main_loop_is_as_short_as_with_our_own_arguments(tmp_path):
    own = entry("f16 with aux")
    target = target_named(own.target)
    source = compile_kernel(build_kernel(geometry(own.problem.type, own.solution, target), MAIN), target).source
    assert 0 < main_loop_length(Exported(tmp_path, own).path.read_text()) <= main_loop_length(source)


def test_sizes_share_a_kernel_and_the_logic_holds_each_launch(tmp_path, capsys):
    first = replace(entry("bf16", split_k=3, mapping=4), microseconds=2.0)
    second = replace(entry("bf16"), problem=dense_problem(129, 33, 99, BF16))
    update_library(library := tmp_path / "tuned.json", [first, second])
    assert (
        main(["convert", str(library), "-o", str(tmp_path / "out"), "--hipblaslt", "--cu-count", "228", "--json"]) == 0
    )
    logic_path, kernel_path = json.loads(capsys.readouterr().out)["files"]
    logic = yaml.safe_load((tmp_path / logic_path).read_text())
    assert logic[2] == {"Architecture": "gfx942", "CUCount": 228}
    assert [logic[4][key] for key in ("TransposeA", "TransposeB", "BiasDataTypeList")] == [True, False, [0, 7]]
    assert [(each["GlobalSplitU"], each["WorkGroupMapping"]) for each in logic[5]] == [(3, -4), (1, -8)]
    assert logic[7] == [[[33, 65, 1, 99], [0, 212.35]], [[33, 129, 1, 99], [1, 0.0]]]  # Seen column-major.
    assert main(["emulate", kernel_path, "--logic", logic_path, "-m", "33", "-n", "65", "-k", "99"]) == 0


def test_a_tile_of_dot_products_is_refused_since_the_host_would_derive_another_grid(tmp_path):
    dots = entry("wave32", instruction=(1, 1, 2, 1), workers_m=8, workers_n=8)
    geometry(dots.problem.type, dots.solution, target_named(dots.target))
    with pytest.raises(Unsupported, match="16 x 16 or 32 x 32"):
        export_to_hipblaslt(Library([dots]), tmp_path)


def test_a_modelled_choice_gives_way_but_a_measured_one_does_not(tmp_path):
    modelled = entry("bf16", "modelled", stream_k=3)
    measured = replace(entry("bf16", stream_k=3), problem=dense_problem(129, 33, 99, BF16))
    report = export_to_hipblaslt(Library([modelled, measured]), tmp_path).record()
    reason = {"Stream-K and persistent kernels are not exported": 1}
    assert (report["exported"], report["replaced"], report["refused"]) == (1, reason, reason)


@pytest.mark.parametrize(
    ("target", "problem", "reason"),
    [
        ("sm_90a", dense_problem(64, 64, 64, F16), "not built for sm_90a"),
        ("gfx942", dense_problem(64, 64, 64, C64), "complex"),
        ("gfx942", dense_problem(64, 64, 64, E4M3, out_dtype=F16), "no e4m3 on gfx942"),
        ("gfx942", dense_problem(64, 64, 64, F16, batch=2, batching="pointers"), "pointer arrays"),
        ("gfx942", dense_problem(64, 64, 64, F16, epilogue=Epilogue(bias=Tensor(F16, "m"))), "contiguous axis"),
        ("gfx942", dense_problem(64, 64, 64, F16, epilogue=Epilogue(amax=Tensor(F32, ""))), "with amax"),
        ("gfx942", dense_problem(64, 64, 64, F32, multiply_a=BF16, multiply_b=BF16), "before it rounds"),
        ("gfx950", dense_problem(64, 64, 64, E4M3, scaling="mx"), "block-scaled"),
        ("gfx942", dense_problem(64, 64, 64, F32, pieces="f16x3"), "16-bit pieces are not exported"),
        ("gfx942", dense_problem(64, 64, 64, F16, epilogue=from_record(Epilogue, SQUARED)), "epilogue functions"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_writes_nothing(tmp_path, target, problem, reason):
    library = Library([Entry(target=target, problem=problem, solution=SMALL, basis="modelled")])
    with pytest.raises(Unsupported, match=reason):
        export_to_hipblaslt(library, tmp_path / "out")
    assert not (tmp_path / "out").exists()
