"""An operator opens an entry and reviews it, with a real trainer."""

import json
from dataclasses import replace

import pytest

from liveloop_core.archive.examples import Example
from liveloop_core.archive.merging import merged
from liveloop_core.archive.pending import CHANGED, REVIEW_LEARNED, REVIEWED, SETTLED, Pending
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.archive.reviews import Reviews, retrained
from liveloop_core.log.writer import Log
from liveloop_core.redis.keys import Keys
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import read_weights
from liveloop_proto.v1.archive_pb2 import Review
from liveloop_proto.v1.ledger_pb2 import Reward, Slot, TeacherScores
from tests.archive.helpers import wait_for_rows
from tests.core.helpers import record, reward
from tests.explore.helpers import forget_log, ids, listed, post_review
from tests.formats.traffic import learn_chats, training
from tests.serving import POLICY, ok, refusal
from tests.trainer.joining import Join
from tests.waiting import wait_for

KEYS = Keys(POLICY)
TRAIN = {"batch_size": 4, "max_wait": "1h", "lora_rank": 2, "learning_rate": 1e-3}


def settled(server, inference_id, index=0):
    def choice():
        own = server.inference(inference_id)["choices"][index]
        return own["fate"] != "waiting" and own

    return wait_for(choice, "its fate")


def rated_batch(server, **fields):
    answers = [server.chat(**fields)["id"] for _ in range(4)]
    ok(server.http.post("/v1/rewards", json=[{"id": own, "value": at % 2} for at, own in enumerate(answers)]))
    return answers


def exported(server):
    return [json.loads(line) for line in server.http.get(f"/admin/policies/{POLICY}/log").text.splitlines()]


def test_reviews_of_answers_that_only_the_archive_has_are_learned(start_server, store, probing_scorer):
    server = start_server(train=TRAIN)
    registry = server.policy.registry

    def logprob(answer, version):
        probing_scorer.load(read_weights(store, registry.manifest(version)))
        return probing_scorer.score([answer]).logprobs.sum().item()

    with training(server):
        bad, good, *_ = rated_batch(server, user="ada", metadata={"task": "greeting", "prompt": "v7"})
        assert settled(server, bad)["trained_into"] == 1
        rows = wait_for_rows(server.policy.client, store, POLICY)
        assert {row["metadata"] for row in rows} == {'{"prompt":"v7"}'}
        forget_log(server)
        books = server.books()
        records = {row.record.id: row.record for row in ArchiveReader(store, POLICY).scan()}

        opened = server.inference(bad)
        assert opened["archived"] and opened["metadata"] == {"prompt": "v7"}
        assert [(own["role"], own["content"]) for own in opened["messages"]] == [("user", "hello world")]
        assert ok(post_review(server, bad, correction="yes"))["choices"][0]["correction"] == "yes"
        assert settled(server, bad).items() >= {"fate": "trained", "trained_into": 2, "reward": 0}.items()
        corrected, _ = probing_scorer.corrected(Answer(records[bad]), "yes")
        assert logprob(corrected, 2) > logprob(corrected, 1)
        assert ids(server, trained_into=2, metadata="prompt=v7", q="YES") == [bad]
        lineage = ok(server.http.get(f"/admin/policies/{POLICY}/versions/2/lineage"))
        assert [own["id"] for own in lineage["inferences"]] == [bad]

        ok(post_review(server, good, value=0))  # its user had liked it
        assert settled(server, good).items() >= {"fate": "trained", "trained_into": 3, "reward": 0}.items()
        assert logprob(Answer(records[good]), 3) < logprob(Answer(records[good]), 2)

        withdrawn = ok(post_review(server, good, withdraw=True))
        assert (withdrawn["fate"], withdrawn["reward"]) == ("discarded", None)
        wait_for(lambda: server.inference(good)["trained_into"] == 4, "its rating to be undone")
        assert server.books() == books
        assert ok(server.act("delete", user="ada"))["versions"] == [f"{POLICY}@{at}" for at in range(1, 5)]
        assert listed(server) == []


