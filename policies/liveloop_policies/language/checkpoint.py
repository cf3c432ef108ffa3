"""Finding, fingerprinting and loading a base model."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.folders import BUILDING, fingerprint, gist, locate
from liveloop_policies.language import architecture
from liveloop_policies.language.grammar import Grammars
from liveloop_policies.language.prompts import ordinary_tokens
from liveloop_policies.precision import choose_device, choose_dtype
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.version_pb2 import Base

COMPONENT = "transformer"

_DOWNLOADS = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"]

transformers.logging.disable_progress_bar()


class Checkpoint:
    def __init__(self, config: LanguageConfig) -> None:
        self.name = config.model
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device)
        self._whole_config = read_config(config)
        self.config = self._whole_config.get_text_config()
        # Full weights hold every tensor of the model, so theirs has no tower that it can do without.
        self._with_vision = bool(config.train.lora_rank)
        self.folder = locate(config.model, config.revision, _DOWNLOADS, ["*/*", "consolidated*"])
        weights = sorted(self.folder.glob("*.safetensors"))
        if not weights:
            raise ConfigError(f"{self.name} has no .safetensors weights; pickled ones are never loaded")
        hashes = {"weights": fingerprint(weights), "tokenizer": _vocabulary_hash(self.folder)}
        self.base = Base(kind="language", model=self.name, hashes=hashes)
        # Where mistral_common is installed, as it is with vLLM, transformers would take its tokenizer.
        # That has no chat template or added tokens, and a trainer without it would read text otherwise.
        self.tokenizer = self._read(transformers.AutoTokenizer, mistral_format=False)
        self.words = ordinary_tokens(self.tokenizer)
        # Without its files, transformers makes up an empty tokenizer from the architecture's name.
        if not self.words:
            raise ConfigError(f"{self.name} has no tokenizer, or one with an empty vocabulary")
        self.grammars = Grammars(self.tokenizer, self.config.vocab_size)
        has_generation = (self.folder / "generation_config.json").exists()
        self._generation = self._read(transformers.GenerationConfig) if has_generation else None

    @cached_property
    def skeleton(self) -> Any:
        return architecture.skeleton(self._whole_config, self.dtype, self._with_vision)

    @cached_property
    def _whole_skeleton(self) -> Any:
        return self.skeleton if self._with_vision else architecture.skeleton(self._whole_config, self.dtype)

    @property
    def sees(self) -> bool:
        return self._with_vision and self.has_tower

    @property
    def has_tower(self) -> bool:
        return hasattr(self._whole_config, "vision_config") and architecture.has_vision(self._whole_skeleton)

    def whole_names(self, tensors: Tensors) -> Tensors:
        """Under the names that vLLM knows, which loads a vision-language model whole even where we do not."""
        whole = self._whole_skeleton
        prefix = architecture.text_prefix(whole)
        if type(whole) is type(self.skeleton) or not prefix.startswith("model."):
            return tensors
        return {re.sub(rf"^(?!{re.escape(prefix)})model\.", prefix, name): tensors[name] for name in tensors}

    def load_model(self) -> Any:
        return self.read_model(self.dtype).to(self.device)

    def read_model(self, dtype: str) -> Any:
        """On the CPU."""
        model, report = self._read(
            architecture.model_class(self._whole_config, self._with_vision),
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            output_loading_info=True,
            **architecture.loading_options(self._whole_config),
        )
        # transformers fills these at random, and differently in every process.
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(f"{self.name} lacks {len(missing)} of its tensors, such as {missing[0]}")
        return model.eval().requires_grad_(False)

    def context_limit(self) -> int | None:
        return architecture.context_limit(self.config)

    def sampling_defaults(self) -> dict[str, float]:
        """What the model's own generation_config.json sets."""
        settings = self._generation.to_diff_dict() if self._generation else {}
        names = ("temperature", "top_p", "top_k", "repetition_penalty")
        return {name: settings[name] for name in names if settings.get(name) is not None}

    def end_token_ids(self) -> frozenset[int]:
        """Every id that ends an answer. Chat models often have two, named in different files."""
        sources = [self._whole_config, self.config, self.tokenizer, self._generation]
        named = [getattr(source, "eos_token_id", None) for source in sources]
        return frozenset(
            token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])
        )

    def _read(self, loader: Any, **options: Any) -> Any:
        return _read(self.name, self.folder, loader, **options)


def read_config(config: LanguageConfig) -> Any:
    """The model's own config, for which no weights are downloaded. One that cannot be used is refused."""
    folder = locate(config.model, config.revision, ["config.json"], [])
    own = _read(config.model, folder, transformers.AutoConfig)
    architecture.require_supported(config.model, own)
    if architecture.quantisation_of(own) and not config.train.lora_rank:
        raise ConfigError(f"{config.model} is quantised, so it needs an adapter: set train.lora_rank above 0")
    return own


def _read(name: str, folder: Path, loader: Any, **options: Any) -> Any:
    try:
        with BUILDING:
            return loader.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # transformers raises a dozen kinds for a damaged or foreign folder
        raise ConfigError(f"cannot load {name} as a causal language model: {gist(error)}") from None


def tokenizer_of(base: Base, revision: str | None) -> Any:
    """Without the weights. None unless the model is still there, with the vocabulary that it had."""
    with suppress(ConfigError, OSError, ValueError):
        wanted = [pattern for pattern in _DOWNLOADS if pattern != "*.safetensors"]
        folder = locate(base.model, revision, wanted, ["*/*"])
        if _vocabulary_hash(folder) == base.hashes.get("tokenizer"):
            with BUILDING:
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return None


def _vocabulary_hash(folder: Path) -> str:
    return fingerprint(folder / name for name in _VOCABULARY_FILES if (folder / name).exists())
