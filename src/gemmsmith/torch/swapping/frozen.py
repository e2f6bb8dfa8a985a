"""`weights=`: a linear layer that holds its frozen weight in a low-bit format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith
from gemmsmith.api.operands import Quantized
from gemmsmith.api.quantization.prepacking import unpacked
from gemmsmith.errors import Error, InvalidInput
from gemmsmith.torch.low_bit import LOW_BIT, weight_of
from gemmsmith.torch.modules import BaseLinear

_BESIDE = ("scales", "zeros", "global_scale")


class QuantizedLinear(BaseLinear):
    """Its state is `weight`, `weight_scales` and, where the format has them, `weight_zeros` or `weight_global_scale`.

    It also loads the float `weight` of the layer that it was. In memory `weight` is int8, with an axis of length 1 in
    the middle. Models cast nothing to that type, and code that takes it for a matrix, such as a merge of LoRA's
    weights, fails rather than add to the packed bytes.
    """

    _version = 1

    @classmethod
    def convert(cls, layer: nn.Module, weight: Quantized, *, is_fp8: bool, was_transposed: bool) -> None:
        layer.__class__ = cls
        del layer.weight
        for name in ("_gemmsmith", "_gemmsmith_request"):
            vars(layer).pop(name, None)
        if not hasattr(layer, "bias"):
            layer.register_parameter("bias", None)
        layer.out_features, layer.in_features = weight.shape
        layer.format, layer.is_fp8, layer.was_transposed = weight.format, is_fp8, was_transposed
        layer.store(weight)

    def store(self, weight: Quantized) -> None:
        weight = gemmsmith.prepack(weight) if weight.data.is_cuda else weight
        self.order = weight.order
        self.register_buffer("weight", weight.data.view(torch.int8).unsqueeze(1), persistent=False)
        for name in _BESIDE:
            self.register_buffer(f"weight_{name}", getattr(weight, name), persistent=False)

    def _arrays(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.weight_scales, self.weight_zeros, self.weight_global_scale, None

    def quantized(self) -> Quantized:
        return unpacked(weight_of(self._arrays(), self.format, self.order))

    def forward(self, input: Tensor) -> Tensor:
        return LOW_BIT((input, self.bias, *self._arrays()), self.format, self.order, self.is_fp8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and its like must not round the scales. On a new GPU, the weight is laid out for that."""
        device = self.weight.device
        types = {name: each.dtype for name, each in self.named_buffers(recurse=False)}
        for name, dtype in types.items():
            self._buffers[name] = self._buffers[name].view(getattr(torch, f"int{8 * dtype.itemsize}"))
        try:
            super()._apply(function, recurse)
        finally:
            for name, dtype in types.items():
                self._buffers[name] = self._buffers[name].view(dtype)
        if self.weight.is_cuda and self.weight.device != device:
            self.store(self.quantized())
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.quantized()
        destination[f"{prefix}weight"] = weight.data.contiguous()
        for name in _BESIDE:
            if (array := getattr(weight, name)) is not None:
                destination[f"{prefix}weight_{name}"] = array.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: list[str]
    ) -> None:
        given = {name: state.pop(f"{prefix}weight_{name}", None) for name in _BESIDE}
        if (data := state.pop(f"{prefix}weight", None)) is None:
            missing.append(f"{prefix}weight")
        else:
            try:
                self.store(self._read(data, given))
            except Error as error:
                others[-1].append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *others)

    def _read(self, data: Tensor, beside: dict[str, Any]) -> Quantized:
        device = self.weight.device
        if beside["scales"] is None and data.dtype.is_floating_point and data.dtype.itemsize > 1:
            weight = gemmsmith.quantize((data.t() if self.was_transposed else data).to(device), self.format)
        else:
            arrays: dict[str, Any] = {
                name: None if each is None else each.to(device, copy=True) for name, each in beside.items()
            }
            weight = Quantized(data.to(device, copy=True).contiguous(), format=self.format, **arrays)
        if weight.shape != (self.out_features, self.in_features):
            raise InvalidInput(f"its shape is {weight.shape}, but the layer's {self.out_features, self.in_features}")
        return weight
