"""Exploring, reviewing, comparing and conditional actions, alike over REST and gRPC."""

import asyncio
import math
from contextlib import closing
from types import SimpleNamespace

import pytest

from liveloop import AsyncClient, Client, LiveloopError, _paging
from liveloop_cli.main import main
from liveloop_core.versions.store import Store
from liveloop_proto.v1 import admin_pb2 as pb
from liveloop_server.admin_requests import Promote, Reload, Rollback
from liveloop_server.comparing.requests import Changes, Compare
from liveloop_server.explore.query import Query
from liveloop_server.explore.reviewing import ReviewRequest
from liveloop_server.release.conditions import Conditions
from tests.access.helpers import CONTROL, STEP
from tests.client.conftest import Blocking
from tests.redis_server import RedisServer
from tests.rpc.stubs import Stubs, refusal
from tests.serving import ENDLESS, POLICY, Server, publish

REWARDS = [0.5, 0.0, 1.0, 0.25, 0.75]
OWN = {"prompt": "v=2 & é", "row": {"tags": ["é", 1.5]}, "strict": True}
HUGE = 2**70
CUT = "cut \ud83d"


@pytest.fixture(scope="module")
def site(folder, probing_scorer, tmp_path_factory):
    """One server with two versions and five rated chats, and a client of each kind for each transport."""
    home = tmp_path_factory.mktemp("admin")
    store = Store(str(home / "store"))
    with RedisServer(home) as redis, asyncio.Runner() as runner:
        server = Server(folder, redis.url, store, home / "spool.sqlite", grpc=True, others={"arm": CONTROL})
        urls = [server.url, f"grpc://{server.grpc_address}"]
        waiting = [Blocking(runner, AsyncClient(url)) for url in urls]
        with closing(server), Client(urls[0]) as rest, Client(urls[1]) as rpc:
            for _ in range(2):
                publish(server.policy, probing_scorer)
            server.wait_for_version(2)
            ids = []
            for at, reward in enumerate(REWARDS):
                messages = [{"role": "user", "content": f"hello {at}"}]
                metadata = {"task": "odd", **OWN} if at % 2 else {"task": "even"}
                answer = server.chat(messages=messages, user=f"u{at}", metadata=metadata, logit_bias=ENDLESS)
                ids.append(answer["id"])
                rest.reward(answer["id"], reward)
            (step,) = rest.act("arm", [STEP]).steps
            yield SimpleNamespace(
                server=server,
                urls=urls,
                until_ms=server.inference(ids[-1])["created_ms"] + 1,
                clients=[rest, rpc, *waiting],
                ids=ids,
                step=step.id,
            )
            for client in waiting:
                client.aclose()


def alike(site, ask):
    first, *others = map(ask, site.clients)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, [4, 3, 2, 1, 0]),
        ({"limit": 3}, [4, 3, 2]),
        ({"limit": 0}, []),
        ({"sort": "worst"}, [1, 3, 0, 4, 2]),
        ({"sort": "best", "task": "even"}, [2, 4, 0]),
        ({"q": "HELLO 3"}, [3]),
        ({"user": "u2"}, [2]),
        ({"max_reward": 0}, [1]),
        ({"min_reward": 0.75, "version": 2, "fate": "waiting", "since_ms": 0}, [4, 2]),
        ({"metadata": OWN}, [3, 1]),
        *(({name: 0}, []) for name in ("version", "trained_into", "until_ms")),  # a zero is a filter too
        ({"episode_id": "a/b\0"}, []),
        ({"q": "\0%' OR 1"}, []),
    ],
    ids=ascii,
)
def test_a_list_is_filtered_and_paged(site, monkeypatch, filters, expected):
    monkeypatch.setattr(_paging, "PAGE_SIZE", 2)
    asked = {"until_ms": site.until_ms} | filters  # other tests add inferences
    listed = alike(site, lambda client: list(client.inferences(POLICY, **asked)))
    assert [own["id"] for own in listed] == [site.ids[at] for at in expected]


def test_an_empty_page_does_not_end_a_list():
    pager = _paging.Pager(POLICY, 1, {})
    assert pager.take({"inferences": [], "next_cursor": "more"}) == []
    assert pager.has_more
    assert pager.request().fields["cursor"] == "more"


