"""Pictures and videos, from one diffusion policy or a workflow of several."""
