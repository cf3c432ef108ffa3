"""The server's side of an export to ONNX: it has the actor traced, and holds the result against its own."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.torch
import torch

from liveloop_core.config import ControlConfig
from liveloop_core.errors import InvalidRequest
from liveloop_policies.control.actor import ACTOR
from liveloop_policies.control.blueprint import Blueprint, tensors_of
from liveloop_policies.control.to_onnx.graph import Standalone
from liveloop_policies.weights import Weights

MAX_SECONDS = 600
_TOLERANCE = 1e-3  # of an output's largest number: far above rounding, on inputs that may be far from usual


def write_onnx(config: ControlConfig, blueprint: Blueprint, weights: Weights, file: Path) -> None:
    if config.network == "decision_transformer":
        raise _refusal("a decision_transformer also reads each step's number, reward and target return")
    actor, _ = blueprint.networks(weights)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        folder = Path(scratch)
        table = config.model_dump(mode="json", exclude_unset=True) | {"device": "cpu", "weights": None}
        described = {"table": table, "first_spaces": config.first_spaces}
        (folder / "config.json").write_text(json.dumps(described), encoding="utf-8")
        safetensors.torch.save_file(tensors_of(actor), folder / f"{ACTOR}.safetensors")
        _trace_apart(folder)
        if (folder / "error.txt").exists():
            raise _refusal((folder / "error.txt").read_text(encoding="utf-8"))
        _require_same_outputs(Standalone(actor, blueprint.spaces), folder / "policy.onnx")
        (folder / "policy.onnx").rename(file)


def _trace_apart(folder: Path) -> None:
    """Tracing patches every module of its process and holds the GIL for seconds, and this one is serving."""
    command = [sys.executable, "-m", f"{__package__}.tracing", str(folder)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise _refusal(f"tracing it took more than {MAX_SECONDS} s") from None
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _refusal(f"the exporter ended with status {done.returncode}: {last_words:.400}")


@torch.no_grad()
def _require_same_outputs(standalone: Standalone, file: Path) -> None:
    """At other batch sizes than the traced one. A user's file may have changed since the server read it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors
    for batch in (1, 5):
        inputs = standalone.example(batch)
        try:
            session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
            outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        except Exception as error:  # its errors have no common class
            raise _refusal(f"onnxruntime cannot run the result: {error!s:.400}") from None
        for name, found, own in zip(
            standalone.output_names, outputs, standalone(*inputs.values()), strict=True
        ):
            if not own.is_floating_point():  # a near tie may fall either way, and `distribution` decides it
                continue
            expected = own.numpy()
            scale = np.abs(expected[np.abs(expected) < 1e6]).max(initial=1)
            if found.shape != expected.shape or not np.allclose(
                found, expected, _TOLERANCE, _TOLERANCE * scale
            ):
                raise _refusal(f"the result's {name} is not the server's. Has the network's file changed?")


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"cannot export to ONNX: {cause}", param="onnx")
