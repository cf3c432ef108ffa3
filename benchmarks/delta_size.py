"""How much of a bfloat16 model one full-weight step on the demo's task sends, at several learning rates."""

import argparse
import asyncio
import random
import tempfile
from dataclasses import replace
from typing import Any

import torch

from liveloop_cli.demos import routing
from liveloop_core.config import LanguageConfig, TrainConfig
from liveloop_core.versions.store import Store
from liveloop_policies.families import make_samplers, make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights, base_as_parent, read_weights, write_component
from liveloop_proto.v1.record_pb2 import TokenSampling
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_trainer.learner.update import Learner

BATCH_SIZE = 16


async def serve(sampler: Any, ticket: routing.Ticket, seed: int) -> Sample:
    settings = TokenSampling(temperature=1, max_tokens=routing.MAX_TOKENS, seed=seed)
    rollout = sampler.begin(LanguageRequest(sampler.prompts.chat(ticket.messages), settings), 0)
    text = "".join([piece.text async for piece in rollout.events()])
    rollout.mark_delivered()
    return Sample(Answer(rollout.close()), ticket.reward(text))


async def collect(config: LanguageConfig, steps: int) -> list[list[Sample]]:
    sampler = make_samplers({"policy": config})["policy"]
    chance = random.Random(0)
    sampler.load(Weights(), [])
    tickets = [routing.random_ticket(chance) for _ in range(steps * BATCH_SIZE)]
    samples = await asyncio.gather(*(serve(sampler, ticket, seed) for seed, ticket in enumerate(tickets)))
    sampler.close()
    return [samples[at : at + BATCH_SIZE] for at in range(0, len(samples), BATCH_SIZE)]


def measure(learner: Learner, batches: list[list[Sample]], store: Store) -> None:
    scorer = learner.scorer
    parent = base_as_parent(scorer.base_tensors(COMPONENT, scorer.dtype), scorer.dtype)
    size = sum(tensor.nbytes for tensor in parent.tensors.values())
    for version, samples in enumerate(batches, 1):
        report = learner.update(samples).report
        learner.name_version(version)
        trained = learner.weights.components[COMPONENT]
        stored = write_component(store, "model", version, trained, parent)
        parent = replace(trained, stored=stored)
        read = read_weights(store, Manifest(components={COMPONENT: stored}), scorer.base_tensors)
        is_exact = all(
            torch.equal(tensor.view(torch.int16), trained.tensors[name].view(torch.int16))
            for name, tensor in read.components[COMPONENT].tensors.items()
        )
        share = stored.full.deltas[-1].size / size
        print(
            f"{report['learning_rate']:8.1e}  {version:4}  {share:6.2%}  {report['kl']:8.1e}  {is_exact}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=routing.MODEL)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5])
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    config = LanguageConfig(
        kind="language", model=arguments.model, dtype="bfloat16", train=TrainConfig(lora_rank=0)
    )
    batches, scorer = asyncio.run(collect(config, arguments.steps)), make_scorer(config)
    print("    rate  step    sent        kl  restored bit for bit")
    for rate in arguments.rates:
        with tempfile.TemporaryDirectory() as folder:
            settings = TrainConfig(lora_rank=0, batch_size=BATCH_SIZE, learning_rate=rate)
            measure(Learner(scorer, settings), batches, Store(folder))


if __name__ == "__main__":
    main()
