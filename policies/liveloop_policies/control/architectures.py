"""Which actor and critic a control policy's config asks for. Each kind of network has a file of its own."""

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor
from liveloop_policies.control.networks import Critic, PlainActor
from liveloop_policies.control.own.loading import load_own_actor
from liveloop_policies.control.sac.networks import SacActor, require_bounded_box, require_no_memory
from liveloop_policies.control.shop.actor import ShopActor
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.transformer import DecisionTransformer


def make_networks(spaces: Spaces, config: ControlConfig) -> tuple[Actor, Critic | None]:
    """Version 0. The caller has seeded PyTorch, so the order of the draws is a part of what is stored."""
    if config.train.algorithm == "sac":  # its Q networks are the trainer's alone
        require_bounded_box(spaces)
        actor = load_own_actor(spaces, config) if config.has_own_network else SacActor(spaces, config)
        require_no_memory(actor)
        return actor, None
    if config.has_own_network:
        actor = load_own_actor(spaces, config)
        # A critic with no memory could not tell what a state is worth to an actor that has one.
        shape = config.model_copy(update={"network": "gru" if actor.state_size else "mlp"})
        return actor, Critic(spaces, shape)
    if config.network == "decision_transformer":
        return DecisionTransformer(spaces, config), None
    actor_class = ShopActor if config.candidates else PlainActor
    return actor_class(spaces, config), Critic(spaces, config)


def describe_networks(config: ControlConfig) -> list[object]:
    """All that version 0 depends on beside the spaces, as JSON. It must stay the same for a stored policy."""
    kind = "own" if config.has_own_network else config.network  # its file may move
    network: list[object] = [kind, config.hidden_size, config.layers, config.train.seed]
    if config.network == "decision_transformer":
        network += config.transformer.describe()
    if config.train.algorithm == "sac":
        network.append("sac")
    return network
