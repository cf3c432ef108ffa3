"""`liveloop drive` against a real server."""

import json
import re
import runpy
import signal
import subprocess
from pathlib import Path

import pytest

from liveloop_cli.main import main
from liveloop_core.datasets import Dataset
from liveloop_core.formats import decode
from liveloop_core.redis.keys import GRADERS_GROUP, Keys
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_server.access import Access
from tests.graders.helpers import FUNCTIONS, function
from tests.loop.users import wait_until_settled
from tests.processes import LIVELOOP, Up
from tests.serving import POLICY
from tests.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "dataset"
KEYS = Keys(POLICY)
GRADED = {"functions": {"f": function()}}


def write(folder, rows):
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "data.jsonl"


def numbered(count, **fields):
    return [{"prompt": str(at), "max_tokens": 1} | fields for at in range(count)]


def drive(server, path, *flags):
    return main(["drive", str(path), "--url", server.url, "--json", *map(str, flags)])


def status_reads(server):
    counter = r'requests_total{.*route="GET /admin/policies/{policy.*} (\S+)'
    return sum(map(float, re.findall(counter, server.http.get("/metrics").text)))


def test_each_epoch_sends_every_prompt_in_a_seeded_order(start_server, redis, tmp_path, capsys):
    server, path = start_server(rewards=GRADED), write(tmp_path, numbered(6, truth=[1]))
    for seed in (1, 1, 2):
        flags = ["--epochs=2", "--group-size=3", "--concurrency=1", "--no-pace", f"--seed={seed}"]
        assert drive(server, path, *flags) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["prompts"], result["answers"], result["finished"]) == (12, 36, True)
    records = [decode(RecordBatch, fields[b"batch"]).records[0] for _, fields in redis.xrange(KEYS.records)]
    asked = [json.loads(record.transcript)["request"] for record in records]
    epochs = ["".join(request["prompt"] for request in asked[at : at + 6]) for at in range(0, 36, 6)]
    assert all(sorted(epoch) == list("012345") for epoch in epochs)
    assert epochs[:2] == epochs[2:4] and len(set(epochs)) == 4
    assert len({record.noise_id for record in records}) == 24
    assert asked[0]["metadata"] == {"truth": [1]}


def test_a_busy_server_is_tried_again_and_no_graders_is_warned_of(start_server, tmp_path, capsys):
    server = start_server(max_running=2, max_queue=0)
    assert drive(server, write(tmp_path, numbered(6, max_tokens=20)), "--group-size=2", "--raw") == 0
    assert server.books()["logged"] == 12
    assert "nothing will reward these answers" in capsys.readouterr().err


def test_a_bad_file_sends_nothing_and_a_refused_line_is_named(server, tmp_path, capsys):
    assert drive(server, write(tmp_path, [*numbered(3), {}])) == 2
    assert "line 4" in capsys.readouterr().err and not server.books()["logged"]
    assert drive(server, write(tmp_path, [*numbered(3), {"prompt": "x" * 1000}]), "--group-size=1") == 1
    assert "line 4 is skipped" in capsys.readouterr().err and server.books()["logged"] == 3
    assert drive(server, write(tmp_path, numbered(3)), "--policy=other") == 1
    assert "does not exist" in capsys.readouterr().err


def test_an_api_key_alone_is_enough(start_server, tmp_path, capsys, monkeypatch):
    server, path = start_server(access=Access(api_key="key")), write(tmp_path, numbered(2))
    monkeypatch.setenv("LIVELOOP_API_KEY", "key")
    assert (drive(server, path), drive(server, path, "--policy", POLICY)) == (2, 0)
    assert "sent at full speed" in capsys.readouterr().err


def test_it_stays_two_batches_ahead_and_ctrl_c_ends_it_cleanly(start_server, redis, tmp_path):
    server = start_server(rewards=GRADED, train={"batch_size": 8})
    command = [
        *LIVELOOP,
        "drive",
        write(tmp_path, numbered(50)),
        "--url",
        server.url,
        "--group-size=4",
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: server.books()["logged"] >= 16, "two batches")
            # It reads the status for as long as it holds back, and would have sent more in between.
            reads = status_reads(server)
            wait_for(lambda: status_reads(server) >= reads + 5, "it to look at the backlog again and again")
            assert server.books()["logged"] == 16
            redis.xgroup_create(KEYS.records, GRADERS_GROUP, id="0")
            redis.xreadgroup(GRADERS_GROUP, "test", {KEYS.records: ">"}, count=1, noack=True)
            wait_for(lambda: server.books()["logged"] == 20, "one more")
        finally:
            process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, json.loads(output)["finished"]) == (130, False)
    assert "Traceback" not in errors


def test_the_example_holds_together(capsys):
    assert main(["check", str(EXAMPLE / "liveloop.toml")]) == 0
    correct, prompts = runpy.run_path(EXAMPLE / "rewards.py")["correct"], Dataset(EXAMPLE / "prompts.jsonl")
    for at in range(len(prompts)):
        metadata = prompts[at].options["metadata"]
        texts = [f"{metadata['capital']}.", f"It is {metadata['capital']}.", ""]
        bare, wordy, wrong = (correct({"text": text, "metadata": metadata}) for text in texts)
        assert bare > wordy > wrong


@pytest.mark.long
def test_a_file_and_a_function_teach_a_model_and_a_constant_reward_does_not(folder, tmp_path, capsys):
    def share_of_letters():
        asked = [{"role": "user", "content": "held out"}]
        choices = up.chat(messages=asked, n=128, max_tokens=1, seed=0, metadata={"capture": False})["choices"]
        return sum(choice["message"]["content"].strip()[:1].isalpha() for choice in choices) / len(choices)

    train = {"algorithm": "grpo", "batch_size": 32, "learning_rate": 1e-2, "lora_rank": 4}
    rewards = {"functions.letter.call": f"{FUNCTIONS}:begins_with_a_letter"}
    with Up(tmp_path, folder, train=train, rewards=rewards) as up:
        before = share_of_letters()
        assert drive(up, write(tmp_path, numbered(24, constant=1)), "--seed=0") == 0
        control = wait_until_settled(up)
        assert (control["latest_version"], share_of_letters()) == (0, before)
        assert control["inferences"]["dropped"] == {"no_signal": 192}
        assert drive(up, write(tmp_path, numbered(40)), "--epochs=5", "--seed=0") == 0
        status, after = wait_until_settled(up), share_of_letters()
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    print(f"{before:.2f} to {after:.2f}: {result}")
    assert after > before + 0.25
    assert status["graders"] == {"letter": {"answers": 1792, "failures": 0, "last_failure": None}}
