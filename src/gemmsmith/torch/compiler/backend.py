"""The back end that the entry point names.

Blocks are replaced in Dynamo's graph, before autograd has taken them apart. So each layer brings its own fused
backward pass, and Inductor sees the rest of the model exactly as it would have.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from gemmsmith.torch.compiler.losses import replace_loss, with_logits_tied
from gemmsmith.torch.compiler.profit import is_expected_to_win, is_loss_expected_to_win
from gemmsmith.torch.fusion.losses import losses_in
from gemmsmith.torch.fusion.rewriting import rewrite
from gemmsmith.torch.swapping.models import FUNCTIONS
from gemmsmith.torch.swapping.report import LOG


def take_over(
    module: fx.GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any], *, is_captured: bool = False
) -> Callable[..., Any]:
    """Rewrite the graph, and those of its checkpointed regions and branches, and give it to the `compiler`."""
    returned = []
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            losses = [loss for loss in losses_in(each.graph) if each is module or not loss.logits]
            losses = [loss for loss in losses if is_loss_expected_to_win(loss, is_captured=is_captured)]
            returned += [logits for loss in losses if (logits := replace_loss(each.graph, loss))]
            blocks = rewrite(each.graph, FUNCTIONS, functools.partial(is_expected_to_win, is_captured=is_captured))
            each.recompile()
            taken = [(block.kind, block.layers[0].shape) for block in blocks]
            LOG.info("gemmsmith took from a graph: %s", taken + [("loss", loss.head.shape) for loss in losses])
    compiled: Callable[..., Any] = compiler(module, inputs)
    for logits in reversed(returned):
        compiled = with_logits_tied(compiled, logits)
    return compiled


class _Backend:
    """It takes Inductor's `mode` and `options`."""

    __name__ = "gemmsmith"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        return take_over(module, inputs, inductor, is_captured=bool(inductor.config.get("triton.cudagraphs")))

    def reset(self) -> None:
        """`torch.compiler.reset` calls this to free the CUDA graphs."""
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


backend = _Backend()
