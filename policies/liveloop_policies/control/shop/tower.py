"""One side of the click model: a linear map from a shopper's or an item's features, with its prior."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import embedding

from liveloop_policies.control.encoders import buckets_of
from liveloop_policies.control.flat import Flat, category_hash

_MAX_DEVIATIONS = 5


class Prior(NamedTuple):
    """Deviations, one for each column. Each is of the sum over all the numbers, or over all the labels."""

    numbers: torch.Tensor
    labels: torch.Tensor
    drawn: torch.Tensor  # of the prior's own centre, which is where the weights start


class Encoded(NamedTuple):
    dense: torch.Tensor  # the inputs of the first rows of the weights: numbers, their gaps, and a 1
    rows: torch.Tensor  # of the weights, for labels, which are choices and categories
    values: torch.Tensor  # the inputs of those rows


class Tower(nn.Module):
    """Each feature has its own rows, which `layout` names. So a version loads whatever features it had."""

    weights: torch.Tensor
    variance: torch.Tensor  # for each row: of what it adds to the score today, given all that was seen
    mean: torch.Tensor
    scale: torch.Tensor  # 1 / the deviation. 0 for a number that has not varied yet
    layout: torch.Tensor  # for each feature, a hash of its name and form, its rows, and whether they are gaps

    def __init__(self, flat: Flat, prior: Prior, side: str) -> None:
        super().__init__()
        self._numbers = flat.of_kind("numbers")
        self._labels = [leaf for leaf in flat.leaves if leaf.kind in ("choices", "category")]
        numbers = max(1, sum(leaf.width for leaf in self._numbers))
        labels = max(1, sum(len(leaf.sizes) or 1 for leaf in self._labels))
        self._optional = [leaf for leaf in self._numbers if leaf.is_optional]
        # Each feature's name and form, its rows, its prior, and among how many that is shared.
        blocks = [(f"{leaf.name} numbers", leaf.width, prior.numbers, numbers) for leaf in self._numbers]
        blocks += [(f"{leaf.name} gaps", leaf.width, prior.numbers, numbers) for leaf in self._optional]
        blocks.append(("constant", 1, prior.numbers, 1))
        self.dense_rows = sum(block[1] for block in blocks)
        for leaf in self._labels:
            form = f"{leaf.name} {leaf.sizes} {leaf.starts} {leaf.buckets}"
            blocks.append((form, leaf.buckets or sum(leaf.sizes), prior.labels, labels))
        layout = []
        spreads = []
        centres = []
        for form, rows, spread, sharing in blocks:
            name = category_hash(f"{side} {form}")
            noise = torch.randn(rows, len(spread), generator=torch.Generator().manual_seed(name))
            layout.append([name, rows, int(form.endswith(" gaps"))])
            spreads.append(spread.expand(rows, -1) / math.sqrt(sharing))
            centres.append(prior.drawn * noise / math.sqrt(sharing))
        self.spread = torch.cat(spreads)
        self.centre = torch.cat(centres)
        self._layout = layout
        for key, tensor in self._initial().items():
            self.register_buffer(key, tensor)

    def forward(self, encoded: Encoded) -> torch.Tensor:
        labels = (embedding(encoded.rows, self.weights) * encoded.values[..., None]).sum(-2)
        return encoded.dense @ self.weights[: self.dense_rows] + labels

    def doubt(self, encoded: Encoded) -> torch.Tensor:
        """The deviation of what these features add to the score."""
        labels = (self.variance[encoded.rows] * encoded.values.square()).sum(-1)
        return (encoded.dense.square() @ self.variance[: self.dense_rows] + labels).sqrt()

    def encode(self, flat: torch.Tensor) -> Encoded:
        """A missing number reads as its mean, and a missing category as nothing."""
        dense = (self._raw(flat) - self.mean[: self.dense_rows - 1]) * self.scale[: self.dense_rows - 1]
        dense = dense.nan_to_num(0.0).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        rows = [torch.zeros_like(flat[..., :0], dtype=torch.long)]
        values = [flat[..., :0]]
        start = self.dense_rows
        for leaf in self._labels:
            held = flat[..., leaf.columns]
            if leaf.kind == "choices":
                offsets = torch.tensor([start, *leaf.sizes[:-1]]).cumsum(0)
                rows.append(offsets + held.nan_to_num(0.0).long())
                values.append((~held.isnan()).float())
            else:
                is_present = (held > 0).float()
                each = is_present / (2 * is_present.sum(-1, keepdim=True).clamp(min=1)).sqrt()
                rows.append(start + buckets_of(held, leaf.buckets).flatten(-2))
                values.append(torch.stack([each, each], -1).flatten(-2))
            start += leaf.buckets or sum(leaf.sizes)
        dense = torch.cat([dense, flat.new_ones(*flat.shape[:-1], 1)], -1)
        return Encoded(dense, torch.cat(rows, -1), torch.cat(values, -1))

    def observe(self, flat: torch.Tensor, rate: float) -> None:
        """Move the statistics towards these rows', on which the hundredth at either end has no pull."""
        if self.dense_rows == 1:
            return
        raw = self._raw(flat).double()
        low = raw.nanquantile(0.01, 0, interpolation="higher")
        high = raw.nanquantile(0.99, 0, interpolation="lower")
        tamed = torch.where(low < high, raw.clamp(low, high), raw)  # a rare flag has nothing but its ends
        mean = tamed.nanmean(0)
        spread = (tamed - mean).square().nanmean(0).sqrt()
        varies = spread > 1e-6 * mean.abs() + 1e-20
        for held, found in ((self.mean, mean), (self.scale, 1 / spread)):
            own = held[: self.dense_rows - 1]
            is_new = self.scale[: self.dense_rows - 1] == 0
            moved = torch.where(is_new, found.float(), own.lerp(found.float(), rate))
            own.copy_(torch.where(varies, moved, own))

    def adopt(self, old: "Tower") -> None:
        self.load_state_dict(old.state_dict())

    def _raw(self, flat: torch.Tensor) -> torch.Tensor:
        numbers = [flat[..., leaf.columns] for leaf in self._numbers]
        gaps = [flat[..., leaf.columns].isnan().float() for leaf in self._optional]
        return torch.cat([flat[..., :0], *numbers, *gaps], -1)

    def _initial(self) -> dict[str, torch.Tensor]:
        return {
            "weights": self.centre.clone(),
            "variance": self.spread[:, 0].square(),
            "mean": torch.zeros(len(self.centre)),
            "scale": torch.zeros(len(self.centre)),
            "layout": torch.tensor(self._layout, dtype=torch.float32),
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **more: Any) -> None:
        """A feature that the version lacks says nothing yet, and one that this config lacks is missing."""
        stored = state_dict.get(f"{prefix}layout", torch.zeros(0, 3))
        if stored.tolist() != self._layout:
            before = _places(stored.tolist())
            tensors = self._initial()
            for name, place in _places(self._layout).items():
                if name in before:
                    for key in tensors.keys() - {"layout"}:
                        known = state_dict[prefix + key][before[name]][: place.stop - place.start]
                        tensors[key][place][: len(known)] = known
                elif before and place.start >= self.dense_rows:  # a number is silenced by its scale
                    tensors["weights"][place] = 0
                    tensors["variance"][place] = 0
            for name, _, is_gaps in stored.tolist():
                if is_gaps and name not in _places(self._layout):
                    mean, scale, weights = (
                        state_dict[prefix + key][before[name]] for key in ("mean", "scale", "weights")
                    )
                    gaps = ((1 - mean) * scale).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
                    tensors["weights"][self.dense_rows - 1] += gaps @ weights
            state_dict |= {prefix + key: tensor for key, tensor in tensors.items()}
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def _places(layout: list[list[Any]]) -> dict[int, slice]:
    places = {}
    start = 0
    for name, rows, _ in layout:
        places[int(name)] = slice(start, start + int(rows))
        start += int(rows)
    return places
