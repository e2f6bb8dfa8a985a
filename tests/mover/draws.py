"""Seeded random solutions for the Tensor Data Mover, on operands of any type, layout, alignment and batching."""

from correctness.cases import SPLITS, TYPES, Chance, Family, random_type

from gemmsmith.problem import Epilogue, Problem
from gemmsmith.runtime.prepared import prepare_first
from gemmsmith.selection import ranked

_FOR_EACH_OPERAND = {
    "k_major": (False, True),
    "pad": (0, 4, 8, 16),
    "pad_interval": (0, 64, 256, 1024, 2048),
    "cache": ("streaming", "coherent"),
}
VALUES = {
    **{f"{name}_{side}": values for name, values in _FOR_EACH_OPERAND.items() for side in "ab"},
    "swap": (False, True),
    "workers_m": (1, 2, 3),
    "stages": (1, 2, 4),
    "prefetch_global": (0, 1, 2, 3, 5),
    "prefetch_local": (0, 2),
    "store": ("remap",),
    "persistent": (True,),
    "prefetch_across_tiles": (True,),
    "store_in_loop": (True,),
}
_OF_THE_MOVER = {
    "engine_operands": ("a", "b"),
    "engine_separate_waves": (True,),
    "engine_split": (True,),
    "engine_iterate": ("a", "b", "ab"),
    "cluster_m": (2, 3),
    "cluster_n": (2,),
}


def drawn(seed, device):
    """Raises `Unsupported` if the draw cannot be built."""
    chance = Chance(f"mover {seed}")
    types = chance.choice([*TYPES, *["bf16", "f16", "e4m3", "i8"] * 4])
    kind, multiples = random_type(chance, types, epilogue=None if chance.one_in(5) else Epilogue(alpha=True))
    fixed = {name: chance.choice(VALUES[name]) for name in chance.sample(list(VALUES), chance.randint(0, 3))}
    fixed |= {name: chance.choice(values) for name, values in _OF_THE_MOVER.items() if chance.one_in(4)}
    fixed |= {"split_k": 1, **SPLITS[chance.choice([*SPLITS, "whole", "whole"])]}
    if fixed["split_k"] > 1:
        fixed["split_contiguous"] = chance.one_in(2)
    rows = 48 if fixed.get("workers_m") == 3 else chance.pick(16, 32, 32, 64)
    depth = chance.pick(64, 128, 128, 192) // kind.factor_types[0].bytes * fixed.get("local_split", 1)
    fixed |= {"loop": "copy_engine", "tile_m": rows, "tile_n": chance.pick(16, 32, 48), "tile_k": depth}
    typical = Problem(kind, 256, 256, 256)
    solution = prepare_first(typical, device, ranked(typical, device.target, device.chip, fixed)).solution
    return Family(chance, device, kind, multiples, solution)
