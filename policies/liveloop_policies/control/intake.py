"""A network's first layer: it encodes an observation, and normalises it by statistics kept in the version."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.functional import linear

from liveloop_policies.control.devices import on_its_device
from liveloop_policies.control.encoders import CategoryEncoder, PictureEncoder
from liveloop_policies.control.flat import Leaf

STATISTICS = ("count", "mean", "spread")  # not trained
_MAX_DEVIATIONS = 10
_MAX_INPUT = 1e6  # in deviations; one that overflowed would make every gradient of its batch NaN
_UNSEEN = 2.0**100  # the spread of a number that has no statistics yet, by which it reads as 0


class Intake(nn.Module):
    """A linear layer on the numbers and one-hot choices, plus an encoder for each category and picture.

    A missing number (NaN) reads as its mean. An optional one also adds its column of `missing`.
    """

    count: torch.Tensor
    mean: torch.Tensor
    spread: torch.Tensor
    _numbers: torch.Tensor  # columns of the flat form
    _optional: torch.Tensor  # places among the numbers
    _choices: torch.Tensor  # for each one-hot input, its column of the flat form
    _values: torch.Tensor  # and the value that sets it

    def __init__(self, leaves: Sequence[Leaf], outputs: int) -> None:
        super().__init__()
        self.leaves = list(leaves)
        numbers = [(at, leaf) for leaf in leaves if leaf.kind == "numbers" for at in _range(leaf.columns)]
        hot = [
            (leaf.columns.start + at, value)
            for leaf in leaves
            for at, size in enumerate(leaf.sizes)
            for value in range(size)
        ]
        indices = {
            "_numbers": [at for at, _ in numbers],
            "_optional": [place for place, (_, leaf) in enumerate(numbers) if leaf.is_optional],
            "_choices": [at for at, _ in hot],
            "_values": [value for _, value in hot],
        }
        for name, values in indices.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)
        self._is_all_numbers = all(leaf.kind in ("numbers", "picture") for leaf in leaves)
        # With no such inputs one column stays unused, as PyTorch cannot initialise an empty layer.
        self._inputs = len(numbers) + len(hot)
        self.linear = nn.Linear(max(1, self._inputs), outputs)
        self.missing = (
            nn.Parameter(torch.zeros(outputs, len(self._optional))) if indices["_optional"] else None
        )
        kinds = {"category": CategoryEncoder, "picture": PictureEncoder}
        self.encoders = nn.ModuleDict(
            {_name(leaf): kinds[leaf.kind](leaf, outputs) for leaf in leaves if leaf.kind in kinds}
        )
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(len(numbers)))
        self.register_buffer("spread", torch.ones(len(numbers)))

    @classmethod
    def of_numbers(cls, inputs: int, outputs: int) -> "Intake":
        return cls([Leaf((), (inputs,), slice(0, inputs))], outputs)

    def forward(self, flat: torch.Tensor, pictures: torch.Tensor | None = None) -> torch.Tensor:
        """`flat` is shaped (..., width). `pictures` is the space's uint8 column, shaped (..., bytes)."""
        numbers = self._numbers_of(flat)
        encoded = self.normalise(numbers)
        if len(self._choices):
            is_hot = flat[..., self._choices] == self._values  # NaN sets none
            encoded = torch.cat([encoded, is_hot.to(encoded.dtype)], -1)
        outputs: torch.Tensor = self.linear(encoded) if self._inputs else self.linear.bias
        if self.missing is not None:
            outputs = outputs + linear(numbers[..., self._optional].isnan().to(encoded.dtype), self.missing)
        for encoder in self.encoders.values():
            outputs = outputs + encoder(pictures if isinstance(encoder, PictureEncoder) else flat)
        return outputs

    def normalise(self, numbers: torch.Tensor) -> torch.Tensor:
        deviations = ((numbers - self.mean) / self.spread).clamp(-_MAX_INPUT, _MAX_INPUT)
        return deviations.masked_fill(numbers.isnan(), 0)

    @torch.no_grad()
    @on_its_device
    def observe(self, flat: torch.Tensor) -> bool:
        """Add rows to the statistics, and change the weights so that the layer computes what it did.

        Says whether it now computes something else for these rows. It does after the first, when the weights
        stay, as they were drawn for normalised inputs. It does where a box has a gap, as the mean moves.
        """
        numbers = self._numbers_of(flat).double()
        if not numbers.numel():
            return False
        is_first = not self.count
        is_new = (self.spread == _UNSEEN) | is_first
        is_gap = numbers.isnan()
        mean, spread = self._statistics_with(numbers, is_new)
        # A number that is seldom or newly sent waits for a batch in which it varies.
        waits = is_new & ~_varies(mean, spread) & (is_gap.any(0) | (not is_first))
        stays = is_gap.all(0) | waits
        mean = torch.where(stays, self.mean, mean)
        spread = torch.where(stays | ~_varies(mean, spread), self.spread, spread).masked_fill(waits, _UNSEEN)
        if not is_first:
            weight = self.linear.weight[:, : len(mean)]
            shift = (mean - self.mean) / self.spread
            self.linear.bias.add_(weight @ shift)
            if self.missing is not None:
                self.missing.sub_((weight * shift)[:, self._optional])
            weight *= spread / self.spread
        self.count += len(numbers)
        self.mean.copy_(mean)
        self.spread.copy_(spread)
        is_gap[:, self._optional] = False
        return is_first or bool(is_gap.any())

    @torch.no_grad()
    def adopt(self, old: "Intake") -> None:
        """Take over what a layer with other features has learned, for each that has the same name and form.

        A new feature has no effect until it is trained. One that has gone counts as missing.
        """
        self.linear.bias.copy_(old.linear.bias)
        self.linear.weight.zero_()
        self.count.copy_(old.count)
        self.mean.zero_()
        self.spread.fill_(_UNSEEN if old.count else 1)
        if self.missing is not None:
            self.missing.zero_()
        before = {key: (inputs, optional) for key, inputs, optional in old._places()}
        is_gone = torch.ones(len(old._optional), dtype=torch.bool)
        for key, inputs, optional in self._places():
            if key not in before:
                continue
            old_inputs, old_optional = before[key]
            # Numbers that have become more, or fewer, are matched from the first.
            count = min(inputs.stop - inputs.start, old_inputs.stop - old_inputs.start)
            own = slice(inputs.start, inputs.start + count)
            its = slice(old_inputs.start, old_inputs.start + count)
            self.linear.weight[:, own] = old.linear.weight[:, its]
            if inputs.start < len(self.mean):
                self.mean[own] = old.mean[its]
                self.spread[own] = old.spread[its]
            if self.missing is not None and old.missing is not None and optional and old_optional:
                gaps = old.missing[:, old_optional][:, :count]
                self.missing[:, optional][:, :count] = gaps
                is_gone[old_optional][:count] = False
        if old.missing is not None:  # one that has gone is missing from every step
            self.linear.bias.add_(old.missing[:, is_gone].sum(1))
        for name, encoder in self.encoders.items():
            assert isinstance(encoder, CategoryEncoder | PictureEncoder)
            if name in old.encoders:
                encoder.load_state_dict(old.encoders[name].state_dict())
            else:
                encoder.silence()

    def _places(self) -> Iterator[tuple[object, slice, slice | None]]:
        """For each leaf that `linear` reads: what identifies it, and its columns there and in `missing`."""
        start = 0
        optional = 0
        for leaf in sorted(self.leaves, key=lambda leaf: leaf.kind != "numbers"):
            if leaf.kind not in ("numbers", "choices"):
                continue
            inputs = slice(start, start + (sum(leaf.sizes) or leaf.width))
            gaps = slice(optional, optional + leaf.width) if leaf.is_optional else None
            yield (leaf.name, leaf.shape[1:], leaf.sizes, leaf.starts), inputs, gaps
            start = inputs.stop
            optional = gaps.stop if gaps else optional

    def _numbers_of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat if self._is_all_numbers else flat[..., self._numbers]

    def _statistics_with(
        self, numbers: torch.Tensor, is_new: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the spread once these rows are added. NaN for a number that they all lack."""
        centre = self.mean.double()
        usual = self.spread.double()
        if is_new.any():
            first_centre, first_usual = _estimate(numbers)
            centre = torch.where(is_new, first_centre, centre)
            usual = torch.where(is_new & _varies(first_centre, first_usual), first_usual, usual)
        # One wild reading would otherwise squash its feature for good.
        numbers = numbers.clamp(centre - _MAX_DEVIATIONS * usual, centre + _MAX_DEVIATIONS * usual)
        share = torch.full_like(centre, len(numbers) / (self.count.item() + len(numbers)))
        share = share.masked_fill(is_new, 1)
        batch_mean, batch_variance = _moments(numbers)
        gap = batch_mean - self.mean
        variance = (1 - share) * (self.spread.double() ** 2 + share * gap**2) + share * batch_variance
        return (self.mean + share * gap).float(), variance.sqrt().float()


def _moments(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean = numbers.nanmean(0)
    return mean, (numbers - mean).square().nanmean(0)


def _estimate(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A mean and a deviation on which the hundredth at either end has no pull."""
    counts = (~numbers.isnan()).sum(0, keepdim=True)
    ends = counts // 100 + (counts >= 10)
    ordered = numbers.sort(0).values  # NaN comes last
    tamed = numbers.clamp(ordered.gather(0, ends), ordered.gather(0, (counts - 1 - ends).clamp(min=0)))
    mean, variance = _moments(tamed)
    return mean, variance.sqrt()


def _varies(mean: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
    return spread > 1e-6 * mean.abs() + 1e-20


def _range(columns: slice) -> range:
    return range(columns.start, columns.stop)


def _name(leaf: Leaf) -> str:
    """Of its encoder's tensors. It depends on no other feature, and holds none of the user's text."""
    form = leaf.shape if leaf.kind == "picture" else leaf.buckets
    return f"{leaf.kind}_{hashlib.sha256(json.dumps([leaf.name, form]).encode()).hexdigest()[:12]}"
