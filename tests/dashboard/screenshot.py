"""The README's picture: a real model learns from simulated users' edits, and is put beside its base."""

import random
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI
from PIL import Image

from liveloop_cli.rehearse.pace import Pace
from liveloop_cli.sandbox import running
from liveloop_core.config import LanguageConfig
from tests.dashboard.browsing import chromium, press

CONFIG = """
[policies.support]
kind = "language"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
train.learning_rate = 5e-4 # so that three batches show
"""
THINGS = ["lamp", "kettle", "desk", "phone", "jacket", "bike", "printer", "watch"]
CURES = {
    "came broken": "I will send you a new one today",
    "never arrived": "I will send it again today",
    "is the wrong size": "I will swap it for free",
    "was charged twice": "I will refund you today",
}
UNSEEN = "My toaster came broken."


def teach(sandbox, client):
    openai = OpenAI(base_url=f"{sandbox.url}/v1", api_key=sandbox.key)

    def edit(user, case):
        thing, trouble = case
        messages = [{"role": "user", "content": f"My {thing} {trouble}."}]
        answer = openai.chat.completions.create(
            model="support", messages=messages, max_tokens=8, user=f"user {user}"
        )
        return {"id": answer.id, "correction": f"I'm sorry that your {thing} {trouble}. {CURES[trouble]}."}

    cases = [(thing, trouble) for thing in THINGS for trouble in CURES]
    pace = Pace(sandbox, client, "support", LanguageConfig(**tomllib.loads(CONFIG)["policies"]["support"]))
    with ThreadPoolExecutor(len(cases)) as pool:
        for batch in range(3):
            random.Random(batch).shuffle(cases)
            pace.teach(list(pool.map(edit, range(100 * batch, 100 * batch + len(cases)), cases)))


def photograph(url, key, path):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 300}, device_scale_factor=1.5)
        page.set_default_timeout(300_000)
        page.goto(f"{url}/#support/compare")
        page.get_by_label("Admin key").fill(key)
        press(page, "Open")
        page.get_by_label("Prompt", exact=True).fill(UNSEEN)
        press(page, "Compare")
        page.locator(".side mark").first.wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=path, full_page=True)
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder) / "liveloop.toml", CONFIG) as sandbox,
        sandbox.client() as client,
    ):
        teach(sandbox, client)
        photograph(sandbox.url, sandbox.key, path)


if __name__ == "__main__":
    main(sys.argv[1])
