"""Steps, pictures and videos in the list, and their reviews."""

import pytest

from liveloop import Client
from tests.archive.helpers import wait_for_rows
from tests.control.arena import BOX
from tests.diffusion.conftest import pipeline_of, serve_workflow  # noqa: F401
from tests.explore.helpers import forget_log, ids, listed, post_review
from tests.formats.traffic import training
from tests.serving import POLICY, ok, refusal
from tests.waiting import wait_for

CONTROL = {"kind": "control", "observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}


def test_steps_are_listed_once_and_a_lone_one_is_reviewed(start_server, redis, store):
    server = start_server(**CONTROL, hidden_size=8, train={"batch_size": 4, "passes": 1})

    def act(*steps):
        return ok(server.http.post(f"/v1/policies/{POLICY}/act", json={"steps": steps}))["steps"]

    steps = []
    for number in range(3):
        told = {"step": number, "observation": [0, 0, 1], "terminated": number == 2}
        rewards = {"a": number, "b": -number}
        own = [told | {"episode_id": name} | ({"reward": rewards[name]} if number else {}) for name in "ab"]
        steps += [step["id"] for step in act(*own)]
    a0, b0, a1, b1, *_ = steps
    (lone,) = (step["id"] for step in act({"observation": [1, 0, 0]}))
    assert "episode" in refusal(post_review(server, a0, value=1), 400)["message"]
    assert "text" in refusal(post_review(server, lone, correction="left"), 400)["message"]
    with training(server):
        wait_for(lambda: server.books()["trained"] == 4, "the episodes")
        ok(post_review(server, lone, value=-5))
        wait_for(lambda: server.inference(lone)["trained_into"] == 2, "the review")
    assert len(wait_for_rows(redis, store, POLICY)) == 3
    assert ids(server, sort="worst", limit=2) == [lone, b1, b0, a0, a1]
    assert ids(server, episode_id="a", fate="trained") == [a1, a0]
    forget_log(server)
    found = [(item["id"], item["reward"]) for item in listed(server, sort="best")]
    assert found == [(a0, 1.5), (b0, -1.5), (lone, -5)]
    assert server.inference(a0).items() >= {"archived": True, "steps": 2, "observation": [0, 0, 1]}.items()


@pytest.mark.long
def test_a_workflows_video_is_reviewed_and_its_stages_learn(serve_workflow):  # noqa: F811
    server = serve_workflow()
    with Client(server.url) as client, training(server):
        video = client.video(
            client.create_video(POLICY, "A Red Kite", metadata={"prompt": "v2"}).id, wait=True
        )
        ok(post_review(server, video.id, value=1))
        wait_for(lambda: server.inference(video.id)["fate"] == "trained", "the review")

        def versions():
            return [stage["choices"][0]["trained_into"] for stage in server.inference(video.id)["stages"]]

        wait_for(lambda: versions() == [1, 1], "both stages")
        forget_log(server)
        assert ids(server, q="red kite", metadata="prompt=v2", min_reward=1) == [video.id]
        assert versions() == [1, 1] and server.http.get(f"/admin/inferences/{video.id}/content").is_success
