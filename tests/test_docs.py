import re
import tomllib
from pathlib import Path

import pytest

from liveloop_core.config import load_config, parse_config
from tests.config_doc import render
from tests.serving import POLICY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_config_page_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == render(), "run scripts/config-doc"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_paths_and_configs_hold(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists(), target
    for path in re.findall(r"`((?:tests|scripts|examples)/[\w./-]+)", page.read_text()):
        assert (ROOT / path).exists(), path
    for block in blocks(page, "toml"):
        assert parse_config(tomllib.loads(block)).policies


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.toml")), ids=lambda path: path.parent.name)
def test_the_examples_configs_hold(path):
    assert load_config(path).policies


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_the_first_example_sends_a_reward(page, server, monkeypatch):
    monkeypatch.setenv("LIVELOOP_URL", server.url)
    code = blocks(ROOT / page, "python")[0].replace("http://127.0.0.1:8000", server.url)
    exec(re.sub(r'"(HuggingFaceTB/[^"]+|assistant)"', f'"{POLICY}"', code), {})
    assert server.status()["rewards"]["accepted"] == 1
