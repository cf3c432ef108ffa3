"""The reward model that a fit consults on choices."""

import math
import random
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from liveloop_core.config import TrainConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.chat.conversation import Conversation
from liveloop_policies.language.chat.recovery import Recovery
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.language.words import Words
from liveloop_policies.training.batch import Embeddings, Shown
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import LanguageInput, Record
from liveloop_trainer.algorithms import likelihood, reward_model
from liveloop_trainer.algorithms.reward_model import Thumbs
from liveloop_trainer.fitting.plan import make_plan
from liveloop_trainer.fitting.priors import priors_of
from liveloop_trainer.fitting.terms import Model, Term
from tests.learning.test_replay import CROWD, WANTED, teach, terms
from tests.learning.world import World
from tests.tiny_models import plain_model

OPTIONS = (b"a", b"b", b"c")
WORDS = torch.randn(64, 24, generator=torch.Generator().manual_seed(0))


def embed(choices):
    """A prompt's first two tokens are the user's."""
    words = WORDS[torch.tensor([list(choice.record.language.prompt_token_ids) for choice in choices])]
    return Embeddings(words.sum(1), words[:, :2].sum(1), torch.ones(3, 24))


def traffic(count, right_of, shuffles=False):
    """Newest first: terms, and each one's right option. A prompt is its topic, 0 to 2, and a word."""
    chance = random.Random(0)
    found = []
    for age in range(count):
        topic, shown = chance.randrange(3), chance.choice(OPTIONS)
        right = OPTIONS[right_of(topic, age, chance)]
        liked = float((shown == right) != (chance.random() < 0.1))
        answer = Answer(Record(language=LanguageInput(prompt_token_ids=[topic, chance.randrange(3, 64)])))
        options = tuple(random.Random(age).sample(OPTIONS, 3)) if shuffles else OPTIONS
        view = Shown(answer, None, options, options.index(shown))
        term = Term(Sample(answer, liked, group=age, age=age), None, view, Model.ONE_RIGHT, liked, 1.0)
        found.append((term, options.index(right)))
    return found


def consult(found, foresee=lambda term, right: 1 / 3, share=0.25):
    foreseen = [math.log(foresee(*pair)) for pair in found]
    return priors_of([term for term, _ in found], foreseen, SimpleNamespace(embed=embed), 1.0, share)


def accuracy(found, priors):
    return fmean(int(priors[at].logprobs.argmax()) == right for at, (_, right) in enumerate(found))


def test_each_thumb_is_predicted_as_by_a_slow_fit_to_the_other_folds(monkeypatch):
    monkeypatch.setattr(reward_model, "_ITERATIONS", 300)
    monkeypatch.setattr(reward_model, "PENALTY", 0.5)  # so that there is one optimum
    found = [term for term, _ in traffic(24, lambda topic, *_: topic)]
    shown = torch.tensor([term.shown.chosen for term in found])
    liked = torch.tensor([term.target for term in found])
    thumbs = Thumbs(embed([term.shown.answer for term in found]).prompts, WORDS[:3], shown, liked, 0.8)
    weights = torch.linspace(0.2, 1, 24)
    words, likeness = reward_model.features_of(thumbs)

    by_word, by_likeness = torch.zeros(25, 3), 0.0
    for _ in range(300):  # gradient descent, with the derivative worked out by hand
        word_slope, likeness_slope = 0.5 * by_word, by_likeness
        for at in (at for at in range(24) if at % reward_model.FOLDS != 1):
            p = (words[at] @ by_word + by_likeness * likeness[at]).softmax(0)
            q = 0.8 * (0.2 + 0.6 * p[shown[at]])
            by_chance = -1 / q if liked[at] else 1 / (1 - q)
            slope = weights[at] * by_chance * 0.8 * 0.6 * p[shown[at]] * (torch.eye(3)[shown[at]] - p)
            word_slope = word_slope + words[at].outer(slope)
            likeness_slope = likeness_slope + likeness[at] @ slope
        by_word, by_likeness = by_word - 0.2 * word_slope, by_likeness - 0.2 * likeness_slope
    expected = (words @ by_word + by_likeness * likeness).log_softmax(1)[1::6]
    assert torch.allclose(reward_model.held_out_logprobs(thumbs, weights[None])[0, 1::6], expected, atol=0.02)


def test_with_no_trust_the_posterior_has_the_gradient_of_the_likelihood():
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(40, 5, generator=generator)).double().requires_grad_()
    is_shown = torch.eye(5, dtype=torch.bool)[torch.randint(5, (40,), generator=generator)]
    liked = torch.randint(2, (40,), generator=generator).double()
    noise = torch.full((40,), 0.07, dtype=torch.float64)
    logprobs = logits.log_softmax(1)
    believed = likelihood.pooled(logprobs.detach(), torch.randn(40, 5, generator=generator), 0.0)
    posterior = (believed + likelihood.evidence(is_shown, liked, noise, 0.6)).softmax(1)
    own = likelihood.cross_entropy(likelihood.one_right(logprobs[is_shown], noise, 0.6), liked)
    slopes = [
        torch.autograd.grad(loss.sum(), logits, retain_graph=True)[0] for loss in (-posterior * logprobs, own)
    ]
    assert torch.allclose(*slopes)


