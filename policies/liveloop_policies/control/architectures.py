"""Which actor and critic a control policy's config asks for. Each kind of network has a file of its own."""

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor
from liveloop_policies.control.networks import Critic, PlainActor
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.transformer import DecisionTransformer


def make_networks(spaces: Spaces, config: ControlConfig) -> tuple[Actor, Critic | None]:
    """Version 0. The caller has seeded PyTorch, so the order of the draws is a part of what is stored."""
    if config.network == "decision_transformer":
        return DecisionTransformer(spaces, config), None
    return PlainActor(spaces, config), Critic(spaces, config)


def describe_networks(config: ControlConfig) -> list[object]:
    """All that version 0 depends on beside the spaces, as JSON. It must stay the same for a stored policy."""
    network: list[object] = [config.network, config.hidden_size, config.layers, config.train.seed]
    if config.network == "decision_transformer":
        network += config.transformer.describe()
    return network
