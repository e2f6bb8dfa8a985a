"""Times the warp-specialised loop's candidates on a GPU, for the cost model's fit."""

import datetime
import json
import multiprocessing
import random
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from cost_problems import LONG_FLOPS, known_problems, long_problems, middling_problems, random_problems
from cost_timings import TARGET, VERSION

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import Unsupported
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3
from gemmsmith.problem.epilogue.function import SECOND_HALF
from gemmsmith.problem.records import to_record
from gemmsmith.runtime import open_device
from gemmsmith.runtime.prepared import kernel_sources, prepare_solution
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.selection import estimate_microseconds, ranked
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.selection.ranking import _buildable
from gemmsmith.solution import geometry
from gemmsmith.tuning.workers.periodic import uneven_ends
from gemmsmith.tuning.workers.timing import SpacedGraphs, calls_per_graph, sets_needed

FITTING_SEED = 1
HELD_OUT_EVERY = 6  # Of the random shapes. The fit never sees these.
TIMING_PROCESSES = 5  # One times while the others bind and capture.
SHORT, LONG = (400, 3), (1200, 6)  # The microseconds of each graph, and the rounds.
POOL_BYTES = {BF16: 4_500_000_000, E4M3: 2 << 30, None: 1 << 29}  # Of each type of input. Outputs have bf16's.
MOST_ROWS, CHOICES = 2**20, 8  # Of a gathered operand, and the times that it names each row.
PATTERN = 1_000_003 * 16  # Random values, which are repeated through a pool.


def _problems(short, long):
    """Each with whether it is held out."""
    draws = {random_problems: short, middling_problems: long, long_problems: long}
    drawn = [problem for draw, count in draws.items() for problem in draw(FITTING_SEED, count)]
    held_out = [number % HELD_OUT_EVERY == 0 for count in draws.values() for number in range(count)]
    return [*((each, False) for each in known_problems()), *zip(drawn, held_out, strict=True)]


def _candidates(problem):
    """The model's favourites, and a sample of the runners-up. A type that few problems share gets fewer."""
    usual, broad = (ranked(problem, TARGET, None, {"loop": "copy_engine"}, broad=each) for each in (False, True))
    chance, is_common = random.Random(repr(problem)), problem.type == dense_problem(64, 64, 64, BF16).type
    is_plain = not (problem.type.epilogue.function or problem.type.ragged_axis)
    if problem.flops >= LONG_FLOPS[0]:
        forms = {g.solution for g in _buildable(problem.type, TARGET, (), False)}
        whole = [each for each in broad if replace(each, mapping=8) in forms]
        divided = [each for each in broad if (each.stream_k or each.split_k > 1) and each.tile_m * each.tile_n >= 2**15]
        runners_up = chance.sample(whole[10:20], min(2, len(whole[10:])))
        best = [*usual[:2], *whole[:10], *runners_up, *divided[: 2 * is_plain], *broad[: 6 * is_common]]
    elif is_common:
        best = [*usual[:5], *broad[:32], *chance.sample(broad[32:160], min(16, len(broad[32:])))]
    else:
        best = usual[:8]
    return [each for each in dict.fromkeys(best) if not (each.pack_a or each.pack_b)]


def _compiles(problem_type, solution):
    with suppress(Unsupported):
        return all(source.compile() for source in kernel_sources(geometry(problem_type, solution, TARGET)).values())


