"""Write snapshots with the code of this checkout: `python -m tests.formats.write FOLDER [SCENE ...]`.

For an earlier release, copy this folder into its checkout, and name the scenes that it can play.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from redis import RedisError

from liveloop_core.redis.keys import Keys
from tests.formats import snapshots
from tests.formats.recorder import recording
from tests.formats.snapshots import DAMAGED, FOR_GOOD
from tests.formats.traffic import (
    act,
    ask,
    click_until,
    film,
    learn_chats,
    offer,
    play,
    rate,
    status,
    teach,
    wait_until,
    webhook,
)
from tests.serving import POLICY, ok
from tests.tiny_models import build_tiny_model
from tests.waiting import wait_for

KEYS = Keys(POLICY)
PATIENT = {"rewards": {"window": FOR_GOOD}, "capture": {"retention": FOR_GOOD}}
IN_STEPS = {"passes": 2, "minibatches": 2, "checkpoint_interval": "0s", "max_wait": FOR_GOOD}
CONTROL = PATIENT | {
    "kind": "control",
    "hidden_size": 4,
    "observation_space": {"type": "box", "shape": [3]},
    "action_space": {"type": "discrete", "n": 2},
    "train": IN_STEPS | {"batch_size": 16, "segment_length": 4, "critic_epochs": 5},
}
IMITATOR = CONTROL | {
    "network": "decision_transformer",
    "layers": 1,
    "transformer": {"heads": 1, "max_episode_length": 8},
    "train": {"batch_size": 8, "minibatches": 2, "windows": 4, "max_wait": FOR_GOOD},
}
SHELF = PATIENT | {
    "kind": "control",
    "hidden_size": 4,
    "observation_space": {"type": "box", "shape": [3]},
    "candidates": {"features": 2, "max": 4},
    "train": {"algorithm": "ppo", "batch_size": 4, "minibatches": 2, "max_wait": FOR_GOOD},
}
GROWN = {
    "features": {"unnamed": {"type": "box", "shape": [3]}, "brand": {"type": "category", "buckets": 16}},
    "max": 64,
    "show": 2,
}
CAMERA = CONTROL | {
    "observation_space": {"type": "picture", "shape": [2, 16, 16]},
    "train": {"batch_size": 4, "segment_length": 2, "minibatches": 1, "max_wait": FOR_GOOD},
}
SAC = CONTROL | {
    "action_space": {"type": "box", "shape": [1], "low": -1, "high": 1},
    "train": {"algorithm": "sac", "batch_size": 104, "replay_ratio": 0.02, "max_wait": FOR_GOOD},
}
TEXT = {"batch_size": 4, "max_wait": FOR_GOOD, "lora_rank": 1}
FULL = PATIENT | {"train": TEXT | {"lora_rank": 0}}
_SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}


def control(recorder):
    """A recurrent policy in mid-update, and a Decision Transformer in a long episode."""
    server = recorder.start({POLICY: CONTROL | {"network": "gru"}, "imitator": IMITATOR})
    recorder.train()
    ids = [_play_batch(server, f"batch{version}", version=version) for version in (1, 2)]
    ids.append(play(server, ["a", "b"], 4, "imitator", target_return=3)[0][0]["id"])
    wait_until(server, "imitator", version=1)
    recorder.notes["long"] = play(server, ["long"], 120, "imitator", ends=False, target_return=3)[-1]
    wait_for(lambda: recorder.client.exists(Keys("imitator").shelf("long")), "the shelf")
    _leave_steps(recorder, ids)
    recorder.keep(ids)
    _spool_steps(recorder)


def canary(recorder):
    """In a canary that has passed a gate, after a deletion, with a holdback, a webhook and both locks."""
    from liveloop_core.privacy.fence import DeletionLock
    from liveloop_server.release.turns import Turns

    release = {
        "mode": "canary",
        "webhook_env": "WEBHOOK",
        "canary": {"share": 0.5, "min_units": 20, "margin": 0.5, "span": FOR_GOOD, "timeout": FOR_GOOD},
        "holdback": {"share": 0.2, "period": FOR_GOOD},
        "off_policy": {"samples": 20, "min_ess": 10, "margin": 100, "timeout": FOR_GOOD}
        | {"on_too_little": "pass"},
    }
    recorder.stack.enter_context(webhook())
    server, client = recorder.start({POLICY: CONTROL | {"release": release}}), recorder.client
    recorder.train()
    ids = [_play_batch(server, "first", latest_version=1)]
    ok(server.act("promote", version=1))
    for version in (2, 3, 4):  # the gate takes two batches
        play(server, [f"batch{version}-{at}" for at in range(16)], 1)
        wait_until(server, latest_version=version)
    wait_for(lambda: server.policy.versions.split.candidate == 2, "the canary")
    ids.append(_play_batch(server, "tried", latest_version=5))
    wait_for(lambda: sum(server.status()["holdback"]["units"].values()) == 4 + 3 * 16 + 4, "the tallies")
    ok(server.act("delete", episode_id="first-1"))
    client.xadd(KEYS.rewards, {"reward": DAMAGED})
    wait_for(lambda: client.exists(KEYS.dead_letters), "the damaged entry")
    _leave_steps(recorder, ids)
    recorder.patch("liveloop_server.release.turns.DEAD_AFTER_MS", 30_000)
    with suppress(RedisError), Turns(client, POLICY, "host").taken(), DeletionLock(client, POLICY).held():
        recorder.keep(ids, ("events", "history", "decisions", "versions/5/lineage"))
    _spool_steps(recorder)


def deletion(recorder):
    """A deletion that died while it copied a stream, in a store that names its owner."""
    from liveloop_core.privacy import scrubbing
    from liveloop_core.redis.lease import SCRUBBING, Lease

    server = recorder.start({POLICY: CONTROL})
    recorder.train()
    ids = [_play_batch(server, "first", version=1)]
    recorder.patch("liveloop_core.redis.lease.SCRUBBING.lapse_ms", 30_000)
    recorder.patch("liveloop_core.privacy.scrubbing._ENTRIES_PER_STEP", 1)
    lease = Lease(recorder.client, POLICY, SCRUBBING)
    lease.acquire()
    scrubbing._step(lease, KEYS.records, b"-")
    recorder.keep(ids)


def archive(recorder):
    """An archive with rows, whose trainer died between staging a file and moving it into place."""
    server = recorder.start({POLICY: CONTROL})
    recorder.train()
    ids = [_play_batch(server, "archived", version=1)]
    wait_for(lambda: not recorder.client.xlen(KEYS.unarchived), "the archive")
    recorder.patch("liveloop_core.redis.lease.ARCHIVING.lapse_ms", 30_000)
    with recorder.until_a_file_is_staged():
        ids.append(_play_batch(server, "pending", version=2))
    recorder.keep(ids)


def language(recorder):
    """An adapter with answers at each point of the join, full weights, and a policy with a grader."""
    _build_model()
    Path("grader.py").write_text('def length(answer):\n    return len(answer["text"])\n', encoding="utf-8")
    rewards = {"window": FOR_GOOD, "group_size": 2, "functions": {"length": {"call": "grader.py:length"}}}
    graded = PATIENT | {"rewards": rewards, "train": TEXT}
    recorder.patch("liveloop_trainer.join.joiner._RECENT_INFERENCES", 2)
    server = recorder.start({POLICY: PATIENT | {"train": TEXT}, "full": FULL, "graded": graded})
    recorder.train()
    ids = [teach(server, top_k=8, user="ann", metadata={"task": "greeting"})]
    wait_until(server, version=1)
    wait_for(lambda: recorder.client.exists(KEYS.marks), "the first mark")
    for version in (1, 2):
        ids.append(teach(server, "full"))
        wait_until(server, "full", version=version)
    ids.append(ask(server, "graded"))
    wait_for(lambda: status(server, "graded")["backlog"]["ready"] == 2, "a graded group")
    recorder.patch("liveloop_server.extras.take_job", lambda *_: None)
    ids.append(unfilled := ask(server, "graded"))
    wait_for(lambda: recorder.client.exists(Keys("graded").extras), "a job for extra samples")
    group = {"group_id": "pair", "group_size": 2}
    corrected, member = ask(server, temperature=0), ask(server, metadata=group)
    turn = ask(server, metadata={"episode_id": "chat"})
    for item in ({"id": corrected, "correction": "yes"}, {"id": member, "value": 0.25}):
        ok(server.reward(**item))
    wait_for(lambda: status(server)["backlog"]["ready"] == 1, "the correction")
    recorder.keep([*ids, corrected, member, turn])
    ok(server.reward(policy=POLICY, episode_id="chat", value=-1))
    recorder.notes |= {"unfilled": unfilled, "turn": turn, "unrewarded": ask(server, metadata=group)}


def catching_up(recorder):
    """One file is learned from, and another waits in the store for its turn."""
    _build_model()
    server = recorder.start({POLICY: PATIENT | {"train": TEXT, "archive": {"retention": FOR_GOOD}}})
    recorder.train()
    wait_until(server, trainer_running=True)
    ok(server.act("delete", user="eve"))
    learn_chats(server, "yes")
    wait_until(server, version=1)
    recorder.patch("liveloop_trainer.catching_up.catch_up.CatchUp.step", lambda _: False)
    ids = [server.chat(messages=[{"role": "user", "content": own} for own in "ab"], n=4)["id"]]
    ok(server.reward(id=ids[0], chosen=1))
    wait_until(server, version=2)
    learn_chats(server, "no")
    recorder.keep(ids)


def reviews(recorder):
    """Answers with the caller's own metadata. One review is learned, and another waits in its row."""
    _build_model()
    server = recorder.start({POLICY: PATIENT | {"train": TEXT, "archive": {"retention": FOR_GOOD}}})
    recorder.train()
    ids = [server.chat(n=4, metadata={"prompt": "v1"})["id"]]
    ok(server.reward(id=ids[0], chosen=1))
    wait_until(server, version=1)
    path = f"/admin/inferences/{ids[0]}/review"
    ok(server.http.post(path, json={"index": 1, "value": 0}))
    wait_until(server, version=2)
    recorder.patch("liveloop_trainer.catching_up.catch_up.CatchUp.step", lambda _: False)
    ok(server.http.post(path, json={"index": 0, "value": 1}))
    wait_for(lambda: not recorder.client.xlen(KEYS.unarchived), "the archive")
    recorder.keep(ids)


