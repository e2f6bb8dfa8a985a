"""Launching a kernel: dispatching its work-groups, and noticing when none of them can go on."""

import math
from functools import partial

import numpy as np

from gemmsmith.emulator.batch import Batch
from gemmsmith.emulator.clusters import MAX_CLUSTER, Clusters
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.faults import Fault, Findings
from gemmsmith.emulator.hazards import Pipeline
from gemmsmith.emulator.initial_state import Grid, set_up
from gemmsmith.emulator.inspector import Inspector
from gemmsmith.emulator.instructions.jumps import CODE_BASE
from gemmsmith.emulator.kernel import Kernel, decode
from gemmsmith.emulator.lds import Lds
from gemmsmith.emulator.memory import Array, Memory
from gemmsmith.emulator.ordering import SharedMemory
from gemmsmith.emulator.parser import Program
from gemmsmith.emulator.runner import Runner

RESIDENT_THREADS = 16384
MAX_THREADS = 1024
MAX_ARGUMENT_BYTES = 2**20
ARGUMENT_ALIGN = 64  # Compilers widen a load of the last arguments up to this boundary.
PAGE_BYTES = 4096
IDLE_ROUNDS = 3  # With no progress and no store, after which it is a deadlock.


def launch(
    program: Program,
    arguments: bytes,
    *,
    groups: int | Grid,
    threads: int,
    memory: Memory,
    resident: int | None = None,
    seed: int | None = None,
    dynamic_lds: int = 0,
    cluster: int | None = None,
    inspector: Inspector | None = None,
    max_instructions: int | None = None,
    findings: list[Fault] | None = None,
) -> None:
    """Run `groups` work-groups, `resident` at a time; with a `seed`, in shuffled order. The first finding is raised.

    `groups` may be a grid of x, y and z. Reports then number its work-groups with x running fastest.
    `dynamic_lds` adds to the descriptor's LDS bytes. `max_instructions` limits each wave. `cluster` work-groups
    start together, even if fewer are `resident`; by default as many as the metadata says. With a list of `findings`,
    hazards, races and missing waits are added to it, and the run goes on.
    """
    kernel = decode(program)
    grid = groups if isinstance(groups, tuple) else (groups, 1, 1)
    groups = math.prod(grid)
    cluster = _cluster_size(program, kernel, cluster, grid[0])
    lds_bytes = kernel.descriptor.get("group_segment_fixed_size", 0) + dynamic_lds
    if not 0 <= lds_bytes <= kernel.chip.lds_bytes:
        raise Fault("bad launch", f"{program.target} has {kernel.chip.lds_bytes} bytes of LDS, not {lds_bytes}")
    if not 0 < threads <= MAX_THREADS or min(grid) < 0 or (resident is not None and resident < 1):
        raise Fault("bad launch", f"threads must be 1 to {MAX_THREADS}, groups at least 0 and resident at least 1")
    if inspector and (empty := inspector.dump_lines - {step.line for step in kernel.steps}):
        raise Fault("nothing to dump", "this line holds no instruction", min(empty))
    if inspector and inspector.dump_lines and not 0 <= inspector.dump_group < groups:
        raise Fault("nothing to dump", f"there are {groups} work-groups, and none is number {inspector.dump_group}")
    if (size := max(len(arguments), kernel.descriptor.get("kernarg_size", 0), 1)) > MAX_ARGUMENT_BYTES:
        raise Fault("bad launch", f"the emulator takes {MAX_ARGUMENT_BYTES} bytes of arguments, not {size}")
    block = np.frombuffer(arguments.ljust(size + -size % ARGUMENT_ALIGN, b"\0"), np.uint8)
    memory.map(block)
    if program.code:
        first = min(int(label, 16) for label in program.labels)
        memory.map_constant(CODE_BASE + first, program.code + bytes(-(first + len(program.code)) % PAGE_BYTES))
    clusters = np.arange(groups).reshape(-1, cluster)
    order = (clusters if seed is None else np.random.default_rng(seed).permutation(clusters)).ravel()
    resident = max(cluster, resident or RESIDENT_THREADS // threads)
    waves = -(-threads // kernel.lanes)
    found = Findings(findings)
    shared = SharedMemory(memory, kernel.chip, groups, waves, found)

    def start(numbers: Array) -> Cohort:
        lds = Lds(len(numbers), waves, lds_bytes, found, drops_far=kernel.chip.forgives_addresses)
        lds.on_access = partial(inspector.note_lds, kernel.chip) if inspector else None
        shape = kernel.vector_registers, waves, kernel.lanes
        c = Cohort(numbers, shape, lds, Clusters(numbers, cluster), shared, Pipeline(kernel.chip, kernel.lanes, found))
        set_up(c, kernel, grid, threads, block)
        c.pc = program.entry
        return c

    runner = Runner(kernel, inspector, max_instructions, found)
    batches = list[Batch]()
    idle = 0
    with np.errstate(all="ignore"):
        while batches or len(order):
            before = runner.progress, shared.changes
            free = (resident - sum(batch.resident for batch in batches)) // cluster * cluster
            if free and len(order):
                batches.append(Batch(start(order[:free])))
                order = order[free:]
            for batch in batches:
                batch.advance(runner)
            batches = [batch for batch in batches if batch.resident]
            idle = idle + 1 if before == (runner.progress, shared.changes) else 0
            if idle == IDLE_ROUNDS:
                batches[0].check_races()
                raise _deadlock(kernel, batches[0], len(order))


def _cluster_size(program: Program, kernel: Kernel, asked: int | None, groups: int) -> int:
    size = next(size for size in (asked, program.cluster, 1) if size is not None)
    if program.cluster not in (None, size):
        raise Fault("bad launch", f"the metadata asks for clusters of {program.cluster}, not {size}")
    largest = MAX_CLUSTER if kernel.chip.has_clusters else 1
    if not 1 <= size <= largest:
        raise Fault("bad launch", f"a cluster on {program.target} has 1 to {largest} work-groups, not {size}")
    if groups % size:
        raise Fault("bad launch", f"{groups} work-groups do not fill clusters of {size}")
    return size


def _deadlock(kernel: Kernel, batch: Batch, unstarted: int) -> Fault:
    if not batch.yielded:
        c, detail = batch.clustered[0], "not every work-group of the cluster will signal this barrier"
        return c.place(Fault("deadlock", detail, kernel.steps[c.pc - 1].line))
    c, detail = batch.yielded[0], "this loop waits for a change that no running wave will make"
    if unstarted:
        detail += f", and keeps {unstarted} work-group(s) from starting"
    return c.place(Fault("deadlock", detail, kernel.steps[c.pc].line))
