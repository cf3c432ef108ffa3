"""A whole model family, made of nothing but what the trainer asks of one: a softmax over a few arms."""

import torch

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Scores
from liveloop_policies.training.batch import Recipe, TrainBatch, rows_of
from liveloop_policies.training.trajectories import Turns
from liveloop_policies.weights import ComponentWeights
from liveloop_proto.v1.record_pb2 import Alternatives, Output, Record
from liveloop_proto.v1.version_pb2 import Base

COMPONENT = "arms"


class BanditConfig(PolicyConfig):
    arms: int


def logits_of(weights, arms):
    trained = weights.components.get(COMPONENT)
    return trained.tensors["logits"] if trained else torch.zeros(arms)


def pull(policy, weights, arms, noise):
    """The family's server: an arm, and the record that logs it."""
    logprobs = logits_of(weights, arms).log_softmax(0)
    arm = int(torch.multinomial(logprobs.exp(), 1, generator=noise))
    output = Output(logprobs=[logprobs[arm]], delivered=1, alternatives=[Alternatives(ids=[arm])])
    name = str(InferenceId(policy, 1))
    return arm, Record(
        id=name, created_ms=now_ms(), version=weights.version, dtype="float32", outputs=[output]
    )


class BanditRecipe(Recipe):
    def make_batch(self, samples, config, version):
        return TrainBatch(rewarded=rows_of(samples), trajectories=Turns(samples))


class BanditScorer:
    dtype = "float32"
    knows_staleness = False

    def __init__(self, config):
        self.base = Base(kind="bandit", model=f"{config.arms} arms")
        self.components = [COMPONENT]
        self.recipe = BanditRecipe()
        self._logits = torch.nn.Parameter(torch.zeros(config.arms))

    def base_tensors(self, component, dtype):
        return {"logits": torch.zeros_like(self._logits)}

    def load(self, weights):
        self._logits.data.copy_(logits_of(weights, len(self._logits)))

    def weights(self):
        return {COMPONENT: ComponentWeights({"logits": self._logits.detach().clone()})}

    def parameters(self):
        return {"logits": self._logits}

    def fault(self, answer):
        return None if answer.output.alternatives[0].ids[0] < len(self._logits) else "there is no such arm"

    def split(self, answers):
        return [list(range(len(answers)))] if answers else []

    def observe(self, answers):
        return False

    def score(self, answers, *, base=False, since=None):
        logprobs = (self._logits * (not base)).log_softmax(0).expand(len(answers), -1)
        arms = torch.tensor([answer.output.alternatives[0].ids[0] for answer in answers])
        outline = logprobs.detach()
        before = outline if since is None else since
        return Scores(
            logprobs=logprobs[range(len(answers)), arms],
            entropy=-(logprobs.exp() * logprobs).sum(1),
            outline=outline,
            moved=(before.exp() * (before - outline)).sum(1),
            behaviour_kl=torch.full((len(answers),), torch.nan),
            features=torch.zeros(len(answers), 0),
        )

    def probes(self):
        return []


make_scorer.register(BanditConfig, lambda config, *_: BanditScorer(config))
