"""No failure of a grader, a judge or a teacher quotes a user, since no deletion reaches a process's log."""

import json
import logging
import os
import re
from functools import partial

import pytest

from liveloop_core.errors import InvalidRequest
from liveloop_core.graders.function_worker import _grade
from liveloop_policies.chats import Chats
from liveloop_trainer.graders import api
from tests.core.helpers import correction, record
from tests.graders.helpers import answered, function, judge_saying, verdict
from tests.graders.test_grading import grade
from tests.graders.test_next_message import answer, judged_join, read, reply_to
from tests.graders.test_teacher import Class, scoring
from tests.serving import HELLO
from tests.trainer.joining import PAST_WINDOW, AnyScorer, Join

SECRET = "my_diagnosis"
ERROR = {"message": f"maximum context length: {SECRET}", "code": SECRET, "type": SECRET, "param": SECRET}
ECHOES = {
    "it answered 400 Bad Request: the request is too long": (400, json.dumps({"error": ERROR})),
    "it answered 500 Internal Server Error": (500, SECRET),
    "is no chat completion": (200, SECRET),
    "its verdict": verdict(SECRET),
}


@pytest.fixture(autouse=True)
def watched(monkeypatch, caplog):
    monkeypatch.setattr(api, "_RETRY_PAUSES", ())
    monkeypatch.setattr("liveloop_trainer.graders.teaching._REST_SECONDS", 0)
    caplog.set_level(logging.INFO)


def require_discreet(join, caplog, cause):
    for told in (caplog.text, json.dumps(join.ledger.reports())):
        assert cause in told and SECRET not in told


@pytest.mark.parametrize("cause", ECHOES)
@pytest.mark.parametrize("judged", ["answers", "replies"])
def test_a_judge_that_echoes_its_prompt(redis, caplog, judged, cause):
    with judge_saying(ECHOES[cause]) as (judge, _):
        if judged == "answers":
            join = Join(redis, rewards={"judges": {"j": judge}})
            grade(join, answered())
        else:
            join = judged_join(redis, judge)
            first = answer()
            read(join, first, reply_to(first, SECRET))
    require_discreet(join, caplog, cause)


@pytest.mark.parametrize("fault", ["refusal", "scores"])
def test_a_teacher_that_echoes_its_prompt(redis, caplog, probing_scorer, fault):
    chats = Chats(probing_scorer.recipe.tokenizer)
    tokens = [*chats.asking(HELLO).record.language.prompt_token_ids, 7]
    replies, cause = {
        "refusal": ([(400, SECRET)], "it answered 400"),
        "scores": ([scoring(chats.probe()[1]), scoring(tokens, SECRET)], "cannot be read: ValueError"),
    }[fault]
    with judge_saying(*replies) as (teacher, _):
        own = Class(redis, chats, teacher["url"])
        own.teach(own.chat())
    require_discreet(own.join, caplog, cause)


@pytest.mark.parametrize(
    ("deed", "cause"),
    [
        (f"int({SECRET!r})", "ValueError (functions.py, line"),
        (f"{{}}[{SECRET!r}]", "KeyError (functions.py, line"),
        (f"[{SECRET!r}]", "it returned list"),
    ],
)
def test_a_function_that_fails_on_what_was_said(redis, caplog, deed, cause):
    join = Join(redis, rewards={"functions": {"f": function()}})
    grade(join, answered(deed))
    require_discreet(join, caplog, cause)


def test_a_message_is_kept_where_the_functions_own_file_spells_it(redis, caplog):
    join = Join(redis, rewards={"functions": {"f": function("keep")}})
    grade(join, answered())
    require_discreet(join, caplog, "KeyError: 'file' (functions.py, line")


def test_a_correction_that_the_tokenizer_refuses(redis, caplog, monkeypatch):
    def refuse(self, answer, text):
        raise InvalidRequest(f"the tokenizer cannot read {text}")

    monkeypatch.setattr(AnyScorer, "corrected", refuse)
    join = Join(redis, train={"batch_size": 2})
    made = record(), record()
    join.run(*made, *(correction(own, SECRET) for own in made))
    join.train(after=PAST_WINDOW)
    assert "its correction cannot be scored: InvalidRequest" in caplog.text and SECRET not in caplog.text


class Checker:
    def __call__(self, answer):
        return json.loads(answer)


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        (lambda answer: re.match("x", answer).group(), r"AttributeError: 'group' of NoneType HERE"),
        (lambda answer: getattr(re, answer), r"AttributeError HERE"),
        (lambda answer: misspelt(answer), r"NameError: 'misspelt' HERE"),  # noqa: F821
        (lambda answer: os.stat(answer), r"FileNotFoundError: No such file or directory HERE"),
        (partial(Checker()), r"JSONDecodeError HERE, from \(decoder.py, line \d+\)"),
    ],
)
def test_a_reason_is_enough_to_find_the_bug(failing, reason):
    here = r"\(test_discretion.py, line \d+\)"
    assert re.fullmatch(reason.replace("HERE", here), _grade(failing, SECRET)["error"])
