import json
import os
from dataclasses import replace

import pytest

from gemmsmith.errors import InvalidInput, ToolError
from gemmsmith.problem import Epilogue, Problem, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3, F32
from gemmsmith.runtime import open_device
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection import Entry, Library, choices, ranked, read_library, update_library
from gemmsmith.selection.library.mirror import mirrored_problem, mirrored_solution
from gemmsmith.targets import target_named

TARGET = target_named("gfx942")
PROBLEM = dense_problem(4096, 4096, 4096, BF16)
BIASED = dense_problem(4096, 4096, 4096, BF16, epilogue=Epilogue(bias=Tensor(BF16, "n")))


@pytest.fixture(scope="module")
def entry():
    """The default with another tile order, which the tuner found 20% faster."""
    solution, times = replace(ranked(PROBLEM, TARGET)[0], mapping=5), {"microseconds": 80, "default_microseconds": 100}
    return Entry(
        target="gfx942", device=TARGET.chip.name, problem=PROBLEM, solution=solution, basis="measured", **times
    )


def chosen(entry, problem=PROBLEM, chip=TARGET.chip, fixed=None):
    return next(choices(Library([entry]), problem, TARGET, chip, fixed))


def test_lookup_is_the_exact_size_then_a_near_one_then_the_model(entry):
    reasons = {m: chosen(entry, replace(PROBLEM, m=m)).reason for m in (4096, 4000, 64)}
    assert reasons == {4096: "exact", 4000: "neighbour", 64: "model"}
    assert chosen(entry, replace(PROBLEM, m=4000)).solution == entry.solution


def test_a_neighbour_must_be_predicted_to_win(entry):
    assert chosen(replace(entry, microseconds=100), replace(PROBLEM, m=4000)).reason == "model"
    # These tiles fill the chip exactly once, so one more row of them doubles the time.
    full = dense_problem(16 * 256, 19 * 256, 4096, BF16)
    square = ranked(full, TARGET, fixed={"tile_m": 256, "tile_n": 256, "stream_k": 0})[0]
    fitted = replace(entry, problem=full, solution=square, microseconds=90)
    assert chosen(fitted, replace(full, m=full.m + 16)).reason == "model"


def test_an_entry_serves_only_its_own_type_and_device(entry):
    assert chosen(entry, BIASED).reason == "model"
    assert chosen(entry, dense_problem(4096, 4096, 4096, BF16, out_dtype=F32)).reason == "model"
    assert chosen(entry, chip=replace(TARGET.chip, name="MI308X")).reason == "neighbour"
    assert chosen(replace(entry, target="gfx90a")).reason == "model"
    assert chosen(replace(entry, problem=BIASED, basis="imported", device="")).reason == "exact"


def test_an_imported_neighbour_whose_sizes_this_product_cannot_have_is_passed_over(entry):
    batched = replace(entry, problem=dense_problem(4096, 4096, 4096, BF16, batch=2), basis="imported")
    assert chosen(batched).reason == "model"


def test_a_library_never_overrides_what_the_caller_asked_for(entry):
    assert chosen(entry, fixed={"mapping": 5}).reason == "exact"
    assert chosen(entry, fixed={"mapping": 4}).solution.mapping == 4
    invariant = replace(PROBLEM, type=replace(PROBLEM.type, batch_invariant=True))
    assert chosen(replace(entry, problem=invariant), invariant).reason == "model"


@pytest.mark.parametrize(
    "changes",
    [
        {"split_k": 2, "split_algorithm": "SingleBuffer", "stream_k": 0},
        {"disable": ("stores",)},
        {"requires": (("k", "multiple", 3),)},
        {"tile_m": 1000},
    ],
)
def test_an_entry_that_is_unsafe_for_the_call_is_passed_over(entry, changes):
    assert chosen(replace(entry, solution=replace(entry.solution, **changes))).reason == "model"


def test_a_column_major_entry_serves_the_row_major_call_correctly():
    epilogue = Epilogue(bias=Tensor(F32, "m"), scale_a=Tensor(F32, "m"))
    logged = dense_problem(72, 40, 64, BF16, layout="ccc", epilogue=epilogue)
    solution = ranked(logged, TARGET, fixed={"tile_m": 64, "tile_n": 32})[0]
    call = dense_problem(
        40, 72, 64, BF16, layout="rrr", epilogue=Epilogue(bias=Tensor(F32, "n"), scale_b=Tensor(F32, "n"))
    )
    choice = chosen(Entry(target="gfx942", problem=logged, solution=solution, basis="modelled"), call)
    assert (choice.reason, choice.solution.tile_m, choice.solution.tile_n) == ("exact", 32, 64)
    assert (mirrored_problem(call), mirrored_solution(choice.solution)) == (logged, solution)
    assert check(prepare_solution(call, open_device("gfx942", "emulator"), choice.solution), sample_call(call)) == []