class _Pools:
    """Device memory from which any problem's tensors are cut, so that nothing is uploaded for each."""

    def __init__(self, lock):
        self.lock, self.stack, self.device = lock, ExitStack(), open_device("sm_90a", "cuda")
        self.stream = self.stack.enter_context(self.device.stream())
        self.graphs = SpacedGraphs(self.device, self.stream, self.stack)
        self.sizes = {}
        self.outputs = self._allocated(POOL_BYTES[BF16])
        self.offsets = self.stack.enter_context(self.device.allocation(4096))
        self.rows = self.stack.enter_context(self.device.allocation(4 * MOST_ROWS))
        self.inputs = cache(self._random)

    def _allocated(self, size):
        start = self.stack.enter_context(self.device.allocation(size))
        self.sizes[start] = size
        return start

    def _random(self, dtype):
        from cuda.bindings import driver

        start = self._allocated(POOL_BYTES.get(dtype, POOL_BYTES[None]))
        pattern = np.random.default_rng(0).standard_normal(PATTERN // dtype.bytes, np.float32).astype(dtype.numpy)
        with self.lock:
            self.device.upload(start, pattern.ctypes.data, PATTERN)
            for at in range(PATTERN, self.sizes[start] - PATTERN, PATTERN):
                driver.cuMemcpyDtoD(start + at, start, PATTERN)
            self.device.synchronize()
        return start

    def sets(self, problem):
        sizes = {name: round_up(tensor_bytes(problem, name) + 4096, 512) for name in problem.type.tensors}
        count = sets_needed(sum(sizes.values()), self.device.chip.l2_bytes)
        if axis := problem.type.ragged_axis:
            ends = uneven_ends(problem.sizes[axis], problem.batch)
            self.device.write(self.offsets, ends)
        if problem.type.gathered:  # As a router leaves them: each group's tokens are in order.
            tokens = np.random.default_rng(0).integers(ends[-1] // CHOICES, size=ends[-1], dtype=np.int32)
            self.device.write(self.rows, np.concatenate([*map(np.sort, np.split(tokens, ends))]))
        sets, taken = [{"offsets": self.offsets, "rows": self.rows} for _ in range(count)], {}
        for addresses in sets:
            for name, tensor in problem.type.tensors.items():
                pool = self.outputs if name in problem.type.outputs else self.inputs(tensor.dtype)
                addresses[name] = pool + taken.get(pool, 0)
                taken[pool] = taken.get(pool, 0) + sizes[name]
            addresses[SECOND_HALF] = addresses["b"] + problem.places * problem.dense_strides("b").n
        assert all(size <= self.sizes[pool] for pool, size in taken.items())
        return sets

    def timers(self, problem, solutions, microseconds):
        sets = self.sets(problem)
        scalars = scalar_arguments(problem.type, dict.fromkeys(problem.type.epilogue.scalars, 1))
        scalars |= {"rows.count": MOST_ROWS, "rows.step": 4}

        def timer(solution):
            prepared = prepare_solution(problem, self.device, solution)
            estimate = estimate_microseconds(problem, prepared.geometry, self.device.chip)
            calls = calls_per_graph(estimate, len(sets), microseconds)
            return self.graphs.timer(lambda i: prepared.run(sets[i % len(sets)], scalars, self.stream.handle), calls)

        with self.lock:
            self.graphs.spacer_microseconds  # noqa: B018  # It is timed on first use, which needs the card alone.
        return {solution: timer(solution) for solution in solutions}

    def times(self, problem, solutions):
        """The clock drifts from round to round, so each time is first taken relative to its round's."""
        microseconds, rounds = LONG if problem.flops >= LONG_FLOPS[0] else SHORT
        timers = list(self.timers(problem, solutions, microseconds).values())
        times, chance = np.zeros((rounds, len(timers))), np.random.default_rng(0)
        with self.lock:
            for row in times:
                for index in chance.permutation(len(timers)):
                    row[index] = timers[index]()
        pace = np.median(times / np.median(times, axis=0), axis=1, keepdims=True)
        return dict(zip(solutions, np.median(times / pace, axis=0).tolist(), strict=True))


_pools = None


def _start_timing(lock):
    global _pools
    _pools = _Pools(lock)


def _time(job):
    return job, _pools.times(*job[:2]), _pools.device.chip


def compiled_jobs(problems):
    with multiprocessing.Pool() as pool:
        candidates = pool.map(_candidates, [problem for problem, _ in problems], 2)
        kernels = list(
            {(p.type, s.compiled_part()) for (p, _), own in zip(problems, candidates, strict=True) for s in own}
        )
        built = {each for each, fits in zip(kernels, pool.starmap(_compiles, kernels, 4), strict=True) if fits}
    print(f"{len(built)} of {len(kernels)} kernels compiled", flush=True)
    return [
        (problem, [each for each in own if (problem.type, each.compiled_part()) in built], is_held_out)
        for (problem, is_held_out), own in zip(problems, candidates, strict=True)
    ]


def measure(path, short="330", long="240", seconds="300"):
    time_jobs(path, compiled_jobs(_problems(int(short), int(long))), float(seconds))


def time_jobs(path, jobs, seconds):
    """It stops after that many seconds, and keeps what it has."""
    jobs, kernels, entries, deadline = [job for job in jobs if job[1]], {}, [], time.monotonic() + seconds
    with multiprocessing.Pool(TIMING_PROCESSES, _start_timing, (multiprocessing.Lock(),)) as pool:
        for (problem, _, is_held_out), times, chip in pool.imap_unordered(_time, jobs):  # noqa: B007
            rows = [
                [kernels.setdefault(replace(s, split_k=1, mapping=8), len(kernels)), s.split_k, s.mapping, round(us, 2)]
                for s, us in times.items()
            ]
            entries.append({"problem": to_record(problem), "held_out": is_held_out, "rows": rows})
            if time.monotonic() > deadline:
                break
    head = {"version": VERSION, "card": to_record(chip), "date": datetime.date.today().isoformat()}
    lists = {"kernels": [*map(to_record, kernels)], "problems": entries}
    lines = {
        name: ",\n".join(json.dumps(each, separators=(",", ":")) for each in items) for name, items in lists.items()
    }
    body = "".join(f',\n"{name}": [\n{text}\n]' for name, text in lines.items())
    Path(path).write_text(json.dumps(head).removesuffix("}") + body + "}\n")
    print(f"{sum(len(entry['rows']) for entry in entries)} timings of {len(entries)} problems")
