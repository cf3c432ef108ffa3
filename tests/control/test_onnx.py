"""Actors as ONNX models, against the sampler. `benchmarks/peers/onnx_actions.py` has trained ones."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from liveloop import LiveloopError
from liveloop_cli.main import main
from liveloop_policies.control.parts import parts_of
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.control.steps import as_columns
from liveloop_policies.control.to_onnx.graph import Standalone
from liveloop_policies.control.to_onnx.tracing import trace
from tests.control import users_networks
from tests.control.arena import BOX, control_config
from tests.control.live import client_of, publish
from tests.control.rollouts import random_rows, shaken
from tests.ports import reserved_port
from tests.serving import POLICY

FILE = users_networks.__file__
ARM = {"observation_space": BOX, "action_space": {"type": "box", "shape": [2], "low": -0.2, "high": 0.1}}
CHOICE = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 3, "start": -1}}
FEATURES = {"item": "category", "price": "number"}
SLOW = {
    "lstm, nested, pictures": users_networks.NESTED | {"network": "lstm"},
    "gru": ARM | {"network": "gru"},
    "a picture alone": ARM | {"observation_space": {"type": "picture", "shape": [2, 17, 18]}},
    "own": ARM | {"network": f"{FILE}:Plain"},
    "own, recurrent": CHOICE | {"network": f"{FILE}:Remembering"},
    "own, nested": users_networks.NESTED | {"network": f"{FILE}:Nested"},
    "sac": ARM | {"train": {"algorithm": "sac"}},
    "candidates": {"observation_space": BOX, "candidates": {"features": FEATURES, "max": 4}},
    "a list": {"observation_space": BOX, "candidates": {"features": 2, "max": 4, "show": 2}},
}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(CHOICE | {"layers": 1}, id="mlp"),
        *(pytest.param(own, id=name, marks=pytest.mark.long) for name, own in SLOW.items()),
    ],
)
def test_the_model_gives_the_samplers_actions_at_any_batch_size(settings):
    sampler = ControlSampler(control_config(hidden_size=8, **settings))
    spaces = sampler.spaces
    weights = shaken(sampler)
    sampler.load(weights, [])
    standalone = Standalone(sampler.networks(weights)[0], spaces)
    model = trace(standalone, "candidates" in settings).SerializeToString()
    session = onnxruntime.InferenceSession(model)
    assert b"liveloop_policies/" not in model

    for batch in (1, 7):
        states = np.zeros((batch, sampler.state_size), np.float32)
        carried = {"state": states[:, : standalone.actor.state_size]} if standalone.actor.state_size else {}
        for at, rows in enumerate(random_rows(sampler, 4, batch)):
            rows["deterministic"] = True
            if spaces.choices and at % 2:
                rows["action_mask"][::2, -1] = False
            if spaces.candidate.is_nested:
                rows["candidates"][:, 0] = [0, np.nan]
            columns = as_columns(rows)
            parts = parts_of(spaces.observation, columns["observation"], columns["pictures"])
            parts += parts_of(spaces.candidate, columns["candidates"])
            inputs = dict(zip(standalone.input_names, map(torch.Tensor.numpy, parts), strict=False))
            if "candidates" in settings or not rows["action_mask"].all():
                inputs["action_mask"] = columns["action_mask"].numpy()

            outputs = dict(zip(standalone.output_names, session.run(None, inputs | carried), strict=True))

            acted = sampler.act(rows, states, 1)
            expected = spaces.action_parts(spaces.as_actions(acted.actions))
            for found, own in zip(outputs.values(), expected, strict=False):
                assert (found.shape, found.dtype) == (own.shape, own.dtype)
                np.testing.assert_allclose(found, own, atol=1e-5)
            np.testing.assert_allclose(outputs["distribution"], rows["distribution"], atol=1e-5)
            states = acted.states
            carried = {"state": outputs["next_state"]} if carried else {}


@pytest.mark.long
def test_the_command_writes_a_model_that_takes_what_callers_send(serve, tmp_path):
    server = serve(**users_networks.NESTED)
    publish(server)
    camera = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)

    assert not main(["export", POLICY, "1", str(tmp_path / "out"), "--onnx", "--url", server.url])

    assert [path.name for path in (tmp_path / "out").iterdir()] == ["policy.onnx"]
    inputs = {"observation.camera": camera[None], "observation.body.0": np.array([-1])}
    inputs["observation.body.1"] = np.float32([[0.5, -2]])
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    arm, lamps, tool = session.run(["action.arm", "action.lamps", "action.tool"], inputs)
    with client_of(server) as client:
        step = {"observation": {"camera": camera, "body": [-1, [0.5, -2]]}, "deterministic": True}
        action = client.act(POLICY, [step]).steps[0].action
    assert action == {"arm": pytest.approx(arm[0], abs=1e-5), "lamps": lamps[0].tolist(), "tool": tool[0]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"network": "decision_transformer"}, "a decision_transformer also reads"),
        pytest.param(ARM | {"network": f"{FILE}:Branching"}, "data-dependent", marks=pytest.mark.long),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_cause(serve, tmp_path, settings, cause):
    with client_of(serve(**settings), "grpc") as client, pytest.raises(LiveloopError, match=cause):
        client.export_version(POLICY, 0, tmp_path / "out", onnx=True)
    assert not (tmp_path / "out").exists()


def test_the_exporters_onnxruntime_sends_no_telemetry(tmp_path):
    """With it, the import would store an identifier of the machine, and start an uploader."""
    program = "import liveloop_policies.control.to_onnx, onnxruntime"
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    environment["https_proxy"] = f"http://127.0.0.1:{reserved_port()}"  # so a failure sends nothing either
    check = "; import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    subprocess.run([sys.executable, "-c", program + check], env=environment, check=True)
    assert not list(tmp_path.iterdir())
