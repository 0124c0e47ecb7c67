"""Small stock models whose attention is as uneven as a trained one's."""

import torch
import transformers as hf

from mutations import architectures
from mutations.architectures import DECODER, VOCABULARY

PAD = 0
_THREE = {**DECODER, "num_hidden_layers": 3}
MORE = {
    "mistral": ("MistralForCausalLM", "MistralConfig", {**_THREE, "sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Config", _THREE),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", {**_THREE, "head_dim": 16}),
    "granite": ("GraniteForCausalLM", "GraniteConfig", {**_THREE, "attention_multiplier": 0.25}),
}
DECODERS = ["llama", "gpt2", "mixtral", "gemma2", "gpt_neox", "phi3", "qwen3", "opt"]
ENCODERS = ["bert", "albert"]
OF_IMAGES = ["vit", "convnext", "swin", "poolformer", "resnet", "regnet"]
LLAMA_LIKE = ["llama", "mistral", "qwen2", "qwen3", "granite", "phi3"]


def build(name: str, seed: int, attention: str = "sdpa", dropout: float = 0.0) -> torch.nn.Module:
    torch.manual_seed(seed)
    if name in MORE:
        model_class, config_class, settings = MORE[name]
        model = getattr(hf, model_class)(getattr(hf, config_class)(**settings))
        model.set_attn_implementation(attention)
    else:
        model = architectures.build(name, attention, dropout)
    with torch.no_grad():
        for weight in model.parameters() if name not in OF_IMAGES else ():
            if weight.ndim > 1:
                weight.normal_(0.0, 0.12)
    return model.eval()


def sequences(count: int, generator: torch.Generator) -> list[torch.Tensor]:
    """Of unequal lengths. Some tokens are frequent, and some sequences begin alike."""
    frequencies = 1 / torch.arange(1, VOCABULARY - 2)
    lengths = torch.randint(7, 25, (count,), generator=generator).tolist()
    found = [3 + torch.multinomial(frequencies, n, True, generator=generator) for n in lengths]
    found[-1][:4] = found[0][:4]
    return found


def padded(sequences: list[torch.Tensor], side: str = "right", more: int = 0) -> dict:
    width = max(map(len, sequences)) + more
    ids = torch.full((len(sequences), width), PAD)
    for row, tokens in zip(ids, sequences, strict=True):
        start = width - len(tokens) if side == "left" else 0
        row[start : start + len(tokens)] = tokens
    mask = (ids != PAD).long()
    batch = {"input_ids": ids, "attention_mask": mask}
    return batch | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if side == "left" else batch


def packed(sequences: list[torch.Tensor]) -> dict:
    positions = torch.cat([torch.arange(len(each)) for each in sequences])
    return {"input_ids": torch.cat(sequences)[None], "position_ids": positions[None]}
