from liveloop_core.units import now_ms
from tests.serving import POLICY, ok, publish, refusal
from tests.waiting import wait_for


def stored(server):
    return [version["version"] for version in server.versions() if version["stored"]]


def test_what_is_served_pinned_or_next_in_a_rollback_outlives_collection(start_server, probing_scorer, store):
    server = start_server(release={"keep": 2})

    def publish_some(count):
        for _ in range(count):
            publish(server.policy, probing_scorer)
            server.policy.follower.sync()

    publish_some(1)
    server.chat(model=f"{POLICY}@1")
    publish_some(2)
    server.chat(model=f"{POLICY}@1")
    wait_for(lambda: server.status()["replicas"][0]["held"] == [1, 3], "a heartbeat")
    publish_some(4)
    ok(server.act("reload", version=7))
    publish_some(5)
    assert stored(server) == [0, 1, 5, 6, 7, 11, 12]
    assert len(store.names(f"{POLICY}/weights")) == 6
    for response in (
        server.act("reload", version=9),
        server.act("rollback", to=4),
        server.post_chat(model=f"{POLICY}@2"),
    ):
        assert refusal(response, 404)["code"] == "version_collected"
    assert [ok(server.act("rollback"))["version"] for _ in range(4)] == [6, 5, 1, 0]


def test_a_file_that_no_version_names_goes_only_once_it_is_old(server, probing_scorer, store):
    names = [
        f"{now_ms() - 2 * 86_400_000}-old.safetensors",
        f"{now_ms()}-uncommitted.safetensors",
        "notes.txt",
    ]
    for name in names:
        store.write(f"{POLICY}/weights/{name}", b"x")
    publish(server.policy, probing_scorer)
    assert set(names) & set(store.names(f"{POLICY}/weights")) == set(names[1:])


def test_refused_versions_push_out_no_good_one_and_a_rollback_skips_them(start_server, probing_scorer):
    server = start_server(release={"keep": 1})
    for is_good in (True, False, False, False, True):
        publish(server.policy, probing_scorer, lambda manifest: is_good or manifest.probes.add())  # noqa: B023
        server.policy.follower.sync()
    assert stored(server) == [0, 1, 5]
    assert ok(server.act("rollback"))["version"] == 1
