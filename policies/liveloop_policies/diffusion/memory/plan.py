"""What one pipeline gets, and the configs that carry that out."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from liveloop_core.config import DiffusionConfig
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.diffusion.memory.needs import Base, Needs, Shape, serving_needs, training_needs
from liveloop_policies.diffusion.memory.sizes import Sizes
from liveloop_policies.memory.budget import FRAGMENTATION, Budget
from liveloop_policies.memory.cards import Machine, gib, named_card, training_card
from liveloop_policies.memory.offloading import Offloaded
from liveloop_policies.placement import WHOLE, Placement


@dataclass(frozen=True)
class Wish:
    name: str
    config: DiffusionConfig
    sizes: Sizes
    dtype: str
    pixels: int  # of its largest default request: its own, or a workflow's
    requests: int  # under way at once, with those of its workflows, and one each for extra answers
    machine: Machine
    serving_cards: frozenset[int]  # of all policies; none for a trainer alone
    trains: bool

    @property
    def serves(self) -> bool:
        return bool(self.serving_cards)

    @property
    def serving_card(self) -> int:
        return named_card(self.config.device, self.machine) or 0

    @property
    def training_card(self) -> int:
        return training_card(self.config.device, self.serving_cards, self.machine)


@dataclass(frozen=True)
class PipelinePlan:
    wish: Wish
    base: Base
    holding: Holding
    shape: Shape

    @property
    def serving(self) -> Needs:
        wish = self.wish
        # A request's further choices begin at once only while a batch has places for them.
        runs = wish.requests + 2 * ((self.holding.max_batch or 1) - 1)
        return serving_needs(wish.sizes, wish.config.train, self.base, self.holding, self.shape, runs)

    @property
    def training(self) -> Needs:
        return training_needs(self.wish.sizes, self.wish.config.train, self.base, self.shape)

    @property
    def host(self) -> int:
        return self.wish.serves * self.serving.host + self.wish.trains * self.training.host

    @property
    def placement(self) -> Placement:
        return Offloaded() if self.base is Base.OFFLOADED else WHOLE

    def budget(self, machine: Machine) -> Budget:
        wish = self.wish
        server = {wish.serving_card: _with_slack(self.serving)} if wish.serves else {}
        trainer = {wish.training_card: _with_slack(self.training)} if wish.trains else {}
        return Budget(machine, server=Counter(server), trainer=Counter(trainer))

    def sampler_config(self) -> DiffusionConfig:
        """A request that passes these limits is refused, so all that is served can be trained on."""
        changes = self._changes(self.wish.serving_card) | {"max_pixels": self.shape.pixels}
        if self.wish.sizes.makes_video:
            changes["max_frames"] = self.shape.frames
        if self.wish.sizes.max_images > 1:
            changes["max_images"] = self.shape.images
        return self.wish.config.model_copy(update=changes)

    def scorer_config(self) -> DiffusionConfig:
        """Only for the scorer. An update's fingerprint is of the user's own, whatever the card."""
        config = self.wish.config
        changes = self._changes(self.wish.training_card)
        if self.base is Base.OFFLOADED:  # which does its own
            changes["train"] = config.train.model_copy(update={"gradient_checkpointing": False})
        return config.model_copy(update=changes)

    def describe(self) -> list[str]:
        lines = [self.describe_serving()] if self.wish.serves else []
        return lines + ([self.describe_training()] if self.wish.trains else [])

    def describe_serving(self) -> str:
        ways = [f"batches of up to {self.holding.max_batch}"]
        if self.serving.host:
            ways.append("the text encoders in host memory")
        if self.holding.tiles:
            ways.append("the VAE in tiles, which changes pixels")
        if self.base is Base.ROUNDED:
            ways.append("the denoiser rounded to NF4, which changes pictures")
        return self._line("served", self.wish.serving_card, self.serving, ways)

    def describe_training(self) -> str:
        is_checkpointed = self.base is Base.OFFLOADED or self.wish.config.train.gradient_checkpointing
        ways = ["gradient checkpointing" if is_checkpointed else "activations kept"]
        if self.base is not Base.WHOLE:
            ways.append(f"the frozen base {'in NF4' if self.base is Base.ROUNDED else 'in host memory'}")
        return self._line("trained", self.wish.training_card, self.training, ways)

    def _line(self, job: str, card: int, needs: Needs, ways: list[str]) -> str:
        frames = f" and {self.shape.frames} frames" if self.wish.sizes.makes_video else ""
        images = f", with {self.shape.images} to refer to" if self.wish.sizes.max_images > 1 else ""
        host = f" and {gib(needs.host)} of the host's" if needs.host else ""
        return (
            f"{self.wish.name}: {job} on cuda:{card} in {self.wish.dtype}, up to {self.shape.pixels:,} "
            f"pixels{frames}{images}, in {gib(_with_slack(needs))}{host}: {'; '.join(ways)}"
        )

    def _changes(self, card: int) -> dict[str, Any]:
        return {"device": f"cuda:{card}", "quantization": "nf4" if self.base is Base.ROUNDED else "none"}


def _with_slack(needs: Needs) -> int:
    """An allocator cannot use all that it holds."""
    return needs.tensors + int(FRAGMENTATION * needs.working)
