"""Thumbs fitted by their likelihood, and replayed."""

import math
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from liveloop_core.config import TrainConfig, parse_config
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.training.batch import Shown
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import LanguageInput, Record
from liveloop_trainer.algorithms import likelihood
from liveloop_trainer.feedback.evidence import HELD_OUT, REST, ChoiceEvidence, ReplayEvidence
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.levels import SILENCE, Levels
from liveloop_trainer.feedback.scale import RewardScale
from liveloop_trainer.fitting.anchoring import pull
from liveloop_trainer.fitting.plan import kept_wanted, make_plan
from liveloop_trainer.fitting.terms import Model, Term
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.replay.draw import draw_sequences, nearest_first
from tests.core.helpers import record
from tests.learning.world import World, alone, letter_of, topic_of
from tests.policies.helpers import start_scorer

WANTED = {10: 0, 11: 3, 12: 1}
SWAPPED = {10: 3, 11: 0, 12: 1}


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_the_losses_are_the_negative_logarithms_of_the_chances_of_the_thumbs():
    chance = random.Random(0)
    for _ in range(50):
        p, noise, ceiling, usual = (
            chance.random(),
            chance.random() / 4,
            chance.uniform(0.2, 1),
            chance.random(),
        )
        gain, length, liked = chance.gauss(0, 5), chance.randrange(1, 99), chance.randrange(2)
        told = ceiling * (p * (1 - noise) + (1 - p) * noise)
        odds = usual / (1 - usual) * math.exp(gain / math.sqrt(length))
        moved = 2 * noise * usual + (1 - 2 * noise) * odds / (1 + odds)
        found = torch.cat(
            [
                likelihood.one_right(tensor(math.log(p)), tensor(noise), ceiling),
                likelihood.relative(tensor(gain), tensor(length), usual, tensor(noise)),
            ]
        )
        expected = [-math.log(own if liked else 1 - own) for own in (told, moved)]
        assert likelihood.cross_entropy(found, tensor(liked, liked)).tolist() == pytest.approx(expected)


def test_on_an_answer_that_has_not_moved_the_gradient_is_that_of_reinforce():
    gains, lengths, rewards = tensor(0, 0, 0).requires_grad_(), tensor(1, 9, 100), tensor(1, 0, 1)
    chances = likelihood.relative(gains, lengths, 0.3, tensor(0, 0, 0))
    (likelihood.cross_entropy(chances, rewards) / likelihood.sharpness(lengths)).sum().backward()
    assert gains.grad.tolist() == pytest.approx([-0.7, 0.3, -0.7])


@pytest.mark.parametrize(
    ("rewards", "levels"),
    [
        ([0, 1, 1], (0, 1, True)),
        ([-1, 1] * 9 + [100], (-1, 1, True)),
        ([-1, 0, 1] * 5, (-1, 1, False)),
        ([0] * 95 + [1, 12, 30, 45, 80], (0, 30, False)),
        ([1] * 99 + [5], (1, 5, False)),
    ],
)
def test_thumbs_are_told_from_other_rewards(rewards, levels):
    found = Levels.of([(reward, str(at)) for at, reward in enumerate(rewards)])
    assert (found.low, found.high, found.are_thumbs) == levels


def test_neither_residue_nor_one_user_nor_silence_changes_what_thumbs_mean():
    assert Levels.of([(0.3, "a"), (0.1 + 0.2, "b")]) is Levels.of([(0, "a"), (1e-17, "b")]) is None
    honest = [(1.0 if at % 10 else -1.0, str(at)) for at in range(100)]
    for strays in ([(100.0, "mallory")] * 8, [(0.0, SILENCE)] * 8):
        found = RewardScale((*honest, *strays)).levels
        assert (found.low, found.high, found.are_thumbs) == (-1, 1, True)
    stars = [(float(1 + at % 5), str(at)) for at in range(100)]
    assert RewardScale((*stars, *[(1e6, "mallory")] * 8)).levels.high < 10


