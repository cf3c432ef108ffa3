"""The real grpcurl, which knows the services only through reflection."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from liveloop_cli.embedded_redis import from_conda_forge
from liveloop_server.access import Access
from tests.serving import HELLO, POLICY


@pytest.fixture(scope="module")
def program():
    return Path(shutil.which("grpcurl") or from_conda_forge("grpcurl", "grpcurl", "put it on PATH"))


def test_grpcurl_finds_and_calls_the_services(program, start_rpc):
    server, _ = start_rpc(access=Access("a", "b"))

    def grpcurl(*words, data=None, key=None, status=0):
        flags = ["-plaintext", "-emit-defaults", *(["-H", f"authorization: Bearer {key}"] if key else [])]
        flags += ["-d", json.dumps(data)] if data else []
        result = subprocess.run(
            [program, *flags, server.grpc_address, *words], capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    assert {"liveloop.v1.Inference", "liveloop.v1.Admin"} <= set(grpcurl("list").split())
    assert "rpc ImportVersion ( stream" in grpcurl("describe")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"model": POLICY, "messages": HELLO, "max_tokens": 3}
    answer = json.loads(grpcurl("liveloop.v1.Inference/Chat", data=request, key="a"))
    assert (answer["policy_version"], answer["choices"][0]["message"]["role"]) == (0, "assistant")
    assert "completion_tokens" in grpcurl("liveloop.v1.Inference/StreamChat", data=request, key="a")
    rewards = {"rewards": [{"id": answer["id"], "value": 0.5}]}
    assert "ACCEPTED" in grpcurl("liveloop.v1.Inference/SendRewards", data=rewards, key="a")
    logged = grpcurl("liveloop.v1.Admin/GetInference", data={"id": answer["id"]}, key="b")
    assert json.loads(logged)["reward"] == 0.5
    assert "LIVELOOP_ADMIN_KEY" in grpcurl("liveloop.v1.Admin/ListPolicies", key="a", status=64 + 16)


def test_the_manual_s_commands_work(program, start_rpc):
    server, _ = start_rpc()
    page = (Path(__file__).parents[2] / "docs" / "grpc.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[0]
    script = script.replace("127.0.0.1:50051", server.grpc_address).replace('"assistant"', f'"{POLICY}"')
    environment = os.environ | {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
    assert '"finish_reason"' in output
    assert server.books()["logged"] == 1
