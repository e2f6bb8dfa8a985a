"""Candidates for the Tensor Data Mover: the cooperative loop's tiles, with a ring that the mover fills."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.problem import ProblemType
from gemmsmith.selection.cooperative_menu import cooperative_menu
from gemmsmith.selection.menu import Family, Fields, Menu, either
from gemmsmith.targets import Target

STAGES = 3  # One is read while two are filled.
_ONLY_FOR_THE_MOVER = ("engine_operands", "engine_separate_waves", "engine_split", "engine_iterate")


def mover_menu(kind: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Menu:
    operands = fixed.get("engine_operands", "ab")
    is_asked = "loop" in fixed or not fixed.keys().isdisjoint((*_ONLY_FOR_THE_MOVER, "cluster_m", "cluster_n"))
    gathers = (kind.tensors[side].strided or _transposes(kind, side, fixed) for side in operands)
    if not is_asked and any(gathers):
        return  # Threads do better than a mover that takes one element at a time.
    routes = {f"direct_to_shared_{side}": False for side in "ab"}
    for family in cooperative_menu(kind, target, {**routes, **fixed}, broad):
        entries = list(family)
        yield _with_ring(entries, kind, fixed, {}, may_pack=is_asked)
        for extra in ({"cluster_m": 2, "cluster_n": 2}, {"engine_separate_waves": True}) if broad else ():
            yield _with_ring(entries, kind, fixed, extra, may_pack=is_asked)


def _transposes(kind: ProblemType, side: str, fixed: Mapping[str, Any]) -> bool:
    return fixed.get(f"k_major_{side}") not in (None, kind.tensors[side].fastest == "k")


def _with_ring(
    entries: list[Fields], kind: ProblemType, fixed: Mapping[str, Any], extra: Fields, *, may_pack: bool
) -> Family:
    """What the mover cannot read is packed first, but only for a caller who asked for the mover."""
    operands = fixed.get("engine_operands", "ab")
    packings = ("", *operands, *(["ab"] if operands == "ab" else [])) if may_pack else ("",)
    loaded = [name for name in kind.tensors if kind.operand_of(name) and name not in tuple(operands)]
    common = {"loop": "copy_engine", "k_interleave": 1, "direct_to_shared_a": False, "direct_to_shared_b": False}
    common["buffer_load"] = not any(kind.tensors[name].far for name in loaded)
    for packed in packings:
        for entry in entries:
            for ring in _rings(fixed):
                yield entry | common | ring | extra | {f"pack_{side}": True for side in packed}


def _rings(fixed: Mapping[str, Any]) -> list[Fields]:
    if (ahead := fixed.get("prefetch_global")) is not None:
        return [{"stages": ahead + 1}, {"stages": max(ahead, 1)}]
    return [{"stages": count, "prefetch_global": max(1, count - 1)} for count in either(fixed, "stages", (STAGES, 2))]
