"""How much a policy gains when its rewards come some versions late. Run it as `-m benchmarks.late_rewards`.

A tiny Llama learns which of four letters each of eight topics wants. The first `lag` batches are all made by
version 0, and from then on each is trained on exactly `lag` updates after it was served.
"""

import argparse
import json
import math
import tempfile
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import transformers

from liveloop_policies.interfaces import Answer, Scores
from liveloop_trainer.learner.rows import Rows
from tests.learning.world import World, alone, letter_of, topic_of, with_letter
from tests.tiny_models import build_tiny_model

WANTED = {10 + topic: topic % 4 for topic in range(8)}
SEEDS = 5
_STUDENT_95 = 2.776  # at four degrees of freedom


class NoisyWorld(World):
    def question(self, topic: int) -> list[int]:
        return [*self.chance.choices(range(100, 200), k=2), topic]


def forget_behaviour(world: World, answers: list[Answer]) -> None:
    """Pass old answers off as the present policy's, so that every importance weight is 1."""
    rows = Rows(world.learner.scorer, answers)
    for answer, logprob in zip(answers, rows.forward(rows.all).scores.logprobs.tolist(), strict=True):
        answer.output.logprobs[0] = logprob


def centre_scores(world: World) -> None:
    """Score centering (arXiv 2609.20807): take from each gradient its mean under the behaviour policy."""
    scorer, cap = world.learner.scorer, world.config.max_importance_weight
    plain = scorer.score

    def score(answers: Sequence[Answer], **options: Any) -> Scores:
        scores = plain(answers, **options)
        if not torch.is_grad_enabled():
            return scores
        every = plain([with_letter(a, letter) for a in answers for letter in range(4)]).logprobs.view(-1, 4)
        behaviour = torch.tensor([list(answer.output.alternatives[0].logprobs) for answer in answers])
        weights = (every.detach() - behaviour).exp().clamp(max=cap)
        mean = (behaviour.exp() * weights * every).sum(1)
        own_weights = weights[range(len(answers)), list(map(letter_of, answers))]
        return replace(scores, logprobs=scores.logprobs - (mean - mean.detach()) / own_weights)

    scorer.score = score


def run(folder: Path, variant: str, lag: int, seed: int, arguments: argparse.Namespace) -> dict[str, float]:
    with NoisyWorld(folder, seed, algorithm=arguments.algorithm, learning_rate=arguments.rate) as world:
        if variant == "centred":
            centre_scores(world)
        before, waiting, fates = world.chance_of(WANTED), deque[list[Answer]](), Counter[str]()
        for update in range(1, arguments.updates + 1):
            while len(waiting) <= min(lag, arguments.updates - update):
                waiting.append(world.ask([world.question(t) for t in world.chance.choices([*WANTED], k=32)]))
            answers = waiting.popleft()
            if variant == "uncorrected":
                forget_behaviour(world, answers)
            rewards = [float(letter_of(answer) == WANTED[topic_of(answer)]) for answer in answers]
            fates.update(world.learn(alone(answers, rewards)).fates)
            if update == arguments.updates // 2:
                halfway = world.chance_of(WANTED) - before
        gain = world.chance_of(WANTED) - before
    return {"halfway": halfway, "gain": gain, "stale": fates["stale"] / fates.total()}


def interval(values: list[float]) -> str:
    return f"{fmean(values):.2f} ± {_STUDENT_95 * stdev(values) / math.sqrt(SEEDS):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="reinforce")
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--updates", type=int, default=120)
    parser.add_argument("--lags", type=int, nargs="+", default=[4, 16, 64])
    variants = ["corrected", "uncorrected", "centred"]
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants)
    parser.add_argument("--json", type=Path, help="write every run's figures here")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    results: dict[str, list[dict[str, float]]] = {}
    print("lag  variant      gain halfway  gain at end  share of on-policy  dropped as stale")
    with tempfile.TemporaryDirectory() as scratch:
        folder = build_tiny_model(Path(scratch))
        for lag, variant in [(0, "corrected"), *((g, v) for g in arguments.lags for v in arguments.variants)]:
            runs = results[f"{lag} {variant}"] = [
                run(folder, variant, lag, s, arguments) for s in range(SEEDS)
            ]
            halfway, gains, stale = ([each[name] for each in runs] for name in ("halfway", "gain", "stale"))
            shares = [gain / fresh["gain"] for gain, fresh in zip(gains, results["0 corrected"], strict=True)]
            figures = f"{interval(halfway):12}  {interval(gains):11}  {interval(shares):18}"
            print(f"{lag:3}  {variant:11}  {figures}  {fmean(stale):.0%}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
