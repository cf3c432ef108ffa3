"""Changes of the config and of the system prompt: each is marked once, and nothing else is."""

import json
import random
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from liveloop_core.config import parse_config
from liveloop_core.errors import UnknownFormat
from liveloop_core.gates.lift.before_and_after import measure
from liveloop_core.gates.lift.earnings import Earnings
from liveloop_core.log.events import read_events
from liveloop_core.monitoring.changes import Changes
from liveloop_core.monitoring.config_changes import announce_replica, report_servers, report_trainer
from liveloop_core.monitoring.prompt_changes import Prompt, PromptWatch
from liveloop_core.monitoring.prompt_parts import read_parts, system_prompt_parts
from liveloop_core.monitoring.stored import read_field
from liveloop_core.monitoring.trail import Trail
from liveloop_core.redis.keys import Keys
from tests import serving
from tests.core.helpers import KEYS, POLICY
from tests.serving import HELLO, ok
from tests.waiting import wait_for

STORED = Path(__file__).parent / "golden" / "monitoring.json"
OLD = "You are the help desk of a bank. Answer in at most 50 words.\nNever promise a refund."
NEW = OLD.replace("50", "80")
DAY_MS = 86_400_000


def config(**settings):
    return parse_config({"policies": {"p": {"kind": "language", "model": "m"} | settings}}).policies["p"]


def rate(value, **settings):
    return config(train={"learning_rate": value}, **settings)


def fleet(redis, **configs):
    """These replicas are live, and the one that decides looks at them twice."""
    for name, own in configs.items():
        announce_replica(redis, POLICY, name, own)
    for _ in range(2):
        report_servers(redis, POLICY, configs, 3)


def entries(redis):
    return read_events(redis, KEYS.decisions, 100)


def test_a_rolling_restart_is_entered_once_when_it_is_complete(redis):
    old, new = rate(1e-4), rate(2e-4)
    fleet(redis, a=old, b=old)
    fleet(redis, c=old, d=old)
    for live in ({"d": old, "e": new}, {"d": old}, {"d": old, "f": new}):
        fleet(redis, **live)
    report_servers(redis, POLICY, ["f", "of an earlier release"], 3)
    assert not entries(redis)
    for live in ({"f": new, "g": new}, {"g": new, "h": old}, {"i": new}):
        fleet(redis, **live)
    (entry,) = entries(redis)
    assert entry["text"] == "assistant config changed (servers): train.learning_rate from 0.0001 to 0.0002"
    assert entry["evidence"] == {"changes": {"train.learning_rate": {"old": 1e-4, "new": 2e-4}}}
    (change,) = Changes.read(redis, POLICY).listed
    assert (change["what"], change["keys"]) == ("config", ["train.learning_rate"])
    assert [name for name in redis.hkeys(KEYS.monitoring) if b"replica" in name] == [b"replica:i"]


def test_a_trainer_with_a_file_of_its_own_is_entered_once_too(redis):
    fleet(redis, a=rate(1e-4))
    report_trainer(redis, POLICY, rate(1e-4), 3)
    for name in "bcd":
        report_trainer(redis, POLICY, rate(2e-4), 3)
        fleet(redis, **{name: rate(1e-4)})
    fleet(redis, e=rate(2e-4))
    assert [entry["by"] for entry in entries(redis)] == ["trainer"]


def test_replicas_that_differ_for_good_do_not_hide_another_change(redis):
    fleet(redis, a=rate(1e-4, max_running=8, device="cuda:0"), b=rate(1e-4, max_running=16, device="cuda:1"))
    fleet(redis, c=rate(2e-4, max_running=16, device="cuda:1"), d=rate(2e-4, max_running=8, device="cuda:1"))
    assert [list(entry["evidence"]["changes"]) for entry in entries(redis)] == [["train.learning_rate"]]


