"""A prompt's pictures, as a vision-language model takes them."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

_CACHE_BYTES = 128 << 20
_UNREAD = ("last_hidden_state", "hidden_states", "attentions")  # of a tower's output, and most of its size


@dataclass(frozen=True, eq=False)
class Pictures:
    digest: str  # equal for equal `tensors`
    tensors: Mapping[str, torch.Tensor]  # what the processor gives for the pictures, such as pixel_values
    by_token: Mapping[str, list[int]]  # what it gives for each of the prompt's tokens, such as token_type_ids


class _Pass(threading.local):
    digest: str | None = None


class Vision:
    """A frozen tower's features are kept, as an update reads each picture many times."""

    def __init__(self, model: Any) -> None:
        self._model = model
        config = model.config
        self._placeholders = {
            getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
        }
        self._stand_in = min({0, 1, 2, 3} - self._placeholders)
        self._features: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._pass = _Pass()
        self._compute = model.base_model.get_image_features
        # Ranks gather a sharded tower together, so none may skip it.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        if is_alone and not any(parameter.requires_grad for parameter in model.parameters()):
            model.base_model.get_image_features = self._remembered

    @contextmanager
    def inputs(self, pictures: Pictures, length: int) -> Iterator[dict[str, torch.Tensor]]:
        """For a pass over `length` tokens: the prompt, and then text."""
        device = self._model.device
        inputs = {
            name: tensor.to(device, self._model.dtype if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in pictures.tensors.items()
        }
        for name, values in pictures.by_token.items():
            inputs[name] = torch.tensor([[*values, *[0] * (length - len(values))]], device=device)
        self._pass.digest = pictures.digest
        try:
            yield inputs
        finally:
            self._pass.digest = None

    def without_placeholders(self, answer: list[int]) -> list[int]:
        """A model may sample the token that stands for a picture, and would then look for one more."""
        return [self._stand_in if token in self._placeholders else token for token in answer]

    def position_shift(self) -> int:
        """Of the text after the pictures just read. Under M-RoPE they take fewer positions than tokens."""
        shift = getattr(self._model.base_model, "rope_deltas", None)
        return 0 if shift is None else int(shift)

    def _remembered(self, *arguments: Any, **options: Any) -> Any:
        digest = self._pass.digest
        assert digest is not None
        with self._lock:
            if digest in self._features:
                self._features.move_to_end(digest)
                return self._features[digest][0]
        output = self._compute(*arguments, **options)
        if "pooler_output" not in output:
            return output
        output = type(output)(**{name: value for name, value in output.items() if name not in _UNREAD})
        with self._lock:
            self._features[digest] = output, _bytes_of(list(output.values()))
            while sum(size for _, size in self._features.values()) > _CACHE_BYTES:
                self._features.popitem(last=False)
        return output


def _bytes_of(value: Any) -> int:
    return sum(map(_bytes_of, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)
