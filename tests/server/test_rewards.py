import pytest

from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from tests.policies.helpers import paused
from tests.serving import POLICY, ok, refusal


def rewards_of(server, inference_id):
    return [choice["reward"] for choice in server.inference(inference_id)["choices"]]


def test_a_repeat_changes_nothing_and_a_revision_wins(server):
    answer = server.chat()["id"]
    for _ in range(3):
        assert ok(server.reward(id=answer, value=0.5)) == {
            "status": "accepted",
            "reason": None,
            "detail": None,
        }
    assert server.status()["rewards"]["accepted"] == 1
    ok(server.reward(id=answer, value=-1, index=0))
    assert rewards_of(server, answer) == [-1]


def test_named_rewards_are_weighted(start_server):
    server = start_server(rewards={"weights": {"thumb": 1.0, "cost": -0.5}})
    answer = server.chat(n=2)["id"]
    ok(server.reward(id=answer, name="thumb", value=True))
    ok(server.reward(id=answer, name="cost", value=4, index=1))
    assert rewards_of(server, answer) == [1, -1]
    assert "'thumb', 'cost'" in refusal(server.reward(id=answer, name="thumbs", value=1), 400)["message"]


def test_a_pick_rewards_only_what_was_shown(server):
    answer = server.chat(n=3)["id"]
    ok(server.reward(id=answer, chosen=2, shown=[0, 2]))
    assert rewards_of(server, answer) == [0, None, 1]


def test_each_item_of_a_list_gets_its_own_status(server):
    answer, uncaptured = server.chat()["id"], server.chat(metadata={"capture": False})["id"]
    old = str(InferenceId(POLICY, created_ms=now_ms() - 2 * 3600 * 1000))
    items = [
        ({"id": answer}, "accepted"),
        ({"policy": POLICY, "episode_id": "{a}: \n*"}, "accepted"),
        ({"id": old}, "expired"),
        ({"id": answer[:-1] + ("0" if answer[-1] != "0" else "1")}, "invalid_id"),
        ({"id": "chatcmpl-1"}, "invalid_id"),
        ({"id": answer, "index": 1}, "invalid_id"),
        ({"id": uncaptured}, "invalid_id"),
        ({"id": str(InferenceId("other"))}, "invalid_id"),
        ({"policy": "other", "episode_id": "e"}, "invalid_id"),
    ]
    receipts = ok(server.http.post("/v1/rewards", json=[item | {"value": 1} for item, _ in items]))
    assert [receipt["status"] for receipt in receipts] == [status for _, status in items]
    for item, status in items[2:]:
        lone = server.reward(**item, value=1)
        assert refusal(lone, 410 if status == "expired" else 404)["code"] == lone.json()["status"] == status
    assert ok(server.http.post("/v1/rewards", json=[])) == []


def test_a_reward_for_a_greedy_answer_is_accepted_like_any_other(server):
    receipt = ok(server.reward(id=server.chat(temperature=0)["id"], value=1))
    assert receipt == {"status": "accepted", "reason": None, "detail": None}


def test_a_correction_is_kept_as_it_was_typed(start_server):
    server = start_server(rewards={"weights": {"thumb": 1.0}})
    answer = server.chat(n=2, temperature=0)["id"]
    for text in ("12 0.5", " \0a\r\n\u2028 <|im_end|> %s ", "😀" * 65_536):
        for _ in range(2):
            assert ok(server.reward(id=answer, correction=text, index=1))["reason"] is None
        assert [choice["correction"] for choice in server.inference(answer)["choices"]] == [None, text]
    assert server.status()["rewards"]["accepted"] == 1
    assert "needs an index" in refusal(server.reward(id=answer, correction="a"), 400)["message"]
    assert "id" in refusal(server.reward(policy=POLICY, episode_id="e", correction="a"), 400)["message"]
    refusal(server.http.post("/v1/rewards", content=f'{{"id": "{answer}", "correction": "\\ud800"}}'), 400)


def test_a_reward_may_come_before_its_answer_ends(server):
    with paused(server.policy.sampler):
        stream = server.openai.chat.completions.create(
            model=POLICY, messages=[{"role": "user", "content": "a"}], max_tokens=2, stream=True
        )
        answer = next(stream).id
        assert ok(server.reward(id=answer, value=2))["status"] == "accepted"
    list(stream)
    assert rewards_of(server, answer) == [2]


def test_the_window_opens_when_a_slow_answer_ends(server, monkeypatch):
    began_ms = now_ms() - 2 * 3600 * 1000
    monkeypatch.setattr("liveloop_server.language.generation.now_ms", lambda: began_ms)
    answer = server.chat()["id"]
    assert InferenceId.parse(answer).created_ms == began_ms
    assert ok(server.reward(id=answer, value=1))["status"] == "accepted"


@pytest.mark.parametrize(
    ("feedback", "cause"),
    [
        ('"value": NaN', "finite"),
        ('"value": -Infinity', "finite"),
        ('"value": 1e999', "finite"),
        ('"value": "1"', "value"),
        ('"value": null', "exactly one"),
        ('"value": 1, "discard": true', "exactly one"),
        ('"value": 1, "episode_id": "e"', "target"),
        ('"chosen": 0, "shown": [1]', "shown"),
        ('"correction": "text", "value": 1', "exactly one"),
        ('"correction": "text", "name": "edit"', "name"),
        ('"correction": ""', "correction"),
        ('"correction": 1', "correction"),
        pytest.param(f'"correction": "{"x" * 65_537}"', "65536", id="too long"),
    ],
)
def test_one_malformed_item_refuses_its_list(server, feedback, cause):
    answer = server.chat()["id"]
    body = f'[{{"id": "{answer}", "value": 1}}, {{"id": "{answer}", {feedback}}}]'
    message = refusal(server.http.post("/v1/rewards", content=body), 400)["message"]
    assert message.startswith("[1]") and cause in message
    assert rewards_of(server, answer) == [None]
