"""A pick moves the model towards the answer that won. Plain transformers models are the measure."""

from dataclasses import replace

import pytest

from liveloop_core.config import TrainConfig
from liveloop_core.redis.keys import Keys
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import read_weights
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.scale import RewardScale
from liveloop_trainer.learner.update import Learner
from tests.comparing.helpers import compare, logged_record, with_versions
from tests.diffusion.pipelines import training
from tests.explore.helpers import post_review
from tests.policies.helpers import random_weights, start_scorer
from tests.serving import ok, plain_version
from tests.tiny_models import reference_logprobs
from tests.waiting import wait_for

HISTORIES = {
    "none": RewardScale(),
    "stars": RewardScale(tuple((float(3 + at % 3), str(at)) for at in range(64))),
    "all up": RewardScale(((1.0, "a"),) * 64, equal=64),
}


def totals(folder, weights, record):
    """Each answer's log-probability."""
    model = plain_version(folder, weights)
    prompt = list(record.language.prompt_token_ids)
    return [sum(reference_logprobs(model, prompt, list(own.language.token_ids))) for own in record.outputs]


@pytest.mark.parametrize(
    ("temperature", "history", "algorithm"),
    [(0, "none", "auto"), (1, "stars", "auto"), (0, "all up", "auto"), (1, "none", "ppo")],
)
def test_the_winner_gains_and_the_loser_loses_though_the_base_model_is_far_behind(
    server, probing_scorer, folder, monkeypatch, temperature, history, algorithm
):
    monkeypatch.setattr("tests.serving.random_weights", lambda *asked: random_weights(*asked, size=0.3))
    live = with_versions(server, probing_scorer)
    record = logged_record(server, compare(server, temperature=temperature)["id"])
    before = totals(folder, live, record)
    config = TrainConfig(algorithm=algorithm)
    assert (sum(record.outputs[0].logprobs) - before[0]) / len(record.outputs[0].logprobs) > config.kl_mask

    learner = Learner(start_scorer(folder), config)
    for winner in (0, 1):
        learner.restore(live, {})
        learner.feedback = FeedbackHistory(scale=HISTORIES[history])
        result = learner.update([Sample(Answer(record, at), float(at == winner), 0, at) for at in (0, 1)])
        assert (result.outcome, list(result.fates)) == ("published", ["trained"] * 2)
        after = totals(folder, learner.weights, record)
        assert after[winner] > before[winner] and after[1 - winner] < before[1 - winner]
        assert learner.feedback == replace(
            FeedbackHistory(scale=HISTORIES[history]), replay=learner.feedback.replay
        )


def test_a_pick_between_two_options_of_a_logged_choice_favours_the_winner(
    server, probing_scorer, folder, monkeypatch
):
    monkeypatch.setattr("tests.serving.random_weights", lambda *asked: random_weights(*asked, size=0.3))
    live = with_versions(server, probing_scorer)
    source = server.chat(structured_outputs={"choice": list("abcdefgh")})["id"]
    replies = (compare(server, inference_id=source, temperature=1, seed=seed) for seed in range(50))
    record = logged_record(server, next(reply["id"] for reply in replies if reply["id"]))
    before = totals(folder, live, record)
    learner = Learner(start_scorer(folder), TrainConfig())
    for winner in (0, 1):
        learner.restore(live, {})
        learner.update([Sample(Answer(record, at), float(at == winner), 0, at) for at in (0, 1)])
        after = totals(folder, learner.weights, record)
        assert after[winner] - after[1 - winner] > before[winner] - before[1 - winner]


def test_a_pick_reaches_the_weights_and_a_changed_or_withdrawn_one_turns_them(
    start_server, probing_scorer, folder
):
    server = start_server(rewards={"weights": {"thumb": -1.0}, "missing": 0}, train={"batch_size": 2})
    weights = with_versions(server, probing_scorer)
    compare(server, prompt="nobody picks here", temperature=1)
    record = logged_record(server, compare(server, inference_id=server.chat(user="ann")["id"])["id"])
    registry = server.policy.registry
    first, second = totals(folder, weights, record)
    margins = [first - second]
    server.policy.client.set(Keys("tiny").feedback, FeedbackHistory(scale=HISTORIES["stars"]).to_json())
    with training(server):
        for version, winner in ((2, 0), (3, 1), (4, None)):
            if winner is None:
                ok(post_review(server, record.id, index=1, withdraw=True))
            else:
                ok(server.reward(id=record.id, chosen=winner))
            wait_for(lambda v=version: registry.release().latest == v, "an update")
            first, second = totals(folder, read_weights(registry.store, registry.manifest(version)), record)
            margins.append(first - second)
    assert margins[1] > margins[0] > margins[2] < margins[3]
    lineage = ok(server.http.get("/admin/policies/tiny/versions/2/lineage"))
    assert [(own["id"], own["is_comparison"]) for own in lineage["inferences"]] == [(record.id, True)] * 2
    assert server.status()["rewards"]["accepted"] == 1
