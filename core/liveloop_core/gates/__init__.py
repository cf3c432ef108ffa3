"""What a version must show before it is served: canaries, evaluations and off-policy estimates."""
