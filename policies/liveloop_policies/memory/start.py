"""The plan that a process follows as it starts."""

import logging
from collections.abc import Mapping
from contextlib import suppress

import torch

from liveloop_core.config import DiffusionConfig, LanguageConfig, PolicyConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.memory.planning import read_wishes
from liveloop_policies.language.memory import planning
from liveloop_policies.language.memory.groups import read_groups
from liveloop_policies.memory.budget import CUDA_CONTEXT
from liveloop_policies.memory.cards import Machine, named_card, this_machine
from liveloop_policies.memory.plan import Plan, Wish, find_plan
from liveloop_policies.memory.refusal import explain
from liveloop_policies.precision import choose_device

logger = logging.getLogger(__name__)


def make_wish(
    configs: Mapping[str, PolicyConfig],
    machine: Machine | None = None,
    *,
    serves: bool = True,
    trains: bool = True,
) -> Wish | None:
    """For this machine, unless one is given. None if no language or diffusion policy is on a card."""

    def is_on_a_card(device: str) -> bool:
        return device not in ("cpu", "mps") if machine else choose_device(device).type == "cuda"

    language = {}
    diffusion = {}
    for name, config in configs.items():
        if isinstance(config, LanguageConfig) and is_on_a_card(config.device):
            language[name] = config
        elif isinstance(config, DiffusionConfig) and is_on_a_card(config.device):
            diffusion[name] = config
    if not (language or diffusion):
        return None
    machine = machine or this_machine()
    groups = read_groups(language, machine, serves=serves)
    serving = {card for group in groups for card in group.cards}
    if serves:
        serving |= {named_card(config.device, machine) or 0 for config in diffusion.values()}
    pipelines = read_wishes(diffusion, configs, machine, frozenset(serving), trains)
    return Wish(planning.Wish(groups, machine, frozenset(serving), trains), pipelines)


def require_plan(wish: Wish | None) -> Plan | None:
    if wish is None:
        return None
    plan = find_plan(wish)
    if plan is None:
        raise ConfigError(explain(wish))
    return plan


def plan_for_one_process(configs: Mapping[str, PolicyConfig], *, serves: bool) -> Plan | None:
    """A server or a trainer leaves room for the other. If both cannot fit, that must be elsewhere."""
    with suppress(ConfigError):  # if the fault concerns this process, it comes up again
        return require_plan(make_wish(configs))
    plan = require_plan(make_wish(configs, serves=serves, trains=not serves))
    logger.warning("no %s fits on these cards too: run it on others", "trainer" if serves else "server")
    return plan


def keep_out_of_servers_share(plan: Plan) -> None:
    """An answer that is too long must fail in the trainer, and a server that restarts must find room."""
    budget = plan.budget
    for card in budget.shared_cards:
        own = budget.training_bytes()[card] - CUDA_CONTEXT + budget.spare(card) // 2
        torch.cuda.set_per_process_memory_fraction(own / budget.machine.cards[card].bytes, card)
