"""How far cached decoding is from one pass over the same text: healthy, and one position off.

python benchmarks/log_prob_gaps.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The quick brown fox jumps over the lazy dog, and then it runs far away into the dark forest "
    "where nobody can ever find it again."
)
PROMPT = 6


def chosen(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[:, PROMPT:, None])[..., 0]


def decoded(model: torch.nn.Module, tokens: torch.Tensor, offset: int) -> torch.Tensor:
    outputs = [model(tokens[:, :PROMPT], use_cache=True)]
    for at in range(PROMPT, tokens.shape[1] - 1):
        cache, position = outputs[-1].past_key_values, torch.tensor([[at + offset]])
        outputs.append(model(tokens[:, [at]], past_key_values=cache, position_ids=position))
    return chosen(torch.stack([each.logits[:, -1] for each in outputs], 1), tokens)


@torch.no_grad()
def main() -> None:
    for name in MODELS:
        tokens = AutoTokenizer.from_pretrained(name)([TEXT], return_tensors="pt").input_ids
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
            rollouts = [decoded(model, tokens, offset) for offset in (0, 1)]
            model.set_attn_implementation("eager")
            whole = chosen(model(tokens).logits[:, PROMPT - 1 : -1], tokens)
            print(name, dtype, *(f"{(each - whole).abs().mean():.2g}" for each in rollouts))


if __name__ == "__main__":
    main()