def test_a_review_overrules_what_waits_and_needs_no_window_nor_say(start_server, store, monkeypatch):
    monkeypatch.setattr("liveloop_trainer.catching_up.repeats.MOST_FITS", 1)
    # Ada has had her say, so none of her feedback gets a weight.
    monkeypatch.setattr(
        "liveloop_trainer.feedback.influence.Influence.limit",
        lambda self, samples, _: ([None if own.answer.record.context.user else own for own in samples], self),
    )
    server = start_server(train=TRAIN)
    hers = server.chat(user="ada")["id"]
    server.policy.client.hset(KEYS.inference(hers), "closed", 1)
    assert server.reward(id=hers, value=0).status_code == 410
    withdrawn, rerated, *others = rated_batch(server)
    ok(post_review(server, hers, value=0, correction="yes"))
    ok(post_review(server, withdrawn, withdraw=True))
    ok(post_review(server, rerated, value=0))
    assert set(ids(server, max_reward=0)) == {hers, rerated, others[0]}  # with no trainer yet

    with training(server):
        versions = {settled(server, own)["trained_into"] for own in (hers, rerated)}
        later = settled(server, others[0])["trained_into"]
        assert len(versions) == 1 and None not in versions
        lineage = ok(server.http.get(f"/admin/policies/{POLICY}/versions/{later}/lineage"))
        assert {own["id"] for own in lineage["inferences"]} == set(others)
        dropped = {"discarded": 1, "overruled": 1}
        assert server.books() == {"logged": 5, "waiting": 1, "trained": 2, "dropped": dropped}
        rows = {row["id"]: row for row in wait_for_rows(server.policy.client, store, POLICY)}
    assert (rows[hers]["reward_weight"], rows[hers]["correction_weight"]) == (1, 1)
    assert (rows[rerated]["reward"], rows[withdrawn]["reward"]) == (0, None)
    shown = {row["id"]: (row["reward"], row["fate"], bool(row["reviewed_ms"])) for row in exported(server)}
    assert (shown[rerated], shown[withdrawn]) == ((0, "trained", True), (None, "discarded", True))


def test_a_review_outlasts_its_users_later_word_and_is_applied_once():
    made = record()

    def after(row, kind, **fields):
        change = Pending(kind, Example(record=made, **fields))
        once = merged(row, change)
        assert merged(once, change) == once  # as after a crash
        return once

    row = after(None, SETTLED, reward=1.0, reward_weight=0.5, fate="trained", trained_into=1)
    row = after(row, REVIEWED, review=Review(time_us=1, reward=0))
    assert (row.reward, row.reward_weight, row.fate, row.review.learned_reward) == (0, 1, "waiting", 1)
    taken = row.review
    row = after(row, REVIEWED, review=Review(time_us=2, correction="yes"))  # during that update
    row = after(row, REVIEW_LEARNED, review=taken, fate="trained", trained_into=2)
    assert (row.fate, row.trained_into, row.review.learned_reward) == ("waiting", 2, 0)
    assert row.review.unlearned == ["correction"]
    row = after(row, REVIEW_LEARNED, review=row.review, fate="trained", trained_into=3)
    for kind, word in [(SETTLED, {"reward": 1.0, "fate": "limited"}), (CHANGED, {"fate": "discarded"})]:
        later = after(row, kind, **word)
        assert (later.reward, later.correction, later.fate, later.trained_into) == (0, "yes", "trained", 3)
    row = after(row, REVIEWED, review=Review(time_us=3, withdrawn=True))
    assert not after(row, SETTLED, reward=1.0, correction="no", fate="trained").has_feedback
    assert after(None, REVIEW_LEARNED, review=taken, fate="trained") is None  # it was deleted meanwhile


def test_a_withdrawal_knows_the_reward_that_the_weights_hold(redis):
    join = Join(redis, train={"batch_size": 2})
    made, other = record(), record()

    def after(row, kind, **fields):
        return merged(row, Pending(kind, Example(record=made, **fields)))

    def held(row, sent=None):
        sent = sent or Review()
        sent.MergeFrom(Review(time_us=9, withdrawn=True))
        review = after(row, REVIEWED, review=sent).review
        return review.learned_reward if review.HasField("learned_reward") else None, review.learned_into

    # Its user rates it after a correction was learned, and another correction follows.
    row = after(None, REVIEWED, review=Review(time_us=1, correction="yes"))
    row = after(row, REVIEW_LEARNED, review=row.review, fate="trained", trained_into=1)
    row = after(row, SETTLED, reward=1.0, fate="trained", trained_into=2)
    row = after(row, REVIEWED, review=Review(time_us=2, correction="no"))
    row = after(row, REVIEW_LEARNED, review=row.review, fate="trained", trained_into=3)
    assert held(row) == (1, 2)
    assert held(retrained(replace(row, trained_into=7))) == (1, 7)
    assert held(after(row, SETTLED, fate="trained", trained_into=4)) == (None, 4)  # its user took it back
    row = after(row, REVIEWED, review=Review(time_us=3, withdrawn=True))
    row = after(row, REVIEW_LEARNED, review=row.review, fate="trained", trained_into=5)
    assert held(after(row, SETTLED, reward=1.0, fate="trained", trained_into=2)) == (None, 5)  # only once

    # Its user's change of mind is in the row already, and still waits for a batch.
    join.run(made, other, reward(made, 1), reward(other, 0))
    join.train()
    join.run(reward(made, 0))
    row = after(None, SETTLED, reward=0.0, fate="trained", trained_into=1)
    assert held(row, Reviews(redis, join.lease.instance).learned_so_far(made.id, 0))[0] == 1


