"""What launches ask of the NVIDIA driver, which is a stand-in here."""

import itertools
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.runtime import prepare
from gemmsmith.runtime.cuda import device, driver, executable, overlap, tensor_maps, workspace
from gemmsmith.targets import target_named

PRIMARY, GREEN, OF_ANOTHER_CARD = 100, 200, 300
IN_PRIMARY, CONTEXT_FREE = 11, 12  # Handles of kernels.


class Driver:
    """It keeps a stack of contexts, counts calls, and notes the context and kernel of each launch."""

    def __init__(self):
        self.contexts, self.asked, self.launches, self.stream_ids = [PRIMARY], Counter(), [], itertools.repeat(1)

    def __getattr__(self, name):
        return (lambda *arguments: (0, self.call(name, *arguments))) if name.startswith("cu") else getattr(cu, name)

    def cuCtxGetDevice(self):
        return int(not self.contexts[-1]), int(self.contexts[-1] == OF_ANOTHER_CARD)

    def call(self, name, *arguments):
        self.asked[name] += 1
        if name == "cuCtxPushCurrent":
            self.contexts.append(*arguments)
        elif name == "cuCtxPopCurrent":
            self.contexts.pop()
        elif name == "cuCtxGetCurrent":
            arguments[0]._obj.value = self.contexts[-1]
        elif name == "cuStreamGetId":
            executable.ctypes.c_uint64.from_address(arguments[1]).value = next(self.stream_ids)
        elif name == "cuLaunchKernelEx":
            self.launches.append((self.contexts[-1], arguments[1].value))
        answers = {"cuDevicePrimaryCtxRetain": PRIMARY, "cuModuleGetFunction": IN_PRIMARY}
        return {**answers, "cuLibraryGetKernel": CONTEXT_FREE}.get(name, 1)


@pytest.fixture
def stand_in(monkeypatch):
    """Gives the driver, and a function that launches a split product through it."""
    fake = Driver()
    for module in (device, driver, executable, overlap, tensor_maps, workspace):
        monkeypatch.setattr(module, "cu", fake, False)
        monkeypatch.setattr(module, "raw", lambda name, *_, **__: lambda *given: fake.call(name, *given) and 0, False)
    facts = {"MULTIPROCESSOR_COUNT": 132, "L2_CACHE_SIZE": 50 << 20, "MEMORY_CLOCK_RATE": 2_619_000}
    facts["CLOCK_RATE"] = 1_980_000
    card = SimpleNamespace(handle=0, name="A card", capability=(9, 0), lock=device.fork_safe_lock())
    card.attribute = lambda name: facts.get(name, 5120)
    monkeypatch.setattr(device, "_card", lambda index: card)
    gpu = device.CudaDevice(0, target_named("sm_90a"))
    run = prepare(dense_problem(64, 64, 512, BF16), gpu, fixed={"split_k": 2}).run
    return fake, lambda a=4096, d=512: run({"a": a, "b": 256, "d": d}, {}, 0)


def test_calls_with_changing_pointers_allocate_once(stand_in):
    fake, launch = stand_in
    for index in range(1000):
        launch(4096 + 16 * index, 512 * (1 + index % 3))
    assert fake.asked["cuLaunchKernelEx"] == 2000  # The product and its finishing kernel.
    assert {name: count for name, count in fake.asked.items() if "cuMem" in name} == {"cuMemAllocAsync": 1}


def test_each_descriptor_is_encoded_for_its_own_sizes_and_address(stand_in, monkeypatch):
    gpu = device.CudaDevice(0, target_named("sm_90a"))

    def encode(result, element, rank, address, extents, *rest):
        result.raw = f"{address.value} {extents._obj[1]} rows".encode().ljust(len(result))
        return 0

    monkeypatch.setattr(gpu.tensor_maps, "_encode", encode)
    runs = {m: prepare(dense_problem(m, 64, 512, BF16), gpu, fixed={"split_k": 2}).run for m in (61, 62)}
    for m, a in ((61, 4096), (62, 4096), (61, 8192), (62, 8192), (61, 4096), (62, 4096)):
        runs[m]({"a": a, "b": 256, "d": 512}, {}, 0)
        seen = set(re.findall(rb"\d+ \d+ rows", runs[m].__self__._buffers[0]))
        assert seen == {b"%d %d rows" % (a, m), b"256 64 rows"}


@pytest.mark.parametrize(
    ("current", "launched"),
    [
        (PRIMARY, (PRIMARY, IN_PRIMARY)),
        (GREEN, (GREEN, CONTEXT_FREE)),
        (OF_ANOTHER_CARD, (PRIMARY, IN_PRIMARY)),
        (0, (PRIMARY, IN_PRIMARY)),
    ],
)
def test_a_launch_stays_in_the_callers_context_of_the_card(stand_in, current, launched):
    fake, launch = stand_in
    fake.contexts = [current]
    launch()
    assert (fake.launches, fake.contexts) == ([launched] * 2, [current])


def test_short_lived_streams_never_wait_for_the_context_which_would_break_a_capture(stand_in):
    fake, launch = stand_in
    fake.stream_ids = itertools.count(1)
    for _ in range(1000):
        launch()
    assert not fake.asked["cuCtxSynchronize"]
    assert fake.asked["cuMemAllocAsync"] - fake.asked["cuMemFreeAsync"] == 256


def test_in_a_graph_a_call_overlaps_only_a_kernel_of_ours(stand_in, monkeypatch):
    nodes, overlapped = [1], []

    def start(config, *rest):
        nodes.append(nodes[-1] + 1)
        overlapped.append(cu.CUlaunchConfig(_ptr=config.value).numAttrs == 1)
        assert int(cu.CUlaunchConfig(_ptr=config.value).hStream) == 5
        return 0

    monkeypatch.setattr(overlap.Overlap, "is_capturing", lambda self, stream: True)
    monkeypatch.setattr(overlap, "call", lambda name, stream: (1, 77, None, nodes[-1:], 1))
    gpu = device.CudaDevice(0, target_named("sm_90a"))
    alone = {f"cluster_{axis}": 1 for axis in "mnk"}  # A cluster's size would be an attribute too.
    run = prepare(dense_problem(64, 64, 512, BF16), gpu, fixed={"split_k": 2, **alone}).run
    run.__self__._binder.start = start
    for is_after_a_stranger in (False, False, True):
        nodes += [nodes[-1] + 1] * is_after_a_stranger
        run({"a": 4096, "b": 256, "d": 512}, {}, 5)
    assert overlapped == [False, True, True, True, False, True]  # Each call has a finishing kernel.
