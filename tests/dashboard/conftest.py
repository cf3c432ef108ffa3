import re
from contextlib import ExitStack

import pytest

from liveloop_core.versions.store import Store
from tests.dashboard.browsing import DESKTOP, chromium
from tests.redis_server import RedisServer
from tests.serving import Server


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def start_shared_server(folder, tmp_path_factory):
    """As `start_server`, for a server that lasts as long as the module, with a Redis of its own."""
    with ExitStack() as stack:

        def start(model=folder, **settings):
            home = tmp_path_factory.mktemp("shared")
            redis = stack.enter_context(RedisServer(home / "redis"))
            server = Server(model, redis.url, Store(str(home / "store")), home / "spool.sqlite", **settings)
            stack.callback(server.close)
            return server

        yield start


@pytest.fixture(scope="module")
def shared_server(start_shared_server):
    return start_shared_server()


@pytest.fixture
def visit(browser, start_server):
    """Opens a server's page. The test fails on any error or warning in the console.

    The browser logs each request that fails. `may_fail` is a pattern for the URLs of those that are meant to.
    This asks for `start_server` so that the pages are closed before their servers are.
    """
    context = browser.new_context(viewport=DESKTOP)
    context.set_default_timeout(60_000)
    faults = []

    def open_page(server, fragment="", may_fail=None):
        def note(line):
            is_request = line.text.startswith("Failed to load resource")
            is_meant = is_request and may_fail and re.search(may_fail, line.location["url"])
            if line.type in ("error", "warning") and not is_meant:
                faults.append(f"{line.text} ({line.location['url']})")

        own = (f"{server.url}/", f"blob:{server.url}/", "data:")
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.on("console", note)
        page.goto(f"{server.url}/{fragment}")
        return page

    yield open_page
    context.close()
    assert not faults
