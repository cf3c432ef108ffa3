"""Finding, fingerprinting and loading a pipeline, or only its denoisers."""

from typing import Any

import diffusers
import torch
import transformers
from diffusers.hooks import apply_group_offloading

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_core.formats import QUANTIZATION
from liveloop_policies.diffusion.holding import UNPLANNED, Holding
from liveloop_policies.diffusion.index import Index
from liveloop_policies.diffusion.processors import load_processors
from liveloop_policies.folders import BUILDING, fingerprint, gist, locate
from liveloop_policies.precision import choose_device, choose_dtype
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.version_pb2 import Base

_FLAT_FILES = ["config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors"]
# Not the single-file copies that many repositories keep beside the components.
_KINDS = ("safetensors", "json", "jinja", "txt", "model")
_DOWNLOADS = ["model_index.json", *_FLAT_FILES, *(f"*/*.{kind}" for kind in _KINDS)]
_VARIANTS = ["*.fp16.*", "*.fp16-*", "*.non_ema.*", "text_encoders/*"]  # the last: SD3's single-file copies

diffusers.logging.disable_progress_bar()
transformers.logging.disable_progress_bar()
diffusers.logging.set_verbosity_error()  # its warnings quote prompts


class Checkpoint:
    def __init__(self, config: DiffusionConfig) -> None:
        self.name = config.model
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device)
        self.folder = locate(config.model, config.revision, _DOWNLOADS, _VARIANTS)
        self._index = index = Index(self.name, self.folder)
        index.require_unquantised()
        self.components = index.components
        self.denoisers = index.denoisers
        self.is_rounded = config.quantization == "nf4"  # the memory plan has settled `auto` by now
        hashes = {name: self._fingerprint(name) for name in self.components}
        if self.is_rounded:  # processes on other cards may settle otherwise, and bfloat16 probes not notice
            hashes[QUANTIZATION] = config.quantization
        self.base = Base(kind="diffusion", model=self.name, hashes=hashes)

    def load_pipeline(self, holding: Holding = UNPLANNED) -> Any:
        """Nothing may move its parts afterwards, and only one thread at a time may run an offloaded one."""
        index = self._index
        dtypes = {"default": getattr(torch, self.dtype)} | dict.fromkeys(index.in_float32, torch.float32)
        rounded = {name: self.load_rounded(name) for name in self.denoisers if self.is_rounded}
        processors = load_processors(index)
        given = index.absent | dict.fromkeys(processors) | rounded
        pipeline = self._read(index.pipeline, dtype=dtypes, **given)
        vars(pipeline).update(processors)
        for name, part in pipeline.components.items():
            if holding.offloads_encoders and name in index.text_encoders:
                # The host keeps its copy, so nothing is copied back.
                apply_group_offloading(part, self.device, offload_type="leaf_level", low_cpu_mem_usage=True)
            elif isinstance(part, torch.nn.Module) and name not in rounded:
                part.to(self.device)
        if holding.tiles:
            pipeline.vae.enable_tiling()
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def read_denoiser(self, component: str, dtype: str) -> Any:
        """On the CPU, and never rounded."""
        return self._read_denoiser(component, dtype=getattr(torch, dtype))

    def load_rounded(self, component: str) -> Any:
        """On the device, where each layer is rounded as it arrives.

        Only weights are rounded, so no picture in a batch bears on another.
        """
        dtype = getattr(torch, self.dtype)
        rounding = diffusers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
        return self._read_denoiser(
            component, dtype=dtype, quantization_config=rounding, device_map=self.device
        )

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return tensors_of(self.read_denoiser(component, dtype))

    def config_text(self, component: str) -> str:
        """That of the base model. A loaded denoiser's own would call exported weights quantised."""
        return (self._index.folder_of(component) / "config.json").read_text("utf-8")

    def _read_denoiser(self, component: str, **options: Any) -> Any:
        subfolder = component if (self.folder / component).is_dir() else None
        model = self._read(self._index.classes[component], subfolder=subfolder, **options)
        return model.eval().requires_grad_(False)

    def _fingerprint(self, component: str) -> str:
        folder = self._index.folder_of(component)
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
