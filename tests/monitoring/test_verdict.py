"""The sentence on how the live version stands against the base model."""

import shlex
from collections import Counter

import pytest

from liveloop_cli.main import _parser
from liveloop_core.config import parse_config
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import describe_lift
from liveloop_core.gates.decline.samples import Observation
from liveloop_core.gates.decline.watch import Watch
from liveloop_core.gates.lift.earnings import Earnings
from liveloop_core.log.ledger import Books
from liveloop_core.monitoring.changes import Changes
from liveloop_proto.v1.version_pb2 import Manifest, Release
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.launch import Launch
from liveloop_server.monitoring.verdict import judge
from tests.monitoring.test_lift import earn
from tests.releases.bandit import BANDIT, act, play, publish, pull
from tests.releases.test_one_sided import TRAIN, click, train_on_clicks
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def judged(earnings, live, tally=None, changed=None, release_state=(), **settings):
    config = parse_config({"policies": {"p": {"kind": "language", "model": "m"} | settings}}).policies["p"]
    books = Books(Counter())
    evidence = Evidence(
        config, books, books, Release(version=live, **dict(release_state)), [], True, None, None, policy="p"
    )
    return judge(evidence, earnings, tally, Changes(latest_ms=changed or {}))


def thumbs(base, later, of_base=40, of_each=32, versions=8, group=None):
    earnings = earn(Earnings(), 0, base, of_base, group)
    for version in range(1, versions + 1):
        earn(earnings, version, later, of_each, group)
    return earnings


def test_a_gain_in_words_and_in_numbers():
    verdict = judged(thumbs(0.4, 0.75), 9)
    assert verdict.sentence == (
        "Better than the base model: versions 5 to 8 together earn 0.75 against its 0.40, a difference of "
        f"+0.35 (95% interval {verdict.reward['low']:+.2f} to {verdict.reward['high']:+.2f}). "
        "This is before and after, so other traffic could explain it."
    )
    assert (verdict.outcome, verdict.method, verdict.versions) == ("better", "before_after", [5, 8])
    assert verdict.units == {"served": 128, "base": 40}


@pytest.mark.parametrize(
    ("earnings", "live", "outcome", "parts"),
    [
        (Earnings(), 0, "base", ["The base model is live: it has no rewards yet."]),
        (thumbs(0.4, 0, versions=0), 0, "base", ["it earns 0.4 over 40 rewards"]),
        (thumbs(0.75, 0.25), 8, "worse", ["Worse than the base model"]),
        (thumbs(0.4, 0.8, of_each=5, versions=1), 1, "unknown", ["version 1 needs about 15 more rewards"]),
        (
            thumbs(0.5, 0.75, versions=1),
            2,
            "undecided",
            ["version 1, which 2 comes from", "rewards will tell"],
        ),
        (
            thumbs(0.5, 0.5),
            8,
            "undecided",
            ["No clear", "40 rewards, only a difference above 0.23", "reload p 0"],
        ),
        (thumbs(0.5, 0.9, of_base=2), 8, "unknown", ["has 2 rewards", "reload p 0", "holdback.share = 0.1"]),
        (thumbs(0.5, 0.9, of_base=6), 8, "undecided", ["95% interval", "for 200 rewards", "reload p 0"]),
        (thumbs(1, 1), 8, "unknown", ["have earned 1 nearly every time"]),
        (thumbs(0.3, 0.9, group=7), 8, "better", ["All of the feedback is one user's."]),
        (earn(thumbs(0.5, 0.5), 8, 1, 900, group=3), 8, "undecided", ["One user gave much of the feedback"]),
    ],
)
def test_what_is_said_where_there_is_no_plain_gain(earnings, live, outcome, parts):
    verdict = judged(earnings, live)
    assert verdict.outcome == outcome
    assert all(part in verdict.sentence for part in parts), verdict.sentence


def test_it_says_what_has_changed_since():
    changed = dict.fromkeys(("config", "system_prompt"), 10**12)
    verdict = judged(thumbs(0.4, 0.75), 8, changed=changed)
    assert verdict.sentence.endswith(
        "before and after, and the config and the system prompt have changed since."
    )


def test_only_what_can_work_is_offered():
    few = thumbs(0.5, 0.9, of_base=6)
    assert "holdback" not in judged(few, 8, train={"lora_rank": 0}).sentence
    assert "holdback" not in judged(thumbs(0.5, 0.9, of_base=6, group=1), 8).sentence
    assert (
        "`liveloop resume p` and `liveloop promote p 8`"
        in judged(few, 8, release={"mode": "manual"}).sentence
    )


def test_the_way_back_from_the_base_model_keeps_a_pin_a_pause_and_a_rest():
    def advice(**state):
        return judged(thumbs(0.5, 0.9, of_base=6), 8, release_state=state).sentence

    assert "and then run `liveloop reload p 8`;" in advice(pinned=True)
    assert "and then run `liveloop resume p` and `liveloop pause p`;" in advice(paused=True)
    assert "resume" not in advice(held=True)


