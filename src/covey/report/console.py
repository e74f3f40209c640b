"""The terminal. Messages go to standard error, and text from users and models stays text."""

import logging
import os
import re

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        console.print(
            printable(f"{'warning: ' if warns else ''}{record.getMessage()}"), style="yellow" if warns else None
        )


def show_logs() -> None:
    """Shows covey's messages, from the first rank, unless the program has set up logging itself."""
    logger = logging.getLogger("covey")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
