"""`Linear`, and the `Sequential` that fuses it with its neighbours."""

from typing import NoReturn

from torch import Tensor, nn

from gemmsmith.errors import Unsupported
from gemmsmith.torch.fp8 import fp8_linear
from gemmsmith.torch.layers import linear, mlp
from gemmsmith.torch.swapping.facts import has_global_hooks, is_unwatched


class BaseLinear(nn.Linear):  # type: ignore[misc]
    def __prepare_scriptable__(self) -> NoReturn:
        raise Unsupported("torch.jit.script cannot read gemmsmith's layers; use torch.export or torch.jit.trace")


class Linear(BaseLinear):
    """`torch.nn.Linear`, with the same arguments, initial values and state."""

    _stock = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Fp8Linear(BaseLinear):
    """The same, with all three products in fp8."""

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias)


def _is_fusable(module: nn.Module) -> bool:
    return type(module) is Linear and is_unwatched(module)


def _activation(module: nn.Module) -> str | None:
    if type(module) is nn.GELU:
        name = {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    else:
        name = "relu" if type(module) is nn.ReLU else "silu" if type(module) is nn.SiLU else None
    return name if is_unwatched(module) else None


def _does_nothing(module: nn.Module) -> bool:
    is_idle = type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.training and module.p))
    return is_idle and is_unwatched(module)


class Sequential(nn.Sequential):  # type: ignore[misc]
    """Runs Linear, activation and the Linear after it, if any, as one."""

    def forward(self, input: Tensor) -> Tensor:
        if has_global_hooks():
            return super().forward(input)
        left = [module for module in self if not _does_nothing(module)]
        while left:
            first = left.pop(0)
            activation = _activation(left[0]) if left and _is_fusable(first) else None
            if activation is None:
                input = first(input)
            elif len(left) > 1 and _is_fusable(left[1]):
                input = mlp(input, first.weight, first.bias, left[1].weight, left[1].bias, activation=activation)
                left = left[2:]
            else:
                input = linear(input, first.weight, first.bias, activation=activation)
                left = left[1:]
        return input
