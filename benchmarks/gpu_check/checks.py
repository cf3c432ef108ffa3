"""One check's model and traffic: `python -m benchmarks.gpu_check.checks CHECK SIZE FIGURES`."""

import asyncio
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.random_models import BYTES, DEVICE, save_qwen3, save_sd3
from benchmarks.gpu_check.rounds import Rounds
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.option_encoder import Option
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling

BATCH = 32
CHANCE = random.Random(0)


def chat(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Graded rewards on free text, which the policy gradient learns."""
    prompt, answer = (16, 4) if is_tiny else (512, 128)

    def generate(sampler: Any, served: Weights) -> list[Sample]:
        answers = _ask(sampler, served.version, prompt, answer)
        return [Sample(each, CHANCE.random(), at) for at, each in enumerate(answers)]

    rounds.run(_language_table(folder, is_tiny), generate)


def choices(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Thumbs on choices, which are fitted, with whitening, a reward model and anchors."""
    options = [Option(f"option {at}", [at, BYTES]) for at in range(5)]

    def generate(sampler: Any, served: Weights) -> list[Sample]:
        answers = _ask(sampler, served.version, 16 if is_tiny else 128, 0, options)
        return [Sample(each, float(at % 2), at) for at, each in enumerate(answers)]

    rounds.run(_language_table(folder, is_tiny), generate)


def diffusion(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Stochastic steps, which are audited for parity."""
    _diffusion(rounds, folder, is_tiny, "flow_grpo", "none")


def pictures(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Finished pictures. On a card the base is in 4 bits, as where a large model has a small card."""
    _diffusion(rounds, folder, is_tiny, "nft", "nf4" if DEVICE == "cuda" else "none")


def _diffusion(rounds: Rounds, folder: Path, is_tiny: bool, algorithm: str, quantization: str) -> None:
    from liveloop_policies.diffusion import finishing
    from liveloop_policies.diffusion.abilities import Wish  # diffusers takes seconds to import
    from liveloop_policies.diffusion.sampler import Run
    from liveloop_policies.diffusion.tensors import spill

    files = ExpiringFiles(rounds.store, "check/samples", 3600, 2**32)
    count = 4

    def generate(sampler: Any, served: Weights) -> list[Sample]:
        samples = []
        for at in range(count):
            _, output = sampler.generate(Run(sampler.abilities.plan(Wish("a red wall")), served, at, at))
            for step in output.diffusion.steps:
                spill(step, files.put)
            output.delivered = len(output.logprobs)
            if output.diffusion.HasField("finished"):
                finishing.spill(output.diffusion.finished, files.put)
                output.delivered = 1
            record = Record(version=served.version, dtype=sampler.dtype, outputs=[output])
            record.id = f"picture {at} of version {served.version}"
            samples.append(Sample(Answer(record), CHANCE.random(), 0, at))
        return samples

    save_sd3(folder, is_tiny)
    torch.cuda.empty_cache()
    sizes = {"size": "32x32", "steps": 6} if is_tiny else {"size": "512x512", "steps": 10}
    table = {"kind": "diffusion", "model": str(folder), "device": DEVICE, "quantization": quantization}
    rounds.run(table | sizes | {"train": {"batch_size": count, "algorithm": algorithm}}, generate)


def control(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Episodes of a humanoid's sizes, on the CPU, where a small network stays."""
    _control(rounds, {"observation_space": {"type": "box", "shape": [3 if is_tiny else 348]}}, is_tiny)


def camera(rounds: Rounds, folder: Path, is_tiny: bool) -> None:
    """Pictures and an LSTM, which go to the card. cuDNN runs both, and would round them to TF32."""
    side = 16 if is_tiny else 84
    seen = {"type": "picture", "shape": [side, side, 3]}
    _control(rounds, {"observation_space": seen, "network": "lstm", "device": DEVICE}, is_tiny)


def _control(rounds: Rounds, settings: dict[str, Any], is_tiny: bool) -> None:
    episodes, steps, controlled = (4, 8, 2) if is_tiny else (64, 64, 17)
    noise = np.random.default_rng(0)

    def generate(sampler: Any, served: Weights) -> list[Sample]:
        rows = np.zeros((steps + 1, episodes), sampler.row_type)
        pictures = rows["pictures"] if sampler.spaces.picture_bytes else None
        sampler.spaces.observation.fill_randomly(rows["observation"], pictures, noise)
        rows["reward"][1:] = noise.normal(size=(steps, episodes))
        rows["step"] = np.arange(steps + 1)[:, None]
        rows["truncated"][-1] = True
        states = np.zeros((episodes, sampler.state_size), np.float32)
        for step in rows:
            states = sampler.act(step, states, served.version).states
        records = [sampler.segment_record(episode.copy()) for episode in rows.T]
        return [Sample(Answer(each), np.mean(each.outputs[0].rewards), at) for at, each in enumerate(records)]

    table = {"kind": "control", "train": {"batch_size": episodes * steps}}
    actions = {"type": "box", "shape": [controlled], "low": -1, "high": 1}
    rounds.run(table | {"action_space": actions} | settings, generate)


def _language_table(folder: Path, is_tiny: bool) -> dict[str, Any]:
    save_qwen3(folder, is_tiny)
    torch.cuda.empty_cache()
    return {"kind": "language", "model": str(folder), "engine": "transformers", "device": DEVICE}


def _ask(sampler: Any, version: int, prompt: int, answer: int, options: Any = ()) -> list[Answer]:
    async def ask() -> Answer:
        no_end = {} if options else {BYTES: -100}
        settings = TokenSampling(
            temperature=1, seed=CHANCE.getrandbits(48), max_tokens=answer, logit_bias=no_end
        )
        request = LanguageRequest(CHANCE.choices(range(BYTES), k=prompt), settings, options=options)
        rollout = sampler.begin(request, version)
        async for _ in rollout.events():
            rollout.mark_delivered()
        record = rollout.close()
        record.version = version
        return Answer(record)

    async def ask_all() -> list[Answer]:
        return await asyncio.gather(*(ask() for _ in range(BATCH)))

    return asyncio.run(ask_all())


if __name__ == "__main__":
    name, size, figures = sys.argv[1:]
    check = {each.__name__: each for each in (chat, choices, diffusion, pictures, control, camera)}[name]
    check(Rounds(Path(figures)), Path(figures).with_name("model"), size == "tiny")
