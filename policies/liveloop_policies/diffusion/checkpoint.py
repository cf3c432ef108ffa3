"""Finding, fingerprinting and loading a pipeline, or only its denoisers."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.holding import UNPLANNED, Holding
from liveloop_policies.folders import BUILDING, fingerprint, gist, locate
from liveloop_policies.precision import choose_device, choose_dtype
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.version_pb2 import Base

_DENOISERS = ("transformer", "transformer_2", "unet")
_FLAT_FILES = ["config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors"]
# Not the single-file copies that many repositories keep beside the components.
_DOWNLOADS = ["model_index.json", *_FLAT_FILES, "*/*.safetensors", "*/*.json", "*/*.txt", "*/*.model"]
_VARIANTS = ["*.fp16.*", "*.fp16-*", "*.non_ema.*"]
_WEIGHTLESS = ("scheduler", "tokenizer", "processor", "feature_extractor")
_IN_FLOAT32 = {"Wan": ("vae", "image_encoder")}  # by how a pipeline's name begins, as its makers advise

diffusers.logging.disable_progress_bar()
transformers.logging.disable_progress_bar()
diffusers.logging.set_verbosity_error()  # its warnings quote prompts


class Checkpoint:
    def __init__(self, config: DiffusionConfig) -> None:
        self.name = config.model
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device)
        self.folder = locate(config.model, config.revision, _DOWNLOADS, _VARIANTS)
        try:
            index = json.loads((self.folder / "model_index.json").read_bytes())
            # Those of DDPM and DDIM are trained alike, and only the latter's steps can be skipped.
            self._pipeline = index["_class_name"].replace("DDPMPipeline", "DDIMPipeline")
            classes = {name: at[1] for name, at in index.items() if isinstance(at, list)}
        except (OSError, ValueError, LookupError, AttributeError, TypeError):
            raise ConfigError(f"{self.name} is no diffusers pipeline: it needs a model_index.json") from None
        self._classes = {name: kind for name, kind in classes.items() if kind}
        self._absent = dict.fromkeys(classes.keys() - self._classes.keys())  # which loading must be told
        self.components = [name for name in self._classes if not any(word in name for word in _WEIGHTLESS)]
        self.denoisers = [name for name in _DENOISERS if name in self.components]
        if not self.denoisers:
            raise ConfigError(f"{self.name} has no component named transformer or unet")
        hashes = {name: self._fingerprint(name) for name in self.components}
        self.base = Base(kind="diffusion", model=self.name, hashes=hashes)

    def load_pipeline(self, holding: Holding = UNPLANNED) -> Any:
        exact = [
            part for start, own in _IN_FLOAT32.items() if self._pipeline.startswith(start) for part in own
        ]
        dtypes = {"default": getattr(torch, self.dtype)} | dict.fromkeys(exact, torch.float32)
        pipeline = self._read(self._pipeline, dtype=dtypes, **self._absent).to(self.device)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def read_denoiser(self, component: str, dtype: str) -> Any:
        """On the CPU."""
        subfolder = component if (self.folder / component).is_dir() else None
        model = self._read(self._classes[component], subfolder=subfolder, dtype=getattr(torch, dtype))
        return model.eval().requires_grad_(False)

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return tensors_of(self.read_denoiser(component, dtype))

    def config_text(self, component: str) -> str:
        """That of the base model. A loaded denoiser's own would call exported weights quantised."""
        return (self._folder_of(component) / "config.json").read_text("utf-8")

    def _folder_of(self, component: str) -> Path:
        return self.folder / component if (self.folder / component).is_dir() else self.folder

    def _fingerprint(self, component: str) -> str:
        folder = self._folder_of(component)
        if not (files := sorted(folder.glob("*.safetensors"))):
            raise ConfigError(
                f"the {component} of {self.name} has no .safetensors weights; pickled ones are never loaded"
            )
        return fingerprint(files)

    def _read(self, class_name: str, **options: Any) -> Any:
        try:
            with BUILDING:
                loader = getattr(diffusers, class_name)
                return loader.from_pretrained(self.folder, use_safetensors=True, **options)
        except Exception as error:  # diffusers raises a dozen kinds for a damaged or foreign folder
            raise ConfigError(f"cannot load {self.name} as a {class_name}: {gist(error)}") from None


def tensors_of(model: Any) -> Tensors:
    """A copy on the CPU."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
