"""The fitted model against timings that the fit never saw, and on other cards."""

import runpy
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest

from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.selection import estimate_microseconds, ranked
from gemmsmith.selection.specialized import cost
from gemmsmith.selection.specialized.demands import traits
from gemmsmith.selection.specialized.fit import fitted
from gemmsmith.solution import geometry
from gemmsmith.targets import target_named

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
# Most of the H200's timings are of a throttled card, whose clock wanders by a tenth from one problem to the next.
MEDIAN_ERRORS = {"NVIDIA H100 80GB HBM3": 0.03, "NVIDIA H200": 0.05}
HOPPER = target_named("sm_90a")


@pytest.fixture(scope="module", params=["h100", "h200"])
def held_out(request):
    read_timings = runpy.run_path(str(BENCHMARKS / "cost_timings.py"))["read_timings"]
    return read_timings(BENCHMARKS / "timings" / f"{request.param}.json", held_out=True)


def share_of_best(timings, chip):
    return geometric_mean(timings.shares_of_best(cost.microseconds(timings.traits, timings.sizes, chip)))


def test_the_first_choice_is_nearly_the_fastest_on_held_out_shapes(held_out):
    assert share_of_best(held_out, held_out.card) >= 0.98
    predicted = cost.microseconds(held_out.traits, held_out.sizes, held_out.card)
    assert np.median(abs(predicted / held_out.microseconds - 1)) <= MEDIAN_ERRORS[held_out.card.name]


def test_the_rates_alone_serve_another_card(held_out):
    other = replace(held_out.card, l2_bytes=40 << 20)
    assert 0.95 <= share_of_best(held_out, other) < share_of_best(held_out, held_out.card)


def test_the_correction_belongs_to_the_cards_that_were_timed(held_out):
    assert held_out.card in fitted().cards
    assert fitted().is_of(HOPPER.chip)
    for change in ({"compute_units": 114}, {"clock_ghz": 1.4}, {"memory_gb_per_s": 3600}):
        assert not fitted().is_of(replace(HOPPER.chip, **change))


@pytest.mark.parametrize(
    ("sizes", "rate"),
    [((8192, 8192, 8192), "clock_ghz"), ((8192, 8192, 8192), "compute_units"), ((1, 16384, 16384), "memory_gb_per_s")],
)
def test_halving_the_rate_that_bounds_a_product_about_doubles_its_time(sizes, rate):
    problem = dense_problem(*sizes, BF16)
    g = geometry(problem.type, ranked(problem, HOPPER)[0], HOPPER)
    slower = replace(HOPPER.chip, **{rate: getattr(HOPPER.chip, rate) / 2})
    assert 1.7 < estimate_microseconds(problem, g, slower) / estimate_microseconds(problem, g, HOPPER.chip) < 2.2


@pytest.mark.parametrize("card", fitted().cards, ids=lambda card: card.name)
def test_groups_of_a_few_rows_get_a_tile_of_few_rows(card):
    problem = dense_problem(512, 1536, 2048, BF16, batch=128, batching="ragged_m")
    assert ranked(problem, HOPPER, card)[0].tile_m <= 32


@pytest.mark.parametrize(("fixed", "stages"), [({}, 8), ({"stages": 3}, 3)])
def test_a_low_tile_is_priced_with_the_stages_that_its_launch_has(fixed, stages):
    problem = dense_problem(96, 128, 64, BF16)
    shape = {"tile_m": 256, "tile_n": 128, "tile_rows": 48, "cluster_m": 1}
    g = geometry(problem.type, ranked(problem, HOPPER, fixed=shape | fixed)[0], HOPPER)
    assert traits(g).stages == g.stages_for(48) == stages
