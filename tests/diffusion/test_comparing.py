"""Comparing two versions of a diffusion policy or a workflow."""

import base64

import numpy as np
import pytest

from liveloop_core.log.comparisons import COMPARED
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_server.comparing.pairs import as_one
from tests.diffusion.pipelines import PROMPT, pixels, played, training
from tests.diffusion.test_workflows import film, settled, teach
from tests.serving import POLICY, ok, refusal


@pytest.mark.parametrize(
    ("algorithm", "others"),
    [("flow_grpo", []), pytest.param("reinforce", [40.0, 40.0], marks=pytest.mark.long)],
)
def test_a_pick_moves_the_denoiser_towards_the_winner_however_stale(rig, algorithm, others):
    own = rig(train={"algorithm": algorithm, "kl_mask": 1e-9, "batch_size": 2, "learning_rate": 1e-4})
    live = own.shaken()
    record = as_one(own.answer(7)[0].record, own.answer(7, live)[0].record)
    record.assignment.arm = COMPARED
    answers = [Answer(record, at) for at in (0, 1)]
    rated = [Sample(own.answer(at, live)[0], reward, 1 + at) for at, reward in enumerate(others)]

    def margin():
        base, tuned = (own.scorer.score(own.scorer.recipe.parts(each)).logprobs.sum() for each in answers)
        return (base - tuned).item()

    for winner, sign in ((0, 1), (1, -1)):
        own.learner.restore(live, {})
        before = margin()
        picks = [Sample(answer, float(at == winner), 0, at) for at, answer in enumerate(answers)]
        result = own.learner.update([*picks, *rated])
        assert list(result.fates[:2]) == ["trained"] * 2
        assert sign * (margin() - before) > 0


@pytest.mark.long
def test_a_workflow_is_compared_and_only_the_stage_that_differs_learns(serve_workflow, client_of):
    server = serve_workflow(frozen=["still"], train={"batch_size": 2})
    client = client_of(server)
    with training(server):
        teach(client)
        source = film(client, user="ann", steps=3)
        reply = client.compare(POLICY, inference_id=source.id, seed=5)
        stages = [answer["stage_versions"] for answer in reply["answers"]]
        assert stages == [{"still": 0, "motion": 0}, {"still": 0, "motion": 1}]
        videos = [answer["media"] for answer in reply["answers"]]
        assert videos == [client.inference_content(reply["id"], index=at) for at in (0, 1)]
        assert played(videos[0]).shape == (5, 16, 16, 3)
        assert server.inference(reply["id"])["sampling"]["num_inference_steps"] == 3
        client.discard(source.id)
        client.pick(reply["id"], 0)
        latest = {name: stage["latest_version"] for name, stage in settled(client)["stages"].items()}
    assert latest == {"still": 0, "motion": 2}
    assert [choice["fate"] for choice in server.inference(reply["id"])["choices"]] == ["trained"] * 2
    assert ok(server.act("delete", user="ann"))["deleted"] == 3
    refusal(server.http.get(f"/admin/inferences/{reply['id']}/content"), 404)


@pytest.mark.long
def test_pictures_change_by_the_pixels_that_each_version_serves(serve, client_of):
    server = serve(train={"batch_size": 4, "learning_rate": 1e-2})
    client = client_of(server)

    def paint(model=POLICY, **fields):
        return ok(
            server.http.post("/v1/images/generations", json={"model": model, "prompt": PROMPT} | fields)
        )

    with training(server):
        made = paint(n=4, seed=3)["id"]
        client.pick(made, 0)
        server.wait_for_version(1)
    (found,) = client.changes(POLICY)["inferences"]
    unlogged = {"seed": 3, "metadata": {"capture": False}}
    files = [base64.b64decode(paint(f"{POLICY}@{at}", **unlogged)["data"][0]["b64_json"]) for at in (0, 1)]
    gap = np.abs(pixels(files[0]).astype(int) - pixels(files[1])).mean() / 255
    assert (found["id"], found["change"]) == (made, pytest.approx(gap))
    assert gap > 0 and server.books()["logged"] == 4
    again = client.compare(POLICY, inference_id=made)
    assert again["seed"] == 3 and again["id"]
    in_one_step = client.compare(POLICY, inference_id=paint(steps=1)["id"])
    assert in_one_step["unpickable"].startswith("explore.window leaves no step to chance")
    assert refusal(server.act("compare", prompt=PROMPT, system="a"), 400)["param"] == "system"
