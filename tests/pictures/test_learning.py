"""Feedback on answers about pictures, through a real server and trainer."""

import asyncio
import base64
import io
import json
import math
from contextlib import aclosing
from itertools import cycle

import pytest
from PIL import Image

from liveloop_core.config import JudgeConfig
from liveloop_core.datasets import Prompt
from liveloop_core.log.files import has_its_files
from liveloop_server.gates.language import answer_prompt
from liveloop_trainer.graders.judges import Judge
from tests.pictures.models import about, build_seeing_model, plain, record_of, stored
from tests.serving import POLICY, ok
from tests.waiting import wait_for

NAMES = {"red": "yes", "blue": "no"}
CHOICE = {"structured_outputs": {"choice": list(NAMES.values())}}


def ask(site, colour, **fields):
    reply = site.server.chat(messages=about(plain(colour)), **fields)
    return reply["id"], reply["choices"][0]["message"]["content"]


def teach(site, items, version, policy=POLICY):
    ok(site.server.http.post("/v1/rewards", json=items))
    wait_for(lambda: site.policies[policy].versions.live == version, f"version {version}")
    return site.client.status(policy)["last_update"]


def thumbs(site, users="abcdefgh"):
    """A batch, in which only the picture tells which answer is right."""
    answers = [(colour, *ask(site, colour, user=user, **CHOICE)) for user, colour in zip(users, cycle(NAMES))]
    return [{"id": own, "value": float(text == NAMES[colour])} for colour, own, text in answers]


def chance_of(site, colour, name):
    fields = CHOICE | {"logprobs": True, "top_logprobs": 2, "metadata": {"capture": False}}
    (token,) = site.server.chat(messages=about(plain(colour)), **fields)["choices"][0]["logprobs"]["content"]
    return next(math.exp(own["logprob"]) for own in token["top_logprobs"] if own["token"] == name)


@pytest.mark.long
def test_thumbs_teach_a_name_for_each_picture_with_replay_and_no_reward_model(start_site, store):
    site = start_site()
    with site.trainer():
        for batches in range(1, 5):
            ok(site.server.http.post("/v1/rewards", json=thumbs(site)))
            wait_for(lambda: not site.server.books()["waiting"], "the update")
            assert len(site.rows()) == 8 * batches
            site.server.wait_for_version(site.release().latest)
            for file in stored(store, "pictures"):  # as they expire, and the archive has its own
                file.unlink()
    reports = [version["report"] for version in site.server.versions()[1:]]
    assert all(own["parity_error"] < 1e-4 and "reward_model_trust" not in own for own in reports)
    assert site.client.lineage(POLICY, len(reports))["replayed"]
    assert min(chance_of(site, *pair) for pair in NAMES.items()) > 0.7


def test_scores_and_corrections_teach_and_a_lost_picture_costs_only_its_answer(start_site, store):
    site = start_site({"algorithm": "reinforce"})
    placeholder = site.server.policy.tokenizer.convert_tokens_to_ids("<image>")
    lost, _ = ask(site, "green")
    stored(store)[0].unlink()
    damaged, _ = ask(site, "white")
    stored(store)[0].write_bytes(b"")
    odd, _ = ask(site, "red", logit_bias={placeholder: 12})
    assert placeholder in record_of(site.server, odd).outputs[0].language.token_ids
    ids = [lost, damaged, odd, *(ask(site, colour)[0] for colour in [*NAMES] * 2)]
    items = [{"id": own, "value": at / 10} for at, own in enumerate(ids)]
    items += [{"id": ask(site, "red")[0], "correction": "yes <image>"} for _ in range(3)]
    with site.trainer():
        ok(site.server.http.post("/v1/rewards", json=items[:2]))
        assert teach(site, items[2:], 1)["parity_error"] < 1e-4
    fates = [site.server.inference(item["id"])["fate"] for item in items]
    assert fates[:2] == ["invalid"] * 2 and set(fates[2:8]) == {"trained"}


def test_a_reward_function_and_its_extra_samples_get_the_picture(start_site, tmp_path):
    code = "def score(answer):\n    return len(answer['pictures']) + len(answer['text']) / 100\n"
    (tmp_path / "grader.py").write_text(code)
    functions = {"seen": {"call": f"{tmp_path}/grader.py:score"}}
    site = start_site({"batch_size": 4}, rewards={"group_size": 4, "functions": functions})
    with site.trainer():
        ask(site, "red", max_tokens=12)
        site.server.wait_for_version(1)
        rows = site.rows()
    assert site.server.status()["last_update"]["parity_error"] < 1e-4
    assert len(rows) == 4 and all(1 <= row.reward < 2 and row.record.language.pictures for row in rows)


