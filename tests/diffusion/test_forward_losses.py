"""The losses on finished pictures, and the groups that they are given, against slow references."""

import math
import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from liveloop_core.config import parse_config
from liveloop_core.config.ignored import ignored_keys
from liveloop_policies.diffusion import losses
from liveloop_policies.diffusion.groups import draw, groups_of
from liveloop_policies.diffusion.pace import Evidence
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import Record


def residuals(rows):
    noise = torch.Generator().manual_seed(rows)
    old, change = torch.randn(2, rows, 12, generator=noise, dtype=torch.float64)
    return (old + 0.3 * change).requires_grad_(), old


def rated(name, *rewards, task=""):
    record = Record(id=name, context={"task": task})
    return [Sample(Answer(record, at), reward) for at, reward in enumerate(rewards)]


def lone(*rewards, task=""):
    return [own for at, reward in enumerate(rewards) for own in rated(f"{task}{at}", reward, task=task)]


def weigh(samples):
    return torch.tensor([sample.reward_weight for sample in samples], dtype=torch.float64)


def advantages(kept):
    found = {}
    for group in groups_of(kept, weigh):
        found |= dict(zip(group.places, group.advantages.tolist(), strict=True))
    return [found.get(place) for place in range(len(kept))]


@pytest.mark.parametrize("beta", [0.1, 1.0])
def test_nft_is_the_papers_loss_on_a_positive_and_a_negative_policy(beta):
    new, old = residuals(4)
    optimalities = torch.tensor([0.0, 0.3, 0.9, 1.0], dtype=torch.float64)
    positive = (1 - beta) * old + beta * new
    negative = (1 + beta) * old - beta * new
    papers = optimalities * positive.square().mean(1) + (1 - optimalities) * negative.square().mean(1)
    expected = (papers - old.square().mean(1)) / beta
    torch.testing.assert_close(losses.nft(new, old, 2 * optimalities - 1, beta), expected)


def test_a_pick_of_two_is_diffusion_dpo():
    new, old = residuals(2)
    gains = [
        sum(n**2 - o**2 for n, o in zip(*pair, strict=True)) / 12
        for pair in zip(new.tolist(), old.tolist(), strict=True)
    ]
    expected = math.log1p(math.exp(3.0 * (gains[0] - gains[1])))
    found = losses.preference(losses.preference_scores(new, old, 3.0), torch.tensor([True, False]), 0.0)
    assert found.item() == pytest.approx(expected)


def test_a_pick_that_the_model_rules_out_has_no_pull():
    scores = torch.tensor([-30.0, 0, 0, 0], requires_grad=True)
    loss = losses.preference(scores, torch.tensor([True, False, False, False]), 0.1)
    assert loss.item() == pytest.approx(-math.log(0.1 / 4))
    assert torch.autograd.grad(loss, scores)[0].abs().max() < 1e-9


def test_a_group_is_compared_within_itself_whatever_its_scale():
    kept = rated("pick", 0, 1, 0, 0) + rated("graded", 1000, 3000) + rated("flat", 0.3, 0.1 + 0.2)
    loser = -(3**-0.5)
    assert advantages(kept)[:6] == pytest.approx([loser, 3**0.5, loser, loser, -1, 1])
    assert advantages(kept)[6:] == [None, None]


def test_a_lone_rating_is_compared_with_others_of_its_task():
    kept = lone(1, 0, task="a") + lone(5, 5, 5 + 1e-12, task="b") + lone(0, 1, 1e12, task="c")
    assert advantages(kept)[:2] == pytest.approx([1, -1])
    assert advantages(kept)[2:5] == [None] * 3
    assert advantages(kept)[5:] == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])


def test_the_newest_lone_rating_always_has_many_peers_and_a_rare_one_is_bounded():
    found = advantages(lone(*[0] * 128, 1))
    assert found[-1] == pytest.approx(3, abs=0.1)  # where its standard score is 8
    assert sum(filter(None, found)) == pytest.approx(0, abs=1e-5)


