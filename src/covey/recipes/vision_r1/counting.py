"""The demo's data: pictures of dots, to be counted."""

import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from covey.kit import write_rows

_SIDE = 256
_COUNTS = (1, 2, 3, 4)
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_ROWS = {"warm": 32, "train": 64, "eval": 100}


def write_counting(folder: Path, sizes: Mapping[str, int] = _ROWS) -> None:
    """A file for each split, in open-r1-multimodal's columns. No picture is in two of them, and counts are balanced."""
    (folder / "pictures").mkdir()
    for split, size in sizes.items():
        rng = random.Random(split)
        counts = [_COUNTS[number % len(_COUNTS)] for number in range(size)]
        # The warm start teaches only the format: its answers are dealt out evenly, whatever the picture shows.
        told = [_COUNTS[number // len(_COUNTS) % len(_COUNTS)] for number in range(size)] if split == "warm" else counts
        rows = []
        for number, (count, answer) in enumerate(zip(counts, told, strict=True)):
            name = f"pictures/{split}-{number:03d}.png"
            _draw_dots(count, rng).save(folder / name)
            rows.append(_row(name, answer))
        write_rows(folder / f"{split}.jsonl", rows)


def _row(picture: str, count: int) -> dict[str, Any]:
    solution = f"<think>I count {count}.</think><answer>{count}</answer>"
    return {"image": picture, "problem": "How many dots are there?", "solution": solution}


def _draw_dots(count: int, rng: random.Random) -> Image.Image:
    """Sizes vary, so that the coloured area does not give the count away."""
    while True:
        radii = [rng.randint(18, 36) for _ in range(count)]
        dots = [((rng.randint(r + 4, _SIDE - r - 4), rng.randint(r + 4, _SIDE - r - 4)), r) for r in radii]
        if all(math.dist(a, b) > r + s + 12 for at, (a, r) in enumerate(dots) for b, s in dots[:at]):
            break
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    for (x, y), radius in dots:
        ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), rng.choice(_COLOURS))
    return picture