def test_a_draw_is_seeded_has_no_repeats_and_favours_the_recent():
    archive = range(5000, 1_005_000)
    drawn = draw_sequences(archive, 96, "a")
    assert drawn == draw_sequences(archive, 96, "a") != draw_sequences(archive, 96, "b")
    assert len(set(drawn)) == 96 and all(sequence in archive for sequence in drawn)
    ages = [
        archive[-1] - sequence for seed in range(200) for sequence in draw_sequences(archive, 8, str(seed))
    ]
    assert fmean(age < 11_200 for age in ages) == pytest.approx(0.5, abs=0.04)  # as the logarithms have it
    assert sorted(draw_sequences(range(3, 9), 96, "a")) == list(range(3, 9))
    assert draw_sequences(range(0), 96, "a") == []


def test_beyond_what_is_replayed_a_large_archive_is_read_only_at_its_end():
    archive = range(1_000_000)
    drawn = draw_sequences(archive, 8192, "a")
    ordered = nearest_first(drawn, archive, 128)
    assert ordered[:128] == drawn[:128] and sorted(ordered) == sorted(drawn)
    assert min(ordered[128:1024]) >= len(archive) - 4096


def terms(users, model=Model.RELATIVE, is_fresh=True, **more):
    samples = [Sample(Answer(record(user=user)), 1.0, at) for at, user in enumerate(users)]
    return [
        Term(sample, at if is_fresh else None, Shown(sample.answer, 0.0), model, 1.0, 1.0, **more)
        for at, sample in enumerate(samples)
    ]


CROWD = [f"user {at}" for at in range(32)]


@pytest.mark.parametrize("replay", [0, 1, 4, 8])
def test_a_plan_shows_each_fresh_example_and_replays_no_more_than_is_allowed(replay):
    fresh = terms(CROWD)
    kept = terms((CROWD * 8)[: kept_wanted(fresh, replay)], is_fresh=False)
    plan = make_plan(fresh, kept, replay, TrainConfig(), "seed")
    showings = Counter(at for minibatch in plan.minibatches for at in minibatch)
    assert showings.total() == 32 * (1 + replay) and all(showings[at] for at in range(32))
    assert all(at >= 32 for minibatch in plan.checked for at in minibatch)  # the fresh ones are held out


@pytest.mark.parametrize(("model", "showings"), [(Model.ONE_RIGHT, 160), (Model.RELATIVE, 64)])
def test_only_thumbs_on_choices_make_up_for_an_empty_archive(model, showings):
    plan = make_plan(terms(CROWD, model, is_verdict=True), [], 4, TrainConfig(), "seed")
    assert sum(map(len, plan.minibatches)) == showings


def test_at_rest_no_kept_example_is_trained_on_before_the_fresh_ones():
    fresh = terms(CROWD)
    kept = terms(CROWD[: kept_wanted(fresh, 4, is_resting=True)], is_fresh=False)
    plan = make_plan(fresh, kept, 4, TrainConfig(), "seed", is_resting=True)
    assert (plan.checked, sum(map(len, plan.mixed))) == ([], 96)


def test_a_user_who_fills_the_archive_has_no_more_than_their_share_of_a_replay():
    plan = make_plan(terms(CROWD), terms(["mallory"] * 96, is_fresh=False), 4, TrainConfig(), "seed")
    weights = [term.weight for term in plan.terms]
    assert sum(weights[32:]) / sum(weights) == pytest.approx(0.25)


@pytest.mark.parametrize(("editors", "replayed"), [(["mallory"] * 8, 0), (CROWD[:8], 8)])
def test_edits_in_free_text_are_replayed_only_if_a_crowd_makes_them(editors, replayed):
    kept = terms(editors, Model.IMITATION, is_fresh=False)
    plan = make_plan(terms(CROWD), kept, 4, TrainConfig(), "seed")
    assert sum(term.position is None for term in plan.trained) == replayed


def test_a_lone_edit_in_free_text_is_not_repeated():
    plan = make_plan(terms(["mallory"], Model.IMITATION, is_learned=True), [], 4, TrainConfig(), "seed")
    assert plan.minibatches == []