def test_a_judge_and_an_evaluation_are_shown_the_picture(start_server, store, tmp_path, monkeypatch):
    server = start_server(model=build_seeing_model(tmp_path / "model", max_position_embeddings=1024))
    row = Prompt(1, about(plain("red")), {"max_tokens": 2})
    answer = asyncio.run(answer_prompt(server.service, POLICY, row, 0, 0))
    assert not stored(store)
    assert Image.open(io.BytesIO(base64.b64decode(*answer["pictures"]))).getpixel((0, 0)) == (255, 0, 0)

    async def judge():
        """The policy judges itself, so its log shows what it was sent."""
        config = JudgeConfig(url=f"{server.url}/v1", model=POLICY, rubric="?", request={"max_tokens": 1})
        async with aclosing(Judge(config)) as own:
            await own.grade(answer)

    monkeypatch.setattr("liveloop_server.metadata.Metadata.is_captured", lambda *_: True)  # a judge opts out
    asyncio.run(judge())
    assert [file.read_bytes() for file in stored(store)] == [base64.b64decode(*answer["pictures"])]


def test_heirs_get_their_own_copies_and_a_deletion_reaches_them_all(start_site, store, folder, tmp_path):
    train = {"batch_size": 8, "lora_rank": 4}
    site = start_site(others={"heir": {"train": train}, "blind": {"model": str(folder), "train": train}})
    with site.trainer():
        items = thumbs(site, "abcdefg")
        own, _ = ask(site, "green", user="eve", **CHOICE)
        teach(site, [*items, {"id": own, "value": 1}], 1)
        site.rows()
        assert site.run("learn", "heir", "--from", POLICY)["examples"] == 8
        assert "it has pictures" in site.refusal("learn", "blind", "--from", POLICY)

        export = tmp_path / "log.jsonl"
        site.client.export_log(POLICY, export)
        assert all(store.exists(json.loads(line)["media"]) for line in export.read_text().splitlines())
        assert "only rows with pictures" in site.refusal("learn", "blind", export)
        chat = {"messages": [*about(plain("red")), {"role": "assistant", "content": "yes"}]}
        assert "only from requests" in site.refusal("learn", "heir", site.write("chats.jsonl", [chat]))

    green = record_of(site.server, own).language.pictures[0].file.sha256
    assert sum(green in file.name for file in stored(store)) == 3
    others = [file for file in stored(store) if green not in file.name]
    assert site.client.delete(POLICY, user="eve")["deleted"] == 1
    assert stored(store) == others


@pytest.mark.parametrize("subject", [{"user": "eve"}, {"episode_id": "chat"}])
def test_a_deletion_finds_a_picture_whose_record_has_expired(start_site, store, redis, subject):
    site = start_site()
    ask(site, "red", user="ann")
    (others,) = stored(store)
    ask(site, "red", user="app", safety_identifier="eve", metadata={"episode_id": "chat"})
    redis.xtrim(f"liveloop:v1:{{{POLICY}}}:records", maxlen=0, approximate=False)
    site.client.delete(POLICY, **subject)
    assert stored(store) == [others]


def test_pictures_with_no_feedback_expire(start_site, store):
    site = start_site(capture={"retention": "0.5s"}, rewards={"window": "0.5s"})
    ask(site, "red")
    assert stored(store)
    with site.trainer():
        wait_for(lambda: not stored(store), "the sweep")


def test_feedback_that_waits_past_the_retention_keeps_its_pictures_for_the_archive(start_site, store):
    site = start_site(capture={"retention": "1s"}, rewards={"window": "2s"}, archive={"retention": "1d"})
    items = []
    for at, user in enumerate("abcdefgh"):
        items.append({"id": ask(site, "red", user=user, **CHOICE)[0], "value": at % 2})
        ok(site.server.http.post("/v1/rewards", json=items[-1:]))
    files = site.server.policy.pictures._files
    files._lifetime_ms = 0
    files._begin()
    files.sweep()
    assert stored(store)
    with site.trainer():
        wait_for(lambda: site.server.books()["trained"] == len(items), "the update")
        wait_for(lambda: not stored(store, "pictures"), "the sweep")
        assert [has_its_files(store, row.record) for row in site.rows()] == [True] * len(items)


def test_pictures_expire_after_their_policy_has_turned_to_full_weights(start_site, store):
    store.write_unfenced(f"{POLICY}/pictures/1-00/old.png", b"old", durably=False)
    assert stored(store)
    start_site(train={"lora_rank": 0})
    wait_for(lambda: not stored(store), "the sweep")
