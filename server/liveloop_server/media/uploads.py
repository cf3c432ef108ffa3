"""From the files that came with a request to the pictures that its first pipeline is given."""

from collections.abc import Callable

from PIL import Image

from liveloop_core.errors import InvalidRequest
from liveloop_policies.diffusion.abilities import Abilities, Size
from liveloop_policies.diffusion.media import decode_transparency, decode_upload, stretch
from liveloop_policies.diffusion.uploads import MAX_ELONGATION, Uploads, fitted, is_too_long
from liveloop_server.media.requests import Files


def require_taken(policy: str, abilities: Abilities, files: Files) -> None:
    """All that can be told without decoding them."""
    param = files.param
    count = len(files.images)
    if abilities.needs_image and not count:
        raise InvalidRequest(f"{policy} starts from an image, so it needs {param}", param=param)
    if count and not abilities.takes_image:
        raise InvalidRequest(f"{policy} takes no {param}: its pipeline starts from noise alone", param=param)
    if count > abilities.max_images:
        message = f"{param} has {count} pictures, and {policy} takes {abilities.max_images}"
        raise InvalidRequest(message, param=param)
    if files.mask is not None and not abilities.takes_mask:
        message = f"{policy} takes no mask, as its pipeline does not inpaint"
        raise InvalidRequest(message, param="mask", code="unsupported_parameter")


def read_uploads(abilities: Abilities, files: Files, size_for: Callable[[Size], Size | None]) -> Uploads:
    """Blocks. Each is scaled at once, so that a queue holds no more pixels than the model will see.

    `size_for` is told the first picture's size, and gives that of what the pipeline is to make.
    """
    first = _decode(abilities, files, 0)
    sent_size = first.size
    size = size_for(sent_size)
    first = fitted(abilities, first, size)
    others = [fitted(abilities, _decode(abilities, files, at), size) for at in range(1, len(files.images))]
    mask = stretch(_mask(files, sent_size), first.size) if abilities.takes_mask else None
    return Uploads([first, *others], mask)


def _decode(abilities: Abilities, files: Files, at: int) -> Image.Image:
    param = files.param if len(files.images) == 1 else f"{files.param}.{at}"
    image = decode_upload(files.images[at], param)
    if abilities.image_is_reference and is_too_long(image.size):
        sides = f"{image.width}x{image.height}"
        message = f"{param} is {sides}, and one side may be at most {MAX_ELONGATION} times the other"
        raise InvalidRequest(message, param=param)
    return image


def _mask(files: Files, size: Size) -> Image.Image:
    """As at OpenAI: what is transparent is painted anew, and without a mask the picture's own holes are."""
    if files.mask is None:
        mask = decode_transparency(files.images[0], files.param)
        lack = f"the pipeline inpaints, so it needs a mask at /v1/images/edits, or holes in {files.param}"
    else:
        mask = decode_transparency(files.mask, "mask")
        lack = "mask has no transparent pixel, and only those are painted: it is not read as black and white"
    if mask.size != size:
        sizes = "mask is {}x{}, and must have the size of the picture, {}x{}".format(*mask.size, *size)
        raise InvalidRequest(sizes, param="mask")
    if mask.getbbox() is None:
        raise InvalidRequest(lack, param="mask")
    return mask
