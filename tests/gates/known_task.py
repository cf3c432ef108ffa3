"""A task small enough to enumerate: answers of three tokens to four prompts, for users who differ."""

from itertools import product

import numpy as np

from liveloop_core.gates.importance import Weighed

PROMPTS, TOKENS, LENGTH, TASTES = 4, 4, 3, 5
ANSWERS = np.array(list(product(range(TOKENS), repeat=LENGTH)))


class Task:
    """A user's taste sets how generous they are, which tokens they like, and what they mostly ask."""

    def __init__(self, seed=0):
        noise = np.random.default_rng(seed)
        self.logits = noise.normal(size=(PROMPTS, LENGTH, TOKENS))
        self.merit = noise.normal(size=self.logits.shape)
        self.drift = noise.normal(size=self.logits.shape)
        likes = self.merit + 0.7 * noise.normal(size=(TASTES, *self.logits.shape))
        generosity = np.linspace(-2, 2, TASTES)[:, None, None]
        self.pleased = 1 / (1 + np.exp(-generosity - _of_answers(likes)))  # by taste, prompt and answer
        self.asks = noise.dirichlet(np.ones(PROMPTS), TASTES)

    def version(self, shift=0.0, gain=0.5):
        """Log-probabilities by prompt and answer. `gain` is the part of the shift that follows merit."""
        logits = self.logits + shift * (gain * self.merit + (1 - gain**2) ** 0.5 * self.drift)
        return _of_answers(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))

    def value(self, version):
        return float((self.asks[:, :, None] * np.exp(version) * self.pleased).sum() / TASTES)

    def divergence(self, version, other):
        return float(self.asks.mean(0) @ (np.exp(version) * (version - other)).sum(1))

    def log(self, noise, size, candidate, live, behaviour=None, per_user=8):
        """A user sends one request or dozens, `per_user` on average."""
        behaviour = live if behaviour is None else behaviour
        users = np.repeat(np.arange(size), noise.geometric(1 / per_user, size))[:size]
        tastes = noise.integers(TASTES, size=size)[users]
        prompts = _draw(noise, self.asks[tastes])
        made = prompts, _draw(noise, np.exp(behaviour)[prompts])
        rewards = 1.0 * (noise.random(size) < self.pleased[tastes, *made])
        columns = users, rewards, (candidate - behaviour)[made], (live - behaviour)[made]
        return list(map(Weighed, *(column.tolist() for column in columns)))


def _of_answers(by_token):
    return by_token[..., range(LENGTH), ANSWERS].sum(-1)


def _draw(noise, chances):
    return (chances.cumsum(1) > noise.random((len(chances), 1))).argmax(1)


def covers(interval, truth):
    return bool(interval) and interval.low - 1e-12 <= truth <= interval.high + 1e-12
