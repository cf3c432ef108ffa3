"""Who holds a learner's model and its optimiser's state, and the state's way to and from the store."""

from collections.abc import Sequence

from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Scorer
from liveloop_policies.weights import Tensors, read_tensors, write_tensors
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_trainer.learner.optimizer import AnyOptimizer, Optimizer
from liveloop_trainer.learner.shards import read_shards


class Checkpointer:
    """This one has everything in its own process. `distributed` has one whose state stays on the ranks."""

    def optimizer(self, scorer: Scorer, state: Tensors, momentum: float, is_compact: bool) -> AnyOptimizer:
        return Optimizer(scorer.parameters(), state, momentum, is_compact)

    def write(self, store: Store, folder: str, state: Tensors) -> tuple[Blob, list[Blob]]:
        """The file of what is not sharded, and the shards."""
        return write_tensors(store, folder, state), []

    def read(self, store: Store, blob: Blob, shards: Sequence[Blob]) -> Tensors:
        """However many ranks wrote it. Raises BadVersion if any of it is missing or damaged."""
        return read_tensors(store, blob) | (read_shards(store, shards) if shards else {})


ONE_PROCESS = Checkpointer()
