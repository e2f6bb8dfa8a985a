"""The models that the benchmarks train and run: others' code, with a few layers of random bf16 weights."""

from typing import NamedTuple


class Shape(NamedTuple):
    family: str
    layers: int
    batch: int
    length: int
    config: dict


def decoder(width, hidden, heads, kv_heads, vocabulary, **more):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "pad_token_id": 0, **more}


LLAMA_1B = Shape("llama", 4, 4, 2048, decoder(2048, 8192, 32, 8, 128256, tie_word_embeddings=True))
LLAMA_8B = Shape("llama", 4, 2, 2048, decoder(4096, 14336, 32, 8, 128256))
EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128}
QWEN_30B = Shape("qwen3_moe", 2, 4, 2048, decoder(2048, 6144, 32, 4, 151936, **EXPERTS))
VIT_B = Shape("timm", 4, 256, 197, {})
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
FAMILIES = {
    "llama": LLAMA_1B._replace(layers=2, batch=2),
    "mistral": Shape("mistral", 2, 2, 2048, decoder(4096, 14336, 32, 8, 32768, sliding_window=None)),
    "qwen2": Shape("qwen2", 2, 2, 2048, decoder(1536, 8960, 12, 2, 151936)),
    "gemma2": Shape("gemma2", 2, 2, 1024, decoder(2304, 9216, 8, 4, 256000)),
    "phi3": Shape("phi3", 2, 2, 2048, decoder(3072, 8192, 32, 32, 32064)),
    "qwen3_moe": QWEN_30B._replace(layers=1, batch=2),
    "gpt2": Shape("gpt2", 2, 8, 1024, NO_DROPOUT),
    "gpt_neox": Shape("gpt_neox", 2, 2, 2048, decoder(2048, 8192, 16, 16, 50304)),
    "bert": Shape("bert", 2, 32, 512, {}),
    "vit": Shape("vit", 2, 256, 197, {"num_labels": 1000}),
}


class Output(NamedTuple):
    loss: object


def built(shape):
    """The model, and the arguments of a training step."""
    import torch

    torch.manual_seed(0)
    if shape.family == "timm":
        return built_by_timm(shape)
    import transformers

    config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=shape.layers, **shape.config)
    heads = {"vit": "AutoModelForImageClassification", "bert": "AutoModelForMaskedLM"}
    with torch.device("cuda"):
        model = getattr(transformers, heads.get(shape.family, "AutoModelForCausalLM")).from_config(
            config, dtype=torch.bfloat16
        )
        if shape.family == "vit":
            images = torch.randn(shape.batch, 3, 224, 224, dtype=torch.bfloat16)
            return model, {"pixel_values": images, "labels": torch.randint(1000, (shape.batch,))}
        tokens = torch.randint(config.vocab_size, (shape.batch, shape.length))
    if shape.family == "bert":
        return model, {"input_ids": tokens, "labels": tokens}
    model.loss_type = "ForCausalLM"
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def built_by_timm(shape):
    import timm
    import torch

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = timm.create_model("vit_base_patch16_224", depth=shape.layers)

        def forward(self, images, labels):
            return Output(torch.nn.functional.cross_entropy(self.model(images), labels))

    with torch.device("cuda"):
        images = torch.randn(shape.batch, 3, 224, 224, dtype=torch.bfloat16)
        return Classifier().bfloat16(), {"images": images, "labels": torch.randint(1000, (shape.batch,))}
