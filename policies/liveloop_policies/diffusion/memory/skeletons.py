"""A pipeline's models with no weights behind them, built from its configs alone."""

import inspect
from typing import Any

import diffusers
import torch

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.index import Index
from liveloop_policies.folders import BUILDING, gist, locate

_CONFIGS = ["model_index.json", "*config.json"]


def read_skeletons(config: DiffusionConfig) -> tuple[Index, dict[str, Any], Any]:
    """With the models by name, and a pipeline that can say what it takes but cannot run."""
    index = Index(config.model, locate(config.model, config.revision, _CONFIGS, []))
    index.require_unquantised()
    try:
        with BUILDING, torch.device("meta"):
            models = {name: _model(index, name) for name in index.components}
        return index, models, _pipeline(index, models)
    except ConfigError:
        raise
    except Exception as error:  # the libraries raise a dozen kinds for a damaged or foreign config
        raise ConfigError(f"cannot read the sizes of {config.model}: {gist(error)}") from None


def _model(index: Index, name: str) -> Any:
    import transformers

    library = index.entries[name][0]
    if library == "diffusers":
        return getattr(diffusers, index.classes[name]).from_config(index.settings(name))
    # Any other is a pipeline's own module, as a safety checker's is.
    module = transformers if library == "transformers" else getattr(diffusers.pipelines, library)
    kind = getattr(module, index.classes[name])
    if hasattr(kind, "config_class"):
        return kind(kind.config_class.from_dict(index.settings(name)))
    return kind.from_config(index.settings(name))


def _pipeline(index: Index, models: dict[str, Any]) -> Any:
    kind = getattr(diffusers, index.pipeline)
    scheduler = getattr(diffusers, index.classes["scheduler"])
    given = {name: value for name, value in index.entries.items() if not isinstance(value, list)}
    given |= {name: model for name, model in models.items() if name in (*index.denoisers, "vae")}
    given["scheduler"] = scheduler.from_config(index.settings("scheduler", "scheduler_config.json"))
    arguments = {
        name: given.get(name)
        for name, parameter in inspect.signature(kind).parameters.items()
        if name in given or parameter.default is parameter.empty
    }
    return kind(**arguments)