@pytest.mark.parametrize("name", ["evict_first", "engine_operands", "engine_iterate"])
def test_a_mirror_exchanges_the_operands_that_a_parameter_names(entry, name):
    mirrors = (mirrored_solution(replace(entry.solution, **{name: value})) for value in ("a", "b", "ab"))
    assert [getattr(mirror, name) for mirror in mirrors] == ["b", "a", "ab"]


@pytest.mark.parametrize(
    ("own", "mirrored"),
    [
        ({"scaling": ("1x128", "128x128")}, {"scaling": ("128x128", "1x128")}),
        ({"sparse": "a", "out_dtype": BF16}, {"sparse": "b", "out_dtype": BF16}),
    ],
)
def test_an_entry_for_encoded_operands_serves_only_them_and_their_mirror(tmp_path, own, mirrored):
    logged, call = dense_problem(72, 40, 256, E4M3, layout="rcc", **own), dense_problem(40, 72, 256, E4M3, **mirrored)
    solution = ranked(logged, TARGET, fixed={"tile_m": 64, "tile_n": 32})[0]
    update_library(tmp_path / "a.json", [Entry(target="gfx942", problem=logged, solution=solution, basis="imported")])
    (entry,) = read_library(tmp_path / "a.json")
    assert mirrored_problem(entry.problem) == call
    choice = chosen(entry, call)
    assert (choice.reason, choice.solution.tile_m) == ("exact", 32)
    assert check(prepare_solution(call, open_device("gfx942", "emulator"), choice.solution), sample_call(call)) == []
    assert Library([entry]).related("gfx942", dense_problem(72, 40, 256, E4M3, layout="rcc", out_dtype=BF16).type) == []


def test_a_measured_entry_replaces_a_modelled_one_in_either_order(entry):
    modelled, other = replace(entry, basis="modelled", device=""), replace(entry, device="MI308X")
    assert list(Library([modelled, entry])) == list(Library([entry, modelled])) == [entry]
    later = replace(entry, microseconds=70)
    assert set(Library([entry, other, later])) == {other, later}


def test_the_file_is_the_same_in_any_order_and_a_new_size_adds_a_line(tmp_path, entry):
    entries = [replace(entry, problem=replace(PROBLEM, m=m)) for m in (8, 64)] + [replace(entry, problem=BIASED)]
    update_library(tmp_path / "a.json", entries)
    for each in reversed(entries):
        update_library(tmp_path / "b.json", [each])
    before = (tmp_path / "a.json").read_text()
    assert before == (tmp_path / "b.json").read_text()
    assert set(read_library(tmp_path / "a.json")) == set(entries)
    update_library(tmp_path / "a.json", [replace(entry, problem=replace(PROBLEM, m=16))])
    assert len(set((tmp_path / "a.json").read_text().splitlines()) ^ set(before.splitlines())) == 1


def test_version_1_stays_readable(tmp_path):
    (tmp_path / "old.json").write_text("""{"format": "gemmsmith-library", "version": 1, "groups": [
      {"target": "gfx942", "device": "", "type": {"a": {"dtype": "bf16", "axes": "mk"},
       "b": {"dtype": "bf16", "axes": "nk"}, "d": {"dtype": "bf16", "axes": "mn"}}, "entries": [
        {"m": 16, "n": 4096, "k": 4096, "basis": "modelled", "microseconds": 8.783, "solution": {"tile_m": 16,
         "tile_n": 128, "tile_k": 128, "instruction": [16, 16, 16, 1], "workers_n": 4, "swap": true, "stream_k": 3}}
    ]}]}""")
    (old,) = read_library(tmp_path / "old.json")
    assert chosen(old, Problem(PROBLEM.type, 16, 4096, 4096)).solution.name == "16x128x128_swap_streamk3"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "is damaged: it is not JSON"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace('"tile_m"', '"tile_q"'), "is damaged: .*tile_q"),
        (lambda text: text.replace('"m": 4096', '"m": "many"'), "is damaged: the sizes"),
        (lambda text: text.replace("80.0", "NaN"), "is damaged: a time"),
        (lambda text: text.replace('"entries"', '"rows"'), "is damaged: 'entries'"),
        (lambda text: json.dumps({"name": "a package"}), "is not a gemmsmith library"),
    ],
)
def test_a_bad_library_is_refused_by_name_and_kept(tmp_path, entry, damage, message):
    path = tmp_path / "tuned.json"
    update_library(path, [entry])
    path.write_text(text := damage(path.read_text()))
    with pytest.raises(InvalidInput, match=rf"tuned\.json.*{message}"):
        update_library(path, [entry])
    assert path.read_text() == text


def test_a_write_that_fails_half_way_leaves_the_old_library(tmp_path, entry, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    update_library(path := tmp_path / "tuned.json", [entry])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolError, match="No space"):
        update_library(path, [replace(entry, problem=BIASED)])
    assert list(read_library(path)) == [entry]
