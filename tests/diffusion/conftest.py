from contextlib import ExitStack
from functools import cache

import pytest

from liveloop import Client
from tests.diffusion.pipelines import Rig, build, table


@pytest.fixture(scope="session")
def pipeline_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return cache(lambda kind: build(kind, root / kind))


@pytest.fixture
def rig(pipeline_of, store):
    return lambda kind="flux", **settings: Rig(pipeline_of(kind), store, **settings)


@pytest.fixture
def serve(start_server, pipeline_of):
    """One diffusion policy."""
    return lambda kind="flux", **settings: start_server(grpc=True, **table(pipeline_of(kind), **settings))


@pytest.fixture
def serve_workflow(start_server, pipeline_of):
    """A workflow of `still` and `motion`."""

    def start(still=None, motion=None, **settings):
        train = {"batch_size": 4, "learning_rate": 1e-3, "lora_rank": 2, "micro_batch_steps": 12}
        settings["train"] = {"algorithm": "flow_grpo"} | train | settings.get("train", {})
        algorithm = settings["train"]["algorithm"]
        stages = {
            "still": table(pipeline_of("flux"), algorithm, **still or {}),
            "motion": table(pipeline_of("wan"), algorithm, **motion or {}),
        }
        return start_server(grpc=True, others=stages, kind="workflow", stages=list(stages), **settings)

    return start


@pytest.fixture
def client_of():
    with ExitStack() as stack:
        yield lambda server, scheme="http": stack.enter_context(
            Client(server.url if scheme == "http" else f"grpc://{server.grpc_address}")
        )
