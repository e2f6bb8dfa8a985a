"""How close swapped models stay to exact arithmetic, on a GPU.

python benchmarks/model_accuracy.py float64    # A bf16 step's errors against float64: stock PyTorch's, and ours.
python benchmarks/model_accuracy.py fp8        # A small Llama trained on this project's source, in bf16 and in fp8.
"""

import argparse
import copy
from pathlib import Path

import torch
from model_shapes import EXPERTS, NO_DROPOUT, Shape, built, decoder

import gemmsmith.torch

SMALL = decoder(256, 768, 4, 4, 256)
SHAPES = {
    "llama": Shape("llama", 2, 8, 256, SMALL),
    "gpt2": Shape("gpt2", 2, 8, 256, {**NO_DROPOUT, "n_embd": 256, "n_head": 4, "n_inner": 768, "vocab_size": 256}),
    "qwen3_moe": Shape("qwen3_moe", 2, 8, 256, {**SMALL, **EXPERTS, "moe_intermediate_size": 128, "num_experts": 8}),
}


def step(model, inputs):
    loss = model(**inputs).loss
    return loss.double(), torch.cat(
        [each.flatten().double() for each in torch.autograd.grad(loss, list(model.parameters()))]
    )


def against_float64(options):
    """Passes if our gradients are at most a tenth further off than stock's."""
    failed = False
    for name, shape in SHAPES.items():
        stock, inputs = built(shape)
        exact = copy.deepcopy(stock).double()
        if name == "qwen3_moe":
            exact.set_experts_implementation("eager")
        sides = {"stock": stock, "ours": gemmsmith.torch.swap(copy.deepcopy(stock), fuse_loss=True)}
        expected, errors = step(exact, inputs), {}
        for side, model in sides.items():
            pairs = zip(step(model, inputs), expected, strict=True)
            errors[side] = [((actual - wanted).norm() / wanted.norm()).item() for actual, wanted in pairs]
            print(f"{name:10} {side:6} loss {errors[side][0]:.2e}  gradients {errors[side][1]:.2e}", flush=True)
        failed |= not errors["ours"][1] <= 1.1 * errors["stock"][1]
    return failed


def trained(model, batches):
    """The mean loss over the last tenth of the steps. Parameters are float32, under autocast."""
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
    count = len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda at: min((at + 1) / 30, 1 - at / count))
    for tokens in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return losses[0].item(), torch.stack(losses[-count // 10 :]).mean().item()


def fp8_training(options):
    """Passes if fp8 ends within 2% of bf16."""
    shape, stock = SHAPES["llama"], built(SHAPES["llama"])[0].float()
    source = b"".join(path.read_bytes() for path in sorted(Path(gemmsmith.__file__).parent.rglob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).cuda().long()
    starts = torch.randint(len(text) - shape.length, (options.steps, 4 * shape.batch, 1), device="cuda")
    batches = text[starts + torch.arange(shape.length, device="cuda")]
    sides, ends = {"fp8": gemmsmith.torch.swap(copy.deepcopy(stock), precision="fp8"), "bf16": stock}, {}
    for side, model in sides.items():
        first, ends[side] = trained(model, batches)
        print(f"{side:5} from {first:.4f} to {ends[side]:.4f} in {options.steps} steps", flush=True)
    print(f"fp8 ends {ends['fp8'] / ends['bf16'] - 1:+.2%} from bf16")
    return not abs(ends["fp8"] / ends["bf16"] - 1) <= 0.02


def main():
    checks = {"float64": against_float64, "fp8": fp8_training}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    return int(checks[options.check](options))


if __name__ == "__main__":
    raise SystemExit(main())