@pytest.mark.parametrize("shuffles", [False, True], ids=["in one order", "in any order"])
def test_it_finds_the_right_options_and_is_trusted_where_the_words_tell(shuffles):
    found = traffic(300, lambda topic, *_: topic, shuffles)
    priors = consult(found)
    assert accuracy(found, priors) > 0.9 and priors[0].trust > 0.8
    assert priors[299].relevance == 1


def test_it_is_not_trusted_where_only_the_policy_knows():
    found = traffic(300, lambda _, __, chance: chance.randrange(3))
    priors = consult(found, lambda term, right: 0.9 if term.shown.chosen == right else 0.05)
    assert accuracy(found, priors) < 0.45 and priors[0].trust < 0.25


def test_soon_after_the_right_answers_change_the_older_thumbs_no_longer_count():
    found = traffic(1000, lambda topic, age, _: topic if age >= 96 else (topic + 1) % 3)
    priors = consult(found)
    assert accuracy(found[:96], priors) > 0.8 and priors[300].relevance < 0.01


def test_each_task_has_its_own_and_a_few_thumbs_have_none():
    found = traffic(40, lambda topic, *_: topic)
    for term, _ in found[:10]:
        term.sample.answer.record.context.task = "rare"
    assert sorted(consult(found)) == list(range(10, 40))


@pytest.mark.parametrize("run", [96, 600])
def test_one_user_cannot_pass_a_run_of_contrary_thumbs_off_as_a_change(run):
    found = traffic(1000, lambda topic, age, _: topic if age >= run else (topic + 1) % 3)
    for age, (term, _) in enumerate(found):
        term.sample.answer.record.context.user = "mallory" if age < run else f"user {age % 10}"
    limited, unlimited = consult(found), consult(found, share=1.0)
    assert accuracy(found[:run], limited) < 1 / 3 < accuracy(found[:run], unlimited)  # by Mallory's labels
    assert limited[999].relevance == 1


def test_a_rare_task_keeps_its_own_weights_and_other_questions_are_not_consulted():
    common, rare, unasked = (terms(CROWD[:count], Model.ONE_RIGHT) for count in (30, 2, 20))
    for task, own in (("rare", rare), ("unasked", unasked)):
        for term in own:
            term.sample.answer.record.context.task = task
    plan = make_plan(common + rare, [], 4, TrainConfig(), "", others=unasked)
    assert [term.weight for term in plan.consulted] == [1] * 32


def test_an_option_that_the_vocabulary_cannot_spell_as_words_is_embedded_by_its_own_tokens():
    vocabulary = Tokenizer(models.WordLevel({"turn_left": 0, "turn_right": 1, "go": 2}))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = SimpleNamespace(get_input_embeddings=lambda: SimpleNamespace(weight=WORDS))
    words = Words(model, PreTrainedTokenizerFast(tokenizer_object=vocabulary))
    assert torch.equal(words.of_options([[0], [1]]), words.of_prompts([[0], [1]]))


@pytest.mark.parametrize("opening", ["", "{{ strftime_now('%f') }}"], ids=["plain", "dated by its template"])
def test_a_question_is_the_users_last_message_or_else_the_whole_prompt(folder, opening):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = opening + tokenizer.chat_template
    prompts = Prompts(tokenizer)
    words = Words(plain_model(folder), tokenizer)

    def request(*contents):
        roles = ["system", "user", "assistant", "user"]
        chat = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
        note = Recovery(tokenizer, prompts).note(Conversation(chat))
        return LanguageInput(prompt_token_ids=prompts.chat(chat), conversation=note)

    bare = tokenizer.encode("hello world")
    requests = [
        request("It is May.", "hello world"),
        request("It is June.", "yes", "no", "hello world"),
        LanguageInput(prompt_token_ids=bare),
    ]
    assert torch.equal(words.of_questions(requests), words.of_prompts([bare] * 3))
    assert not words.of_questions([request("It is May.", "")]).any()


def test_the_examples_that_only_it_has_read_are_named_with_those_that_were_replayed(folder):
    with World(folder, replay=1.0) as world:
        teach(world, WANTED, 2)
        kept = {id(sample.answer) for sample in world.kept}
        update = world.learn_and_keep(
            [replace(sample, answer=replace(sample.answer)) for sample in world.kept[:32]]
        )
    assert update.report["replayed"] == 24 and {id(sample.answer) for sample in update.replayed} == kept
