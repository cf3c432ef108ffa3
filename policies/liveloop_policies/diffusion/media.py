"""Between pixels and the files that callers send and get."""

import io
import struct
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from liveloop_core.errors import InvalidRequest

Frames = NDArray[np.uint8]  # frame, row, column, channel

PNG, MP4 = "image/png", "video/mp4"
MAX_UPLOAD_PIXELS = 32_000_000
MAX_UPLOAD_SIDE = 65_535  # JPEG's own; resampling takes memory by the length of a side
_UPLOAD_FORMATS = ("PNG", "JPEG", "WebP")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_image(frame: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)


def stretch(image: Image.Image, size: tuple[int, int] | None) -> Image.Image:
    """With the filter that pipelines use."""
    return image.resize(size, Image.Resampling.LANCZOS) if size and size != image.size else image


def encode_png(frames: Frames) -> bytes:
    as_image(frames[0]).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def encode_mp4(frames: Frames, fps: int) -> bytes:
    """H.264 in 4:2:0, which every browser plays."""
    import av  # which brings all of FFmpeg, and only videos need

    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("h264", Fraction(fps), {"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def decode_upload(data: bytes, param: str, formats: Sequence[str] = _UPLOAD_FORMATS) -> Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    image = _decode(data, param, formats)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def decode_transparency(data: bytes, param: str) -> Image.Image:
    """Of the same pixels: white where they are transparent, and black where they are opaque."""
    return ImageOps.invert(_decode(data, param, _UPLOAD_FORMATS).getchannel("A"))


def _decode(data: bytes, param: str, formats: Sequence[str]) -> Image.Image:
    """As RGBA."""
    limits = f"{MAX_UPLOAD_PIXELS} pixels, or {MAX_UPLOAD_SIDE} a side"
    too_large = InvalidRequest(f"{param} has more than {limits}", param=param)
    try:
        with Image.open(io.BytesIO(data), formats=[name.upper() for name in formats]) as found:
            if found.width * found.height > MAX_UPLOAD_PIXELS or max(found.size) > MAX_UPLOAD_SIDE:
                raise too_large
            image = _upright(found)
            if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGBA")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        kinds = f"{', '.join(formats[:-1])} or {formats[-1]}"
        raise InvalidRequest(f"{param} is not a whole {kinds} file", param=param) from None


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes every tag again, and so fails on one that is malformed."""
    image.load()
    try:
        return image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, ValueError, TypeError, SyntaxError, OSError, struct.error):
        return image
