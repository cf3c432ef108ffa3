"""Draws the README's learning curve from the table in docs/benchmarks.md, so that its figures stand once."""

import re
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PICTURE = DOCS / "images" / "banking77.svg"

WIDTH = 720
HEIGHT = 340
LEFT = 56
RIGHT = 660
TOP = 56
BOTTOM = 286
MOST_THUMBS = 1280
INK = "#24292f"
FAINT = "#57606a"

Row = dict[int, list[float]]  # by the number of thumbs, the percentages in that cell


@dataclass
class Curve:
    name: str
    colour: str
    mean: Row
    spread: Row  # the seeds' own scores, or their range
    label_offset: int  # above the line or below it, away from the other curve


def read_curves() -> list[Curve]:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    lines = page[page.index("| thumbs | 0 |") :].partition("\n\n")[0].splitlines()
    header, *table = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    thumbs = [int(cell.replace(",", "")) for cell in header if cell[0].isdigit()]

    def row(name: str) -> Row:
        (cells,) = [cells[1:] for cells in table if cells[0] == name]
        numbers = [[float(number) for number in re.findall(r"[\d.]+", cell)] for cell in cells]
        return {count: found for count, found in zip(thumbs, numbers, strict=False) if found}

    seeds = [row(f"… seed {seed}") for seed in range(3)]
    ours = Curve(
        name="liveloop, training SmolLM2-135M-Instruct",
        colour="#0969da",
        mean=row("**`desk`, the mean of three seeds**"),
        spread={count: [seed[count][0] for seed in seeds] for count in thumbs},
        label_offset=-11,
    )
    theirs = Curve(
        name="Vowpal Wabbit, a tuned linear bandit",
        colour="#bc4c00",
        mean=row("… the mean of its three seeds"),
        spread=row("… their range"),
        label_offset=20,
    )
    return [ours, theirs]


def render() -> str:
    title = "Held-out accuracy on a bank's real questions (BANKING77, five desks)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="#fff"/>',  # readable on a dark page too
        _text(LEFT, 28, title, INK, "start", size=16),
        *_axes(),
    ]
    for place, curve in enumerate(read_curves()):
        parts += _draw(curve)
        y = 208 + 22 * place
        parts.append(f'<path d="M350 {y}h26" stroke="{curve.colour}" stroke-width="2.5"/>')
        parts.append(_text(384, y + 4, curve.name, INK, "start"))
    parts.append(_text(350, 262, "Means of three seeds; the bands are their range.", FAINT, "start"))
    return "\n".join([*parts, "</svg>\n"])


def _axes() -> list[str]:
    parts = []
    for percent in range(0, 101, 20):
        parts.append(f'<path d="M{LEFT} {_y(percent)}H{RIGHT}" stroke="#e4e8ec"/>')
        parts.append(_text(LEFT - 8, _y(percent) + 4, f"{percent}%", FAINT, "end"))
    parts += [_text(_x(count), BOTTOM + 18, f"{count:,}", FAINT) for count in (0, 160, 320, 640, 960, 1280)]
    caption = "thumbs received, of which one in ten is wrong"
    parts.append(_text((LEFT + RIGHT) / 2, BOTTOM + 40, caption, FAINT))
    return parts


def _draw(curve: Curve) -> list[str]:
    highs = [(count, max(scores)) for count, scores in curve.spread.items()]
    lows = [(count, min(scores)) for count, scores in curve.spread.items()]
    means = [(count, scores[0]) for count, scores in curve.mean.items()]
    parts = [
        f'<polygon points="{_points(highs + lows[::-1])}" fill="{curve.colour}" fill-opacity="0.15"/>',
        f'<polyline points="{_points(means)}" fill="none" stroke="{curve.colour}" stroke-width="2.5"/>',
    ]
    for count, score in means:
        parts.append(f'<circle cx="{_x(count)}" cy="{_y(score)}" r="3" fill="{curve.colour}"/>')
        if count in (160, 640, MOST_THUMBS):
            parts.append(_text(_x(count) + 16, _y(score) + curve.label_offset, f"{score}%", curve.colour))
    return parts


def _x(thumbs: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * thumbs / MOST_THUMBS, 1)


def _y(percent: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * percent / 100, 1)


def _points(scores: list[tuple[int, float]]) -> str:
    return " ".join(f"{_x(count)},{_y(score)}" for count, score in scores)


def _text(x: float, y: float, text: str, colour: str, anchor: str = "middle", size: int = 13) -> str:
    style = f'fill="{colour}" text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:g}" y="{y:g}" {style}>{text}</text>'


if __name__ == "__main__":
    PICTURE.write_text(render(), encoding="utf-8")
