"""Fits the warp-specialised cost model to a card's timings, and judges it on shapes that it has never seen.

python benchmarks/cost_model.py fit                       # Needs PyTorch, and no GPU. Rewrites fit.json.
python benchmarks/cost_model.py measure timings.json      # Needs the GPU: about three minutes. Then `fit timings.json`.
python benchmarks/cost_model.py judge                     # Needs the GPU: untuned against tuned, on 40 shapes.
"""

import json
import sys
import tempfile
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
from gemmsmith.tuning.workers.timing import Workbench, interleaved_medians

TIMINGS = Path(__file__).with_name("timings") / "h100.json"
JUDGING_SEED = 2
HIDDEN, STEPS, DECAY = 48, 2000, 0.2


def fitted_to(timings):
    """What counts is the order among each problem's fastest solutions, far more than the times themselves."""
    import torch

    card, traits, sizes, times, groups = timings

    def tensor(array):
        return torch.tensor(np.asarray(array, np.float32), device="cuda" if torch.cuda.is_available() else "cpu")

    fastest = np.array([times[groups == group].min() for group in range(groups.max() + 1)])[groups]
    wanted, weight, group = tensor(np.log(times)), tensor((fastest / times) ** 3 + 0.03), tensor(groups).long()

    def summed(values):
        return values.new_zeros(groups.max() + 1).index_add(0, group, values)[group]

    def descend(predict, parameters, steps, rate, decay):
        optimiser = torch.optim.AdamW([each.requires_grad_() for each in parameters], rate, weight_decay=decay)
        slowing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            optimiser.zero_grad()
            error = predict() - wanted
            shared = summed(error * weight) / summed(weight)
            (weight * (((error - shared) ** 2 + 0.015**2).sqrt() + 0.1 * (shared**2 + 0.01).sqrt())).mean().backward()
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
    network = model.Correction((*features,), *(tensor(chance.normal(0, 0.08, shape)) for shape in shapes))
    base, standard = tensor(np.log(time)), tensor((seen - mean) / spread)
    weights, biases, outputs = descend(
        lambda: base + network.of_table(standard, torch), network[1:], STEPS, 0.01, DECAY
    )
    correction = model.Correction((*features,), weights / spread[:, None], biases - mean / spread @ weights, outputs)
    return model.Fit(card, rates, correction)


def fit(path=TIMINGS):
    seen = read_timings(path, held_out=False)
    card, rates, correction = fitted_to(seen)
    record = {
        "card": to_record(card),
        "rates": {name: float(f"{rate:.4g}") for name, rate in rates._asdict().items()},
        "weights": dict(zip(correction.inputs, correction.weights.round(4).tolist(), strict=True)),
        "biases": correction.biases.round(4).tolist(),
        "outputs": correction.outputs.round(4).tolist(),
    }
    Path(model.__file__).with_name("fit.json").write_text(json.dumps(record).replace("], ", "],\n") + "\n")
    model.fitted.cache_clear()
    for name, timings in (("fitted", seen), ("held out", read_timings(path, held_out=True))):
        predicted = cost.microseconds(timings.traits, timings.sizes, card)
        shares, error = timings.shares_of_best(predicted), np.median(abs(predicted / timings.microseconds - 1))
        print(f"{name}: {len(predicted)} timings of {len(shares)} problems; median error {error:.1%}")
        print(
            f"    the first choice reaches {geometric_mean(shares):.1%} of the best timed, {min(shares):.1%} at worst"
        )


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
