"""Feeds the emulator damaged kernels and made-up instructions. Each must run or draw a report, never a traceback.

python benchmarks/emulator_fuzz.py [DAMAGED KERNELS] [INSTRUCTIONS]
"""

import sys
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from gemmsmith import emulator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from emulator.damage import damaged, made_up
from emulator.generated_products import generated

TARGETS = ("gfx900", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")


def run_damaged(case, seed):
    case.mistakes(emulator.parse(damaged(case.text, seed)), max_instructions=5000)


def trials(kernels, instructions):
    cases = [generated(target, 24, 24, 40, tile_m=32, tile_n=32, tile_k=32) for target in TARGETS]
    for seed in range(kernels):
        yield f"kernel {seed}", partial(run_damaged, cases[seed % len(cases)], seed)
    for seed in range(instructions):
        yield f"instruction {seed}", partial(made_up, seed)


def main():
    kernels, instructions = [*map(int, sys.argv[1:]), *(2000, 30_000)[len(sys.argv) - 1 :]]
    outcomes, places = Counter(), set()
    for name, trial in trials(kernels, instructions):
        try:
            outcomes[getattr(trial(), "kind", "ran")] += 1
        except emulator.Fault as fault:
            outcomes[fault.kind] += 1
        except Exception as error:
            outcomes["TRACEBACK"] += 1
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "gemmsmith" in frame.filename]
            if (place := f"{Path(frames[-1].filename).name}:{frames[-1].lineno}") not in places:
                places.add(place)
                print(f"{place}: {repr(error)[:100]} from {name}")
    print(*(f"{count:7} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    sys.exit(bool(places))


if __name__ == "__main__":
    main()
