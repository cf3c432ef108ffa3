"""Loading a vision-language model's own processor, for pictures alone and without torchvision.

Its PIL image processor is taken even where torchvision is installed. The two resize a little differently, and
a server and a trainer must agree whatever each has installed.
"""

import copy
import inspect
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from liveloop_policies.folders import BUILDING


def load_processor(folder: Path, config: Any, tokenizer: Any) -> Any:
    """Raises whatever transformers does, for a folder that has none."""
    with BUILDING:
        images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    tokenizer = copy.deepcopy(tokenizer)  # a processor adds tokens to it, and changes its padding
    if type(images).__name__.startswith("Pixtral"):
        return _Pixtral(images, tokenizer, settings)
    kind = transformers.PROCESSOR_MAPPING[type(config)]

    class PicturesOnly(kind):  # type: ignore[misc,valid-type]
        """Its parts for video and sound are None. Those for video all need torchvision."""

        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            pass

    taken = inspect.signature(kind.__init__).parameters
    arguments = {name: value for name, value in settings.items() if name in taken}
    arguments |= dict.fromkeys(kind.get_attributes())
    return PicturesOnly(**arguments | {"image_processor": images, "tokenizer": tokenizer})


class _Pixtral:
    """For Mistral's models, whose processor cannot even be imported without torchvision."""

    def __init__(self, images: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
        self.image_processor = images
        self.tokenizer = tokenizer
        self.chat_template = settings.get("chat_template")
        self.image_token: str = settings.get("image_token", "[IMG]")
        self._row_end: str = settings.get("image_break_token", "[IMG_BREAK]")
        self._end: str = settings.get("image_end_token", "[IMG_END]")
        self._side: int = settings.get("patch_size", 16) * settings.get("spatial_merge_size", 1)  # of a token

    def __call__(self, images: list[list[Image.Image]], text: list[str], **options: Any) -> dict[str, Any]:
        pixels = self.image_processor(images[0], patch_size=self._side, return_tensors="pt")
        written, *after = text[0].split(self.image_token)
        for (height, width), rest in zip(pixels["image_sizes"].tolist(), after, strict=True):
            rows = [self.image_token * (width // self._side)] * (height // self._side)
            written += self._row_end.join(rows) + self._end + rest
        return {**self.tokenizer([written], return_token_type_ids=False, **options), **pixels}
