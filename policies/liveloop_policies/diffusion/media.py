"""Between pixels and the files that callers send and get."""

import io
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from liveloop_core.errors import InvalidRequest

Frames = NDArray[np.uint8]  # frame, row, column, channel

PNG, MP4 = "image/png", "video/mp4"
MAX_UPLOAD_PIXELS = 32_000_000
_UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")


def as_image(frame: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)


def encode_png(frames: Frames) -> bytes:
    as_image(frames[0]).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def encode_mp4(frames: Frames, fps: int) -> bytes:
    """H.264 in 4:2:0, which every browser plays."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("h264", Fraction(fps), {"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def decode_upload(data: bytes, param: str) -> Image.Image:
    """Upright, and on white where it is transparent."""
    too_large = InvalidRequest(f"{param} has more than {MAX_UPLOAD_PIXELS} pixels", param=param)
    try:
        with Image.open(io.BytesIO(data), formats=_UPLOAD_FORMATS) as found:
            if found.width * found.height > MAX_UPLOAD_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(found)
            if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise InvalidRequest(f"{param} is not a whole PNG, JPEG or WebP file", param=param) from None
