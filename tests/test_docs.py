import inspect
import re
import shlex
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from fastapi.routing import iter_route_contexts

from benchmarks import learning_curve
from liveloop import AsyncClient, Client
from liveloop_cli.main import _parser
from liveloop_core.config import load_config, parse_config
from liveloop_proto.v1 import admin_pb2, inference_pb2
from liveloop_server.access import Access
from liveloop_server.rest import app
from tests import commands_doc
from tests.commands_doc import commands
from tests.config_doc import render
from tests.serving import POLICY

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *GUIDES]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def text_of(name):
    return (DOCS / name).read_text()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def routes_in(text):
    return {(verb, re.sub(r"{.*?}", "{}", path)) for verb, path in re.findall(r"`(GET|POST) (/[^`?]*)", text)}


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}


def test_the_config_page_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == render(), "run scripts/config-doc"


def test_the_commands_page_is_current():
    assert text_of("commands.md") == commands_doc.render(), "run scripts/config-doc"


def test_the_learning_curve_is_that_of_the_benchmarks_page():
    assert learning_curve.PICTURE.read_text() == learning_curve.render(), "run benchmarks/learning_curve.py"


def test_the_readme_and_the_guides_are_short_enough_to_finish():
    assert len(GUIDES) >= 8
    assert sum(len(page.read_text().split()) for page in [ROOT / "README.md", *GUIDES]) < 12_000


@each_page
def test_links_paths_and_configs_hold(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        assert (target := page.parent / name if name else page).exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for path in re.findall(r"`((?:tests|scripts|examples)/[\w./-]+)", page.read_text()):
        assert (ROOT / path).exists(), path
    for block in blocks(page, "toml"):
        assert parse_config(tomllib.loads(block)).policies
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")


def test_the_index_lists_every_page_and_the_readme_every_guide():
    listed = re.findall(r"^\| \[.*?\]\(([\w/-]+\.md)\)", text_of("index.md"), re.MULTILINE)
    assert sorted(DOCS / name for name in [*listed, "index.md"]) == sorted(PAGES[1:])
    listed = re.findall(r"^\| \[.*?\]\((docs/[\w/-]+\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == GUIDES


def test_the_api_page_has_every_route_and_no_page_has_another(monkeypatch):
    monkeypatch.setattr(app, "replica_registry", MagicMock())
    served = app.create_app(MagicMock(has_language=True, has_media=True), Access(), MagicMock())
    routes = (
        f"`{verb} {route.path}`" for route in iter_route_contexts(served.routes) for verb in route.methods
    )
    real = routes_in(" ".join(routes)) - {("GET", "/dashboard/{}")}
    assert routes_in(text_of("api.md")) == real
    for page in PAGES:
        assert routes_in(page.read_text()) <= real, page.name


def test_the_api_page_has_every_field_of_the_status(server):
    table = text_of("api.md").partition("### The status")[2].partition("###")[0]
    names = " ".join(re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE))
    assert set(re.findall(r"\w+", names)) == set(server.status())


def test_the_grpc_page_has_every_method():
    rows = re.findall(r"^\| (?:`(\w+)` )?\| (`.*?`) \|", text_of("grpc.md"), re.MULTILINE)
    listed = {}
    for service, names in rows:
        own = listed.setdefault(service, set()) if service else listed[next(reversed(listed))]
        own.update(re.findall(r"\w+", names))
    services = {**inference_pb2.DESCRIPTOR.services_by_name, **admin_pb2.DESCRIPTOR.services_by_name}
    assert listed == {name: set(service.methods_by_name) for name, service in services.items()}


def test_the_commands_page_has_every_command_and_flag():
    text = text_of("commands.md")
    assert set(re.findall(r"`liveloop (\w+)", text)) == set(commands())
    assert sorted(" ".join(re.findall(r"generated: arguments of (.*) -->", text)).split()) == sorted(
        commands()
    )
    real = flags_of(_parser()).union({"--help"}, *map(flags_of, commands().values()))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) == real


@each_page
def test_the_commands_on_a_page_can_be_typed(page):
    for block in blocks(page, "sh"):
        joined = block.replace("\\\n", " ")
        for line in re.findall(r"(?:^|[ /])liveloop ([a-z].*)", joined, re.MULTILINE):
            _parser().parse_args(shlex.split(line, comments=True))
    for name, rest in re.findall(r"`liveloop (\w+)([^`]*)`", prose(page)):
        assert set(re.findall(r"--[a-z-]+", rest)) - {"--help"} <= flags_of(commands()[name]), name


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_the_client_page_has_every_method_with_its_own_arguments(client):
    table = "\n".join(re.findall(r"^\| (`.*?`) \|", text_of("client.md"), re.MULTILINE))
    listed = dict(re.findall(r"`(\w+)\((.*?)\)`", table))
    assert set(listed) == {name for name in vars(client) if not name.startswith("_")} - {"close", "aclose"}
    for name, arguments in listed.items():
        _, *real = inspect.signature(getattr(client, name)).parameters
        assert arguments == "..." or re.findall(r"\w+", arguments) == real, name


@each_page
def test_the_config_keys_on_a_page_exist(page):
    real = set()
    for table, rows in re.findall(r"^## `\[policies\.NAME\.([\w.]+)\]`(.*?)(?=^#)", render(), re.M | re.S):
        real |= {table, *(f"{table}.{key}" for key in re.findall(r"^\| `(\w+)`", rows, re.MULTILINE))}
    named = re.findall(r"`((?:rewards|train|release|capture|explore)\.[a-z_.]+)[` ]", prose(page))
    assert set(named) <= real


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.toml")), ids=lambda path: path.parent.name)
def test_the_examples_configs_hold(path):
    assert load_config(path).policies


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_the_first_example_sends_a_reward(page, server, monkeypatch):
    monkeypatch.setenv("LIVELOOP_URL", server.url)
    code = blocks(ROOT / page, "python")[0].replace("http://127.0.0.1:8000", server.url)
    exec(re.sub(r'"(HuggingFaceTB/[^"]+|assistant)"', f'"{POLICY}"', code), {})
    assert server.status()["rewards"]["accepted"] == 1
