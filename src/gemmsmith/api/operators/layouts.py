"""A tensor without its memory. Its sizes may be symbolic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.arrays.spans import Span
from gemmsmith.problem import DType


def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.stored_numpy.name)


@dataclass(frozen=True)
class Layout:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    strides: tuple[Any, ...] | None = None  # In elements. None is row-major.
    strides_for: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None  # What `resized` gives it for a shape.

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.dtype)

    @staticmethod
    def of_span(span: Span) -> "Layout":
        strides = tuple(stride // span.dtype.stored_numpy.itemsize for stride in span.strides)
        return Layout(span.shape, torch_type(span.dtype), strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def steps(self) -> tuple[Any, ...]:
        lengths = [torch.sym_max(size, 1) for size in self.shape]
        return self.strides or tuple(math.prod(lengths[axis + 1 :]) for axis in range(self.ndim))

    def resized(self, shape: tuple[Any, ...]) -> "Layout":
        return Layout(shape, self.dtype, self.strides_for(shape) if self.strides_for else None)

    def swapaxes(self, first: int, second: int) -> "Layout":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return Layout(tuple(self.shape[axis] for axis in order), self.dtype, tuple(self.steps[axis] for axis in order))

    def empty(self, like: Tensor) -> Tensor:
        if self.strides is None:
            return like.new_empty(self.shape, dtype=self.dtype)
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def holding(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or if it lies otherwise a copy."""
        if tensor.stride() == self.steps:
            return tensor
        if all(
            size == 1 or ours == its for size, ours, its in zip(self.shape, self.steps, tensor.stride(), strict=True)
        ):
            return tensor.as_strided(self.shape, self.steps)
        return self.empty(tensor).copy_(tensor)
