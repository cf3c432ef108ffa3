"""A teacher: a real liveloop server for its scores, and a mock on loopback for all that can go wrong."""

import asyncio
import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from liveloop_core.config import LanguageConfig
from liveloop_core.graders.grading import ungraded_requests
from liveloop_core.graders.tallies import TEACHER
from liveloop_core.log.grading_consumer import TEACHER_GROUP
from liveloop_core.log.slots import Feedback
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.privacy.tombstones import add_tombstone
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.units import now_ms
from liveloop_policies.chats import Chats
from liveloop_proto.v1.ledger_pb2 import TeacherScores
from liveloop_server.monitoring.judge_and_teacher import notes_on_teacher
from liveloop_trainer.graders import api, teaching
from liveloop_trainer.graders.teacher import TOP_K
from tests import serving
from tests.core.helpers import KEYS, POLICY, correction, record
from tests.graders.helpers import judge_saying, verdict
from tests.tiny_models import plain_model
from tests.trainer.joining import Join
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(api, "_RETRY_PAUSES", ())
    monkeypatch.setattr(teaching, "_REST_SECONDS", 0)


@pytest.fixture(scope="module")
def chats(probing_scorer):
    return Chats(probing_scorer.recipe.tokenizer)


def taught_by(url, model="wise", **more):
    return LanguageConfig(kind="language", model="-", teacher={"url": url, "model": model} | more)


class Class:
    """A join, with a mock teacher that gives these replies."""

    def __init__(self, redis, chats, url, **more):
        self.join = Join(redis)
        self.chats = chats
        self.config = taught_by(url, **{"concurrency": 1} | more)

    def chat(self, **context):
        made = record(**context)
        made.language.CopyFrom(self.chats.asking(serving.HELLO).record.language)
        made.outputs[0].language.token_ids.append(7)
        return made

    @contextmanager
    def running(self, *records):
        self.join.send(*records)
        with teaching.teaching(self.join.lease, self.config, self.chats):
            yield

    def teach(self, *records):
        with self.running(*records):
            wait_for(lambda: not self.waiting(), "the teacher")
        self.join.run()

    def waiting(self):
        return ungraded_requests(self.join.client, POLICY, TEACHER_GROUP)

    def tally(self):
        return {name: count for name, count in TEACHER.read(self.join.ledger.books().counts).items() if count}

    def notes(self):
        counts = self.join.ledger.books().counts
        return " ".join(notes_on_teacher(self.config, counts, counts, self.join.ledger.reports()))


def scoring(tokens, logprob=-1.0):
    rows = [None, *({str(token): {"logprob": logprob}} for token in tokens[1:])]
    return 200, json.dumps({"choices": [{"prompt_logprobs": rows}]})


