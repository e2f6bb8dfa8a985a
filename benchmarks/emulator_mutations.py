"""Deletes each wait, barrier and no-op in turn, and counts how often the emulator's checker reports it.

python benchmarks/emulator_mutations.py [PATTERN] [--misses]     # PATTERN picks kernels by name.

A deletion is caught only by a report; a wrong result does not count. Every deletion is counted, harmless or not.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from gemmsmith import emulator
from gemmsmith.problem.dtypes import BF16, E2M1, E4M3

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from emulator.compiled_products import PRODUCTS, product_name
from emulator.generated_products import generated

KINDS = {"waits": r"s_wait", "barriers": r"s_barrier", "no-ops": r"[sv]_nop"}
MATRIX_TARGETS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")
TARGETS = ("gfx900", "gfx1030", *MATRIX_TARGETS)
TILE = {"loop": "cooperative", "tile_m": 32, "tile_n": 32, "tile_k": 32}
SOLUTIONS = {
    "plain": TILE,
    "one-buffer-remap": {**TILE, "stages": 1, "prefetch_global": 1, "store": "remap"},
    "split": {**TILE, "split_k": 2, "split_algorithm": "MultipleBufferSingleKernel"},
}
MOVED = {**TILE, "loop": "copy_engine"}
MX = {"dtype": E4M3, "encoding": {"scaling": "mx", "dtype_b": E2M1, "out_dtype": BF16}, "tile_k": 128}
SPARSE = {"encoding": {"sparse": "a"}, "tile_k": 64}
OTHERS = {
    "gfx942-sparse": TILE | SPARSE,
    "gfx950-sparse": TILE | SPARSE,
    "gfx950-mx": TILE | MX,
    "gfx1201-sparse": TILE | SPARSE,
    "gfx1250-moved": MOVED,
    "gfx1250-moved-a": {**MOVED, "engine_operands": "a"},
    "gfx1250-moved-separately": {**MOVED, "engine_separate_waves": True, "engine_split": True},
    "gfx1250-moved-cluster": {**MOVED, "cluster_m": 2, "cluster_n": 2},
    "gfx1250-moved-split": {**SOLUTIONS["split"], **MOVED},
    "gfx1250-moved-mx": MOVED | MX,
    "gfx1250-moved-sparse": MOVED | SPARSE,
}
DEPTHS = (184, 24, 64, 96)  # One kernel runs them all. Each takes another way through its loops.


def compiled_kernels(wanted):
    for product in PRODUCTS:
        if wanted(name := product_name(product)):
            case = product[0](*product[1:])
            yield "LLVM's", name, case.text, [lambda p, case=case: not np.array_equal(case.run(p), case.expected)]


def our_solutions():
    for target in TARGETS:
        for label, parameters in SOLUTIONS.items():
            if target in MATRIX_TARGETS or "store" not in parameters:
                yield f"{target}-{label}", parameters
    yield from OTHERS.items()


def our_kernels(wanted):
    for label, parameters in our_solutions():
        if wanted(name := f"ours-{label}"):
            # Multiply-adds step through K's tail one by one. An odd K reaches every step, and with K
            # contiguous in neither operand it does not change the kernel.
            target, scale = label.partition("-")[0], parameters["tile_k"] // TILE["tile_k"]
            layout, depths = ("rcr", DEPTHS) if target in MATRIX_TARGETS else ("crr", (*DEPTHS, 191))
            cases = [generated(target, 40, 40, scale * depth, layout=layout, **parameters) for depth in depths]
            yield "ours", name, cases[0].text, [case.mistakes for case in cases if case.text == cases[0].text]


def is_reported(program, runs):
    try:
        for run in runs:
            run(program)
    except emulator.Fault:
        return True
    return False


def main():
    pattern = re.compile(next((word for word in sys.argv[1:] if word != "--misses"), ""))
    tried, caught = Counter(), Counter()
    for kernels in (compiled_kernels, our_kernels):
        for author, name, text, runs in kernels(pattern.search):
            program, lines = emulator.parse(text), text.split("\n")
            assert not any(run(program) for run in runs), f"{name} is wrong before any deletion"
            tried[author, "kernels"] += 1
            for inst in program.instructions:
                if kind := next((kind for kind, start in KINDS.items() if re.match(start, inst.opcode)), None):
                    is_caught = is_reported(program.without(inst.line), runs)
                    for key in ((author, kind), (author, "all"), ("both", "all")):
                        tried[key] += 1
                        caught[key] += is_caught
                    if not is_caught and "--misses" in sys.argv:
                        print(f"{name}:{inst.line}: {' / '.join(map(str.strip, lines[inst.line - 2 : inst.line + 1]))}")
    for (author, kind), count in sorted(tried.items()):
        share = f"{caught[author, kind]} of {count} caught, {caught[author, kind] / count:.1%}"
        print(f"{author:7}{kind:9}{count if kind == 'kernels' else share}")


if __name__ == "__main__":
    main()
