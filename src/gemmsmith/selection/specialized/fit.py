"""The numbers of the warp-specialised loop's cost model, and the cards that they were fitted on.

`python benchmarks/cost_model.py fit` writes `fit.json` from the timings in `benchmarks/timings/`.
"""

import functools
import json
import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.problem.records import from_record
from gemmsmith.targets import Chip

MOST_CORRECTION = 0.4  # Of the time's logarithm.
SAME_RATE = 0.03  # Two cards of one model report rates that are at least this close.


class Rates(NamedTuple):
    """Microseconds for one unit of each demand, at the first fitted card's clock."""

    launch: Any
    exposed_launch: Any
    cluster_launch: Any
    warmed: Any
    multiply: Any
    operand_reads: Any
    promotion: Any
    lone_promotion: Any
    scale: Any
    stage_turn: Any
    box_turn: Any
    ingest: Any
    issue: Any
    gather: Any
    l2: Any
    shared_l2: Any
    latency: Any
    refill: Any
    sharing: Any
    out_of_step: Any
    store: Any
    direct_store: Any
    remap: Any
    narrow_store: Any
    epilogue_step: Any
    unstaged: Any
    held: Any
    restart: Any
    walk: Any
    exchange: Any
    finishing: Any
    partials: Any
    meeting: Any
    meeting_part: Any
    dram: Any
    unhinted: Any
    dram_imbalance: Any
    scattered: Any
    flop_energy: Any
    operand_energy: Any
    l2_energy: Any
    dram_energy: Any
    burst: Any
    launch_sharpness: Any
    sharpness: Any


class Correction(NamedTuple):
    """A network with one hidden layer. `weights` has a row for each of its named inputs."""

    inputs: tuple[str, ...]
    weights: Any
    biases: Any
    outputs: Any

    def __call__(self, features: Mapping[str, Any]) -> Any:
        columns = np.broadcast_arrays(*(features[name] for name in self.inputs))
        return self.of_table(np.stack(columns, axis=-1, dtype=np.float32))

    def of_table(self, table: Any, xp: Any = np) -> Any:
        return MOST_CORRECTION * xp.tanh(xp.tanh(table @ self.weights + self.biases) @ self.outputs)


class Fit(NamedTuple):
    cards: tuple[Chip, ...]
    rates: Rates
    correction: Correction

    def is_of(self, chip: Chip) -> bool:
        """Whether `chip` has a fitted card's sizes and rates. Its name may be the driver's or a target's."""
        return any(_is_like(chip, card) for card in self.cards)


def _is_like(chip: Chip, card: Chip) -> bool:
    rates = (chip.clock_ghz, card.clock_ghz), (chip.memory_gb_per_s, card.memory_gb_per_s)
    same_sizes = (chip.compute_units, chip.l2_bytes) == (card.compute_units, card.l2_bytes)
    return same_sizes and all(math.isclose(*pair, rel_tol=SAME_RATE) for pair in rates)


@functools.cache
def fitted() -> Fit:
    record = json.loads(resources.files(__package__).joinpath("fit.json").read_text())
    arrays = (
        np.array(part, np.float32) for part in ([*record["weights"].values()], record["biases"], record["outputs"])
    )
    correction = Correction(tuple(record["weights"]), *arrays)
    return Fit(tuple(from_record(Chip, card) for card in record["cards"]), Rates(**record["rates"]), correction)
