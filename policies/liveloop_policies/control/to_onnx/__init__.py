"""An actor as an ONNX model, which acts with no server."""