def test_an_inference_opens_and_takes_a_review(site):
    opened = alike(site, lambda client: client.inference(site.ids[1], policy=POLICY))
    assert (opened["messages"][0]["content"], opened["metadata"]) == ("hello 1", OWN)
    assert alike(site, lambda client: client.inference(site.step))["output"] == "action"
    for client in site.clients:
        own = site.server.chat(n=2)["id"]
        reviewed = client.review(own, 0, correction="world\0", feedback="shorter", index=1)
        assert reviewed == site.server.inference(own)
        kept, changed = reviewed["choices"]
        assert kept["review"] is None
        assert [changed[name] for name in ("reward", "correction", "feedback")] == [0, "world\0", "shorter"]
        assert client.review(own, withdraw=True, index=0)["choices"][0]["fate"] == "discarded"
        assert client.review(site.step, 0.5) == site.server.inference(site.step)


def test_versions_are_compared_and_one_is_picked(site):
    def compare(client):
        reply = client.compare(POLICY, "hello", seed=0, temperature=1, max_tokens=3)
        assert client.pick(reply.pop("id"), 1).status == "accepted"
        return reply

    reply = alike(site, compare)
    assert (reply["seed"], [answer["version"] for answer in reply["answers"]]) == (0, [0, 2])
    again = alike(
        site,
        lambda client: client.compare(POLICY, inference_id=site.ids[0], a=1, b=0, max_tokens=2)["answers"],
    )
    assert [answer["version"] for answer in again] == [1, 0]
    changed = alike(site, lambda client: client.changes(POLICY, a=1, b=0))
    assert (changed["a"], changed["b"]) == (1, 0)
    assert set(site.ids) <= {own["id"] for own in changed["inferences"]}


def test_an_action_is_refused_once_the_release_has_changed(site, capsys):
    stale = {"if_live": 0, "if_candidate": 1, "if_pinned": True, "if_standing": "rejected"}
    for client in site.clients:
        for action, *arguments in (("promote", 1), ("reload", 1), ("rollback",), ("resume",)):
            for name, value in stale.items():
                with pytest.raises(LiveloopError) as caught:
                    getattr(client, action)(POLICY, *arguments, **{name: value})
                assert (caught.value.status, caught.value.code, caught.value.param) == (
                    409,
                    "release_changed",
                    name,
                )
    url = ["--url", site.urls[1]]
    assert main(["rollback", POLICY, "--pin", "--if-live", "1", *url]) == 1
    assert "from 1 to 2" in capsys.readouterr().err
    assert main(["rollback", POLICY, "--pin", "--if-live", "2", "--if-candidate", "0", *url]) == 0
    assert capsys.readouterr().out == f"{POLICY}: version 1 (pinned) on 1 replica\n"
    assert not site.clients[1].resume(POLICY, if_pinned=True)["pinned"]
    assert [own["standing"] for own in alike(site, lambda client: client.versions(POLICY))][:2] == [
        "served",
        "live",
    ]
    *_, older, newest = alike(site, lambda client: client.decisions(POLICY))
    assert alike(site, lambda client: client.decisions(POLICY, before=newest["id"], limit=1)) == [older]
    assert alike(site, lambda client: client.history(POLICY, before=newest["id"])) == []
    assert site.clients[0].promote(POLICY, 2, if_live=1)["version"] == 2


def test_the_status_begins_with_the_sentence(site, capsys):
    for url in site.urls:
        assert main(["status", POLICY, "--url", url]) == 0
        sentence = site.server.status()["verdict"]["sentence"]
        assert capsys.readouterr().out.startswith(f"{POLICY}: {sentence}\n")


