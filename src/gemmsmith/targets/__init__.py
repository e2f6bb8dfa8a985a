"""Hardware facts as tables: limits, matrix instructions and their layouts."""

import re

from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.targets.amd import AMD_TARGETS, AmdTarget, with_features
from gemmsmith.targets.layout import Digit, Layout
from gemmsmith.targets.nvidia import NVIDIA_TARGETS, targets_for
from gemmsmith.targets.target import MAX_ACCESS_BYTES, Chip, MatrixInstruction, Target

TARGETS: dict[str, Target] = {target.name: target for target in (*NVIDIA_TARGETS, *AMD_TARGETS)}


def target_named(name: str) -> Target:
    """Also takes an AMD target id, such as gfx942:sramecc+:xnack-."""
    processor, *features = str(name).split(":")
    if processor not in TARGETS:
        card = re.fullmatch(r"sm_(\d{1,2})(\d)[af]?", processor)
        if card and (served := targets_for((int(card[1]), int(card[2])))):
            raise InvalidInput(f"unknown target {processor!r}; such a card runs the kernels of {served[0].name}")
        raise unknown("target", processor, TARGETS)
    target = TARGETS[processor]
    if features and not isinstance(target, AmdTarget):
        raise InvalidInput(f"only AMD targets take features after a colon; write just {processor}")
    return with_features(target, features) if features and isinstance(target, AmdTarget) else target


__all__ = [
    "MAX_ACCESS_BYTES",
    "TARGETS",
    "AmdTarget",
    "Chip",
    "Digit",
    "Layout",
    "MatrixInstruction",
    "Target",
    "target_named",
]