def test_a_batch_that_is_all_overruled_is_no_update(start_server):
    server = start_server(train=TRAIN | {"learning_rate": 0})
    for own in rated_batch(server):
        Reviews(server.policy.client, POLICY).mark(own, 0, Review(reward=1))
    with training(server):
        wait_for(lambda: server.books()["dropped"] == {"overruled": 4}, "their fates")
    assert "last_update" not in server.policy.ledger.reports()


@pytest.mark.long
def test_a_retraining_fits_a_correction_as_often_as_its_review_did(start_server):
    server = start_server(train=TRAIN | {"learning_rate": 1e-4})
    registry = server.policy.registry
    with training(server):
        settled(server, rated_batch(server, user="ada")[0])
        own = server.chat(user="bo")["id"]
        ok(post_review(server, own, correction="yes"))
        assert settled(server, own)["trained_into"] == 2
        fits = [json.loads(registry.manifest(2).report)["fits"]]
        ok(server.act("retrain", user="ada"))
        wait_for(lambda: registry.release().latest == 3, "the retraining")
    assert [*fits, json.loads(registry.manifest(3).report)["fits"]] == [10, 10]


def test_an_entry_opens_whole_and_its_metadata_and_scores_are_exported(start_server, store):
    server = start_server(train=TRAIN | {"batch_size": 2})
    deep = json.loads("[" * 190 + "]" * 190)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "<b>hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    reply = server.chat(messages=messages, n=2, metadata={"task": "t", "prompt": 7, "deep": deep})
    opened = server.inference(reply["id"])
    assert [own["role"] for own in opened["messages"]] == ["user", "assistant", "tool"]
    assert opened["messages"][1]["tool_calls"] == [{"name": "f", "arguments": '{"a": 1}'}]
    assert [own["text"] for own in opened["choices"]] == [
        own["message"]["content"] for own in reply["choices"]
    ]
    (item,) = listed(server, metadata="prompt=7")
    assert (item["question"], item["metadata"].keys()) == ("<b>hi", {"prompt", "deep"})

    for body, cause in [
        ({"value": 1}, "needs an index"),
        ({"value": 1, "index": 2}, "no choice 2"),
        ({"index": 0}, "give any of"),
        ({"index": 0, "value": 1, "withdraw": True}, "give any of"),
    ]:
        assert cause in refusal(post_review(server, reply["id"], **body), 400)["message"]
    refusal(post_review(server, "nonsense", value=1), 404)

    scores = TeacherScores(sampled=[-1.0], top_k=2, ids=[5, 6], logprobs=[-0.5, -2.0])
    slots = [
        Slot(index=0, teacher=scores),
        Slot(index=0, name="reward", value=0),
        Slot(index=1, name="reward", value=1),
    ]
    Log(server.policy.client).append([(POLICY, Reward(inference_id=reply["id"], received_us=1, slots=slots))])
    wanted = {
        "teacher_logprobs": [-1],
        "teacher_top_token_ids": [[5, 6]],
        "teacher_top_logprobs": [[-0.5, -2]],
    }
    assert exported(server)[0].items() >= wanted.items()
    with training(server):
        settled(server, reply["id"])
        assert not server.policy.client.hexists(KEYS.inference(reply["id"]), "teacher:0:scores")
        first, second = exported(server)
    assert first.items() >= wanted.items() and second["teacher_logprobs"] is None
    assert first["metadata"]["prompt"] == 7


@pytest.mark.long
def test_an_imported_row_is_listed_opened_and_reviewed(start_server):
    server = start_server(train=TRAIN)
    with training(server):
        learn_chats(server, "yes")
        items = wait_for(lambda: listed(server, fate="trained"), "the file's rows")
        assert all(item["source"] for item in items)
        ok(post_review(server, items[0]["id"], correction="no"))
        assert settled(server, items[0]["id"])["trained_into"] > items[0]["trained_into"]


def test_without_an_archive_a_review_is_refused(start_server):
    server = start_server(archive={"retention": "0s"})
    assert refusal(post_review(server, server.chat()["id"], value=1), 409)["code"] == "cannot_learn"
