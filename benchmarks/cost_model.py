"""Fits the warp-specialised cost model to cards' timings, and judges it on shapes that it has never seen.

python benchmarks/cost_model.py fit                       # Needs PyTorch, and no GPU. Rewrites fit.json.
python benchmarks/cost_model.py measure card.json         # Needs the GPU for three minutes. Put it in timings/.
python benchmarks/cost_model.py judge                     # Needs the GPU: untuned against tuned, on 40 shapes.
"""

import json
import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from cost_measuring import measure
from cost_problems import random_problems
from cost_timings import read_timings

from gemmsmith.problem.records import to_record
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection.specialized import cost
from gemmsmith.selection.specialized import fit as model
from gemmsmith.selection.specialized.demands import demands
from gemmsmith.selection.specialized.kernel_set import DREAD
from gemmsmith.tuning.workers.timing import Workbench, interleaved_medians

TIMINGS = sorted(Path(__file__).with_name("timings").glob("*.json"))
JUDGING_SEED = 2
NETWORKS, HIDDEN, STEPS, DECAY = 3, 48, 1800, 0.1
LEVEL = 0.35  # The weight of an error that all of a problem's solutions share.
REGRET, DOUBT = 0.6, 0.02  # The weight of choosing badly, and the gap in log time at which a choice is in doubt.
# Where no timing holds it, a model is free to hope. So the candidates that were left out count as this much slower.
UNTIMED, UNTIMED_SLOWNESS = 32, 1.04


def fitted_to(of_cards):
    """What counts is the order among each problem's fastest solutions, far more than the times themselves."""
    import torch

    traits, sizes = (
        tables[0]._make(np.concatenate(tables, axis=1))
        for tables in ([each.traits for each in of_cards], [each.sizes for each in of_cards])
    )
    times = np.concatenate([each.microseconds for each in of_cards])
    numbers = np.concatenate([each.problems * len(of_cards) + card for card, each in enumerate(of_cards)])
    groups = np.unique(numbers, return_inverse=True)[1]

    def tensor(array):
        return torch.tensor(np.asarray(array, np.float32), device="cuda" if torch.cuda.is_available() else "cpu")

    fastest = np.array([np.nanmin(times[groups == group]) for group in range(groups.max() + 1)])[groups]
    is_timed = ~np.isnan(times)
    times = np.where(is_timed, times, UNTIMED_SLOWNESS * fastest)
    wanted, weight = tensor(np.log(times)), tensor(is_timed * ((fastest / times) ** 3 + 0.03))
    group = tensor(groups).long()

    regret = tensor(np.log(times / fastest))
    # Selection adds a price for sustained power, which timings in turn do not show. It must not raise their level.
    heat = tensor(cost.heat(traits, demands(traits, sizes)))

    def summed(values):
        return values.new_zeros(groups.max() + 1).index_add(0, group, values)[group]

    def descend(predict, parameters, steps, rate, decay):
        optimiser = torch.optim.AdamW([each.requires_grad_() for each in parameters], rate, weight_decay=decay)
        slowing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            optimiser.zero_grad()
            error = predict() - wanted
            shared = summed(error * weight) / summed(weight)
            level = shared + summed(heat * weight) / summed(weight)
            misfit = weight * (((error - shared) ** 2 + 0.015**2).sqrt() + LEVEL * (level**2 + 0.02**2).sqrt())
            appeal = (-(error - shared + regret) / DOUBT).clamp(-30, 30).exp()
            chance_of_choice = appeal / summed(appeal)
            dreaded = chance_of_choice * regret * (1 + DREAD * regret.clamp(max=0.3))
            (misfit.sum() / weight.sum() + REGRET * dreaded.sum() / (groups.max() + 1)).backward()
            optimiser.step()
            slowing.step()
        return [each.detach().cpu().numpy().astype(float) for each in parameters]

    def bounded(changes):
        return cost.bounded(*on_device, model.Rates(*start * changes.exp()))[0].log()

    tables = traits, sizes, demands(traits, sizes)
    on_device, start = [table._make(map(tensor, table)) for table in tables], tensor(model.fitted().rates)
    changes = torch.zeros_like(start)
    (logs,) = descend(lambda: bounded(changes), [changes], 150, 0.05, 0.1)
    rates = model.Rates(*np.array(model.fitted().rates) * np.exp(logs))

    time, shares = cost.bounded(*tables, rates)
    features = shares | cost.features(*tables, time)
    seen = np.stack([*features.values()], axis=-1)
    mean, spread, chance = seen.mean(axis=0), seen.std(axis=0) + 0.05, np.random.default_rng(0)
    shapes = (len(mean), HIDDEN), (HIDDEN,), (HIDDEN,)
    base, standard = tensor(np.log(time)), tensor((seen - mean) / spread)

    def trained():
        network = model.Correction((*features,), *(tensor(chance.normal(0, 0.08, shape)) for shape in shapes))
        return descend(lambda: base + network.of_table(standard, torch), network[1:], STEPS, 0.01, DECAY)

    # Selection takes the most hopeful of many estimates, so their noise matters. Several networks average it out.
    weights, biases, outputs = (np.hstack(parts) for parts in zip(*(trained() for _ in range(NETWORKS)), strict=True))
    outputs = outputs / NETWORKS
    correction = model.Correction((*features,), weights / spread[:, None], biases - mean / spread @ weights, outputs)
    return model.Fit(tuple(each.card for each in of_cards), rates, correction)