def test_liveloop_scores_the_sampled_tokens_and_does_not_capture_that(start_server, redis, chats, folder_of):
    larger = folder_of("mistral")
    own = {"url": "http://127.0.0.1:1", "model": "larger"}
    server = start_server(others={"larger": {"model": str(larger)}}, teacher=own)
    asked = [server.chat(logit_bias=serving.ENDLESS, **own) for own in ({"n": 2}, {"temperature": 0})]
    keys = Keys(serving.POLICY)
    lease = Lease(redis, serving.POLICY)
    redis.set(keys.lease, lease.token)
    with teaching.teaching(lease, taught_by(f"{server.url}/v1", "larger"), chats):
        wait_for(lambda: not server.status()["teacher"]["waiting"], "the teacher")
    status = server.status()
    assert status["teacher"]["scored"] == 2, status["teacher"]
    assert "The teacher has scored the answers to 2 requests." in status["diagnosis"]
    assert not server.http.get("/admin/policies/larger").json()["inferences"]["logged"]

    model = plain_model(larger)
    for logged in (server.inference(answer["id"]) for answer in asked):
        fields = redis.hgetall(keys.inference(logged["id"]))
        for index, choice in enumerate(logged["choices"]):
            tokens = choice["token_ids"]
            logits = model(torch.tensor([logged["prompt_token_ids"] + tokens])).logits[0]
            expected = logits[-len(tokens) - 1 : -1].log_softmax(-1)
            scores = TeacherScores.FromString(Feedback.read(fields, index).teacher)
            assert scores.sampled == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-4)
            assert scores.ids == expected.topk(TOP_K).indices.flatten().tolist()
            assert scores.logprobs == pytest.approx(expected.topk(TOP_K).values.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("lack", ["tokenizer", "route", "field"])
def test_its_answers_are_corrections_where_it_cannot_score(redis, chats, lack):
    _, tokens = chats.probe()
    checked, reason = {
        "tokenizer": (scoring([*tokens[:-1], tokens[-1] + 1]), "its tokenizer is not the policy's"),
        "route": ((404, "no such route"), "it gives no prompt_logprobs (it answered 404"),
        "field": ((200, '{"choices": [{"text": ""}]}'), "it gives no prompt_logprobs (its reply has none"),
    }[lack]
    with judge_saying(checked, verdict("cut o", "length"), verdict("better")) as (teacher, requests):
        own = Class(redis, chats, teacher["url"])
        cut, taught, edited = own.chat(), own.chat(greedy=True), own.chat()
        own.teach(cut, taught, edited, correction(edited, "mine"))
    assert requests[-1][2]["messages"] == serving.HELLO
    found = {choice.inference_id: choice for choice in own.join.take(after=3600)}
    lessons = {name: (choice.correction, choice.corrected_by_teacher) for name, choice in found.items()}
    assert lessons == {taught.id: ("better", True), edited.id: ("mine", False)}
    assert own.tally() == {"corrected": 2, "unsuited": 1}
    assert f"2 of the teacher's own answers serve as corrections, as {reason}" in own.notes()


def test_one_that_refused_everything_for_a_while_scores_again_at_once(redis, chats):
    tokens = [*chats.asking(serving.HELLO).record.language.prompt_token_ids, 7]
    loading = (404, "no such model")
    with judge_saying(loading, loading, scoring(chats.probe()[1]), scoring(tokens)) as (teacher, _):
        own = Class(redis, chats, teacher["url"])
        own.teach(own.chat(), own.chat())
    assert own.tally() == {"failures": 1, "scored": 1}


@pytest.mark.parametrize("fault", ["other tokens", "logits", "not a number"])
def test_scores_that_make_no_sense_teach_nothing(redis, chats, fault):
    tokens = [*chats.asking(serving.HELLO).record.language.prompt_token_ids, 7]
    scores = {
        "other tokens": scoring([*tokens[:-1], 8]),
        "logits": scoring(tokens, 3.0),
        "not a number": scoring(tokens, float("nan")),
    }[fault]
    with judge_saying(scoring(chats.probe()[1]), scores) as (teacher, _):
        own = Class(redis, chats, teacher["url"])
        own.teach(own.chat())
    assert own.tally() == {"failures": 1} and not redis.xlen(KEYS.rewards)


def test_a_teacher_that_refuses_the_key_is_diagnosed_without_it(redis, chats, monkeypatch, caplog):
    monkeypatch.setenv("TEACHER_KEY", "sesame")
    with judge_saying((401, "sesame is wrong")) as (teacher, requests):
        own = Class(redis, chats, teacher["url"], key_env="TEACHER_KEY")
        own.teach(own.chat())
    assert requests[0][1] == "Bearer sesame" and "sesame" not in caplog.text
    assert own.notes() == (
        "The teacher failed on 1 of 1 recent requests, last with: it answered 401 Unauthorized. "
        "Check that it runs, and teacher.url, model and key_env."
    )


def test_a_teacher_that_hangs_has_a_bounded_backlog_and_holds_up_no_reward(redis, chats, monkeypatch):
    monkeypatch.setattr(teaching, "MAX_BACKLOG", 4)
    with judge_saying(None) as (teacher, _):
        own = Class(redis, chats, teacher["url"])
        records = [own.chat() for _ in range(40)]
        with own.running(*records):
            wait_for(lambda: own.waiting() == 5, "the oldest to be let go")
            own.join.run(correction(records[0], "mine"))
            assert [choice.correction for choice in own.join.take(after=3600)] == ["mine"]
    assert own.tally() == {"missed": 35} and "lower teacher.share" in own.notes()


def test_an_answer_whose_turn_never_comes_holds_the_log_only_for_the_window(redis, chats):
    with judge_saying(None) as (teacher, requests):
        own = Class(redis, chats, teacher["url"])
        past_window = patch.object(teaching, "now_ms", lambda: now_ms() + 1000 * own.config.rewards.window)
        with past_window, own.running(own.chat(), own.chat(), own.chat()):
            wait_for(lambda: requests and own.waiting() == 1, "those that wait to be let go")
    assert own.tally() == {"missed": 2}


def test_a_turn_passes_over_those_that_have_given_up():
    async def take_turns():
        backlog = teaching._Backlog(1)
        assert await backlog.take_turn(0)
        patient = asyncio.create_task(backlog.take_turn(3600))
        assert not await asyncio.create_task(backlog.take_turn(0))
        backlog.end_turn()
        assert await asyncio.wait_for(patient, 60)

    asyncio.run(take_turns())


def test_it_is_shown_only_its_share_and_nothing_that_was_deleted(redis, chats):
    with judge_saying((404, ""), verdict("better")) as (teacher, requests):
        own = Class(redis, chats, teacher["url"])
        deleted = own.chat(user="ana")
        add_tombstone(redis, KEYS, Subject(USER, "ana"), now_ms())
        own.teach(deleted)
        assert not requests
        own = Class(redis, chats, teacher["url"], share=0.1, concurrency=8)
        own.teach(*(own.chat() for _ in range(200)))
    assert 2 <= len(requests) - 1 == own.tally()["corrected"] <= 45  # by chance, once in a million runs
