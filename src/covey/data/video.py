"""Takes evenly spaced frames from a video, and decodes only the stretches that lead to them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import av
from PIL import Image

from covey.config.media import MediaConfig
from covey.data.images import Area, require_decodable
from covey.data.media_files import MediaFile, Unreadable


@dataclass(frozen=True)
class Clip:
    """Some frames of a video that has `total` of them, at `fps` a second."""

    frames: list[Image.Image]
    indices: list[int]
    total: int
    fps: float


def frame_indices(total: int, fps: float, config: MediaConfig) -> list[int]:
    """An even number of frames, both ends among them. A video of one frame gives it twice."""
    wanted = min(max(total / fps * config.fps, config.min_frames), config.max_frames, total)
    count = max(2, int(wanted + 1e-6) // 2 * 2)
    return [round(number * (total - 1) / (count - 1)) for number in range(count)]


def read_video(file: MediaFile, config: MediaConfig, area: Area, glance: bool = False) -> Clip:
    """With `glance`, only the first frame is decoded, and it stands for all. That tells a sound file and its size."""
    with _opened(file) as (container, stream):
        times, keyframes = _index(file, container, stream)
        seconds = float((times[-1] - times[0]) * stream.time_base)
        # Headers often declare a nominal rate, or none, so the true one is counted.
        fps = (len(times) - 1) / seconds if seconds else float(stream.average_rate or 1)
    indices = frame_indices(len(times), fps, config)
    with _opened(file) as (container, stream):
        wanted = [times[index] for index in indices[: 1 if glance else None]]
        frames = [area.resize(_upright(frame)) for frame in _decode(file, container, stream, wanted, keyframes)]
    # A stream may change its size on the way.
    frames = [frame if frame.size == frames[0].size else frame.resize(frames[0].size) for frame in frames]
    return Clip(frames * len(indices) if glance else frames, indices, len(times), fps)


@contextmanager
def _opened(file: MediaFile) -> Iterator[tuple[Any, Any]]:
    # A playlist that poses as a video could otherwise make FFmpeg open other files and addresses.
    with file.opened() as source, av.open(source, "r", options={"protocol_whitelist": "none"}) as container:
        if not container.streams.video:
            raise Unreadable(f"{file} holds no video")
        stream = container.streams.video[0]
        require_decodable(file, stream.width, stream.height)
        yield container, stream


def _index(file: MediaFile, container: Any, stream: Any) -> tuple[list[int], list[int]]:
    """Every frame's timestamp, and the keyframes', from the packets alone."""
    times, keyframes, whole = [], [], 0
    for packet in container.demux(stream):
        time = packet.dts if packet.pts is None else packet.pts
        whole += bool(packet.size) and not packet.is_corrupt
        if time is not None and packet.size:
            times += [] if packet.is_discard else [time]
            keyframes += [time] if packet.is_keyframe else []
    if not times:
        raise Unreadable(f"{file} has no frames with timestamps")
    # MP4 lists every frame in its header. An edit list may hide some, but then the file still lasts its time.
    declared = stream.frames if "mp4" in container.format.name else 0
    step = (max(times) - min(times)) / max(1, len(times) - 1)
    if whole < declared and max(times) - min(times) + 2 * step < (stream.duration or 0):
        raise Unreadable(f"{file} is cut short: it has {whole:,} of its {declared:,} frames")
    return sorted(times), sorted(keyframes)


def _decode(file: MediaFile, container: Any, stream: Any, wanted: Sequence[int], keyframes: list[int]) -> Iterator[Any]:
    """The first frame at or after each of the ascending timestamps."""
    frames: Iterator[Any] = container.decode(stream)
    frame = next(frames, None)
    if frame is None:
        raise Unreadable(f"{file} has no frame that can be decoded")
    for time in wanted:
        place = bisect_right(keyframes, time) - 1
        if place > 0 and keyframes[place] > _time(frame):
            frames = _seek(container, stream, keyframes[: place + 1], time)
        while _time(frame) < time and (following := next(frames, None)) is not None:
            frame = following
        yield frame


def _seek(container: Any, stream: Any, keyframes: list[int], time: int) -> Iterator[Any]:
    """Frames from the last keyframe that works. Containers without an index may land beyond the one asked for."""
    for keyframe in [*keyframes[:-3:-1], min(0, keyframes[0])]:
        container.seek(keyframe, stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and _time(first) <= time:
            break
    return chain([] if first is None else [first], frames)


def _time(frame: Any) -> int:
    return int((frame.dts or 0) if frame.pts is None else frame.pts)


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
