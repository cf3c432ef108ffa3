"""A sampler and a learner in one process, with simulated users between them. Runs repeat exactly."""

import math
import random
from dataclasses import replace
from statistics import fmean

from liveloop_core.config import TrainConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.option_encoder import Option
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.draw import draw_sequences
from tests.policies.helpers import END_OF_TURN_ID, generate, language_config, start_scorer
from tests.samplers import make_sampler

LETTERS = "ABCD"


class World:
    """Each question ends in a topic's token, and is answered with one of four letters."""

    def __init__(self, folder, seed=0, **train):
        defaults = {"batch_size": 32, "learning_rate": 3e-3, "lora_rank": 4, "seed": seed}
        self.config = config = TrainConfig(**defaults | train)
        self.learner = Learner(start_scorer(folder, train=config), config)
        self.sampler = make_sampler(language_config(folder, train=config, cache_tokens=16384))
        self.sampler.load(Weights(), [])
        self.chance, self.reports, self.kept = random.Random(seed), [], []
        self.letters = self.sampler.tokenizer.convert_tokens_to_ids(list(LETTERS))
        self._options = [
            Option(text, [token, END_OF_TURN_ID]) for text, token in zip(LETTERS, self.letters, strict=True)
        ]

    def question(self, topic):
        return [self.chance.randrange(100, 200), topic, topic, topic]

    def ask(self, prompts, tasks=None, tokens=0, n=1, temperature=1):
        """Answers of the newest version: a choice of the letters, or else so many tokens of free text."""

        def request(prompt):
            settings = TokenSampling(
                temperature=temperature, seed=self.chance.getrandbits(48), max_tokens=tokens
            )
            return LanguageRequest(prompt, settings, n, options=() if tokens else self._options)

        version = self.learner.weights.version
        records = generate(self.sampler, list(map(request, prompts)), [version] * len(prompts))
        for record, task in zip(records, tasks or [""] * len(prompts), strict=True):
            record.version, record.context.task = version, task
        return [Answer(record, index) for record in records for index in range(n)]

    def learn_and_keep(self, samples):
        def draw(count):
            drawn = draw_sequences(range(len(self.kept)), count, str(len(self.kept)))
            return [replace(self.kept[at], age=len(samples) + len(self.kept) - 1 - at) for at in drawn]

        update = self.learn(samples, draw_kept=draw)
        self.kept += samples
        return update

    def learn(self, samples, journal=None, draw_kept=None):
        update = self.learner.update(samples, journal, draw_kept)
        self.reports.append(update.report | {"outcome": update.outcome})
        if update.outcome == "published":
            before = self.learner.weights.version
            self.learner.name_version(before + 1)
            self.sampler.load(self.sampler.stage(self.learner.weights), update.probes)
            self.sampler.unload(before)
        return update

    def chance_of(self, wanted, questions=8):
        """The mean probability of each topic's wanted letter, on new questions."""
        topics = list(wanted) * questions
        answers = self.ask(list(map(self.question, topics)))
        logprobs = [answer.output.alternatives[0].logprobs for answer in answers]
        return fmean(math.exp(row[wanted[topic]]) for row, topic in zip(logprobs, topics, strict=True))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sampler.close()


def topic_of(answer):
    return answer.record.language.prompt_token_ids[-1]


def letter_of(answer):
    return answer.output.language.option


def with_letter(answer, letter):
    record = Record(language=answer.record.language, outputs=[answer.output])
    record.outputs[0].language.option = letter
    return Answer(record)


def alone(answers, rewards):
    """As samples that are each an episode in a group of its own."""
    return [
        Sample(answer, reward, at) for at, (answer, reward) in enumerate(zip(answers, rewards, strict=True))
    ]