def test_no_secret_is_stored_and_a_change_of_one_is_still_seen(redis):
    def secretive(secret):
        judge = {"url": f"https://judge.example/v1?auth={secret}", "model": "j", "rubric": secret * 40}
        judge["request"] = {"headers": {"x-auth": secret}, "temperature": 0.5}
        gateway = {"url": f"https://judge.example/{secret * 3}/v1", "model": "j", "rubric": "Rate it."}
        return config(
            model=f"s3://me:{secret}@b/m?code={secret}",
            vllm={"hf_token": secret},
            rewards={"judges": {"j": judge, "k": gateway}},
        )

    fleet(redis, a=config())
    fleet(redis, b=secretive("hunter2"))
    fleet(redis, c=secretive("hunter3"))
    assert "hunter" not in json.dumps(entries(redis)) + str(redis.hgetall(KEYS.monitoring))
    first, second = (entry["evidence"]["changes"] for entry in entries(redis))
    assert first["rewards.judges.j.url"] == {"old": None, "new": "https://judge.example/v1"}
    assert second["rewards.judges.k.url"]["new"] == "https://judge.example/***/v1"
    assert first["rewards.judges.j.request.temperature"]["new"] == 0.5
    assert second["vllm.hf_token"] == {"old": "***", "new": "***"}
    assert "rewards" in Changes.read(redis, POLICY).latest_ms


def marks(requests, step_ms=1000):
    """Each is a system prompt, or that with a user and a task. Returns the positions that are marked."""
    watch = PromptWatch({})
    found = []
    for at, request in enumerate(requests):
        text, user, task = (request, None, "") if isinstance(request, str) else request
        parts = read_parts(system_prompt_parts([{"role": "system", "content": text}] if text else []))
        found.append(watch.observe(task, Prompt(parts, user, 10 * DAY_MS + at * step_ms)))
    return [(time_ms - 10 * DAY_MS) // step_ms for time_ms in found if time_ms is not None]


LONG = " ".join(f"Rule {'x' * at} holds." for at in range(300))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD, NEW),
        (OLD, "Be brief."),
        (OLD, f"{OLD} Be kind."),
        (f"{OLD} Be kind.", OLD),
        ("", OLD),
        (OLD, ""),
        (LONG, LONG.replace("Rule xxx holds", "Rule xxx fails")),
    ],
    ids=range(7),
)
def test_a_changed_system_prompt_is_marked_where_it_changed(old, new):
    assert marks([old] * 20 + [new] * 20) == [20]


def test_going_back_is_a_change_too():
    assert marks([OLD] * 30 + [NEW] * 30 + [OLD] * 30) == [30, 60]


def test_a_gradual_rollout_among_other_traffic_is_one_mark():
    chance = random.Random(0)
    main = (NEW if chance.random() < (at - 200) / 400 else OLD for at in range(1000))
    assert len(marks(text if chance.random() < 0.9 else "Write a title." for text in main)) == 1


