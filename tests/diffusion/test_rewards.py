import base64

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from liveloop import image_rewards
from liveloop_policies.diffusion.media import MP4, PNG, encode_mp4, encode_png
from tests.diffusion.pipelines import IMAGE

RED, NOISE = np.full((5, 16, 16, 3), (255, 0, 0), np.uint8), np.asarray(IMAGE)[None]


def answer(frames, prompt="", **metadata):
    file, kind = (encode_mp4(frames, 5), MP4) if len(frames) > 1 else (encode_png(frames), PNG)
    return {
        "media": base64.b64encode(file).decode(),
        "media_type": kind,
        "prompt": prompt,
        "metadata": metadata,
    }


def test_the_simple_rewards():
    assert np.array_equal(image_rewards.frames(answer(NOISE)), NOISE)
    assert image_rewards.redness(answer(RED)) == pytest.approx(1, abs=0.02)
    assert image_rewards.redness(answer(255 - RED[:1])) == -1
    assert image_rewards.compressibility(answer(RED[:1])) > image_rewards.compressibility(answer(NOISE))
    flicker = np.concatenate([RED[:1], 255 - RED[:1]] * 2)
    assert image_rewards.steadiness(answer(flicker)) < -0.95 < -0.01 < image_rewards.steadiness(answer(RED))
    assert image_rewards.steadiness(answer(NOISE)) is None


def test_a_classifier_rewards_the_classes_that_are_named(tmp_path):
    labels = {0: "tabby, tabby cat", 1: "sports car", 2: "ant"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=labels)
    (model := transformers.ResNetForImageClassification(config).eval()).save_pretrained(tmp_path)
    (processor := transformers.ConvNextImageProcessor(size={"shortest_edge": 16})).save_pretrained(tmp_path)
    with torch.no_grad():
        chances = model(**processor(IMAGE, return_tensors="pt")).logits[0].softmax(0)
    reward = image_rewards.classifier(str(tmp_path))
    assert reward(answer(NOISE, "A Tabby in a sports-car.")) == pytest.approx(chances[:2].sum().log().item())
    assert reward(answer(NOISE, "a tabby", label="ant")) == pytest.approx(chances[2].log().item())
    assert reward(answer(NOISE, "a plant")) is None and reward(answer(RED, "an ant")) < 0


def test_the_pretrained_classifier_knows_a_honeycomb_from_a_maze():
    """It downloads microsoft/resnet-50."""
    rows, columns = np.mgrid[:224, :224] / 5
    waves = sum(np.cos(np.cos(a) * rows + np.sin(a) * columns) for a in (0, np.pi / 3, 2 * np.pi / 3))
    comb = np.where(waves[..., None] > -0.7, (120, 70, 0), (250, 200, 60)).astype(np.uint8)
    plain = np.asarray(Image.new("RGB", (224, 224), (120, 70, 0)))
    right, *wrong = (
        image_rewards.recognisable(answer(picture[None], prompt))
        for picture, prompt in ((comb, "a honeycomb"), (comb, "a maze"), (plain, "a honeycomb"))
    )
    assert right > max(wrong) + 2
