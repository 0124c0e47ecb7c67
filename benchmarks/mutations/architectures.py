"""Stock models from small configurations, with batches for them."""

import torch
import transformers as hf

from mutations.plain_models import Tagger, Translator

VOCABULARY, CLASSES = 200, 10
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128}
TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
IMAGES = {"num_labels": CLASSES, "image_size": 32}

# The model class, its configuration class, and the configuration.
TUNED_ON = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", DECODER),
    "gpt2": (
        "GPT2LMHeadModel",
        "GPT2Config",
        {"vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 2, "n_head": 4, "use_cache": False},
    ),
    "mixtral": ("MixtralForCausalLM", "MixtralConfig", {**DECODER, "num_local_experts": 4}),
    "bert": ("BertForMaskedLM", "BertConfig", TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        "T5Config",
        {"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4}
        | {"num_layers": 1, "decoder_start_token_id": 0, "use_cache": False},
    ),
    "vit": ("ViTForImageClassification", "ViTConfig", {**TEXT, **IMAGES, "patch_size": 8}),
    "resnet": (
        "ResNetForImageClassification",
        "ResNetConfig",
        {**IMAGES, "embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        "ConvNextConfig",
        {**IMAGES, "num_stages": 2, "hidden_sizes": [24, 48], "depths": [2, 1]}
        | {"layer_scale_init_value": 0.5},
    ),
    "bart": (
        "BartForConditionalGeneration",
        "BartConfig",
        {"vocab_size": VOCABULARY, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
        | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "use_cache": False}
        | {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128},
    ),
    "swin": (
        "SwinForImageClassification",
        "SwinConfig",
        {**IMAGES, "embed_dim": 24, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}
        | {"drop_path_rate": 0.0},
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        "Gemma2Config",
        {**DECODER, "head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": None},
    ),
    "segformer": (
        "SegformerForImageClassification",
        "SegformerConfig",
        {**IMAGES, "num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [24, 48]}
        | {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
        | {"num_attention_heads": [2, 4], "drop_path_rate": 0.0},
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", "GPTNeoXConfig", {**TEXT, "use_cache": False}),
    "regnet": (
        "RegNetForImageClassification",
        "RegNetConfig",
        {**IMAGES, "embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]}
        | {"groups_width": 16},
    ),
}
# Not for development: their figures say how the engine does on models that it has not met.
HELD_OUT = {
    "opt": (
        "OPTForCausalLM",
        "OPTConfig",
        {**TEXT, "ffn_dim": 128, "max_position_embeddings": 32, "use_cache": False},
    ),
    "phi3": ("Phi3ForCausalLM", "Phi3Config", {**DECODER, "pad_token_id": 0, "eos_token_id": 2}),
    "albert": ("AlbertForMaskedLM", "AlbertConfig", {**TEXT, "embedding_size": 32}),
    "poolformer": (
        "PoolFormerForImageClassification",
        "PoolFormerConfig",
        {**IMAGES, "num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [24, 48]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1]}
        | {"layer_scale_init_value": 0.5},
    ),
}
PLAIN = {"lstm": Tagger, "transformer": Translator}
STOCK = TUNED_ON | HELD_OUT
ARCHITECTURES = [*STOCK, *PLAIN]
GROUPS = {"tuned": list(TUNED_ON), "held-out": [*HELD_OUT, *PLAIN], "all": ARCHITECTURES}


def build(name: str, attention: str, dropout: float) -> torch.nn.Module:
    if name in PLAIN:
        return PLAIN[name](VOCABULARY, dropout)
    model_class, config_class, settings = STOCK[name]
    config = getattr(hf, config_class)(**settings)
    for key, value in vars(config).items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            # Attention kernels draw their own masks, so only other dropout can be on.
            fused = "att" in key or name == "t5"
            setattr(config, key, 0.0 if fused else dropout)
    model = getattr(hf, model_class)(config)
    if attention == "eager" or model._supports_sdpa:
        model.set_attn_implementation(attention)
    return model.train()


def batch(name: str, generator: torch.Generator) -> dict[str, torch.Tensor]:
    if name in STOCK and "image_size" in STOCK[name][2]:
        pixels = torch.randn(8, 3, 32, 32, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (8,), generator=generator)}
    tokens = torch.randint(3, VOCABULARY, (3, 20), generator=generator)
    mask = torch.ones_like(tokens)
    mask[1, 15:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}