def pictures(recorder):
    """Answers about pictures: a batch that is archived, and half of one that waits."""
    from tests.pictures.models import about, build_seeing_model, plain

    build_seeing_model(Path("model"), **_SMALLEST)
    server = recorder.start({POLICY: PATIENT | {"train": TEXT, "archive": {"retention": FOR_GOOD}}})
    recorder.train()
    ids = [server.chat(messages=about(plain("red")), n=4, user="ann")["id"]]
    ok(server.reward(id=ids[0], chosen=1))
    wait_until(server, version=1)
    wait_for(lambda: not recorder.client.xlen(KEYS.unarchived), "the archive")
    ids.append(server.chat(messages=about(plain("blue")), n=2, user="bob")["id"])
    ok(server.reward(id=ids[1], chosen=1))
    wait_for(lambda: server.status()["backlog"]["ready"] == 2, "the join")
    recorder.keep(ids)


def responses(recorder):
    """Two turns of one user's stored responses, and the first turn of another's. None is in the log."""
    _build_model()
    unlogged = {"retention": FOR_GOOD, "rate": 1e-9}
    server = recorder.start({POLICY: PATIENT | {"train": TEXT, "capture": unlogged}})

    def respond(**fields):
        return ok(server.http.post("/v1/responses", json={"model": POLICY, "max_output_tokens": 4} | fields))

    first = respond(input="hello", user="ann")
    call = {"type": "function_call", "call_id": "1", "name": "time", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "noon"}
    second = respond(input=[call, result], previous_response_id=first["id"], user="ann")
    recorder.notes["responses"] = [first, second, respond(input="yes", user="bob")]
    recorder.keep([], without=["model"])


