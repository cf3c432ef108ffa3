"""Tiny clips enlarged and side by side, with a caption to each row."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from liveloop_cli.demos.taste import frames

_SIDE = 64
_PITCH = _SIDE + 6
_MARGIN = 90  # for the captions
_FRAME_MS = 200


def write(folder: Path, rows: Mapping[str, Sequence[bytes]]) -> None:
    played = [[frames(clip) for clip in clips] for clips in rows.values()]
    size = (_MARGIN + _PITCH * len(played[0]), _PITCH * len(played))
    pages = [Image.new("RGB", size, "white") for _ in played[0][0]]
    for at, page in enumerate(pages):
        for row, caption in enumerate(rows):
            ImageDraw.Draw(page).text((6, row * _PITCH + _SIDE // 2), caption, "black")
            for column, clip in enumerate(played[row]):
                tile = Image.fromarray(clip[at]).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
                page.paste(tile, (_MARGIN + column * _PITCH, row * _PITCH + 3))
    pages[0].save(folder / "clips.gif", save_all=True, append_images=pages[1:], duration=_FRAME_MS, loop=0)
    pages[-1].save(folder / "last-frames.png")
