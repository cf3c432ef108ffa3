"""A Decision Transformer on CartPole, with the sampler and the learner in one process.

python benchmarks/decision_transformer.py targets   # from mixed logs: does it return what is asked for?
python benchmarks/decision_transformer.py online    # from poor logs: does it pass the best of them?
"""

import argparse
import json
import time

import gymnasium
import numpy as np
import torch

from liveloop_core.config import ControlConfig
from liveloop_core.log.step_rows import segment_record
from liveloop_policies.control.hindsight.replay import relabel
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.learner.update import Learner

ENV, LONGEST = "CartPole-v1", 500


def play(act, row_type, count, noise, target=0.0):
    """The rows of `count` episodes, played side by side. `act` fills in the rows of those that go on."""
    envs = [gymnasium.make(ENV) for _ in range(count)]
    rows, lengths = np.zeros((count, LONGEST + 1), row_type), np.zeros(count, int)
    rows["step"], rows["action_mask"], rows["target_return"][:, 0] = range(LONGEST + 1), True, target
    rows["observation"][:, 0] = [env.reset(seed=int(noise.integers(2**31)))[0] for env in envs]
    for step in range(LONGEST):
        if not len(live := np.flatnonzero(lengths == 0)):
            break
        act(acted := rows[live, step], live)
        rows[live, step] = acted
        results = [envs[at].step(int(a)) for at, a in zip(live, acted["action"][:, 0], strict=True)]
        for name, column in zip(
            ("observation", "reward", "terminated", "truncated"), zip(*results, strict=True), strict=False
        ):
            rows[name][live, step + 1] = column
        lengths[live[rows["terminated"][live, step + 1] | rows["truncated"][live, step + 1]]] = step + 1
    return [episode[: length + 1] for episode, length in zip(rows, lengths, strict=True)]


def scripted_logs(row_type, slips, noise):
    """An episode for each of `slips`: the chance that a controller acts at random in a step."""

    def act(rows, live):
        pushes = rows["observation"] @ [0.1, 0.5, 10, 2] > 0
        is_random = noise.random(len(live)) < slips[live]
        rows["action"][:, 0] = np.where(is_random, noise.integers(2, size=len(live)), pushes)

    return play(act, row_type, len(slips), noise)


class Loop:
    def __init__(self, seed, updates, **settings):
        train = {"seed": seed, "offline": {"policy": "scripted", "updates": updates}} | settings.pop(
            "train", {}
        )
        config = ControlConfig(
            kind="control", env=ENV, network="decision_transformer", train=train, **settings
        )
        self.sampler, self.learner = ControlSampler(config), Learner(make_scorer(config), config.train)
        self.sampler.noise.manual_seed(seed)
        self.noise = np.random.default_rng(seed)

    def study(self, slips):
        """Returns the logs' returns."""
        logs = scripted_logs(self.sampler.row_type, slips, self.noise)
        self.learner.scorer.recipe.take_in("logs", (relabel(rows, "default") for rows in logs))
        for _ in range(self.learner.scorer.recipe.train.offline.updates):
            self.publish(self.learner.update([]))
        return returns(logs)

    def publish(self, update):
        if update.outcome == "published":
            self.sampler.unload(version := self.learner.weights.version)
            self.learner.name_version(version + 1)
            self.sampler.load(self.learner.weights, update.probes)

    def serve(self, count, target):
        states = np.zeros((count, self.sampler.state_size), np.float32)

        def act(rows, live):
            states[live] = self.sampler.act(rows, states[live], self.learner.weights.version).states

        return play(act, self.sampler.row_type, count, self.noise, target)

    def improve(self, target):
        """One batch of its own traffic. Returns its steps."""
        episodes = []
        while (steps := sum(returns(episodes))) < self.learner.scorer.recipe.train.batch_size:
            episodes += self.serve(8, target)
        self.publish(self.learner.update([Sample(Answer(segment_record(rows)), 1.0) for rows in episodes]))
        return int(steps)


def returns(episodes):
    return np.array([rows["reward"].sum() for rows in episodes])


def targets(seed):
    loop = Loop(seed, updates=60)
    logs = loop.study(loop.noise.random(300))
    asked = {target: returns(loop.serve(30, target)).mean() for target in (100, 500)}
    return {"logs_mean": logs.mean(), "asked_100": asked[100], "asked_500": asked[500]}


def online(seed):
    loop = Loop(seed, updates=5)
    logs = loop.study(np.ones(100))
    before = returns(loop.serve(30, 500)).mean()
    steps = sum(loop.improve(500) for _ in range(40))
    after = returns(loop.serve(30, 500)).mean()
    return {
        "logs_mean": logs.mean(),
        "logs_best": logs.max(),
        "offline": before,
        "online": after,
        "steps": steps,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", choices=["targets", "online"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        began = time.process_time()
        figures = {"targets": targets, "online": online}[options.run](seed)
        figures["cpu_seconds"] = time.process_time() - began
        print(json.dumps({"seed": seed} | {name: round(n, 1) for name, n in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
