"""The trainer's side of a control policy that learns by SAC."""

import torch

from liveloop_core.config import ControlConfig
from liveloop_core.config.sac import SacConfig
from liveloop_policies.control.blueprint import seeded, tensors_of
from liveloop_policies.control.carrying import carry, carry_moments
from liveloop_policies.control.devices import place
from liveloop_policies.control.sac.networks import QNetworks
from liveloop_policies.control.sac.update import PREFIX, SacRecipe
from liveloop_policies.control.scorer import ControlScorer, replay
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.probes import scored_probes
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Base


class SacScorer(ControlScorer):
    def __init__(self, config: ControlConfig) -> None:
        super().__init__(config)
        assert isinstance(config.train, SacConfig)
        critics = self._new_critics(self.spaces)
        place(critics.intake, self.device)
        self.recipe = SacRecipe(config.train, self, self.actor, critics, has_weights=self.is_pretrained)

    def carried_state(self, state: Tensors, base: Base) -> Tensors:
        earlier = self.earlier(base)
        if earlier is None or not any(name.startswith(PREFIX) for name in state):
            return state
        old = self._new_critics(earlier.spaces)
        new = self._new_critics(self.spaces)
        state = carry_moments(state, f"{PREFIX}actor.", self._actor, earlier.actor)
        state = carry_moments(state, f"{PREFIX}critics.", new, old)
        for prefix in (f"{PREFIX}critics.", f"{PREFIX}targets."):
            old.load_state_dict({name: state.pop(prefix + name) for name in old.state_dict()})
            carry(new, old)
            state |= {prefix + name: tensor for name, tensor in tensors_of(new).items()}
        return state

    @torch.no_grad()
    def probes(self) -> list[Record]:
        """With sampled actions: next to a bound, a fixed distance from the median is wildly unlikely."""
        records = []
        for answer in map(Answer, super().probes()):
            rows = self.rows_of(answer).copy()
            parameters = replay(self.actor, *self.pad([answer])).parameters
            rows["action"][:-1] = self.actor.actions.draw(
                parameters, torch.Generator().manual_seed(0)
            ).numpy()
            records.append(self.segment_record(rows))
        return scored_probes(self, records)

    def _new_critics(self, spaces: Spaces) -> QNetworks:
        with seeded(self._config.train.seed + 1):  # the actor's first layer is drawn from the seed itself
            return QNetworks(spaces, self._config)
