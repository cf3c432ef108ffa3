"""The search for the language policies' plan, beside what other families take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from liveloop_core.config import LanguageConfig
from liveloop_policies.language.memory import serving
from liveloop_policies.language.memory.groups import Group, leading_config
from liveloop_policies.language.memory.plan import Plan, Serving, Training
from liveloop_policies.language.memory.sizes import Sizes
from liveloop_policies.language.memory.training import Mode, resident_weights, training_host, training_tensors
from liveloop_policies.memory.budget import FRAGMENTATION, Budget
from liveloop_policies.memory.cards import Machine, training_card

_AMPLE = 8192
# An ample context is worth any economy, and a shorter one is the last resort.
_CONTEXTS = ([_AMPLE << doublings for doublings in range(7, -1, -1)], [4096], [2048])
_LONG_CONTEXT_SHARE = 0.9  # of a card: a longer one is not worth its last margin
_UNLIMITED_CONTEXT = 8192  # for a model that names no limit
_OFFLOADED_MICRO_BATCH = 8192  # every micro-batch has the weights cross to the card twice
_SHARED_CACHE = 0.5  # of what a shared card has to spare; the rest is for pictures and other programs
_OWN_CACHE = 0.9


@dataclass(frozen=True)
class Wish:
    groups: list[Group]
    machine: Machine
    serving_cards: frozenset[int]  # of all families
    trains: bool = True
    beside: Budget | None = None  # what other families take


@dataclass(frozen=True)
class _Economy:
    longest: int  # of the contexts that no config sets
    offloads: bool
    has_few_slots: bool


def find_plan(wish: Wish) -> Plan | None:
    """The first that fits, with what is then left of the cards put to use."""
    for economy in _economies():
        plan = _least(wish, economy)
        if _fits(plan, _LONG_CONTEXT_SHARE if economy.longest > _AMPLE else 1):
            return _with_caches(_with_activations_kept(plan))
    return None


def smallest_plan(wish: Wish) -> Plan:
    """Whether or not it fits."""
    *_, last = _economies()
    return _least(wish, last)


def _economies() -> Iterator[_Economy]:
    for contexts in _CONTEXTS:
        for offloads, has_few_slots, longest in product((False, True), (False, True), contexts):
            yield _Economy(longest, offloads, has_few_slots)


def _fits(plan: Plan, share: float) -> bool:
    has_room = all(_spare(plan, card, share) >= 0 for card in range(len(plan.machine.cards)))
    return has_room and all(map(_holds_its_context, plan.engines))


def _holds_its_context(engine: Serving) -> bool:
    """Whoever sets both the cache and the context has the engine itself as the judge."""
    is_users_own = engine.is_cache_given and _given_context(engine.config) and engine.cache >= 0
    return bool(is_users_own) or engine.cache >= engine.needs.least_cache


def _spare(plan: Plan, card: int, share: float) -> int:
    return plan.budget.spare(card) - int((1 - share) * plan.machine.cards[card].bytes)


def _least(wish: Wish, economy: _Economy) -> Plan:
    """Each cache holds one context, and no activations are kept, unless the config says otherwise."""
    engines = []
    trainers = []
    for group in wish.groups:
        context = _context(group, economy.longest)
        if group.engine:
            engines.append(_serving(group, wish.machine, context, economy.has_few_slots))
        for name, config in group.configs.items() if wish.trains else ():
            card = training_card(config.device, wish.serving_cards, wish.machine)
            mode = _mode(config, group, economy.offloads)
            trainers.append(_training(name, config, group.sizes, group.dtype, card, context, mode))
    return Plan(wish.machine, tuple(engines), tuple(trainers), wish.beside or Budget(wish.machine))


def _given_context(config: LanguageConfig) -> int:
    return config.max_context or int(serving.vllm_number(config, "max_model_len"))


def _context(group: Group, longest: int) -> int:
    config = leading_config(group.configs)
    limits = (longest, group.sizes.context or _UNLIMITED_CONTEXT, config.cache_tokens or longest)
    return _given_context(config) or min(limits)


def _serving(group: Group, machine: Machine, context: int, has_few_slots: bool) -> Serving:
    config = leading_config(group.configs)
    card = machine.cards[group.cards[0]]
    slots = serving.adapter_slots(config, has_few_slots)
    if group.engine == "vllm":
        needs = serving.vllm_needs(group.sizes, config, card, context, slots)
    else:
        needs = serving.transformers_needs(group.sizes, config, context, slots)
    given = None
    if config.cache_tokens:
        given = needs.cache_for(config.cache_tokens)
    elif size := serving.vllm_number(config, "kv_cache_memory_bytes"):
        given = int(size)
    elif share := serving.vllm_number(config, "gpu_memory_utilization"):
        given = int(share * card.bytes) - needs.weights - needs.working
    return Serving(
        names=tuple(group.configs),
        config=config,
        engine=group.engine,
        dtype=group.dtype,
        cards=group.cards,
        context=context,
        slots=slots,
        needs=needs,
        cache=needs.least_cache if given is None else given,
        is_cache_given=given is not None,
    )


def _mode(config: LanguageConfig, group: Group, offloads: bool) -> Mode:
    if config.train.gradient_checkpointing is False:
        return Mode.KEPT
    if not group.sizes.has_blocks:  # the scorer refuses whoever asked for checkpointing
        return Mode.CHECKPOINTED if config.train.gradient_checkpointing else Mode.KEPT
    is_frozen = bool(config.train.lora_rank)
    return Mode.OFFLOADED if offloads and is_frozen and config.quantization == "auto" else Mode.CHECKPOINTED


def _training(
    name: str, config: LanguageConfig, sizes: Sizes, dtype: str, card: int, context: int, mode: Mode
) -> Training:
    train = config.train
    micro_batch = train.micro_batch_tokens
    if mode is Mode.OFFLOADED and "micro_batch_tokens" not in train.model_fields_set:
        micro_batch = min(context, _OFFLOADED_MICRO_BATCH)
    # A preference is scored in one pass with the answer that it replaced.
    tokens = max(context, micro_batch) * (2 if train.correction_loss == "preference" else 1)
    tensors = training_tensors(sizes, train, mode, tokens)
    return Training(
        name=name,
        config=config,
        sizes=sizes,
        dtype=dtype,
        card=card,
        context=context,
        mode=mode,
        micro_batch=micro_batch,
        tensors=tensors,
        slack=int(FRAGMENTATION * (tensors - resident_weights(sizes, train, mode))),
        host=training_host(sizes, mode, tokens),
    )


def _with_activations_kept(plan: Plan) -> Plan:
    """That saves a forward pass, and may take up to half of what is spare."""
    for at, own in enumerate(plan.trainers):
        if own.mode is not Mode.CHECKPOINTED or own.config.train.gradient_checkpointing:
            continue
        faster = _training(own.name, own.config, own.sizes, own.dtype, own.card, own.context, Mode.KEPT)
        if faster.bytes - own.bytes <= plan.budget.spare(own.card) // 2:
            plan = replace(plan, trainers=(*plan.trainers[:at], faster, *plan.trainers[at + 1 :]))
    return plan


def _with_caches(plan: Plan) -> Plan:
    growing = [engine for engine in plan.engines if not engine.is_cache_given]

    def room(card: int) -> int:
        is_shared = card in plan.budget.shared_cards or card in plan.beside.server
        part = _SHARED_CACHE if is_shared else _OWN_CACHE
        return int(part * plan.budget.spare(card)) // sum(card in engine.cards for engine in growing)

    def grown(engine: Serving) -> Serving:
        if engine.is_cache_given:
            return engine
        return replace(
            engine, cache=min(engine.cache + min(map(room, engine.cards)), engine.needs.most_cache)
        )

    return replace(plan, engines=tuple(map(grown, plan.engines)))