def test_lines_about_each_user_are_no_change_and_hide_none():
    chance = random.Random(0)
    visits = [user for user in chance.choices(range(32), k=120) for _ in range(chance.choice([1, 2, 3, 30]))]

    def asked(text):
        return [
            (f"{text}\nThe customer is {'ab' * user}. They live in {'c' * user}.", user, "")
            for user in visits
        ]

    assert marks(asked(OLD)) == []
    assert len(marks(asked(OLD) + asked(NEW))) == 1
    assert marks((f"Talk to {'ab' * user}", user, "") for user in visits) == []


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d", "%A", "%B %d", "%d %b", "%d.%m.%y", "%Y年%m月%d日", "%H:%M", "%d. Mai %Y"]
)
def test_the_date_is_no_change(spelling):
    days = (datetime(2030, 1, 29) + timedelta(days=at // 20, hours=at // 20) for at in range(120))
    assert marks(f"{OLD} Today is {day.strftime(spelling)}." for day in days) == []


def test_whatever_else_is_replaced_every_day_is_marked_three_times_and_a_real_change_still_is():
    texts = [f"{OLD} Recommend the {'a' * (at // 40)} card." for at in range(600)]
    assert marks(texts, DAY_MS // 40) == [40, 80, 120]
    texts[420:] = [text.replace(OLD, NEW) for text in texts[420:]]
    assert 420 in marks(texts, DAY_MS // 40)


def test_a_prompt_for_each_task():
    chance = random.Random(0)
    bursts = [task for task in chance.choices(range(12), k=100) for _ in range(chance.choice([1, 5, 25]))]

    def asked(text, is_labelled):
        return [(f"{text} Do {'t' * task}.", None, str(task) * is_labelled) for task in bursts]

    assert marks(asked(OLD, True)) == []
    assert len(marks(asked(OLD, True) + asked(NEW, True))) == 1
    # With no labels, a prompt's first long run looks like a change.
    unlabelled = marks(asked(OLD, False) * 2)
    assert len(unlabelled) <= 3 and unlabelled[-1] < len(bursts)
    assert marks(f"Do {'t' * chance.randrange(3)}." for _ in range(1000)) == []


def parts_of(text):
    return read_parts(system_prompt_parts([{"role": "system", "content": text}]))


def test_a_sentence_that_varies_leaves_the_parts_of_the_others_as_they_are():
    shared = " ".join(f"Rule {'x' * at} holds." for at in range(60))
    assert all(parts_of(shared) < parts_of(f"{shared} Do {'t' * task}.") for task in range(12))


def test_no_digest_of_one_users_own_lines_is_stored():
    own = "Her PIN is 4821."
    for turns in (4, 16):
        watch = PromptWatch({})
        for at in range(16):
            watch.observe("", Prompt(parts_of(f"{OLD} {own}" if at < turns else OLD), max(at, turns), 0))
        habits = watch.encode()["habits"].values()
        assert {part for habit in habits for part in habit.usual + habit.came} == (
            parts_of(OLD) if turns == 4 else set()
        )


def test_a_deletion_takes_an_episodes_lines_from_redis_and_from_the_running_watch(start_server, redis):
    server = start_server()

    def chat(system, **more):
        for _ in range(16):
            server.chat(messages=[{"role": "system", "content": system}, *HELLO], max_tokens=1, **more)

    def stored():
        habits = (read_field(redis, Keys(serving.POLICY), "system_prompts") or {}).get("habits", {})
        return {part for habit in habits.values() for part in habit["usual"] + habit["came"] + habit["went"]}

    chat(f"{OLD} Her PIN is 4821.", metadata={"episode_id": "hers"})
    wait_for(lambda: stored() > parts_of(OLD), "the usual parts")
    ok(server.act("delete", episode_id="hers"))
    assert not stored()
    wait_for(lambda: chat(OLD) or stored(), "the usual parts")
    assert stored() == parts_of(OLD)


def test_what_was_stored_still_opens(redis):
    fields = json.loads(STORED.read_text())
    for name, value in fields.items():
        redis.hset(KEYS.monitoring, name, json.dumps(value))
    changes = Changes.read(redis, POLICY)
    assert [change["what"] for change in changes.listed] == ["config", "system_prompt"]
    lift = measure(Earnings.read(redis, POLICY), 1, changes.latest_ms)
    assert lift.interval.low > 0 and lift.changed == ["config", "system_prompt"]
    assert Trail.read(redis, POLICY).marks[-1].counts["logged"] > 0

    watch = PromptWatch.decode(read_field(redis, KEYS, "system_prompts"))
    assert not any(watch.observe("", Prompt(parts_of(NEW), None, 1)) for _ in range(20))
    fleet(redis, a=rate(3e-4))
    assert entries(redis)[0]["evidence"]["changes"]["train.learning_rate"] == {"old": 2e-4, "new": 3e-4}

    redis.hset(KEYS.monitoring, "changes", json.dumps(fields["changes"] | {"format": 2}))
    with pytest.raises(UnknownFormat):
        Changes.read(redis, POLICY)
