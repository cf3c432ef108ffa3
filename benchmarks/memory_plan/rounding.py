"""How far rounding a model's blocks to fewer bits moves it: python -m benchmarks.memory_plan.rounding

The figure is the KL per token from the whole model, on its own answers. The parity audit allows 0.01.
"""

import argparse
import copy

import torch
import transformers

from benchmarks.parity import QUESTIONS
from liveloop_policies.language.lora import adaptable_layers

_GROUP = 64  # weights to a scale
_ANSWER_TOKENS = 32


def rounded(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """To the nearest of evenly spaced levels between each group's least and greatest."""
    groups = weight.reshape(-1, _GROUP)
    least, greatest = groups.aminmax(dim=1, keepdim=True)
    step = (greatest - least).clamp(min=1e-12) / (2**bits - 1)
    return (((groups - least) / step).round() * step + least).view(weight.shape)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _ANSWER_TOKENS)
    tokens = model.generate(**inputs, **lengths, do_sample=True, top_k=0)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, _ANSWER_TOKENS), value=1)

    def logprobs(own: torch.nn.Module) -> torch.Tensor:
        logits = own(tokens, attention_mask=mask, logits_to_keep=_ANSWER_TOKENS + 1).logits
        return logits[:, :-1].log_softmax(-1)

    whole = logprobs(model)
    for bits in (8, 4):
        smaller = copy.deepcopy(model)
        for layer in adaptable_layers(smaller):
            weight = smaller.get_submodule(layer).weight
            weight.copy_(rounded(weight, bits))
        kl = (whole.exp() * (whole - logprobs(smaller))).sum(-1).mean()
        print(f"{bits} bits: {kl:.4f}")


if __name__ == "__main__":
    main()
