"""Damaged workloads, libraries, manifests, trial stores, settings and activations: each is read or refused.

python benchmarks/damaged_input.py [TRIES_FOR_EACH_READER [READER ...]]
"""

import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fuzz.readers import READERS, unpack_good_inputs

from gemmsmith import Error


def main(tries: int, names: list[str]) -> int:
    escaped: set[tuple[str, int | None, type]] = set()
    with tempfile.TemporaryDirectory() as folder:
        unpack_good_inputs(folder)
        for reader in (reader for reader in READERS if reader.__name__ in names or not names):
            counts, slowest = Counter[str](), 0.0
            for seed in range(tries):
                start = time.process_time()
                try:
                    reader(random.Random(seed), Path(folder))
                    counts["read"] += 1
                except Error:
                    counts["refused"] += 1
                except Exception as error:
                    counts["ESCAPED"] += 1
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    if (place := (frame.filename, frame.lineno, type(error))) not in escaped:
                        escaped.add(place)
                        print(f"{reader.__name__}, seed {seed}: {traceback.format_exc(limit=-3)[:1500]}")
                slowest = max(slowest, time.process_time() - start)
            print(f"{reader.__name__}: {dict(counts)}; the slowest took {slowest:.2f} s", flush=True)
    return int(bool(escaped))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:]))
