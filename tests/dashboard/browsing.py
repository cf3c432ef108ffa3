"""A real browser."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

SETUP = Path(__file__).parents[2] / "scripts" / "setup-browser"
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
HTML = "<img src=x onerror=alert(1)></p><script>alert(2)</script>&amp;"

expect.set_options(timeout=60_000)  # only keeps a failure from hanging


@contextmanager
def chromium():
    """Until the block ends, Playwright's event loop keeps `asyncio.run` from working in this thread."""
    found = subprocess.run(
        [SETUP], capture_output=True, text=True, env=os.environ | {"PYTHON": sys.executable}
    )
    if found.returncode:
        raise RuntimeError(f"scripts/setup-browser failed:\n{found.stderr[-2000:]}")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found.stdout.strip())
        try:
            yield browser
        finally:
            browser.close()


def poll(page):
    """Has the page read the server now, as it does when its tab comes back."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def press(page, name, confirm=None):
    page.get_by_role("button", name=name, exact=True).first.click()
    if confirm:
        page.get_by_role("dialog").get_by_role("button", name=confirm).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def tile(page, name):
    return page.locator(".tiles > div", has=page.get_by_text(name, exact=True)).locator(".figure")


def figures_in(locator):
    return [float(text.replace("\u2212", "-")) for text in locator.all_text_contents()]


def overflow_on_a_phone(page):
    """What sticks out sideways, of the page or of a card."""
    page.set_viewport_size(PHONE)
    return page.evaluate(
        """async () => {
          await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
          const boxes = [document.documentElement, ...document.querySelectorAll(".card, .scroller, .turns")];
          const wide = boxes.filter((box) => box.scrollWidth > box.clientWidth);
          return wide.map((box) => box.id || box.outerHTML.slice(0, 200));
        }"""
    )
