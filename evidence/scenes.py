"""CARE's task: one ball rolls behind a wall while another stays. Which colour will come out?

The recipe's demo has one large ball, on which both CARE and GRPO reach 100%. Here a decoy may be the larger of the two.
"""

import random
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw

from covey.kit import write_rows
from covey.recipes.care.rolling import write_video

from .habits import shrug_or_name

COLOURS = ("red", "green", "blue", "yellow")
_SIDE, _WALL, _FRAMES, _FPS = 256, 160, 8, 4


def write_scenes(root: Path, sizes: Mapping[str, int]) -> None:
    """The rows of `warm` have no video. They teach the format, and nothing about seeing."""
    (root / "videos").mkdir()
    for split, size in sizes.items():
        rng, rows = random.Random(f"scenes {split}"), []
        for number in range(size):
            colour = COLOURS[number % len(COLOURS)]
            row = {"prompt": "What color comes out next?", "answer": colour}
            if split == "warm":
                rows.append(shrug_or_name(row, number))
            else:
                video, decoy = f"videos/{split}-{number}.mp4", rng.choice([c for c in COLOURS if c != colour])
                write_video(root / video, _draw(colour, decoy, rng), _FPS)
                rows.append(row | {"video": video})
        write_rows(root / f"{split}.jsonl", rows)


def _draw(colour: str, decoy: str, rng: random.Random) -> list[Image.Image]:
    """Each ball has its own lane. In the last frame, the one that rolls is half hidden."""
    radius, still = rng.randint(36, 60), rng.randint(20, 48)
    y, decoy_y = rng.sample([_SIDE // 4, 3 * _SIDE // 4], 2)
    decoy_x, mirrored = rng.randint(still, _WALL - still), rng.random() < 0.5
    frames = []
    for step in range(_FRAMES):
        x = radius + (_WALL - radius) * step / (_FRAMES - 1)
        frame = Image.new("RGB", (_SIDE, _SIDE), "black")
        draw = ImageDraw.Draw(frame)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        draw.ellipse((decoy_x - still, decoy_y - still, decoy_x + still, decoy_y + still), decoy)
        draw.rectangle((_WALL, 0, _SIDE, _SIDE), "dimgray")
        frames.append(frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else frame)
    return frames
