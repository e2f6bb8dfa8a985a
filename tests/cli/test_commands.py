import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemmsmith
from gemmsmith.cli import COMMANDS, main
from gemmsmith.problem.dtypes import DTYPES
from gemmsmith.targets import TARGETS

SMALL = "-m 40 -n 24 -k 72 --target gfx942"


@pytest.fixture
def command(capsys):
    def run(line, *more, status=0):
        assert main([*line.split(), *map(str, more)]) == status
        output = capsys.readouterr()
        return output.err if status == 2 else json.loads(output.out) if "--json" in line else output.out

    return run


def test_run_checks_a_product_and_shows_its_source(command):
    report = command(f"run {SMALL} --bias --activation gelu --set DepthU=32 --set ScheduleIterAlg=3 --json")
    assert (report["passed"], report["target"], report["device"]) == (True, "gfx942", "emulator")
    assert (report["solution"]["tile_k"], report["subsumed"]) == (32, ["ScheduleIterAlg"])
    assert "s_endpgm" in Path(report["source"]).read_text()
    assert "microseconds" not in report


def test_an_absent_nvidia_target_runs_without_ptxas(command, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_PTXAS", str(tmp_path / "absent"))
    report = command("run -m 16 -n 16 -k 32 --target sm_90a --device emulator --json")
    assert (report["passed"], report["device"], report["source"]) == (True, "interpreter", None)


FEATURES = [
    "--dtype tf32 --layout crc --alpha 0.5 --beta -2 --batch 2 --batching pointers",
    "--dtype c64 --conjugate b --alpha 1+2j",
    "--dtype i8 --out-dtype i8 --scale-a rows --scale-b columns --row-bias --activation relu",
    "--dtype e4m3 --dtype-b e5m2 --out-dtype e4m3 --stochastic-rounding --amax --scale-d --aux --gate",
    "--dtype f16 --precision bf16 --input-rounding truncate --activation dgelu --bias-gradient d",
    "--batch 3 --batching rows --activation relu,clamp --activation-index 1 --activation-args=-1,2",
]


@pytest.mark.parametrize("flags", FEATURES)
@pytest.mark.parametrize("target", ["gfx942", pytest.param("sm_90a", marks=pytest.mark.gpu)])
def test_features_run_from_the_command_line(command, flags, target):
    assert command(f"run -m 40 -n 24 -k 72 --target {target} {flags} --json")["passed"]


ENCODED = {
    "mxfp8 x mxfp4 -> bf16": "--dtype mxfp8 --dtype-b mxfp4 --bias",
    "mxfp6_e3m2 -> f32": "--dtype mxfp6_e3m2 --out-dtype f32 --batch 2 --batching pointers",
    "e4m3_1x128 x e4m3_128x128 -> bf16": "--dtype e4m3_1x128 --dtype-b e4m3_128x128 --batch 2 --batching rows",
    "i8 x sparse i8 -> i32": "--dtype i8 --sparse b --metadata-layout 0",
}


@pytest.mark.parametrize("types", ENCODED)
def test_scaled_and_sparse_kernels_are_generated_and_emulated(command, tmp_path, types):
    files = command(f"generate {SMALL} {ENCODED[types]} --json -o", tmp_path)["files"]
    assert types in command("emulate", files[0])


@pytest.mark.gpu
@pytest.mark.parametrize("types", ENCODED)
def test_large_scaled_and_sparse_products_run_on_the_gpu(command, types):
    assert command(f"run -m 1100 -n 2048 -k 1024 {ENCODED[types]} --json")["passed"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype mxfp5", "unknown type 'mxfp5'; did you mean 'mxfp"),
        ("--dtype mxfp4 --layout rrr", "B is e2m1, packed along K"),
        ("--dtype mxfp6 -k 30", "k=30 .* multiple of 4"),
        ("--dtype e8m0", "a cannot have the type e8m0"),
        ("--dtype f32 --dtype-b mxfp4", "precision"),
        ("--sparse ab", "unknown sparse operand 'ab'"),
        ("--sparse a --dtype mxfp4", "sparse operand cannot be e2m1"),
        ("--metadata-layout 0", "add --sparse"),
    ],
)
def test_an_impossible_encoding_is_refused(command, flags, message):
    assert re.search(message, command(f"explain {flags}", status=2))


@pytest.mark.gpu
def test_run_times_a_large_product_on_the_gpu(command):
    report = command("run -m 4096 -n 4096 -k 4096 --alpha 0.5 --bias --activation gelu --json")
    assert report["passed"]
    assert report["tflops"] == pytest.approx(2 * 4096**3 / report["microseconds"] / 1e6)


def test_generate_writes_ptx_with_no_gpu(command, tmp_path):
    files = command("generate --target sm_90a --header --name mine --json -o", tmp_path / "new folder")["files"]
    assert [Path(file).name for file in files] == ["mine.ptx", "mine.cubin", "mine.json", "mine.h"]
    assert Path(files[1]).read_bytes().startswith(b"\x7fELF")
    assert "not PTX" in command("emulate", files[0], status=2)


@pytest.fixture
def source(command, tmp_path):
    return Path(command(f"generate {SMALL} --alpha 3 --set GlobalSplitU=2 --json -o", tmp_path)["files"][0])


def test_the_description_gives_every_argument(source):
    record = json.loads(source.with_suffix(".json").read_text())
    assert (record["version"], record["solution"]["split_k"], record["scalars"]["alpha"]) == (1, 2, 3)
    for launch in record["launches"]:
        kernel = record["kernels"][launch["kernel"]]
        assert source.with_name(kernel["binary"]).read_bytes().startswith(b"\x7fELF")
        assert {param["name"] for param in kernel["signature"]["params"]} <= {*launch["arguments"], *record["scalars"]}


