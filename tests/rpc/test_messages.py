"""Where protobuf's own JSON differs from REST's, a message is read as REST's."""

import math

import pytest

from liveloop._messages import read_reply
from liveloop._transport import Call
from liveloop_core.errors import InvalidRequest
from liveloop_proto.v1 import admin_pb2 as admin
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_server.rpc.language import chat_request
from liveloop_server.rpc.messages import read


def test_a_request_keeps_its_numbers_bytes_and_texts():
    fields = {"prompt": "NaN", "user": "12", "n": 0, "seed": 2**63 - 1, "input_reference": b"\xff\xfe>?"}
    fields["guidance_scale"] = -math.inf
    assert read(pb.MediaRequest(**fields)) == fields
    assert math.isnan(read(pb.RewardItem(value=math.nan))["value"])
    assert read(pb.ChatRequest(logit_bias={7: math.inf})) == {"logit_bias": {"7": math.inf}}


def test_a_tool_choice_with_no_mode_is_the_default_and_an_unknown_mode_is_refused():
    def choice(**fields):
        message = pb.ChatRequest(model="m", messages=[{"role": "user", "content": "a"}], **fields)
        return chat_request(message, stream=False).tool_choice

    assert choice(tool_choice={"mode": 0}) == choice() != choice(tool_choice={"mode": "NONE"})
    with pytest.raises(InvalidRequest, match=r"tool_choice\.mode has no value 9"):
        choice(tool_choice={"mode": 9})


def test_a_reply_has_every_field():
    status = admin.PolicyStatus(
        inferences={"logged": 2**53 + 1, "dropped": {"stale": 2, "flat": 1}},
        graders={"judge": {"failures": 3}},
        last_update_json='{"z": 9007199254740993, "a": 1.0}',
    )
    reply = read_reply(Call("GetPolicy"), status)
    dropped = {"flat": 1, "stale": 2}
    assert reply["inferences"] == {"logged": 2**53 + 1, "waiting": 0, "trained": 0, "dropped": dropped}
    assert reply["graders"] == {"judge": {"answers": 0, "failures": 3, "last_failure": None}}
    assert repr(reply["last_update"]) == "{'z': 9007199254740993, 'a': 1.0}"
    assert [reply[name] for name in ("backlog", "last_audit", "replicas", "paused")] == [
        None,
        None,
        [],
        False,
    ]


def test_a_receipt_of_a_newer_server_keeps_its_number():
    receipts = pb.SendRewardsResponse(receipts=[{"status": "INVALID_ID"}, {"status": 9}])
    assert [each["status"] for each in read_reply(Call("SendRewards"), receipts)] == ["invalid_id", 9]
