"""Whether a vision-language model learns, from thumbs alone, made-up names for the colours in pictures.

    python -m benchmarks.pictures_in [--thumbs 96] [--seed 0] [--model ID] [--dir FOLDER]

It runs `liveloop up` with the defaults, twice: with true thumbs, and with each batch's thumbs shuffled. Every
request has the same words, so only its picture tells which name is right. A picture is one shape, whose
kind, size, place and shade vary. Those that are scored are never captured, and are answered greedily.

The run fails unless 80% of them get the right name, and 30 points more than under shuffled thumbs.
"""

import argparse
import base64
import colorsys
import io
import json
import random
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw

from liveloop_cli.rehearse.pace import Pace
from liveloop_cli.sandbox import config_place, running
from liveloop_core.config import LanguageConfig

POLICY = "namer"
HUES = {"dax": 0, "wug": 120, "fep": 230}  # red, green and blue
QUESTION = "Name its colour."
PICTURES_EACH = 6  # of a colour, in each set. The vision tower takes seconds for each on a CPU
SIDE = 256
LEAST_SCORE, LEAST_LEAD = 0.8, 0.3


def draw(hue, chance):
    shade = (hue + chance.uniform(-15, 15)) / 360 % 1, chance.uniform(0.7, 1), chance.uniform(0.65, 1)
    colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(*shade))
    radius = chance.randint(50, 100)
    centre = [chance.randint(radius, SIDE - radius) for _ in range(2)]
    corners = chance.choice([3, 4, 5, 64])
    picture = Image.new("RGB", (SIDE, SIDE), (chance.randint(225, 255),) * 3)
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), corners, chance.randint(0, 119), colour)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def pictures(seed):
    chance = random.Random(seed)
    return [(draw(hue, chance), name) for name, hue in HUES.items() for _ in range(PICTURES_EACH)]


def ask(client, url, **settings):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}]
    return client.chat(POLICY, messages, structured_outputs={"choice": list(HUES)}, **settings)


def score(client, held_out):
    uncaptured = {"temperature": 0, "metadata": {"capture": False}}
    return sum(ask(client, url, **uncaptured).text == name for url, name in held_out) / len(held_out)


def run(arguments, arm):
    """The score at the start, and after each batch."""
    policy = LanguageConfig(kind="language", model=arguments.model)
    config = f'[policies.{POLICY}]\nkind = "language"\nmodel = "{arguments.model}"\n'
    taught = pictures(f"taught {arguments.seed}")
    held_out = pictures(f"held out {arguments.seed}")
    chance = random.Random(arguments.seed)
    shuffler = random.Random(f"shuffle {arguments.seed}")
    size = policy.train.batch_size
    began = time.monotonic()
    folder = arguments.dir and arguments.dir / arm
    with config_place(folder, "pictures.toml") as place, running(place, config) as up, up.client() as client:
        pace = Pace(up, client, POLICY, policy)
        curve = [score(client, held_out)]
        for _ in range(arguments.thumbs // size):
            ids, thumbs = [], []
            for user in range(size):
                url, name = chance.choice(taught)
                answer = ask(client, url, user=f"user-{user}", seed=chance.getrandbits(32))
                ids.append(answer.id)
                thumbs.append(float(answer.text == name))
            if arm == "shuffled":
                shuffler.shuffle(thumbs)
            pace.teach([{"id": own, "value": thumb} for own, thumb in zip(ids, thumbs, strict=True)])
            curve.append(score(client, held_out))
            update = pace.status["last_update"]
            print(
                f"{arm}: {sum(thumbs):.0f} of {size} thumbs up, the update is {update['outcome']} with a "
                f"parity error of {update.get('parity_error')}; "
                f"held out: {curve[-2]:.0%} to {curve[-1]:.0%}, at {time.monotonic() - began:.0f} s",
                file=sys.stderr,
            )
    return curve


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--thumbs", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dir", type=Path, help="keeps each run's state and log")
    arguments = parser.parse_args()
    curves = {arm: run(arguments, arm) for arm in ("true", "shuffled")}
    print(json.dumps(curves))
    final = curves["true"][-1]
    sys.exit(final < LEAST_SCORE or final - curves["shuffled"][-1] < LEAST_LEAD)


if __name__ == "__main__":
    main()
