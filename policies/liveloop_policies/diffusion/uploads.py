"""The pictures that a pipeline is given: what it starts from or refers to, and where it is to paint."""

import math
from dataclasses import dataclass
from typing import Any

from PIL import Image

from liveloop_policies.diffusion.abilities import Abilities, Size
from liveloop_policies.diffusion.media import stretch

# What FLUX.2, FLUX.1 Kontext and Qwen-Image-Edit make of a larger reference is about this large.
REFERENCE_PIXELS = 1024 * 1024
SHORTEST_REFERENCE_SIDE = 64  # FLUX.2 refuses a shorter one
MAX_ELONGATION = 8  # and a reference whose sides differ by more


@dataclass(frozen=True)
class Uploads:
    images: list[Image.Image]
    mask: Image.Image | None = None  # of the first: white where it is to be painted anew


def picture_arguments(
    abilities: Abilities, given: Image.Image | Uploads | None, size: Size | None
) -> dict[str, Any]:
    """Of the pipeline's call, which makes something of that size."""
    if given is None or not abilities.takes_image:
        return {}
    uploads = given if isinstance(given, Uploads) else Uploads([given])
    images = [fitted(abilities, image, size) for image in uploads.images]
    arguments: dict[str, Any] = {"image": images if len(images) > 1 else images[0]}
    if uploads.mask:
        arguments["mask_image"] = stretch(uploads.mask, images[0].size)
    return arguments


def fitted(abilities: Abilities, image: Image.Image, size: Size | None) -> Image.Image:
    """A reference keeps its shape. What a pipeline starts from must have the size of what it makes."""
    if not abilities.image_is_reference:
        return stretch(image, size)
    width, height = image.size
    if width * height > REFERENCE_PIXELS:
        scale = math.sqrt(REFERENCE_PIXELS / (width * height))
        sides = [max(1, int(side * scale)) for side in image.size]
        longest = MAX_ELONGATION * min(sides)  # which rounding must not pass
        return stretch(image, (min(sides[0], longest), min(sides[1], longest)))
    scale = SHORTEST_REFERENCE_SIDE / min(width, height)
    return stretch(image, (round(width * scale), round(height * scale))) if scale > 1 else image


def is_too_long(reference: Size) -> bool:
    return max(reference) > MAX_ELONGATION * min(reference)


def size_like(abilities: Abilities, picture: Size) -> Size:
    """Of an edit that names none: the picture's own, scaled down to the area of the policy's usual size."""
    if abilities.fixed_size:
        return abilities.fixed_size
    return nearest_size(abilities, picture, math.prod(abilities.own_size or abilities.usual_size or picture))


def nearest_size(abilities: Abilities, size: Size, pixels: int) -> Size:
    """Among those that the model makes, once it is scaled down to about so many pixels."""
    most = min(pixels, abilities.max_pixels)
    scale = min(1, math.sqrt(most / math.prod(size)), abilities.longest_side / max(size))
    multiple = abilities.multiple
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
    while width * height > abilities.max_pixels or max(width, height) > abilities.longest_side:
        # Rounding has passed a limit. The policy's defaults fit, so the smallest size does.
        if width >= height:
            width -= multiple
        else:
            height -= multiple
    return width, height
