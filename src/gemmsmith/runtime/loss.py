"""The launches of the kernels round a fused cross-entropy. `kernels.loss` describes their tables."""

from gemmsmith.arithmetic import ceil_div
from gemmsmith.kernels import loss
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.kernels.loss import LossForm
from gemmsmith.problem import DType
from gemmsmith.runtime.device import Device, Executable
from gemmsmith.runtime.tables import bound, check_count, source_of


def picking(device: Device, form: LossForm, tokens: int, block: int, cap: float | None) -> Executable:
    check_count(tokens * block)  # The elements of "squares".
    kernels = {"pick": source_of(loss.pick_logits, device.target, form)}
    groups = ceil_div(tokens, AUXILIARY_THREADS)
    counts = {"tokens": tokens, "block": block}
    return bound(device, kernels, groups, counts, ("squares", "biases", "picked", "offsets"), {"cap": cap or 0.0})


def overflow_finding(device: Device, wide: DType, tokens: int) -> Executable:
    kernels = {"find": source_of(loss.find_overflow, device.target, wide)}
    return bound(device, kernels, 1, {"tokens": tokens}, ("sums", "ends"))


def finishing(
    device: Device,
    form: LossForm,
    tokens: int,
    classes: int,
    pitch: int,
    ignored: int,
    smoothing: float,
    cap: float | None,
) -> Executable:
    kernels = {"finish": source_of(loss.finish_tokens, device.target, form)}
    tables = "targets", "classes", "picked", "offsets", "sums", "logit_sums", "losses", "factors", "matrix"
    settings = {
        "ignored": ignored,
        "cap": cap or 0.0,
        "own_weight": smoothing - 1 - smoothing / classes,
        "target_weight": 1 - smoothing,
        "mean_weight": smoothing / classes,
    }
    groups = ceil_div(tokens, AUXILIARY_THREADS)
    return bound(device, kernels, groups, {"tokens": tokens, "pitch": pitch}, tables, settings)


def averaging(device: Device, wide: DType, tokens: int, ignored: int) -> Executable:
    kernels = {"average": source_of(loss.average_losses, device.target, wide)}
    return bound(device, kernels, 1, {"tokens": tokens}, ("targets", "losses", "mean", "share"), {"ignored": ignored})
