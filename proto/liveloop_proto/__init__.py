"""Stored formats and services, generated from the .proto files by scripts/protos."""
