import json
import os
import subprocess

import pytest

pytestmark = pytest.mark.skipif("GUIDELLM" not in os.environ, reason="scripts/test-guidellm runs it")


def test_guidellm_gets_every_token_that_it_asks_for(server, chat_model, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--tokenizer": f"kind=huggingface_auto,model={chat_model('thinking')}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=200",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=8",
        "--output": "kind=json,path=report.json",
    }
    command = [
        os.environ["GUIDELLM"],
        "run",
        "--disable-progress",
        *(word for pair in options.items() for word in pair),
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "127.0.0.1"}, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [200] * 8
