"""An actor as an ONNX model, which acts with no server."""

import os

# Once imported, onnxruntime reports on its machine and its models to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
