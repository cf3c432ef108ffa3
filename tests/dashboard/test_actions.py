"""The buttons that move a release, and the lists of versions and decisions, in a real browser."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from liveloop_core.redis.lease import TRAINER, Lease
from liveloop_core.versions.decisions import Decision
from tests.dashboard.browsing import HTML, figures_in, overflow_on_a_phone, poll, press, tile
from tests.redis_server import RedisServer
from tests.releases import bandit
from tests.releases.unchanged import publish_unchanged
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def row(page, version):
    return page.locator("#versions li", has=page.get_by_role("link", name=f"v{version}", exact=True))


def confirm(page, verb):
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()


def begin_canary(server):
    bandit.wait_for_canary(publish_unchanged(server.policy), server)


def test_an_action_on_a_canary_is_for_the_version_that_it_names(start_server, visit):
    server = start_server(**bandit.BANDIT, release=bandit.CANARY)
    begin_canary(server)
    page = visit(server, may_fail="/(rollback|promote)$")
    outcome = page.locator("#outcome")
    for stale, verb in ((1, "Reject"), (2, "Promote")):
        press(page, f"{verb} version {stale}")
        ok(server.act("rollback", to=0))  # while the question is open, and the page is none the wiser
        begin_canary(server)
        confirm(page, verb)
        expect(outcome).to_contain_text(f"candidate has changed from version {stale} to version {stale + 1}")
        assert (server.status()["version"], server.status()["trial"]["candidate"]) == (0, stale + 1)
    press(page, "Reject version 3", confirm="Reject")
    expect(page.locator("#trial")).to_contain_text("No canary is running")

    begin_canary(server)
    poll(page)
    press(page, "Promote version 4", confirm="Promote")
    expect(tile(page, "Live version")).to_have_text("4")
    begin_canary(server)
    publish_unchanged(server.policy)
    poll(page)
    expect(row(page, 6)).to_be_visible()
    page.locator("header").get_by_role("button", name="Roll back to version 0").click()
    expect(page.get_by_role("dialog")).to_contain_text("The trial of version 5 ends.")
    confirm(page, "Roll back")
    expect(page.locator("#decisions li").first).to_contain_text(
        re.compile("trial endedv5by admin.*Its canary")
    )
    standings = ["never served", *["rejected"] * 5, "live, pinned"]
    expect(page.locator("#versions .pill")).to_have_text(standings)
    expect(page.get_by_role("button", name="Roll back")).to_have_count(0)
    for version, warning in ((6, "has never been the live version"), (5, "was rejected")):
        press(page, f"Promote version {version}")
        expect(page.get_by_role("dialog").locator(".warn")).to_contain_text(warning)
        confirm(page, "Promote anyway" if version == 5 else "Cancel")
    expect(tile(page, "Live version")).to_have_text("5")


def test_under_auto_a_rollback_stays_and_its_banner_stays_true(start_server, visit):
    server = start_server(**bandit.BANDIT)
    publish_unchanged(server.policy, 2)
    page = visit(server)
    outcome = page.locator("#outcome")
    header = page.locator("header")
    header.get_by_role("button", name="Roll back to version 1").press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    expect(page.get_by_role("checkbox", name="until you press Resume")).to_be_checked()
    publish_unchanged(server.policy, 2)  # the live version moves on while the question is open
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(outcome).to_contain_text("Rolled back to version 1. Version 1 is pinned.")
    publish_unchanged(server.policy)
    poll(page)
    expect(row(page, 5)).to_contain_text("never served")
    expect(header).to_contain_text("pinned to version 1")
    assert set(bandit.pull(server)) == {1} and not overflow_on_a_phone(page)

    ok(server.act("resume"))  # by someone else
    poll(page)
    expect(tile(page, "Live version")).to_have_text("5")
    expect(outcome).not_to_contain_text(re.compile("pinned|live"))

    press(page, "Roll back to version 1")
    page.get_by_role("checkbox").uncheck()
    confirm(page, "Roll back")
    expect(tile(page, "Live version")).to_have_text("1")
    publish_unchanged(server.policy)
    poll(page)
    press(page, "Pin version 6")
    expect(outcome).not_to_contain_text(re.compile("pinned|live"))
    publish_unchanged(server.policy)
    confirm(page, "Pin")
    expect(header).to_contain_text("pinned to version 6")
    press(page, "Resume", confirm="Resume")
    expect(tile(page, "Live version")).to_have_text("7")

    press(page, "Pause training")
    expect(header).to_contain_text("training paused")
    assert server.status()["paused"]
    page.keyboard.press("Enter")  # the same button, which now resumes
    expect(header).not_to_contain_text("training paused")
    assert not server.status()["paused"]


def test_old_versions_and_entries_are_paged_to_and_the_base_is_always_listed(start_server, visit):
    server = start_server(**bandit.BANDIT, release={"keep": 2})
    ok(server.act("reload", version=publish_unchanged(server.policy, 3)))
    changes = {"changes": {"train.loss": {"old": None, "new": HTML}}}
    Decision("config_changed", "trainer", evidence=changes).write(server.policy.client, POLICY, 3)
    publish_unchanged(server.policy, 52)
    for _ in range(100):
        Decision("paused", "admin").write(server.policy.client, POLICY, 3)
    page = visit(server)
    links = page.locator("#versions a")
    expect(links).to_have_text([f"v{version}" for version in (*range(55, 5, -1), 3, 0)])
    expect(row(page, 3)).to_contain_text("live, pinned")
    expect(row(page, 6)).to_contain_text("no longer stored")
    expect(row(page, 6).get_by_role("button")).to_have_count(0)
    expect(row(page, 0).get_by_role("link")).to_have_attribute("href", f"#{POLICY}/versions/0")
    page.get_by_role("button", name="Older versions").press("Enter")
    expect(links).to_have_text([f"v{version}" for version in range(5, -1, -1)])
    expect(page.get_by_role("button", name="Older versions")).to_be_focused()
    press(page, "Newer versions")
    expect(links).to_have_count(52)

    press(page, "Older entries")
    expect(page.locator("#decisions .pill")).to_have_text(["config changed", "pinned"])
    expect(page.locator("#decisions li").first).to_contain_text(f'train.loss from unset to "{HTML}"')
    expect(page.get_by_role("button", name="Older entries")).to_be_disabled()
    assert not overflow_on_a_phone(page)
    press(page, "Newer entries")
    expect(page.locator("#decisions li")).to_have_count(100)


def test_nothing_claims_to_run_while_redis_or_the_server_is_down(start_server, visit, tmp_path):
    claims = re.compile(r"running|alive|\blive\b|canary on|Learning|Training|is pinned")

    def expect_unknown(trouble):
        poll(page)
        expect(page.locator("#trouble")).to_contain_text(trouble)
        expect(tile(page, "Live version")).to_have_text("unknown")
        expect(page.locator("#heading")).to_contain_text("trainer unknown")
        expect(page.locator("#heading .good, #versions .good, #replicas .good")).to_have_count(0)
        assert not claims.findall(page.locator("body").inner_text())

    with RedisServer(tmp_path / "redis") as redis:
        server = start_server(redis.url, **bandit.BANDIT, release=bandit.CANARY)
        begin_canary(server)
        trainer = Lease(server.policy.client, POLICY, replace(TRAINER, lapse_ms=600_000))
        trainer.acquire()
        page = visit(server, may_fail="/admin/")
        expect(page.locator("#heading .good")).to_have_text("trainer running")
        redis.kill()
        expect_unknown(re.compile("Redis fails.*figures below are from"))
        redis.start()
        poll(page)
        expect(page.locator("#trouble")).to_be_empty()
        expect(page.locator("#heading .good")).to_have_text("trainer running")
        server.close()
        expect_unknown("The server does not answer")


def test_a_candidate_at_the_gates_is_shown(start_server, visit):
    server = start_server(**bandit.BANDIT, release={"off_policy": {}})
    bandit.publish(server, lean=1)
    expect(visit(server).locator("#trial")).to_contain_text("at the gatesVersion 1 against version 0")


def test_in_manual_mode_the_newest_version_waits_for_its_button(start_server, visit):
    server = start_server(**bandit.BANDIT, release={"mode": "manual"})
    publish_unchanged(server.policy)
    page = visit(server)
    page.locator("#trial").get_by_role("button", name="Promote version 1").click()
    confirm(page, "Promote anyway")
    expect(tile(page, "Live version")).to_have_text("1")
    ok(server.act("rollback"))
    poll(page)
    expect(row(page, 1)).to_contain_text("rejected")
    expect(page.locator("#trial")).to_contain_text("No new version waits")


def test_a_canary_and_the_holdback_show_their_figures(start_server, visit):
    release = {"mode": "canary", "canary": {"share": 0.4, "min_units": 1000}, "holdback": {"share": 0.3}}
    server = start_server(**bandit.BANDIT, release=release)
    bandit.wait_for_canary(bandit.publish(server, lean=2), server)
    page = visit(server)
    panel = page.locator("#trial")
    expect(panel).to_contain_text("canary on 40%")
    expect(panel).to_contain_text("too few units")
    bandit.pull(server, 300)

    def is_tallied():
        status = server.status()
        held_back = status["holdback"]["units"]
        return sum(held_back.values()) == 300 == sum(status["trial"]["units"].values()) + held_back["base"]

    wait_for(is_tallied, "every unit to be counted")
    poll(page)
    for name in ("trial", "holdback"):
        expect(page.locator(f"#{name} .interval")).to_be_visible()
    status = server.status()
    units = [str(status["trial"]["units"][arm]) for arm in ("candidate", "live")]
    expect(panel.get_by_role("row", name="units").locator("td")).to_have_text(units)
    for arm in ("base", "served"):
        expect(page.get_by_role("row", name=arm)).to_contain_text(str(status["holdback"]["units"][arm]))
    lift = figures_in(page.locator("#holdback .difference b"))
    assert lift == pytest.approx([status["holdback"]["reward"]["difference"]], 0.01)
    assert not overflow_on_a_phone(page)
