"""OpenTelemetry traces, from a request to its reward to the version that learned from it."""
