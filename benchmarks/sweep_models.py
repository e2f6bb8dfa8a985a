"""Every architecture of transformers, shrunk: a training step with gemmsmith must be the stock model's.

python benchmarks/sweep_models.py                       # After `swap`, with the loss fused where it can be.
python benchmarks/sweep_models.py "gemma*" bart         # Those whose names match.
python benchmarks/sweep_models.py --compiled            # After the compiler back end's pass alone.
python benchmarks/sweep_models.py --device cuda --processes 12

Weights are random and in float32. An architecture that does not run at these sizes without gemmsmith is passed over.
"""

import argparse
import copy
import functools
import logging
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch

import torch
import transformers
from torch._dynamo.backends.debugging import aot_eager

import gemmsmith.torch
from gemmsmith.errors import InvalidInput
from gemmsmith.torch.compiler.backend import take_over

WIDTH, VOCABULARY, BATCH, TOKENS = 32, 48, 2, 8
MOST_PARAMETERS = {"cpu": 300_000, "cuda": 40_000_000}
LARGEST_ERROR = 1e-3  # Of each gradient's norm.
HEADS = ("CausalLM", "MaskedLM", "Seq2SeqLM", "ImageClassification")
OUR_PASS = functools.partial(take_over, compiler=aot_eager)  # Inductor would take most of the time.
# What the configurations call each size.
SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim embedding_size emb_dim dim word_embed_proj_dim image_size",
    2 * WIDTH: "intermediate_size d_ff n_inner ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "intermediate_size_mlp max_position_embeddings n_positions dff mamba_d_ssm",
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size hidden_size_per_layer_input patch_size qk_rope_head_dim qk_nope_head_dim mamba_d_head "
    "mamba_head_dim linear_key_head_dim linear_value_head_dim",
    8: "rotary_dim mamba_d_state mamba_chunk_size state_size ssm_state_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_experts_per_tok moe_k eos_token_id",
    1: "n_group n_groups n_shared_experts topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}


def shrunk(config):
    """Return the settings that make a configuration, and those inside it, small."""
    given = config.to_dict()
    settings = {name: size for size, names in SIZES.items() for name in names.split() if name in given}
    settings = {name: size for name, size in settings.items() if not isinstance(given[name], list | tuple)}
    settings |= {"use_cache": False} if "use_cache" in given else {}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": inner.model_type, **shrunk(inner)}
    return settings


def tiny(family, head, device):
    """Return a stock model, and the arguments of a training step."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shrunk(transformers.AutoConfig.for_model(family)))
    config.decoder_start_token_id = 1
    build = getattr(transformers, f"AutoModelFor{head}").from_config
    with torch.device("meta"):
        if build(config).num_parameters() > MOST_PARAMETERS[device]:
            raise ValueError("it is still large")
    model = build(config, dtype=torch.float32).to(device).eval()  # Dropout would differ between the sides.
    with torch.no_grad():
        for parameter in model.parameters():  # Zeros and ones would hide a bias or a factor that is left out.
            parameter += 0.1 * torch.randn_like(parameter)
    if head == "ImageClassification":
        inputs = {"pixel_values": torch.randn(BATCH, 3, WIDTH, WIDTH), "labels": torch.arange(BATCH)}
    else:
        inputs = {name: torch.randint(3, VOCABULARY, (BATCH, TOKENS)) for name in ("input_ids", "labels")}
    return model, {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model, inputs):
    """Return the loss and each parameter's gradient, by name."""
    torch.manual_seed(1)
    loss = model(**copy.deepcopy(inputs)).loss
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {"the loss": loss.detach(), **dict(zip(trained, gradients, strict=True))}


def mistakes(actual, expected):
    """Name what differs. A gradient that is all rounding error, as a key's bias has, is judged beside the others."""
    noise = 1e-3 * torch.stack([each.norm() for each in expected.values()]).mean()
    errors = {name: (actual[name] - each).norm() / (each.norm() + noise) for name, each in expected.items()}
    return [f"{name} by {error:.1e}" for name, error in errors.items() if not error <= LARGEST_ERROR]


def swapped_step(model, inputs):
    try:
        gemmsmith.torch.swap(model, fuse_loss=True)
    except InvalidInput:  # Not every model has a last layer to fuse with its loss.
        gemmsmith.torch.swap(model)
    return step(model, inputs)


def compiled_step(model, inputs, backend=OUR_PASS):
    torch.compiler.reset()
    model.compile(backend=backend)
    return step(model, inputs)


def swapped_mistakes(stock, inputs, expected):
    """A model that magnifies rounding so much that stock PyTorch misses its own float64 step is judged in float64."""
    if not (found := mistakes(swapped_step(copy.deepcopy(stock), inputs), expected)):
        return found
    inputs = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
    exact = step(copy.deepcopy(stock.double()), inputs)
    return mistakes(swapped_step(stock, inputs), exact) if mistakes(expected, exact) else found


def compiled_mistakes(stock, inputs, expected):
    """A model that computes something else while it is traced is judged by what Dynamo alone makes of it."""
    actual = compiled_step(copy.deepcopy(stock), inputs)
    return mistakes(actual, expected) and mistakes(actual, compiled_step(stock, inputs, "eager"))


def verdict(architecture, options):
    """Return "right", "wrong" or "passed over", and the reason."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    try:
        stock, inputs = tiny(*architecture, options.device)
        expected = step(copy.deepcopy(stock), inputs)
        if not all(each.isfinite().all() for each in expected.values()):
            raise ValueError("its own step is not finite")
    except Exception as failure:
        return "passed over", repr(failure)[:100]
    try:
        found = (compiled_mistakes if options.compiled else swapped_mistakes)(stock, inputs, expected)
    except Exception:
        found = [traceback.format_exc(limit=-4)]
    return "wrong" if found else "right", "; ".join(found[:3])


def architectures(patterns):
    for head in HEADS:
        for config in getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping:
            if any(fnmatch(config, pattern) for pattern in patterns):
                yield config, head


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="model types, or patterns with *")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--device", default="cpu", choices=MOST_PARAMETERS)
    parser.add_argument("--processes", type=int, default=1)
    options, counts = parser.parse_args(), Counter()
    if not (chosen := list(architectures(options.names))):
        parser.error("no architecture matches")
    if options.compiled and options.device != "cpu":
        parser.error("on a GPU the back end leaves float32 to Inductor, so --compiled would test nothing there")
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        verdicts = pool.map(functools.partial(verdict, options=options), chosen)
        for (family, head), (word, reason) in zip(chosen, verdicts, strict=True):
            counts[word] += 1
            print(f"{family} for {head}: {word}  {reason}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
