"""What the parity audit reads in bfloat16 at low temperatures, with an honest server and with faulty ones.

    python -m benchmarks.parity [--model ID]

Each round samples 16 answers of up to 24 tokens at top-p 0.9, and ends with an update on arbitrary rewards.
One faulty server logs the probabilities of another prompt. The other logs the base model's, where the trainer
has a random adapter. Last come the gaps on a version's probes, with the trainer's side in float32.
"""

import argparse
import asyncio
import random
from typing import Any

import torch

from liveloop_core.config import LanguageConfig
from liveloop_policies.families import make_samplers, make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.precision import probe_limit
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling
from liveloop_trainer.checks.guards import measure_parity
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.update import Learner

TEMPERATURES = (1.0, 0.2, 0.1)
TOPICS = ("rain", "trains", "bread", "chess", "owls", "glass", "tides", "maps")
QUESTIONS = [form.format(topic) for topic in TOPICS for form in ("Tell me about {}.", "Write a poem on {}.")]
ADAPTER_SIZE = 0.06  # one that moves the model by less than the limit cannot be told from rounding
CHANCE = random.Random(0)


def prompt_of(sampler: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return sampler.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def ask(sampler: Any, version: int, temperature: float) -> list[Record]:
    async def one(question: str) -> Record:
        seed = CHANCE.getrandbits(48)
        settings = TokenSampling(temperature=temperature, top_p=0.9, max_tokens=24, seed=seed)
        rollout = sampler.begin(LanguageRequest(prompt_of(sampler, question), settings), version)
        async for _ in rollout.events():
            rollout.mark_delivered()
        record = rollout.close()
        record.version = version
        return record

    async def together() -> list[Record]:
        return await asyncio.gather(*map(one, QUESTIONS))

    return asyncio.run(together())


def audit(learner: Learner, name: str, records: list[Record]) -> None:
    rows = Rows(learner.scorer, list(map(Answer, records)))
    parity = measure_parity({records[0].version: rows.forward(rows.all)}, learner.config)
    print(f"  {name:<26}{parity.kl:<10.2g}{'passes' if parity.passed else 'is refused'}", flush=True)


def with_other_prompts(records: list[Record]) -> list[Record]:
    copies = [Record.FromString(record.SerializeToString()) for record in records]
    for at, copy in enumerate(copies):
        copy.language.prompt_token_ids[:] = records[at - 2].language.prompt_token_ids
    return copies


@torch.no_grad()
def shake(learner: Learner) -> None:
    noise = torch.Generator().manual_seed(0)
    for name, weight in learner.scorer.parameters().items():
        if "lora_B" in name:
            weight.copy_(ADAPTER_SIZE * torch.randn(weight.shape, generator=noise))


def probe_gaps(learner: Learner, sampler: Any, config: LanguageConfig) -> None:
    """Another engine rounds in its own way, for which float32 stands in here."""
    shake(learner)
    weights = Weights(1000, learner.scorer.weights())
    sampler.load(weights, [])
    exact = make_scorer(config.model_copy(update={"dtype": "float32"}))
    exact.load(weights)
    probes = list(map(Answer, exact.probes()))
    expected = torch.tensor([logprob for probe in probes for logprob in probe.behaviour])
    print(f"probes, with a limit of {probe_limit(config.dtype):g}")
    for name, version in (("honest", weights.version), ("an unbound adapter", 0)):
        gap = (torch.tensor(sampler._engine.logprobs(probes, version)) - expected).abs().mean()
        print(f"  {name:<26}{gap:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    config = LanguageConfig(
        kind="language", model=parser.parse_args().model, dtype="bfloat16", train={"batch_size": 16}
    )
    learner, sampler = Learner(make_scorer(config), config.train), make_samplers({"p": config})["p"]
    sampler.load(Weights(), [])
    try:
        for temperature in TEMPERATURES:
            print(f"temperature {temperature}")
            version = learner.weights.version
            records = ask(sampler, version, temperature)
            audit(learner, "honest", records)
            audit(learner, "a stale cache", with_other_prompts(records))
            samples = [Sample(Answer(each), CHANCE.random(), at) for at, each in enumerate(records)]
            update = learner.update(samples)
            print(f"  the update is {update.outcome}, with a KL of {update.report.get('kl')}")
            if update.outcome == "published":
                learner.name_version(version + 1)
                sampler.load(sampler.stage(learner.weights), update.probes)
            shake(learner)
            audit(learner, "an unbound adapter", ask(sampler, 0, temperature))
            learner.restore(learner.weights, learner.optimizer_state())
        probe_gaps(learner, sampler, config)
    finally:
        sampler.close()


if __name__ == "__main__":
    main()
