"""The search for pipelines' plans: the mildest economy that fits, and then as much as is spare."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from liveloop_core.config import DiffusionConfig, PolicyConfig, WorkflowConfig
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.diffusion.memory.needs import Base, Shape
from liveloop_policies.diffusion.memory.plan import PipelinePlan, Wish
from liveloop_policies.diffusion.memory.sizes import read_sizes
from liveloop_policies.memory.budget import Budget
from liveloop_policies.memory.cards import Machine

# What only costs time comes before what changes pictures.
_ECONOMIES = (
    (Base.WHOLE, Holding()),
    (Base.WHOLE, Holding(offloads_encoders=True)),
    (Base.OFFLOADED, Holding(offloads_encoders=True)),
    (Base.OFFLOADED, Holding(offloads_encoders=True, tiles=True)),
    (Base.ROUNDED, Holding(offloads_encoders=True)),
    (Base.ROUNDED, Holding(offloads_encoders=True, tiles=True)),
)
_GROWTHS = (64, 16, 4, 3, 2, 1.5, 1.25)  # of the default request's pixels, and of its frames


def read_wishes(
    pipelines: Mapping[str, DiffusionConfig],
    configs: Mapping[str, PolicyConfig],
    machine: Machine,
    serving_cards: frozenset[int],
    trains: bool,
) -> list[Wish]:
    wishes = {}
    for name, config in pipelines.items():
        dtype = machine.dtype if config.dtype == "auto" else config.dtype
        sizes = read_sizes(config, dtype)
        pixels = math.prod(sizes.size)
        wishes[name] = Wish(
            name, config, sizes, dtype, pixels, config.max_running + 1, machine, serving_cards, trains
        )
    for workflow in configs.values():
        if isinstance(workflow, WorkflowConfig):
            _add_traffic(workflow, wishes)
    return list(wishes.values())


def _add_traffic(workflow: WorkflowConfig, wishes: dict[str, Wish]) -> None:
    """A stage with no size of its own works at the next one's."""
    pixels = 0
    for name in reversed(workflow.stages):
        wish = wishes.get(name)
        if wish is None:  # it is on no card
            continue
        if wish.sizes.has_own_size or not pixels:
            pixels = math.prod(wish.sizes.size)
        most = min(max(wish.pixels, pixels), wish.config.max_pixels)
        wishes[name] = replace(wish, pixels=most, requests=wish.requests + workflow.max_running + 1)


def first_that_fit(
    wishes: list[Wish], fits: Callable[[list[PipelinePlan]], bool]
) -> list[PipelinePlan] | None:
    """All economise alike until they fit. Then each, the smallest first, gives back what it need not."""
    ladders = [_ladder(wish) for wish in wishes]
    rungs = ([ladder[rung] for ladder in ladders] for rung in range(len(_ECONOMIES)))
    plans = next((own for own in rungs if fits(own)), None)
    if plans is None:
        return None
    for at in sorted(range(len(wishes)), key=lambda at: ladders[at][0].training.weights):
        plans[at] = next(own for own in ladders[at] if fits([*plans[:at], own, *plans[at + 1 :]]))
    return plans


def smallest(wish: Wish) -> PipelinePlan:
    return _ladder(wish)[-1]


def _ladder(wish: Wish) -> list[PipelinePlan]:
    """Each serves the default request alone, or the largest that the config promises."""
    config = wish.config
    is_given = config.model_fields_set
    pixels = config.max_pixels if "max_pixels" in is_given and wish.sizes.can_resize else wish.pixels
    frames = config.max_frames if "max_frames" in is_given and wish.sizes.makes_video else wish.sizes.frames
    images = max(1, wish.sizes.max_images) if "max_images" in is_given else 1
    vae = wish.sizes.vae
    can_tile = bool(vae and vae.tile and vae.tile < pixels)
    ladder = []
    for base, holding in _ECONOMIES:
        own = replace(holding, tiles=holding.tiles and can_tile, max_batch=1)
        ladder.append(PipelinePlan(wish, _allowed(base, wish), own, Shape(pixels, frames, images)))
    return ladder


