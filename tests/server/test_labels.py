"""Label headers, rewards by a request's name, and feedback in words and characters, through real sockets."""

import json
from contextlib import closing

import grpc
import pytest

from liveloop import Client, Named
from liveloop_core.errors import InvalidRequest
from liveloop_core.graders.grades import MAX_TEXT_CHARACTERS
from liveloop_core.versions.store import Store
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_proto.v1.inference_pb2_grpc import InferenceStub
from liveloop_server.label_headers import LabelHeaders
from tests.diffusion.pipelines import PROMPT, build, table
from tests.redis_server import RedisServer
from tests.serving import ENDLESS, HELLO, POLICY, Server, ok, refusal
from tests.waiting import wait_for

LABELS = {"X-Liveloop-Episode": "épisode 1", "X-Liveloop-User": "李雷", "X-Liveloop-Task": "a:{b}"}
HEADERS = {name: value.encode() for name, value in LABELS.items()}
ROUTES = {
    "chat/completions": {"model": POLICY, "messages": HELLO, "max_tokens": 2},
    "completions": {"model": POLICY, "prompt": "hello", "max_tokens": 2},
    "responses": {"model": POLICY, "input": "hello", "max_output_tokens": 16},
    "messages": {"model": POLICY, "messages": HELLO, "max_tokens": 2},
    "images/generations": {"model": "painter", "prompt": PROMPT},
}


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def replicas(folder, own_redis, tmp_path_factory):
    """Two, each with a spool of its own."""
    root = tmp_path_factory.mktemp("labels")
    common = (folder, own_redis.url, Store(str(root / "store")))
    others = {"painter": table(build("flux", root / "flux"))}
    with (
        closing(Server(*common, root / "first.sqlite", others=others, grpc=True)) as first,
        closing(Server(*common, root / "second.sqlite")) as second,
    ):
        yield first, second


@pytest.fixture
def server(replicas):
    return replicas[0]


@pytest.fixture
def name(request):
    return f"é {request.node.name}"


def post(server, headers, route="chat/completions", **fields):
    return server.http.post(f"/v1/{route}", json=ROUTES[route] | fields, headers=headers)


def labels_of(server, inference_id):
    logged = server.inference(inference_id)
    return [logged["episode_id"], logged["user"], logged["task"]]


def choices_of(server, inference_id, field="reward"):
    return [choice[field] for choice in server.inference(inference_id)["choices"]]


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_takes_the_headers_and_a_name(server, route, name):
    answer = ok(post(server, HEADERS, route, request_id=name))["id"]
    assert labels_of(server, answer) == list(LABELS.values())
    assert ok(server.reward(policy=ROUTES[route]["model"], request_id=name, value=3))["status"] == "accepted"
    assert (choices_of(server, answer), server.inference(answer)["request_id"]) == ([3], name)


def test_grpc_takes_them_as_metadata(server):
    metadata = [("x-liveloop-task", "a:{b}"), ("x-request-id", "from-grpc")]
    metadata += [(f"{name.lower()}-bin", HEADERS[name]) for name in list(HEADERS)[:2]]
    request = pb.CompletionRequest(model=POLICY, prompt="hello", max_tokens=2)
    with grpc.insecure_channel(server.grpc_address) as channel:
        answer = InferenceStub(channel).Complete(request, metadata=metadata).id
        request.safety_identifier = "another"
        with pytest.raises(grpc.RpcError, match="differ"):
            InferenceStub(channel).Complete(request, metadata=metadata)
    ok(server.reward(policy=POLICY, request_id="from-grpc", value=1))
    assert (labels_of(server, answer), choices_of(server, answer)) == (list(LABELS.values()), [1])


@pytest.mark.parametrize(
    "fields",
    [{"user": "b"}, {"safety_identifier": "b"}, {"metadata": {"episode_id": 7}}, {"metadata": {"task": "b"}}],
)
def test_a_body_that_contradicts_a_header_is_refused(server, fields):
    assert "differ" in refusal(post(server, HEADERS, **fields), 400)["message"]


def test_a_body_may_repeat_a_header_and_end_its_episode(server):
    metadata = {"episode_end": "true", "task": "a:{b}"}
    answer = ok(post(server, HEADERS, user="李雷", metadata=metadata))["id"]
    assert labels_of(server, answer) == list(LABELS.values())
    assert server.inference(answer)["episode_end"] == "terminated"


def test_headers_are_read_as_clients_send_them():
    user = b"x-liveloop-user"
    assert LabelHeaders.read([(user, "Zoë".encode())] * 2).user == "Zoë"
    assert LabelHeaders.read([(b"x-request-id", "Zoë".encode("latin-1"))]) == LabelHeaders()
    with pytest.raises(InvalidRequest, match="X-Liveloop-User must be in UTF-8"):
        LabelHeaders.read([(user, "Zoë".encode("latin-1"))])
    assert LabelHeaders.read([(user, b""), (b"x-request-id", b"x" * 257)]) == LabelHeaders()
    for bad in ([(user, b"a"), (user, b"b")], [(user, b"x" * 257)], [(b"x-liveloop-capture", b"no")]):
        with pytest.raises(InvalidRequest, match="X-Liveloop-"):
            LabelHeaders.read(bad)


def test_a_proxys_request_id_names_only_what_has_no_name(server, name):
    own = ok(post(server, {"X-Request-Id": "by-proxy"}, request_id=name))["id"]
    assert ok(server.reward(policy=POLICY, request_id="by-proxy", value=0))["reason"] == "unknown_request"
    other = ok(post(server, {"X-Request-Id": "by-proxy"}))["id"]
    ok(server.reward(policy=POLICY, request_id="by-proxy", value=1))
    assert (choices_of(server, own), choices_of(server, other)) == ([None], [1])


