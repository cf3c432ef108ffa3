"""What a pipeline's folder says of itself, which needs none of its weights."""

import json
from pathlib import Path
from typing import Any

from liveloop_core.errors import ConfigError

_DENOISERS = ("transformer", "transformer_2", "unet")
_WEIGHTLESS = ("scheduler", "tokenizer", "processor", "feature_extractor")
_IN_FLOAT32 = {"Wan": ("vae", "image_encoder")}  # by how a pipeline's name begins, as its makers advise


class Index:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        try:
            self.entries: dict[str, Any] = json.loads((folder / "model_index.json").read_bytes())
            # Those of DDPM and DDIM are trained alike, and only the latter's steps can be skipped.
            self.pipeline: str = self.entries["_class_name"].replace("DDPMPipeline", "DDIMPipeline")
            classes = {name: at[1] for name, at in self.entries.items() if isinstance(at, list)}
        except (OSError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
            raise ConfigError(f"{name} is no diffusers pipeline: it needs a model_index.json") from None
        self.classes: dict[str, str] = {name: kind for name, kind in classes.items() if kind}
        self.absent = dict.fromkeys(classes.keys() - self.classes.keys())  # which loading must be told
        self.components = [name for name in self.classes if not any(word in name for word in _WEIGHTLESS)]
        self.denoisers = [name for name in _DENOISERS if name in self.components]
        if not self.denoisers:
            raise ConfigError(f"{name} has no component named transformer or unet")
        self.text_encoders = [name for name in self.components if name.startswith("text_encoder")]
        self.in_float32 = [
            part for start, parts in _IN_FLOAT32.items() if self.pipeline.startswith(start) for part in parts
        ]

    def folder_of(self, component: str) -> Path:
        """The oldest pipelines keep all their files in one."""
        return self.folder / component if (self.folder / component).is_dir() else self.folder

    def settings(self, component: str, file: str = "config.json") -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder_of(component) / file).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            raise ConfigError(f"the {component:.80} of {self.name} has no {file} that can be read") from None

    def require_unquantised(self) -> None:
        for name in self.denoisers:
            if self.settings(name).get("quantization_config"):
                raise ConfigError(
                    f"the {name} of {self.name} is stored quantised. Name the original model, which "
                    "`quantization` rounds where it must"
                )
