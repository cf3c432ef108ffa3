"""Each policy's curves, sent to Weights & Biases, MLflow or TensorBoard. Start at `feed.py`."""