def test_replay_rests_once_it_no_longer_helps_to_predict_fresh_feedback():
    half = ReplayEvidence().after_check(HELD_OUT // 2, -1.0)
    assert not half.resting and not half.after_check(HELD_OUT // 2, 1.5).resting
    resting = half.after_check(HELD_OUT // 2, 0.5)
    assert resting.after_rest(REST - 1).resting and not resting.after_rest(REST).resting


@pytest.mark.parametrize(("liked", "has_one_right"), [(0.05, False), (0.4, True), (0.85, False)])
def test_one_option_is_taken_to_be_right_unless_the_thumbs_say_otherwise(liked, has_one_right):
    evidence = ChoiceEvidence()
    for _ in range(128):
        evidence = evidence.after(liked, expected=0.45, options=3)
    history = FeedbackHistory(choices=evidence, replay=ReplayEvidence(1, 2.0, 3))
    assert FeedbackHistory.from_json(history.to_json().encode()) == history
    assert evidence.has_one_right == has_one_right


def test_graders_and_the_keys_of_a_policy_gradient_keep_it():
    def fits(**table):
        policy = {"kind": "language", "model": "any"} | table
        return parse_config({"policies": {"p": policy}}).policies["p"].train.fits_thumbs

    graded = {"rewards": {"judges": {"j": {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "Good?"}}}}
    assert fits() and fits(**graded, train={"algorithm": "auto"})
    assert not (fits(**graded) or fits(train={"passes": 2}) or fits(train={"algorithm": "reinforce"}))


def teach(world, wanted, batches, noise=0.1, distort=None, **asking):
    for _ in range(batches):
        answers = world.ask([world.question(10 + at % 3) for at in range(32)], **asking)
        are_right = [letter_of(answer) == wanted[topic_of(answer)] for answer in answers]
        thumbs = [float(is_right != (world.chance.random() < noise)) for is_right in are_right]
        world.learn_and_keep(alone(answers, distort(thumbs) if distort else thumbs))
    return world.chance_of(wanted)


@pytest.mark.parametrize("temperature", [0, *(pytest.param(own, marks=pytest.mark.long) for own in (0.3, 1))])
def test_a_few_noisy_thumbs_teach_a_choice_and_again_once_it_changes(folder, temperature):
    with World(folder) as world:
        assert teach(world, WANTED, 5, temperature=temperature) > 0.8
        assert teach(world, SWAPPED, 5, temperature=temperature) > 0.75
        assert [report["replayed"] for report in world.reports[:4]] == [0, 64, 64, 96]


@pytest.mark.long
def test_the_same_thumbs_teach_less_by_the_policy_gradient_and_nothing_when_shuffled(folder):
    with World(folder, algorithm="reinforce") as world:
        assert teach(world, WANTED, 5) < 0.6

    def shuffled(seed):
        with World(folder, seed) as world:
            return teach(world, WANTED, 5, distort=lambda thumbs: world.chance.sample(thumbs, 32))

    # Of only three topics, one run may get two right by luck.
    assert fmean(map(shuffled, range(6))) < 0.4


@pytest.mark.parametrize("temperature", [1, 0])
def test_a_constant_reward_moves_nothing_whatever_the_archive_holds(folder, temperature):
    with World(folder) as world:
        teach(world, WANTED, 2, distort=lambda _: [1.0] * 32, temperature=temperature)
        teach(world, WANTED, 1, temperature=temperature)
        teach(world, WANTED, 1, distort=lambda _: [1.0] * 32, temperature=temperature)
    assert [report["outcome"] for report in world.reports] == ["no_signal"] * 2 + ["published", "no_signal"]


@pytest.mark.long
def test_picks_among_choices_teach_though_the_twins_of_the_right_one_are_passed_over(folder):
    with World(folder) as world:
        for _ in range(15):
            answers = world.ask([world.question(10 + at % 3) for at in range(8)], n=4)
            samples = []
            for group in range(8):
                shown = answers[4 * group : 4 * group + 4]
                pick = max(shown, key=lambda answer: letter_of(answer) == WANTED[topic_of(answer)])
                samples += [Sample(answer, float(answer is pick), group, answer.index) for answer in shown]
            world.learn_and_keep(samples)
        assert world.chance_of(WANTED) > 0.75


@pytest.mark.long
def test_small_micro_batches_do_not_keep_a_choice_from_becoming_sure(folder):
    with World(folder, micro_batch_tokens=8) as world:
        assert teach(world, WANTED, 5) > 0.75


def test_an_edit_beside_thumbs_does_not_spare_them_the_parity_check(folder):
    with World(folder) as world:
        samples = alone(world.ask([world.question(10)] * 4, tokens=2), [0, 1, 0, 1])
        samples[0] = replace(samples[0], correction=world.learner.scorer.corrected(samples[0].answer, "C"))
        samples[1].answer.output.logprobs[0] -= 1
        assert world.learn(samples).fates == ["parity_failed"] * 4


def test_chat_is_held_unless_the_feedback_is_on_chat_with_no_instructions(folder):
    scorer = start_scorer(folder)
    prompts = Prompts(scorer.recipe.tokenizer)

    def is_held(*before, lead=""):
        chats = [[*before, {"role": "user", "content": f"{lead}{at} apples?"}] for at in range(4)]
        rated = [
            Answer(Record(language=LanguageInput(prompt_token_ids=prompts.chat(chat)))) for chat in chats
        ]
        return bool(scorer.recipe.anchors(rated))

    instruction = "Describe this place in one or two sentences, and state every fact. "
    assert is_held({"role": "system", "content": instruction}) and is_held(lead=instruction)
    assert not is_held()


def test_two_equal_thumbs_teach_on_a_site_that_has_had_both_kinds(folder):
    with World(folder) as world:
        teach(world, WANTED, 1)
        assert (
            world.learn_and_keep(alone(world.ask([world.question(10)] * 2), [1, 1])).fates == ["trained"] * 2
        )


def test_a_kept_example_that_breaks_the_update_does_not_cost_the_fresh_ones(folder):
    with World(folder) as world:
        teach(world, WANTED, 1)
        world.kept[0].answer.record.language.prompt_token_ids[0] = 10**6
        teach(world, WANTED, 1)
    assert (world.reports[-1]["outcome"], world.reports[-1]["replayed"]) == ("published", 0)


def test_the_pull_to_the_base_is_weakened_for_long_steps_only_while_the_drift_is_small():
    whole = pull(0.0, pace=1)
    assert [pull(drift, pace=4) / whole for drift in (0.0, 0.004, 0.008, 1.0)] == [0.25, 0.25, 0.5, 1]
    assert pull(1.0, pace=1) == whole


def test_everyday_chat_stays_nearer_to_the_base_model_than_without_anchors(folder, monkeypatch):
    def drift(is_held):
        with World(folder) as world:
            scorer = world.learner.scorer
            chat = Rows(scorer, [replace(anchor, is_anchor=False) for anchor in scorer.recipe.anchors()])
            before = chat.forward(chat.all)
            if not is_held:
                monkeypatch.setattr(scorer.recipe, "anchors", lambda _: ())
            teach(world, WANTED, 4)
            return chat.forward(chat.all, before.scores).scores.moved.mean()

    assert drift(is_held=True) < drift(is_held=False) / 2


def test_an_adapter_is_whitened_once_and_that_changes_no_answer(folder):
    with World(folder, learning_rate=0.0) as world:
        scorer = world.learner.scorer
        first = scorer.weights()["transformer"].tensors
        rows = Rows(scorer, world.ask([world.question(10), world.question(11)]))
        before = rows.forward(rows.all).scores.logprobs
        teach(world, WANTED, 1)
        second = scorer.weights()["transformer"].tensors
        teach(world, SWAPPED, 1)
        third = scorer.weights()["transformer"].tensors
        assert torch.equal(rows.forward(rows.all).scores.logprobs, before)
    assert all(torch.equal(first[name], second[name]) == ("lora_B" in name) for name in first)
    assert all(torch.equal(second[name], third[name]) for name in first)
