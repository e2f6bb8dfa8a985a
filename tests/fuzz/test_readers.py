"""Damaged input gives a result or a `gemmsmith.Error`. `benchmarks/damaged_input.py` tries many more."""

import random
from contextlib import suppress

import pytest
from fuzz.readers import READERS, unpack_good_inputs

from gemmsmith import Error

TRIES = 60


@pytest.mark.parametrize("reader", READERS, ids=lambda reader: reader.__name__)
def test_damage_is_refused_or_harmless(reader, tmp_path):
    unpack_good_inputs(tmp_path)
    accepted = 0
    for seed in range(TRIES):
        with suppress(Error):
            reader(random.Random(seed), tmp_path)
            accepted += 1
    assert 0 < accepted < TRIES