def conversation(recorder):
    """A long chat whose turns share blocks: two in the archive, with written feedback, and two that wait."""
    _build_model()
    config = json.loads(Path("model/config.json").read_text(encoding="utf-8"))
    config["max_position_embeddings"] = 4096
    Path("model/config.json").write_text(json.dumps(config), encoding="utf-8")
    server = recorder.start({POLICY: PATIENT | {"train": TEXT, "archive": {"retention": FOR_GOOD}}})
    recorder.patch("liveloop_core.archive.sharing.MAX_WHOLE_TOKENS", 0)
    recorder.train()
    messages = [{"role": "user", "content": "0123456789" * 60}]
    ids = []
    for turn in range(4):
        reply = server.chat(messages=messages, n=2, user="ann")
        ids.append(reply["id"])
        messages += [reply["choices"][1]["message"], {"role": "user", "content": "more"}]
        if turn == 1:
            ok(server.reward(id=ids[1], index=0, feedback="Too short."))
            for own in ids:
                ok(server.reward(id=own, chosen=1))
            wait_until(server, version=1)
            wait_for(lambda: not recorder.client.xlen(KEYS.unarchived), "the archive")
    wait_for(lambda: recorder.client.hexists(KEYS.inference(ids[-1]), "unit"), "the join")
    recorder.notes |= {"messages": messages, "turns": ids}
    recorder.keep(ids)


def chunks(recorder):
    """The same chat, whose archived blocks are in a chunk."""
    recorder.patch("liveloop_core.archive.sharing.BLOCKS_PER_CHUNK", 1)
    conversation(recorder)


