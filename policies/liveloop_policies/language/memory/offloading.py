"""An offloaded language model also leaves its embeddings in host memory."""

from typing import Any

from torch.nn import Embedding, Module

from liveloop_policies.memory import offloading

LOGITS_AT_ONCE = 1 << 24  # a quarter of what a card with room takes


class Offloaded(offloading.Offloaded):
    def host_tables(self, model: Any) -> list[Module]:
        return host_tables(model)


def host_tables(model: Any) -> list[Module]:
    """The embeddings of tokens, which are looked up on the host, unless the output head is made of one."""
    tokens = len(model.get_input_embeddings().weight)
    head = model.get_output_embeddings().weight
    tables = (module for module in model.modules() if isinstance(module, Embedding))
    return [table for table in tables if len(table.weight) == tokens and table.weight is not head]
