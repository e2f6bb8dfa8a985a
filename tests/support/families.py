"""Where `benchmarks/stress.py` draws its kernels: at random, or one of each family by name."""

from functools import partial

from support.cases import SPLITS, TYPES, Chance, Family, first_buildable
from support.contractions import ContractionFamily
from support.encodings import ENCODED_TYPES, LOW_BIT_TYPES

from gemmsmith.problem import Epilogue

KINDS = ("dense", "encoded", "low-bit", "contraction")
HOPPER_FORMS = {
    "ping-pong": {"ping_pong": True, "cluster_m": 1, "cluster_n": 1},
    "ping-pong pair": {"ping_pong": True, "cluster_m": 2, "cluster_n": 1},
    "ping-pong stream-k": {"ping_pong": True, "stream_k": 3},
    "multicast both ways": {"cluster_m": 2, "cluster_n": 2},
    "multicast stream-k": {"cluster_m": 1, "cluster_n": 2, "stream_k": 2},
    "cluster_k": {"cluster_k": 4},
    "cluster_k and slices": {"cluster_k": 2, **SPLITS["single kernel"]},
    "exchanged operands": {"swap": True},
    "packed": {"pack_a": True, "pack_b": True},
    "bulk stores": {"store": "bulk"},
    "held stores": {"store_in_loop": True, "grid": 2},
    "held stores, stream-k": {"store_in_loop": True, "store_interval": 2, "stream_k": 2, "grid": 4},
    "remapped stores": {"store": "remap"},
    "varying rows": {"tile_rows": 24, "grid": 2},
    "varying rows, ping-pong pair": {"tile_rows": 40, "ping_pong": True, "cluster_m": 2},
    "K in both directions": {"serpentine_k": True, "grid": 2, "split_k": 2},
    "two stages": {"stages": 2},
}


def random_family(seed, device, kinds=KINDS):
    """Dense products are drawn twice as often as each other kind."""
    chance = Chance(f"kind {seed}")
    kind = chance.choice([*kinds, *(kind for kind in kinds if kind == "dense")])
    if kind == "contraction":
        return ContractionFamily.seeded(seed, device)
    types = {"encoded": ENCODED_TYPES, "low-bit": LOW_BIT_TYPES}.get(kind)
    return Family.seeded(seed, device, types=types and chance.choice(list(types)))


def named_families(target):
    """Each takes a device, and gives a family."""
    plain = {"batching": "single", "aligned": True, "epilogue": Epilogue()}
    types = ("bf16", "f32", "tf32", "f64", "c64", "i8", "e4m3", "f32 as bf16", *ENCODED_TYPES)
    assert set(types) <= {*TYPES, *ENCODED_TYPES}
    traits = {name: {**plain, "types": name, "fixed": {"split_k": 1}} for name in types}
    traits["unaligned"] = {**plain, "types": "f16", "aligned": False, "fixed": {"loop": "cooperative"}}
    for name in ("strided", "pointers", "ragged_m", "ragged_k"):
        traits[name] = {"types": "bf16", "batching": name}
    for loop in ("cooperative", "copy_engine")[: 1 + bool(target.copy_engine)]:
        for name, fixed in SPLITS.items():
            if loop == "cooperative" or name != "teams":
                traits[f"{loop}, {name}"] = {"types": "f16", "batching": "strided", "fixed": {"loop": loop, **fixed}}
    for name, fixed in HOPPER_FORMS.items() if target.multiplies_from_shared else ():
        traits[name] = {
            "types": "bf16",
            "batching": "strided",
            "aligned": True,
            "fixed": {"loop": "copy_engine", **fixed},
        }
    draws = {name: partial(Family.seeded, **each) for name, each in traits.items()}
    draws |= {f"contraction {number}": partial(ContractionFamily.seeded, types="bf16") for number in (1, 2, 3)}
    return {name: partial(first_buildable, draw, name) for name, draw in draws.items()}
