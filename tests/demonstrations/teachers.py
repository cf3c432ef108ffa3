"""Demonstrations to learn from, as Minari writes them."""

import warnings
from statistics import fmean

import numpy as np
from gymnasium.spaces import Box, Discrete

from liveloop_policies.control.demonstrations.records import Episode, Recorder, blank_rows
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample

OBSERVED = Box(-np.inf, np.inf, (3,))
SIDES = Discrete(2)


def write_dataset(folder, episodes, observation_space=OBSERVED, action_space=SIDES, **options):
    """Each episode is its observations and its actions, and perhaps its rewards."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        storage = MinariStorage.new(folder / "data", observation_space, action_space, **options)
    storage.update_metadata({"dataset_id": "made/up-v0", "minari_version": minari.__version__})
    buffers = []
    for observations, actions, *rest in episodes:
        rewards = rest[0] if rest else [1.0] * len(actions)
        ends = np.arange(len(rewards)) == len(rewards) - 1
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=observations,
                actions=actions,
                rewards=rewards,
                terminations=ends,
                truncations=np.zeros_like(ends),
                infos={},
            )
        )
    storage.update_episodes(buffers)
    return folder


def signs(episodes=5, steps=12, seed=0, feature=0):
    """The action is the sign of one number, which is far from normalised."""
    noise = np.random.default_rng(seed)
    for _ in range(episodes):
        observations = noise.normal(size=(steps + 1, 3)).astype(np.float32)
        observations[:, feature] += np.sign(observations[:, feature])
        yield 100 + observations / 10, (observations[:-1, feature] > 0).astype(np.int64)


def samples_of(blueprint, episodes, user=""):
    """As the trainer gets them, from flat observations and actions."""
    recorder = Recorder(blueprint, "p")
    samples = []
    for observations, actions, *rest in episodes:
        rows = blank_rows(blueprint, len(actions))
        rows["pictures" if observations.dtype == np.uint8 else "observation"] = observations
        rows["action"][:-1] = np.reshape(actions, (len(actions), -1))
        rows["reward"][1:] = rest[0] if rest else 1
        rows["truncated"][-1] = True
        for record in recorder.records(Episode(rows, user=user)):
            samples.append(Sample(Answer(record, was_sampled=False), fmean(rows["reward"][1:]), len(samples)))
    return samples
