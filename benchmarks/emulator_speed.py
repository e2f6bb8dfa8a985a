"""The processor time that the emulator takes for a 512-cubed bf16 product, with every check on.

python benchmarks/emulator_speed.py [TARGET ...]

Each run parses and decodes the text afresh. Generating the kernel and checking the result are not timed.
"""

import sys
import time
from statistics import median

from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.runtime import prepare
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.host import mistakes, sample_call
from gemmsmith.targets import target_named

RUNS = 3


def main():
    problem = dense_problem(512, 512, 512, BF16)
    for name in sys.argv[1:] or ("gfx942", "gfx950", "gfx1201", "gfx1250"):
        prepared, seconds = prepare(problem, EmulatedDevice(target_named(name))), []
        for _ in range(RUNS):
            call, device = sample_call(problem), EmulatedDevice(target_named(name))
            expected, start = call.expected(), time.process_time()
            call.run_on(device, device.bind(prepared.kernels, prepared.launches))
            seconds.append(time.process_time() - start)
            assert not mistakes(expected)
        print(f"{name}  {prepared.solution.name}  {median(seconds):.2f} s")


if __name__ == "__main__":
    main()
