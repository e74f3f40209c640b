"""CARE's task, in SEED-Bench-R1's layout: one ball rolls behind a wall while another stays. Which will come out?

The recipe's demo has one large ball in four colours, on which both CARE and GRPO reach 100%. Here there are eight
colours, balls of any size down to a few patches, and a decoy whose colour is always among the options.
"""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from covey.kit import write_rows
from covey.recipes.care.rolling import write_video

COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "pink", "white")
_LETTERS = "ABCD"
_SIDE, _WALL, _FRAMES, _FPS = 256, 160, 8, 4


def write_scenes(root: Path, sizes: Mapping[str, int]) -> None:
    """The rows of `warm` have no video. They teach the format, and nothing about seeing."""
    for split, size in sizes.items():
        rng, rows = random.Random(f"scenes {split}"), []
        for number in range(size):
            colour = COLOURS[number % len(COLOURS)]
            others = rng.sample([other for other in COLOURS if other != colour], len(_LETTERS) - 1)
            row = _question(f"{split}-{number}", colour, rng.sample([colour, *others], len(_LETTERS)))
            if split == "warm":
                rows.append(row | {"reasoning": f"It is {colour}."})
            else:
                rows.append(row | _film(root, split, number, _draw(colour, others[0], rng)))
        write_rows(root / f"{split}.jsonl", rows)


def _question(name: str, colour: str, options: list[str]) -> dict[str, Any]:
    return {
        "sample_id": name,
        "question": "What color comes out next?",
        "answer": colour,
        **{f"choice_{letter.lower()}": option for letter, option in zip(_LETTERS, options, strict=True)},
        "golden_choice_idx": _LETTERS[options.index(colour)],
    }


def _film(root: Path, split: str, number: int, frames: list[Image.Image]) -> dict[str, Any]:
    video, image = root / "videos" / split / f"{number}.mp4", root / "images" / split / f"{number}.png"
    for path in (video, image):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_video(video, frames[:-1], _FPS)
    frames[-1].save(image)
    return {
        "video_source": split,
        "video_basename": video.name,
        "current_observation_basename": image.name,
        "task_progress_metadata": [{"narration_text": "roll behind the wall"}],
    }


def _draw(colour: str, decoy: str, rng: random.Random) -> list[Image.Image]:
    """The video's frames, and last the observation, which shows the decoy alone. Each ball has its own lane."""
    radius, still = rng.randint(12, 48), rng.randint(12, 48)
    y, decoy_y = rng.sample([_SIDE // 4, 3 * _SIDE // 4], 2)
    decoy_x, mirrored = rng.randint(still, _WALL - still), rng.random() < 0.5
    path = [radius + (_WALL - radius) * step / (_FRAMES - 1) for step in range(_FRAMES)]
    frames = []
    for x in [*path, _WALL + radius + 1]:
        frame = Image.new("RGB", (_SIDE, _SIDE), "black")
        draw = ImageDraw.Draw(frame)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        draw.ellipse((decoy_x - still, decoy_y - still, decoy_x + still, decoy_y + still), decoy)
        draw.rectangle((_WALL, 0, _SIDE, _SIDE), "dimgray")
        frames.append(frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else frame)
    return frames
