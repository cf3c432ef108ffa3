import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from liveloop_server.access import Access

EXAMPLE = Path(__file__).parents[2] / "examples" / "typescript"


@pytest.fixture
def scheme():
    return "http"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_the_example_passes_the_type_check_and_its_reward_counts(start_server, tmp_path):
    server = start_server(access=Access("a", "b"))
    copy = shutil.copytree(
        EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=copy, check=True)
    environment = os.environ | {"LIVELOOP_URL": server.url, "LIVELOOP_API_KEY": "a"}
    result = subprocess.run(["npm", "start"], cwd=copy, env=environment, capture_output=True, text=True)
    printed = re.search(r"^(\S+) from version 0: .*\nreward (\d): accepted$", result.stdout, re.MULTILINE)
    assert result.returncode == 0 and printed, result.stdout + result.stderr
    server.http.headers["authorization"] = "Bearer b"
    assert server.inference(printed[1])["reward"] == int(printed[2])