def test_a_name_takes_every_kind_of_feedback_on_another_replica(replicas, name):
    answering, rating = replicas
    answer = answering.chat(n=3, request_id=name)["id"]
    items = [
        ({"chosen": 2, "shown": [1, 2]}, None),
        ({"correction": "hi", "index": 1}, None),
        ({"feedback": "rude", "index": 2}, None),
        ({"correction": "hi"}, "missing_index"),
        ({"accepted_chars": 1}, "missing_index"),
        ({"value": 1, "index": 3}, "unknown_index"),
    ]
    body = [{"policy": POLICY, "request_id": name} | item for item, _ in items]
    receipts = ok(rating.http.post("/v1/rewards", json=body))
    assert [receipt["reason"] for receipt in receipts] == [reason for _, reason in items]
    assert choices_of(rating, answer) == [None, 0, 1]
    assert choices_of(rating, answer, "correction") == [None, "hi", None]
    assert choices_of(rating, answer, "feedback") == [None, None, "rude"]


def test_a_retry_that_is_still_streaming_has_the_name(server, name):
    first = server.chat(request_id=name)["id"]
    body = ROUTES["completions"] | {"request_id": name, "stream": True, "max_tokens": 200}
    with server.http.stream("POST", "/v1/completions", json=body | {"logit_bias": ENDLESS}) as stream:
        lines = stream.iter_lines()
        retry = json.loads(next(lines).removeprefix("data: "))["id"]
        assert ok(server.reward(policy=POLICY, request_id=name, value=1))["reason"] is None
    wait_for(lambda: server.http.get(f"/admin/inferences/{retry}").is_success, "its record")
    assert (choices_of(server, first), choices_of(server, retry)) == ([None], [1])


@pytest.mark.parametrize("how", [{"metadata": {"capture": False}}, {}], ids=["body", "header"])
def test_with_capture_off_a_reward_by_name_is_refused_and_not_kept(server, name, how):
    ok(post(server, {} if how else {"X-Liveloop-Capture": "False"}, request_id=name, **how))
    refused = server.reward(policy=POLICY, request_id=name, feedback="uncaptured words")
    assert (refused.status_code, refused.json()["reason"]) == (404, "not_captured")
    assert not is_stored(server, "uncaptured words")


def is_stored(server, text):
    client = server.policy.client
    readers = {b"hash": client.hgetall, b"stream": client.xrange}
    held = [(key, readers.get(client.type(key), len)(key)) for key in client.scan_iter()]
    return text in repr(held)


def test_a_deletion_takes_the_name_and_the_words_and_refuses_more(server):
    server.chat(user="ada", request_id="ada's request")
    ok(server.reward(policy=POLICY, request_id="ada's request", feedback="first private words"))
    assert is_stored(server, "first private words") and is_stored(server, "s request")
    with Client(server.url) as client:
        client.delete(POLICY, user="ada")
        assert client.reward(Named(POLICY, "ada's request"), feedback="more private words").reason == "final"
    assert not is_stored(server, "private words") and not is_stored(server, "s request")


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_client_sends_names_words_and_accepted_characters(server, scheme, name):
    own = Named(POLICY, name)
    with Client(server.url if scheme == "http" else f"grpc://{server.grpc_address}") as client:
        answer = client.complete(POLICY, "hello", max_tokens=12, logit_bias=ENDLESS, request_id=name)
        for count, share in [(3, 3 / len(answer.text)), (0, 0), (10_000, 1)]:
            assert client.accept(own, count).status == "accepted"
            assert client.inference(answer.id)["reward"] == share
        assert client.reward(answer.id, -1, feedback="You left out the price.").status == "accepted"
        (choice,) = client.inference(answer.id)["choices"]
    assert (choice["reward"], choice["feedback"]) == (-1, "You left out the price.")


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"feedback": " "}, "some text in feedback"),
        ({"feedback": "x" * (MAX_TEXT_CHARACTERS + 1)}, str(MAX_TEXT_CHARACTERS)),
        ({"feedback": "no", "discard": True}, "exactly one"),
        ({"accepted_chars": 1, "value": 1}, "exactly one"),
        ({"accepted_chars": -1}, "accepted_chars"),
        ({"accepted_chars": 1.5}, "accepted_chars"),
        ({"value": 1, "name": "next_message"}, "its judge's"),
        ({"value": 1, "episode_id": "e"}, "the target"),
        ({"value": 1, "policy": None}, "the target"),
        ({"value": 1, "feedback": "blurred", "policy": "painter"}, "a picture cannot learn"),
        ({"accepted_chars": 1, "policy": "painter"}, "a picture has none"),
    ],
)
def test_a_bad_item_is_refused_with_its_cause(server, item, cause):
    assert cause in refusal(server.reward(**{"policy": POLICY, "request_id": "x"} | item), 400)["message"]


def test_an_empty_comment_beside_a_value_is_none(server):
    answer = server.chat()["id"]
    ok(server.reward(id=answer, value=1, feedback=""))
    assert (choices_of(server, answer), choices_of(server, answer, "feedback")) == ([1], [None])


def test_a_name_and_its_reward_outlive_redis_in_two_spools(replicas, own_redis, name):
    answering, rating = replicas
    own_redis.kill()
    answer = answering.chat(request_id=name)["id"]
    assert ok(rating.reward(policy=POLICY, request_id=name, value=2, feedback="no"))["status"] == "spooled"
    own_redis.start()
    path = f"/admin/inferences/{answer}"
    wait_for(lambda: answering.http.get(path).json().get("reward") == 2, "both replays")
    assert choices_of(answering, answer, "feedback") == ["no"]