def test_emulate_runs_the_file_as_an_editor_saved_it(command, source):
    assert command("emulate --json", source) == {"passed": True, "faults": [], "target": "gfx942"}
    source.write_text(source.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert "passed" in command("emulate", source)


def test_emulate_reports_a_fault_by_line(command, source):
    lines = source.read_text().splitlines()
    at = next(index for index, line in enumerate(lines) if "v_mfma" in line)
    edited = source.with_name("my edit.s")
    edited.write_text("\n".join([*lines[:at], "v_nonsense v0, v1", *lines[at:]]))
    shutil.copy(source.with_suffix(".json"), edited.with_suffix(".json"))
    (fault,) = command("emulate --json", edited, status=1)["faults"]
    assert (fault["file"], fault["line"]) == (str(edited), at + 1)


def test_emulate_fails_what_runs_but_is_not_for_the_chip(command, source):
    text = source.read_text()
    source.write_text(text.replace("s_endpgm", "s_mul_f32 s0, 1.0, 1.0\ns_endpgm", 1))
    (fault,) = command("emulate --json", source, status=1)["faults"]
    assert fault["kind"] == "refused by the assembler"
    assert fault["line"] == text.partition("s_endpgm")[0].count("\n") + 1


def test_emulate_dumps_registers_and_counts_bank_conflicts(command, source):
    lines = source.read_text().splitlines()
    line = 1 + next(index for index, text in enumerate(lines) if "s_load" in text)
    report = command(f"emulate --json --dump {line} --dump-group 2 --banks", source)
    assert {(dump["line"], dump["group"]) for dump in report["dumps"]} == {(line, 2)}
    assert len(report["dumps"][0]["registers"]["v0"]) == 64
    assert report["banks"]
    assert "holds no instruction" in command("emulate --dump 1", source, status=2)
    assert all("ds_" in lines[use["line"] - 1] for use in report["banks"])


def test_emulate_ends_an_endless_loop(command, source):
    source.write_text(source.read_text().replace("s_endpgm", "again:\ns_add_u32 s0, s0, 1\ns_branch again", 1))
    assert "--max-instructions" in command("emulate --max-instructions 3000", source, status=1)


def test_emulate_notices_a_wrong_result_in_a_companion(command, source):
    finish = source.with_stem(f"{source.stem}_finish")
    finish.write_text(re.sub(r"(?m)^\s*(buffer|global)_store.*$", "", finish.read_text()))
    assert "wrong result" in command("emulate", finish, status=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "gemmsmith generate"),
        (lambda text: "[]", "gemmsmith generate"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "cannot read"),
        (lambda text: text.replace('"a.m"', '"a.q"', 1), "lacks 'a.q'"),
        (lambda text: re.sub(r'"groups": \d+', '"groups": -1', text), "not a count"),
    ],
)
def test_a_damaged_description_is_bad_input(command, source, damage, message):
    description = source.with_suffix(".json")
    description.write_text(damage(description.read_text()))
    assert message in command("emulate", source, status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype bf61", "did you mean 'bf16'"),
        ("--target gfx943", "did you mean 'gfx942'"),
        ("--name ../up", "letters, digits"),
        ("--layout tn", "such as 'rcr'"),
        ("-m -1", "out of range"),
        ("-m many", "'-m'"),
        ("--alpha two", "takes a number"),
        ("--activation gleu", "did you mean 'gelu'"),
        ("--scale-a columns", "scalar, rows"),
        ("--set DepthUU=64", "did you mean 'DepthU'"),
        ("--set DepthU", "NAME=VALUE"),
        ("--set DepthU=32 --set DepthU=64", "two values"),
        ("--set MacroTile0=512 --set MacroTile1=512 --set DepthU=512", "tile"),
    ],
)
def test_bad_input_gets_a_short_message_and_writes_nothing(command, tmp_path, flags, message):
    complaint = command(f"generate {SMALL} {flags} -o", tmp_path / "out", status=2)
    assert message in complaint
    assert len(complaint) < 500
    assert not (tmp_path / "out").exists()


def test_other_bad_input(command, tmp_path):
    (tmp_path / "lone.s").write_text("s_endpgm")
    assert "lone.json is not beside" in command("emulate", tmp_path / "lone.s", status=2)
    assert "No such file" in command("emulate", tmp_path / "absent.s", status=2)
    assert "choose another folder" in command(f"generate {SMALL} -o", tmp_path / "lone.s", status=2)
    assert "--device emulator" in command("run -m 8192 -n 8192 -k 8192 --target gfx942", status=2)


def test_targets_prints_the_generators_own_facts(command):
    rows = {row["name"]: row for row in command("targets --json")["targets"]}
    assert list(rows) == list(TARGETS)
    assert all(list(row["types"]) == list(DTYPES) for row in rows.values())
    assert [rows["gfx942"]["types"][name]["how"] for name in ("e4m3fnuz", "e4m3", "i32")] == ["yes", "f16", "lane"]
    assert [rows[name]["types"]["tf32"]["how"] for name in ("gfx942", "gfx950", "gfx1030")] == ["yes", "bf16x3", "lane"]
    assert "v_mfma_f32_16x16x16_bf16" in rows["gfx942"]["types"]["bf16"]["instructions"]
    assert TARGETS["gfx942"].verified in command("targets --target gfx942")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_shows_an_example(command, name):
    assert f"gemmsmith {name}" in command(f"{name} --help").partition("\n")[2]


def test_the_module_is_the_command():
    output = subprocess.check_output([sys.executable, "-m", "gemmsmith", "--version"], text=True)
    assert output == f"gemmsmith {gemmsmith.__version__}\n"