@pytest.mark.parametrize("head", [5, 7])
def test_the_watch_takes_no_late_reward_of_the_pinned_base_model_for_a_fall(head):
    watch = Watch()
    watch.follow(Release(version=5), 0)
    for at in range(300):
        watch.observe(Observation(float(at % 10 > 0), at % 31, 5, at), at)
    watch.follow(Release(version=0, pinned=True, good=[5]), 2000)
    watch.follow(Release(version=head, good=[5]), 2250)
    late = [Observation(float(at % 10 == 0), at % 31, 0, 1000 + at) for at in range(200)]
    assert not any(watch.observe(seen, 3000) for seen in late)
    assert (watch.rewards, watch.good.version) == (300, 5)


def tally_of(served, base, units, number=8):
    tally = Tally.begin(number, 0)
    for at in range(units):
        for is_served, liked in ((True, served), (False, base)):
            tally.add(is_served, at, {"reward": float(int((at + 1) * liked) - int(at * liked))})
    return tally


def test_a_holdback_overrules_before_and_after_once_it_has_enough():
    settings = {"release": {"holdback": {"share": 0.1}}}
    rosy = thumbs(0.4, 0.75)
    assert judged(rosy, 8, tally_of(0.3, 0.7, 10), **settings).method == "before_after"
    verdict = judged(rosy, 8, tally_of(0.3, 0.7, 100), **settings)
    assert (verdict.outcome, verdict.method) == (
        "worse",
        "holdback",
    ) and "random holdback" in verdict.sentence

    more = judged(rosy, 8, tally_of(0.6, 0.5, 100), **settings).more
    outcomes = [
        judged(rosy, 8, tally_of(0.6, 0.5, 100 + int(share * more / 2)), **settings) for share in (0.8, 1.05)
    ]
    assert [verdict.outcome for verdict in outcomes] == ["undecided", "better"]


def test_the_last_period_speaks_until_its_versions_are_undone():
    settings = {"release": {"holdback": {"share": 0.1}}}
    earnings = thumbs(0.5, 0.5)
    tally = Tally.begin(8, 0)
    canary = (
        parse_config({"policies": {"p": {"kind": "language", "model": "m"}}}).policies["p"].release.canary
    )
    tally.before = describe_lift(tally_of(0.2, 0.7, 100), canary) | {"version": 8}
    assert "in the last period" in judged(earnings, 8, tally, **settings).sentence
    earnings.follow([Manifest(version=9, parent=3)])
    assert [judged(earnings, live, tally, **settings).method for live in (3, 9)] == ["before_after"] * 2


def verdict_once(server, condition):
    return wait_for(lambda: condition(verdict := server.status()["verdict"]) and verdict, "the verdict")


def run_here(command):
    """Through the real parser and the real command, without a process."""
    from liveloop_cli import admin

    arguments = _parser().parse_args(shlex.split(command)[1:])
    getattr(admin, arguments.run[1])(arguments)


def test_a_server_follows_its_own_advice_and_keeps_the_verdict_across_a_restart(start_server, capsys):
    server = start_server(**BANDIT)
    server.policy.sampler.noise.manual_seed(0)
    server.policy.launch = Launch(url=server.url)
    server.wait_for_version(good := publish(server, lean=9))
    pull(server, 64)
    sentence = server.status()["verdict"]["sentence"]
    assert sentence.startswith("Cannot tell whether version 1 is better: the base model has 0 rewards")
    reload, resume = sentence.split("`")[1:4:2]
    run_here(reload)
    pull(server, 64)
    run_here(resume)
    server.wait_for_version(publish(server, lean=-9))
    pull(server, 64)
    verdict_once(server, lambda verdict: verdict["outcome"] == "worse" and verdict["versions"] == [2, 2])

    ok(server.act("rollback", to=good))
    before = server.status()["verdict"]
    assert (before["outcome"], before["versions"], before["reward"]["served"]) == ("better", [1, 1], 1)
    server.close()
    server = start_server(**BANDIT)
    assert server.status()["verdict"] == before
    run_here(f"liveloop status --url {server.url}")
    assert before["sentence"] in capsys.readouterr().out


@pytest.mark.long
def test_episodes_are_compared_by_their_returns(start_server):
    server = start_server(**BANDIT)
    play([server], 64)
    server.wait_for_version(publish(server, lean=9))
    play([server], 64)
    verdict = verdict_once(server, lambda verdict: verdict["units"] == {"served": 64, "base": 64})
    assert verdict["outcome"] == "better" and verdict["reward"]["served"] == 2


@pytest.mark.long
def test_with_clicks_alone_the_base_models_rate_is_read_back_from_the_log(start_server):
    server = start_server(**BANDIT, train=TRAIN)
    act(server, [{"observation": [0, 0, 0]}])
    train_on_clicks(server)
    server.wait_for_version(publish(server, lean=9))
    verdict = verdict_once(server, lambda verdict: click(server) and verdict["outcome"] == "better")
    assert 0.3 < verdict["reward"]["base"] < 0.7 and "unrated steps count as 0" in verdict["sentence"]
    assert server.status()["policy"] == POLICY
