"""Whether memory stays flat over a million calls with changing pointers. It needs a GPU and PyTorch.

python benchmarks/memory_growth.py [CALLS]

The GPU's figure is the whole card's, so nothing else may run on it meanwhile.
"""

import sys
from pathlib import Path

import torch

import gemmsmith


def memory_mib() -> tuple[float, float]:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(resident.split()[1]) / 1024, (total - free) / 2**20


def growth(calls: int) -> None:
    """A's address is new on every call, and the kernel takes a workspace."""
    pool, b = (
        torch.ones(calls * 8 + 64 * 512, dtype=torch.bfloat16, device="cuda"),
        torch.ones(64, 512, device="cuda").bfloat16().T,
    )
    split = gemmsmith.plan(pool[: 64 * 512].view(64, 512), b, solution={"split_k": 2}).solution
    readings = []
    for index in range(calls):
        gemmsmith.matmul(pool.as_strided((64, 512), (512, 1), index * 8), b, solution=split if index % 2 else None)
        if index in (calls // 100, calls - 1):
            readings.append(memory_mib())
    host, device = (after - before for before, after in zip(*readings, strict=True))
    print(f"over {calls:,} calls, memory grew by {host:.1f} MiB on the host and {device:.1f} MiB on the GPU")


if __name__ == "__main__":
    growth(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
