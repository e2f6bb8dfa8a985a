"""Tensors and modes that have rules of their own for a product: jagged tensors, DTensor, and the user's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.overrides import TorchFunctionMode


def is_jagged(tensor: Any) -> bool:
    """Say whether it is a nested tensor whose `values()` hold its rows."""
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged and tensor._ragged_idx != tensor.ndim - 1


def jagged_like(rows: Tensor, jagged: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        rows,
        jagged.offsets(),
        jagged.lengths(),
        jagged_dim=jagged._ragged_idx,
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


def are_distributed(*tensors: Tensor) -> bool:
    """Say whether all are DTensors. If they are, DTensor is told how our product may be sharded."""
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and no DTensor exists without it.
    return module is not None and all(isinstance(each, module.DTensor) for each in tensors) and _shardings_are_known()


def _shardings_are_known() -> bool:
    _register_shardings()
    return True


# This is `torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo.
_shardings_are_known._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _register_shardings() -> None:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def shardings(a: Any, b: Any) -> list[tuple[list[Any], list[Any]]]:
        """Return the placement of the result, and those of the operands that give it, on one axis of the mesh."""
        choices = [([Replicate()], [Replicate(), Replicate()])]
        choices.append(([Partial()], [Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))]))
        if b.ndim == 2:
            choices.append(([Shard(a.ndim - 1)], [Replicate(), Shard(1)]))
            choices += [([Shard(axis)], [Shard(axis), Replicate()]) for axis in range(a.ndim - 1)]
        elif a.ndim == b.ndim > 2:
            batch = [axis for axis in range(a.ndim - 2) if a.shape[axis] == b.shape[axis]]
            choices += [([Shard(axis)], [Shard(axis), Shard(axis)]) for axis in batch]
            choices.append(([Shard(a.ndim - 2)], [Shard(a.ndim - 2), Replicate()]))
            choices.append(([Shard(a.ndim - 1)], [Replicate(), Shard(a.ndim - 1)]))
        return choices

    register_sharding(torch.ops.gemmsmith.matmul.default)(shardings)


class _Redirection(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, stock: Callable[..., Tensor], ours: Callable[..., Tensor]) -> None:
        super().__init__()
        self.stock, self.ours = stock, ours

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        is_plain_call = function is self.stock and not options
        return self.ours(*arguments) if is_plain_call else function(*arguments, **(options or {}))


@contextlib.contextmanager
def beneath_function_modes(stock: Callable[..., Tensor], ours: Callable[..., Tensor]) -> Iterator[None]:
    """The user's modes see a call of `stock`, and may change it. If they pass it on, `ours` runs."""
    modes = _replace_modes([])
    _replace_modes([_Redirection(stock, ours), *modes])
    try:
        yield
    finally:
        _replace_modes(modes)


def _replace_modes(modes: Sequence[Any]) -> list[Any]:
    before = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    return before[::-1]
