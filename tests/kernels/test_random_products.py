"""Seeded random products against the float64 reference. `benchmarks/stress.py` runs many more."""

from functools import partial

import pytest
from support.cases import SPLITS, TYPES, Family, first_buildable
from support.devices import COPY_ENGINE, on
from support.families import HOPPER_FORMS, random_family
from support.public_calls import PUBLIC_TYPES, PublicFamily

from gemmsmith.problem import Epilogue


def check(family):
    for case in range(2 if family.device.is_emulated else 6):
        assert family.failures(integers=case % 2 == 0, small=family.device.is_emulated) == [], family


@on("gfx942", "sm_90a")
@pytest.mark.parametrize("types", TYPES)
def test_every_type(device, types):
    traits = {"types": types, "epilogue": Epilogue(), "batching": "single", "split": "whole"}
    check(Family.first_buildable(f"{types} {device.target.name}", device, **traits))


@on("gfx942", "sm_90a")
@pytest.mark.parametrize("split", SPLITS)
def test_every_way_of_splitting_k_with_a_random_type_and_epilogue(device, split):
    for seed in range(1 if device.is_emulated else 2):
        check(Family.first_buildable(f"{split} {device.target.name} {seed}", device, split=split))


@on("gfx942", "sm_80")
@pytest.mark.parametrize("batching", ["strided", "pointers", "ragged_m", "ragged_k"])
def test_every_form_of_batching_with_a_random_type_and_epilogue(device, batching):
    check(Family.first_buildable(f"{batching} {device.target.name}", device, batching=batching))


@on()
@pytest.mark.parametrize("seed", range(3))
def test_any_size_layout_stride_and_alignment(device, seed):
    traits = {"types": ("bf16", "f16")[seed % 2], "epilogue": Epilogue(), "aligned": False, "split": "whole"}
    check(Family.first_buildable(f"strides {device.target.name} {seed}", device, **traits))


@on("sm_90a", gpu=("sm_90a",))
@pytest.mark.parametrize("form", HOPPER_FORMS)
def test_every_form_of_the_copy_engine_loop(device, form):
    fixed = {**(COPY_ENGINE if device.is_emulated else {"loop": "copy_engine"}), **HOPPER_FORMS[form]}
    second = ("f16", "single") if "tile_rows" in fixed else ("e4m3", "single" if "stream_k" in fixed else "ragged_m")
    for types, batching in [("bf16", "strided"), second][: 1 if device.is_emulated else 2]:
        check(
            Family.first_buildable(f"{form} {types}", device, types=types, batching=batching, aligned=True, fixed=fixed)
        )


@on("gfx950", gpu=("sm_90a",))
@pytest.mark.parametrize("kind", ["encoded", "contraction"])
def test_the_other_kinds_that_the_stress_run_draws(device, kind):
    check(first_buildable(partial(random_family, kinds=[kind]), kind, device))


@on("gfx942")
def test_the_public_calls_that_the_stress_run_draws(device):
    assert PublicFamily.numbered(list(PUBLIC_TYPES).index("f64"), device).failures(runs=2) == []
