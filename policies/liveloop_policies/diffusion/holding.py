"""How a server holds a pipeline on its card. The memory plan chooses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Holding:
    offloads_encoders: bool = False  # they lie in host memory, and visit the card a layer at a time
    tiles: bool = False  # the VAE works on overlapping tiles, which changes pixels
    max_batch: int | None = None  # runs in one call of a denoiser; None: memory sets no limit


UNPLANNED = Holding()
