"""A prompt's pictures, as a vision-language model takes them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Pictures:
    digest: str  # equal for equal `tensors`
    tensors: Mapping[str, torch.Tensor]  # what the processor gives for the pictures, such as pixel_values
    by_token: Mapping[str, list[int]]  # what it gives for each of the prompt's tokens, such as token_type_ids