def request_names(recorder):
    """A request that has a name and a reward by it, and a reward whose request has yet to turn up."""
    _build_model()
    server = recorder.start({POLICY: PATIENT | {"train": TEXT}})
    recorder.train()
    ids = [teach(server)]
    wait_until(server, version=1)
    ids.append(ask(server, request_id="named", user="ann"))
    for name in ("named", "unclaimed"):
        ok(server.reward(policy=POLICY, request_id=name, feedback="shorter", value=0))
    wait_for(lambda: status(server)["backlog"]["ready"] == 1, "the join")
    recorder.notes["named"] = ids[-1]
    recorder.keep(ids)


def media(recorder):
    """A workflow of two diffusion policies. Its models are too large to keep."""
    from tests.diffusion.pipelines import PROMPT, build, table

    train = TEXT | {"learning_rate": 1e-3, "layers": "to_q"}
    own = PATIENT | {"explore": {"window": [0, 1]}}
    stages = {
        name: table(build(kind, Path(kind)), **own) for name, kind in (("still", "flux"), ("motion", "wan"))
    }
    workflow = PATIENT | {"kind": "workflow", "stages": list(stages), "train": train}
    server, ids = recorder.start({POLICY: workflow} | stages), []
    recorder.train()
    for choices in (4, 2):  # a batch, and half of one
        job = ok(server.http.post("/v1/videos", json={"model": POLICY, "prompt": PROMPT, "n": choices}))
        ids.append(job["id"])
        wait_for(lambda: ok(server.http.get(f"/v1/videos/{ids[-1]}"))["status"] == "completed", "a video")
        ok(server.reward(id=job["id"], chosen=1))
        wait_for(lambda: all(s["version"] for s in server.status()["stages"].values()), "both stages")
    wait_for(lambda: status(server, "motion")["backlog"]["ready"] == 2, "the hand-over")
    recorder.notes["job"] = ok(server.http.get(f"/v1/videos/{ids[0]}"))
    recorder.keep(ids, without=("flux", "wan"))


def finished(recorder):
    """Finished pictures, archived and waiting, and a stochastic step with nested arguments and `mixing`."""
    from tests.diffusion.pipelines import PROMPT, build, table

    own = PATIENT | {"steps": 2, "archive": {"retention": FOR_GOOD}}
    train = TEXT | {"layers": "to_q", "replay": 0}
    mixed = {"explore": {"window": [0, 1]}, "train": TEXT, "size": "8x8"}
    policies = {
        POLICY: table(build("flux", Path("flux")), "nft", train=train, **own),
        "mixed": table(build("z-image", Path("z-image")), **own | mixed),
    }
    server = recorder.start(policies)
    recorder.train()
    ids = []
    for user, choices in (("ada", 4), ("bob", 2)):  # a batch, and half of one
        body = {"model": POLICY, "prompt": PROMPT, "n": choices, "user": user}
        ids.append(ok(server.http.post("/v1/images/generations", json=body))["id"])
        ok(server.reward(id=ids[-1], chosen=1))
        wait_until(server, version=1)
    wait_for(lambda: status(server)["backlog"]["ready"] == 2, "the join")
    ids.append(
        ok(server.http.post("/v1/images/generations", json={"model": "mixed", "prompt": PROMPT}))["id"]
    )
    recorder.notes["ids"] = ids
    recorder.keep(ids, without=("flux", "z-image"))


def ranks(recorder):
    """Two ranks in the middle of their second update."""
    from tests.distributed.rig import environments
    from tests.processes import LIVELOOP, write_config

    _build_model()
    # Ranks must have the same `train`, and the other's durations are not stretched.
    policy = FULL | {"train": FULL["train"] | IN_STEPS | {"algorithm": "cispo", "max_wait": "1h"}}
    server, (own, other) = recorder.start({POLICY: policy}), environments(2)
    config = write_config(Path("liveloop.toml"), "model", **policy)
    command = [*LIVELOOP, "train", str(config), "--redis", recorder.redis.url, "--store", "store"]
    recorder.stack.enter_context(subprocess.Popen(command, env=os.environ | other))
    recorder.stack.enter_context(patch.dict(os.environ, own))
    recorder.train()
    ids = [teach(server)]
    wait_for(lambda: server.status()["version"] == 1, "the ranks", 120)
    with recorder.until_a_checkpoint():
        ids.append(teach(server))
    recorder.keep(ids, without=["*.toml"])