def test_a_rating_counts_in_the_baseline_by_its_weight():
    flood = [replace(sample, reward_weight=0.1) for sample in lone(*[0] * 13)[3:]]
    assert advantages(lone(3, 2, 1) + flood)[:4] == pytest.approx(advantages(lone(3, 2, 1, 0)))


def test_what_is_left_of_an_operators_pick_is_not_ranked_among_stars():
    kept = lone(4, 5) + rated("compared", 1)
    kept[-1].answer.record.assignment.arm = "compared"
    assert advantages(kept) == [-1, 1, None]


@pytest.mark.parametrize("replay", [0, 1, 4])
def test_a_draw_has_each_fresh_group_and_replays_the_recent_most(replay):
    kept = [own for number in range(100) for own in rated(str(number), 0, 1, 0, 0)]
    groups = groups_of(kept, weigh)
    counts = Counter()
    for seed in range(50):
        drawn = draw(groups, range(384, 400), len(kept), replay, random.Random(seed))
        starts = Counter(group.places[0] for group in drawn)
        assert all(starts[start] for start in range(384, 400, 4))
        assert abs(len(drawn) - 4 * (1 + replay)) <= 1
        counts += starts
    oldest, newest = (sum(counts[start] for start in range(first, first + 100)) for first in (0, 284))
    assert newest > 1.5 * oldest or not replay


def test_evidence_is_a_standard_score_over_all_blind_picks():
    gains = torch.tensor([[0.3, -1.0, 0.1, 5.0], [2.0, 2.5, 1.0, 0.0], [1.0, 0.0, 0.0, 0.2]])
    errors = []
    for chosen in product(range(4), repeat=3):
        evidence = Evidence()
        for own, pick, weight in zip(gains, chosen, (1.0, 0.5, 1.0), strict=True):
            evidence = evidence.after(own, torch.eye(4)[pick], weight)
        errors.append(evidence.errors)
    assert torch.tensor(errors).mean() == pytest.approx(0, abs=1e-6)
    assert torch.tensor(errors).square().mean() == pytest.approx(1)
    assert [Evidence(total, 1).pace for total in (-3, 0, 1, 2, 9)] == [0.25, 0.25, 0.5, 1, 1]
    assert Evidence().after(torch.zeros(4), torch.eye(4)[0], 1.0) == Evidence()


def policy_of(**tables):
    return parse_config({"policies": {"p": {"kind": "diffusion", "model": "m"} | tables}}).policies["p"]


@pytest.mark.parametrize(
    "tables",
    [{"explore": {"window": [0, 5]}}, {"train": {"passes": 2}}, {"train": {"algorithm": "flow_grpo"}}],
)
def test_a_key_of_stochastic_steps_keeps_them_with_the_released_defaults(tables):
    policy = policy_of(**tables)
    train = policy.train
    assert not ignored_keys(policy, is_stage=False)
    assert (train.algorithm, train.batch_size, train.learning_rate) == ("flow_grpo", 32, 1e-4)
    assert (train.target_kl, train.reject_kl, train.kl_penalty) == (0.02, 0.15, 0)


def test_the_default_learns_from_finished_pictures_and_refuses_what_it_would_ignore():
    policy = policy_of(explore={"share": 0.5}, train={"lora_rank": 0, "target_kl": 0.05})
    assert policy.train.learns_from_finished
    assert not ignored_keys(policy, is_stage=False)
    (complaint,) = ignored_keys(policy_of(explore={"noise": 0.5}, train={"algorithm": "dpo"}), is_stage=False)
    assert complaint.startswith("explore.noise has no effect")


@pytest.mark.parametrize("tables", [{}, {"train": {"lora_rank": 0}}, {"explore": {"window": [0, 5]}}])
def test_a_printed_workflow_reads_back_whatever_its_stages_learn_from(tables):
    stage = {"kind": "diffusion", "model": "m"}
    workflow = {"kind": "workflow", "stages": ["a", "b"]}
    config = parse_config({"policies": {"a": stage | tables, "b": stage, "w": workflow}})
    again = parse_config(config.model_dump(mode="json", exclude_none=True))
    assert again.model_dump() == config.model_dump()
    assert not any(ignored_keys(policy, name != "w") for name, policy in again.policies.items())
