"""The interpreter reports what hardware would get wrong. Most faults here are a right kernel less one step."""

from dataclasses import replace

import numpy as np
import pytest

from gemmsmith import emulator, ir
from gemmsmith.errors import DeviceError
from gemmsmith.ir.interpreter import Descriptor, interpret
from gemmsmith.kernels import MAIN
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.runtime import prepare
from gemmsmith.runtime.emulated import EmulatedDevice, aligned_bytes
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.targets import target_named

HOPPER = target_named("sm_90a")
RING = {"loop": "copy_engine", "tile_m": 64, "tile_n": 64, "stages": 2, "cluster_k": 1, "cluster_n": 1, "split_k": 1}


def without(block, is_dropped):
    for op in block:
        op.blocks = [without(inner, is_dropped) for inner in op.blocks]
    return [op for op in block if not is_dropped(op)]


def run_without(name, hot_loop=None, **fixed):
    """Drops every such operation, or only those in the producer's (0) or the consumers' (1) main loop."""
    problem = dense_problem(128, 64, 320, BF16)
    prepared = prepare(problem, EmulatedDevice(HOPPER), None, {**RING, "cluster_m": 1, **fixed})
    kernel = prepared.kernels[MAIN].build()
    loops = [op for op in ir.walk(kernel.body) if op.name == "loop" and op.attrs["hot"]]
    dropped = {op for op in ir.walk(kernel.body if hot_loop is None else loops[hot_loop].blocks[0]) if op.name == name}
    assert dropped or not name
    broken = replace(kernel, body=without(kernel.body, dropped.__contains__))
    device = EmulatedDevice(HOPPER, seed=0)
    run = device.bind({MAIN: replace(prepared.kernels[MAIN], build=lambda: broken)}, prepared.launches)
    return check(replace(prepared, device=device, run=run), sample_call(problem))


def test_the_whole_kernel_passes():
    assert run_without("") == []


@pytest.mark.parametrize(
    ("name", "hot_loop", "fixed", "report"),
    [
        ("signal_arrive", 1, {}, "deadlock"),
        ("copy_tile", 0, {}, "deadlock"),
        ("signal_wait", 1, {}, "read before it is full"),
        ("signal_wait", 0, {}, "after it was refilled|still being read|more arrivals|deadlock"),
        ("wait", None, {"store": "direct"}, "still being read|before its multiply was waited for"),
        ("cluster_barrier", None, {"cluster_m": 2}, "before it is initialised"),
    ],
    ids=["no release", "no copy", "consumer runs ahead", "producer runs ahead", "multiply in flight", "no set-up"],
)
def test_a_missing_step_is_reported(name, hot_loop, fixed, report):
    with pytest.raises(DeviceError, match=report):
        run_without(name, hot_loop, **fixed)


@pytest.mark.parametrize("fence", ["release", "acquire"])
def test_partial_sums_without_their_fence_are_reported(fence):
    with pytest.raises(DeviceError, match="no release and acquire"):
        run_without(fence, split_k=2, split_algorithm="MultipleBufferSingleKernel")


@pytest.mark.parametrize("poll", ["load", "atomic"])
def test_polling_for_a_work_group_that_cannot_start_is_a_deadlock(poll):
    with ir.building("wait_for_last", HOPPER, 32) as builder:
        flag = ir.Pointer(ir.window(ir.param("flag", ir.I64)), mask=ir.lane_id().eq(0))
        with ir.when(ir.group_id().eq(2)):
            ir.store(flag, ir.constant(1), 4, cache="coherent")
        with ir.when(ir.group_id().eq(0) | ir.param("all_wait").eq(1)), ir.loop():
            seen = ir.load(flag, 4, cache="coherent") if poll == "load" else ir.atomic("add", flag, ir.constant(0))
            ir.break_if(ir.first_lane(seen) > 0)
    kernel = builder.finish()

    def run(resident, all_wait):
        memory, flag = emulator.Memory(), np.zeros(1, np.int32)
        interpret(kernel, {"flag": memory.map(flag), "all_wait": all_wait}, groups=3, memory=memory, resident=resident)
        return flag[0]

    assert run(resident=3, all_wait=1) == run(resident=2, all_wait=0) == 1
    with pytest.raises(DeviceError, match=r"deadlock.*global memory"):
        run(resident=2, all_wait=1)


@pytest.mark.parametrize(("offset", "report"), [(64, "outside shared buffer 'small'"), (2, "misaligned")])
def test_a_bad_shared_address_is_reported(offset, report):
    with ir.building("stray", HOPPER, 32) as builder:
        small, _ = ir.shared("small", 64), ir.shared("next", 64)
        ir.store_shared(small, ir.param("offset"), ir.constant(0), 4)
    with pytest.raises(DeviceError, match=report):
        interpret(builder.finish(), {"offset": offset}, groups=1, memory=emulator.Memory())


def test_a_bulk_store_spills_into_the_rest_of_its_last_16_bytes():
    with ir.building("bulk", HOPPER, 32) as builder:
        ir.store_tile(ir.tensor_map("map"), (0, 0), ir.shared("box", 8 * 32), 0)
        ir.wait(ir.commit("store"))
    memory, rows = emulator.Memory(), aligned_bytes(64, 0).reshape(2, 32)
    descriptor = Descriptor(memory.map(rows), extents=(3, 2), strides=(2, 32), box=(16, 8))
    interpret(builder.finish(), {"map": descriptor}, groups=1, memory=memory)
    assert np.count_nonzero(rows, axis=1).tolist() == [16, 16]
    with pytest.raises(DeviceError, match="copy engine would refuse"):
        replace(descriptor, address=descriptor.address + 2)


def test_a_box_must_start_a_multiple_of_16_bytes_into_its_row():
    with ir.building("bulk", HOPPER, 32) as builder:
        ir.store_tile(ir.tensor_map("map"), (5, 0), ir.shared("box", 8 * 32), 0)
        ir.wait(ir.commit("store"))
    memory = emulator.Memory()
    descriptor = Descriptor(memory.map(aligned_bytes(64, 0)), extents=(16, 2), strides=(2, 32), box=(16, 8))
    with pytest.raises(DeviceError, match="starts 10 bytes into its row"):
        interpret(builder.finish(), {"map": descriptor}, groups=1, memory=memory)
