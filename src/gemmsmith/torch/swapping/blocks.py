"""Fusing the MLP, or swapping the product, that a module's own `forward` spells out."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.nn.modules.lazy import LazyModuleMixin

from gemmsmith.torch.fusion.blocks import Block
from gemmsmith.torch.fusion.nodes import operation
from gemmsmith.torch.fusion.rewriting import Functions, rewrite
from gemmsmith.torch.layers import linear
from gemmsmith.torch.swapping.classes import replacement, stock_class
from gemmsmith.torch.swapping.facts import Facts, has_global_hooks
from gemmsmith.torch.swapping.tracing import traced


class Fusion(NamedTuple):
    """A rewritten `forward`, which is right while its facts hold."""

    forward: Callable[..., Any]
    arguments: int
    facts: Facts
    stock_forward: Callable[..., Any]
    weights: tuple[str, ...]  # The paths of those that our kernels multiply by.
    kinds: tuple[str, ...]


class Request(NamedTuple):
    """What `fuse` was asked for. Unlike its outcome, this can be pickled."""

    functions: Functions
    skipped: tuple[str, ...]  # Names of children.


def fuse(module: nn.Module, functions: Functions, skipped: Collection[nn.Module]) -> tuple[Fusion, ...]:
    """Rewrite `module` for training and for evaluation, if there is something in it to take."""
    request = Request(functions, tuple(name for name, child in module.named_children() if child in skipped))
    if fusions := tuple(_fusions(module, request)):
        module.__class__ = replacement(stock_class(module), _forward_for, _restore)
        module._gemmsmith, module._gemmsmith_request = fusions, request
    return fusions


def lone_layer(module: nn.Module) -> bool | None:
    """If it computes just what an `nn.Linear` of its `weight` and `bias` would: whether the weight is transposed."""
    names = {name for name, _ in module.named_parameters()}
    if "weight" not in names or names - {"weight", "bias"} or isinstance(module, LazyModuleMixin):
        return None
    traces = [traced(module, is_training) for is_training in (False, True)]
    answers = {trace and _lone_layer(trace.graph, "bias" in names) for trace in traces}
    return answers.pop() if len(answers) == 1 else None


def _lone_layer(graph: fx.Graph, has_bias: bool) -> bool | None:
    blocks = rewrite(graph, Functions(linear), _is_of_parameters)
    x, *_, call, output = graph.nodes
    steps = [node for node in graph.nodes if node.op != "get_attr" and operation(node) != "t"]
    if len(blocks) != 1 or blocks[0].activation or steps != [x, call, output] or output.args != (call,):
        return None
    layer = blocks[0].layers[0]
    return layer.is_transposed if layer.x is x and (layer.bias is not None) == has_bias else None


def _restore(module: nn.Module) -> None:
    module._gemmsmith = tuple(_fusions(module, module._gemmsmith_request))


def _fusions(module: nn.Module, request: Request) -> Iterator[Fusion]:
    opaque, last = [getattr(module, name, None) for name in request.skipped], None
    for is_training in (module.training, not module.training):
        trace = traced(module, is_training, opaque)
        if trace is None or trace.facts == last:
            continue
        last = trace.facts
        blocks = rewrite(trace.graph, request.functions, _is_of_parameters)
        # A child's own `forward` does as well for a lone product.
        if any(block.activation or "." not in block.layers[0].weight.target for block in blocks):
            yield Fusion(
                _compiled(trace.graph),
                sum(node.op == "placeholder" for node in trace.graph.nodes),
                trace.facts,
                stock_class(module).forward,
                tuple(layer.weight.target for block in blocks for layer in block.layers),
                tuple(block.kind for block in blocks if block.activation),
            )


def _is_of_parameters(block: Block) -> bool:
    return all(layer.weight.op == "get_attr" for layer in block.layers)


_functions: dict[Any, Callable[..., Any]] = {}


def _compiled(graph: fx.Graph) -> Callable[..., Any]:
    """Layers that are alike share one function, so that the compiler sees one too."""
    code = graph.python_code("self")
    key = code.src, *(node.target for node in graph.nodes)
    if key not in _functions:
        _functions[key] = fx.graph_module._forward_from_src(code.src, code.globals)
    return _functions[key]


def _forward_for(stock: Any) -> Callable[..., Any]:
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not options and not has_global_hooks() and _are_tensors(arguments):
            for fusion in self._gemmsmith:
                is_same = len(arguments) == fusion.arguments and stock.forward is fusion.stock_forward
                if is_same and fusion.facts.hold_for(self):
                    return fusion.forward(self, *arguments)
        return stock.forward(self, *arguments, **options)

    return forward


def _are_tensors(arguments: tuple[Any, ...]) -> bool:
    for argument in arguments:  # noqa: SIM110  (A generator takes three times as long.)
        if not isinstance(argument, Tensor):
            return False
    return True
