"""`swap`: what becomes of each module of a model."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

import gemmsmith
from gemmsmith.api.operands import quantized_type
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.torch.fp8 import WEIGHT_FORMAT, fp8_linear
from gemmsmith.torch.fusion.rewriting import Functions
from gemmsmith.torch.gated import gated_mlp
from gemmsmith.torch.layers import linear, mlp
from gemmsmith.torch.modules import BaseLinear, Fp8Linear, Linear, Sequential
from gemmsmith.torch.routes import is_dense
from gemmsmith.torch.swapping.blocks import fuse, lone_layer
from gemmsmith.torch.swapping.experts import is_experts, quantize_experts, take_experts
from gemmsmith.torch.swapping.frozen import QuantizedLinear
from gemmsmith.torch.swapping.loss import Head, fuse_head, head_of
from gemmsmith.torch.swapping.norms import fuse_norm
from gemmsmith.torch.swapping.report import BYPASSING, Report, note_unmeasured_chip

Model = TypeVar("Model", bound=nn.Module)
FUNCTIONS = Functions(linear, mlp, gated_mlp)
_FUSED = {"linear": "fused activation", "mlp": "fused MLP", "gated": "fused gated MLP", "packed": "fused gated MLP"}
_PLAIN = (nn.Linear, Linear, Fp8Linear)


def swap(
    model: Model,
    *,
    fuse_loss: bool = False,
    precision: Literal["fp8"] | None = None,
    weights: str | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Run the products of `model` on our kernels, in place, and return the model.

    Only classes change, so parameters, ties, hooks, optimisers and state dicts stay as they were. A block is fused
    only where tracing its `forward` has established what it computes. So is a spelt-out RMS norm, which gets PyTorch's
    own fused kernel. One line says what was taken and what was left.

    fuse_loss   Fuse the last layer with the model's own cross-entropy. A training step then returns no logits.
    precision   "fp8" multiplies in e4m3 with block scales, forward and backward.
    weights     A format such as "i4_1x128", which replaces the weights of frozen layers.
    skip        Modules to leave, with all that they hold: full names, their last parts, or patterns with `*`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"swap takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in (None, "fp8"):
        raise unknown("precision", precision, ["fp8"])
    report, skipped = Report(), _skipped(model, skip)
    report.reasons |= dict.fromkeys(skipped, "skipped")
    experts = [module for module in model.modules() if module not in skipped and is_experts(module)]
    apart = {*skipped, *(inner for module in experts for inner in module.modules())}
    modules = [module for module in model.modules() if module not in apart]
    uncalled = {child for module in modules if isinstance(module, nn.MultiheadAttention) for child in module.children()}
    layers = [module for module in modules if module not in uncalled and not module._modules]
    head = model.get_submodule(head_name := head_of(model)) if fuse_loss else None
    if head in skipped:
        raise InvalidInput(f"fuse_loss needs {head_name}, which skip names; drop one of them")
    exact = {*_adapters(model), head}  # These keep their precision.
    rounded = [layer for layer in layers if layer not in exact]
    if weights is not None:
        _quantize(model, rounded, experts, weights, precision == "fp8", report)
    for module in experts:
        take_experts(module, report, "expert layer" if precision is None else "16-bit expert layer")
    for layer in layers:
        _swap_layer(layer, precision == "fp8" and layer not in exact, report)
    if not report.taken:
        raise InvalidInput("this model has no plain nn.Linear to swap; call gemmsmith.torch.linear in its own layers")
    norms = [layer for layer in layers if fuse_norm(layer)]
    # A block is fused only through layers that compute what their authors wrote.
    opaque = {*skipped, head, *norms, *(rounded if precision else ())}
    opaque.update(layer for layer in layers if isinstance(layer, QuantizedLinear | Fp8Linear | Head))
    for module in modules:
        if module._modules and not isinstance(module, BYPASSING):
            _fuse_block(module, opaque, report)
    report.done.update(["fused RMS norm"] * len(norms))
    if fuse_loss:
        fuse_head(model, head_name)
        report.done["fused loss"] += 1
    report.say(model)
    note_unmeasured_chip(model)
    return model


def _skipped(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    patterns = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    named = dict(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidInput(f"skip takes names such as 'lm_head', not a {type(pattern).__name__}")
        matches = [named[name] for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not matches:
            raise unknown("module in skip", pattern, {name.rpartition(".")[2]: None for name in named if name})
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _adapters(model: nn.Module) -> set[nn.Module]:
    """Return the modules that peft has added."""
    holders = [
        getattr(each, name, None) for each in model.modules() for name in getattr(type(each), "adapter_layer_names", ())
    ]
    return {module for holder in holders if isinstance(holder, nn.Module) for module in holder.modules()}


def _quantize(
    model: nn.Module, layers: list[nn.Module], experts: list[nn.Module], format: str, is_fp8: bool, report: Report
) -> None:
    """A model in evaluation mode that has no frozen layer is taken to be for serving, and all of it counts."""
    fills_bytes = quantized_type(format).dtype.fills_bytes
    if is_fp8 and format != WEIGHT_FORMAT:
        raise InvalidInput(
            f"precision='fp8' multiplies weights of {WEIGHT_FORMAT}, not {format}; use that, or drop one"
        )
    orders = {layer: False if type(layer) in _PLAIN else lone_layer(layer) for layer in layers}
    candidates = [layer for layer in layers if orders[layer] is not None]
    frozen = [layer for layer in candidates if not layer.weight.requires_grad]
    has_frozen_experts = any(not each.requires_grad for module in experts for each in module.parameters())
    is_serving = not (frozen or has_frozen_experts or model.training)
    frozen = candidates if is_serving else frozen
    if not (frozen or has_frozen_experts or (experts and is_serving)):
        raise InvalidInput(
            "weights= quantises frozen linear layers, and this model has none; "
            "call model.requires_grad_(False) or model.eval() first"
        )
    if any(layer.weight.is_meta or not is_dense(layer.weight) for layer in frozen):
        raise InvalidInput("weights= needs whole weights with their values; swap after loading and before sharding")
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for module in experts:
        quantize_experts(module, format, is_serving, report)
    for layer in frozen:
        weight = layer.weight.detach().t() if orders[layer] else layer.weight.detach()
        if uses[id(layer.weight)] > 1:
            report.unquantized[layer] = "tied"
        elif weight.shape[1] % fills_bytes:
            report.unquantized[layer] = f"{weight.shape[1]} inputs do not fill whole bytes"
        else:
            quantized = gemmsmith.quantize(weight, format)
            QuantizedLinear.convert(layer, quantized, is_fp8=is_fp8, was_transposed=bool(orders[layer]))


def _swap_layer(module: nn.Module, is_fp8: bool, report: Report) -> None:
    """Swap an `nn.Linear`, or any other module without children whose `forward` multiplies by its own weights."""
    name = "fp8 layer" if is_fp8 else "linear layer"
    if isinstance(module, QuantizedLinear):
        report.taken[id(module.weight)] = module.in_features * module.out_features
        report.done[f"{module.format} layer"] += 1
    elif isinstance(module, BaseLinear) and type(module) not in _PLAIN:  # A head, or the user's subclass of ours.
        report.take(module.weight)
        report.done["linear layer"] += 1
    elif type(module) in _PLAIN:
        module.__class__ = Fp8Linear if is_fp8 else Linear
        report.take(module.weight)
        report.done[name] += 1
    elif not isinstance(module, LazyModuleMixin) and any(each.ndim == 2 for each in module.parameters()):
        for fusion in fuse(module, Functions(fp8_linear) if is_fp8 else FUNCTIONS, ())[:1]:
            for path in fusion.weights:
                report.take(getattr(module, path))
                report.done[name] += 1


def _fuse_block(module: nn.Module, opaque: set[nn.Module], report: Report) -> None:
    children = [child for child in module.children() if child not in opaque]
    if type(module) is nn.Sequential:
        if any(type(child) is Linear for child in children):
            module.__class__ = Sequential
    elif any(id(each) in report.taken for child in children for each in child.parameters(recurse=False)):
        for fusion in fuse(module, FUNCTIONS, opaque)[:1]:
            report.done.update(_FUSED[kind] for kind in fusion.kinds)
