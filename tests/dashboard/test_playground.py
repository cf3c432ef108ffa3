"""The playground's thumbs show what the server holds, and nothing typed is lost."""

from playwright.sync_api import expect

from liveloop_core.redis.keys import Keys
from tests.dashboard.browsing import poll, press, tile
from tests.redis_server import RedisServer
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def ask(page, tokens=4):
    page.locator("#playground").get_by_text("Options").click()
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Message").fill("hello")
    press(page, "Send")


def expect_thumbs(page, up, down):
    expect(page.get_by_label("Good answer")).to_have_attribute("aria-pressed", up)
    expect(page.get_by_label("Bad answer")).to_have_attribute("aria-pressed", down)


def rewards(server):
    (listed,) = ok(server.http.get(f"/admin/policies/{POLICY}/inferences"))["inferences"]
    return server.inference(listed["id"])["choices"][0]["rewards"]


def test_a_refused_message_stays_and_each_name_has_its_own_thumb_which_counts_once(server, visit):
    page = visit(server, may_fail="/chat/completions$")
    ask(page, tokens=0)
    expect(page.locator(".turn .error")).to_contain_text("tokens")
    expect(page.get_by_label("Message")).to_have_value("hello")
    page.get_by_label("Most tokens").fill("4")
    press(page, "Send")
    press(page, "Good answer")
    press(page, "Bad answer")
    expect_thumbs(page, "false", "true")
    page.get_by_label("Reward name").fill("tone")
    expect_thumbs(page, "false", "false")
    press(page, "Good answer")
    expect_thumbs(page, "true", "false")
    page.get_by_label("Reward name").fill("reward")
    expect_thumbs(page, "false", "true")
    assert rewards(server) == {"reward": 0, "tone": 1}
    expect(tile(page, "Rewards")).to_have_text("2")


def test_weighted_names_are_offered_and_a_spooled_thumb_is_lit_only_if_it_counts(
    start_server, visit, tmp_path
):
    with RedisServer(tmp_path / "redis") as redis:
        weights = {"length": 1.0, "helpful": 1.0, "polite": 0.5}
        graders = {"length": {"call": "builtins:len"}}
        server = start_server(redis.url, rewards={"weights": weights, "functions": graders})
        page = visit(server, may_fail="/admin/|/rewards$")
        ask(page)
        names = page.get_by_label("Reward name")
        expect(names.locator("option")).to_have_text(["helpful", "polite"])

        def spool(thumb):
            redis.kill()
            press(page, thumb)
            expect(page.get_by_label(thumb)).to_have_attribute("aria-pressed", "mixed")
            expect(page.locator(".thumbs")).to_contain_text("Not counted yet")

        def recover():
            redis.start()
            wait_for(lambda: not server.service.outbox.trouble(), "Redis to be back")
            poll(page)

        names.select_option("polite")
        spool("Good answer")
        recover()
        expect_thumbs(page, "true", "false")
        assert rewards(server) == {"polite": 1}

        names.select_option("helpful")
        (listed,) = ok(server.http.get(f"/admin/policies/{POLICY}/inferences"))["inferences"]
        server.policy.client.hset(Keys(POLICY).inference(listed["id"]), "closed", 1)  # as a deletion does
        spool("Bad answer")
        recover()
        expect(page.locator(".thumbs .error")).to_contain_text("That did not count")
        expect_thumbs(page, "false", "false")
        page.close()
        server.close()
