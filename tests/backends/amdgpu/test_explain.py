import json

import pytest
from backends.amdgpu.peer_loops import PEERS, TARGET

from gemmsmith.backends.amdgpu.model import model_kernel
from gemmsmith.cli import main
from gemmsmith.kernels import MAIN, build_kernel

TILE = "--set MatrixInstruction=16,16,16,1,1,2,2,2,2 --set DepthU=64"


def explained(capsys, flags):
    assert main(f"explain -m 512 -n 512 -k 512 --device emulator --json {flags}".split()) == 0
    return json.loads(capsys.readouterr().out)


def test_the_counts_are_those_of_the_generated_file(capsys, tmp_path):
    record = explained(capsys, f"--target gfx942 {TILE}")
    main(f"generate -m 512 -n 512 -k 512 --target gfx942 {TILE} -o {tmp_path}".split())
    source = next(text for path in tmp_path.glob("*.s") if "main_loop" in (text := path.read_text()))
    loop = source.split("main_loop")[1].splitlines()[1:]
    counts = record["main_loop"]["counts"]
    assert sum(counts.values()) == sum(line[4:5].isalpha() and line[0] == " " for line in loop)
    assert counts["multiplies"] == sum("v_mfma" in line for line in loop) == 16
    assert f"group_segment_fixed_size {record['shared_bytes']}\n" in source
    assert record["modelled"]["busy_cycles"]["multiplies"] == 16 * 16 * record["occupancy"]["work_groups"]
    assert "tile_k" in record["why"]["fixed"]


def test_conflicts_are_shown_and_slow_the_model(capsys):
    free, crowded = (
        explained(capsys, f"--target gfx942 {TILE} {pads}") for pads in ("", "--set pad_a=0 --set pad_b=0")
    )
    assert free["bank_conflicts"]["a"]["read"] == 1 < crowded["bank_conflicts"]["a"]["read"]
    assert free["modelled"]["matrix_use"] > crowded["modelled"]["matrix_use"]
    assert crowded["modelled"]["bound"] == "LDS"


@pytest.mark.parametrize("target", ["gfx906", "gfx1201", "sm_80", "sm_90a"])
def test_every_time_is_labelled_as_modelled(capsys, target):
    assert main(f"explain --target {target} --device emulator".split()) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("why", "registers", "resident", "multiplies", "\nmodelled "))
    assert all("modelled" in line for line in text.splitlines() if " us" in line.replace(" use", ""))


@pytest.mark.parametrize("flags", ["--target sm_90a --dtype f64", "--target sm_120"])
def test_tiles_that_tma_brings_and_lanes_read_are_explained(capsys, flags):
    record = explained(capsys, f"{flags} --set loop=copy_engine")
    assert record["bank_conflicts"] == {}
    assert record["main_loop"]["counts"]["multiplies"] > 0


def test_pieces_are_named(capsys):
    assert main(["explain", "--target", "gfx942", "--dtype", "f32", "--precision", "f16x3"]) == 0
    assert "f16x3 -> f32" in capsys.readouterr().out


def test_a_small_tile_is_modelled_as_waiting_and_a_large_one_as_multiplying():
    small, large = (
        model_kernel(build_kernel(PEERS[name].geometry(), MAIN), TARGET)
        for name in ("32x32x128 bf16 TN", "256x224x64 f16 TN")
    )
    assert small.cycles_per_pass(1) > 4 * small.busy["multiplies"]
    assert (large.resident_groups, large.bound) == (1, "multiplies")
    assert 224 * 16 <= large.cycles_per_pass() < 1.1 * 224 * 16


@pytest.mark.parametrize(
    ("flags", "instruction"),
    [
        ("--target gfx950 --dtype mxfp4", "v_mfma_scale_"),
        ("--target gfx1250 --dtype mxfp6 --dtype-b mxfp8", "v_wmma_scale_"),
        ("--target gfx942 --sparse b", "v_smfmac_"),
    ],
)
def test_scaled_and_sparse_kernels_are_explained(capsys, flags, instruction):
    record = explained(capsys, flags)
    assert record["instruction"].startswith(instruction)
    assert record["bank_conflicts"].keys() & {"a_scales", "metadata"}
    is_moved = "gfx1250" in flags
    assert ("tensor loads" in record["main_loop"]["counts"]) == is_moved != ("write" in record["bank_conflicts"]["a"])


def test_sums_are_scaled_without_waiting_for_their_multiplies(capsys):
    flags = "--target gfx942 --dtype e4m3fnuz_1x128 --set MatrixInstruction=16,16,32,1,1,4,4,2,2 --set DepthU=128"
    counts = explained(capsys, flags)["main_loop"]["counts"]
    assert counts["vector"] >= 64
    assert counts.get("nops", 0) <= 1


def test_targets_says_which_instructions_take_scales_and_metadata(capsys):
    assert main(["targets", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["targets"]}
    names = ("gfx90a", "gfx942", "gfx950", "gfx1201", "gfx1250")
    assert [rows[name]["scaled"]["mxfp4"]["how"] for name in names] == ["f16", "f16", "yes", "f16", "yes"]
    assert [rows[name]["sparse"]["e4m3"]["how"] for name in names] == ["dense", "f16", "yes", "yes", "yes"]
    assert [name for name, row in rows.items() if row["experimental"]] == ["gfx1250"]
