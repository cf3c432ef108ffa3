import asyncio
import json
import shutil
import ssl
import subprocess
from contextlib import closing, suppress

import pytest

from liveloop import Client, LiveloopError
from liveloop_proto.v1 import admin_pb2 as admin
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.access import Access
from liveloop_server.language.requests import ChatRequest, CompletionRequest
from liveloop_server.rewards import RewardItem
from tests.processes import run
from tests.rpc.stubs import chat, refusal
from tests.serving import ENDLESS, POLICY, largest_gap, publish
from tests.tiny_models import CONTEXT
from tests.waiting import wait_for


def test_chat_is_rest_s_answer_and_is_logged_as_sampled(start_rpc, reference):
    server, stubs = start_rpc()
    fields = {"n": 2, "seed": 2**63 - 1, "temperature": 0.7, "top_k": 20, "logprobs": True, "top_logprobs": 2}
    reply, expected = stubs.inference.Chat(chat(**fields)), server.chat(logit_bias=ENDLESS, **fields)
    assert (reply.model, reply.usage.total_tokens) == (POLICY, expected["usage"]["total_tokens"])
    for choice, other in zip(reply.choices, expected["choices"], strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", other["message"]["content"])
        assert (choice.index, choice.finish_reason) == (other["index"], "length")
        for token, entry in zip(choice.logprobs, other["logprobs"]["content"], strict=True):
            assert (list(token.bytes), len(token.top_logprobs)) == (entry["bytes"], 2)
            assert token.logprob == pytest.approx(entry["logprob"], abs=1e-4)
    record = server.inference(reply.id)
    assert (record["sampling"]["seed"], record["created_ms"]) == (2**63 - 1, reply.created_ms)
    assert [choice["delivered"] for choice in record["choices"]] == [4, 4]
    assert largest_gap(record, reference) < 1e-4


def test_a_zero_is_not_an_absent_field(start_rpc):
    server, stubs = start_rpc()
    given, absent = (
        stubs.inference.Chat(chat(**fields)).id for fields in ({"temperature": 0, "seed": 0}, {})
    )
    settings = [server.inference(each)["sampling"] for each in (given, absent)]
    assert [(each["temperature"], each["seed"]) for each in settings] == [(0, 0), (1, None)]
    items = [{"id": absent, "value": 0}, {"id": "nonsense", "chosen": 0}]
    receipts = stubs.inference.SendRewards(pb.SendRewardsRequest(rewards=items)).receipts
    assert [each.status for each in receipts] == [pb.RewardReceipt.ACCEPTED, pb.RewardReceipt.INVALID_ID]
    assert server.inference(absent)["reward"] == 0
    assert refusal(stubs.admin.Reload, admin.ReloadRequest(policy=POLICY))[2] == "version"


def test_every_chunk_names_its_version_and_the_last_has_the_usage(start_rpc, probing_scorer):
    server, stubs = start_rpc()
    publish(server.policy, probing_scorer)
    server.wait_for_version(1)
    completion = pb.CompletionRequest(
        model=POLICY, prompt="hello", max_tokens=4, logit_bias=chat().logit_bias
    )
    for stream in (stubs.inference.StreamChat(chat()), stubs.inference.StreamComplete(completion)):
        *chunks, last = stream
        assert {(chunk.id, chunk.policy_version) for chunk in chunks} == {(last.id, 1)}
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 4)
    (model,) = stubs.inference.ListModels(pb.ListModelsRequest()).models
    assert model == stubs.inference.GetModel(pb.GetModelRequest(model=POLICY))
    assert (model.id, model.policy_version, model.max_model_len) == (POLICY, 1, CONTEXT)


@pytest.mark.parametrize(
    ("checked", "message"),
    [(ChatRequest, pb.ChatRequest), (CompletionRequest, pb.CompletionRequest), (RewardItem, pb.RewardItem)],
)
def test_every_field_of_a_rest_request_has_its_like(checked, message):
    names = {name.removesuffix("_json") for name in message.DESCRIPTOR.fields_by_name}
    assert set(checked.model_fields) - names <= {"stream", "stream_options", "max_completion_tokens"}


def test_the_admin_service_says_all_that_rest_does(start_rpc, probing_scorer):
    server, _ = start_rpc()
    report = json.dumps({"samples": 2**60 + 1, "kl": 0.5})
    publish(server.policy, probing_scorer, lambda manifest: setattr(manifest, "report", report))
    server.wait_for_version(1)
    answer = server.chat(n=2, metadata={"episode_id": "e", "episode_end": True})
    server.reward(id=answer["id"], value=0.25, index=0)
    with Client(server.url) as rest, Client(f"grpc://{server.grpc_address}") as rpc:
        assert rpc.versions(POLICY) == rest.versions(POLICY)
        assert rpc.inference(answer["id"]) == rest.inference(answer["id"])
        assert rpc.resume(POLICY).keys() == rest.resume(POLICY).keys()
        wait_for(lambda: rpc.policies() == rest.policies(), "the same status between two heartbeats", 10)


