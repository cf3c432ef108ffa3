"""Tiny vision-language models with their processors and templates, and pictures to show them."""

import base64
import io
import json
from pathlib import Path

import transformers
from PIL import Image

from tests.tiny_models import build_tiny_model

_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% for part in PARTS %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_EITHER = "([{'text': message.content}] if message.content is string else message.content)"
_TILE = {"longest_edge": 32}
# What the template writes, the image processor, the processor's own settings, and the tokenizer's names.
FAMILIES = {
    "idefics3": (
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": _TILE},
        {"image_seq_len": 4},
        {},
    ),
    "gemma3": (
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"image_seq_length": 4},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    ),
    "gemma4": (
        "<|image|>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 8, "max_soft_tokens": 70},
        {},
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>"),
    ),
    "qwen3_5": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 8}
        | {"size": {"shortest_edge": 256, "longest_edge": 4096}},
        {},
        {},
    ),
    "mistral3": (
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 8, "size": _TILE},
        {"patch_size": 8, "spatial_merge_size": 2},
        {},
    ),
}


def build_seeing_model(folder, architecture="idefics3", **sizes):
    """Like the first SmolVLM's, the template of idefics3 drops a message that is a string."""
    build_tiny_model(folder, architecture, **sizes)
    marker, images, settings, names = FAMILIES[architecture]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    parts = "message.content" if architecture == "idefics3" else _EITHER
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker).replace("PARTS", parts)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images), "utf-8")
    (folder / "processor_config.json").write_text(json.dumps(settings), "utf-8")
    return folder


def plain(colour, size=(32, 32)):
    return Image.new("RGB", size, colour)


def as_file(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    file = picture if isinstance(picture, bytes) else as_file(picture)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def about(*pictures, text="hello"):
    """A chat. A picture is a URL, a file or an image."""
    urls = [own if isinstance(own, str) else data_url(own) for own in pictures]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def record_of(server, inference_id):
    return server.policy.ledger.look_up(inference_id, server.policy.config.rewards)[0]


def stored(store, folder="*"):
    """The pictures that are in a folder of any policy."""
    return sorted(Path(store.name).glob(f"*/{folder}/*/*.png"))
