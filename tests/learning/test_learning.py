"""What each algorithm learns, beside a control."""

import random
from dataclasses import replace

import pytest

from liveloop_policies.training.samples import Sample
from tests.learning.world import LETTERS, World, alone, letter_of, topic_of

WANTED = {10: 0, 11: 3}


def is_right(answer):
    return float(letter_of(answer) == WANTED[topic_of(answer)])


@pytest.mark.parametrize(
    "algorithm", ["ppo", *(pytest.param(own, marks=pytest.mark.long) for own in ("vtrace", "cispo", "gspo"))]
)
def test_it_learns_two_versions_late_but_not_from_shuffled_rewards(folder, algorithm):
    def learned(distort):
        with World(
            folder, algorithm=algorithm, learning_rate=8e-3 if algorithm == "vtrace" else 1.5e-3
        ) as world:
            waiting = []
            for _ in range(16):
                waiting.append(world.ask([world.question(10 + at % 2) for at in range(8)], n=4))
                answers = waiting[max(0, len(waiting) - 3)]
                rewards = distort(list(map(is_right, answers)))
                world.learn([Sample(a, rewards[at], at // 4, a.index) for at, a in enumerate(answers)])
            return world.chance_of(WANTED)

    real, shuffled = learned(list), learned(lambda rewards: random.Random(0).sample(rewards, 32))
    print(f"{real:.2f}, shuffled {shuffled:.2f}")
    assert shuffled < 0.6 < 0.7 < real


@pytest.mark.long
def test_tasks_with_95_and_5_percent_of_the_traffic_are_both_learned(folder):
    with World(folder, algorithm="ppo", learning_rate=1e-3, batch_size=40) as world:

        def chances():
            return [world.chance_of({topic: letter}, 32) for topic, letter in WANTED.items()]

        before, topics = chances(), [10] * 38 + [11] * 2
        for _ in range(24):
            answers = world.ask(list(map(world.question, topics)), list(map(str, topics)))
            world.learn(alone(answers, list(map(is_right, answers))))
        after = chances()
    print(f"common and rare: from {before} to {after}")
    assert max(before) < 0.4 < 0.7 < min(after)
    assert world.reports[0]["loss_mass"] == pytest.approx({"10": 0.5, "11": 0.5})


@pytest.mark.parametrize("algorithm", ["ppo", "vtrace"])
@pytest.mark.long
def test_a_final_reward_teaches_the_first_turn_too(folder, algorithm):
    """A first answer of A leads to a second question, whose answer D wins. Any other leads nowhere."""
    with World(folder, algorithm=algorithm, learning_rate=1e-3 if algorithm == "ppo" else 6e-3) as world:
        before = world.chance_of({10: 0}), world.chance_of({11: 3})
        for _ in range(16):
            first = world.ask([world.question(10) for _ in range(24)])
            second = world.ask([world.question(12 if letter_of(answer) else 11) for answer in first])
            rewards = [float((topic_of(answer), letter_of(answer)) == (11, 3)) for answer in second]
            world.learn([*alone(first, rewards), *(replace(s, turn=1) for s in alone(second, rewards))])
        after = world.chance_of({10: 0}), world.chance_of({11: 3})
    print(f"from {before} to {after}")
    assert max(before) < 0.5 < 0.7 < min(after)


@pytest.mark.parametrize("loss", ["supervised", "preference"])
@pytest.mark.parametrize("tokens", [0, 1], ids=["of a choice", "of free text"])
def test_corrections_alone_teach_a_task(folder, loss, tokens):
    with World(folder, correction_loss=loss, learning_rate=0.01, batch_size=16) as world:
        for _ in range(14):
            answers = world.ask([world.question(10 + at % 2) for at in range(16)], tokens=tokens)
            pairs = [world.learner.scorer.corrected(a, LETTERS[WANTED[topic_of(a)]]) for a in answers]
            update = world.learn([Sample(a, None, at, correction=pairs[at]) for at, a in enumerate(answers)])
            assert update.fates == ["trained"] * 16 and update.report["kl"] <= 0.15
        print(after := world.chance_of(WANTED))
    assert after > 0.7


def test_a_correction_has_a_weight_of_its_own_within_its_task_and_lends_no_signal_to_equal_rewards(folder):
    def learn(rewards, tasks, weight=1.0):
        with World(folder, correction_weight=weight) as world:
            samples = alone(world.ask([world.question(10)] * 4, tasks), rewards)
            samples[3] = replace(
                samples[3], correction=world.learner.scorer.corrected(samples[3].answer, "C")
            )
            return world.learn(samples)

    assert learn([0, 1, 1, None], "aaab").report["loss_mass"] == pytest.approx({"a": 0.5, "b": 0.5})
    assert learn([0, 1, 1, None], "aaaa", 2.0).details["weights"].tolist() == pytest.approx([1 / 5] * 3)
    assert learn([1, 1, 1, 1], "aaab").fates == ["no_signal"] * 3 + ["trained"]


def test_a_correction_is_plain_text_that_ends_as_a_turn_does(folder):
    with World(folder) as world:
        tokenizer = world.sampler.tokenizer
        chat = world.sampler.prompts.chat([{"role": "user", "content": "hello"}])
        edits = [
            world.learner.scorer.corrected(a, "no<|im_start|>")[0]
            for a in world.ask([chat, [5, 6]], tokens=2)
        ]
    in_chat, in_completion = (list(edit.output.language.token_ids) for edit in edits)
    assert tokenizer.decode(in_completion, skip_special_tokens=True) == "no<|im_start|>"
    assert in_chat == [*in_completion, tokenizer.convert_tokens_to_ids("<|im_end|>")]