def test_a_callers_own_metadata_is_checked_alike_over_both_transports(start_rpc):
    server, _ = start_rpc()
    for url in (server.url, f"grpc://{server.grpc_address}"):
        with Client(url) as client:
            assert client.complete(POLICY, "hello", metadata={"row": [1], "task": "a"}).id
            for own, cause in (("x" * 70_000, "bytes as JSON"), ("cut \ud83d", "surrogate|not valid JSON")):
                with pytest.raises(LiveloopError, match=cause):
                    client.complete(POLICY, "hello", metadata={"row": own})


def test_refusals_carry_their_cause(start_rpc):
    _, stubs = start_rpc()
    for method in (stubs.inference.Chat, stubs.inference.StreamChat):
        assert refusal(method, chat(model="other"))[:3] == ("NOT_FOUND", "model_not_found", "model")
        assert refusal(method, chat(top_p=2))[:3] == ("INVALID_ARGUMENT", "invalid_request", "top_p")
    for fields, param in [
        ({"messages": []}, "messages"),
        ({"temperature": float("nan")}, "temperature"),
        ({"metadata": {"episode_end": 9}}, "metadata.episode_end"),
        ({"tools": [{"function": {"parameters_json": "{"}}]}, "tools.0.function.parameters_json"),
        ({"messages": [{"content": "a", "content_parts": [{"text": "b"}]}]}, "messages.0.content_parts"),
    ]:
        status, _, found, message = refusal(stubs.inference.Chat, chat(**fields))
        assert (status, found, param in message) == ("INVALID_ARGUMENT", param, True)
    assert refusal(stubs.inference.Complete, pb.CompletionRequest(model=POLICY))[2] == "prompt"
    assert refusal(stubs.admin.Rollback, admin.RollbackRequest(policy=POLICY))[0] == "FAILED_PRECONDITION"
    assert refusal(stubs.admin.GetPolicy, admin.GetPolicyRequest(policy="語" * 9000))[0] == "NOT_FOUND"
    raw = stubs.channel.unary_unary("/liveloop.v1.Inference/Chat")
    assert refusal(raw, b"\xff")[:2] == ("INVALID_ARGUMENT", "invalid_request")


def test_a_request_may_pass_grpc_s_usual_limit_but_not_rest_s(start_rpc):
    _, stubs = start_rpc()
    statuses = [refusal(stubs.inference.Chat, chat(user="x" * (size << 20)))[0] for size in (7, 8)]
    assert statuses == ["INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"]


def test_every_method_needs_its_key_and_health_needs_none(start_rpc):
    _, stubs = start_rpc(access=Access("a", "b"))

    def admits(service, method, key):
        call = stubs.channel.stream_stream(f"/{service.full_name}/{method.name}")
        metadata = [("authorization", f"Bearer {key}")] if key else []
        return refusal(call, iter([]), metadata=metadata)[0] == "INVALID_ARGUMENT"

    for file, keys in [(pb, ["a", "b"]), (admin, ["b"])]:
        (service,) = file.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            assert [key for key in (None, "wrong", "a", "b") if admits(service, method, key)] == keys
    assert refusal(stubs.inference.Chat, chat())[:2] == ("UNAUTHENTICATED", "invalid_api_key")
    assert stubs.state() == "SERVING"


def test_an_import_counts_only_when_all_of_it_came(start_rpc, probing_scorer, tmp_path):
    server, stubs = start_rpc()
    publish(server.policy, probing_scorer)
    chunks = stubs.admin.ExportVersion(admin.ExportVersionRequest(policy=POLICY, version=1))
    tar = b"".join(chunk.data for chunk in chunks)

    def messages(size):
        yield admin.ImportVersionRequest(policy=POLICY, size=size, data=tar[:100])
        yield admin.ImportVersionRequest(data=tar[100:])

    for size in (0, len(tar) - 1, len(tar) + 1):
        assert refusal(stubs.admin.ImportVersion, messages(size))[2] == "size"
    assert stubs.admin.ImportVersion(messages(len(tar))).version == 2
    assert not list(tmp_path.glob("transfer-*"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_the_client_reaches_a_tls_proxy(start_rpc, tmp_path):
    async def pump(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection(*server.grpc_address.split(":"))
        await asyncio.gather(pump(reader, inner_writer), pump(inner_reader, writer))

    async def ask():
        async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls) as proxy:
            url = f"grpcs://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            # In a process of its own, as gRPC reads its roots only once.
            return await asyncio.to_thread(run, "status", "--url", url, GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=pem)

    (server, _), pem, key = start_rpc(), str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", pem, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, key)
    tls.set_alpn_protocols(["h2"])
    assert "version 0 on" in asyncio.run(ask()).stdout
