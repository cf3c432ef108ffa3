"""The processors of text encoders that also see, loaded without torchvision, which their classes demand."""

from typing import Any

import transformers

from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.index import Index
from liveloop_policies.folders import BUILDING, gist
from liveloop_policies.language.processors import load_processor

# FLUX.2's is only ever given text, for which it does no more than its tokenizer.
_FOR_TEXT = ("PixtralProcessor",)
_FOR_PICTURES = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")


def load_processors(index: Index) -> dict[str, Any]:
    """By component. diffusers is to load the pipeline without them."""
    found = {}
    for name, kind in index.classes.items():
        if kind in _FOR_TEXT + _FOR_PICTURES:
            try:
                found[name] = _load(index, name, kind in _FOR_PICTURES)
            except Exception as error:  # transformers raises a dozen kinds for a damaged folder
                raise ConfigError(f"cannot load the {name:.80} of {index.name}: {gist(error)}") from None
    return found


def _load(index: Index, name: str, takes_pictures: bool) -> Any:
    folder = index.folder_of(name)
    with BUILDING:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not takes_pictures:
        return tokenizer
    encoder = transformers.AutoConfig.from_pretrained(
        index.folder_of("text_encoder"), trust_remote_code=False
    )
    return load_processor(folder, encoder, tokenizer)