def _allowed(base: Base, wish: Wish) -> Base:
    config = wish.config
    if not config.train.lora_rank:  # no base is frozen
        return Base.WHOLE
    if config.quantization == "nf4":
        return Base.ROUNDED
    # A process alone cannot know that the other, on cards of its own, would round too.
    may_round = config.quantization == "auto" and wish.serves and wish.trains
    if base is Base.WHOLE or (base is Base.ROUNDED and may_round):
        return base
    has_blocks = all(denoiser.can_offload for denoiser in wish.sizes.denoisers)
    return Base.OFFLOADED if has_blocks and config.train.gradient_checkpointing else Base.WHOLE


def grown(plan: PipelinePlan, others: Budget) -> PipelinePlan:
    """Larger requests, more references and larger batches in turn may each take half of what is spare."""
    plan = _first_within_half([replace(plan, shape=shape) for shape in _larger(plan)], plan, others)
    counts = range(plan.wish.sizes.max_images, plan.shape.images, -1)
    referring = [replace(plan, shape=replace(plan.shape, images=count)) for count in counts]
    plan = _first_within_half(referring, plan, others)
    sizes = range(plan.wish.config.max_batch, 1, -1)
    batched = [replace(plan, holding=replace(plan.holding, max_batch=size)) for size in sizes]
    return _first_within_half(batched, plan, others)


def _larger(plan: PipelinePlan) -> Iterator[Shape]:
    config = plan.wish.config
    sizes = plan.wish.sizes
    least = plan.shape
    for growth in _GROWTHS:
        pixels = min(config.max_pixels, int(growth * least.pixels)) if sizes.can_resize else least.pixels
        steps = (min(config.max_frames, int(growth * least.frames)) - 1) // sizes.token_frames
        frames = 1 + steps * sizes.token_frames if sizes.makes_video else 1
        yield Shape(pixels, max(frames, least.frames), least.images)


def _first_within_half(larger: list[PipelinePlan], plan: PipelinePlan, others: Budget) -> PipelinePlan:
    machine = others.machine
    before = others + plan.budget(machine)
    for tried in larger:
        after = others + tried.budget(machine)
        if all(after.spare(card) >= before.spare(card) // 2 for card in range(len(machine.cards))):
            return tried
    return plan


def remedies(wishes: list[Wish]) -> Iterator[tuple[str, list[Wish]]]:
    """Changes that might let them fit, in the words for a user."""

    def changed(changes: dict[str, Any], **train: Any) -> list[Wish]:
        def change(config: DiffusionConfig) -> DiffusionConfig:
            return config.model_copy(update=changes | {"train": config.train.model_copy(update=train)})

        return [replace(wish, config=change(wish.config)) for wish in wishes]

    if not wishes:
        return
    if wishes[0].serves and wishes[0].trains:
        yield 'quantization = "auto"', changed({"quantization": "auto"})
    else:
        yield 'quantization = "nf4" for both the server and the trainer', changed({"quantization": "nf4"})
    yield "train.gradient_checkpointing unset", changed({}, gradient_checkpointing=True)
    yield "train.micro_batch_steps = 1", changed({}, micro_batch_steps=1)
    yield "an adapter, with train.lora_rank = 16", changed({}, lora_rank=16)
    fewer = [replace(wish, sizes=replace(wish.sizes, max_images=1)) for wish in wishes]
    yield "max_images = 1", fewer
    unlimited = [replace(wish, config=_without_limits(wish.config)) for wish in wishes]
    yield "max_pixels and max_frames unset", unlimited
    halved = [replace(wish, pixels=wish.pixels // 2) for wish in unlimited]
    if not any("max_pixels" in wish.config.model_fields_set for wish in wishes):
        yield "a size with half of the pixels", halved


def _without_limits(config: DiffusionConfig) -> DiffusionConfig:
    limits = {"max_pixels", "max_frames"}
    kept = {name: value for name, value in config if name not in limits}
    return DiffusionConfig.model_construct(config.model_fields_set - limits, **kept)
