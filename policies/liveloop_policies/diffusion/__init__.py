"""Diffusion and flow-matching pipelines of diffusers, unmodified."""
