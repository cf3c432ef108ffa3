"""How often a mixture sends a token to other experts in the trainer than in the sampler, and what that costs.

    python -m benchmarks.routing [--model ID] [--dtype bfloat16]

The sampler makes each answer a token at a time, and the trainer reads it in one pass. The trainer then reads
it again with the sampler's experts forced on it, which leaves only rounding in the gap.
"""

import argparse
import asyncio
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from benchmarks.parity import QUESTIONS, prompt_of
from liveloop_core.config import LanguageConfig
from liveloop_policies.families import make_samplers, make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.precision import parity_kl_limit
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling
from liveloop_trainer.algorithms.divergence import estimated_kl

Routes = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by layer: each token's experts, and their weights


class Watch:
    def __init__(self, model: Any) -> None:
        self.forced: Routes = {}
        self._seen: dict[str, list[tuple[torch.Tensor, ...]]] = defaultdict(list)
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(partial(self._note, name))

    def take(self, tokens: int) -> Routes:
        """Of the last so many tokens since the call before."""
        seen, self._seen = self._seen, defaultdict(list)
        return {
            name: tuple(torch.cat(parts)[-tokens:] for parts in zip(*passes, strict=True))
            for name, passes in seen.items()
        }

    def _note(self, name: str, _: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        hidden, *route = inputs
        self._seen[name].append(tuple(route))
        if name in self.forced:
            pairs = zip(route, self.forced[name], strict=True)
            route = [torch.cat([own[: -len(forced)], forced]) for own, forced in pairs]
        return hidden, *route


async def answer(sampler: Any, question: str, seed: int, tokens: int) -> Record:
    settings = TokenSampling(temperature=1, max_tokens=tokens, seed=seed)
    rollout = sampler.begin(LanguageRequest(prompt_of(sampler, question), settings), 0)
    async for _ in rollout.events():
        rollout.mark_delivered()
    return rollout.close()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--answers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    config = LanguageConfig(
        kind="language", model=arguments.model, dtype=arguments.dtype, engine="transformers"
    )
    sampler, scorer = make_samplers({"p": config})["p"], make_scorer(config)
    sampler.load(Weights(), [])
    sampling, training = Watch(sampler._engine._network.model), Watch(scorer._network.model)
    differs, kls = [], defaultdict(list)
    try:
        for seed, question in enumerate(QUESTIONS[: arguments.answers]):
            own = Answer(asyncio.run(answer(sampler, question, seed, arguments.tokens)))
            logged = torch.tensor(own.behaviour)
            sampled = sampling.take(len(logged))
            for name, training.forced in (("its own", {}), ("the sampler's", sampled)):
                kls[name].append(estimated_kl(logged, scorer.score([own]).logprobs.cpu()))
                trained = training.take(len(logged))
                if not training.forced:
                    sets = [
                        [routes[layer][0].sort().values for layer in sampled] for routes in (sampled, trained)
                    ]
                    differs.append((torch.stack(sets[0], 1) != torch.stack(sets[1], 1)).any(-1).cpu())
    finally:
        sampler.close()
    by_token = torch.cat(differs)
    print(f"{len(by_token)} tokens, {by_token.shape[1]} layers with experts")
    print(f"another set of experts: in {by_token.float().mean():.1%} of a token's layers,", end=" ")
    print(f"and in some layer for {by_token.any(1).float().mean():.1%} of the tokens")
    for name, own in kls.items():
        print(f"parity KL with {name} routing: {torch.cat(own).mean():.2g}")
    print(f"the audit's limit: {parity_kl_limit(arguments.dtype):g}")


if __name__ == "__main__":
    main()
