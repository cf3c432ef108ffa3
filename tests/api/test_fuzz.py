import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving import POLICY


@pytest.mark.long
def test_requests_drawn_from_the_openapi_document_get_no_5xx(start_server, chat_model, tmp_path):
    server = start_server(model=chat_model("thinking"), max_context=1024, max_running=4, max_queue=0)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = "--checks not_a_server_error --phases fuzzing --seed 1 --generation-database none --no-shrink"
    examples = ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "15"), "--suppress-health-check", "all"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")), "FUZZED_POLICY": POLICY}
    run = subprocess.run(
        [*command, *options.split(), *examples, "--request-timeout", "120"],
        cwd=tmp_path,
        env=os.environ | hooks | {"NO_PROXY": "127.0.0.1", "PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
    )
    print(run.stdout, run.stderr, server.books())
    assert run.returncode == 0
    assert server.books()["logged"], "no request got as far as the model"
