"""Saying why no plan fits, and what would."""

from collections.abc import Iterator
from dataclasses import replace

from liveloop_policies.diffusion.memory.planning import remedies as pipeline_remedies
from liveloop_policies.language.memory import refusal as language
from liveloop_policies.memory.cards import USABLE_GIB, imagined_machine
from liveloop_policies.memory.plan import Wish, find_plan, smallest_plan


def explain(wish: Wish) -> str:
    plan = smallest_plan(wish)
    models = [config.model for group in wish.language.groups for config in group.configs.values()]
    models += [pipeline.config.model for pipeline in wish.pipelines]
    if wish.pipelines and not plan.budget.fits:
        shortfall = f"at the least {plan.budget.shortfall()}"
    else:
        shortfall = language.shortfall(plan.language)
    names = " and ".join(dict.fromkeys(models))
    return f"{names} cannot fit: {shortfall}. What would fit: {'; '.join(_remedies(wish))}"


def _remedies(wish: Wish) -> Iterator[str]:
    """Each has been planned, but for the last."""
    plan = find_plan(replace(wish, language=language.with_planned_context(wish.language)))
    if plan and wish.language.groups:
        parts = plan.language.engines or plan.language.trainers
        yield f"max_context = {min(part.context for part in parts)}"
    changed = {remedy: replace(wish, language=own) for remedy, own in language.remedies(wish.language)}
    for remedy, pipelines in pipeline_remedies(wish.pipelines):
        changed[remedy] = replace(changed.get(remedy, wish), pipelines=pipelines)
    yield from (remedy for remedy, own in changed.items() if find_plan(own))

    cards = wish.machine.cards
    if find_plan(wish.on((*cards, cards[-1]))):
        yield "one more such card"
    for size in USABLE_GIB:
        if find_plan(wish.on(imagined_machine(size, len(cards)).cards)):
            yield f"{'a card' if len(cards) == 1 else 'cards'} of {size} GB"
            break
    yield "a smaller model" if wish.pipelines else language.smaller_model(wish.language)
