"""The task for rows with pictures and videos, and for text-only rows among them."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from covey.config.schema import Config
from covey.data.columns import fold
from covey.data.conversation import Conversation, arrange, with_request
from covey.data.media_files import Kind, Unreadable, locate
from covey.data.media_reader import Prepared, Request
from covey.data.rows import Record, Without, where
from covey.data.table import Table
from covey.data.tasks import ChatTask, Progress
from covey.data.values import is_blank, is_parts
from covey.errors import UserError
from covey.model.media import MediaPrompt
from covey.model.vision_policy import VisionPolicy
from covey.policy import Policy
from covey.rollouts import Messages, Prompt

log = logging.getLogger(__name__)

_NAMES = {
    "video": ("video", "videos", "video_path", "video_file"),
    "image": ("image", "images", "image_path", "image_paths", "image_file", "img", "picture"),
}
_THREADS = 4
_CHECKED_AT_ONCE = 64


class MediaTask(ChatTask):
    """`request` is added to every prompt. Relative paths start from `media.root`, or else from `folder`."""

    reads_media = True

    def __init__(self, table: Table, policy: Policy, config: Config, request: str | None, folder: Path) -> None:
        super().__init__(table, policy, config.data)
        self._media, self._request = config.media, request
        self._reader = policy.reader if isinstance(policy, VisionPolicy) else None
        self._roots = [Path(config.media.root)] if config.media.root else [folder.absolute(), Path.cwd()]
        names = list(table[0]) if table else []
        self._columns: dict[Kind, str | None] = {
            "video": _find_column(names, "video", config.media.video_key, "media.video_key"),
            "image": _find_column(names, "image", config.data.image_key, "data.image_key"),
        }
        self._samples_unsharded = config.train.method == "rl" and config.parallel.sharding == "none"
        self._shuffled = False
        self._pool = ThreadPoolExecutor(_THREADS, "covey-media")
        self._ahead: dict[int, Future[Prepared]] = {}

    def shuffle_media(self) -> None:
        """The control: from now on each question has the media of another that has as many, of the same kinds."""
        self._shuffled = True

    def content(self, row: dict[str, Any], progress: Progress) -> str | Messages:
        prompt = row["prompt"]
        return with_request([{"role": "user", "content": prompt}] if is_parts(prompt) else prompt, self._request)

    def prompt(self, index: int, progress: Progress) -> Prompt:
        with self._naming(index):
            conversation = self._conversation(index)
            if conversation.media and self._reader is None:
                raise UserError("it has media, but the model reads text alone. Set model.name to one that sees them.")
        if self._reader is None:
            return super().prompt(index, progress)
        with self._naming(index):
            ahead = self._ahead.pop(index, None)
            prepared = ahead.result() if ahead else self._reader.read(self._as_request(conversation))
        row = self.table[index]
        content = self.content(dict(row), progress)
        shown = content if isinstance(content, str) else conversation.as_text()
        if prepared.media is None:
            return Prompt(str(index), prepared.tokens, shown, _light(row))
        prepared.media.trains_next = progress.training and self._samples_unsharded
        inputs = {"media": prepared.media, "previews": prepared.previews}
        return MediaPrompt(str(index), prepared.tokens, shown, _light(row), inputs)

    def prefetch(self, indices: Sequence[int]) -> None:
        if self._reader is None:
            return
        earlier, self._ahead = self._ahead, {}
        for index in indices:
            try:
                request = self._as_request(self._conversation(index))
            except Unreadable:
                continue  # `prompt` will name it.
            if request.files and index not in self._ahead:
                self._ahead[index] = earlier.get(index) or self._pool.submit(self._reader.read, request)

    def length(self, index: int) -> int:
        if self._reader is None:
            return super().length(index)
        with self._naming(index):
            return self._reader.measure(self._as_request(self._conversation(index)))

    def screen(self) -> None:
        """Applies `media.unreadable`, and then the limit on length, in which media count in full."""
        if faults := dict(self._faults()):
            first = min(faults)
            found = (
                f"{len(faults):,} of {len(self):,} rows have media that cannot be used. "
                f"The first is {where(self.table, first)}: {faults[first]}"
            )
            if len(faults) == len(self):
                raise UserError(f"{found}. Mend the rows, or set media.root if the files lie elsewhere.")
            if self._media.unreadable == "refuse":
                raise UserError(f"{found}. Mend the rows, or set media.unreadable=skip.")
            log.warning("%s. They are skipped.", found)
            self.table = Without(self.table, sorted(faults))
        super().screen()

    def _faults(self) -> Iterator[tuple[int, Unreadable]]:
        """Rows are read in this thread, and their files checked in others."""
        for start in range(0, len(self), _CHECKED_AT_ONCE):
            checks = {}
            for index in range(start, min(start + _CHECKED_AT_ONCE, len(self))):
                try:
                    conversation = self._conversation(index, own=True)
                    if self._reader:
                        checks[index] = self._pool.submit(self._reader.measure, self._as_request(conversation))
                    elif conversation.media:
                        self.prompt(index, Progress())
                except Unreadable as fault:
                    yield index, fault
            for index, check in checks.items():
                if isinstance(error := check.exception(), Unreadable):
                    yield index, error
                elif error:
                    with self._naming(index):
                        raise error

    def _conversation(self, index: int, own: bool = False) -> Conversation:
        row = dict(self.table[index])
        files = {kind: _listed(row.get(column or "")) for kind, column in self._columns.items()}
        conversation = arrange(self.content(row, Progress()), files)
        if own or not self._shuffled or not conversation.media:
            return conversation
        following = _cycle(len(self))
        other = following[index]
        while (donor := self._conversation(other, own=True)).kinds != conversation.kinds:
            other = following[other]
        return replace(conversation, media=donor.media)

    def _as_request(self, conversation: Conversation) -> Request:
        messages, system = conversation.messages, self.config.system_prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": [{"type": "text", "text": system}]}, *messages]
        files = [locate(kind, value, self._roots) for kind, value in conversation.media]
        return Request(messages, files, self.config.template_kwargs)

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except Unreadable as fault:
            raise UserError(f"{where(self.table, index)}: {fault}. Mend or remove the row.") from None
        except UserError as error:
            raise UserError(f"{where(self.table, index)}: {error}") from None


def _find_column(names: list[str], kind: Kind, key: str | None, setting: str) -> str | None:
    found = [name for name in names if fold(name) in ([fold(key)] if key else _NAMES[kind])]
    if key and names and not found:
        raise UserError(f"{setting}: the data has no column {key!r}. Set it to one of: {', '.join(names)}.")
    if len(found) > 1:
        raise UserError(f"The data has several columns of {kind}s: {', '.join(found)}. Set {setting}.")
    return found[0] if found else None


def _listed(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if not is_blank(item)]


@lru_cache(maxsize=4)
def _cycle(count: int) -> dict[int, int]:
    """Each index's successor in one random round of them all, so that none follows itself."""
    order = random.Random(0).sample(range(count), count)
    return dict(zip(order, [*order[1:], order[0]], strict=True))


def _light(row: Record) -> Record:
    """The row without files' contents, since it goes to reward workers and logs."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strip(item) for item in value]
        if isinstance(value, str) and value.startswith(("data:image/", "data:video/")):
            return None
        return None if isinstance(value, bytes | Image.Image) else str(value) if isinstance(value, Path) else value

    return {key: strip(value) for key, value in row.items()}
