"""The demo's data, in SEED-Bench-R1's layout: something slides behind a wall. What will come out?

The current observation shows only the wall, so the answer is in the video alone.
"""

import random
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageDraw

from covey.data.word_problems import write_rows
from covey.recipes.care.seed_bench import LETTERS

_SIDE, _FRAMES, _FPS = 128, 12, 6
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_HOME, _AWAY = ("white", "whitesmoke"), ("silver", "beige", "lavender")
# File: rows, backgrounds, shape. As in the benchmark, L2 changes the surroundings, and L3 the action's object too.
_SPLITS = {
    "warm_start": (32, _HOME, "ball"),
    "training": (64, _HOME, "ball"),
    "validation_L1": (34, _HOME, "ball"),
    "validation_L2": (34, _AWAY, "ball"),
    "validation_L3": (34, _AWAY, "box"),
}


def write_rolling(root: Path) -> None:
    (root / "annotations").mkdir()
    for split, (size, backgrounds, shape) in _SPLITS.items():
        rng = random.Random(split)
        for folder in ("videos", "images"):
            (root / folder / split).mkdir(parents=True)
        rows = []
        for number in range(size):
            options = rng.sample(_COLOURS, len(LETTERS))
            right = number % len(LETTERS)
            *frames, now = _draw_scene(options[right], shape, rng.choice(backgrounds), rng)
            write_video(root / "videos" / split / f"{number:03d}.mp4", frames, _FPS)
            now.save(root / "images" / split / f"{number:03d}.png")
            # The warm start teaches only the format: its answers are dealt out evenly, whatever the video shows.
            told = number // len(LETTERS) % len(LETTERS) if split == "warm_start" else right
            rows.append(_row(split, number, options, told))
        write_rows(root / "annotations" / f"{split}.jsonl", rows)


def write_video(path: Path, frames: list[Image.Image], fps: int) -> None:
    """MPEG-4, which every build of FFmpeg writes. One thread, so that a resumed demo finds the same bytes."""
    container: Any
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=fps)
        stream.width, stream.height = frames[0].size
        stream.bit_rate, stream.thread_count = 400_000, 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _row(split: str, number: int, options: list[str], answer: int) -> dict[str, Any]:
    return {
        "sample_id": f"{split}-{number}",
        "video_source": split,
        "video_basename": f"{number:03d}.mp4",
        "current_observation_basename": f"{number:03d}.png",
        "task_progress_metadata": [{"narration_text": "slide behind the wall"}],
        "question": "What color comes out next?",
        "answer": options[answer],
        **{f"choice_{letter.lower()}": option for letter, option in zip(LETTERS, options, strict=True)},
        "golden_choice_idx": LETTERS[answer],
        **({"reasoning": f"It is {options[answer]}."} if split == "warm_start" else {}),
    }


def _draw_scene(colour: str, shape: str, background: str, rng: random.Random) -> list[Image.Image]:
    """The video's frames, in which it reaches the wall, and last the observation, in which it is hidden."""
    radius, wall = rng.randint(18, 24), rng.randint(62, 72)
    y, mirrored = rng.randint(radius + 8, _SIDE - radius - 8), rng.random() < 0.5
    path = [radius + (wall - radius) * step / (_FRAMES - 1) for step in range(_FRAMES)]
    frames = []
    for x in [*path, wall + radius + 1]:
        frame = Image.new("RGB", (_SIDE, _SIDE), background)
        draw = ImageDraw.Draw(frame)
        (draw.ellipse if shape == "ball" else draw.rectangle)((x - radius, y - radius, x + radius, y + radius), colour)
        draw.rectangle((wall, 0, wall + 52, _SIDE), "dimgray")
        frames.append(frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else frame)
    return frames
