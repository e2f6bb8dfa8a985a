"""`swap` gives an RMS norm PyTorch's fused kernel, but only once it has established that the module is one."""

import copy
import pickle

import pytest
import torch
from support.models import relative_error, tiny
from torch import nn

import gemmsmith.torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(-1, 2, 16)), 0.5


class AsLlama(Norm):
    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class AsGemma(Norm):
    def forward(self, x):
        wide = x.float()
        return (
            wide * (self.eps + (wide * wide).mean(dim=-1, keepdim=True)).rsqrt() * (1 + self.weight.float())
        ).type_as(x)


class WithKeywords(Norm):
    def forward(self, x):
        return x * torch.rsqrt(input=torch.square(input=x).mean(-1, keepdim=True) + self.eps) * self.weight


class OverColumns(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-2, keepdim=True) + self.eps) * self.weight


class WideResult(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps) * self.weight


class Doubled(Norm):
    def forward(self, x):
        return 2 * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class WeightPlusTwo(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (self.weight + 2)


class FourthPowers(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.square().pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Truncated(Norm):
    def forward(self, x):
        return x.to(torch.int32).type_as(x) * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class ChangesItsInput(Norm):
    def forward(self, x):
        x.add_(1)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def swapped(norm, **options):
    return gemmsmith.torch.swap(nn.ModuleDict({"norm": copy.deepcopy(norm), "fc": nn.Linear(2, 2)}), **options)["norm"]


def is_fused(norm, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        norm(x.clone())
    return any(event.name == "aten::rms_norm" for event in profile.events())


def sample(device="cpu", dtype=torch.bfloat16):
    return torch.randn(4, 32, 16, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [AsLlama, AsGemma])
def test_a_fused_norm_is_as_close_to_float32_as_its_authors_code(device, kind):
    def results(norm, x):
        y = norm(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, norm.weight), sample(device).flip(0).to(y.dtype))

    stock, x = kind().to(device, torch.bfloat16), sample(device)
    ours, exact = swapped(stock), results(copy.deepcopy(stock).float(), x.float())
    assert is_fused(ours, x)
    for found, theirs, wanted in zip(results(ours, x), results(stock, x), exact, strict=True):
        assert found.dtype is torch.bfloat16
        assert relative_error(found, wanted) <= 1.01 * relative_error(theirs, wanted)


@pytest.mark.parametrize(
    "kind", [OverColumns, WideResult, Doubled, WeightPlusTwo, FourthPowers, Truncated, ChangesItsInput]
)
def test_a_look_alike_is_left(kind):
    assert type(swapped(kind())) is kind


def test_the_authors_code_runs_where_the_result_would_differ():
    norm, x = swapped(AsLlama()), sample(dtype=torch.float32)
    assert is_fused(norm, x)
    assert is_fused(pickle.loads(pickle.dumps(norm)), x)
    assert not any(is_fused(norm, other) for other in (x.bfloat16(), x.transpose(0, 1), x[..., :1].contiguous()))
    keywords = swapped(WithKeywords().bfloat16())
    assert is_fused(keywords, x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert not is_fused(keywords, x.bfloat16())
    norm.eps = 4.0
    assert torch.equal(norm(x), AsLlama.forward(norm, x))
    assert type(swapped(AsLlama(), skip=["norm"])) is AsLlama


@pytest.mark.parametrize(("family", "count"), [("llama", 3), ("gemma2", 5), ("qwen3_moe", 5), ("gpt2", 0)])
def test_the_norms_of_transformers_are_found(family, count, caplog):
    gemmsmith.torch.swap(tiny(family)[1])
    assert (f"{count} fused RMS norms" in caplog.text) == (count > 0)
