"""Tensile's names for dealing tiles to work-groups, which have changed between versions, brought to one set.

{"TileProcessingStrategy": "StreamK", "PersistentXCCMapping": 8}  ->  {"StreamK": 3, "StreamKXCCMapping": 8}
"""

from collections.abc import Iterator, Mapping
from typing import Any

from gemmsmith.errors import Unsupported

Asked = Mapping[str, Any]

# For each newer name, the older ones that say the same.
OLDER_NAMES = {
    "TileProcessingStrategy": ("StreamK", "StreamKForceDPOnly"),
    "PersistentXCCMapping": ("StreamKXCCMapping",),
}
_STRATEGIES = {"None": (0, 0), "StreamK": (3, 0), "DataParallel": (3, 1)}
_QUEUED = (4, 5)  # StreamK=3, with the work taken from a queue.
_TILE_CHIPLETS = ("WorkGroupMappingXCC", "WorkGroupMappingXCCGroup")


def in_older_names(asked: Asked) -> dict[str, Any]:
    """Return the same request without the newer names, and without those that another overrides."""
    older = dict(asked)
    if older.get("StreamK") in _QUEUED:
        older["StreamK"] = 3
    for name, olds in OLDER_NAMES.items():
        if name in older:
            value = older.pop(name)
            for old, meant in zip(olds, _STRATEGIES.get(value, (value,)), strict=True):
                if older.setdefault(old, meant) != meant:
                    raise Unsupported(f"{name}={value} and {old}={asked[old]} disagree; drop one")
    if older.get("WorkGroupMapping") == 0:  # Tensile then chooses at run time, so the choice is ours.
        del older["WorkGroupMapping"]
    if _remaps_twice(asked):
        older = {name: value for name, value in older.items() if name not in _TILE_CHIPLETS}
    return older


def overridden_names(asked: Asked) -> Iterator[str]:
    """Yield the names whose values ask for something that `in_older_names` leaves out."""
    if _remaps_twice(asked):
        yield from (name for name in _TILE_CHIPLETS if name in asked)
    if asked.get("StreamK") in _QUEUED:
        yield "WorkAssignment"


def _remaps_twice(asked: Asked) -> bool:
    """Tensile renumbers Stream-K's work-groups by chiplet, and then their tiles. Our kernels renumber once."""
    is_persistent = (
        asked.get("StreamK") or asked.get("stream_k") or asked.get("TileProcessingStrategy", "None") != "None"
    )
    remaps_groups = asked.get("StreamKXCCMapping") or asked.get("PersistentXCCMapping")
    return bool(is_persistent and remaps_groups and asked.get("WorkGroupMappingXCC", 1) not in (0, 1))