def clicks(recorder):
    """A bandit that gets only clicks, in an update that has drawn silent steps."""
    server = recorder.start({POLICY: CONTROL})
    recorder.train()
    ids = click_until(server, lambda: server.status()["latest_version"])
    with recorder.until_a_checkpoint():
        ids += click_until(server, lambda: recorder.client.exists(KEYS.checkpoint))
    recorder.keep(ids[:2])


def shelf(recorder):
    """A bandit with two versions, and steps that wait for late rewards."""
    server = recorder.start({POLICY: SHELF})
    recorder.train()
    for version in (1, 2):
        rate(server, replies := offer(server, 3))
        wait_until(server, version=version)
    late = offer(server, 4)
    wait_for(lambda: recorder.client.hexists(KEYS.inference(late[-1]["id"]), "unit"), "the join")
    recorder.notes["late"] = late
    recorder.keep([replies[0]["id"]])


def grown(recorder):
    """That bandit with more features, a list and a click model; a camera; SAC; and demonstrations."""
    from liveloop import Client
    from tests.demonstrations.teachers import signs, write_dataset

    for name, data in snapshots.contents("2/shelf").items():
        if name.startswith("store/"):  # Redis gets its versions from there
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(data)
    shop = SHELF | {"candidates": GROWN, "train": {"batch_size": 4, "max_wait": FOR_GOOD}}
    kept = {"archive": {"retention": FOR_GOOD}}
    server = recorder.start(
        {POLICY: shop | kept, "camera": CAMERA | kept, "sac": SAC | kept, "taught": CONTROL | kept}
    )
    recorder.train()
    rate(server, shown := offer(server, 5, "ann", brand="acme"))
    wait_until(server, version=3)
    filmed = film(server, "first", 0, 5, ends=True, user="ann")
    wait_until(server, "camera", version=1)
    steered = play(server, ["a", "b"], 52, "sac", worth=lambda reply: reply["action"][0])
    wait_until(server, "sac", version=1)
    with Client(server.url) as client:
        client.learn("taught", write_dataset(Path.cwd() / "dataset", signs()))
    wait_for(lambda: status(server, "taught")["version"], "the demonstrations")
    for name in server.service.policies:
        wait_for(lambda name=name: not recorder.client.xlen(Keys(name).unarchived), "the archive")
    recorder.notes["open"] = film(server, "open", 0, 4, user="ann")
    clicked, replaced, *recorder.notes["late"] = offer(server, 3, "bob", brand="acme")
    ok(server.reward(id=clicked["id"], value=1, index=1))
    ok(server.reward(id=replaced["id"], replaced=True))
    wait_for(lambda: status(server, "camera")["backlog"]["ready"] == 2, "a segment")
    replies = (shown[0], clicked, filmed, recorder.notes["open"], steered[0][0])
    recorder.keep([reply["id"] for reply in replies], without=["dataset"])


def _build_model():
    build_tiny_model(Path("model"), "qwen2", **_SMALLEST)


def _play_batch(server, name, **outcome):
    first, *_ = play(server, [f"{name}-{at}" for at in range(4)], 4)
    wait_until(server, **outcome)
    return first[0]["id"]


def _leave_steps(recorder, ids):
    """One batch in mid-update. With `_spool_steps` and the steps that clients have yet to send, another."""
    server, notes = recorder.server, recorder.notes
    with recorder.until_a_checkpoint():
        ids.append(_play_batch(server, "begun"))
    ids.append(play(server, ["ready"], 4)[0][0]["id"])
    notes["open"] = play(server, ["open"], 2, ends=False)[-1]
    (notes["lone"],) = (reply["id"] for reply in act(server, [{"observation": [1, 0, 0]}]))
    wait_for(lambda: recorder.client.hexists(KEYS.inference(notes["lone"]), "unit"), "the join")
    with recorder.until_the_join_has_read():
        ids.append(play(server, ["unjoined"], 4)[0][0]["id"])
    ids += [notes["open"][0]["id"], notes["lone"]]


def _spool_steps(recorder):
    server = recorder.server
    assert ok(server.reward(id=recorder.notes["lone"], value=0.5))["status"] == "spooled"
    recorder.notes["spooled"] = play(server, ["spooled"], 2)[0][0]["id"]
    recorder.notes["unrewarded"] = act(server, [{"observation": [0, 1, 0]}])[0]["id"]


SCENES = {
    scene.__name__: scene
    for scene in (
        control,
        clicks,
        shelf,
        grown,
        canary,
        deletion,
        archive,
        catching_up,
        reviews,
        language,
        pictures,
        responses,
        conversation,
        chunks,
        request_names,
        media,
        finished,
        ranks,
    )
}

if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or SCENES:
        with recording(folder / f"{name}.tar.xz") as recorder:
            SCENES[name](recorder)
