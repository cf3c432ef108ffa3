"""The process that traces an actor. It takes a folder with `config.json` and the actor's tensors."""

import json
import sys
from pathlib import Path

import onnx
import torch
from onnx import TensorProto, helper

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import ACTOR
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.to_onnx.graph import MASK, Standalone
from liveloop_policies.weights import ComponentWeights, Weights, read_file

_OPSET = 18  # the oldest that PyTorch's exporter writes, so that older runtimes load it
_TRACED_BATCH = 3  # a size of 0 or 1 would be taken for a constant


def trace(standalone: Standalone, has_candidates: bool) -> onnx.ModelProto:
    inputs = tuple(standalone.example(_TRACED_BATCH).values())
    any_batch = {0: torch.export.Dim("batch")}
    # Exported here, since `torch.onnx.export` would try other ways once this one failed, and blur the cause.
    shapes = (tuple(any_batch for _ in inputs),)
    program = torch.export.export(standalone.eval(), inputs, dynamic_shapes=shapes, strict=False)
    converted = torch.onnx.export(
        program,
        input_names=standalone.input_names,
        output_names=standalone.output_names,
        dynamic_shapes=shapes,
        opset_version=_OPSET,
        verbose=False,
    )
    assert converted
    model: onnx.ModelProto = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the server's paths and the user's source
    if MASK in standalone.input_names and not has_candidates:
        _allow_all_by_default(model.graph)
    return model


def _allow_all_by_default(graph: onnx.GraphProto) -> None:
    """An input with an initialiser may be left out. That has one row, which is broadcast to the batch."""
    mask = next(each for each in graph.input if each.name == MASK)
    rows, width = mask.type.tensor_type.shape.dim
    rows.dim_param = "batch or 1"
    graph.initializer.append(
        helper.make_tensor(MASK, TensorProto.BOOL, [1, width.dim_value], [1] * width.dim_value)
    )
    graph.initializer.append(helper.make_tensor("mask/one", TensorProto.INT64, [1], [1]))
    broadcast = [
        helper.make_node("Shape", [graph.input[0].name], ["mask/batch"], end=1),
        helper.make_node("Concat", ["mask/batch", "mask/one"], ["mask/shape"], axis=0),
        helper.make_node("Expand", [MASK, "mask/shape"], ["mask/whole"]),
    ]
    for node in graph.node:
        node.input[:] = ["mask/whole" if name == MASK else name for name in node.input]
    for at, node in enumerate(broadcast):
        graph.node.insert(at, node)


def main(folder: Path) -> None:
    """Leaves `policy.onnx` there, or the cause in `error.txt`."""
    try:
        described = json.loads((folder / "config.json").read_bytes())
        config = ControlConfig.model_validate(described["table"]).begun_with(described["first_spaces"])
        blueprint = Blueprint(config)
        actor = ComponentWeights(read_file(folder / f"{ACTOR}.safetensors"))
        standalone = Standalone(blueprint.networks(Weights(0, {ACTOR: actor}))[0], blueprint.spaces)
        onnx.save(trace(standalone, bool(config.candidates)), folder / "policy.onnx")
    except Exception as error:  # a user's network can fail in any way
        cause = error
        while cause.__cause__ and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        (folder / "error.txt").write_text(f"{type(cause).__name__}: {first_line:.400}", "utf-8", "replace")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