def fit(*paths):
    paths = paths or TIMINGS
    cards, rates, correction = fitted_to([read_timings(path, held_out=False, untimed=UNTIMED) for path in paths])
    record = {
        "cards": [*map(to_record, cards)],
        "rates": {name: float(f"{rate:.4g}") for name, rate in rates._asdict().items()},
        "weights": dict(zip(correction.inputs, correction.weights.round(4).tolist(), strict=True)),
        "biases": correction.biases.round(4).tolist(),
        "outputs": correction.outputs.round(4).tolist(),
    }
    Path(model.__file__).with_name("fit.json").write_text(json.dumps(record).replace("], ", "],\n") + "\n")
    model.fitted.cache_clear()
    for path, held_out in product(paths, (False, True)):
        timings = read_timings(path, held_out=held_out)
        counts = f"{len(timings.microseconds)} timings of {timings.problems.max() + 1} problems"
        print(f"{timings.card.name}, {'held out' if held_out else 'fitted'}: {counts}")
        for name, card in (("corrected", timings.card), ("rates alone", replace(timings.card, l2_bytes=0))):
            predicted = cost.microseconds(timings.traits, timings.sizes, card)
            shares, error = timings.shares_of_best(predicted), np.median(abs(predicted / timings.microseconds - 1))
            first = f"{geometric_mean(shares):.1%} of the best timed, {min(shares):.1%} at worst"
            print(f"    {name}: the first choice reaches {first}; median error {error:.1%}")


def judge(seconds="60"):
    from gemmsmith.tuning.search.run import tune

    device, problems, shares = open_device("sm_90a", "cuda"), random_problems(JUDGING_SEED, 40), []
    with tempfile.TemporaryDirectory() as folder:
        results = tune(problems, Path(folder, "library.json"), device="cuda", budget=float(seconds))
    for result in results:  # Timed afresh: the search's own minimum is biased.
        problem = result.problem
        sides = {"untuned": prepare(problem, device), "tuned": prepare_solution(problem, device, result.entry.solution)}
        with Workbench(problem, device) as bench:
            assert not [line for side in sides.values() for line in bench.check(side)]
            times = interleaved_medians({name: bench.timer(side) for name, side in sides.items()})
        shares.append(times["tuned"] / times["untuned"])
        names = [f"{name} {times[name]:.1f} us ({side.solution.name})" for name, side in sides.items()]
        print(f"{problem.m}x{problem.n}x{problem.k}", *names, sep="  ")
    print(f"{device.chip.name}: untuned reaches {geometric_mean(shares):.1%} of tuned on {len(shares)} shapes")
    print(f"worst shape: {min(shares):.1%}")


if __name__ == "__main__":
    {"measure": measure, "fit": fit, "judge": judge}[sys.argv[1]](*sys.argv[2:])
