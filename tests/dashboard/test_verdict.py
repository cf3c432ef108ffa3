"""The sentence at the top, and the marks of changes on the charts."""

from playwright.sync_api import expect

from liveloop_core.log.events import add_event
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from tests import serving
from tests.dashboard.browsing import HTML, overflow_on_a_phone
from tests.monitoring.test_changes import NEW, OLD
from tests.releases.bandit import decisions
from tests.serving import HELLO, POLICY, ok
from tests.waiting import wait_for

KEYS = Keys(POLICY)


def chat(server, system, liked):
    """The first `liked` of 24 answers get a thumb up."""
    messages = [{"role": "system", "content": system}, *HELLO]
    ids = [server.chat(messages=messages, max_tokens=1)["id"] for _ in range(24)]
    ok(server.http.post("/v1/rewards", json=[{"id": own, "value": at < liked} for at, own in enumerate(ids)]))


def add_point(redis, mean):
    reward = {"mean": mean, "low": mean - 0.1, "high": mean + 0.1, "count": 24, "units": 24}
    change = Change()
    add_event(
        change, KEYS.history, {"time_ms": now_ms(), "outcome": "no_signal", "reward": reward, "kl": mean}
    )
    apply(redis, KEYS, [change])


def test_the_verdict_and_what_has_changed_since(start_server, probing_scorer, redis, visit):
    server = start_server()
    chat(server, OLD, liked=3)
    add_point(redis, 0.1)
    wait_for(lambda: server.status()["verdict"]["units"]["base"] == 24, "the base model's rewards")
    wait_for(lambda: redis.hexists(KEYS.monitoring, "system_prompts"), "the usual prompt")
    server.close()

    server = start_server(aliases=["a"], chat_template_kwargs={HTML: 1})
    wait_for(lambda: decisions(server), "the entry")
    serving.publish(server.policy, probing_scorer)
    server.wait_for_version(1)
    chat(server, NEW, liked=23)
    add_point(redis, 0.9)
    wait_for(lambda: len(server.status()["verdict"]["changed"]) == 2, "both changes")
    assert [entry["action"] for entry in decisions(server)] == ["config_changed"]
    assert b"refund" not in b"".join(redis.hvals(KEYS.monitoring))

    page = visit(server)
    sentence = server.status()["verdict"]["sentence"]
    assert sentence.startswith("Better than the base model: version 1 earns 0.96 against its 0.12")
    expect(page.locator(".verdict")).to_have_text(sentence)
    expect(page.locator("#reward .mark.accent")).to_have_count(2)
    expect(page.locator("#updates .mark.accent")).to_have_count(2)
    expect(page.locator(".changes li")).to_contain_text([HTML, "the system prompt changed"])
    assert overflow_on_a_phone(page) == []

    narrow = """async () => {
      const { chart } = await import(new URL("chart.js", document.querySelector("script[src]").src));
      const series = [{ points: [{ time: 1, value: 1 }] }];
      const draw = (width) => chart({ series, width, height: 99, describe: String });
      return [-17, 0, NaN, 300].map(draw).map(Boolean);
    }"""
    assert page.evaluate(narrow) == [False, False, False, True]
