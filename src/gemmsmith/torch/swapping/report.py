"""Saying what `swap` took, what it left, and whether our speed is known on this GPU."""

import functools
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

LOG = logging.getLogger("gemmsmith")
MEASURED_CARDS = ("H100", "H200")
# These may multiply by their weights without calling a Linear.
BYPASSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
_LOOKED_UP = (nn.Embedding, nn.EmbeddingBag)
_MOST_NAMED = 6


@dataclass
class Report:
    taken: dict[int, int] = field(default_factory=dict)  # From the `id` of a weight to its elements.
    done: Counter[str] = field(default_factory=Counter)  # Such as "fused MLP".
    reasons: dict[nn.Module, str] = field(default_factory=dict)  # Why a module was left.
    unquantized: dict[nn.Module, str] = field(default_factory=dict)  # Why a frozen layer kept its weight.

    def take(self, weight: Tensor) -> None:
        self.taken[id(weight)] = weight.numel()

    def say(self, model: nn.Module) -> None:
        """Write one line to the log, which goes to stderr by default.

        Linear layers that were missed also get a warning.
        """
        weights, left = dict(self.taken), []
        for name, module in model.named_modules():
            own = {id(each): each.numel() for each in _multiplied(module) if id(each) not in self.taken}
            weights |= own
            if own:
                left.append(f"{name or 'the model'} ({self.reasons.get(module, type(module).__name__)})")
        share = sum(self.taken.values()) / max(sum(weights.values()), 1)
        percent = min(100 * share, 99.9) if left else 100
        done = ", ".join(f"{count} {what}{'s' * (count > 1)}" for what, count in self.done.items())
        parts = [f"gemmsmith took {percent:.1f}% of the weights that this model multiplies by: {done}."]
        parts += [f"It left {_listing(left)}."] if left else []
        whole = [
            f"{name} ({self.unquantized[each]})" for name, each in model.named_modules() if each in self.unquantized
        ]
        parts += [f"It did not quantise {_listing(whole)}."] if whole else []
        LOG.warning(" ".join(parts))
        if missed := [f"{name or 'the model'} ({type(each).__name__})" for name, each in self._missed(model)]:
            message = f"{_listing(missed)} may still use PyTorch's products; rewrite them with plain nn.Linear"
            warnings.warn(message, stacklevel=3)

    def _missed(self, model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
        for name, module in model.named_modules():
            is_missed = isinstance(module, nn.Linear) and any(
                id(each) not in self.taken for each in _multiplied(module)
            )
            is_parametrized = isinstance(module, nn.Linear) and hasattr(module, "parametrizations")
            if (is_missed or is_parametrized or isinstance(module, BYPASSING)) and module not in self.reasons:
                yield name, module


def _multiplied(module: nn.Module) -> list[Tensor]:
    """Return its own matrices and filters. A table of embeddings is not one, nor is a stack of one that is added."""
    if isinstance(module, _LOOKED_UP):
        return []
    parameters = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
    return [each for each in parameters if each.ndim == 2 or (each.ndim > 2 and each.shape[0] > 1)]


def _listing(names: list[str]) -> str:
    """Names that differ only in the number of a layer are given once, as `layers.*.router`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    entries = [pattern if len(members) > 1 else members[0] for pattern, members in groups.items()]
    rest = entries[_MOST_NAMED:]
    return ", ".join(entries[:_MOST_NAMED]) + (f" and {len(rest)} more" if rest else "")


def note_unmeasured_chip(model: nn.Module) -> None:
    """A model that is still on the CPU is taken to be bound for the current GPU."""
    devices = {each.device for each in model.parameters() if each.is_cuda}
    if not devices and not torch.cuda.is_available():
        _note("")
    for device in devices or [None] * torch.cuda.is_available():
        _note(torch.cuda.get_device_name(device))


@functools.cache
def _note(card: str) -> None:
    if not card:
        LOG.warning("gemmsmith's speed has not been measured here: with no GPU, kernels are emulated.")
    elif not any(measured in card for measured in MEASURED_CARDS):
        LOG.warning(f"gemmsmith's speed has not been measured on the {card}; time this model against the stock one.")