KNOWN = object()  # stands for the id of an inference
BAD_CALLS = [
    ("inferences", "nobody", {}, 404, "model"),
    ("inferences", POLICY, {"limit": -1}, 400, "limit"),
    ("inferences", POLICY, {"sort": "oldest"}, 400, "sort"),
    ("inferences", POLICY, {"colour": "red"}, 400, "colour"),
    ("inferences", POLICY, {"q": "x" * 257}, 400, "q"),
    ("inferences", POLICY, {"q": CUT}, 400, None),
    ("inferences", POLICY, {"min_reward": math.nan}, 400, "min_reward"),
    ("inferences", POLICY, {"max_reward": math.inf}, 400, "max_reward"),
    ("inferences", POLICY, {"version": HUGE}, 400, "version"),
    ("inferences", POLICY, {"until_ms": 2**63 - 1}, 400, "until_ms"),
    ("inferences", POLICY, {"metadata": {"a=b": "c"}}, 400, "metadata"),
    ("inferences", POLICY, {"metadata": dict.fromkeys("abcdefghi", 1)}, 400, "metadata"),
    ("inference", "\0", {}, 404, "id"),
    ("inference", "../policies", {}, 404, None),
    ("inference", CUT, {}, 400, None),
    ("inference", KNOWN, {"policy": "arm"}, 404, "id"),
    ("inference", KNOWN, {"policy": "a/\0"}, 404, "model"),
    ("inference_content", KNOWN, {}, 404, "id"),
    ("inference_content", KNOWN, {"picture": 0}, 400, "picture"),
    ("inference_content", KNOWN, {"index": HUGE}, 400, "index"),
    ("review", "a/b", {"value": 1}, 404, None),
    ("review", KNOWN, {}, 400, None),
    ("review", KNOWN, {"value": 1, "withdraw": True}, 400, None),
    ("review", KNOWN, {"value": math.nan}, 400, "value"),
    ("review", KNOWN, {"value": 1e300}, 400, "value"),
    ("review", KNOWN, {"value": 1, "index": 5}, 400, "index"),
    ("review", KNOWN, {"value": 1, "index": -1}, 400, "index"),
    ("review", KNOWN, {"correction": CUT}, 400, None),
    ("compare", POLICY, {}, 400, None),
    ("compare", "arm", {"prompt": "hello"}, 400, "policy"),
    ("compare", POLICY, {"prompt": CUT}, 400, None),
    ("compare", POLICY, {"prompt": "hello", "b": 0}, 400, "b"),
    ("compare", POLICY, {"prompt": "hello", "b": 2**32 - 1}, 404, None),
    ("compare", POLICY, {"prompt": "hello", "seed": HUGE}, 400, "seed"),
    ("compare", POLICY, {"prompt": "hello", "max_tokens": 0}, 400, "max_tokens"),
    ("compare", POLICY, {"prompt": "hello", "temperature": math.nan}, 400, "temperature"),
    ("compare", POLICY, {"prompt": "hello", "input_reference": b"no picture"}, 400, "input_reference"),
    ("compare", POLICY, {"prompt": "hello " * 5000}, 400, None),
    ("compare", POLICY, {"inference_id": "a/b\0"}, 404, "inference_id"),
    ("changes", POLICY, {"a": -1}, 400, "a"),
    ("changes", POLICY, {"a": 9}, 404, None),
    ("resume", POLICY, {"if_live": HUGE}, 400, "if_live"),
    ("promote", POLICY, {"if_standing": "\0"}, 400, "if_standing"),
    ("decisions", POLICY, {"before": "9" * 19 + "-\0"}, 400, "before"),
    ("decisions", POLICY, {"before": "1", "after": "1"}, 400, None),
]


@pytest.mark.parametrize(
    ("method", "subject", "options", "status", "param"),
    BAD_CALLS,
    ids=lambda own: "id" if own is KNOWN else ascii(own)[:40],
)
def test_bad_input_is_refused_by_name(site, method, subject, options, status, param):
    for client in site.clients[:2]:
        with pytest.raises(LiveloopError) as caught:
            list(getattr(client, method)(site.ids[0] if subject is KNOWN else subject, **options))
        assert caught.value.status == status, caught.value
        assert param in (None, caught.value.param), caught.value


def test_a_cursor_is_good_only_for_its_own_list(site):
    def get(**query):
        return site.server.http.get(f"/admin/policies/{POLICY}/inferences", params=query)

    good = get(limit=1).json()["next_cursor"]
    stubs = Stubs(site.server.grpc_address)
    with stubs.channel:
        for query in (
            {"cursor": good, "sort": "best"},
            *({"cursor": bad} for bad in (good[:-4], "é\0", "e30", "x" * 2000)),
        ):
            reply = get(**query)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "cursor")
            status, _, param, _ = refusal(
                stubs.admin.ListInferences, pb.ListInferencesRequest(policy=POLICY, **query)
            )
            assert (status, param) == ("INVALID_ARGUMENT", "cursor")


def test_no_admin_route_opens_to_a_page_of_another_site(site):
    """tests/access/test_keys.py tries the keys on each route, and on each method."""
    paths = site.server.http.get("/openapi.json").json()["paths"]
    routes = [(verb, path) for path in paths if path.startswith("/admin") for verb in paths[path]]
    assert ("post", "/admin/inferences/{id}/review") in routes
    for verb, path in routes:
        for headers in ({"origin": "https://site.example"}, {"sec-fetch-site": "cross-site"}):
            assert site.server.http.request(verb, path, headers=headers).status_code == 403, path


@pytest.mark.parametrize(
    ("checked", "message"),
    [
        (Query, pb.ListInferencesRequest),
        (ReviewRequest, pb.ReviewInferenceRequest),
        (Compare, pb.CompareRequest),
        (Changes, pb.ListChangesRequest),
        (Promote, pb.PromoteRequest),
        (Reload, pb.ReloadRequest),
        (Rollback, pb.RollbackRequest),
        (Conditions, pb.ResumeRequest),
    ],
)
def test_every_field_of_a_request_has_its_like(checked, message):
    assert set(checked.model_fields) <= set(message.DESCRIPTOR.fields_by_name)
