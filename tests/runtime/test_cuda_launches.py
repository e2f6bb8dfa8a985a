"""What repeated launches ask of the NVIDIA driver, which is a stand-in here."""

import threading
from collections import Counter
from types import SimpleNamespace

from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.cuda import driver, executable, workspace


def test_calls_with_changing_pointers_allocate_once(monkeypatch):
    asked = Counter()

    def call(name, *args):
        asked[name] += 1
        return 1 << 20

    def raw(name, *types, **options):
        return lambda *args: call(name) and 0

    for module in (driver, executable, workspace):
        monkeypatch.setattr(module, "raw", raw)
        monkeypatch.setattr(module, "call", call, raising=False)
    prepared = prepare(dense_problem(64, 64, 512, BF16), open_device("sm_90a", "emulator"), fixed={"split_k": 2})
    device = SimpleNamespace(lock=threading.RLock(), context_address=0, workspaces=workspace.Workspaces())
    functions = {role: (1, source.build().signature) for role, source in prepared.kernels.items()}
    launch = executable.CudaExecutable(device, functions, prepared.launches).launch
    for index in range(1000):
        launch({"a": 4096 + 16 * index, "b": 256, "d": 512 * (1 + index % 3)}, {}, 0)
    assert asked["cuLaunchKernelEx"] == 2000  # The product and its finishing kernel.
    assert {name: count for name, count in asked.items() if "Mem" in name} == {
        "cuMemAllocAsync": 1,
        "cuMemsetD8Async": 1,
    }
